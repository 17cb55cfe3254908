//! The runner's side of the protocol.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use kernproof_reference::call::Call;
use kernproof_reference::{Memory, Precision};

use super::process::{Lost, Pipes, Process};
use super::protocol::{self, BufferShape, Hello, Reply, Request};
use super::{BackendName, Builtin};
use crate::report::Status;
use crate::verdict::Aftermath;

/// Starting may mean importing a framework, however short the calls are meant to be.
const LEAST_START_TIMEOUT: Duration = Duration::from_secs(60);

/// A back end. Its process is started again after a crash or a hang.
pub struct Worker {
    pub name: BackendName,
    pub device: String,
    /// Why this back end was taken.
    pub reason: String,
    timeout: Duration,
    process: Option<Process>,
}

pub enum Outcome {
    Done(Done),
    /// Unsupported, crash or timeout, and why.
    Stopped(Status, String),
}

pub struct Done {
    pub after: Aftermath,
    pub precision: Precision,
    pub ms: Option<f64>,
}

impl Worker {
    /// The named back end, or else the best one present.
    pub fn start(name: Option<&BackendName>, timeout: Duration) -> Result<Self> {
        let open = |name: BackendName, reason: String| {
            let mut worker = Self { name, device: String::new(), reason, timeout, process: None };
            worker.process = Some(worker.spawn()?);
            Ok(worker)
        };
        match name {
            Some(name) => open(name.clone(), "as asked".into()),
            None => open(BackendName::Builtin(Builtin::Cuda), "the best one present".into())
                .or_else(|cause: anyhow::Error| {
                    open(BackendName::Builtin(Builtin::Cpu), format!("since {cause:#}"))
                }),
        }
    }

    fn spawn(&mut self) -> Result<Process> {
        let unavailable = |cause: String| anyhow!("back end {} is unavailable: {cause}", self.name);
        let mut process = Process::spawn(self.name.command()?)
            .map_err(|cause| unavailable(format!("{cause:#}")))?;
        let timeout = self.timeout.max(LEAST_START_TIMEOUT);
        let greeting = process.exchange(timeout, |pipes| {
            let hello: Hello =
                protocol::receive(&mut pipes.output)?.context("it exited without a greeting")?;
            let (spoken, known) = (hello.protocol, protocol::VERSION);
            ensure!(
                spoken == known,
                "it speaks version {spoken}, and this kernproof version {known}"
            );
            Ok(hello)
        });
        match greeting {
            Ok(Hello { unavailable: Some(cause), .. }) => Err(unavailable(cause)),
            Ok(hello) => {
                self.device = hello.device;
                Ok(process)
            }
            Err(lost) => Err(unavailable(last_words(process, describe(lost, timeout).1))),
        }
    }

    /// An error means that the worker could not be started again.
    pub fn call(&mut self, call: &Call, memory: &Memory, time: bool) -> Result<Outcome> {
        let mut process = self.process.take().map_or_else(|| self.spawn(), Ok)?;
        process.take_stderr();
        let (status, reason) =
            match process.exchange(self.timeout, |pipes| talk(pipes, call, memory, time)) {
                Ok(Outcome::Stopped(Status::Crash, reason)) => (Status::Crash, reason),
                Ok(outcome) => {
                    self.process = Some(process);
                    return Ok(outcome);
                }
                Err(lost) => describe(lost, self.timeout),
            };
        Ok(Outcome::Stopped(status, last_words(process, reason)))
    }
}

fn describe(lost: Lost, timeout: Duration) -> (Status, String) {
    match lost {
        Lost::TimedOut => {
            (Status::Timeout, format!("no answer within {timeout:?}; --timeout sets the limit"))
        }
        Lost::Broke(reason) => (Status::Crash, reason),
    }
}

fn last_words(mut process: Process, reason: String) -> String {
    process.stop();
    match process.take_stderr() {
        stderr if stderr.is_empty() => reason,
        stderr => format!("{reason}\nits stderr ends with:\n{stderr}"),
    }
}

fn talk(pipes: &mut Pipes, call: &Call, memory: &Memory, time: bool) -> Result<Outcome> {
    // Only the buffers that this call uses travel, numbered from 0.
    let (mut call, mut sent) = (call.clone(), Vec::new());
    for view in call.inputs.values_mut().chain(call.outputs.values_mut()) {
        view.buffer = sent.iter().position(|index| *index == view.buffer).unwrap_or_else(|| {
            sent.push(view.buffer);
            sent.len() - 1
        });
    }
    let buffers = || sent.iter().map(|index| &memory.buffers()[*index]);
    let request = Request { call, buffers: buffers().map(BufferShape::of).collect(), time };
    protocol::send(&mut pipes.input, &request, buffers())
        .context("it stopped reading the request")?;

    Ok(match protocol::receive(&mut pipes.output)?.context("it exited without a reply")? {
        Reply::Unsupported { reason } => Outcome::Stopped(Status::Unsupported, reason),
        Reply::Failed { reason } => Outcome::Stopped(Status::Crash, reason),
        Reply::Done { buffers, omitted, precision, ms } => {
            precision.validate()?;
            let mut after = Aftermath { omitted, ..Aftermath::default() };
            for at in buffers {
                let Some(shape) = request.buffers.get(at) else {
                    bail!("the request has no buffer {at}")
                };
                let repeated =
                    after.buffers.insert(sent[at], shape.receive(&mut pipes.output)?).is_some();
                ensure!(!repeated, "buffer {at} is listed twice");
            }
            Outcome::Done(Done { after, precision, ms })
        }
    })
}
