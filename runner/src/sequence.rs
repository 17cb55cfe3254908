//! Runs cases one after another on one worker, and keeps each fault with the case that caused it.
//!
//! A process carries things from one case to the next. A kernel may read what an earlier call left
//! in a workspace, and a worker may die or print after its reply. Both make a later case fail that
//! is right by itself, so a failure is tried again in a fresh process.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use kernproof_cases::Case;
use kernproof_judge::Cause;

use crate::case_runner::{CaseRunner, INTERMITTENT, STATE_BETWEEN_CALLS, intermittent};
use crate::report::{Record, Status, warn};
use crate::worker::{Blame, after_reply, interrupted};

/// The first case of a process and the latest ones are remembered, up to this number.
const MAX_HISTORY: usize = 64;
/// A fresh process can take many seconds to start. Trying failures again may take this long, and
/// a tenth of the run's time beyond it.
const RETRY_TIME: Duration = Duration::from_secs(60);
/// How often the first finding of state is confirmed, since a race could mimic it once.
const CONFIRMATIONS: usize = 2;

pub struct Sequence {
    pub runner: CaseRunner,
    /// These cases run first in each process, and are not judged.
    pub prelude: Vec<Case>,
    /// The cases that the live process has run.
    history: Vec<Case>,
    /// The case that the latest reply belongs to, unless that case has failed already.
    previous: Option<(Case, u64)>,
    /// What became of each kind of failure when it was tried in a fresh process.
    kinds: HashMap<(String, Option<String>), Finding>,
    start: Instant,
    retry_time: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Finding {
    FailsAlone,
    NeedsEarlierCalls,
}

/// What running one case showed.
pub struct Turn {
    pub record: Record,
    pub correction: Option<Correction>,
}

/// A new result for the case before, whose worker went wrong after it had replied.
pub struct Correction {
    pub case: Case,
    pub record: Record,
}

impl Sequence {
    pub fn new(runner: CaseRunner) -> Self {
        Self {
            runner,
            prelude: Vec::new(),
            history: Vec::new(),
            previous: None,
            kinds: HashMap::new(),
            start: Instant::now(),
            retry_time: Duration::ZERO,
        }
    }

    pub fn run(&mut self, case: &Case) -> Result<Turn> {
        let start = Instant::now();
        let calls_before = self.runner.worker.calls;
        let mut record = self.attempt(case)?;
        let calls = self.runner.worker.calls - calls_before;
        if calls == 0 {
            record.seconds = start.elapsed().as_secs_f64();
            return Ok(Turn { record, correction: None });
        }

        let previous = self.previous.take();
        let mut correction = None;
        if calls == 1 && self.runner.worker.blame != Blame::ThisCall {
            let is_certain = self.runner.worker.blame == Blame::CallBefore;
            correction = previous.and_then(|(case, seed)| match is_certain {
                true => Some(self.correction(case, seed, record.status, record.reason.clone()?)),
                false => self.fault_after(case, seed).ok()?,
            });
            if is_certain || correction.is_some() {
                self.runner.worker.restart();
                record = self.attempt(case)?;
            }
        }

        if record.status.is_failure() {
            // If the worker cannot start again, the failure stands, and the next case says so.
            let _ = self.explain(case, &mut record);
        } else if let Some(reason) = self.runner.worker.fault_while_idle() {
            record = self.correction(case.clone(), self.runner.seed, Status::Crash, reason).record;
        } else {
            self.previous = Some((case.clone(), self.runner.seed));
        }
        self.remember(case);
        record.seconds = start.elapsed().as_secs_f64();
        Ok(Turn { record, correction })
    }

    /// Ends the worker. No call follows the last one, so a fault after it must be looked for.
    pub fn finish(&mut self) -> Option<Correction> {
        let (case, seed) = self.previous.take().filter(|_| !interrupted())?;
        if let Some(reason) = self.runner.worker.fault_while_idle() {
            return Some(self.correction(case, seed, Status::Crash, reason));
        }
        let at_exit = self.runner.worker.fault_at_exit().filter(|_| !interrupted())?;
        // A library that only fails while it shuts down has computed nothing wrong.
        let id = case.id.clone();
        let correction = self.fault_after(case, seed).ok().flatten();
        if correction.is_none() {
            warn(&format!("when its input was closed after {id}, {at_exit}"));
        }
        correction
    }

    fn attempt(&mut self, case: &Case) -> Result<Record> {
        if self.runner.worker.is_fresh() {
            self.history.clone_from(&self.prelude);
            for earlier in &self.prelude {
                self.runner.attempt(earlier, false)?;
            }
        }
        Ok(self.runner.attempt(case, false)?.0)
    }

    fn remember(&mut self, case: &Case) {
        if self.history.len() >= MAX_HISTORY {
            self.history.remove(1);
        }
        self.history.push(case.clone());
    }

    fn correction(&self, case: Case, seed: u64, status: Status, reason: String) -> Correction {
        let mut record = Record { seed: Some(seed), ..self.runner.blank(&case) };
        record.stop(status, after_reply(&reason));
        Correction { case, record }
    }

    /// Runs a case twice in a fresh process, so that the second call meets what follows the first reply.
    fn fault_after(&mut self, case: Case, seed: u64) -> Result<Option<Correction>> {
        self.runner.worker.restart();
        let current_seed = std::mem::replace(&mut self.runner.seed, seed);
        let attempts = [(); 2].map(|()| self.runner.attempt(&case, false));
        self.runner.seed = current_seed;
        self.history = vec![case.clone()];
        let [first, second] = attempts;
        let (first, _) = first?;
        let (second, _) = second?;
        let is_late = !first.status.is_failure() && self.runner.worker.blame != Blame::ThisCall;
        let reason = second.reason.filter(|_| is_late);
        Ok(reason.map(|reason| self.correction(case, seed, second.status, reason)))
    }

    /// Looks for the cause of a failure by running the case again in other ways.
    fn explain(&mut self, case: &Case, record: &mut Record) -> Result<()> {
        if record.reason.as_ref().is_some_and(|reason| *reason == after_reply(reason)) {
            return Ok(());
        }
        // Each further try of a hang would cost a whole timeout.
        if record.status != Status::Timeout && self.is_not_its_own(case, record)? {
            return Ok(());
        }
        self.runner.explain(case, record)
    }

    /// Whether the case passes when it is run again by itself. If so, the record is given the cause.
    fn is_not_its_own(&mut self, case: &Case, record: &mut Record) -> Result<bool> {
        let cause = record.diagnosis.causes.first().map(|cause| cause.name.clone());
        let is_race = cause.as_deref() == Some(INTERMITTENT);
        let was_alone = self.history.is_empty();
        if was_alone && cause.is_some() {
            return Ok(false);
        }
        let kind = (record.symptom(), cause);
        let finding = self.kinds.get(&kind).copied();
        let has_time = self.retry_time < RETRY_TIME + self.start.elapsed() / 10;
        match finding {
            Some(Finding::FailsAlone) => return Ok(false),
            Some(Finding::NeedsEarlierCalls) if !has_time && !was_alone => {
                let explanation = "there was no time to try it in a fresh process, but earlier failures like it were right there";
                record.diagnosis.causes = vec![Cause::new(STATE_BETWEEN_CALLS, explanation)];
                record.after = self.history.iter().map(|case| case.id.clone()).collect();
                return Ok(true);
            }
            _ if !has_time => return Ok(false),
            _ => {}
        }

        let start = Instant::now();
        let earlier = self.history.clone();
        let passes = self.passes_after(&[], case)?;
        let confirmations = if finding.is_none() { CONFIRMATIONS } else { 0 };
        if !passes {
            self.kinds.entry(kind).or_insert(Finding::FailsAlone);
        } else if let Some(before) = self.find_earlier_calls(case, &earlier, confirmations)? {
            self.kinds.insert(kind, Finding::NeedsEarlierCalls);
            record.after = before.iter().map(|case| case.id.clone()).collect();
            record.diagnosis.causes = vec![state_between_calls(&record.after)];
        } else if !is_race {
            record.diagnosis.causes = vec![intermittent()];
        }
        self.retry_time += start.elapsed();
        Ok(passes)
    }

    /// The fewest of the earlier cases after which this one fails, of the few choices that are likely.
    fn find_earlier_calls(
        &mut self,
        case: &Case,
        earlier: &[Case],
        confirmations: usize,
    ) -> Result<Option<Vec<Case>>> {
        let choices = match earlier {
            [] => vec![],
            [_] => vec![earlier],
            [.., _] => vec![&earlier[earlier.len() - 1..], &earlier[..1], earlier],
        };
        for before in choices {
            if self.passes_after(before, case)? {
                continue;
            }
            for _ in 0..confirmations {
                if !self.passes_after(&[], case)? || self.passes_after(before, case)? {
                    return Ok(None);
                }
            }
            return Ok(Some(before.to_vec()));
        }
        Ok(None)
    }

    /// Whether a case passes in a fresh process that has first run `before`.
    fn passes_after(&mut self, before: &[Case], case: &Case) -> Result<bool> {
        self.runner.worker.restart();
        self.history = before.to_vec();
        for earlier in before {
            self.runner.attempt(earlier, false)?;
        }
        self.runner.passes(case)
    }
}

fn state_between_calls(after: &[String]) -> Cause {
    let earlier = match after {
        [one] => one.clone(),
        several => format!("{} other cases", several.len()),
    };
    let explanation = format!(
        "it is right in a fresh process, but fails after {earlier}; the kernel keeps something from an earlier call"
    );
    Cause::new(STATE_BETWEEN_CALLS, explanation)
}
