//! Operations, cases, goldens and kernels keep in step. Nothing here needs a GPU.

use std::collections::{BTreeSet, HashSet};

use kernproof_cases::{Case, Catalog, Instance, Tier};
use kernproof_golden::Golden;
use kernproof_gpu::Unsupported;
use kernproof_gpu::cuda::{Kernel, Target, check_support, kernels, workspace_bytes};
use kernproof_reference::Operation;
use rayon::prelude::*;
use rstest::rstest;

use crate::build;

#[test]
fn every_operation_has_smoke_cases_and_every_listed_case_a_golden() {
    let catalog = Catalog::load(&[]).unwrap();
    let goldens = kernproof_golden::embedded().unwrap();
    for op in Operation::all() {
        catalog.select(&[op.name().into()], Tier::Smoke).unwrap();
        assert!(
            catalog.select(&[op.name().into()], Tier::Full).unwrap().len() >= 10,
            "{}",
            op.name()
        );
    }
    let ids: HashSet<String> =
        kernproof_golden::pinned_cases(&catalog).unwrap().into_iter().map(|case| case.id).collect();
    assert_eq!(ids, goldens.into_keys().collect());
}

#[rstest]
#[case::value(1, |x: f64| x * 1.001)]
#[case::bound(2, |x: f64| x * 1.01)]
#[case::sigma(3, |x: f64| x * 1.01)]
fn a_golden_notices_drift(#[case] field: usize, #[case] drift: fn(f64) -> f64) {
    let id = "attention/llama3-8b/mixed-short/f16/alibi/normal";
    let catalog = Catalog::load(&[]).unwrap();
    let case = &catalog.select(&[id.into()], Tier::Smoke).unwrap()[0];
    let fresh = Golden::compute(case).unwrap();
    let pinned = &kernproof_golden::embedded().unwrap()[id];
    pinned.check(&fresh).unwrap();
    assert!(pinned.check_inputs(&case.build(1).unwrap()).is_err());

    let mut json = serde_json::to_value(pinned).unwrap();
    let number = &mut json["outputs"]["out"][1][field];
    *number = match number.as_str() {
        Some(text) => drift(text.parse().unwrap()).to_string().into(),
        None => drift(number.as_f64().unwrap()).into(),
    };
    assert!(serde_json::from_value::<Golden>(json).unwrap().check(&fresh).is_err());
}

/// The tiles of products with weights are free, so only one size of them is listed.
fn without_tiles(kernel: &Kernel) -> String {
    let mut name = kernel.to_string();
    name.truncate(
        name.find(" TILE_M").filter(|_| kernel.name() == "tiled_gemm").unwrap_or(name.len()),
    );
    name
}

#[test]
fn full_is_supported_on_every_target_and_launches_every_kernel() {
    let catalog = Catalog::load(&[]).unwrap();
    let mut launched = Target::all().map(|_| HashSet::new());
    for case in catalog.select(&[], Tier::Full).unwrap() {
        let Instance { memory, calls } = case.build(0).unwrap();
        for call in &calls {
            let declared = call.operation().unwrap().output_names();
            assert!(
                call.outputs.keys().all(|name| declared.contains(&name.as_str())),
                "{}",
                case.id
            );
        }
        for (target, launched) in Target::all().iter().zip(&mut launched) {
            for call in calls.iter().filter(|call| !call.outputs.is_empty()) {
                match check_support(call, &memory, target) {
                    Ok(kernels) => launched.extend(kernels.iter().map(without_tiles)),
                    Err(why) => {
                        // Only the largest query groups and tiles may not fit a small GPU.
                        let says = |phrase: &str| why.to_string().contains(phrase);
                        let is_too_large = target.shared_bytes < 100 << 10
                            && (says("`q_tile`") || says("tiles of 16 x 256 x 256"));
                        assert!(
                            is_too_large || (!target.has_fp8() && says("FP8 tensor cores")),
                            "{}: {why}",
                            case.id
                        );
                    }
                }
            }
        }
    }
    for (target, launched) in Target::all().iter().zip(launched) {
        let compiled: HashSet<_> = kernels(target).iter().map(without_tiles).collect();
        let odd: Vec<String> =
            compiled.symmetric_difference(&launched).map(ToString::to_string).collect();
        assert!(odd.is_empty(), "{}: {odd:#?}", target.name());
    }
}

#[test]
fn cuda_plans_or_refuses_the_sweep_with_kernels_that_are_compiled_here() {
    let cases = Catalog::load(&[]).unwrap().sample_of_sweep(&[], 7).unwrap();
    let targets = [86, 90].map(|capability| {
        let target = Target::typical(capability);
        (HashSet::<_>::from_iter(kernels(&target).iter().map(without_tiles)), target)
    });
    let complaints = |case: &Case| {
        let Instance { memory, calls } = case.build(0).unwrap();
        let mut complaints = Vec::new();
        for call in calls.iter().filter(|call| !call.outputs.is_empty()) {
            for (compiled, target) in &targets {
                match check_support(call, &memory, target) {
                    Ok(launched) => complaints.extend(
                        launched.iter().map(without_tiles).filter(|name| !compiled.contains(name)),
                    ),
                    Err(why) if why.is::<Unsupported>() => {}
                    Err(why) => complaints.push(format!("{}: {why:#}", case.id)),
                }
            }
        }
        complaints
    };
    let complaints: BTreeSet<String> = cases.par_iter().flat_map_iter(complaints).collect();
    assert!(complaints.is_empty(), "{} {complaints:#?}", complaints.len());
}

#[rstest]
#[case("attention/2q1kv-d64/prefill-N/bf16/p-fp4/splits2")]
#[case("attention/8q4kv-d64/decode-N/bf16/paged16")]
#[case("sparse_attention/latent-1h/chunk-2ofN/bf16/top100")]
#[case("indexer_topk/latent-1h/prefill-N/top2")]
#[case("turboquant_attention/2q1kv-d64/decode-N/bf16/k8v4")]
fn a_workspace_grows_no_faster_than_the_context(#[case] id: &str) {
    let catalog = Catalog::load(&[]).unwrap();
    let [short, long] = ["6000", "12000"].map(|context| {
        let case = catalog.unlisted(&format!("{}/normal", id.replace('N', context))).unwrap();
        let Instance { memory, calls } = case.build(0).unwrap();
        Target::all().map(|target| workspace_bytes(&calls[0], &memory, &target).unwrap())
    });
    assert!(
        short.iter().zip(long).all(|(short, long)| long <= 5 * short / 2),
        "{short:?} {long:?}"
    );
}

#[rstest]
#[case(75, "2q1kv-d64/prefill-4/bf16", "SM 8.0 or later")]
#[case(90, "2q1kv-d64/prefill-4/f32", "`q` is f32")]
#[case(90, "2q1kv-d640/prefill-4/bf16", "head size 640")]
#[case(90, "2q1kv-d68/prefill-4/bf16", "multiples of 8")]
#[case(90, "2q1kv-d64/prefill-4/bf16/to-f16", "`k` is f16")]
fn cuda_gives_a_reason_for_a_refusal(
    #[case] capability: u32,
    #[case] case: &str,
    #[case] reason: &str,
) {
    let Instance { memory, calls } = build(&format!("attention/{case}/normal"));
    let refusal = check_support(&calls[0], &memory, &Target::typical(capability)).unwrap_err();
    assert!(refusal.is::<Unsupported>() && refusal.to_string().contains(reason), "{refusal}");
}

#[rstest]
fn a_far_pool_has_live_pages_on_both_sides_of_its_boundary(#[values(31, 32)] bits: u32) {
    let Instance { memory, calls } =
        build(&format!("attention/inkling-global/mixed/bf16/paged16/past2e{bits}/ladder"));
    let table = &calls[0].inputs["block_table"];
    let pitch = calls[0].inputs["k_cache"].strides[0] as f64;
    let offsets: Vec<f64> =
        memory.tensor(table).unwrap().to_vec().iter().map(|page| page * pitch).collect();
    let boundary = 2_f64.powi(bits as i32);
    assert!(offsets.iter().any(|offset| (boundary * 0.99..boundary).contains(offset)));
    assert!(offsets.iter().any(|offset| *offset > boundary));
}

#[test]
fn every_key_before_the_window_is_nan_also_on_a_page_that_is_partly_visible() {
    // The query sees keys 30 to 39, so the second page holds 14 evicted keys and 2 visible ones.
    let Instance { memory, calls } =
        build("attention/1q1kv-d64/decode-40/bf16/left9/paged16/evicted/nan/normal");
    let read = |name: &str| memory.tensor(&calls[0].inputs[name]).unwrap();
    for cache in ["k_cache", "v_cache"] {
        let row = |key: usize| read("block_table").get(key / 16) as usize * 16 + key % 16;
        let is_nan = |key: usize| read(cache).row(row(key)).iter().all(|x| x.is_nan());
        assert_eq!(Vec::from_iter((16..40).filter(|key| is_nan(*key))), Vec::from_iter(16..30));
    }
}
