//! Gives up an operation's sweep when it keeps costing the worker. A fresh process can take many
//! seconds to start, and a fault that kills it may be met by thousands of cases.

use std::collections::HashMap;

use kernproof_cases::Case;

use crate::report::Status;

const MAX_CRASHES: usize = 20;
const MAX_HANGS: usize = 2;

/// The crashes and the hangs of each operation's sweep.
#[derive(Default)]
pub struct Losses(HashMap<&'static str, [usize; 2]>);

impl Losses {
    /// Counts a case that cost a process.
    pub fn add(&mut self, case: &Case, status: Status) {
        if case.is_swept {
            self.0.entry(case.op).or_default()[usize::from(status == Status::Timeout)] += 1;
        }
    }

    /// Why the case is not run, if it is not.
    pub fn reason_to_skip(&self, case: &Case) -> Option<String> {
        let &[crashes, hangs] = self.0.get(case.op).filter(|_| case.is_swept)?;
        let what = match (crashes, hangs) {
            (MAX_CRASHES.., _) => format!("died in {MAX_CRASHES}"),
            (_, MAX_HANGS..) => format!("hung in {MAX_HANGS}"),
            _ => return None,
        };
        Some(format!("not run: the worker {what} earlier cases of the sweep of {}", case.op))
    }
}
