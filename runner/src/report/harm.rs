//! How much a failure would hurt a user of the kernel. Reports show the worst first.

use kernproof_cases::Tag;
use kernproof_judge::Measure;

use super::{Record, Status};

/// A finite error below this many budgets is slight.
const SLIGHT_BELOW: f64 = 4.0;

/// The worst comes first. Wrong numbers outrank NaN and crashes, because nobody notices them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Harm {
    WrongNumbers,
    NotFinite,
    NoResult,
    Slight,
    UnusualInput,
    UnexpectedPass,
    Arithmetic,
    Known,
}

impl Harm {
    pub fn of(record: &Record) -> Self {
        let cause = record.diagnosis.causes.first();
        let is_blamed = |tag: &Tag| cause.is_some_and(|cause| cause.name == tag.to_string());
        match record.status {
            Status::KnownFailure => Self::Known,
            Status::UnexpectedPass => Self::UnexpectedPass,
            _ if record.is_arithmetic() => Self::Arithmetic,
            _ if record.tags.iter().any(|tag| is_blamed(tag) && !tag.is_routine()) => {
                Self::UnusualInput
            }
            Status::Crash | Status::Timeout => Self::NoResult,
            _ if record.outputs.iter().find(|output| output.fails()).is_some_and(holds_nan) => {
                Self::NotFinite
            }
            _ if excess(record).is_some_and(|times| times < SLIGHT_BELOW) => Self::Slight,
            _ => Self::WrongNumbers,
        }
    }

    /// What a reader is told, given the worst case of a group.
    pub fn describe(record: &Record) -> String {
        let words = match Self::of(record) {
            Self::WrongNumbers => "wrong results",
            Self::NotFinite => return "NaN or infinity in the result".to_owned(),
            Self::NoResult => return format!("a {}", record.status),
            Self::Slight => "slightly wrong results",
            Self::UnusualInput => return "fails only on unusual inputs".to_owned(),
            Self::UnexpectedPass => return "none; update the known failures".to_owned(),
            Self::Arithmetic => "coarse rounding",
            Self::Known => return "a known failure".to_owned(),
        };
        match excess(record) {
            Some(times @ ..10.0) => format!("{words}, {times:.1} times the budget"),
            Some(times @ ..1e4) => format!("{words}, {times:.0} times the budget"),
            Some(_) => format!("{words}, over 10,000 times the budget"),
            None => words.to_owned(),
        }
    }
}

/// By how many times the worst output breaks its budget. `None` if that has no measure, as with NaN, a
/// wrong code or a stray write.
pub fn excess(record: &Record) -> Option<f64> {
    record.budget_used().filter(|used| *used > 1.0 && used.is_finite())
}

/// A stored report does not keep the count of such elements, but it keeps the worst one.
pub fn holds_nan(output: &Measure) -> bool {
    let worst = output.worst.as_ref().filter(|_| output.fails());
    worst.is_some_and(|worst| !worst.got.is_finite() && worst.expected.is_finite())
}
