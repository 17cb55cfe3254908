//! The result of a case, and where results go.

mod groups;
mod terminal;

use std::fmt;
use std::path::Path;

use anyhow::Result;
use kernproof_cases::Tag;

use kernproof_reference::{Expected, Params, Precision, Scope};
use schemars::JsonSchema;
use serde::Serialize;

use crate::cli::Exit;
use crate::diagnosis::{Diagnosis, diagnose};
use crate::files::AtomicFile;
use crate::verdict::{Evidence, Verdict};
pub use terminal::{printable, progress_bar, say};

/// Of the lines of `--jsonl`.
pub const FORMAT_VERSION: u32 = 1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    #[default]
    Pass,
    Wrong,
    Crash,
    Timeout,
    Unsupported,
}

/// One line of a report.
#[derive(Debug, Default, Serialize, JsonSchema)]
pub struct Record {
    pub version: u32,
    pub id: String,
    pub op: String,
    pub status: Status,
    /// For every status but `pass`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// In a case of several steps, the operation that stopped it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failed_step: Option<String>,
    #[serde(skip)]
    pub steps_run: usize,
    #[serde(flatten)]
    pub verdict: Verdict,
    #[serde(flatten)]
    pub diagnosis: Diagnosis,
    pub precision: Precision,
    /// Parameters that the back end put in the place of the case's.
    #[serde(skip_serializing_if = "Params::is_empty")]
    pub fixed: Params,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tags: Vec<Tag>,
    /// The end of what the kernel printed.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub log: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub judged_tokens: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backend: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seed: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rerun: Option<String>,
    /// The operation has no tensors, and kernproof's own planner answered, not a kernel.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub own_planner: bool,
    /// For the whole case, the reference included.
    pub seconds: f64,
    /// The kernel's own time, if it was timed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ms: Option<f64>,
}

/// Shows each record as it comes, and sums them up at the end.
pub struct Report {
    terminal: terminal::Terminal,
    jsonl: JsonLines,
    statuses: Vec<Status>,
}

pub struct JsonLines(Option<AtomicFile>);

impl Status {
    const ALL: [Self; 5] = [Self::Pass, Self::Wrong, Self::Crash, Self::Timeout, Self::Unsupported];

    pub fn is_failure(self) -> bool {
        matches!(self, Self::Wrong | Self::Crash | Self::Timeout)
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

    /// Judges one step, and diagnoses it if it is wrong. `expected` is the reference's for `scope`.
    pub fn judge(
        &mut self,
        evidence: &Evidence,
        expected: Vec<Expected>,
        scope: &Scope,
    ) -> Result<()> {
        let verdict = evidence.judge(&expected)?;
        if !verdict.findings.is_empty() {
            (self.status, self.reason) = (Status::Wrong, Some(verdict.findings.join("\n")));
            self.diagnosis = diagnose(evidence, &verdict, expected, scope)?;
        }
        self.precision = scope.precision.clone();
        self.verdict.outputs.extend(verdict.outputs);
        Ok(())
    }

    /// The record as the terminal shows it.
    pub fn describe(&self) -> String {
        terminal::describe(self)
    }
}

impl Report {
    pub fn new(cases: usize, jsonl: JsonLines, verbose: bool) -> Self {
        Self { terminal: terminal::Terminal::new(cases, verbose), jsonl, statuses: Vec::new() }
    }

    pub fn begin(&self, id: &str) {
        self.terminal.begin(id);
    }

    pub fn add(&mut self, record: &Record) -> Result<()> {
        self.statuses.push(record.status);
        self.terminal.add(record);
        self.jsonl.add(record)
    }

    pub fn finish(self, deny_unsupported: bool) -> Result<Exit> {
        self.terminal.finish();
        self.jsonl.finish()?;
        let denied = deny_unsupported && self.statuses.contains(&Status::Unsupported);
        Ok(if denied || self.statuses.iter().any(|status| status.is_failure()) {
            Exit::Failed
        } else if self.statuses.contains(&Status::Pass) {
            Exit::Success
        } else {
            Exit::BadInput
        })
    }
}

impl JsonLines {
    pub fn create(path: Option<&Path>) -> Result<Self> {
        path.map(AtomicFile::create).transpose().map(Self)
    }

    pub fn add(&mut self, line: &impl Serialize) -> Result<()> {
        let Some(file) = &mut self.0 else { return Ok(()) };
        file.write((serde_json::to_string(line)? + "\n").as_bytes())
    }

    pub fn finish(self) -> Result<()> {
        self.0.map_or(Ok(()), AtomicFile::finish)
    }
}
