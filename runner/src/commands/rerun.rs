//! The command that repeats one case as it was run.

use kernproof_cases::Case;

use super::{DEFAULT_TIMEOUT, Sources, own_command, seconds};
use crate::case_runner::CaseRunner;

pub struct Rerun<'a> {
    pub case: &'a Case,
    pub seed: u64,
    /// The ids of the cases that must run before it, in the same process.
    pub after: &'a [String],
    /// Further arguments of `run`.
    pub flags: Vec<String>,
}

impl<'a> Rerun<'a> {
    /// Repeats the case by itself, with the runner's current seed.
    pub fn of(case: &'a Case, runner: &CaseRunner) -> Self {
        Self { case, seed: runner.seed, after: &[], flags: Vec::new() }
    }

    pub fn command(self, sources: &Sources, runner: &CaseRunner) -> String {
        let worker = &runner.worker;
        let mut words = vec!["run".into(), self.case.id.clone()];
        let mut flag = |name: &str, value: String| words.extend([name.to_owned(), value]);
        flag("--backend", worker.name.to_string());
        worker.number.iter().for_each(|number| flag("--device", number.to_string()));
        if seconds(DEFAULT_TIMEOUT).ok() != Some(worker.timeout()) {
            flag("--timeout", worker.timeout().as_secs_f64().to_string());
        }
        if runner.repeat != 1 {
            flag("--repeat", runner.repeat.to_string());
        }
        if !runner.prober.source.is_declared() {
            flag("--precision", "measured".into());
        }
        if self.seed != 0 {
            flag("--seed", self.seed.to_string());
        }
        self.after.iter().for_each(|id| flag("--after", id.clone()));
        if !self.case.is_built_in() || !self.after.is_empty() {
            sources.suites.iter().for_each(|suite| flag("--cases", suite.display().to_string()));
            sources.model.iter().for_each(|model| flag("--model", model.display().to_string()));
            sources.tp.iter().for_each(|ranks| flag("--tp", ranks.to_string()));
        }
        own_command(words.into_iter().chain(self.flags))
    }
}
