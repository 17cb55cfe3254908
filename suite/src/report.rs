//! What came of each case.

use std::fmt;

use crate::Verdict;

/// The result of one case.
#[derive(Debug)]
#[non_exhaustive]
pub enum Outcome {
    /// Every step was right.
    Pass,
    /// The verdict of the step that was not.
    Wrong(Box<Verdict>),
    /// The closure returned this error.
    Failed(String),
    /// The case was refused for this reason. That is never a pass.
    Unsupported(String),
}

/// The results of a run. Its text has each failure, and then the counts.
#[derive(Debug)]
#[must_use]
#[non_exhaustive]
pub struct Report {
    /// Each case's id, with its result.
    pub outcomes: Vec<(String, Outcome)>,
}

impl Report {
    /// Whether no case failed, and at least one was judged.
    pub fn is_ok(&self) -> bool {
        let [passed, wrong, failed, _] = self.counts();
        passed > 0 && wrong + failed == 0
    }

    /// Ends a test.
    ///
    /// # Panics
    ///
    /// With the report, unless it [is ok](Self::is_ok).
    #[track_caller]
    pub fn assert_passed(&self) {
        assert!(self.is_ok(), "{self}");
    }

    fn counts(&self) -> [usize; 4] {
        let mut counts = [0; 4];
        for (_, outcome) in &self.outcomes {
            counts[match outcome {
                Outcome::Pass => 0,
                Outcome::Wrong(_) => 1,
                Outcome::Failed(_) => 2,
                Outcome::Unsupported(_) => 3,
            }] += 1;
        }
        counts
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (id, outcome) in &self.outcomes {
            let (status, text) = match outcome {
                Outcome::Wrong(verdict) => ("WRONG", verdict.to_string()),
                Outcome::Failed(cause) => ("CRASH", cause.clone()),
                Outcome::Pass | Outcome::Unsupported(_) => continue,
            };
            writeln!(f, "{status} {id}\n    {}", text.replace('\n', "\n    "))?;
        }
        let [passed, wrong, failed, unsupported] = self.counts();
        write!(f, "{passed} pass, {wrong} wrong, {failed} crash, {unsupported} unsupported")
    }
}
