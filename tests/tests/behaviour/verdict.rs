//! The verdict fails wrong kernels and passes honest ones.

use kernproof_reference::DType::{BF16, F32};
use kernproof_tests::{File, Run, kernproof};
use rstest::rstest;
use serde_json::json;

use crate::{Scratch, model, run_model};

const BF16_CASE: &str = "attention/4q2kv-d128/chunk-24of300/bf16/normal";

#[rstest]
#[case::zeros(BF16_CASE, "zeros", "outside their budget")]
#[case::one_nan(
    BF16_CASE,
    "one-nan",
    "1 of 12288 elements are outside their budget, 1 of them NaN"
)]
#[case::unwritten(BF16_CASE, "write-nothing", "never written")]
#[case::nan_in_a_token_that_is_not_judged(
    "attention/4q2kv-d64/prefill-99/bf16/judge2/normal",
    "one-nan",
    "is NaN"
)]
#[case::window_wide(
    "attention/inkling-local/decode-600/bf16/paged16/ladder",
    "window-wide",
    "worst: out[0,"
)]
#[case::window_narrow(
    "attention/inkling-local/decode-600/bf16/paged16/ladder",
    "window-narrow",
    "worst: out[0,"
)]
#[case::window_on_normal_inputs(
    "attention/4q2kv-d128/chunk-24of900/bf16/left511/normal",
    "window-wide",
    "`out`"
)]
#[case::scale_bf16(BF16_CASE, "scale-off", "`out`")]
#[case::scale_f16("attention/4q2kv-d512/decode-4099/f16/normal", "scale-off", "`out`")]
#[case::scale_with_an_fp8_cache(
    "attention/4q2kv-d128/chunk-24of300/bf16/kv-e4m3/normal",
    "scale-off",
    "`out`"
)]
#[case::last_key("attention/4q2kv-d64/decode-65537/bf16/ladder", "drop-last-key", "`out`")]
#[case::phantom_key("attention/4q2kv-d64/decode-65537/bf16/sunk", "phantom-key", "`out`")]
#[case::lse(BF16_CASE, "lse-off", "`lse`")]
#[case::past_the_end(BF16_CASE, "write-past-end", "guard zone, 0 bytes past the end of `out`")]
#[case::before_the_start(BF16_CASE, "write-before-start", "guard zone, 1 bytes before `out`")]
#[case::padding(
    "attention/4q2kv-d64/prefill-9/bf16/padded/normal",
    "write-padding",
    "of the buffer of `out`, in padding"
)]
#[case::input(BF16_CASE, "write-input", "in the input `q`, at [0, 0, 1]")]
#[case::other_slot(
    "kv_cache_write/4q2kv-d64/prefill-9/bf16/paged16/normal",
    "write-page-0",
    "`v_cache`[0, 0, 0, 0]"
)]
#[case::early_step(
    "attention/4q2kv-d64/prefill-9/bf16/paged16/write/normal",
    "write-page-0",
    "in the step kv_cache_write"
)]
fn a_fault_is_caught(#[case] id: &str, #[case] quirk: &str, #[case] phrase: &str) {
    run_model(id, "none", "{}").expect(0, &["1 pass"]);
    let run = run_model(id, quirk, "{}").expect(1, &[phrase, "rerun: "]);
    assert_eq!(run.statuses(), ["wrong"]);
}

/// Under the default precision, rounded partials could account for nearly as much error.
#[test]
fn a_truncated_output_is_caught_when_partials_are_f32() {
    let (id, precision) =
        ("attention/4q2kv-d128/chunk-24of300/bf16/ladder", r#"{"partials": "f32"}"#);
    run_model(id, "none", precision).expect(0, &["1 pass"]);
    run_model(id, "truncate-output", precision).expect(1, &["rounds-toward-zero"]);
}

/// Each passes by default. Where a declaration can deny the behaviour, that declaration fails,
/// which shows that the term is needed and that it is applied only where declared.
#[rstest]
#[case::fp8_inputs_and_p("bf16/qkv-e4m3", "fp8-p", Some(r#"{"p": "bf16"}"#))]
#[case::dequantized_cache("bf16/kv-e4m3", "dequantize", Some(r#"{"dequantized": "f32"}"#))]
#[case::dequantized_cache_f16("f16/kv-e5m2", "dequantize", Some(r#"{"dequantized": "f32"}"#))]
#[case::dequantized_q("bf16/qkv-e4m3", "dequantize", None)]
#[case::tanh_bf16("bf16/softcap50", "tanh-wobbles", Some(r#"{"tanh_error": 0}"#))]
#[case::tanh_f16("f16/softcap50", "tanh-wobbles", Some(r#"{"tanh_error": 0}"#))]
#[case::tanh_biased("f16/softcap50", "tanh-high", Some(r#"{"tanh_error": 0}"#))]
#[case::approximate_exp("f16", "exp-wobbles", Some(r#"{"exp_error": 0}"#))]
#[case::rounded_partials("bf16/sinks", "split", Some(r#"{"partials": "f32"}"#))]
#[case::p_normalised_first("f16", "normalise-first", None)]
#[case::all_at_once(
    "f16/kv-e4m3/softcap50/alibi",
    "split,dequantize,tanh-wobbles,exp-wobbles,tensor-cores",
    None
)]
fn an_honest_behaviour_passes(
    #[case] variants: &str,
    #[case] quirks: &str,
    #[case] denial: Option<&str>,
) {
    let ids = ["chunk-24of77", "chunk-24of1500", "decode-2"].map(|shape| {
        ["normal", "sunk", "ladder", "flat"]
            .map(|input| format!("attention/4q2kv-d128/{shape}/{variants}/{input}"))
    });
    let ids: Vec<&str> = ids.iter().flatten().map(String::as_str).collect();
    crate::run(&ids, &model(quirks, "{}")).finish().expect(0, &["12 pass"]);
    if let Some(denial) = denial {
        crate::run(&ids, &model(quirks, denial))
            .arg("--fail-fast")
            .finish()
            .expect(1, &["1 wrong"]);
    }
}

#[rstest]
#[case::alibi_from_absolute_positions(
    "attention/8q1kv-d64/decode-131072/f16/alibi/normal",
    "absolute-alibi"
)]
#[case::tensor_cores_truncate("attention/2q1kv-d64/decode-131072/f16/flat", "tensor-cores")]
#[case::equal_weights_round_alike("attention/2q1kv-d64/decode-3001/bf16/flat", "normalise-first")]
#[case::subnormal_weights("attention/2q1kv-d64/decode-131072/f16/normal", "normalise-first")]
#[case::one_large_term_in_a_dot_product("attention/4q1kv-d512/prefill-65/bf16/deep", "none")]
fn an_honest_behaviour_passes_at_its_extreme(#[case] id: &str, #[case] quirk: &str) {
    run_model(id, quirk, "{}").expect(0, &["1 pass"]);
}

#[rstest]
#[case("fp8-p", r#"{"p":"e4m3"}"#)]
#[case("prescale-q", r#"{"prescaled_q":true}"#)]
#[case("narrow-scores", r#"{"scores":"bf16"}"#)]
#[case("narrow-accumulator", r#"{"accumulator":"bf16"}"#)]
fn a_weaker_kernel_passes_only_if_it_says_so(#[case] quirk: &str, #[case] precision: &str) {
    let ids = ["normal", "ladder", "peaked"]
        .map(|input| format!("attention/4q2kv-d128/chunk-24of1500/bf16/{input}"));
    let ids = ids.each_ref().map(String::as_str);
    crate::run(&ids, &model(quirk, "{}")).finish().expect(1, &[precision]);
    crate::run(&ids, &model(quirk, precision)).finish().expect(0, &["3 pass"]);
}

fn verify_uniform_attention(params: serde_json::Value, v: &[f64], out: f64) -> i32 {
    let (scratch, keys) = (Scratch::new(), v.len() / 64);
    File::new(json!({"op": "attention", "params": params}))
        .with("in.q", BF16, &[64, 1, 8], &[0.0])
        .with("in.k", BF16, &[keys, 1, 8], &[1.0, -2.0, 0.5])
        .with("in.v", BF16, &[keys, 1, 64], v)
        .with("out.out", F32, &[64, 1, 64], &[out])
        .write(&scratch.path("case.safetensors"));
    kernproof!("verify", scratch.path("case.safetensors")).finish().code
}

#[test]
fn errors_that_are_all_alike_are_not_held_to_the_rms_limit() {
    // 1.00385 lies just below the midpoint of 1 and the next bf16 value.
    let (params, v) = (json!({"v_scale": 1.00385}), [1.0; 64 * 9]);
    assert_eq!(verify_uniform_attention(params.clone(), &v, 1.0), 0);
    assert_eq!(verify_uniform_attention(params.clone(), &v, 1.0078125), 0);
    assert_eq!(verify_uniform_attention(params, &v, 1.03125), 1);
}

#[test]
fn rounded_partials_that_cancel_are_allowed_for() {
    // The halves average +1 and -1, so rounding each to bf16 can leave 2^-9 of an exact 0.
    let v = [vec![1.0; 64 * 2048], vec![-1.0; 64 * 2048]].concat();
    assert_eq!(verify_uniform_attention(json!({}), &v, 1.0 / 512.0), 0);
    assert_eq!(verify_uniform_attention(json!({}), &v, 1.0 / 64.0), 1);
}
