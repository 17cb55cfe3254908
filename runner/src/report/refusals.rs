//! Why cases were not judged, in as few lines as will do.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::conditions::list;
use super::{Record, Status};

/// Each reason for a refusal with its number of cases, the commonest first. The operations that have
/// no kernel at all share the last entry.
pub fn refusals<'a>(records: impl IntoIterator<Item = &'a Record>) -> Vec<(usize, String)> {
    let mut counts: BTreeMap<&str, usize> = BTreeMap::new();
    let (mut absent, mut absent_cases) = (BTreeSet::new(), 0);
    for record in records.into_iter().filter(|record| record.status == Status::Unsupported) {
        match missing_kernel(record) {
            Some(op) => {
                absent.insert(op);
                absent_cases += 1;
            }
            None => *counts.entry(record.reason.as_deref().unwrap_or_default()).or_default() += 1,
        }
    }
    let mut all = Vec::from_iter(counts.into_iter().map(|(text, count)| (count, text.to_owned())));
    all.sort_by_key(|(count, _)| Reverse(*count));
    let reason = format!("there is no kernel for {}", list(&Vec::from_iter(absent)));
    all.extend((absent_cases > 0).then_some((absent_cases, reason)));
    all
}

/// The operation for which the back end has no kernel, if that is why it refused the case.
pub fn missing_kernel(record: &Record) -> Option<&str> {
    let reason = record.reason.as_deref().filter(|_| record.status == Status::Unsupported)?;
    reason.split_once(" no kernel for ").map(|(_, op)| op).filter(|op| !op.contains(' '))
}
