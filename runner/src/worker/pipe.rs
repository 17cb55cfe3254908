//! The runner's ends of a worker's stdin and stdout. A process that the worker detached can hold
//! the other ends open for ever, so waiting on them must be possible to give up.

use std::io::{ErrorKind, Read, Result, Write};
use std::process::{ChildStdin, ChildStdout};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

pub struct Input {
    pipe: ChildStdin,
    is_gone: Arc<AtomicBool>,
    /// How many bytes of the latest request have been written.
    written: u64,
}

pub struct Output {
    pipe: ChildStdout,
    is_gone: Arc<AtomicBool>,
    received: u64,
}

/// Once `is_gone` is set, the pipes act as if the worker's ends were closed.
pub fn open(
    input: ChildStdin,
    output: ChildStdout,
    is_gone: &Arc<AtomicBool>,
) -> Result<(Input, Output)> {
    system::prepare(&input)?;
    system::prepare(&output)?;
    Ok((
        Input { pipe: input, is_gone: is_gone.clone(), written: 0 },
        Output { pipe: output, is_gone: is_gone.clone(), received: 0 },
    ))
}

impl Input {
    pub fn begin_request(&mut self) {
        self.written = 0;
    }

    /// Whether the worker is known to have read nothing of the latest request.
    pub fn is_request_unread(&self) -> bool {
        self.written == 0 || system::unread(&self.pipe) >= self.written
    }
}

impl Output {
    /// How many bytes have been read so far.
    pub fn received(&self) -> u64 {
        self.received
    }

    pub fn has_unread(&self) -> bool {
        system::unread(&self.pipe) > 0
    }
}

impl Write for Input {
    fn write(&mut self, bytes: &[u8]) -> Result<usize> {
        loop {
            match self.pipe.write(bytes) {
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => {}
                result => return result.inspect(|count| self.written += *count as u64),
            }
            if self.is_gone.load(Ordering::Acquire) {
                return Err(ErrorKind::BrokenPipe.into());
            }
            system::wait_briefly(&self.pipe);
        }
    }

    fn flush(&mut self) -> Result<()> {
        Ok(())
    }
}

impl Read for Output {
    fn read(&mut self, bytes: &mut [u8]) -> Result<usize> {
        loop {
            // This is read first, so that the worker's last bytes are not lost.
            let was_gone = self.is_gone.load(Ordering::Acquire);
            match self.pipe.read(bytes) {
                Err(cause) if cause.kind() != ErrorKind::WouldBlock => return Err(cause),
                Err(_) if was_gone => return Ok(0),
                Err(_) => system::wait_briefly(&self.pipe),
                Ok(count) => {
                    self.received += count as u64;
                    return Ok(count);
                }
            }
        }
    }
}

#[cfg(unix)]
mod system {
    use std::os::fd::AsFd;

    use rustix::event::{PollFd, PollFlags, Timespec, poll};

    pub fn prepare(pipe: &impl AsFd) -> std::io::Result<()> {
        // A larger pipe only makes tensors travel faster.
        #[cfg(target_os = "linux")]
        let _ = rustix::pipe::fcntl_setpipe_size(pipe, 1 << 20);
        Ok(rustix::io::ioctl_fionbio(pipe, true)?)
    }

    pub fn unread(pipe: &impl AsFd) -> u64 {
        rustix::io::ioctl_fionread(pipe).unwrap_or(0)
    }

    /// Returns when the pipe is ready, and at the latest after 50 ms.
    pub fn wait_briefly(pipe: &impl AsFd) {
        let mut pipes = [PollFd::new(pipe, PollFlags::IN | PollFlags::OUT)];
        let _ = poll(&mut pipes, Some(&Timespec { tv_sec: 0, tv_nsec: 50_000_000 }));
    }
}

/// Elsewhere the pipes block, and what they hold cannot be asked.
#[cfg(not(unix))]
mod system {
    pub fn prepare<T>(_: &T) -> std::io::Result<()> {
        Ok(())
    }

    pub fn unread<T>(_: &T) -> u64 {
        0
    }

    pub fn wait_briefly<T>(_: &T) {}
}
