//! Page plans, the command that shows them, and the TurboQuant cache.

use std::path::PathBuf;

use kernproof_cases::Instance;
use kernproof_reference::{DType, POISON};
use kernproof_tests::{File, Run, kernproof};
use rstest::rstest;
use serde_json::{Value, json};

use crate::{Scratch, build, planner, run, run_model};

const HYBRID: &str =
    "turboquant_attention/qwen36-35b-a3b-tp2/chunk-3of34/bf16/k8v4/pad/hybrid/nan/ladder";

/// The sizes of Qwen3.6-35B-A3B.
fn qwen(scratch: &Scratch, changes: Value) -> PathBuf {
    let mut config = json!({
        "model_type": "qwen3_5_moe", "num_hidden_layers": 40, "full_attention_interval": 4, "max_position_embeddings": 262144,
        "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256, "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    scratch.file("config.json", config.to_string())
}

#[rstest]
#[case("--tp 2 --memory 20GiB", 0, &["21,474,836,480 bytes", "pages of 6,208 bytes", "pages of 1,073,152 bytes", "1,073,984", "strict refuses"])]
#[case("--tp 2 --memory 20g --block-size 2096", 0, &["20,000,000,000 bytes", "813,248", "1,626,496", "warning: the LCM makes every page 51.6%"])]
#[case("--memory 1.5MiB", 2, &["1572864 bytes hold 0 blocks", "no policy has a plan"])]
#[case("--memory 0", 2, &["must be positive"])]
#[case("--memory 20GiBs", 2, &["such as 20GiB"])]
#[case("--memory 99999999999TB", 2, &["too large"])]
#[case("--tp 3", 2, &["config.json", "--tp 3 does not divide"])]
#[case("--block-size 0", 2, &["`block_size` is 0"])]
#[case("--max-model-len 0", 2, &["--max-model-len is 0"])]
fn pages_shows_each_policy(#[case] flags: &str, #[case] code: i32, #[case] phrases: &[&str]) {
    let scratch = Scratch::new();
    let mut command =
        kernproof!("pages", qwen(&scratch, json!({})), "--kv-cache", "turboquant_k8v4");
    command.args(flags.split(' ')).finish().expect(code, phrases);
}

#[test]
fn a_cheap_lcm_is_shown_without_a_warning() {
    // A state of 12,648,448 bytes.
    let state = json!({"linear_conv_kernel_dim": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 192, "linear_key_head_dim": 128, "linear_value_head_dim": 128});
    let scratch = Scratch::new();
    let config = qwen(&scratch, state);
    let run = kernproof!("pages", config, "--kv-cache", "turboquant_k8v4", "--memory", "80 GB")
        .finish()
        .expect(0, &["80,000,000,000"]);
    assert!(!run.stdout.contains("warning"), "{}", run.stdout);
    kernproof!("pages", config, "--kv-cache", "turboquant_k8v5")
        .finish()
        .expect(2, &["did you mean `turboquant_k8v4`"]);
}

#[test]
fn pages_reads_a_mamba_hybrid() {
    let scratch = Scratch::new();
    let config = json!({
        "num_hidden_layers": 4, "hybrid_override_pattern": "M-*M", "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
        "mamba_num_heads": 128, "mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 128, "conv_kernel": 4,
    });
    let phrases =
        ["2 mamba layers, states of [[3, 10240], [128, 64, 128]]", "1 full layers, 8 x 128"];
    kernproof!("pages", scratch.file("config.json", config.to_string()))
        .finish()
        .expect(0, &phrases);
}

#[test]
fn an_outside_planner_is_asked_again() {
    let plan = r#"{"input_page_bytes": [12416, 12648448], "page_bytes": 12651904, "block_sizes": [16304, 16], "padding_bytes": [0, 3456]}"#;
    let broken = ["a plan that is fed back stays as it is", "the layers in reverse"];
    run(&["unify_page_sizes/pr-40128/pages/pad/valid"], &planner(plan)).finish().expect(1, &broken);
}

#[rstest]
#[case(HYBRID, "content-stride", &["in the step turboquant_encode", "page-stride-from-content", "stray write"])]
#[case(HYBRID, "write-page-end", &["stray write: 1 bytes changed", "which the call does not address"])]
#[case(HYBRID, "write-other-layer", &["stray write: 1 bytes changed"])]
#[case("turboquant_attention/qwen36-35b-a3b/decode-3from511/bf16/k8v4/padding8960/ladder", "content-stride", &["outside their budget"])]
fn a_kernel_that_leaves_its_pages_fails(
    #[case] id: &str,
    #[case] quirk: &str,
    #[case] phrases: &[&str],
) {
    run_model(id, quirk, "{}").expect(1, phrases);
}

#[test]
fn a_hybrid_pool_holds_states_pages_and_poison() {
    let Instance { memory, calls } = build(HYBRID);
    let (first, second) = (&calls[0].inputs["cache"], &calls[2].inputs["cache"]);
    assert_eq!((first.buffer, first.shape[1]), (second.buffer, 1_073_152));
    assert_eq!(second.offset - first.offset, first.count());
    let pool = memory.tensor(first).unwrap().to_bytes();
    let used =
        |page: &[u8]| page.iter().rposition(|byte| *byte != POISON).map_or(0, |last| last + 1);
    let ends: Vec<usize> = pool.chunks(1_073_152).map(used).filter(|end| *end > 0).collect();
    assert_eq!(ends.iter().filter(|end| **end == 1_073_152).count(), 3);
    assert_eq!(ends.iter().filter(|end| **end <= 16 * 388).count(), 2);
}

/// A key of two channels, and values 0 and 15 with one on a tie and one clear of it.
#[rstest]
#[case(0x43, 0x3C00, "1 pass")]
#[case(0x42, 0x3C00, "1 pass")]
#[case(0x41, 0x3C00, "1 as value code 2; expected 3")]
#[case(0x53, 0x3C00, "5 as value code 3; expected 4")]
#[case(0x43, 0x3C01, "as its scale; expected 1")]
fn only_a_code_on_a_tie_may_fall_either_way(
    #[case] codes: u8,
    #[case] scale: u16,
    #[case] phrase: &str,
) {
    let (scratch, [low, high]) = (Scratch::new(), scale.to_le_bytes());
    let slot = [0x38, 0x38, 0x38, 0x38, 0xF0, codes, low, high, 0, 0].map(f64::from);
    File::new(json!({"op": "turboquant_encode", "params": {"preset": "turboquant_k8v4"}}))
        .with("in.key", DType::F32, &[1, 1, 4], &[1.0])
        .with("in.value", DType::F32, &[1, 1, 4], &[0.0, 15.0, 2.5, 4.4])
        .with("out.slots", DType::U8, &[1, 1, 10], &slot)
        .write(&scratch.path("slot.safetensors"));
    kernproof!("verify", scratch.path("slot.safetensors"))
        .finish()
        .expect(i32::from(phrase != "1 pass"), &[phrase]);
}

#[test]
fn explain_shows_what_a_preset_costs() {
    let shown = kernproof!(
        "explain",
        "turboquant_attention/qwen36-35b-a3b/decode-9/bf16/k8v4-ampere/normal"
    )
    .finish();
    let shown =
        shown.expect(0, &["* turboquant_k8v4, e4b15", "388", "clips keys to ±1.75: 8."]).stdout;
    let key_error = |name: &str| -> f64 {
        let line = shown
            .lines()
            .rfind(|line| line.contains(name) && line.contains('%') && !line.contains("clips"))
            .unwrap();
        line.split_whitespace().find_map(|word| word.strip_suffix('%')).unwrap().parse().unwrap()
    };
    assert!(
        key_error("e4m3") < 3.0
            && key_error("e4b15") > key_error("4bit")
            && key_error("3bit") > 17.0,
        "{shown}"
    );
}

#[rstest]
#[case(
    "turboquant_encode/2q2kv-d96/prefill-9/4bit/normal",
    "the head size is 96; a codebook key needs a power of two"
)]
#[case("turboquant_encode/2q2kv-d9/prefill-9/k8v4/normal", "the head size is 9")]
#[case("turboquant_decode/2q2kv-d64/prefill-9/normal", "parameter `preset` is missing")]
#[case(
    "turboquant_attention/2q2kv-d64/decode-9/preset=turboquant_2bit_nc/normal",
    "unknown value `turboquant_2bit_nc`"
)]
#[case(
    "turboquant_attention/qwen36-35b-a3b/decode-9/k8v4/strict/hybrid/normal",
    "12416 bytes does not divide the common page of 2146304"
)]
fn a_bad_case_is_refused_with_its_numbers(#[case] id: &str, #[case] phrase: &str) {
    run(&[id], "cpu").finish().expect(2, &[phrase]);
}
