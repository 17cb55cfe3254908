//! The list of mutants and honest variants.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::Result;
use kernproof_reference::call::Call;
use kernproof_reference::{Memory, Params, typed};
use serde::{Deserialize, Serialize};

use crate::catalog_file::{CatalogFile, Entries};
use crate::cpu::Cpu;
use crate::{Backend, CATALOG, SWITCHES, misread, planners, switch};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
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
    pub kind: Kind,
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
    pub(crate) fn new(kind: Kind, [op, class, what]: [&str; 3], how: How) -> Self {
        Self { name: format!("{op}: {what}"), kind, op: op.into(), class: class.into(), how }
    }

    /// Makes the call. The result is `None` if the fault does not concern it, and holds the answer
    /// of an operation without tensors.
    pub(crate) fn run(
        &self,
        call: &Call,
        memory: &mut Memory,
    ) -> std::thread::Result<Option<Result<Option<Params>>>> {
        let run = || {
            let mut call = call.clone();
            match &self.how {
                How::Switch(switch) => switch::turn_on(Some(*switch)),
                How::Misread(misread) => misread(&mut call, memory)?,
                How::Answer(answer) => return Some(Ok(answer(&call))),
            }
            Some(if call.outputs.is_empty() {
                let op = call.operation().map_err(Into::into);
                op.map(|op| Some(op.answer_or_refusal(&call.params)))
            } else {
                Cpu.run(&call, memory).map(|()| None)
            })
        };
        let outcome = catch_unwind(AssertUnwindSafe(run));
        switch::turn_on(None);
        outcome
    }
}

pub(crate) fn of_kind(wanted: &[Kind]) -> Result<Vec<Mutant>> {
    let woven = SWITCHES.iter().enumerate().map(|(switch, &[kind, op, class, what])| {
        Ok(Mutant::new(
            typed::decode(serde_json::Value::from(kind))?,
            [op, class, what],
            How::Switch(switch),
        ))
    });
    let mut all = woven.collect::<Result<Vec<_>>>()?;
    all.extend(misread::mutants()?.into_iter().chain(planners::mutants()?));
    all.retain(|mutant| wanted.contains(&mutant.kind));
    all.sort_by(|a, b| (a.kind, &a.name).cmp(&(b.kind, &b.name)));
    Ok(all)
}

/// The wrong kernels that run on the CPU.
pub fn mutants() -> Result<Vec<Mutant>> {
    of_kind(&[Kind::Reported, Kind::Systematic, Kind::Misread])
}

/// By name, the mutants that are right for every input, and why.
pub fn proofs() -> Result<BTreeMap<String, String>> {
    let of_op = |(op, own): (String, Entries)| named(op, own.equivalent);
    Ok(files()?.into_iter().flat_map(of_op).collect())
}

/// The tables of all the files in `catalog/`.
pub(crate) fn files() -> Result<CatalogFile> {
    let files = CATALOG.iter().map(|text| toml::from_str::<CatalogFile>(text));
    Ok(files.collect::<Result<Vec<_>, _>>()?.into_iter().flatten().collect())
}

/// Entries of one operation, by the names of their mutants.
pub(crate) fn named<T>(
    op: String,
    entries: BTreeMap<String, T>,
) -> impl Iterator<Item = (String, T)> {
    entries.into_iter().map(move |(what, entry)| (format!("{op}: {what}"), entry))
}
