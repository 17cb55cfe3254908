//! The runner's side of the protocol.

use std::collections::HashSet;
use std::io::Read;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use kernproof_gpu::Hardware;
use kernproof_reference::call::Call;
use kernproof_reference::{Memory, Operation, Params, Precision};

use super::declared::Declarations;
use super::process::{Lost, Pipes, Process};
use super::protocol::{self, Adapter, BufferShape, CallRequest, Hello, Reply};
use super::{BackendName, choice};
use crate::python::Package;
use crate::report::Status;
use kernproof_judge::KernelResult;

/// Starting may mean importing a framework, however short the calls are meant to be.
const LEAST_START_TIMEOUT: Duration = Duration::from_secs(120);
/// A process's first call of an operation may compile it, and gets this many times the timeout.
const FIRST_CALL_FACTOR: u32 = 5;

/// A back end. Its process is started again after a crash or a hang.
pub struct Worker {
    pub name: BackendName,
    /// The GPU's number, if one was chosen.
    pub number: Option<usize>,
    pub device: String,
    pub hardware: Option<Hardware>,
    pub capability: Option<u32>,
    /// Why this back end was taken.
    pub reason: String,
    pub declarations: Declarations,
    /// It changes when the kernels do.
    pub fingerprint: Option<String>,
    pub adapter: Option<Adapter>,
    timeout: Duration,
    /// The operations that the live process has run.
    compiled: HashSet<String>,
    /// The operations that used up the longer timeout too. They hang, and do not get it again.
    hanging: HashSet<String>,
    process: Option<Process>,
    package: Option<Package>,
}

pub enum Outcome {
    Done(Box<Done>),
    /// Any status but `pass`, and why.
    Stopped(Status, String),
}

#[derive(Default)]
pub struct Done {
    pub after: KernelResult,
    pub precision: Precision,
    pub not_tested: Vec<String>,
    pub ms: Option<f64>,
    pub result: Option<Params>,
}

impl Worker {
    /// The named back end, or else the best one present.
    pub fn start(name: Option<&BackendName>, timeout: Duration) -> Result<Self> {
        Self::start_on(name, None, timeout)
    }

    /// The same, on the GPU of this number.
    pub fn start_on(
        name: Option<&BackendName>,
        number: Option<usize>,
        timeout: Duration,
    ) -> Result<Self> {
        let Some(name) = name else { return choice::best(number, timeout) };
        ensure!(
            number.is_none() || name.has_devices(),
            "--device is for the back ends cuda and wgpu, not {name}"
        );
        let mut worker = Self::unstarted(name, number, timeout);
        let spawned = worker.spawn();
        worker.process = Some(spawned.with_context(|| format!("back end {name} is unavailable"))?);
        Ok(worker)
    }

    fn unstarted(name: &BackendName, number: Option<usize>, timeout: Duration) -> Self {
        Self {
            name: name.clone(),
            number,
            device: String::new(),
            hardware: None,
            capability: None,
            reason: "as asked".into(),
            declarations: Declarations::default(),
            fingerprint: None,
            adapter: None,
            timeout,
            compiled: HashSet::new(),
            hanging: HashSet::new(),
            process: None,
            package: None,
        }
    }

    /// A second worker on the same device. Its process starts with its first call.
    pub fn another(&self) -> Self {
        Self {
            device: self.device.clone(),
            hardware: self.hardware.clone(),
            capability: self.capability,
            declarations: self.declarations.clone(),
            fingerprint: self.fingerprint.clone(),
            ..Self::unstarted(&self.name, self.number, self.timeout)
        }
    }

    pub(super) fn because(self, reason: String) -> Self {
        Self { reason, ..self }
    }

    /// Without its process, so that it holds no GPU memory until its first call.
    pub fn at_rest(self) -> Self {
        Self { process: None, ..self }
    }

    /// When a GPU is lost, the next adapter takes its number, and must not be judged in its name.
    fn respawn(&mut self) -> Result<Process> {
        let (device, hardware) = (self.device.clone(), self.hardware.clone());
        let process = self.spawn()?;
        ensure!(self.hardware == hardware, "{device} is gone, and {} took its place", self.device);
        Ok(process)
    }

    fn spawn(&mut self) -> Result<Process> {
        let mut process = Process::spawn(self.name.command(self.number, &mut self.package)?)?;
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
            Ok(Hello { unavailable: Some(cause), .. }) => bail!(cause),
            Ok(Hello {
                mut device,
                hardware,
                capability,
                operations,
                fingerprint,
                adapter,
                ..
            }) => {
                operations.validate()?;
                if hardware.as_ref().is_some_and(|own| own.software) && !device.contains("software")
                {
                    device += ", a software adapter";
                }
                self.hardware = hardware;
                self.device = device;
                self.capability = capability;
                self.declarations = operations;
                self.fingerprint = fingerprint;
                self.adapter = adapter;
                self.compiled.clear();
                Ok(process)
            }
            Err(lost) => Err(anyhow!(last_words(process, describe(lost, timeout).1))),
        }
    }

    /// The built-in back ends are kernels. Calls without tensors go to the library that they plan with.
    pub fn leaves_to_planner(&self, call: &Call) -> bool {
        matches!(self.name, BackendName::Builtin(_) | BackendName::Emulated(_))
            && call.operation().is_ok_and(Operation::is_plain)
    }

    /// An error means that the worker could not be started again.
    pub fn call(&mut self, call: &Call, memory: &Memory, time: bool) -> Result<Outcome> {
        if self.leaves_to_planner(call) {
            let result = Some(call.operation()?.answer_or_refusal(&call.params));
            return Ok(Outcome::Done(Box::new(Done { result, ..Done::default() })));
        }
        let process = self.process.take().map_or_else(|| self.respawn(), Ok);
        let mut process =
            process.with_context(|| format!("back end {} did not start again", self.name))?;
        let may_compile = !self.compiled.contains(&call.op) && !self.hanging.contains(&call.op);
        let timeout =
            if may_compile { self.timeout.saturating_mul(FIRST_CALL_FACTOR) } else { self.timeout };
        let declared = self.declarations.of(&call.op).map(|declared| declared.precision.clone());

        process.take_stderr();
        let talk =
            |pipes: &mut Pipes| talk(pipes, call, memory, time, declared.unwrap_or_default());
        let (status, reason) = match process.exchange(timeout, talk) {
            Ok((Outcome::Stopped(status, reason), false)) => (status, reason),
            Ok((outcome, _)) => {
                if matches!(outcome, Outcome::Done(_)) {
                    self.compiled.insert(call.op.clone());
                }
                self.process = Some(process);
                return Ok(outcome);
            }
            Err(lost) => describe(lost, timeout),
        };
        if status == Status::Timeout && may_compile {
            self.hanging.insert(call.op.clone());
        }
        Ok(Outcome::Stopped(status, last_words(process, reason)))
    }

    /// The next call gets a fresh process.
    pub fn restart(&mut self) {
        self.process = None;
    }

    /// The end of what the last call printed.
    pub fn take_log(&mut self) -> String {
        self.process.as_mut().map(Process::take_stderr).unwrap_or_default()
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

/// The outcome, and whether the worker can take another call.
fn talk(
    pipes: &mut Pipes,
    call: &Call,
    memory: &Memory,
    time: bool,
    declared: Precision,
) -> Result<(Outcome, bool)> {
    let outputs = call.describe_outputs(memory)?.into_iter();
    let optional = outputs.filter(|one| one.optional).map(|one| one.name.to_owned()).collect();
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
        Reply::Done { buffers, retyped, omitted, not_tested, precision, ms, result } => {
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
            (Outcome::Done(Box::new(Done { after, precision, not_tested, ms, result })), true)
        }
    })
}
