//! Shares work among jobs. Each keeps to a stretch of its own, since neighbouring cases need the
//! same compiled kernels.

use std::collections::VecDeque;

pub struct Queue<T>(Vec<VecDeque<T>>);

impl<T: Copy> Queue<T> {
    /// There are fewer stretches than `jobs` if the items do not go round.
    pub fn new(items: &[T], jobs: usize) -> Self {
        let stretches = items.chunks(items.len().div_ceil(jobs).max(1));
        Self(stretches.map(|stretch| stretch.iter().copied().collect()).collect())
    }

    /// A job that has finished its stretch takes from the end of the longest.
    pub fn next(&mut self, job: usize) -> Option<T> {
        let own = self.0.get_mut(job).and_then(VecDeque::pop_front);
        own.or_else(|| self.0.iter_mut().max_by_key(|stretch| stretch.len())?.pop_back())
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}
