//! A child process that can be timed out, and that never outlives the run.

use std::io::BufReader;
use std::process::{Child, ChildStdin, ChildStdout, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::tail::Tail;
use crate::cli::Exit;

const POLL: Duration = Duration::from_millis(50);
/// How long a worker gets to exit by itself, for instance to let a sanitizer report.
const GRACE: Duration = Duration::from_secs(2);

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// The process groups of the live workers.
fn groups() -> MutexGuard<'static, Vec<u32>> {
    static GROUPS: Mutex<Vec<u32>> = Mutex::new(Vec::new());
    GROUPS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether the user asked the run to stop.
pub fn interrupted() -> bool {
    INTERRUPTED.load(Ordering::Relaxed)
}

/// For a worker. If its runner is killed outright, a hung kernel must not go on holding the GPU.
pub fn end_with_parent() {
    #[cfg(target_os = "linux")]
    let _ = rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL));
}

pub struct Process {
    child: Child,
    pipes: Option<Pipes>,
    stderr: Tail,
}

pub struct Pipes {
    pub input: ChildStdin,
    pub output: BufReader<ChildStdout>,
}

/// Why an exchange gave no answer. The process is gone.
pub enum Lost {
    TimedOut,
    Broke(String),
}

impl Process {
    pub fn spawn(mut command: Command) -> Result<Self> {
        static HANDLER: Once = Once::new();
        // Without the handler, Ctrl-C still ends the run and the worker then sees its input close.
        HANDLER.call_once(|| drop(ctrlc::set_handler(on_interrupt)));
        // Its own group, so that whatever it starts can be killed with it.
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        let (stderr, errors) = Tail::new()?;
        let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(errors);
        let mut child =
            piped.spawn().with_context(|| format!("cannot start {:?}", command.get_program()))?;
        groups().push(child.id());

        let streams = child.stdin.take().zip(child.stdout.take());
        let (input, output) = streams.context("the worker has no pipes")?;
        #[cfg(target_os = "linux")]
        let _ = rustix::pipe::fcntl_setpipe_size(&input, 1 << 20)
            .and(rustix::pipe::fcntl_setpipe_size(&output, 1 << 20));
        let pipes = Some(Pipes { input, output: BufReader::new(output) });
        Ok(Self { child, pipes, stderr })
    }

    /// Runs `talk` on the pipes, and kills the process if that takes too long.
    pub fn exchange<T: Send>(
        &mut self,
        timeout: Duration,
        talk: impl FnOnce(&mut Pipes) -> Result<T> + Send,
    ) -> Result<T, Lost> {
        let Self { child, pipes: Some(pipes), .. } = self else {
            return Err(Lost::Broke("the worker is gone".into()));
        };
        let (start, (sender, receiver)) = (Instant::now(), mpsc::channel());
        let answer = std::thread::scope(|scope| {
            scope.spawn(move || sender.send(talk(pipes)));
            loop {
                match receiver.recv_timeout(POLL) {
                    Ok(answer) => return Some(answer),
                    Err(RecvTimeoutError::Timeout)
                        if start.elapsed() < timeout && !interrupted() =>
                    {
                        // What a dead worker started could hold the pipes open.
                        if child.try_wait().is_ok_and(|status| status.is_some()) {
                            kill(child);
                        }
                    }
                    Err(_) => {
                        kill(child);
                        return None;
                    }
                }
            }
        });
        match answer.ok_or(Lost::TimedOut)? {
            Ok(answer) => Ok(answer),
            Err(cause) => Err(Lost::Broke(match self.stop() {
                Some(status) if !status.success() => {
                    // A scheduler signals every process of a job, and this one's may come later.
                    wait_until(|| !was_ended_from_outside(status) || interrupted());
                    format!("the worker died ({status})")
                }
                _ => format!("the worker broke the protocol: {cause:#}"),
            })),
        }
    }

    /// The end of what the process has written to stderr since the last call.
    pub fn take_stderr(&mut self) -> String {
        self.stderr.take()
    }

    /// Closes the input, waits a moment, and kills. Returns the status if it exited by itself.
    pub fn stop(&mut self) -> Option<ExitStatus> {
        let Pipes { input, output } = self.pipes.take()?;
        drop(input);
        wait_until(|| !matches!(self.child.try_wait(), Ok(None)));
        let status = self.child.try_wait().ok().flatten();
        kill(&mut self.child);
        drop(output);
        let _ = self.child.wait();
        groups().retain(|id| *id != self.child.id());

        status
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.stop();
    }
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
    groups().iter().copied().for_each(kill_group);
    if again {
        std::process::exit(Exit::Interrupted as i32);
    }
}

fn kill(child: &mut Child) {
    kill_group(child.id());
    let _ = child.kill();
}

#[cfg(unix)]
fn kill_group(id: u32) {
    if let Some(group) = rustix::process::Pid::from_raw(id as i32) {
        let _ = rustix::process::kill_process_group(group, rustix::process::Signal::KILL);
    }
}

#[cfg(not(unix))]
fn kill_group(_: u32) {}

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
