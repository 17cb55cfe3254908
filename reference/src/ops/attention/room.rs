//! The memory that blocks of rows work in. Mapping fresh pages for each would cost as much as its softmax.

use std::sync::{Mutex, PoisonError};

use super::sums::Sums;
use crate::simd::Store;

#[derive(Default)]
pub(super) struct Room {
    /// A block's products, which become its weights, and their errors.
    pub scores: Store<f64>,
    pub errors: Store<f32>,
    pub sums: Sums,
}

/// As many rooms as were ever in use at once.
#[derive(Default)]
pub(super) struct Rooms(Mutex<Vec<Room>>);

impl Rooms {
    pub fn with<R>(&self, work: impl FnOnce(&mut Room) -> R) -> R {
        let free = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut room = free().pop().unwrap_or_default();
        let result = work(&mut room);
        free().push(room);
        result
    }
}
