//! A child process that can be timed out, and that never outlives the run.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::family::{self, Watchdog};
use super::patience::Deadline;
use super::pipe::{self, Input, Output};
use super::tail::Tail;
use crate::cli::Exit;

const POLL: Duration = Duration::from_millis(50);
/// How long a worker gets to exit by itself, for instance to let a sanitizer report.
const GRACE: Duration = Duration::from_secs(2);
const MAX_QUOTED_CHARS: usize = 80;

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// The process ids of the live workers.
fn live_workers() -> MutexGuard<'static, Vec<u32>> {
    static WORKERS: Mutex<Vec<u32>> = Mutex::new(Vec::new());
    WORKERS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether the user asked the run to stop.
pub fn interrupted() -> bool {
    INTERRUPTED.load(Ordering::Relaxed)
}

/// Makes a built-in worker end when its runner does, even if its watchdog is killed too.
pub fn end_with_parent() {
    #[cfg(target_os = "linux")]
    let _ = rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL));
}

pub struct Process {
    child: Child,
    /// `None` once the process has been stopped.
    pipes: Option<Pipes>,
    /// Tells the pipes to stop waiting.
    is_gone: Arc<AtomicBool>,
    stderr: Tail,
    /// The processes that made up the worker when it greeted, such as a shell and its child.
    own: Vec<u32>,
    watchdog: Option<Watchdog>,
}

pub struct Pipes {
    pub input: Input,
    pub output: BufReader<Output>,
}

/// Why an exchange gave no answer. The process is gone.
pub struct Lost {
    pub how: Loss,
    /// The worker had read nothing of the request, so the request cannot be the cause.
    pub before_request: bool,
}

pub enum Loss {
    TimedOut,
    Died(ExitStatus),
    /// It exited without an error, though an answer was due.
    Left(String),
    /// It said something that the protocol does not allow.
    Broke(String),
}

impl Process {
    pub fn spawn(mut command: Command) -> Result<Self> {
        static HANDLER: Once = Once::new();
        // Without the handler, Ctrl-C still ends the run, and the watchdog then ends the worker.
        HANDLER.call_once(|| drop(ctrlc::set_handler(on_interrupt)));
        // It gets its own group, so that whatever it starts can be killed with it.
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        let (stderr, errors) = Tail::new()?;
        let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(errors);
        let mut child =
            piped.spawn().with_context(|| format!("cannot start {:?}", command.get_program()))?;
        live_workers().push(child.id());
        let watchdog = Watchdog::start(child.id());

        let streams = child.stdin.take().zip(child.stdout.take());
        let (input, output) = streams.context("the worker has no pipes")?;
        let is_gone = Arc::default();
        let (input, output) = pipe::open(input, output, &is_gone)?;
        let pipes = Some(Pipes { input, output: BufReader::new(output) });
        Ok(Self { child, pipes, is_gone, stderr, own: Vec::new(), watchdog })
    }

    /// Processes that the worker starts from now on count as helpers, such as compilers.
    pub fn note_greeting(&mut self) {
        self.own = family::members(self.child.id()).iter().map(|member| member.id).collect();
    }

    /// Runs `talk` on the pipes, and kills the process if that takes too long.
    pub fn exchange<T: Send>(
        &mut self,
        deadline: &mut Deadline,
        talk: impl FnOnce(&mut Pipes) -> Result<T> + Send,
    ) -> Result<T, Lost> {
        let Self { child, pipes: Some(pipes), is_gone, own, .. } = self else {
            let how = Loss::Broke("it is gone".into());
            return Err(Lost { how, before_request: true });
        };
        pipes.input.begin_request();
        let received_before = pipes.output.get_ref().received();
        let (sender, receiver) = mpsc::channel();
        let answer = std::thread::scope(|scope| {
            let pipes = &mut *pipes;
            scope.spawn(move || sender.send(talk(pipes)));
            loop {
                let received = receiver.recv_timeout(POLL);
                if let Ok(answer) = received {
                    return Some(answer);
                }
                let is_over = matches!(received, Err(RecvTimeoutError::Disconnected))
                    || interrupted()
                    || deadline.has_passed(child.id(), own);
                // What a dead worker started could hold the pipes open.
                if is_over || has_exited(child) {
                    kill(child);
                    is_gone.store(true, Ordering::Release);
                }
                if is_over {
                    return None;
                }
            }
        });
        let cause = match answer {
            Some(Ok(answer)) => return Ok(answer),
            Some(Err(cause)) => Some(cause),
            None => None,
        };
        let before_request = pipes.input.is_request_unread();
        let was_silent = pipes.output.get_ref().received() == received_before;
        let how = match (cause, self.stop()) {
            (None, _) => Loss::TimedOut,
            (_, Some(status)) if !status.success() => death(status),
            (Some(cause), Some(_)) if was_silent => Loss::Left(format!("{cause:#}")),
            (Some(cause), _) => Loss::Broke(format!("{cause:#}")),
        };
        Err(Lost { how, before_request })
    }

    /// What the worker has done wrong since its last reply, if anything can be seen yet.
    pub fn fault_while_idle(&mut self) -> Option<Loss> {
        let exit = self.child.try_wait().ok().flatten();
        let failure = exit.filter(|status| !status.success());
        failure.map(death).or_else(|| stray_output(&mut self.pipes.as_mut()?.output))
    }

    /// Stops the process, and says whether it ended with an error or had more to say.
    pub fn fault_at_exit(&mut self) -> Option<Loss> {
        let (status, mut output) = self.stop_and_keep_output()?;
        let failure = status.filter(|status| !status.success());
        failure.map(Loss::Died).or_else(|| stray_output(&mut output))
    }

    /// The end of what the process has written to stderr since the last call.
    pub fn take_stderr(&mut self) -> String {
        self.stderr.take()
    }

    /// Closes the input, waits a moment, and kills. Returns the status if it exited by itself.
    pub fn stop(&mut self) -> Option<ExitStatus> {
        self.stop_and_keep_output()?.0
    }

    fn stop_and_keep_output(&mut self) -> Option<(Option<ExitStatus>, BufReader<Output>)> {
        let Pipes { input, output } = self.pipes.take()?;
        drop(input);
        wait_until(|| has_exited(&mut self.child));
        let status = self.child.try_wait().ok().flatten();
        kill(&mut self.child);
        self.watchdog = None;
        let _ = self.child.wait();
        live_workers().retain(|id| *id != self.child.id());
        Some((status, output))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.stop();
    }
}

fn stray_output(output: &mut BufReader<Output>) -> Option<Loss> {
    if output.buffer().is_empty() && !output.get_ref().has_unread() {
        return None;
    }
    let text = String::from_utf8_lossy(output.fill_buf().ok()?);
    let start = String::from_iter(text.trim_end().chars().take(MAX_QUOTED_CHARS));
    Some(Loss::Broke(format!("it wrote {start:?}; a worker's own output belongs on stderr")))
}

fn death(status: ExitStatus) -> Loss {
    // A scheduler signals every process of a job, and this one's signal may come later.
    wait_until(|| !was_ended_from_outside(status) || interrupted());
    Loss::Died(status)
}

fn has_exited(child: &mut Child) -> bool {
    !matches!(child.try_wait(), Ok(None))
}

fn wait_until(mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() && start.elapsed() < GRACE {
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// The first signal lets the run keep its results; the second ends it at once.
fn on_interrupt() {
    let again = INTERRUPTED.swap(true, Ordering::Relaxed);
    live_workers().iter().copied().for_each(family::kill_all);
    if again {
        std::process::exit(Exit::Interrupted as i32);
    }
}

fn kill(child: &mut Child) {
    match has_exited(child) {
        true => family::kill_group(child.id()),
        false => family::kill_all(child.id()),
    }
    let _ = child.kill();
}

#[cfg(unix)]
fn was_ended_from_outside(status: ExitStatus) -> bool {
    use rustix::process::Signal;
    let signal = std::os::unix::process::ExitStatusExt::signal(&status);
    let signals = [Signal::TERM, Signal::INT, Signal::HUP, Signal::KILL];
    signals.iter().any(|ending| Some(ending.as_raw()) == signal)
}

#[cfg(not(unix))]
fn was_ended_from_outside(_: ExitStatus) -> bool {
    false
}
