//! A kernel is judged on a later feature, such as a mask, only once it has shown that it knows of it.

use rstest::rstest;

use crate::run_model;

const MASKED: &str = "attention/4q2kv-d64/prefill-40/bf16/masked/normal";

/// The model's own attention is older than all of these, and overlooks them.
#[rstest]
#[case("masked", "mask")]
#[case("chunks16", "chunk_size")]
#[case("spans9", "spans")]
#[case("sequence-descales", "descales")]
fn a_kernel_that_overlooks_a_feature_is_neither_accused_nor_passed(
    #[case] variant: &str,
    #[case] name: &str,
) {
    let run = run_model(&MASKED.replace("masked", variant), "", "{}");
    let run = run.expect(2, &[&format!("the kernel ignores `{name}`")]);
    assert_eq!(run.statuses(), ["unsupported"]);
}

#[rstest]
#[case("cpu", "pass")]
#[case("cpu,mask-inverted", "wrong")]
fn a_kernel_that_reacts_to_a_feature_is_judged(#[case] quirks: &str, #[case] status: &str) {
    assert_eq!(run_model(MASKED, quirks, "{}").statuses(), [status]);
}

/// It takes every `scoring` but the first for a sigmoid, as an adapter with one `else` does.
#[rstest]
#[case(r#"scoring="sigmoid""#, "unsupported")]
#[case("", "pass")]
#[case("softplus-unrooted", "wrong")]
fn a_new_value_is_judged_unless_the_kernel_takes_it_for_an_older_one(
    #[case] quirks: &str,
    #[case] status: &str,
) {
    let run = run_model("moe_route/e24-top4/tokens-9/f32/sqrtsoftplus/normal", quirks, "{}");
    assert_eq!(run.statuses(), [status]);
}

#[test]
fn a_kernel_that_fails_on_a_new_format_has_not_shown_that_it_serves_it() {
    let run = run_model(
        "fused_moe/e4-top2-h128-n64/tokens-5/bf16/w-int4/normal",
        r#"quant="none""#,
        "{}",
    );
    run.expect(2, &["seems to know no `quant` other than none, fp8_w8a8, fp8_w8a16"]);
}
