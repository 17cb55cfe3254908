//! Checks on what the requests of one batch do to each other. Neither needs a budget of its own.

use std::collections::HashMap;

use anyhow::Result;
use kernproof_cases::{Case, Instance, NanRequest};
use kernproof_judge::{Evidence, KernelResult};
use kernproof_reference::call::Call;
use kernproof_reference::{Element, Expected, Memory, Rule, Scope};

use crate::report::Status;
use crate::worker::{Outcome, Worker};

/// The reference may add in another order in another batch, which moves only the last bits of an f64.
const SAME_VALUE: f64 = 1e-12;

/// A call that has passed.
pub struct Passed<'a> {
    pub call: &'a Call,
    pub memory: &'a Memory,
    pub after: &'a KernelResult,
    pub scope: &'a Scope,
}

pub enum NanOutcome {
    Contained,
    /// The kernel rejects a batch that holds NaN, so nothing can leak.
    Rejected,
    Failed(Status, String),
}

impl Passed<'_> {
    /// Makes the call again with NaN in one request. The results of the others must still pass.
    pub fn with_nan(&self, nan: &NanRequest, worker: &mut Worker) -> Result<NanOutcome> {
        let Self { call, memory, after, scope } = *self;
        let tokens = nan.request.tokens.clone();
        let preamble = format!("with NaN in the request of tokens {tokens:?}");
        let mut spoiled = match worker.call(call, &nan.memory, false)? {
            Outcome::Done(done) => done.after,
            Outcome::Stopped(status, reason) if worker.is_fresh() => {
                return Ok(NanOutcome::Failed(status, format!("{preamble}, {reason}")));
            }
            Outcome::Stopped(..) => return Ok(NanOutcome::Rejected),
        };
        spoiled.copy_tokens(call, &after.outputs(call, memory)?, tokens);
        let verdict =
            Evidence::in_memory(call, &nan.memory, &spoiled)?.judge(&call.expect(memory, scope)?);
        if verdict.is_ok() {
            return Ok(NanOutcome::Contained);
        }
        let findings = verdict.findings.join("\n");
        Ok(NanOutcome::Failed(Status::Wrong, format!("{preamble}, others are wrong\n{findings}")))
    }

    /// Whether the first request has the same bits when it is alone. `None` if that cannot be told.
    pub fn is_batch_invariant(
        &self,
        case: &Case,
        seed: u64,
        worker: &mut Worker,
    ) -> Result<Option<bool>> {
        let Some(Instance { memory, calls }) =
            case.first_request_alone().and_then(|alone| alone.build(seed).ok())
        else {
            return Ok(None);
        };
        let [call] = &calls[..] else { return Ok(None) };
        let (Ok(expected), Outcome::Done(done)) =
            (call.expect(&memory, self.scope), worker.call(call, &memory, false)?)
        else {
            return Ok(None);
        };
        let alone = done.after.outputs(call, &memory)?;
        let together = self.after.outputs(self.call, self.memory)?;
        let mut is_invariant = None;
        for (own, whole) in expected.iter().zip(self.call.expect(self.memory, self.scope)?) {
            let Some(tensors) = alone.get(own.name).zip(together.get(own.name)) else { continue };
            for start in starts_of_equal_spans(own, &whole) {
                let [a, b] = [tensors.0, tensors.1].map(|tensor| {
                    let mut values = vec![0.0; own.elements.ncols()];
                    tensor.read(start, &mut values);
                    Vec::from_iter(values.into_iter().map(f64::to_bits))
                });
                is_invariant = Some(is_invariant != Some(false) && a == b);
            }
        }
        Ok(is_invariant)
    }
}

/// The spans that are the same problem in both calls, which their exact results show. Some inputs,
/// such as a sink's level, follow the whole batch. Only an output with a budget is free to vary.
fn starts_of_equal_spans(own: &Expected, whole: &Expected) -> Vec<usize> {
    if !matches!(own.rule, Rule::Budget { .. }) || own.elements.ncols() != whole.elements.ncols() {
        return Vec::new();
    }
    let in_whole = HashMap::<_, _>::from_iter(whole.starts.iter().zip(whole.elements.rows()));
    let is_same = |(a, b): (&Element, &Element)| {
        a.value == b.value || (a.value - b.value).abs() <= SAME_VALUE * a.value.abs()
    };
    let equal = own.starts.iter().zip(own.elements.rows()).filter(|(start, row)| {
        in_whole.get(start).is_some_and(|other| row.iter().zip(other).all(is_same))
    });
    equal.map(|(start, _)| *start).collect()
}
