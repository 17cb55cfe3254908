//! The result of one case: a line of a report.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use kernproof_cases::{KernelList, Tag};
use kernproof_gpu::Hardware;
use kernproof_judge::{Diagnosis, Evidence, LOOSE_ABOVE, Measure, Verdict};
use kernproof_reference::probe::Measured;
use kernproof_reference::{Params, Precision};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{FORMAT_VERSION, RunPlan, groups, terminal};
use crate::probing::PrecisionSource;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Status {
    #[default]
    Pass,
    Wrong,
    Crash,
    Timeout,
    Unsupported,
    KnownFailure,
    UnexpectedPass,
}

/// Why a pass could have caught next to nothing. Such a pass never counts toward "qualified".
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Loose {
    /// The declared precision is the reason, so the geometry is not covered.
    Declaration,
    /// The case is as loose without a declaration, so it does not count against the kernel either.
    Case,
}

/// One line of a report.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Record {
    #[serde(default = "first_version")]
    pub version: u32,
    pub id: String,
    pub op: String,
    pub status: Status,
    /// The case is part of the sweep, not of a suite's list.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub sweep: bool,
    /// The case was generated, and turned out to be no legal call.
    #[serde(skip)]
    pub is_illegal: bool,
    /// Why the status is not `pass`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The reason in the entry of the known failures that matches.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub known: Option<String>,
    /// In a case of several steps, the operation that stopped it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failed_step: Option<String>,
    #[serde(default, skip_serializing_if = "is_zero")]
    pub steps_run: usize,
    /// How much of its budget each output used.
    #[serde(default)]
    pub outputs: Vec<Measure>,
    #[serde(flatten)]
    pub diagnosis: Diagnosis,
    /// A call that was repeated did not give the same bits each time.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub varies: bool,
    /// With `--batch-invariant`: whether the first request had the same bits when it ran alone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub batch_invariant: Option<bool>,
    /// It passed, but so would a main output that is 50% off. The value says why.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loose: Option<Loose>,
    /// What was declared for the last step that was judged.
    #[serde(default)]
    pub precision: Precision,
    /// Whether `precision` was declared, or is the default weakened by what the probes found.
    #[serde(default, skip_serializing_if = "PrecisionSource::is_declared")]
    pub precision_source: PrecisionSource,
    /// What the probes found, by key of the precision. It is absent if the case was not probed.
    #[serde(default, skip_serializing_if = "Params::is_empty")]
    pub measured: Params,
    /// The keys for which the declaration allows more than the probes found.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub overdeclared: Vec<String>,
    /// What the kernel got wrong on a probe in which nothing is rounded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failed_control: Option<String>,
    /// What was declared for the steps of other operations, by operation.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub earlier_precision: BTreeMap<String, Precision>,
    /// Parameters that the back end put in the place of the case's.
    #[serde(default, skip_serializing_if = "Params::is_empty")]
    pub fixed: Params,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tags: Vec<Tag>,
    /// What the adapter did in the kernel's place, such as `paging`.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub not_tested: BTreeSet<String>,
    /// The optional outputs that the kernel did not return, and that were therefore not judged.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub not_returned: BTreeSet<String>,
    /// The cases that must run first, in the same process, for this one to fail.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub after: Vec<String>,
    /// The end of what the kernel printed.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub log: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub judged_tokens: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backend: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hardware: Option<Hardware>,
    /// The versions of the libraries that a Python adapter loaded, of those that kernproof knows.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub libraries: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seed: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rerun: Option<String>,
    /// The operation has no tensors, and kernproof's own planner answered, not a kernel.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub own_planner: bool,
    /// The time that the whole case took, the reference included.
    #[serde(default)]
    pub seconds: f64,
    /// The kernel's own time, if it was timed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ms: Option<f64>,
    /// The run that the line is part of.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run: Option<RunPlan>,
    /// With `--model`, the first line lists the model's kernels, also those that are not covered.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<KernelList>,
}

/// The id, the back end and the seed. A run has one line for each.
pub type Key = (String, String, u64);

fn first_version() -> u32 {
    1
}

pub(super) fn is_zero(count: &usize) -> bool {
    *count == 0
}

impl Status {
    /// The statuses that do not depend on a list of known failures.
    pub(super) const OBSERVED: [Self; 5] =
        [Self::Pass, Self::Wrong, Self::Crash, Self::Timeout, Self::Unsupported];
    pub(super) const LISTED: [Self; 2] = [Self::KnownFailure, Self::UnexpectedPass];

    /// Whether this status fails the run.
    pub fn is_failure(self) -> bool {
        matches!(self, Self::Wrong | Self::Crash | Self::Timeout | Self::UnexpectedPass)
    }

    /// Whether this status fails a run in which a refusal may count as a failure.
    pub fn fails(self, deny_unsupported: bool) -> bool {
        self.is_failure() || (deny_unsupported && self == Self::Unsupported)
    }

    /// Whether the kernel was right, expected or not. `None` if it was not judged.
    pub fn is_right(self) -> Option<bool> {
        (self != Self::Unsupported).then_some(matches!(self, Self::Pass | Self::UnexpectedPass))
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl Record {
    pub fn new(id: &str, op: &str) -> Self {
        Self { version: FORMAT_VERSION, id: id.to_owned(), op: op.to_owned(), ..Self::default() }
    }

    /// Adds the verdict of one step, which was judged under `precision`.
    pub fn add_step(&mut self, verdict: Verdict, precision: &Precision) {
        if !verdict.is_ok() {
            self.stop(Status::Wrong, verdict.findings.join("\n"));
            self.diagnosis = verdict.diagnosis;
        }
        let last_precision = std::mem::replace(&mut self.precision, precision.clone());
        if let (Some(last), Some(new)) = (self.outputs.last(), verdict.outputs.first())
            && last.op != new.op
            && last_precision != Precision::default()
        {
            self.earlier_precision.insert(last.op.clone(), last_precision);
        }
        self.outputs.extend(verdict.outputs);
        let is_loose = self.detectable_error().is_some_and(|error| error > LOOSE_ABOVE);
        let is_declared = self.main_outputs().any(|main| main.is_loose_by_declaration);
        let reason = if is_declared { Loose::Declaration } else { Loose::Case };
        self.loose = (self.status == Status::Pass && is_loose).then_some(reason);
    }

    pub fn note_measured(&mut self, measured: &Measured, declared: &Precision) {
        let findings = measured.findings.iter();
        self.measured = findings.map(|one| (one.key.to_owned(), one.value.clone())).collect();
        self.overdeclared =
            measured.overdeclared(declared).iter().map(|one| one.key.into()).collect();
        self.failed_control = measured.failed_control.clone();
    }

    /// Whether it fails only by arithmetic that probes measured and the kernel did not declare.
    /// Reports of 0.1.0 offered precisions that no probe had confirmed.
    pub fn is_arithmetic(&self) -> bool {
        let is_offered =
            self.diagnosis.causes.first().is_some_and(|cause| cause.passes_with.is_some());
        self.status == Status::Wrong && is_offered && !self.measured.is_empty()
    }

    pub fn note_outputs_not_returned(&mut self, evidence: &Evidence) {
        let optional = evidence.outputs.iter().filter(|output| output.optional);
        let absent = optional.filter(|output| !evidence.returned.contains_key(output.name));
        self.not_returned.extend(absent.map(|output| output.name.to_owned()));
    }

    /// Gives the case a status other than `pass`.
    pub fn stop(&mut self, status: Status, reason: String) {
        self.status = status;
        self.reason = Some(reason);
        self.loose = None;
    }

    /// The record of a generated case that cannot be made or judged, which says nothing of the kernel.
    pub fn illegal(mut self, cause: &anyhow::Error) -> Self {
        self.stop(Status::Unsupported, format!("no legal call: {}", cause.root_cause()));
        Self { is_illegal: true, ..self }
    }

    /// What a failure looks like, without the numbers that vary from case to case.
    pub fn symptom(&self) -> String {
        groups::symptom(self)
    }

    /// The record as the terminal shows it.
    pub fn describe(&self) -> String {
        terminal::describe(self)
    }

    pub fn key(&self) -> Key {
        (self.id.clone(), self.backend_name().to_owned(), self.seed.unwrap_or_default())
    }

    /// The lines of `verify` have no back end.
    pub fn backend_name(&self) -> &str {
        self.backend.as_deref().unwrap_or("files")
    }

    /// The id, and the seed unless it is the usual one.
    pub fn title(&self) -> String {
        match self.seed {
            None | Some(0) => self.id.clone(),
            Some(seed) => format!("{} (seed {seed})", self.id),
        }
    }

    /// The largest share of a bound or an RMS limit that an output used.
    pub fn budget_used(&self) -> Option<f64> {
        self.outputs.iter().map(Measure::used).reduce(f64::max)
    }

    /// The smallest relative error that the case would catch in each of its main outputs.
    pub fn detectable_error(&self) -> Option<f64> {
        self.main_outputs().filter_map(|main| main.detectable_error).reduce(f64::max)
    }

    /// The first output of each operation, if it has a budget. Of several calls of one operation,
    /// the most sensitive counts.
    fn main_outputs(&self) -> impl Iterator<Item = &Measure> {
        let operations = BTreeSet::from_iter(self.outputs.iter().map(|output| &output.op));
        operations.into_iter().filter_map(|op| {
            let own = self.outputs.iter().filter(|output| output.op == *op);
            let main = &own.clone().next()?.name;
            let calls = own.filter(|output| output.name == *main);
            let errors = calls.filter_map(|output| Some((output.detectable_error?, output)));
            errors.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, output)| output)
        })
    }

    /// The declared precision of each operation that was judged.
    pub fn precisions(&self) -> impl Iterator<Item = (&String, &Precision)> {
        let last = self.outputs.last().map(|output| (&output.op, &self.precision));
        self.earlier_precision.iter().chain(last)
    }
}
