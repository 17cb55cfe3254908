//! The progress bar, failures as they happen, and the summary by operation.

use std::collections::BTreeMap;

use indicatif::{ProgressBar, ProgressStyle};
use kernproof_judge::describe_sensitivity;

use super::conditions::Conditions;
use super::groups::Groups;
use super::{Record, Status, printable, say};

/// The number of reasons for a refusal that the summary spells out.
const MAX_REFUSALS: usize = 30;

pub struct Terminal {
    bar: ProgressBar,
    verbose: bool,
    failures: Groups,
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
    lines.extend(describe_sensitivity(&record.outputs));
    if record.loose.is_some() {
        lines.push("the budgets are too loose for this pass to count toward \"qualified\"".into());
    }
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

/// Counts each status, as in "2 pass, 0 wrong, 0 crash, 0 timeout, 1 unsupported".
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
        Self { bar: progress_bar(cases), verbose, failures: Groups::default() }
    }

    pub fn begin(&self, id: &str) {
        self.bar.set_message(printable(id));
    }

    pub fn add(&mut self, record: &Record) {
        self.show(record);
        self.bar.inc(1);
    }

    /// Prints a record if it is the first failure of its kind, without counting it as progress.
    pub fn show(&mut self, record: &Record) {
        // Undeclared arithmetic is summed up at the end, apart from the faults.
        let is_fault = record.status.is_failure() && !record.is_arithmetic();
        let first_of_its_kind = is_fault && self.failures.add(record);
        if self.verbose || first_of_its_kind {
            self.bar.suspend(|| say(&describe(record)));
        }
    }

    /// Prints the summary of one back end's records.
    pub fn finish<'a>(self, records: impl IntoIterator<Item = &'a Record>) {
        let records = Vec::from_iter(records);
        self.bar.finish_and_clear();
        self.failures.summary().iter().for_each(|line| say(line));
        say_refusals(&records);

        let mut by_operation: BTreeMap<&str, Vec<&Record>> = BTreeMap::new();
        for record in &records {
            by_operation.entry(&record.op).or_default().push(record);
        }
        let statuses = statuses_of(&records);
        let conditions = Conditions::of(records.iter().copied());
        say_table(&by_operation, &columns(&statuses), &conditions);
        by_operation.iter().for_each(|(op, records)| say_widened(op, records));

        let swept = records.iter().filter(|record| record.sweep).count();
        if swept > 0 {
            say(&format!(
                "{swept} cases are the sweep, which keeps to what the kernel serves; --no-sweep leaves it out"
            ));
        }
        let sampled = passed(&records).filter(|record| record.judged_tokens.is_some()).count();
        if sampled > 0 {
            say(&format!(
                "{sampled} large cases were judged on chosen tokens; `judgeN` in an id is their number"
            ));
        }
        let planned = passed(&records).filter(|record| record.own_planner).count();
        if planned > 0 {
            say(&format!(
                "{planned} cases have no tensors: they held kernproof's own planner to its goldens and rules, and ran no kernel"
            ));
        }
        conditions.lines().iter().for_each(|(label, text)| say(&format!("{label}: {text}")));
        if statuses.iter().all(|status| *status == Status::Unsupported) {
            say("no case was judged");
        }
        say(&last_line(&statuses));
    }
}

fn statuses_of(records: &[&Record]) -> Vec<Status> {
    records.iter().map(|record| record.status).collect()
}

fn passed<'a>(records: &[&'a Record]) -> impl Iterator<Item = &'a Record> {
    records.iter().copied().filter(|record| record.status == Status::Pass)
}

fn say_refusals(records: &[&Record]) {
    let mut refusals: BTreeMap<&str, usize> = BTreeMap::new();
    for record in records.iter().filter(|record| record.status == Status::Unsupported) {
        *refusals.entry(record.reason.as_deref().unwrap_or_default()).or_default() += 1;
    }
    if !refusals.is_empty() {
        say("\nunsupported:");
    }
    let mut refusals = Vec::from_iter(refusals);
    refusals.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
    let (shown, rare) = refusals.split_at(refusals.len().min(MAX_REFUSALS));
    shown.iter().for_each(|(reason, count)| say(&format!("{count:>5} x {reason}")));
    if !rare.is_empty() {
        let count: usize = rare.iter().map(|(_, count)| count).sum();
        say(&format!("{count:>5} x {} rarer reasons, which --jsonl has", rare.len()));
    }
}

fn say_table(
    by_operation: &BTreeMap<&str, Vec<&Record>>,
    columns: &[Status],
    conditions: &Conditions,
) {
    let row = |cell: &dyn Fn(Status) -> String| {
        let width = |status: Status| 9.max(status.to_string().len() + 2);
        String::from_iter(
            columns.iter().map(|&status| format!("{:>1$}", cell(status), width(status))),
        )
    };
    let headings = row(&|status| status.to_string());
    say(&format!("\n{:<24}{headings}  budget used  error caught", "operation"));
    for (op, records) in by_operation {
        let statuses = statuses_of(records);
        let counts = row(&|status| count(&statuses, status).to_string());
        let used = passed(records).filter_map(Record::budget_used).fold(0.0, f64::max);
        say(format!("{op:<24}{counts}{used:>13.2}  {}", conditions.error_caught(op)).trim_end());
    }
}

fn say_widened(op: &str, records: &[&Record]) {
    let outputs = passed(records).flat_map(|record| &record.outputs);
    let outputs = Vec::from_iter(outputs.filter(|output| output.widened > 0));
    if outputs.is_empty() {
        return;
    }
    let widened: f64 = outputs.iter().map(|output| output.widened as f64).sum();
    let elements: f64 = outputs.iter().map(|output| output.elements as f64).sum();
    let share = 100.0 * widened / elements;
    say(&format!(
        "{op}: where a code or a selection could go either way, {share:.1}% of the budgets were widened"
    ));
}
