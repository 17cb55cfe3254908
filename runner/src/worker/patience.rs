//! Decides how long to wait for a call. Any call may have to compile its kernel first, and that is
//! no timeout. A hang must still end, and many hangs must not each cost the time of a compilation.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::family;

/// A call may take this many timeouts, in case it compiles within the worker's own process.
const COMPILE_FACTOR: u32 = 5;
/// While programs that the worker started are busy, such as nvcc, it may take this many.
const BUSY_FACTOR: u32 = 20;
const SAMPLE_INTERVAL: Duration = Duration::from_millis(500);
/// Those programs count as busy if they use at least one part in this many of a core.
const BUSY_SHARE: u32 = 20;

/// What the calls so far have shown of each operation. It outlasts the worker's process.
pub struct Patience {
    pub timeout: Duration,
    operations: HashMap<String, Seen>,
}

#[derive(Clone, Copy, Default)]
struct Seen {
    /// A call used up the time to compile, so later ones do not get it again.
    hangs: bool,
    /// A call used up the time for busy programs too.
    hangs_busily: bool,
    /// The longest that the first call of a process took, if it was answered.
    longest_first_call: Duration,
}

/// The time limit of one call.
pub struct Deadline {
    start: Instant,
    /// The call may always take this long.
    least: Duration,
    /// The call may take this long while other programs work for it.
    most: Duration,
    /// The time of the last sample, and the CPU time that those programs had used by then.
    sample: Option<(Instant, Duration)>,
    last_busy: Option<Instant>,
}

impl Patience {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, operations: HashMap::new() }
    }

    /// `is_first` says that the process has not run this operation yet.
    pub fn deadline(&self, op: &str, is_first: bool) -> Deadline {
        let seen = self.operations.get(op).copied().unwrap_or_default();
        let least = match (seen.hangs, is_first) {
            (false, _) => self.timeout.saturating_mul(COMPILE_FACTOR),
            (true, true) => self.timeout.saturating_add(seen.longest_first_call),
            (true, false) => self.timeout,
        };
        let most = if seen.hangs_busily { least } else { self.timeout.saturating_mul(BUSY_FACTOR) };
        Deadline { most, ..Deadline::after(least) }
    }

    pub fn note_first_answer(&mut self, op: &str, took: Duration) {
        let seen = self.operations.entry(op.to_owned()).or_default();
        seen.longest_first_call = seen.longest_first_call.max(took);
    }

    pub fn note_hang(&mut self, op: &str, deadline: &Deadline) {
        let seen = self.operations.entry(op.to_owned()).or_default();
        seen.hangs = true;
        seen.hangs_busily |= deadline.elapsed() >= deadline.most;
    }
}

impl Deadline {
    /// A limit that nothing extends.
    pub fn after(limit: Duration) -> Self {
        Self { start: Instant::now(), least: limit, most: limit, sample: None, last_busy: None }
    }

    pub fn elapsed(&self) -> Duration {
        self.start.elapsed()
    }

    /// `own` are the processes that made up the worker when it greeted. Their CPU time is no sign
    /// of compiling, since a thread that waits for a hung GPU spins too.
    pub fn has_passed(&mut self, worker: u32, own: &[u32]) -> bool {
        let elapsed = self.elapsed();
        let is_due = self.sample.is_none_or(|(taken, _)| taken.elapsed() >= SAMPLE_INTERVAL);
        if self.most > self.least && elapsed >= self.least / 4 && is_due {
            let used = time_of_helpers(worker, own);
            if let Some((taken, before)) = self.sample
                && used.saturating_sub(before) * BUSY_SHARE >= taken.elapsed()
            {
                self.last_busy = Some(Instant::now());
            }
            self.sample = Some((Instant::now(), used));
        }
        // After the compiler has ended, the kernel still has to be loaded and run.
        let wait_after_busy = (self.most / BUSY_FACTOR).max(2 * SAMPLE_INTERVAL);
        let was_busy = self.last_busy.is_some_and(|then| then.elapsed() < wait_after_busy);
        elapsed >= self.least && (elapsed >= self.most || !was_busy)
    }
}

/// The CPU time of the programs that the worker started after its greeting, running or ended.
fn time_of_helpers(worker: u32, own: &[u32]) -> Duration {
    let time = |member: family::Member| match own.contains(&member.id) {
        true => member.time_of_ended_children,
        false => member.time_of_ended_children + member.own_time,
    };
    family::members(worker).into_iter().map(time).sum()
}
