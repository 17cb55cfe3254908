//! A back end as the runner sees it: a process that is started, called, and replaced after a fault.

use std::collections::HashSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use kernproof_gpu::Hardware;
use kernproof_reference::Memory;
use kernproof_reference::call::Call;

use super::additions::Knowledge;
use super::call::{Done, Outcome, talk};
use super::declared::Declarations;
use super::fingerprint::{self, Fingerprint};
use super::patience::{Deadline, Patience};
use super::process::{Loss, Lost, Pipes, Process};
use super::protocol::{self, Adapter, Hello};
use super::{BackendName, choice};
use crate::python::Package;
use crate::report::Status;

/// Starting may mean importing a framework, however short the calls are meant to be.
const LEAST_START_TIMEOUT: Duration = Duration::from_secs(120);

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
    pub fingerprint: Fingerprint,
    pub adapter: Option<Adapter>,
    /// How many calls have been sent, over all of its processes.
    pub calls: usize,
    /// How many of its processes have died, hung or been spoilt in a call.
    pub losses: usize,
    /// Whose fault it was, if the latest call lost the process.
    pub blame: Blame,
    /// The files that make up an `exec:` command.
    files: Vec<PathBuf>,
    pub(super) knowledge: Knowledge,
    patience: Patience,
    live: Option<Live>,
    package: Option<Package>,
}

/// A process that has greeted.
struct Live {
    process: Process,
    has_replied: bool,
    /// The operations that it has run, and so has had time to compile.
    compiled: HashSet<String>,
}

/// A worker can die, hang or print after its reply. That shows only in the next call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blame {
    ThisCall,
    CallBefore,
    /// The worker broke the protocol, and what it said may have been left over from the call before.
    Either,
}

impl Worker {
    /// Starts the named back end, or else the best one present.
    pub fn start(name: Option<&BackendName>, timeout: Duration) -> Result<Self> {
        Self::start_on(name, None, timeout)
    }

    /// Starts the back end on the GPU of this number.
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
        worker.start_first().with_context(|| format!("back end {name} is unavailable"))?;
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
            fingerprint: Fingerprint::default(),
            adapter: None,
            calls: 0,
            losses: 0,
            blame: Blame::ThisCall,
            files: Vec::new(),
            knowledge: Knowledge::default(),
            patience: Patience::new(timeout),
            live: None,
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
            adapter: self.adapter.clone(),
            files: self.files.clone(),
            knowledge: self.knowledge.clone(),
            ..Self::unstarted(&self.name, self.number, self.timeout())
        }
    }

    pub(super) fn because(self, reason: String) -> Self {
        Self { reason, ..self }
    }

    /// Ends the process, so that the worker holds no GPU memory until its first call.
    pub fn at_rest(self) -> Self {
        Self { live: None, ..self }
    }

    pub fn timeout(&self) -> Duration {
        self.patience.timeout
    }

    fn start_first(&mut self) -> Result<()> {
        if let BackendName::Exec(words) = &self.name {
            self.files = fingerprint::files_of_command(words);
        }
        let (live, hello) = self.spawn()?;
        self.fingerprint = Fingerprint::new(hello.fingerprint, &self.files, &hello.operations)?;
        self.device = hello.device;
        if hello.hardware.as_ref().is_some_and(|own| own.software)
            && !self.device.contains("software")
        {
            self.device += ", a software adapter";
        }
        self.hardware = hello.hardware;
        self.capability = hello.capability;
        self.declarations = hello.operations;
        self.declarations.is_built_in =
            matches!(self.name, BackendName::Builtin(_) | BackendName::Emulated(_));
        self.adapter = hello.adapter;
        self.live = Some(live);
        Ok(())
    }

    /// Starts another process, which must be the same kernel on the same hardware as the first.
    fn respawn(&mut self) -> Result<Live> {
        let (live, hello) = self.spawn()?;
        // When a GPU is lost, the next adapter takes its number.
        let is_same_gpu = hello.hardware == self.hardware;
        ensure!(is_same_gpu, "{} is gone, and {} took its place", self.device, hello.device);
        let fingerprint = Fingerprint::new(hello.fingerprint, &self.files, &hello.operations)?;
        if let Some(change) = self.fingerprint.difference(&fingerprint) {
            bail!("{change} since the run began");
        }
        Ok(live)
    }

    fn spawn(&mut self) -> Result<(Live, Hello)> {
        let mut process = Process::spawn(self.name.command(self.number, &mut self.package)?)?;
        let timeout = self.timeout().max(LEAST_START_TIMEOUT);
        let greeting = process.exchange(&mut Deadline::after(timeout), |pipes| {
            let hello: Hello =
                protocol::receive(&mut pipes.output)?.context("it exited without a greeting")?;
            ensure!(
                hello.protocol == protocol::VERSION,
                "it speaks version {}, and this kernproof version {}",
                hello.protocol,
                protocol::VERSION
            );
            Ok(hello)
        });
        match greeting {
            Ok(Hello { unavailable: Some(cause), .. }) => bail!(cause),
            Ok(hello) => {
                hello.operations.validate()?;
                process.note_greeting();
                Ok((Live { process, has_replied: false, compiled: HashSet::new() }, hello))
            }
            Err(lost) => Err(anyhow!(last_words(process, describe(&lost.how, timeout), ""))),
        }
    }

    /// The built-in back ends are kernels. Calls without tensors go to the library that they plan with.
    pub fn leaves_to_planner(&self, call: &Call) -> bool {
        self.declarations.is_built_in && call.operation().is_ok_and(|op| !op.has_tensors())
    }

    /// Makes a call, whether or not it is legal and the kernel knows its inputs.
    pub(super) fn call_as_given(
        &mut self,
        call: &Call,
        optional: &[String],
        memory: &Memory,
        time: bool,
    ) -> Result<Outcome> {
        self.blame = Blame::ThisCall;
        if self.leaves_to_planner(call) {
            let result = Some(call.operation()?.answer_or_refusal(&call.params));
            return Ok(Outcome::Done(Box::new(Done { result, ..Done::default() })));
        }
        self.calls += 1;
        if let Some(reason) = self.fault_while_idle() {
            self.blame = Blame::CallBefore;
            return Ok(Outcome::Stopped(Status::Crash, reason));
        }
        let timeout = self.timeout();
        let is_first = self.live.as_ref().is_none_or(|live| !live.compiled.contains(&call.op));
        let (outcome, took) = self.send(call, optional, memory, time, None)?;
        if is_first || took <= timeout || !matches!(outcome, Outcome::Done(_)) {
            return Ok(outcome);
        }
        // A kernel is compiled once. If the same call is slow again, the kernel itself is.
        self.calls += 1;
        match self.send(call, optional, memory, time, Some(timeout))?.0 {
            Outcome::Done(_) => Ok(outcome),
            stopped => Ok(stopped),
        }
    }

    /// Sends a call once, and also returns how long it took. A `limit` leaves no time to compile.
    fn send(
        &mut self,
        call: &Call,
        optional: &[String],
        memory: &Memory,
        time: bool,
        limit: Option<Duration>,
    ) -> Result<(Outcome, Duration)> {
        let live = self.live.take().map_or_else(|| self.respawn(), Ok);
        let mut live =
            live.with_context(|| format!("back end {} did not start again", self.name))?;
        let is_first = !live.compiled.contains(&call.op);
        let declared = self.declarations.of(&call.op).map(|declared| declared.precision.clone());

        let printed_while_idle = live.process.take_stderr();
        let mut deadline =
            limit.map_or_else(|| self.patience.deadline(&call.op, is_first), Deadline::after);
        let talk = |pipes: &mut Pipes| {
            talk(pipes, call, optional, memory, time, declared.unwrap_or_default())
        };
        let answer = live.process.exchange(&mut deadline, talk);
        let took = deadline.elapsed();
        let (status, reason) = match answer {
            Ok((Outcome::Stopped(status, reason), false)) => (status, reason),
            Ok((outcome, _)) => {
                if matches!(outcome, Outcome::Done(_)) && live.compiled.insert(call.op.clone()) {
                    self.patience.note_first_answer(&call.op, took);
                }
                self.live = Some(Live { has_replied: true, ..live });
                return Ok((outcome, took));
            }
            // A worker that exits without an error between two calls has done no harm.
            Err(Lost { how: Loss::Left(_), before_request: true }) if live.has_replied => {
                return self.send(call, optional, memory, time, limit);
            }
            Err(Lost { how, before_request }) => {
                let mut reason = describe(&how, self.timeout());
                if let Loss::TimedOut = how {
                    self.patience.note_hang(&call.op, &deadline);
                }
                if live.has_replied && before_request {
                    self.blame = Blame::CallBefore;
                    reason = after_reply(&reason);
                } else if live.has_replied && matches!(how, Loss::Broke(_)) {
                    self.blame = Blame::Either;
                }
                let is_hang = matches!(how, Loss::TimedOut);
                (if is_hang { Status::Timeout } else { Status::Crash }, reason)
            }
        };
        self.losses += 1;
        let earlier = if self.blame == Blame::CallBefore { &printed_while_idle[..] } else { "" };
        Ok((Outcome::Stopped(status, last_words(live.process, reason, earlier)), took))
    }

    /// What the process has done wrong since its last reply. Such a process is stopped.
    pub fn fault_while_idle(&mut self) -> Option<String> {
        let loss =
            self.live.as_mut().filter(|live| live.has_replied)?.process.fault_while_idle()?;
        let reason = after_reply(&describe(&loss, self.timeout()));
        Some(last_words(self.live.take()?.process, reason, ""))
    }

    /// Ends the process, and says what went wrong if it did not exit cleanly.
    pub fn fault_at_exit(&mut self) -> Option<String> {
        let mut live = self.live.take().filter(|live| live.has_replied)?;
        let reason = describe(&live.process.fault_at_exit()?, self.timeout());
        Some(last_words(live.process, reason, ""))
    }

    /// Whether the next call is the first of its process.
    pub fn is_fresh(&self) -> bool {
        self.live.as_ref().is_none_or(|live| !live.has_replied)
    }

    /// Makes sure that the next call is the first of its process.
    pub fn restart(&mut self) {
        if !self.is_fresh() {
            self.live = None;
        }
    }

    /// The end of what the last call printed.
    pub fn take_log(&mut self) -> String {
        self.live.as_mut().map(|live| live.process.take_stderr()).unwrap_or_default()
    }
}

fn describe(loss: &Loss, timeout: Duration) -> String {
    match loss {
        Loss::TimedOut => format!(
            "no answer within {timeout:?}, nor in the time allowed for compiling; --timeout sets the limit"
        ),
        Loss::Died(status) => format!("the worker died ({status})"),
        Loss::Left(cause) | Loss::Broke(cause) => format!("the worker broke the protocol: {cause}"),
    }
}

/// Words a fault as one that followed a call.
pub fn after_reply(reason: &str) -> String {
    const PREFIX: &str = "after its reply, ";
    format!("{PREFIX}{}", reason.trim_start_matches(PREFIX))
}

/// Stops the process, and adds its stderr to the reason. `earlier` is what was already read of it.
fn last_words(mut process: Process, reason: String, earlier: &str) -> String {
    process.stop();
    match format!("{earlier}\n{}", process.take_stderr()).trim_matches('\n') {
        "" => reason,
        stderr => format!("{reason}\nits stderr ends with:\n{stderr}"),
    }
}
