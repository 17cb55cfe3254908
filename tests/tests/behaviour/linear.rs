//! FP8 products, experts, tuned configs, and the choice of kernels.

use kernproof_cases::Instance;
use kernproof_gpu::Unsupported;
use kernproof_gpu::cuda::{Target, check_support, kernels};
use kernproof_reference::planners::moe::tiles::Tiles;
use kernproof_reference::planners::moe::tuned::FileName;
use kernproof_reference::{DType, tuned_files};
use kernproof_tests::{Run, kernproof};
use rstest::rstest;
use serde_json::json;

use crate::{Scratch, build, run_model};

const RAGGED: &str = "fp8_block_gemm/n200-k400/tokens-9/bf16/w8a8/normal";
const ROWWISE: &str = "fp8_block_gemm/n64-k7168/tokens-8/bf16/w8a8/blocks128x7168/flat";
const SPIKES: &str = "fused_moe/e4-top2-h256-n256/tokens-33/bf16/fp8-w8a8/spikes";
const EXPERTS: &str = "fused_moe/e4-top2-h256-n256/tokens-20/bf16";
const TUNED: &str = "E=4,N=128,device_name=NVIDIA_L4,dtype=fp8_w8a8,block_shape=[128,128].json";
const STRICT: &str = r#"{"intermediates":"f32"}"#;

#[rstest]
#[case(RAGGED, "last-scale-stale", "{}", 1, "outside their budget")]
#[case(RAGGED, "ragged-k-dropped", "{}", 1, "outside their budget")]
#[case(RAGGED, "two-percent-more", "{}", 1, "outside their budget")]
#[case(ROWWISE, "unpromoted", "{}", 1, "fp8-not-promoted")]
#[case(ROWWISE, "unpromoted", r#"{"fast_accumulation":true}"#, 0, "1 pass")]
#[case(&format!("{EXPERTS}/fp8-w8a8/normal"), "last-scale-stale", "{}", 1, "`y`")]
#[case(&format!("{EXPERTS}/fp8-w8a8/normal"), r#"apply="reciprocal",round_activation=false"#, "{}", 0, "1 pass")]
#[case(&format!("{EXPERTS}/fp8-w8a16/tight"), "two-percent-more", "{}", 1, "`y`")]
#[case(&format!("{EXPERTS}/dropped/normal"), "none-is-expert-0", "{}", 1, "`y`")]
#[case(&format!("{EXPERTS}/fp8-w8a8/tight"), "two-percent-more", "{}", 1, "`y`")]
#[case(SPIKES, "round_activation=false", STRICT, 0, "1 pass")]
#[case("moe_route/e64-top6/tokens-9/bf16/tied", "rising", "{}", 0, "1 pass")]
#[case("moe_route/e64-top6/tokens-9/f32/normal", "ids-rising", "{}", 1, "weighs expert")]
#[case("moe_align/e4-top2/tokens-32/block4/normal", "swap-neighbours", "{}", 0, "1 pass")]
#[case("moe_align/e4-top2/tokens-32/block4/normal", "swap-experts", "{}", 1, "is due")]
#[case(
    "fp8_quantize/k256/tokens-4/f32/per-group128/normal",
    "scale-one-step-up",
    "{}",
    0,
    "1 pass"
)]
#[case(
    "fp8_quantize/k256/tokens-4/f32/per-group128/normal",
    "one-code-down",
    "{}",
    1,
    "over its scale"
)]
fn only_a_fault_fails(
    #[case] id: &str,
    #[case] quirks: &str,
    #[case] precision: &str,
    #[case] code: i32,
    #[case] phrase: &str,
) {
    run_model(id, quirks, precision).expect(code, &[phrase]);
}

#[rstest]
#[case(RAGGED, "w_scale", &[4, 2], 1.0, "`w_scale` has shape [4, 2]; `w` of [200, 400] in blocks of [128, 128] needs [2, 4]")]
#[case(RAGGED, "a_scale", &[9, 3], 1.0, "`a_scale` has shape [9, 3]")]
#[case(SPIKES, "w2_scale", &[2, 2], 1.0, "`w2_scale` has shape [2, 2]")]
#[case(SPIKES, "topk_ids", &[33, 2], 4.0, "`topk_ids`[0, 0] is 4; there are 4 experts")]
#[case(SPIKES, "topk_ids", &[33, 2], -2.0, "`topk_ids`[0, 0] is -2")]
fn a_bad_tensor_is_refused_by_name(
    #[case] id: &str,
    #[case] name: &str,
    #[case] shape: &[usize],
    #[case] value: f64,
    #[case] phrase: &str,
) {
    let Instance { mut memory, mut calls } = build(id);
    let bad = memory
        .add_values(calls[0].inputs[name].dtype, shape, &vec![value; shape.iter().product()])
        .unwrap();
    calls[0].inputs.insert(name.into(), bad);
    let refusal = calls[0].describe_outputs(&memory).unwrap_err().to_string();
    assert!(refusal.contains(phrase), "{refusal}");
}

#[test]
fn only_the_experts_in_use_are_built() {
    let Instance { memory, calls } =
        build("fused_moe/qwen36-35b-a3b-moe/tokens-1/bf16/fp8-w8a8/normal");
    let built: usize = memory.buffers()[calls[0].inputs["w1"].buffer]
        .extents()
        .iter()
        .map(ExactSizeIterator::len)
        .sum();
    assert_eq!(built >> 21, 8);
}

fn entry(m: usize, k: usize) -> serde_json::Value {
    json!({"BLOCK_SIZE_M": m, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": k, "num_warps": 4, "num_stages": 3, "SPLIT_K": 1})
}

#[rstest]
#[case(TUNED, json!({"1": entry(16, 64), "40": entry(32, 256)}).to_string(), 0, "4 pass")]
#[case(TUNED, json!({"1": entry(16, 64), "40": entry(48, 128)}).to_string(), 1, "`BLOCK_SIZE_M` comes to 48")]
#[case(TUNED, json!({"1": entry(1024, 128)}).to_string(), 1, "417792 bytes of shared memory")]
#[case(TUNED, json!({"8": {"BLOCK_SIZE_M": 16}}).to_string(), 2, "batch size 8: missing field `BLOCK_SIZE_N`")]
#[case(TUNED, json!({"8": entry(0, 64)}).to_string(), 2, "`BLOCK_SIZE_M` is 0")]
#[case(TUNED, json!({"big": entry(16, 64)}).to_string(), 2, "key `big` is not a batch size")]
#[case(TUNED, r#"{"8": {}, "8": {}}"#.into(), 2, "two entries")]
#[case(TUNED, "\u{feff}{}".into(), 2, "byte-order mark")]
#[case("E=4,N=128,device_name=NVIDIA_L4,dtype=fp8_w8a8,block_shape=[128,128]_down.json", json!({"1": entry(16, 128)}).to_string(), 0, "2 pass")]
#[case(TUNED, "[]".into(), 2, "not a JSON object")]
#[case(TUNED, "{}".into(), 2, "no entries")]
#[case("tuned.json", json!({"1": entry(16, 64)}).to_string(), 2, "the name must have the form")]
#[case("E=4,N=128,device_name=NVIDIA L4.json", json!({"1": entry(16, 64)}).to_string(), 2, "device_name=NVIDIA_L4.json")]
fn a_tuned_config_is_checked(
    #[case] name: &str,
    #[case] text: String,
    #[case] code: i32,
    #[case] phrase: &str,
) {
    let scratch = Scratch::new();
    let run = kernproof!("run", "--backend", "cpu", "--moe-config", scratch.file(name, text))
        .finish()
        .expect(code, &[phrase]);
    assert!(code != 2 || run.stderr.contains(name), "{}", run.stderr);
}

#[test]
fn the_shipped_config_is_taken_on_its_gpu_alone() {
    let name =
        "E=256,N=512,device_name=NVIDIA_H100_80GB_HBM3,dtype=fp8_w8a8,block_shape=[128,128].json";
    let file =
        tuned_files::read(format!("{}/../gpu/configs/{name}", env!("CARGO_MANIFEST_DIR")).as_ref())
            .unwrap();
    let (h100, operands) = (
        Target { device: "NVIDIA H100 80GB HBM3", ..Target::typical(90) },
        FileName::parse(name).unwrap().operands,
    );
    for (_, entry) in &file.0 {
        assert_eq!(Tiles::of(entry).unwrap().illegality(operands, 90, h100.shared_bytes), None);
    }
    // Hopper's own kernel takes no bias, so this call gets the tiled one.
    let Instance { memory, calls } =
        build("fused_moe/e256-top1-h128-n512/tokens-1/bf16/fp8-w8a8/bias/normal");
    let tuned = Tiles::of(&file.nearest(1).unwrap().1).unwrap();
    let is_tuned = |target| {
        let launched = check_support(&calls[0], &memory, &target).unwrap();
        launched.iter().any(|kernel| {
            kernel.to_string().contains(&format!("TILE_M={} TILE_N={} ", tuned.m, tuned.n))
        })
    };
    assert!(is_tuned(h100) && !is_tuned(Target::typical(90)));
}

/// `cargo xtask kernels` compiles all that [`kernels`] lists.
#[test]
fn what_is_selected_is_compiled_and_what_is_refused_says_why() {
    let (mut accepted, mut refused) = (0, 0);
    for dtype in [DType::BF16, DType::F16, DType::F32] {
        let attention = [64, 72, 100, 128, 256, 512, 640]
            .map(|size| format!("attention/4q2kv-d{size}/mixed-short/{dtype}/normal"));
        let modes =
            ["w8a8", "w8a16"].into_iter().filter(|mode| dtype != DType::F32 || *mode == "w8a8");
        let linear = modes.flat_map(|mode| {
            [256, 200].map(|k| format!("fp8_block_gemm/n64-k{k}/tokens-4/{dtype}/{mode}/normal"))
        });
        for id in attention.into_iter().chain(linear) {
            let Instance { memory, calls } = build(&id);
            for target in Target::all().into_iter().chain([Target::typical(75)]) {
                let outcome = check_support(&calls[0], &memory, &target);
                let (place, is_hopeless) =
                    (format!("{id} on {}", target.name()), target.capability < 80);
                let is_servable = match id.contains("gemm") {
                    true => id.contains("w8a16") || target.has_fp8(),
                    false => dtype != DType::F32 && !id.contains("d100") && !id.contains("d640"),
                };
                assert_eq!(outcome.is_ok(), is_servable && !is_hopeless, "{place}");
                match outcome {
                    Ok(launched) => {
                        assert!(
                            launched.iter().all(|kernel| kernels(&target).contains(kernel)),
                            "{place}"
                        );
                        accepted += 1;
                    }
                    Err(why) => {
                        assert!(
                            why.is::<Unsupported>() && why.to_string().len() > 20,
                            "{place}: {why}"
                        );
                        refused += 1;
                    }
                }
            }
        }
    }
    assert!(accepted > 100 && refused > 100, "{accepted} and {refused}");
}

#[rstest]
#[case("devices --capability 8.6", 0, &["typical GPU of SM 8.6", "chosen: tiled W8A16", "refused: wide W8A8 needs FP8 tensor cores"])]
#[case("devices --capability 8.65", 2, &["expected a compute capability: 8.0, 8.6"])]
#[case("run cast --backend cpu --capability 8.6", 2, &["--capability is for the back end cuda"])]
#[case("tune moe -o missing-folder", 2, &["missing-folder is not a folder"])]
fn commands_about_gpus_answer_without_one(
    #[case] line: &str,
    #[case] code: i32,
    #[case] phrases: &[&str],
) {
    let mut words = line.split(' ');
    let mut command = kernproof!(words.next().unwrap());
    command.args(words);
    command.finish().expect(code, phrases);
}
