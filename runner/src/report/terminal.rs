//! The progress bar, failures as they happen, and the summary by operation.

use std::collections::BTreeMap;
use std::io::Write;

use indicatif::{ProgressBar, ProgressStyle};

use super::groups::Groups;
use super::{Record, Status};

const NOT_IN_XML: [char; 2] = ['\u{fffe}', '\u{ffff}'];

pub struct Terminal {
    bar: ProgressBar,
    verbose: bool,
    failures: Groups,
    by_operation: BTreeMap<String, Totals>,
    /// Each reason for a refusal, with its count.
    refusals: BTreeMap<String, usize>,
}

#[derive(Default)]
struct Totals {
    statuses: Vec<Status>,
    /// The largest share of a bound or RMS limit that a passing case used.
    budget_used: f64,
    /// Cases that were judged on chosen tokens.
    sampled: usize,
    own_planner: usize,
    /// Widened elements, and all elements of the outputs that have any.
    widened: (usize, usize),
}

/// Prints a line. A reader that has gone away, as `head` does, is no reason to stop.
pub fn say(text: &str) {
    let _ = writeln!(std::io::stdout(), "{}", printable(text));
}

/// Prints a line of JSON, with the escapes that JSON has for what [`say`] would escape.
pub fn say_json(value: &impl serde::Serialize) -> serde_json::Result<()> {
    say(&escaped(&serde_json::to_string(value)?, |c| format!("\\u{:04x}", u32::from(c))));
    Ok(())
}

/// Escapes control characters, so that a file name or a worker's message cannot steer the terminal.
pub fn printable(text: &str) -> String {
    escaped(text, |c| c.escape_default().to_string())
}

fn escaped(text: &str, escape: fn(char) -> String) -> String {
    let is_safe = |c: char| !(c.is_control() || NOT_IN_XML.contains(&c)) || c == '\n' || c == '\t';
    text.chars().map(|c| if is_safe(c) { c.to_string() } else { escape(c) }).collect()
}

pub fn describe(record: &Record) -> String {
    let mut lines = Vec::new();
    lines.extend(record.known.iter().map(|reason| format!("known: {reason}")));
    lines.extend(record.failed_step.iter().map(|op| match record.steps_run {
        0 => format!("in the step {op}"),
        number => format!("in the step {op}, number {number}"),
    }));
    lines.extend(record.reason.clone());
    lines.extend(record.judged_tokens.map(|tokens| format!("judged on {tokens} chosen tokens")));
    lines.extend(record.diagnosis.lines());
    lines.extend((!record.log.is_empty()).then(|| format!("it printed:\n{}", record.log)));
    lines.extend(record.rerun.iter().map(|command| format!("rerun: {command}")));
    let details = lines.iter().flat_map(|text| text.lines()).map(|line| format!("\n    {line}"));
    format!(
        "{} {}{}",
        record.status.to_string().to_uppercase(),
        record.title(),
        details.collect::<String>()
    )
}

/// Such as "2 pass, 0 wrong, 0 crash, 0 timeout, 1 unsupported".
pub fn counts<'a>(records: impl IntoIterator<Item = &'a Record>) -> String {
    last_line(&Vec::from_iter(records.into_iter().map(|record| record.status)))
}

fn last_line(all: &[Status]) -> String {
    let counts = columns(all).into_iter().map(|status| format!("{} {status}", count(all, status)));
    Vec::from_iter(counts).join(", ")
}

/// The statuses of known failures are shown only where there are any.
fn columns(all: &[Status]) -> Vec<Status> {
    let has_listed = all.iter().any(|status| Status::LISTED.contains(status));
    Status::OBSERVED.into_iter().chain(Status::LISTED.into_iter().filter(|_| has_listed)).collect()
}

fn count(statuses: &[Status], wanted: Status) -> usize {
    statuses.iter().filter(|status| **status == wanted).count()
}

pub fn progress_bar(steps: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:24} {pos}/{len} {elapsed} {wide_msg}");
    ProgressBar::new(steps as u64).with_style(style.unwrap_or(ProgressStyle::default_bar()))
}

impl Terminal {
    pub fn new(cases: usize, verbose: bool) -> Self {
        Self {
            bar: progress_bar(cases),
            verbose,
            failures: Groups::default(),
            by_operation: BTreeMap::new(),
            refusals: BTreeMap::new(),
        }
    }

    pub fn begin(&self, id: &str) {
        self.bar.set_message(printable(id));
    }

    pub fn add(&mut self, record: &Record) {
        let totals = self.by_operation.entry(record.op.clone()).or_default();
        totals.statuses.push(record.status);
        if record.status == Status::Pass {
            totals.budget_used = totals.budget_used.max(record.budget_used().unwrap_or_default());
            for output in record.outputs.iter().filter(|output| output.widened > 0) {
                totals.widened =
                    (totals.widened.0 + output.widened, totals.widened.1 + output.elements);
            }
            totals.own_planner += usize::from(record.own_planner);
            totals.sampled += usize::from(record.judged_tokens.is_some());
        }
        if record.status == Status::Unsupported {
            let reason = record.reason.clone().unwrap_or_default();
            *self.refusals.entry(reason).or_default() += 1;
        }
        let first_of_its_kind = record.status.is_failure() && self.failures.add(record);
        if self.verbose || first_of_its_kind {
            self.bar.suspend(|| say(&describe(record)));
        }
        self.bar.inc(1);
    }

    pub fn finish(self) {
        self.bar.finish_and_clear();
        self.failures.summary().iter().for_each(|line| say(line));
        if !self.refusals.is_empty() {
            say("\nunsupported:");
        }
        self.refusals.iter().for_each(|(reason, count)| say(&format!("{count:>5} x {reason}")));
        let all =
            Vec::from_iter(self.by_operation.values().flat_map(|totals| totals.statuses.clone()));
        let row = |cell: &dyn Fn(Status) -> String| {
            let width = |status: Status| 12.max(status.to_string().len() + 2);
            String::from_iter(
                columns(&all).into_iter().map(|s| format!("{:>1$}", cell(s), width(s))),
            )
        };
        say(&format!("\n{:<24}{}  budget used", "operation", row(&|status| status.to_string())));
        for (op, totals) in &self.by_operation {
            let counts = row(&|status| count(&totals.statuses, status).to_string());
            say(&format!("{op:<24}{counts}{:>13.2}", totals.budget_used));
        }
        for (op, Totals { widened: (widened, of), .. }) in
            self.by_operation.iter().filter(|(_, t)| t.widened.0 > 0)
        {
            let share = 100.0 * *widened as f64 / *of as f64;
            say(&format!(
                "{op}: where a code or a selection could go either way, {share:.1}% of the budgets were widened"
            ));
        }
        let sampled: usize = self.by_operation.values().map(|totals| totals.sampled).sum();
        if sampled > 0 {
            say(&format!(
                "{sampled} large cases were judged on chosen tokens; `judgeN` in an id is their number"
            ));
        }
        let planned: usize = self.by_operation.values().map(|totals| totals.own_planner).sum();
        if planned > 0 {
            say(&format!(
                "{planned} cases have no tensors: they held kernproof's own planner to its goldens and rules, and ran no kernel"
            ));
        }
        if all.iter().all(|status| *status == Status::Unsupported) {
            say("no case was judged");
        }
        say(&last_line(&all));
    }
}
