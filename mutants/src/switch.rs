//! Which woven edit is on. There is one switch for the process, so one mutant runs at a time.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crate::SWITCHES;

/// No edit is on, and those that the kernel passes are noted.
const WATCHING: usize = usize::MAX;

static ON: AtomicUsize = AtomicUsize::new(WATCHING);
static REACHED: [AtomicBool; SWITCHES.len()] = [const { AtomicBool::new(false) }; SWITCHES.len()];

#[inline]
pub fn is_on(switch: usize) -> bool {
    let on = ON.load(Relaxed);
    if on == WATCHING && !REACHED[switch].load(Relaxed) {
        REACHED[switch].store(true, Relaxed);
    }
    on == switch
}

pub fn turn_on(switch: Option<usize>) {
    ON.store(switch.unwrap_or(WATCHING), Relaxed);
}

/// For each switch, whether `run` came to it. An edit that it never came to cannot change its result.
pub fn reached_by<T>(run: impl FnOnce() -> T) -> (T, Vec<bool>) {
    turn_on(None);
    REACHED.iter().for_each(|reached| reached.store(false, Relaxed));
    (run(), REACHED.iter().map(|reached| reached.load(Relaxed)).collect())
}
