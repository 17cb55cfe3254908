//! The terminal's table of operations. Those with nothing to report share a row.

use std::collections::BTreeMap;

use super::conditions::Conditions;
use super::print::counted;
use super::{Record, Status};

/// Up to this many operations without a failure keep a row each.
const MAX_QUIET_ROWS: usize = 6;

pub fn render(
    by_operation: &BTreeMap<&str, Vec<&Record>>,
    conditions: &Conditions,
    verbose: bool,
) -> String {
    let has = |op: &str, is_wanted: &dyn Fn(Status) -> bool| {
        by_operation[op].iter().any(|record| is_wanted(record.status))
    };
    let is_failed = |status| !matches!(status, Status::Pass | Status::Unsupported);
    let (failed, others): (Vec<&str>, Vec<&str>) =
        by_operation.keys().copied().partition(|op| has(op, &is_failed));
    let (quiet, unjudged): (Vec<&str>, Vec<&str>) =
        others.into_iter().partition(|op| has(op, &|status| status == Status::Pass));

    let is_shown = |status: &Status| {
        matches!(status, Status::Pass | Status::Wrong)
            || by_operation.keys().any(|op| has(op, &|own| own == *status))
    };
    let columns =
        Vec::from_iter(Status::OBSERVED.into_iter().chain(Status::LISTED).filter(is_shown));
    let cells = |text: &dyn Fn(Status) -> String| {
        let width = |status: Status| 9.max(status.to_string().len() + 2);
        String::from_iter(columns.iter().map(|&own| format!("{:>1$}", text(own), width(own))))
    };
    let row = |label: &str, ops: &[&str]| {
        let records = || ops.iter().flat_map(|op| &by_operation[op]);
        let with = |status| records().filter(move |record| record.status == status);
        let counts = cells(&|status| with(status).count().to_string());
        let used = with(Status::Pass).filter_map(|record| record.budget_used()).reduce(f64::max);
        let used = used.map(|used| format!("{used:.2}")).unwrap_or_default();
        let line = format!("{label:<26}{counts}{used:>13}  {}", conditions.error_caught(label));
        line.trim_end().to_owned()
    };

    let headings = cells(&|status| status.to_string());
    let mut lines = vec![format!("{:<26}{headings}  budget used  error caught", "operation")];
    lines.extend(failed.iter().map(|op| row(op, &[op])));
    let is_quiet_folded = !verbose && quiet.len() > MAX_QUIET_ROWS;
    match is_quiet_folded {
        true => lines.push(row(&format!("{} without a failure", quiet.len()), &quiet)),
        false => lines.extend(quiet.iter().map(|op| row(op, &[op]))),
    }
    match !verbose && unjudged.len() > 1 {
        true => lines.push(row(&format!("{} not judged", unjudged.len()), &unjudged)),
        false => lines.extend(unjudged.iter().map(|op| row(op, &[op]))),
    }
    if is_quiet_folded {
        let operations = counted(quiet.len(), "operation");
        lines.push(format!("no failure in {operations}: {}", quiet.join(", ")));
    }
    lines.join("\n")
}
