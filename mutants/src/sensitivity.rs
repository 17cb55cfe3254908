//! Checks that a case tests what its id says: it must reject zeros, and the result without any one
//! feature that the id names.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use kernproof_cases::{Case, Catalog, Instance};
use kernproof_gpu::Backend;
use kernproof_gpu::cpu::Cpu;
use kernproof_judge::{Evidence, KernelResult};
use kernproof_reference::call::Call;
use kernproof_reference::{Element, Expected, Memory, Operation, Output, Params, Precision, Scope};
use rayon::prelude::*;

/// Most features show on this number of tokens. All are tried only if these do not.
const FIRST_TOKENS: usize = 4;

/// The settings that bring optional inputs.
const INPUTS: [(&str, &[&str]); 15] = [
    ("zero_points", &["w_zero", "w1_zero", "w2_zero"]),
    ("activation_zeros", &["a_zero"]),
    ("act_order", &["w_group", "w1_group", "w2_group"]),
    ("expert_scale", &["expert_scale"]),
    ("hashed", &["hash_table", "token_ids"]),
    ("mask", &["mask"]),
    ("spans", &["spans"]),
    ("descales", &["q_descale", "k_descale", "v_descale"]),
    ("gated", &["gate"]),
    ("sinks", &["sinks", "sink"]),
    ("alibi", &["alibi_slopes"]),
    ("rel_extent", &["rel_logits"]),
    ("bias", &["bias", "w1_bias", "w2_bias"]),
    ("static_scale", &["scale"]),
    ("expert_map", &["expert_map"]),
];

/// Parameters that ask for no other result: they free the kernel, bind its order, or say how it may round.
const NO_FEATURES: [&str; 5] = ["tiles", "clean_logits", "live_first", "apply", "round_activation"];
/// Variants that ask for no other result: they say "no limit" or "padding" in other words, or promise zeros.
const SAME_RESULT: [&str; 3] = ["widest-window", "null-zero", "w-sparse24"];
/// How the variants that quantize the activations begin. Those of a tight case lose nothing by it.
const QUANTIZES_ACTIVATIONS: &str = "a-";

/// A variant in a case's id.
struct Feature {
    name: String,
    /// The case without it.
    without: Case,
    /// Whether the result without it is rejected. `None` while no call has been legal without it.
    is_needed: Option<bool>,
}

/// A line for each case that fails that check.
pub fn idle_cases(catalog: &Catalog, cases: &[Case]) -> Vec<String> {
    let line = |case: &Case| match shortcomings(catalog, case) {
        Ok(accepted) if accepted.is_empty() => None,
        Ok(accepted) => Some(format!("{} accepts {}", case.id, accepted.join(", and "))),
        Err(error) => Some(format!("{} does not run: {error:#}", case.id)),
    };
    let progress = crate::progress("sensitivity", cases.len());
    cases.par_iter().with_max_len(1).inspect(|_| progress.inc(1)).filter_map(line).collect()
}

/// What the case fails to reject.
pub fn shortcomings(catalog: &Catalog, case: &Case) -> Result<Vec<String>> {
    let Instance { mut memory, calls } = case.build(0)?;
    let op = calls[0].operation()?;
    if !op.has_tensors() {
        let accepts_nothing = op.faults_of_answer(&calls[0].params, &Params::new()).is_empty();
        return Ok(Vec::from_iter(accepts_nothing.then(|| "an empty answer".to_owned())));
    }
    // A variant that adds steps is no parameter of one call.
    let is_feature = |(name, without): &(String, Case)| {
        let is_lossless = case.scope().is_tight && name.starts_with(QUANTIZES_ACTIVATIONS);
        without.steps() == case.steps() && !SAME_RESULT.contains(&name.as_str()) && !is_lossless
    };
    let features = catalog.without_each_variant(case).into_iter().filter(is_feature);
    let mut features =
        Vec::from_iter(features.map(|(name, without)| Feature { name, without, is_needed: None }));
    let mut rejects_zeros = false;
    for (step, call) in (1..).zip(&calls) {
        let op = call.operation()?;
        let facts = |case: &Case| Vec::from_iter(case.variants().iter().map(|run| run.facts(op)));
        for max_tokens in [Some(FIRST_TOKENS), case.judged_tokens()] {
            let mut open = Vec::new();
            for feature in features.iter_mut().filter(|feature| feature.is_needed != Some(true)) {
                let runs = facts(case).into_iter().zip(facts(&feature.without));
                let off =
                    runs.into_iter().find_map(|(with, without)| turned_off(call, &with, &without));
                open.extend(off.map(|off| (off, feature)));
            }
            if open.is_empty() && rejects_zeros {
                break;
            }
            let mut scope = Scope::default();
            scope.max_tokens = max_tokens;
            let expected = call.expect(&memory, &scope)?;
            let mut zeros = expected.clone();
            zeros.iter_mut().for_each(|output| output.elements.fill(Element::default()));
            rejects_zeros = rejects_zeros || rejects(call, &memory, &expected, &zeros)?;
            for (off, feature) in open {
                let is_same_call = |outputs| Some(outputs) == call.describe_outputs(&memory).ok();
                if let Some(result) = off
                    .describe_outputs(&memory)
                    .is_ok_and(is_same_call)
                    .then(|| off.expect(&memory, &scope).ok())
                    .flatten()
                {
                    feature.is_needed = Some(rejects(call, &memory, &expected, &result)?);
                }
            }
        }
        if step < calls.len() {
            Cpu.run(call, &mut memory)?;
        }
    }
    let idle = features.into_iter().filter(|feature| feature.is_needed == Some(false));
    Ok(idle
        .map(|feature| format!("the result without `{}`", feature.name))
        .chain((!rejects_zeros).then(|| "zeros".into()))
        .collect())
}

/// Under the weakest legal declaration, which tight cases accept a main output that is off by this
/// share, and which operations have no case that rejects it.
pub fn hiding(cases: &[Case], share: f64) -> Result<Vec<String>> {
    let mut accepting = Vec::new();
    let mut is_covered = BTreeMap::new();
    for case in cases {
        let mut scope = case.scope();
        if !scope.is_tight && is_covered.get(case.op) == Some(&true) {
            continue;
        }
        scope.precision = Precision::weakest();
        let Instance { memory, calls } = case.build(0)?;
        let call = &calls[0];
        if call.op != case.op || call.outputs.is_empty() {
            continue;
        }
        // Integers and packed bytes cannot be off by a share, and FP8 not by so small a one.
        let outputs = call.describe_outputs(&memory)?;
        let has_fine_steps = |output: &Output| output.dtype.is_float() && !output.dtype.is_fp8();
        let Some(main) = outputs.iter().position(has_fine_steps) else {
            continue;
        };
        let is_covered = is_covered.entry(case.op).or_insert(false);
        let Ok(expected) = call.expect(&memory, &scope) else { continue };
        let rejects_factor = |factor: f64| {
            let mut scaled = expected.clone();
            scaled[main].elements.iter_mut().for_each(|element| element.value *= factor);
            rejects(call, &memory, &expected, &scaled)
        };
        let is_sharp =
            rejects_factor(1.0 + share)? && rejects_factor(1.0 - share)? && !rejects_factor(1.0)?;
        *is_covered |= is_sharp;
        accepting.extend((scope.is_tight && !is_sharp).then(|| case.id.clone()));
    }
    let uncovered = is_covered.into_iter().filter(|(_, is_covered)| !is_covered);
    Ok(accepting
        .into_iter()
        .chain(uncovered.map(|(op, _)| format!("every case of {op}")))
        .collect())
}

/// The operations none of whose cases rejects a result that is zero from this row on.
pub fn blind_to_late_rows(cases: &[Case], first: usize) -> Result<Vec<&'static str>> {
    let mut is_seen = BTreeMap::new();
    for case in cases {
        if !Operation::named(case.op)?.has_tensors() || *is_seen.entry(case.op).or_insert(false) {
            continue;
        }
        let Instance { memory, calls } = case.build(0)?;
        let [call] = &calls[..] else { continue };
        let outputs = call.describe_outputs(&memory)?;
        if outputs.iter().all(|output| output.optional || output.shape[0] <= first) {
            continue;
        }
        let expected = call.expect(&memory, &case.scope())?;
        let mut result = call.expect(&memory, &Scope::default())?;
        for (own, output) in result.iter_mut().zip(outputs).filter(|(_, output)| !output.optional) {
            let late = first * output.shape[1..].iter().product::<usize>();
            for (start, mut span) in own.starts.iter().zip(own.elements.rows_mut()) {
                span.iter_mut().skip(late.saturating_sub(*start)).for_each(|x| x.value = 0.0);
            }
        }
        is_seen.insert(case.op, rejects(call, &memory, &expected, &result)?);
    }
    Ok(is_seen.into_iter().filter(|(_, is_seen)| !is_seen).map(|(op, _)| op).collect())
}

/// The call with the parameters and inputs of the case that lacks a variant. `None` if they are the same.
fn turned_off(call: &Call, with: &Params, without: &Params) -> Option<Call> {
    let (mut off, changed) = (
        call.clone(),
        BTreeSet::from_iter(with.keys().filter(|key| with.get(*key) != without.get(*key))),
    );
    for key in changed.into_iter().filter(|key| !NO_FEATURES.contains(&key.as_str())) {
        if call.params.get(key) == with.get(key) {
            off.params.insert(key.clone(), without[key].clone());
        }
        let inputs =
            INPUTS.iter().filter(|(setting, _)| setting == key).flat_map(|(_, inputs)| *inputs);
        inputs.for_each(|input| drop(off.inputs.remove(*input)));
    }
    (off != *call).then_some(off)
}

fn rejects(
    call: &Call,
    before: &Memory,
    expected: &[Expected],
    result: &[Expected],
) -> Result<bool> {
    // Only the outputs' buffers are copied.
    let (mut own, mut moved, mut after) =
        (Memory::default(), call.clone(), KernelResult::default());
    let buffers =
        Vec::from_iter(BTreeSet::from_iter(call.outputs.values().map(|view| view.buffer)));
    for buffer in &buffers {
        own.push(before.buffers()[*buffer].try_clone()?);
    }
    moved
        .outputs
        .values_mut()
        .for_each(|view| view.buffer = buffers.partition_point(|buffer| *buffer < view.buffer));
    moved.store(result, &mut own)?;
    after.buffers.extend(buffers.into_iter().zip(own.into_buffers()));
    Ok(!Evidence::in_memory(call, before, &after)?.compare(expected).is_ok())
}
