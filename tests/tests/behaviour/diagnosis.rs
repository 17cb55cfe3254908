//! A wrong result is located, named where that can be shown, and grouped with its like.

use kernproof_tests::{Run, kernproof};
use rstest::rstest;

use crate::confusions::{BATCH, SHAPE};
use crate::{model, run_model};

/// A cause that any operation can have, a quirk, a case, and a phrase of the explanation.
const GENERAL: &[(&str, &str, &str, &str)] = &[
    ("constant-factor", "three-percent", PREFILL, "3.0% too large"),
    ("constant-factor", "three-percent", PRODUCT, "3.0% too large"),
    ("never-written", "late-rows-unwritten", PRODUCT, "4 of the 12 rows"),
    ("rows-are-zero", "late-rows-zero", PREFILL, "first out[2, 0]"),
    ("nan-on-empty-rows", "empty-rows-nan", EMPTY_ROWS, "are NaN"),
    ("empty-rows-wrong", "empty-rows-one", EMPTY_ROWS, "nothing to sum"),
    ("rows-of-another-head", "heads-swapped", PREFILL, "out[0, 0] holds the result of out[0, 1]"),
    ("rows-of-another-sequence", "tokens-rotated", BATCH, "holds the result of out[1, 0]"),
    ("rows-misplaced", "tokens-rotated", PRODUCT, "y[0] holds the result of y[1]"),
    ("sum-stalls", "narrow-accumulator", "attention/2q1kv-d64/decode-65000/bf16/flat", "too small"),
    ("sum-overflows", "narrow-accumulator", LARGE_VALUES, "running sum in f16"),
    (
        "better-candidates-left-out",
        "miss-best",
        "topk/latent-4h/decode-100/top16/normal",
        "leaves out key",
    ),
];
const PREFILL: &str = "attention/4q2kv-d64/chunk-9of40/f16/normal";
const EMPTY_ROWS: &str = "attention/8q2kv-d64/empty-rows/bf16/normal";
const LARGE_VALUES: &str = "attention/2q1kv-d64/decode-600/f16/magnitude=1000/flat";
const PRODUCT: &str = "fp8_block_gemm/n64-k256/tokens-12/normal";

#[test]
fn each_general_cause_is_diagnosed_and_explained() {
    for (name, quirk, id, phrase) in GENERAL {
        run_model(id, quirk, "{}").expect(1, &[&format!(": {name}: "), phrase]);
        kernproof!("explain", name).finish().expect(0, &["A fault: "]);
    }
    for cause in kernproof_judge::GENERAL_CAUSES {
        assert!(GENERAL.iter().any(|tested| tested.0 == cause.name), "{} has no test", cause.name);
    }
}

#[test]
fn a_dropped_key_is_named() {
    let id = "attention/4q2kv-d64/decode-70/bf16/ladder";
    run_model(id, "drop-last-key", "{}").expect(1, &["lacks the last 1 key: key 69"]);
}

#[rstest]
fn an_unknown_fault_gets_no_name(
    #[values("zeros", "one-nan", "window-wide,head-modulo")] quirks: &str,
) {
    let run = run_model(&format!("{SHAPE}/left99/ladder"), quirks, "{}").expect(1, &["where: "]);
    assert!(!run.stdout.contains("why:"), "{}", run.stdout);
}

#[rstest]
#[case("8q2kv-d64/prefill-300/bf16/left99/flat", "window_left=-1", "from row 10")]
#[case("8q2kv-d64/mixed-short/bf16/normal", "top-left", "sequences 0, 2, 3 (3 of 4)")]
#[case(
    "4q2kv-d64/prefill-9/bf16/normal",
    "head-modulo",
    "every row; heads 1, 2 (2 of 4); every channel"
)]
#[case(
    "4q2kv-d64/prefill-9/bf16/normal",
    "one-nan",
    "row 4 (1 of 9); head 2 (1 of 4); channel 3 (1 of 64)"
)]
fn the_place_is_described(#[case] case: &str, #[case] quirk: &str, #[case] phrase: &str) {
    run_model(&format!("attention/{case}"), quirk, "{}").expect(1, &[phrase]);
}

#[test]
fn a_hundred_failures_with_one_cause_are_one_group() {
    let ids: Vec<String> = (20..120)
        .map(|keys| format!("attention/2q1kv-d64/chunk-3of{keys}/bf16/left9/ladder"))
        .collect();
    let ids: Vec<&str> = ids.iter().map(String::as_str).collect();
    let run = crate::run(&ids, &model("window-wide", "{}")).finish();
    let run =
        run.expect(1, &["100 x window-one-too-wide", "all have: 2q1kv-d64, bf16, left9, ladder"]);
    assert!(run.stdout.lines().count() < 24, "{}", run.stdout);
}

/// No declaration admits a sum that has stalled, so that one is reported as a fault.
#[test]
fn an_accumulator_in_16_bits_is_diagnosed_by_name() {
    let ids = ["chunk-24of1500/bf16/normal", "decode-16000/bf16/flat", "decode-65000/bf16/normal"];
    let ids = ids.map(|rest| format!("attention/8q2kv-d64/{rest}"));
    let mut command =
        crate::run(&ids.each_ref().map(String::as_str), &model("narrow-accumulator", "{}"));
    command.finish().expect(1, &["2 x accumulator-in-16-bits: ", "why: sum-stalls: "]);
}

#[rstest]
#[case("keep-scale", true)]
#[case("default-scale", false)]
fn state_is_blamed_only_if_each_call_is_right_alone(#[case] quirk: &str, #[case] is_state: bool) {
    let run = run_model(&format!("{SHAPE}/then/scale=0.3/normal"), quirk, "{}").expect(1, &[]);
    assert_eq!(run.stdout.contains("why: state-between-calls"), is_state, "{}", run.stdout);
}

#[test]
fn crashes_with_one_message_are_one_group() {
    let backend = model("fail-f16", "{}");
    kernproof!("run", "attention/llama3-8b/mixed-short/f16", "--backend", backend)
        .finish()
        .expect(1, &[" x attention: illegal address"]);
}
