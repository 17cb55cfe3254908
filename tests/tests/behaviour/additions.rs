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
    let run = run.expect(2, &[&format!("`{name}` makes no difference to it")]);
    assert_eq!(run.statuses(), ["unsupported"]);
}

#[rstest]
#[case("cpu", "pass")]
#[case("cpu,mask-inverted", "wrong")]
fn a_kernel_that_reacts_to_a_feature_is_judged(#[case] quirks: &str, #[case] status: &str) {
    assert_eq!(run_model(MASKED, quirks, "{}").statuses(), [status]);
}
