//! What is pinned of one case, and how far another CPU may be from it.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use kernproof_cases::{Case, Instance};
use kernproof_reference::call::Call;
use kernproof_reference::{Element, Expected, Rule, Scope};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

pub const SEED: u64 = 0;
/// The name under which the result of an operation without tensors is pinned.
const ANSWER: &str = "result";
const SAMPLES: usize = 4;
/// Matrix kernels and `exp` differ in the last bits between CPUs. Values may move by this share of
/// their bound, and bounds by this share of themselves.
const TOLERANCE: f64 = 1e-3;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Golden {
    pub id: String,
    /// A hash of every call and byte that the case starts with.
    inputs: String,
    /// The outputs of the first step. Later steps depend on what a kernel left.
    outputs: BTreeMap<String, Pinned>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
enum Pinned {
    /// A hash of an exact output.
    Hash(String),
    /// Elements of the first and the last token: index, value, bound and sigma. The value is text,
    /// because JSON has no infinity.
    Samples(Vec<(usize, String, f32, f32)>),
}

impl Golden {
    pub fn compute(case: &Case) -> Result<Self> {
        let instance = case.build(SEED)?;
        let mut scope = Scope::default();
        scope.max_tokens = Some(2);
        let expected = instance.calls[0].expect(&instance.memory, &scope)?;
        let mut outputs: BTreeMap<_, _> =
            expected.iter().map(|output| (output.name.to_owned(), pin(output))).collect();
        if !instance.calls[0].operation()?.has_tensors() {
            outputs.insert(ANSWER.to_owned(), Pinned::Hash(hash_answer(&instance.calls[0])?));
        }
        Ok(Self { id: case.id.clone(), inputs: hash_inputs(&instance)?, outputs })
    }

    /// Fails if a fresh computation has moved from this golden.
    pub fn check(&self, fresh: &Self) -> Result<()> {
        ensure!(self.inputs == fresh.inputs, "the inputs differ");
        ensure!(self.outputs.keys().eq(fresh.outputs.keys()), "the outputs have other names");
        for ((name, pinned), fresh) in self.outputs.iter().zip(fresh.outputs.values()) {
            match (pinned, fresh) {
                (Pinned::Hash(pinned), Pinned::Hash(fresh)) if pinned == fresh => {}
                (Pinned::Samples(pinned), Pinned::Samples(fresh))
                    if pinned.len() == fresh.len() =>
                {
                    for (old, new) in pinned.iter().zip(fresh) {
                        let near =
                            |a: f32, b: f32| f64::from((a - b).abs()) <= TOLERANCE * f64::from(a);
                        let same = old.0 == new.0 && holds(&old.1, old.2, new.1.parse()?);
                        let same = same && near(old.2, new.2) && near(old.3, new.3);
                        ensure!(
                            same,
                            "`{name}` (element, value, bound, sigma) was {old:?}, is {new:?}"
                        );
                    }
                }
                _ => bail!("`{name}` differs"),
            }
        }
        Ok(())
    }

    pub fn check_inputs(&self, instance: &Instance) -> Result<()> {
        ensure!(
            self.inputs == hash_inputs(instance)?,
            "the generated inputs differ from the golden's"
        );
        Ok(())
    }

    pub fn check_answer(&self, call: &Call) -> Result<()> {
        let fresh = hash_answer(call)?;
        let agrees =
            matches!(self.outputs.get(ANSWER), Some(Pinned::Hash(pinned)) if *pinned == fresh);
        ensure!(agrees, "the reference's result differs from the golden's");
        Ok(())
    }

    /// Checks the first step's values. Budgets follow the declared precision, so they are left out.
    pub fn check_values(&self, expected: &[Expected]) -> Result<()> {
        for output in expected {
            let agrees = match self.outputs.get(output.name) {
                Some(Pinned::Hash(hash)) => *hash == hash_values(output),
                Some(Pinned::Samples(samples)) => samples.iter().all(|(at, value, bound, _)| {
                    element(output, *at).is_some_and(|element| holds(value, *bound, element.value))
                }),
                None => false,
            };
            ensure!(agrees, "the reference's `{}` differs from the golden's", output.name);
        }
        Ok(())
    }
}

fn holds(pinned: &str, bound: f32, value: f64) -> bool {
    let near = |pinned: f64| {
        pinned == value
            || (pinned.is_nan() && value.is_nan())
            || (pinned - value).abs() <= TOLERANCE * f64::from(bound)
    };
    pinned.parse().is_ok_and(near)
}

fn element(output: &Expected, at: usize) -> Option<Element> {
    let width = output.elements.ncols();
    let span = output.starts.iter().position(|start| (*start..start + width).contains(&at))?;
    Some(output.elements[[span, at - output.starts[span]]])
}

fn pin(output: &Expected) -> Pinned {
    if !matches!(output.rule, Rule::Budget { .. } | Rule::Invariant) && !output.follows_scope {
        return Pinned::Hash(hash_values(output));
    }
    let mut starts = output.starts.clone();
    starts.sort_unstable();
    let sample = |number: usize| {
        let start = starts.get(number * starts.len().saturating_sub(1) / (SAMPLES - 1))?;
        let at = start + number * 43 % output.elements.ncols();
        let Element { value, bound, sigma, .. } = element(output, at)?;
        // A value without a bound must come back exactly.
        Some((
            at,
            if bound > 0.0 { format!("{value:.12e}") } else { format!("{value:e}") },
            bound,
            sigma,
        ))
    };
    Pinned::Samples((0..SAMPLES).filter_map(sample).collect())
}

/// The wording of a refusal is free to change.
fn hash_answer(call: &Call) -> Result<String> {
    let answer = call.operation()?.answer(&call.params).ok();
    Ok(format!("{:016x}", xxh3_64(&serde_json::to_vec(&answer)?)))
}

fn hash_values(output: &Expected) -> String {
    let mut hasher = Xxh3::new();
    output.starts.iter().for_each(|start| hasher.update(&(*start as u64).to_le_bytes()));
    for Element { value, .. } in &output.elements {
        hasher.update(&if value.is_nan() { [0xFF; 8] } else { value.to_le_bytes() });
    }
    format!("{:016x}", hasher.digest())
}

/// Parameters at their defaults are left out, so that a new parameter moves no golden.
fn hash_inputs(instance: &Instance) -> Result<String> {
    let mut hasher = Xxh3::new();
    for call in &instance.calls {
        let defaults = call.operation()?.defaults();
        let params: BTreeMap<_, _> =
            call.params.iter().filter(|(k, v)| defaults.get(*k) != Some(v)).collect();
        hasher.update(&serde_json::to_vec(&(&call.op, params, &call.inputs, &call.outputs))?);
    }
    for buffer in instance.memory.buffers() {
        buffer.extents().iter().for_each(|extent| hasher.update(&buffer.bytes()[extent.clone()]));
    }
    Ok(format!("{:016x}", hasher.digest()))
}
