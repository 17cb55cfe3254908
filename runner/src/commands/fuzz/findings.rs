//! What the fuzzer's jobs have found, gathered by cause.

use std::collections::BTreeMap;

use kernproof_cases::Case;

use crate::report::{Groups, Record, Status};

#[derive(Default)]
pub struct Findings {
    pub passed: u64,
    pub failed: u64,
    unsupported: u64,
    pub left_out: u64,
    /// The number of known failures for each reason.
    known: BTreeMap<String, u64>,
    groups: Groups,
    /// The first failure of each group.
    pub firsts: Vec<(Case, Record)>,
}

impl Findings {
    /// Returns the record if it is the first failure of its kind.
    pub fn add(&mut self, case: Case, record: Record) -> Option<&Record> {
        match record.status {
            Status::Pass | Status::UnexpectedPass => self.passed += 1,
            Status::Unsupported => self.unsupported += 1,
            Status::KnownFailure => {
                *self.known.entry(record.known.unwrap_or_default()).or_default() += 1
            }
            Status::Wrong | Status::Crash | Status::Timeout => {
                self.failed += 1;
                if self.groups.add(&record) {
                    self.firsts.push((case, record));
                    return self.firsts.last().map(|(_, record)| record);
                }
            }
        }
        None
    }

    /// The draws that a verdict was given on.
    pub fn judged(&self) -> u64 {
        self.passed + self.failed + self.known.values().sum::<u64>()
    }

    pub fn draws(&self) -> u64 {
        self.judged() + self.unsupported + self.left_out
    }

    /// The last line has the counts.
    pub fn summary(self) -> Vec<String> {
        let Self { passed, failed, unsupported, left_out, known, groups, .. } = self;
        let mut lines = groups.summary();
        lines.extend(known.iter().map(|(reason, count)| format!("{count:>5} x known: {reason}")));
        let known = match known.values().sum::<u64>() {
            0 => String::new(),
            count => format!(", {count} known failures"),
        };
        lines.push(format!(
            "{passed} pass, {failed} failed, {unsupported} unsupported{known}; {left_out} draws were illegal or skipped"
        ));
        lines
    }
}
