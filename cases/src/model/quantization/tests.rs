use rstest::rstest;
use serde_json::{Value, json};

use super::*;

fn read(model_type: &str, settings: Value) -> Quantization {
    let config = json!({"model_type": model_type, "quantization_config": settings});
    Quantization::read(&Config::new(config).unwrap())
}

fn words(format: &Stored) -> String {
    format
        .as_ref()
        .map_or_else(|why| format!("not covered: {why}"), |format| format.describe("float"))
}

fn compressed(weights: Value, inputs: Value) -> Value {
    let group = json!({"targets": ["Linear"], "weights": weights, "input_activations": inputs});
    json!({"quant_method": "compressed-tensors", "config_groups": {"group_0": group}})
}

fn fp8(strategy: &str, is_dynamic: bool) -> Value {
    json!({"type": "float", "num_bits": 8, "strategy": strategy, "dynamic": is_dynamic})
}

fn fp4(group: usize) -> Value {
    json!({"type": "float", "num_bits": 4, "strategy": "group", "group_size": group})
}

#[rstest]
#[case(Value::Null, "float")]
#[case(json!({"quant_method": "fp8", "weight_block_size": [64, 128]}), "FP8 W8A8 in blocks of 64 x 128")]
#[case(json!({"quant_method": "fp8", "activation_scheme": "static"}), "FP8 W8A8 by tensor")]
#[case(json!({"quant_method": "mxfp4"}), "float")]
#[case(json!({"quant_method": "gptq", "bits": 8, "group_size": -1, "desc_act": true}), "int8 by channel")]
#[case(
    json!({"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": false, "desc_act": true}),
    "int4 in groups of 32, zero points, act-order"
)]
#[case(json!({"quant_method": "awq", "w_bit": 4, "q_group_size": 64, "version": "GEMM"}), "int4 in groups of 64, zero points")]
#[case(json!({"quant_method": "modelopt", "quant_algo": "NVFP4"}), "nvfp4 with nvfp4 activations")]
#[case(json!({"quant_method": "modelopt", "quant_algo": "NVFP4", "config_groups": {"a": {"weights": {}}}}), "nvfp4")]
#[case(json!({"quant_method": "modelopt", "quantization": {"quant_algo": "W8A16_FP8"}}), "FP8 W8A16 by tensor")]
#[case(compressed(fp8("channel", false), fp8("token", true)), "FP8 W8A8 by channel")]
#[case(compressed(fp4(32), Value::Null), "mxfp4")]
#[case(compressed(fp4(16), fp4(16)), "nvfp4 with nvfp4 activations")]
#[case(
    compressed(json!({"num_bits": 4, "group_size": 128, "symmetric": false, "actorder": "weight"}), Value::Null),
    "int4 in groups of 128, zero points"
)]
#[case(
    compressed(json!({"num_bits": 8, "strategy": "channel"}), json!({"num_bits": 8, "strategy": "token", "dynamic": true})),
    "int8 by channel with int8 activations"
)]
fn a_method_gives_its_format(#[case] settings: Value, #[case] format: &str) {
    assert_eq!(words(&read("llama", settings).of_module(Some(0), "mlp.up_proj")), format);
}

#[rstest]
#[case(json!({"quant_method": "bitsandbytes"}), "\"bitsandbytes\"")]
#[case(json!({"bits": 4}), "quant_method` is missing")]
#[case(json!("fp8"), "no JSON object")]
#[case(json!({"quant_method": "fp8", "fmt": "e5m2"}), "\"e5m2\"")]
#[case(json!({"quant_method": "fp8", "weight_block_size": [0, 128]}), "`weight_block_size`")]
#[case(json!({"quant_method": "fp8", "modules_to_not_convert": ["re:(?!a)"]}), "(?!a)")]
#[case(json!({"quant_method": "gptq", "bits": 3, "group_size": 128}), "3 bits")]
#[case(json!({"quant_method": "gptq", "bits": 4, "group_size": 128, "dynamic": {"+:.*mlp": {"bits": 8}}}), "`dynamic`")]
#[case(json!({"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemv"}), "\"gemv\"")]
#[case(json!({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}), "\"W4A8_AWQ\"")]
#[case(compressed(json!({"num_bits": 4, "group_size": 128}), fp8("token", true)), "with activations in \"float\" of 8 bits")]
fn a_format_that_is_not_understood_is_named(#[case] settings: Value, #[case] phrase: &str) {
    let why = read("llama", settings).of_module(Some(0), "mlp.up_proj").unwrap_err();
    assert!(why.contains(phrase), "{why}");
}

#[rstest]
#[case("llama", "model.layers.1.mlp.gate_proj", "mlp.gate_proj", true)]
#[case("llama", "model.layers.1.mlp.gate", "mlp.gate_proj", false)]
#[case("llama", "model.layers.11", "mlp.gate_proj", false)]
#[case("llama", "mtp.layers.1.mlp", "mlp.gate_proj", false)]
#[case("llama", "model.language_model.layers.1.self_attn.qkv_proj", "self_attn.k_proj", true)]
#[case("llama", "self_attn", "self_attn.k_proj", true)]
#[case("llama", "model.layers.*.self_attn", "self_attn.k_proj", true)]
#[case("llama", "*.mlp.gate", "mlp.gate_proj", false)]
#[case("llama", r"re:.*\.\d+\.mlp", "mlp.gate_proj", true)]
#[case("llama", "re:.*mlp.gate$", "mlp.gate_proj", false)]
#[case("deepseek_v4", "layers.1.attn.wq_b", "self_attn.q_b_proj", true)]
#[case("inkling", "model.llm.layers.1.attn.wo_ud", "self_attn.o_proj", true)]
fn a_list_names_modules_as_checkpoints_do(
    #[case] model_type: &str,
    #[case] entry: &str,
    #[case] module: &str,
    #[case] is_named: bool,
) {
    let read = read(model_type, json!({"quant_method": "fp8", "modules_to_not_convert": [entry]}));
    assert_eq!(read.of_module(Some(1), module) == Ok(Format::Float), is_named);
}

#[test]
fn each_module_of_a_mixed_checkpoint_has_its_own_format() {
    let layers = json!({
        "model.layers.0.self_attn.q_proj": {"quant_algo": "FP8"},
        "model.layers.0.mlp.experts": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
        "model.layers.1.mlp.experts.0.up_proj": {"quant_algo": "MXFP8"},
        "model.layers.1.mlp.experts.0.down_proj": {"quant_algo": "MXFP8"},
        "lm_head": {"quant_algo": "NVFP4"},
    });
    let settings = json!({"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers});
    let read = read("qwen3_moe", settings);
    let experts = |layer| words(&read.of_experts(Some(layer), "mlp.experts", 2)[0]);
    assert_eq!(words(&read.of_module(Some(0), "self_attn.q_proj")), "FP8 W8A8 by tensor");
    assert_eq!(words(&read.of_module(Some(1), "self_attn.q_proj")), "float");
    assert_eq!(words(&read.of_head()), "nvfp4 with nvfp4 activations");
    assert_eq!([experts(0), experts(2)], ["nvfp4", "float"]);
    assert!(experts(1).contains("differ in their formats"));
}
