//! The progress bar, failures as they happen, and the summary.

use std::collections::BTreeMap;

use indicatif::{ProgressBar, ProgressStyle};
use kernproof_judge::describe_sensitivity;

use super::conditions::Conditions;
use super::groups::{Failures, Gathered, Groups, cases_in};
use super::print::counted;
use super::refusals::refusals;
use super::{Record, Status, printable, say, table};

/// The summary spells out this many reasons for a refusal, and any that a flag would lift.
const MAX_REFUSALS: usize = 10;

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

    /// Prints the summary of one back end's records. It opens with what is wrong, and ends with the
    /// counts.
    pub fn finish<'a>(self, records: impl IntoIterator<Item = &'a Record>) {
        let records = Vec::from_iter(records);
        self.bar.finish_and_clear();
        let failures = Failures::of(records.iter().copied());
        let conditions = Conditions::of(records.iter().copied());
        say_faults(&failures.faults);
        conditions
            .arithmetic()
            .iter()
            .for_each(|text| say(&format!("\ncoarse arithmetic: {text}")));
        say_known(&failures.known);
        say_refusals(&records, self.verbose);

        let mut by_operation: BTreeMap<&str, Vec<&Record>> = BTreeMap::new();
        for record in &records {
            by_operation.entry(&record.op).or_default().push(record);
        }
        say(&format!("\n{}", table::render(&by_operation, &conditions, self.verbose)));
        by_operation.iter().for_each(|(op, records)| say_widened(op, records));
        say_kinds_of_case(&records);
        conditions.terms().iter().for_each(|(label, text)| say(&format!("{label}: {text}")));
        if records.iter().all(|record| record.status == Status::Unsupported) {
            say("no case was judged");
        }
        say(&counts(records));
    }
}

fn passed<'a>(records: &[&'a Record]) -> impl Iterator<Item = &'a Record> {
    records.iter().copied().filter(|record| record.status == Status::Pass)
}

fn say_faults(faults: &[Gathered]) {
    // A single failure has just been shown in full.
    if cases_in(faults) < 2 {
        return;
    }
    say("\nfailures by cause, the worst first (--verbose shows each):");
    for group in faults {
        say(&format!("{:>5} x {}", group.records.len(), group.what));
        say(&format!("        harm: {}", group.harm()));
        if !group.shared.is_empty() {
            say(&format!("        all have: {}", group.shared));
        }
        say(&format!("        for example: {}", group.worst().title()));
    }
}

fn say_known(known: &[Gathered]) {
    if !known.is_empty() {
        say("\nknown failures (--no-known-failures shows their diagnosis):");
    }
    known.iter().for_each(|group| say(&format!("{:>5} x {}", group.records.len(), group.what)));
}

fn say_refusals(records: &[&Record], verbose: bool) {
    let refusals = refusals(records.iter().copied());
    if !refusals.is_empty() {
        say("\nunsupported, and so not judged:");
    }
    let mut rare = Vec::new();
    for (at, (count, reason)) in refusals.iter().enumerate() {
        let is_last = at + 1 == refusals.len();
        match verbose || at < MAX_REFUSALS || is_last || reason.contains("; --set ") {
            true => say(&format!("{count:>5} x {reason}")),
            false => rare.push(*count),
        }
    }
    if !rare.is_empty() {
        let (cases, reasons) = (rare.iter().sum::<usize>(), counted(rare.len(), "rarer reason"));
        say(&format!("{cases:>5} x {reasons}, which --verbose shows"));
    }
}

fn say_kinds_of_case(records: &[&Record]) {
    let swept = records.iter().filter(|record| record.sweep).count();
    if swept > 0 {
        say(&format!(
            "{swept} cases are the sweep, which is generated from what the kernel supports; --no-sweep leaves it out"
        ));
    }
    let sampled = passed(records).filter(|record| record.judged_tokens.is_some()).count();
    if sampled > 0 {
        let cases = counted(sampled, "large case");
        say(&format!(
            "in {cases}, only a sample of the tokens was judged (`judgeN` in an id is its size)"
        ));
    }
    let planned = passed(records).filter(|record| record.own_planner).count();
    if planned > 0 {
        let cases = counted(planned, "case");
        say(&format!(
            "{cases} without tensors ran no kernel, and only tested kernproof's own planners"
        ));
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
        "{op}: {share:.1}% of the budgets were widened, because a rounding or a selection could go either way"
    ));
}
