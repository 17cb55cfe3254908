use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};
use rstest::rstest;
use serde_json::{Value, json};

use super::audit;
use super::layer::{CacheType, Kind, Layer, State, StateType};
use super::pool::PlanKvCache;
use super::unify::{Policy, Unify};
use crate::params::to_params;
use crate::planners::{Planner, differences};
use crate::{Operation, Params};

const POLICIES: [Policy; 4] = [Policy::Strict, Policy::Lcm, Policy::Pad, Policy::Tight];

fn state(elements: u64) -> Layer {
    Layer {
        states: Some(vec![State { shape: vec![elements], dtype: StateType::Bfloat16 }]),
        ..Layer::new(Kind::Mamba)
    }
}

/// Small enough for a search of every page size.
fn layer() -> impl Strategy<Value = Layer> {
    let kinds = select(vec![Kind::Full, Kind::SlidingWindow, Kind::Mla, Kind::Mamba]);
    let types = select(vec![CacheType::Fp8, CacheType::Bfloat16, CacheType::TurboquantK8v4]);
    (kinds, types, select(vec![1, 2, 3, 4]), 1..7_u64, 1..200_u64, 0..6_u64).prop_map(
        |(kind, cache_dtype, block_size, width, bytes, pad)| {
            let cache_dtype = if kind == Kind::Mla { CacheType::Fp8 } else { cache_dtype };
            let attention = Layer {
                head_size: Some(width),
                cache_dtype,
                block_size,
                sliding_window: Some(bytes),
                ..Layer::new(kind)
            };
            let layer = if kind == Kind::Mamba { state(bytes) } else { attention };
            Layer {
                page_size_padded: (pad == 0).then(|| layer.content().unwrap() + width),
                ..layer
            }
        },
    )
}

fn unify(policy: Policy, layers: &[Layer], cap: u64, alignment: u64) -> Unify {
    Unify {
        policy,
        layers: Some(layers.to_vec()),
        max_block_size: Some(cap),
        kernel_block_size: Some(alignment),
    }
}

/// The least waste over every page size and every legal block of each layer.
fn least_waste(layers: &[Layer], cap: u64, alignment: u64) -> Option<f64> {
    let contents = |layer: &Layer| -> Vec<u64> {
        let legal =
            (1..=cap).filter(|block| block % layer.block_size == 0 && block % alignment == 0);
        let blocks = if layer.kind == Kind::Mamba { vec![1] } else { legal.collect() };
        blocks
            .into_iter()
            .map(|block_size| Layer { block_size, ..layer.clone() }.content().unwrap())
            .collect()
    };
    let options: Vec<Vec<u64>> = layers.iter().map(contents).collect();
    let least = layers.iter().map(|layer| layer.page().unwrap()).max()?;
    let waste = |page: u64| {
        let paddings = options
            .iter()
            .map(|contents| contents.iter().filter_map(|content| page.checked_sub(*content)).min());
        Some(paddings.sum::<Option<u64>>()? as f64 / page as f64 / layers.len() as f64)
    };
    (least..=least + options.concat().into_iter().max()?).filter_map(waste).min_by(f64::total_cmp)
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(0), failure_persistence: None, cases: 512, ..Config::default() })]

    #[test]
    fn every_plan_keeps_the_invariants(layers in vec(layer(), 1..5), policy in select(POLICIES.to_vec())) {
        let call = unify(policy, &layers, 24, 2);
        let Ok(plan) = call.plan() else { return Ok(()) };
        prop_assert_eq!(audit::unified(&call, &plan), Ok(()));
        let follow_ups = call.follow_ups(&to_params(&plan));
        prop_assert!(follow_ups.len() >= 2);
        for follow_up in follow_ups {
            let answer = Operation::named("unify_page_sizes").unwrap().answer_or_refusal(&follow_up.params);
            prop_assert_eq!(follow_up.faults(&answer), Vec::<String>::new());
        }
    }

    #[test]
    fn tight_is_as_good_as_brute_force_and_as_any_policy(layers in vec(layer(), 1..5), cap in 4..40_u64, alignment in 1..5_u64) {
        let tight = unify(Policy::Tight, &layers, cap, alignment).plan().ok().map(|plan| plan.waste());
        let least = least_waste(&layers, cap, alignment);
        prop_assert_eq!(tight.is_some(), least.is_some());
        prop_assert!((tight.unwrap_or(0.0) - least.unwrap_or(0.0)).abs() < 1e-12);
        for plan in POLICIES.into_iter().filter_map(|policy| unify(policy, &layers, cap, alignment).plan().ok()) {
            let obeys = |(layer, block): (&Layer, &u64)| layer.kind == Kind::Mamba || (*block <= cap && block % alignment == 0);
            prop_assert!(!layers.iter().zip(&plan.block_sizes).all(obeys) || tight.unwrap() <= plan.waste() + 1e-12);
        }
    }

    #[test]
    fn every_pool_keeps_the_invariants(layers in vec(layer(), 1..5), policy in select(POLICIES.to_vec()), repeat in 1..4_u64, longest in 1..999_u64) {
        let layers = Some(layers);
        let memory_bytes = Some(1 << 24);
        let call = PlanKvCache { layers, repeat, policy, memory_bytes, max_model_len: Some(longest), ..PlanKvCache::default() };
        let Ok(plan) = call.plan() else { return Ok(()) };
        prop_assert_eq!(audit::pool(&call, &plan), Ok(()));
    }
}

#[rstest]
#[case(16, 2, 12_648_448, 0.027)]
#[case(2096, 1, 1_073_152, 51.6)]
fn the_overhead_of_lcm(
    #[case] block_size: u64,
    #[case] num_kv_heads: u64,
    #[case] bytes: u64,
    #[case] percent: f64,
) {
    let attention = Layer {
        block_size,
        num_kv_heads,
        head_size: Some(256),
        cache_dtype: CacheType::TurboquantK8v4,
        ..Layer::new(Kind::Full)
    };
    let overhead =
        unify(Policy::Lcm, &[attention, state(bytes / 2)], 16, 16).plan().unwrap().overhead();
    approx::assert_relative_eq!(100.0 * overhead, percent, max_relative = 0.02);
}

fn object(value: Value) -> Params {
    value.as_object().unwrap().clone()
}

/// An attention page of 64 bytes and a state of 200, twice.
fn hybrid() -> Value {
    json!([{"kind": "full", "head_size": 1}, {"kind": "mamba", "states": [{"shape": [100], "dtype": "float16"}]}])
}

#[rstest]
#[case("unify_page_sizes", json!({"page_bytes": 256, "block_sizes": [64, 16], "padding_bytes": [0, 56]}), "")]
#[case("unify_page_sizes", json!({"page_bytes": 192, "block_sizes": [48, 16], "padding_bytes": [0, 0]}), "below layer 1's own of 200")]
#[case("unify_page_sizes", json!({"block_sizes": [50, 16], "padding_bytes": [0, 0]}), "no multiple of its old one")]
#[case("unify_page_sizes", json!({"block_sizes": [64, 16]}), "256 bytes of content")]
#[case("unify_page_sizes", json!({"block_sizes": [16]}), "has 1 entries; expected 2")]
#[case("unify_page_sizes", json!({"page_bytes": "large"}), "`page_bytes`")]
#[case("unify_page_sizes", json!({"error": "does not divide"}), "refuses a valid call")]
#[case("plan_kv_cache", json!({"layer_offsets": [4000, 4000, 0, 0], "capacity_tokens": 5}), "")]
#[case("plan_kv_cache", json!({"layer_offsets": [0, 0, 0, 4000]}), "layers 0 and 2 overlap")]
#[case("plan_kv_cache", json!({"page_strides": [64, 200, 64, 200]}), "layers 0 and 1 overlap")]
#[case("plan_kv_cache", json!({"page_strides": [200, 100, 200, 100]}), "its stride is 100")]
#[case("plan_kv_cache", json!({"groups": [[0, 1], [2, 3]]}), "mixes states and attention")]
#[case("plan_kv_cache", json!({"groups": [[0, 2], [1, 1]]}), "each of the 4 layers once")]
#[case("plan_kv_cache", json!({"num_blocks": 21}), "past the budget")]
#[case("plan_kv_cache", json!({"blocks_per_request": 3}), "the longest request needs 4")]
#[case("plan_kv_cache", json!({"capacity_tokens": 999}), "the blocks hold 200")]
fn an_outside_plan_is_judged_by_the_invariants(
    #[case] op: &str,
    #[case] change: Value,
    #[case] phrase: &str,
) {
    let pool = json!({"layers": hybrid(), "repeat": 2, "memory_bytes": 8000, "max_model_len": 40});
    let params = object(if op == "plan_kv_cache" { pool } else { json!({"layers": hybrid()}) });
    let op = Operation::named(op).unwrap();
    let mut theirs = op.answer(&params).unwrap();
    theirs.extend(object(change));
    assert!(!differences(op.answer(&params), &theirs).is_empty());
    let faults = op.faults_of_answer(&params, &theirs).concat();
    assert!(faults.contains(phrase) && faults.is_empty() == phrase.is_empty(), "{faults}");
}

#[rstest]
#[case(json!([]), "`layers` has 0 entries")]
#[case(json!([{"kind": "full", "head_size": 0}]), "layer 0: `head_size` is 0")]
#[case(json!([{"kind": "full", "head_size": 8, "block_size": 0}]), "`block_size` is 0")]
#[case(json!([{"kind": "full", "head_size": 8, "cache_dtype": "turboquant_k8v5"}]), "did you mean `turboquant_k8v4`")]
#[case(json!([{"kind": "mla", "head_size": 8, "cache_dtype": "nvfp4"}]), "has no `cache_dtype` \"nvfp4\"")]
#[case(json!([{"kind": "full", "head_size": 8, "page_size_padded": 511}]), "511, below the content of 512")]
#[case(json!([{"kind": "full", "head_size": 8, "block_size": 1_u64 << 58}]), "288230376151711744 x 32, which reaches 2^63")]
#[case(json!([{"kind": "mamba", "states": [{"shape": [3, 0], "dtype": "float32"}]}]), "the shape [3, 0]")]
#[case(json!([{"kind": "sliding_window", "head_size": 8}]), "`sliding_window` is missing")]
fn bad_layers_are_refused_with_their_numbers(#[case] layers: Value, #[case] phrase: &str) {
    let refusal = Operation::named("unify_page_sizes")
        .unwrap()
        .answer(&object(json!({"layers": layers})))
        .unwrap_err();
    assert!(refusal.to_string().contains(phrase), "{refusal}");
}
