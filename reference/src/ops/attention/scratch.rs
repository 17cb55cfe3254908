//! The memory that blocks of rows work in. Mapping fresh pages for each would cost as much as its softmax.

use std::sync::{Mutex, PoisonError};

use super::sums::Sums;
use crate::simd::Store;

#[derive(Default)]
pub(super) struct Scratch {
    /// A block's products, which become its weights, and their errors.
    pub scores: Store<f64>,
    pub errors: Store<f32>,
    pub sums: Sums,
}

/// Holds one `Scratch` for each block that was ever worked on at the same time.
#[derive(Default)]
pub(super) struct ScratchPool(Mutex<Vec<Scratch>>);

impl ScratchPool {
    pub fn with<R>(&self, work: impl FnOnce(&mut Scratch) -> R) -> R {
        let free = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut scratch = free().pop().unwrap_or_default();
        let result = work(&mut scratch);
        free().push(scratch);
        result
    }
}
