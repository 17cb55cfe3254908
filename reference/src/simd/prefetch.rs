//! Fetches the memory that is needed next, a little at a time, while the arithmetic goes on.
//!
//! A block's scores and keys do not fit a core's own cache, and the CPU cannot foresee the short
//! stretches in which they are read. No result depends on this.

use std::ops::Range;

use super::CACHE_LINE_BYTES;

/// More at once would fill the CPU's queue of loads, and make the arithmetic wait.
const STEP_BYTES: usize = 4 * CACHE_LINE_BYTES;

/// The addresses that are still to be fetched. They are never read, so they borrow nothing.
#[derive(Default)]
pub(crate) struct Prefetcher(Vec<Range<usize>>);

impl Prefetcher {
    /// What is added last is fetched first.
    pub fn add<T>(&mut self, elements: &[T]) {
        let Range { start, end } = elements.as_ptr_range();
        self.0.push(start.addr()..end.addr());
    }

    #[inline(always)]
    pub fn step(&mut self) {
        let Some(rest) = self.0.last_mut() else { return };
        for line in 0..STEP_BYTES / CACHE_LINE_BYTES {
            prefetch(rest.start + line * CACHE_LINE_BYTES);
        }
        rest.start += STEP_BYTES;
        if rest.start >= rest.end {
            self.0.pop();
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn prefetch(address: usize) {
    use std::arch::x86_64::_MM_HINT_T1;
    // Every x86-64 CPU has SSE, so the compiler removes this test.
    if let Some(sse) = pulp::core_arch::x86::Sse::try_new() {
        sse._mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(address));
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn prefetch(_: usize) {}
