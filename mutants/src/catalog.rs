//! The list of mutants and honest variants.

use std::collections::BTreeMap;

use anyhow::Result;
use kernproof_reference::call::Call;
use kernproof_reference::{Memory, Params, typed};
use serde::{Deserialize, Serialize};

use crate::{SWITCHES, misread, planners};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Family {
    /// A model of a fault that someone reported.
    Reported,
    Systematic,
    /// A parameter, input or stride that is ignored.
    Misread,
    Cuda,
    Honest,
    /// What FlashAttention's tests measure a kernel's error against.
    Eager,
}

pub struct Mutant {
    /// `operation: what`.
    pub name: String,
    pub family: Family,
    pub op: String,
    pub class: String,
    pub(crate) how: How,
}

/// Turns a call into the one that the mutant computes. `None` if the fault does not concern it.
pub(crate) type Misreading = dyn Fn(&mut Call, &mut Memory) -> Option<()> + Send + Sync;

pub(crate) enum How {
    Switch(usize),
    Misread(Box<Misreading>),
    /// For an operation without tensors.
    Answer(fn(&Call) -> Option<Params>),
}

impl Mutant {
    pub(crate) fn new(family: Family, [op, class, what]: [&str; 3], how: How) -> Self {
        Self { name: format!("{op}: {what}"), family, op: op.into(), class: class.into(), how }
    }
}

pub(crate) fn of_family(wanted: &[Family]) -> Result<Vec<Mutant>> {
    let woven = SWITCHES.iter().enumerate().map(|(switch, &[family, op, class, what])| {
        Ok(Mutant::new(
            typed::decode(serde_json::Value::from(family))?,
            [op, class, what],
            How::Switch(switch),
        ))
    });
    let mut all = woven.collect::<Result<Vec<_>>>()?;
    all.extend(misread::mutants()?.into_iter().chain(planners::mutants()));
    all.retain(|mutant| wanted.contains(&mutant.family));
    all.sort_by(|a, b| (a.family, &a.name).cmp(&(b.family, &b.name)));
    Ok(all)
}

/// The wrong kernels that run on the CPU.
pub fn mutants() -> Result<Vec<Mutant>> {
    of_family(&[Family::Reported, Family::Systematic, Family::Misread])
}

/// By name, the mutants that are right for every input, and why.
pub fn proofs() -> Result<BTreeMap<String, String>> {
    Ok(toml::from_str(include_str!("../catalog/equivalent.toml"))?)
}
