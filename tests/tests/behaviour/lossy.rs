//! Quantized and sparse attention: open decisions are allowed for, and nothing else is.

use kernproof_cases::{Case, Catalog, Instance, Tier};
use kernproof_gpu::Backend;
use kernproof_gpu::cpu::Cpu;
use kernproof_judge::{Evidence, KernelResult};
use kernproof_reference::{Memory, Operation, Params};
use kernproof_tests::{Run, kernproof};
use rayon::prelude::*;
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

/// Every case of `full` with a feature on fails `cpu` with that feature off. No command is run, since
/// it would build and diagnose each case once for every feature.
#[test]
fn each_case_fails_a_kernel_that_ignores_its_feature() {
    let op = Operation::named("attention").unwrap();
    let features = Vec::from_iter(op.approximations().iter().map(|feature| feature.off()));
    let filters = ["attention".into(), "kv_cache_write".into()];
    let cases = Catalog::load(&[]).unwrap().select(&filters, Tier::Full).unwrap();
    let uses = |case: &Case, off: &Params| {
        let differs = |(key, off): (&String, &Value)| case.facts(op)[key] != *off;
        let is_decode = case.id.contains("/decode-") && off.contains_key("sparsity_n");
        off.iter().any(differs) && !is_decode && (case.op == "attention" || case.id.contains("fp4"))
    };
    for off in &features {
        assert!(cases.iter().filter(|case| uses(case, off)).count() >= 15, "{off:?}");
    }
    let spared = cases.par_iter().with_max_len(1).flat_map_iter(|case| {
        let used = features.iter().filter(|off| uses(case, off)).collect();
        passing_with(case, used).into_iter().map(|off| format!("{}: {off:?}", case.id))
    });
    assert_eq!(spared.collect::<Vec<_>>(), [""; 0]);
}

/// Those sets of parameters with which `cpu` passes the case, though they replace the case's own.
fn passing_with<'a>(case: &Case, mut changes: Vec<&'a Params>) -> Vec<&'a Params> {
    if changes.is_empty() {
        return changes;
    }
    let Instance { mut memory, calls } = case.build(0).unwrap();
    for call in &calls {
        let expected = call.expect(&memory, &case.scope()).unwrap();
        changes.retain(|change| {
            let mut changed = call.clone();
            for (key, value) in &mut changed.params {
                *value = change.get(key).unwrap_or(value).clone();
            }
            if changed == *call {
                return true;
            }
            let mut work = Memory::default();
            memory.buffers().iter().for_each(|buffer| _ = work.push(buffer.try_clone().unwrap()));
            Cpu.run(&changed, &mut work).unwrap();
            let buffers = work.into_buffers().into_iter().enumerate().collect();
            let after = KernelResult { buffers, ..KernelResult::default() };
            Evidence::in_memory(call, &memory, &after).unwrap().judge(&expected).is_ok()
        });
        if changes.is_empty() {
            break;
        }
        Cpu.run(call, &mut memory).unwrap();
    }
    changes
}

#[test]
fn a_feature_that_changes_nothing_is_noticed() {
    let id = "attention/2q1kv-d64/prefill-3/bf16/2of4/recent4/normal";
    let case = Catalog::load(&[]).unwrap().unlisted(id).unwrap();
    let off = Params::from_iter([("sparsity_n".into(), 0.into())]);
    assert_eq!(passing_with(&case, vec![&off]), [&off]);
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
