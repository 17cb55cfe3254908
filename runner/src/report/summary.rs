//! The verdict for each back end, operation and geometry. For a qualification, this is
//! `qualification.json`.

use std::collections::BTreeMap;
use std::time::SystemTime;

use anyhow::{Result, ensure};
use chrono::{DateTime, SecondsFormat, Utc};
use kernproof_cases::{Case, Tier};
use kernproof_gpu::Hardware;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::conditions::Conditions;
use super::kernels::ModelVerdicts;
use super::record::is_zero;
use super::{FORMAT_VERSION, Loose, Record, RunPlan, Status};
use crate::worker::Worker;

/// The cell of an operation's sweep. No geometry can have this name.
const SWEEP: &str = "(sweep)";

/// What ran on which hardware, and what can be trusted there.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Summary {
    pub version: u32,
    /// When this was written, in UTC.
    pub date: String,
    /// The tier whose cases must all pass. Without one, nothing is qualified.
    pub tier: Option<Tier>,
    pub run: Option<RunPlan>,
    /// Every planned case has a result.
    pub finished: bool,
    /// Which back ends were left out, and why.
    pub notes: Vec<String>,
    pub backends: Vec<BackEnd>,
    /// With `--model`: each of the model's kernels, those without cases included, and its verdicts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model: Option<ModelVerdicts>,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct BackEnd {
    pub name: String,
    pub device: String,
    pub hardware: Option<Hardware>,
    /// The verdicts by operation, then by geometry.
    pub operations: BTreeMap<String, BTreeMap<String, Cell>>,
    /// What the verdicts of each operation rest on, and what they leave out.
    #[serde(default)]
    pub conditions: Conditions,
}

/// The verdict of one geometry. The counts are of lines, so a case counts once for each seed.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Cell {
    pub verdict: Standing,
    /// How many must pass, whether or not they were chosen to run.
    pub cases: usize,
    pub passed: usize,
    /// How many passes the declared precision made too loose to count. One leaves it not covered.
    #[serde(default)]
    pub loose: usize,
    /// How many passes are too loose for any kernel. They count neither for it nor against it.
    #[serde(default)]
    pub always_loose: usize,
    /// This includes known failures and unexpected passes.
    pub failed: usize,
    /// How many cases of this geometry failed in the sweep, whose own cell counts them too.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub failed_in_sweep: usize,
    pub unsupported: usize,
    /// The largest share of a budget in a case that passed.
    pub budget_used: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Standing {
    Qualified,
    Failed,
    #[default]
    NotCovered,
}

impl Summary {
    /// Sums up a plain run, which is held only to the cases that it has results for.
    pub fn of_run(run: Option<RunPlan>, records: &[Record]) -> Self {
        let mut backends: Vec<BackEnd> = Vec::new();
        for record in records {
            let at = backends.iter().position(|known| known.name == record.backend_name());
            let at = at.unwrap_or_else(|| {
                backends.push(BackEnd::of_record(record));
                backends.len() - 1
            });
            backends[at].cell(&record.op, record.cell_name()).cases += 1;
        }
        let mut summary = Self {
            version: FORMAT_VERSION,
            date: String::new(),
            tier: None,
            run,
            finished: false,
            notes: Vec::new(),
            backends,
            model: None,
        };
        summary.tally(records);
        summary
    }

    /// Begins a qualification that has no results yet. Each back end must pass all of `required`.
    pub fn of_qualification(
        run: RunPlan,
        tier: Tier,
        required: &[Case],
        workers: &[Worker],
    ) -> Self {
        let mut backends = Vec::from_iter(workers.iter().map(BackEnd::of_worker));
        for backend in &mut backends {
            for case in required {
                backend.cell(case.op, geometry(case.op, &case.id)).cases += usize::from(run.seeds);
            }
        }
        Self { tier: Some(tier), backends, ..Self::of_run(Some(run), &[]) }
    }

    /// Gives each cell its verdict. No case may have two of these records.
    pub fn tally(&mut self, records: &[Record]) {
        self.date =
            DateTime::<Utc>::from(SystemTime::now()).to_rfc3339_opts(SecondsFormat::Secs, true);
        self.finished = self.run.as_ref().is_none_or(|run| records.len() >= run.lines);
        for backend in &mut self.backends {
            backend.tally(records);
        }
        self.model.iter_mut().for_each(|model| model.tally(&self.backends));
    }

    /// Only a qualification may say "qualified".
    pub fn word(&self, standing: Standing) -> &'static str {
        match standing {
            Standing::Qualified if self.tier.is_some() => "qualified",
            Standing::Qualified => "passed",
            Standing::Failed => "failed",
            Standing::NotCovered => "not covered",
        }
    }

    /// A qualification is about a GPU, and a plain run about one back end.
    pub fn title(&self) -> String {
        let kind = if self.tier.is_some() { "qualification" } else { "run" };
        let Some(first) = self.backends.first() else { return format!("kernproof {kind}") };
        match (&first.hardware, self.tier) {
            (Some(gpu), Some(_)) => format!("kernproof {kind}: {}", gpu.name),
            (Some(gpu), None) => format!("kernproof {kind}: {} on {}", first.name, gpu.name),
            (None, _) => format!("kernproof {kind}: {}", first.name),
        }
    }

    /// Counts the geometries of each verdict, as in "290 qualified, 1 failed, 2 not covered".
    pub fn standings(&self, backend: &BackEnd) -> String {
        let count = |standing| format!("{} {}", backend.count(standing), self.word(standing));
        Standing::ALL.map(count).join(", ")
    }

    /// What identifies the run, as labels and values.
    pub fn facts(&self) -> Vec<(&'static str, String)> {
        let mut facts = vec![("date", self.date.clone())];
        facts.extend(self.tier.map(|tier| ("tier", tier.to_string())));
        if let Some(run) = &self.run {
            facts.extend([("kernproof", run.kernproof.clone()), ("suite", run.suite.clone())]);
            facts.push(("runs of each call", run.repeat.to_string()));
            facts.push(match run.seeds {
                1 => ("seed", run.seed.to_string()),
                seeds => ("seeds", format!("{seeds}, from {}", run.seed)),
            });
            facts.extend((!run.precision.is_declared()).then(|| ("precision", "measured".into())));
            facts.extend(run.shard.map(|shard| ("shard", shard.to_string())));
        }
        facts
    }

    /// What a reader must know before trusting the verdicts.
    pub fn caveats(&self, records: &[Record]) -> Vec<String> {
        let mut caveats = Vec::new();
        if let Some(run) = self.run.as_ref().filter(|_| !self.finished) {
            let done = records.len();
            let planned = run.lines;
            caveats.push(format!("The run is unfinished: it has {done} of {planned} results."));
        }
        for backend in &self.backends {
            let name = &backend.name;
            if backend.hardware.as_ref().is_some_and(|hardware| hardware.software) {
                caveats.push(format!("{name} ran on a software adapter, not on a GPU."));
            }
        }
        caveats.extend(self.notes.iter().cloned());
        caveats
    }
}

impl BackEnd {
    pub fn of_worker(worker: &Worker) -> Self {
        Self {
            name: worker.name.to_string(),
            device: worker.device.clone(),
            hardware: worker.hardware.clone(),
            ..Self::default()
        }
    }

    pub fn of_record(record: &Record) -> Self {
        Self {
            name: record.backend_name().to_owned(),
            device: record.device.clone().unwrap_or_default(),
            hardware: record.hardware.clone(),
            ..Self::default()
        }
    }

    /// Fails if one of its records is from other hardware, since a verdict would then hold for neither.
    pub fn check_same_device(&self, records: &[Record]) -> Result<()> {
        // `cpu` names its number of threads, which changes no result.
        let is_named_alone = self.hardware.is_none() && self.name != "cpu";
        for record in self.own(records) {
            let other = Self::of_record(record);
            ensure!(
                other.hardware == self.hardware && (!is_named_alone || other.device == self.device),
                "it is from another device or driver: {other}, not {self}"
            );
        }
        Ok(())
    }

    pub fn own<'a>(&self, records: &'a [Record]) -> impl Iterator<Item = &'a Record> {
        records.iter().filter(|record| record.backend_name() == self.name)
    }

    pub fn cells(&self) -> impl Iterator<Item = &Cell> {
        self.operations.values().flat_map(BTreeMap::values)
    }

    pub fn count(&self, standing: Standing) -> usize {
        self.cells().filter(|cell| cell.verdict == standing).count()
    }

    /// What identifies the hardware, as labels and values.
    pub fn facts(&self) -> Vec<(&'static str, String)> {
        let mut facts = vec![("device", self.device.clone())];
        if let Some(Hardware { vendor, driver, compiler, .. }) = self.hardware.clone() {
            facts.extend([("vendor", vendor), ("driver", driver), ("compiler", compiler)]);
        }
        let known = |(label, value): (_, String)| {
            (label, if value.is_empty() { "unknown".to_owned() } else { value })
        };
        facts.into_iter().map(known).collect()
    }

    /// Adds the cell of an operation's sweep, which has this number of lines.
    pub fn require_sweep(&mut self, op: &str, lines: usize) {
        self.cell(op, SWEEP).cases = lines;
    }

    fn cell(&mut self, op: &str, name: &str) -> &mut Cell {
        self.operations.entry(op.to_owned()).or_default().entry(name.to_owned()).or_default()
    }

    fn tally(&mut self, records: &[Record]) {
        for cell in self.operations.values_mut().flat_map(BTreeMap::values_mut) {
            *cell = Cell { cases: cell.cases, ..Cell::default() };
        }
        for record in Vec::from_iter(self.own(records)) {
            self.cell(&record.op, record.cell_name()).add(record);
            // A geometry cannot be trusted if it fails in the sweep.
            let cells = self.operations.get_mut(&record.op);
            let own = cells.and_then(|cells| cells.get_mut(geometry(&record.op, &record.id)));
            if let Some(own) =
                own.filter(|_| record.sweep && record.status.is_right() == Some(false))
            {
                own.failed_in_sweep += 1;
                own.verdict = Standing::Failed;
            }
        }
        self.conditions = Conditions::of(self.own(records));
    }
}

impl std::fmt::Display for BackEnd {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} on {}", self.name, self.device)?;
        self.hardware.iter().try_for_each(|hardware| write!(f, ", driver {}", hardware.driver))
    }
}

impl Cell {
    fn add(&mut self, record: &Record) {
        match record.status {
            Status::Pass => {
                self.passed += 1;
                self.loose += usize::from(record.loose == Some(Loose::Declaration));
                self.always_loose += usize::from(record.loose == Some(Loose::Case));
                self.budget_used = self.budget_used.max(record.budget_used().unwrap_or_default());
            }
            Status::Unsupported => self.unsupported += 1,
            _ => self.failed += 1,
        }
        // The sweep is meant to lie inside what the kernel serves, and has cases that are all zeros.
        let is_covered = match record.sweep {
            true => {
                self.passed + self.unsupported == self.cases
                    && self.passed > self.loose + self.always_loose
            }
            false => {
                let is_shown = self.loose == 0 && self.passed > self.always_loose;
                self.passed == self.cases && self.unsupported == 0 && is_shown
            }
        };
        self.verdict = if self.failed + self.failed_in_sweep > 0 {
            Standing::Failed
        } else if is_covered {
            Standing::Qualified
        } else {
            Standing::NotCovered
        };
    }

    /// Counts the cases, as in "3 of 7 passed, 1 failed, 3 not run".
    pub fn describe(&self) -> String {
        if self.cases == 0 {
            return "not run".to_owned();
        }
        let not_run = self.cases.saturating_sub(self.passed + self.failed + self.unsupported);
        let others = [
            (self.loose.saturating_add(self.always_loose), "of them too loose to count"),
            (self.failed, "failed"),
            (self.failed_in_sweep, "failed in the sweep"),
            (self.unsupported, "unsupported"),
            (not_run, "not run"),
        ];
        let others = others.into_iter().filter(|(count, _)| *count > 0);
        let others: String = others.map(|(count, what)| format!(", {count} {what}")).collect();
        format!("{} of {} passed{others}", self.passed, self.cases)
    }
}

impl Standing {
    pub const ALL: [Self; 3] = [Self::Qualified, Self::Failed, Self::NotCovered];
}

impl Record {
    /// The cell that counts it: its geometry's, or that of its operation's sweep.
    pub(super) fn cell_name(&self) -> &str {
        if self.sweep { SWEEP } else { geometry(&self.op, &self.id) }
    }
}

/// The second segment of a case's id. The id of a verified file is a path, and has none.
fn geometry<'a>(op: &str, id: &'a str) -> &'a str {
    let mut segments = id.split('/');
    segments.next().filter(|first| *first == op).and(segments.next()).unwrap_or("files")
}
