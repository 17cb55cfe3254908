//! Coarse arithmetic is measured and named, and a fault is never taken for it.

use kernproof_tests::{Finished, Run, kernproof};
use rstest::rstest;
use serde_json::{Value, json};

use crate::{model, run, run_model};

const CASES: [&str; 3] = [
    "attention/4q2kv-d128/chunk-24of1500/bf16/normal",
    "attention/4q2kv-d128/chunk-24of1500/bf16/ladder",
    "attention/4q2kv-d128/chunk-24of1500/bf16/peaked",
];
const TIGHT: &str = "attention/4q2kv-d128/chunk-24of300/bf16/tight";
const WEAKEST: &str = r#"{"p": "e5m2", "dequantized": "e5m2", "accumulator": "bf16",
    "partials": "bf16", "scores": "bf16", "exp_error": 0.0625, "round_toward_zero": true}"#;

fn measured(ids: &[&str], quirks: &str, precision: &str) -> Finished {
    run(ids, &model(quirks, precision)).args(["--precision", "measured"]).report()
}

#[rstest]
#[case("fp8-p", "p", json!("e4m3"), "p-in-fp8")]
#[case("prescale-q", "prescaled_q", json!(true), "prescaled-q")]
#[case("narrow-scores", "scores", json!("bf16"), "scores-in-16-bits")]
#[case("narrow-accumulator", "accumulator", json!("bf16"), "accumulator-in-16-bits")]
fn undeclared_arithmetic_fails_by_default_and_passes_once_it_is_measured(
    #[case] quirk: &str,
    #[case] key: &str,
    #[case] value: Value,
    #[case] cause: &str,
) {
    let line = format!(r#""precision": {{"{key}": {value}}}"#);
    let failed = run(&CASES, &model(quirk, "{}")).finish();
    failed.expect(1, &["only arithmetic that was not declared", cause, &line]);

    for record in measured(&CASES, quirk, "{}").expect(0, &["3 pass"]).records {
        assert_eq!(record["precision_source"], "measured");
        assert_eq!(record["measured"][key], value, "{record}");
    }
    kernproof!("explain", cause).finish().expect(0, &[&format!("`{key}`")]);
}

#[rstest]
fn a_small_fault_is_offered_no_precision(
    #[values("three-percent", "three-percent,narrow-scores", "scale-off")] quirks: &str,
) {
    let ids = [CASES[0], "attention/4q2kv-d128/chunk-24of300/f16/normal"];
    let by_default = run(&ids, &model(quirks, "{}")).report().expect(1, &[]);
    assert!(!by_default.stdout.contains("would pass"), "{}", by_default.stdout);
    assert_eq!(measured(&ids, quirks, "{}").statuses(), ["wrong", "wrong"]);
}

#[test]
fn no_declaration_hides_a_fault_on_a_tight_case() {
    run_model(TIGHT, "fp8-p,narrow-scores,narrow-accumulator", WEAKEST).expect(0, &["1 pass"]);
    run_model(TIGHT, "three-percent", WEAKEST).expect(1, &["constant-factor", "declared: "]);
}

#[test]
fn a_declaration_that_is_weaker_than_the_kernel_is_pointed_out() {
    let id = "attention/4q2kv-d128/chunk-24of300/bf16/normal";
    let needless = run_model(id, "none", r#"{"p": "e4m3"}"#).expect(0, &[]);
    assert_eq!(needless.records[0]["overdeclared"], json!(["p"]));
    let needed = run_model(id, "fp8-p", r#"{"p": "e4m3"}"#).expect(0, &[]);
    assert_eq!(needed.records[0]["overdeclared"], Value::Null);
}

#[rstest]
#[case("cpu", json!({}))]
#[case("narrow-scores", json!({"scores": "bf16"}))]
fn probe_prints_what_to_declare(#[case] quirk: &str, #[case] precision: Value) {
    let mut command = kernproof!("probe", "attention", "--json", "--backend", model(quirk, "{}"));
    let finished = command
        .args(["--skip-tag", "lossy", "--set", "q_heads=2", "--set", "kv_heads=1"])
        .finish()
        .expect(0, &[]);
    let found = &serde_json::from_str::<Value>(&finished.stdout).unwrap()["operations"];
    assert_eq!(found["attention"]["precision"], precision);
    assert_eq!(found["attention"]["failed_controls"], json!({}));
}

/// With this scale, the roundings of many products of the probe cancel.
#[test]
fn a_q_that_is_prescaled_by_log2_e_is_measured() {
    let id = "attention/8q4kv-d64/mixed-short/bf16/scale=0.18033688/normal";
    run_model(id, "prescale-q", "{}").expect(1, &["prescaled-q"]);
}
