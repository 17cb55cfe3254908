//! Makes one call several times on the same inputs, to expose races.

use anyhow::Result;
use kernproof_judge::{Cause, Evidence, KernelResult};
use kernproof_reference::call::Call;
use kernproof_reference::{Expected, Memory};

use crate::case_runner::INTERMITTENT;
use crate::report::Status;
use crate::worker::{Blame, Outcome, Worker};

pub struct Repeated {
    /// What is to be judged: a run that failed if there was one, and else the first.
    pub outcome: Result<KernelResult, (Status, String)>,
    /// The runs did not all give the same bits.
    pub varies: bool,
    /// This is set if one run was right and another was not.
    pub race: Option<Cause>,
}

/// `first` is what the first of `runs` left. Only a run that differs from it is judged.
pub fn repeat(
    worker: &mut Worker,
    call: &Call,
    before: &Memory,
    expected: &[Expected],
    first: KernelResult,
    runs: u16,
) -> Result<Repeated> {
    let is_right = |after: &KernelResult| -> Result<bool> {
        Ok(Evidence::in_memory(call, before, after)?.judge(expected).is_ok())
    };
    let mut first_is_right = None;
    for run in 2..=runs {
        let outcome = match worker.call(call, before, false)? {
            Outcome::Done(done) if done.after.has_same_bits(&first) => continue,
            Outcome::Done(done) => Ok(done.after),
            Outcome::Stopped(status, reason) => Err((status, reason)),
        };
        let was_right =
            *first_is_right.insert(first_is_right.map_or_else(|| is_right(&first), Ok)?);
        let (outcome, race) = match outcome {
            Ok(after) if is_right(&after)? == was_right => continue,
            Ok(after) if was_right => (Ok(after), Some(race(1, run))),
            Ok(_) => (Ok(first), Some(race(run, 1))),
            Err(_) if !was_right => (Ok(first), None),
            Err(refusal @ (Status::Unsupported, _)) => (Err(refusal), None),
            Err(stop) if worker.blame == Blame::CallBefore => (Err(stop), None),
            Err(stop) => (Err(stop), Some(race(1, run))),
        };
        return Ok(Repeated { outcome, varies: race.is_some(), race });
    }
    Ok(Repeated { outcome: Ok(first), varies: first_is_right.is_some(), race: None })
}

fn race(right: u16, failed: u16) -> Cause {
    let explanation = format!(
        "the same call was right in run {right} and failed in run {failed}: a race, or state left by an earlier call"
    );
    Cause::new(INTERMITTENT, explanation)
}
