//! Keeps a kernel from being accused over a feature that came after it was written.
//!
//! Such a kernel overlooks a new input, such as `mask`, and gives the result without it. So a call that
//! uses an addition is judged only once the kernel has shown that it knows of it. It has if its
//! `supports` names the addition, if it has looked the addition up, or if it answers otherwise without it.
//!
//! A new value of an older parameter, such as a new `quant`, is known if the kernel answers, and does so
//! otherwise than for each older value.

use std::collections::HashMap;

use anyhow::Result;
use kernproof_reference::call::Call;
use kernproof_reference::{Addition, Memory};

use super::call::Outcome;
use super::client::{Blame, Worker};
use crate::report::Status;

/// After this number of calls in which an addition made no difference, the kernel is asked no more.
const MAX_MISSES: usize = 16;
/// Each crash costs a new process, so it counts as this many.
const MISSES_OF_A_CRASH: usize = 8;

/// By operation and addition.
#[derive(Clone, Default)]
pub(super) struct Knowledge(HashMap<(&'static str, &'static str), Known>);

#[derive(Clone, Copy, PartialEq)]
enum Known {
    Yes,
    NotAfter { misses: usize },
}

impl Worker {
    /// An error means that the worker could not be started again.
    pub fn call(&mut self, call: &Call, memory: &Memory, time: bool) -> Result<Outcome> {
        let op = call.operation()?;
        let mut doubtful = Vec::new();
        for addition in op.additions() {
            if let Known::NotAfter { misses } = self.knows(op.name(), addition)
                && let without = call.without(addition)
                && !without.is_empty()
            {
                if misses >= MAX_MISSES {
                    self.blame = Blame::ThisCall;
                    return Ok(refusal(addition));
                }
                doubtful.push((addition, without, misses));
            }
        }
        let outputs = call.describe_outputs(memory)?.into_iter();
        let optional =
            Vec::from_iter(outputs.filter(|one| one.optional).map(|one| one.name.to_owned()));
        let outcome = self.call_as_given(call, &optional, memory, time)?;
        if let Outcome::Done(done) = &outcome {
            let is_looked_up = |addition: &&Addition| {
                done.looked_up
                    .iter()
                    .any(|name| [addition.inputs, addition.params].concat().contains(&&**name))
            };
            for addition in op.additions().iter().filter(is_looked_up) {
                self.knowledge.0.insert((op.name(), addition.name), Known::Yes);
            }
        }
        if self.blame != Blame::ThisCall
            || matches!(outcome, Outcome::Stopped(Status::Unsupported, _))
        {
            return Ok(outcome);
        }

        for (addition, without, misses) in doubtful {
            if self.knows(op.name(), addition) == Known::Yes {
                continue;
            }
            let is_new_value = !addition.older_values.is_empty();
            let known = if is_new_value && matches!(outcome, Outcome::Stopped(..)) {
                Known::NotAfter { misses: misses + MISSES_OF_A_CRASH }
            } else {
                self.compare_with(&outcome, &without, &optional, memory, misses)?
            };
            self.knowledge.0.insert((op.name(), addition.name), known);
            self.blame = Blame::ThisCall;
            if known != Known::Yes {
                return Ok(refusal(addition));
            }
        }
        Ok(outcome)
    }

    /// Whether the outcome differs from that of each of the other calls.
    fn compare_with(
        &mut self,
        outcome: &Outcome,
        others: &[Call],
        optional: &[String],
        memory: &Memory,
        misses: usize,
    ) -> Result<Known> {
        for other in others {
            match (outcome, self.call_as_given(other, optional, memory, false)?) {
                (Outcome::Done(a), Outcome::Done(b)) if a.after.has_same_bits(&b.after) => {
                    return Ok(Known::NotAfter { misses: misses + 1 });
                }
                (Outcome::Stopped(a, _), Outcome::Stopped(b, _)) if *a == b => {
                    return Ok(Known::NotAfter { misses: misses + MISSES_OF_A_CRASH });
                }
                _ => {}
            }
        }
        Ok(Known::Yes)
    }

    fn knows(&self, op: &'static str, addition: &Addition) -> Known {
        let is_named =
            self.declarations.of(op).is_some_and(|own| own.supports.names(addition.name));
        if self.declarations.is_built_in || is_named {
            return Known::Yes;
        }
        self.knowledge.0.get(&(op, addition.name)).copied().unwrap_or(Known::NotAfter { misses: 0 })
    }
}

fn refusal(Addition { name, older_values, .. }: &Addition) -> Outcome {
    let reason = match older_values {
        [] => {
            format!("the kernel ignores `{name}`; to have that judged, name `{name}` in `supports`")
        }
        older => format!(
            "the kernel seems to know no `{name}` other than {}; to have the others judged, list them in `supports`",
            older.join(", ")
        ),
    };
    Outcome::Stopped(Status::Unsupported, reason)
}
