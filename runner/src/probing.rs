//! Runs the probes of an operation through a worker, and decides when that is worth its time.

use std::collections::HashSet;

use anyhow::Result;
use kernproof_judge::{Evidence, Probed, Verdict};
use kernproof_reference::call::Call;
use kernproof_reference::probe::Kernel;
use kernproof_reference::{Memory, Operation, Precision, Scope};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::report::Status;
use crate::worker::{Outcome, Worker};

/// Probes repeat a call about 20 times. A call that passed is probed only up to this size.
const SMALL_BYTES: usize = 8 << 20;
const SMALL_FLOP: f64 = 2e8;
/// After this number of crashes, the other probes of the call are given up.
const MOST_CRASHES: usize = 2;

/// Where the precision comes from that a call is judged under.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum PrecisionSource {
    /// What the kernel declares
    #[default]
    Declared,
    /// What probes find on the call's path
    Measured,
}

/// Decides which calls are probed.
#[derive(Default)]
pub struct Prober {
    pub source: PrecisionSource,
    /// Each small call and each failure is probed, also where no verdict depends on it.
    pub is_eager: bool,
    /// The kinds of call on which a weak declaration has been checked.
    checked: HashSet<String>,
}

/// A worker, as the probes call it.
struct WorkerKernel<'a> {
    worker: &'a mut Worker,
    crashes_left: usize,
}

impl PrecisionSource {
    pub fn is_declared(&self) -> bool {
        *self == Self::Declared
    }
}

impl Prober {
    /// The precision that a call is first judged under. Without probes, only the declaration is known.
    pub fn first_precision(&self, op: &Operation, declared: Precision) -> Precision {
        let is_measured = !self.source.is_declared() && op.has_probes();
        if is_measured { op.precision_before_probes() } else { declared }
    }

    /// Whether a call that passed is probed, so that the report can say what was measured.
    pub fn wants(
        &mut self,
        call: &Call,
        memory: &Memory,
        evidence: &Evidence,
        scope: &Scope,
    ) -> Result<bool> {
        let main = &evidence.outputs[0];
        let is_eager = self.is_eager || !self.source.is_declared();
        if !evidence.op.has_probes() || !(is_eager || scope.precision.is_weak(main.dtype)) {
            return Ok(false);
        }
        let flop = evidence.op.work(&evidence.params, &evidence.inputs)?.flop;
        if memory.resident_bytes() > SMALL_BYTES || flop > SMALL_FLOP {
            return Ok(false);
        }
        // Types and the number of tokens are what most often picks another code path.
        let types =
            Vec::from_iter(call.inputs.values().map(|view| view.dtype).filter(|t| t.is_float()));
        let tokens = main.shape.first().map_or(0, |tokens| tokens.max(&1).ilog2() / 3);
        let kind = format!("{} {types:?} {tokens} {:?}", call.op, scope.precision);
        Ok(is_eager || self.checked.insert(kind))
    }
}

/// Probes the path on which `verdict` is worst.
pub fn probe(
    worker: &mut Worker,
    evidence: &Evidence,
    verdict: &Verdict,
    scope: &Scope,
) -> Result<Probed> {
    let probed =
        evidence.probe(&mut WorkerKernel { worker, crashes_left: MOST_CRASHES }, verdict, scope);
    // What the kernel printed for the probes is not part of the case.
    worker.take_log();
    Ok(probed?)
}

impl Kernel for WorkerKernel<'_> {
    fn run(
        &mut self,
        call: &Call,
        memory: &mut Memory,
        output: &str,
        row: usize,
    ) -> Option<Vec<f64>> {
        if self.crashes_left == 0 || self.worker.declarations.conflict(call).is_some() {
            return None;
        }
        match self.worker.call(call, memory, false) {
            Ok(Outcome::Done(done)) => {
                return Some(done.after.outputs(call, memory).ok()?.get(output)?.row(row));
            }
            Ok(Outcome::Stopped(Status::Crash, _)) => self.crashes_left -= 1,
            Ok(Outcome::Stopped(Status::Timeout, _)) | Err(_) => self.crashes_left = 0,
            Ok(Outcome::Stopped(..)) => {}
        }
        None
    }
}
