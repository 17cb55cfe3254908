//! Sends one call to a worker, and reads what came of it.

use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use kernproof_judge::KernelResult;
use kernproof_reference::call::Call;
use kernproof_reference::{Memory, Params, Precision};

use super::process::Pipes;
use super::protocol::{self, BufferShape, CallRequest, Reply};
use crate::report::Status;

pub enum Outcome {
    Done(Box<Done>),
    /// The call ended with this status, which is not `pass`, for this reason.
    Stopped(Status, String),
}

#[derive(Default)]
pub struct Done {
    pub after: KernelResult,
    pub precision: Precision,
    pub not_tested: Vec<String>,
    pub looked_up: Vec<String>,
    pub ms: Option<f64>,
    pub result: Option<Params>,
}

/// Returns the outcome, and whether the worker can take another call.
pub(super) fn talk(
    pipes: &mut Pipes,
    call: &Call,
    optional: &[String],
    memory: &Memory,
    time: bool,
    declared: Precision,
) -> Result<(Outcome, bool)> {
    let optional = optional.to_vec();
    // Only the buffers that this call uses travel, numbered from 0.
    let mut call = call.clone();
    let mut sent = Vec::new();
    for view in call.inputs.values_mut().chain(call.outputs.values_mut()) {
        view.buffer = sent.iter().position(|index| *index == view.buffer).unwrap_or_else(|| {
            sent.push(view.buffer);
            sent.len() - 1
        });
    }
    let buffers = || sent.iter().map(|index| &memory.buffers()[*index]);
    let request =
        CallRequest { call, buffers: buffers().map(BufferShape::of).collect(), optional, time };
    protocol::send(&mut pipes.input, &request, buffers())
        .context("it stopped reading the request")?;

    Ok(match protocol::receive(&mut pipes.output)?.context("it exited without a reply")? {
        Reply::Unsupported { reason } => (Outcome::Stopped(Status::Unsupported, reason), true),
        Reply::Wrong { reason } => (Outcome::Stopped(Status::Wrong, reason), true),
        Reply::Failed { reason, healthy } => (Outcome::Stopped(Status::Crash, reason), healthy),
        Reply::Done { buffers, retyped, omitted, not_tested, looked_up, precision, ms, result } => {
            let precision = precision.unwrap_or(declared);
            precision.validate()?;
            let mut after = KernelResult { omitted, ..KernelResult::default() };
            for at in buffers {
                let Some(shape) = request.buffers.get(at) else {
                    bail!("the request has no buffer {at}")
                };
                let repeated =
                    after.buffers.insert(sent[at], shape.receive(&mut pipes.output)?).is_some();
                ensure!(!repeated, "buffer {at} is listed twice");
            }
            for (name, dtype) in retyped {
                let view = after.apart.add_poisoned(dtype, &request.call.output(&name)?.shape)?;
                let bytes = &mut after.apart.buffers_mut()[view.buffer].bytes_mut()[view.offset..];
                pipes.output.read_exact(&mut bytes[..view.count() * dtype.size()])?;
                after.retyped.insert(name, view);
            }
            (
                Outcome::Done(Box::new(Done {
                    after,
                    precision,
                    not_tested,
                    looked_up,
                    ms,
                    result,
                })),
                true,
            )
        }
    })
}
