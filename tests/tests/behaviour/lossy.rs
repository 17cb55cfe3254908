//! Quantized and sparse attention: open decisions are allowed for, and nothing else is.

use kernproof_cases::{Catalog, Tier};
use kernproof_reference::Operation;
use kernproof_tests::{Run, kernproof};
use rstest::rstest;
use serde_json::Value;

use crate::{model, run_model};

#[rstest]
#[case("v-along-channels", "chunk-24of200/bf16/nvfp4")]
#[case("p-after-normalising", "chunk-24of200/bf16/nvfp4")]
#[case("p-after-normalising", "chunk-24of200/bf16/p-fp8")]
#[case("denominator-quantized", "chunk-24of200/bf16/nvfp4")]
#[case("kv_tile=64", "chunk-24of200/bf16/p-fp4")]
#[case("sparse-decode", "mixed/bf16/2of4")]
#[case("sparse-by-magnitude", "chunk-24of200/bf16/nvfp4/2of4")]
#[case("dense_recent_tokens=63", "chunk-24of200/bf16/2of4")]
#[case("scale-off", "chunk-24of200/bf16/nvfp4/2of4")]
fn a_fault_is_caught_in_the_output_alone(#[case] quirk: &str, #[case] case: &str) {
    let id = format!("attention/4q2kv-d64/{case}/normal");
    run_model(&id, "none", "{}").expect(0, &["1 pass"]);
    run_model(&id, quirk, "{}").expect(1, &["`out`: "]);
}

/// `parts` means nothing to attention, but each id has its own seed. The declaration is the
/// strictest that these kernels meet.
#[rstest]
fn an_honest_variant_passes_on_a_thousand_seeds(
    #[values("reversed-sums", "exp2", "nudged-scores")] quirk: &str,
    #[values("bf16/nvfp4/2of4/recent4", "f16/p-fp8/4of8/recent4")] features: &str,
) {
    let ids: Vec<String> = (1..=1000)
        .map(|seed| format!("attention/2q1kv-d32/chunk-8of90/{features}/parts{seed}/normal"))
        .collect();
    let ids: Vec<&str> = ids.iter().map(String::as_str).collect();
    let backend = model(quirk, r#"{"exp_error": 1e-6, "partials": "f32"}"#);
    let run = crate::run(&ids, &backend).report().expect(0, &["1000 pass"]);
    let count =
        |key: &str| run.records.iter().map(|r| r["outputs"][0][key].as_f64().unwrap()).sum::<f64>();
    let share = count("widened") / count("elements");
    assert!(share > 0.0 && share < 0.15, "{share} of the budgets were widened");
}

/// Every case of `full` with the feature on fails `cpu` with the feature off.
#[rstest]
fn each_case_fails_a_kernel_that_ignores_its_feature(#[values(0, 1, 2, 3, 4, 5)] feature: usize) {
    let op = Operation::named("attention").unwrap();
    let off = op.approximations()[feature].off();
    let cases = Catalog::load(&[])
        .unwrap()
        .select(&["attention".into(), "kv_cache_write".into()], Tier::Full)
        .unwrap();
    let uses = |case: &&kernproof_cases::Case| {
        let differs = |(key, off): (&String, &Value)| case.facts(op)[key] != *off;
        let is_decode = case.id.contains("/decode-") && off.contains_key("sparsity_n");
        off.iter().any(differs) && !is_decode && (case.op == "attention" || case.id.contains("fp4"))
    };
    let ids: Vec<&str> = cases.iter().filter(uses).map(|case| case.id.as_str()).collect();
    assert!(ids.len() >= 15);
    let quirks: Vec<String> = off.iter().map(|(key, value)| format!("{key}={value}")).collect();
    let run = crate::run(&ids, &model(&format!("cpu,{}", quirks.join(",")), "{}")).report();
    let spared: Vec<&Value> =
        run.records.iter().filter(|r| r["status"] != "wrong").map(|r| &r["id"]).collect();
    assert!(spared.is_empty() && run.records.len() == ids.len(), "{spared:#?}\n{}", run.stderr);
}

#[test]
fn full_has_a_hundred_such_cases() {
    let count = |extra: &[&str]| {
        kernproof!("list", "attention", "--tier=full").args(extra).finish().stdout.lines().count()
    };
    assert!(count(&[]) - count(&["--skip-tag=lossy"]) >= 100);
}

#[test]
fn a_kernel_without_these_features_is_told_how_to_leave_them_out() {
    let quirks = r#"q_qdq="none",k_qdq="none",p_qdq="none",v_qdq="none""#;
    run_model("attention/4q2kv-d64/prefill-40/bf16/nvfp4/normal", quirks, "{}")
        .expect(1, &["--skip-tag lossy"]);
}

#[test]
fn serving_crosses_a_block_and_a_page_in_decode() {
    let id = "attention/inkling-local/prefill-94/bf16/paged16/nvfp4/2of4/serve4/normal";
    let instance =
        Catalog::load(&[]).unwrap().select(&[id.into()], Tier::Smoke).unwrap()[0].build(0).unwrap();
    let attentions = instance.calls.iter().filter(|call| call.op == "attention");
    let lengths: Vec<f64> = attentions
        .map(|call| instance.memory.tensor(&call.inputs["seq_lens_k"]).unwrap().get(0))
        .collect();
    assert_eq!((instance.calls.len(), lengths), (15, vec![94.0, 95.0, 96.0, 97.0, 98.0]));
}

#[test]
fn explain_shows_the_purpose_and_what_each_approximation_costs() {
    let id = "attention/inkling-local/mixed-short/bf16/paged16/nvfp4/2of4/recent16/normal";
    let run = kernproof!("explain", id).finish().expect(0, &["purpose: ", "window_left = 511"]);
    let cost = |name: &str| -> f64 {
        let line = run.stdout.lines().find_map(|line| line.trim().strip_prefix(name)).unwrap();
        line.split('%').next().unwrap().trim().parse().unwrap()
    };
    // NVFP4 leaves a relative error near 10% in normal values.
    assert!((7.0..13.0).contains(&cost("V in NVFP4")));
    for name in ["Q in NVFP4", "K in NVFP4", "quantized P", "N:M sparsity"] {
        assert!(cost(name) > 1.0 && cost(name) < cost("all together"), "{}", run.stdout);
    }
    assert!(
        !kernproof!("explain", "cast/e2m1/decode/edges")
            .finish()
            .expect(0, &[])
            .stdout
            .contains("accuracy")
    );
}
