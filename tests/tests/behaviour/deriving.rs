//! Cases derived with `--set` and `--model`, and exported.

use kernproof_cases::Catalog;
use kernproof_reference::Operation;
use kernproof_tests::{File, Finished, Run, kernproof};
use rstest::rstest;

use crate::Scratch;

const LLAMA: &str = r#"{"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 512,
    "num_attention_heads": 8, "num_key_value_heads": 2}"#;

#[rstest]
#[case("page_size=64", "mixed/bf16/paged16/nan/ladder", "mixed/bf16/paged64/nan/ladder")]
#[case("page_size=64", "mixed/bf16/ladder", "mixed/bf16/paged64/ladder")]
#[case("dtype=f16", "mixed/bf16/paged16/ladder", "mixed/f16/paged16/ladder")]
#[case("head_size=96", "mixed/bf16/ladder", "mixed/bf16/head_size=96/ladder")]
#[case("head_size=128", "mixed/bf16/ladder", "mixed/bf16/ladder")]
#[case("lse_base=2", "mixed/bf16/ladder", "mixed/bf16/lse2/ladder")]
fn set_gives_ids_that_say_what_runs(#[case] set: &str, #[case] from: &str, #[case] to: &str) {
    let listed = kernproof!("list", format!("attention/llama3-8b/{from}"), "--set", set)
        .finish()
        .expect(0, &[]);
    assert_eq!(listed.stdout, format!("attention/llama3-8b/{to}\n"));
    kernproof!("run", listed.stdout.trim(), "--backend=cpu").finish().expect(0, &["1 pass"]);
}

#[rstest]
#[case("pagesize=64", "did you mean `page_size`?")]
#[case("page_size", "KEY=VALUE")]
#[case("page_size=0", "`page_size` is 0")]
#[case("dtype=fp16", "did you mean `f16`?")]
#[case("kv_heads=3", "not a multiple")]
fn a_bad_set_is_refused(#[case] set: &str, #[case] phrase: &str) {
    kernproof!("list", "attention", "--set", set).finish().expect(2, &[phrase]);
}

fn list_model(config: impl AsRef<[u8]>, arguments: &[&str]) -> Finished {
    let scratch = Scratch::new();
    kernproof!("list", "--model", scratch.file("config.json", config)).args(arguments).finish()
}

fn llama_with(keys: &str) -> String {
    LLAMA.replace('}', &format!(", {keys}}}"))
}

#[rstest]
#[case::clean(LLAMA.into())]
#[case::windows(format!("\u{feff}{}", LLAMA.replace('\n', "\r\n")).into())]
#[case::powershell(format!("\u{feff}{LLAMA}").encode_utf16().flat_map(u16::to_le_bytes).collect())]
#[case::infinity(llama_with(r#""time_step_limit": [0.0, Infinity], "a": -Infinity, "b": NaN"#).into())]
#[case::brackets_in_text(llama_with(&format!(r#""a": "{}\ud83d\ude00""#, "[".repeat(99))).into())]
#[case::null_head_dim(llama_with(r#""head_dim": null, "sliding_window": null"#).into())]
#[case::unused_window(llama_with(r#""sliding_window": 64, "use_sliding_window": false"#).into())]
#[case::composite(format!(r#"{{"num_attention_heads": 99, "text_config": {LLAMA},}}"#).into())]
fn a_config_is_read_as_people_save_it(#[case] config: Vec<u8>) {
    let run = list_model(config, &[]).expect(0, &["attention/model-llama-global/"]);
    assert_eq!(run.stderr, "2 layers (0, 1): model-llama-global: 8Q/2KV, head size 64\n");
}

#[rstest]
#[case("2", 0, "4Q/1KV")]
#[case("4", 0, "2Q/1KV")]
#[case("3", 2, "--tp 3 does not divide the 8 attention heads")]
#[case("0", 2, "--tp 0")]
fn tensor_parallelism_divides_the_heads(
    #[case] ranks: &str,
    #[case] code: i32,
    #[case] phrase: &str,
) {
    list_model(LLAMA, &["--tp", ranks]).expect(code, &[phrase]);
}

#[rstest]
#[case("{".into(), "not JSON")]
#[case("[]".into(), "expected a JSON object")]
#[case("[".repeat(100_000), "nested deeper")]
#[case(LLAMA.replace("num_attention_heads", "heads"), "`num_attention_heads` is missing")]
#[case(LLAMA.replace("512", "\"wide\""), "`hidden_size` is \"wide\"")]
#[case(LLAMA.replace("512", "513"), "do not divide `hidden_size`")]
#[case(llama_with(r#""layer_types": ["full_attention"]"#), "1 entries for 2 layers")]
#[case(
    llama_with(r#""layer_types": ["sliding_attention", "mamba"]"#),
    "`sliding_window` is missing"
)]
fn a_bad_config_is_refused(#[case] config: String, #[case] phrase: &str) {
    list_model(config, &[]).expect(2, &["config.json", phrase]);
}

#[test]
fn a_models_cases_run_and_its_other_layers_are_named() {
    let scratch = Scratch::new();
    scratch.file(
        "config.json",
        llama_with(r#""layer_types": ["sliding_attention", "mamba"], "sliding_window": 77"#),
    );
    let run = kernproof!("run", "--model", scratch.path(""), "--tp=2", "--backend=cpu").report();
    let run = run.expect(0, &["1 layers (1): no operation for mamba", "window 77"]);
    let edge = "attention/model-llama-tp2-local/decode-3from76/bf16/paged16/ladder";
    assert!(run.records.iter().any(|record| record["id"] == edge));
}

#[test]
fn export_writes_each_step_and_leaves_out_what_no_file_can_hold() {
    let scratch = Scratch::new();
    let ids = ["paged16/write/normal", "paged16/past2e32/normal"]
        .map(|rest| format!("attention/2q1kv-d64/prefill-3/{rest}"));
    kernproof!("export", ids[0], ids[1], "-o", scratch.path("new"))
        .finish()
        .expect(0, &["left out", "wrote 2 files"]);
    let step = |n| scratch.path(&format!("new/{}__step{n}.safetensors", ids[0].replace('/', "__")));
    for step in [step(1), step(2)] {
        kernproof!("eval", step, "-o", step, "--backend=cpu").finish().expect(0, &[]);
    }
    kernproof!("verify", scratch.path("new")).finish().expect(0, &["2 pass"]);
    assert_eq!(
        File::read(&step(1)).tensors["out.k_cache"],
        File::read(&step(2)).tensors["in.k_cache"]
    );
}

#[rstest]
#[case("sparse_attention/deepseek-v4-flash-csa/decode-600/bf16/v4-fp8/top64/whole/normal")]
#[case("sparse_attention/glm-53-flash/draft-2of300/bf16/glm-fp8/pools16of64/compact/whole/normal")]
#[case("turboquant_attention/qwen36-35b-a3b-tp2/chunk-3of34/bf16/k8v4/tight/hybrid/normal")]
#[case("attention/2q1kv-d64/prefill-20/bf16/paged16/k-fp4/v-fp4/on-write/normal")]
fn supports_sees_what_each_step_really_gets(#[case] id: &str) {
    let case = Catalog::load(&[]).unwrap().unlisted(id).unwrap();
    let steps = case.step_facts();
    for call in case.build(0).unwrap().calls {
        // The reference fills in the parameters that a case leaves null.
        let describes = |facts: &kernproof_reference::Params| {
            call.params.iter().all(|(name, value)| {
                facts[name] == *value
                    || facts[name].as_f64().is_some_and(|x| Some(x) == value.as_f64())
                    || (facts[name].is_null() && !["format", "page_size"].contains(&name.as_str()))
            })
        };
        let mut of_op = steps.iter().filter(|(op, _)| *op == call.op);
        assert!(of_op.any(|(_, facts)| describes(facts)), "{}: {:?}", call.op, call.params);
    }
}

#[test]
fn the_encoder_of_a_whole_layer_is_asked_for_the_layers_format() {
    let id = "sparse_attention/deepseek-v4-flash-csa/decode-600/bf16/v4-fp8/top64/whole/normal";
    let case = Catalog::load(&[]).unwrap().unlisted(id).unwrap();
    assert_eq!(case.facts(Operation::named("mla_cache_encode").unwrap())["format"], "v4_fp8");
}

#[test]
fn only_the_case_with_every_set_must_be_legal() {
    let mut command = kernproof!("list", "attention/llama3-8b/mixed/bf16/ladder");
    let listed = command.args(["--set", "q_heads=2", "--set", "kv_heads=1"]).finish();
    listed.expect(0, &["/q_heads=2/kv_heads=1/ladder"]);
}
