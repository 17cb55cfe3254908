//! The design `tight` for attention: each query gives all its weight to the key at its own position.
//!
//! The last channels of K spell the key's position, with a pair of channels for each bit. A query is
//! negative in the channels that its own key leaves at zero. That key scores exactly 0 however Q, K or
//! the scores are rounded, and every other key scores far below. P is then 1 and 0, and the output is
//! one row of V, whose values are exact in FP8.

use crate::random::Random;
use crate::values::{EXACT, either_sign, fill_with, one_or_two};

/// What K holds in the channel that stands for a bit's value.
const MARK: f64 = 32.0 * EXACT;
/// Each bit in which two positions differ lowers the score by at least this, and less than twice this.
const GAP: f64 = 16.0;

#[derive(Clone, Copy)]
pub struct OneHot {
    bits: usize,
}

impl OneHot {
    /// For sequences with at most this number of keys.
    pub fn new(keys: usize) -> Self {
        Self { bits: keys.next_power_of_two().ilog2() as usize }
    }

    /// Whether every position has a code of its own, and a soft cap leaves the other keys no weight.
    pub fn works(self, head_size: usize, softcap: f64) -> bool {
        2 * self.bits <= head_size && (softcap == 0.0 || softcap >= GAP)
    }

    pub fn query(self, position: usize, scale: f64, row: &mut [f64]) {
        let size = libm::exp2(libm::log2(GAP / (MARK * scale.abs())).ceil());
        row.fill(0.0);
        for (bit, pair) in self.pairs(row) {
            pair[1 - (position >> bit) % 2] = -size.copysign(scale);
        }
    }

    /// A key without a position matches no query. The other channels hold what a value would, since
    /// V may be a part of K.
    pub fn key(self, position: Option<usize>, random: Random, row: &mut [f64]) {
        Self::value(random, row);
        for (bit, pair) in self.pairs(row) {
            pair.fill(MARK);
            if let Some(position) = position {
                pair[1 - (position >> bit) % 2] = 0.0;
            }
        }
    }

    /// A row has one size and two signs, so that a quantizer with a range of its own holds it too.
    pub fn value(random: Random, row: &mut [f64]) {
        let size = EXACT * one_or_two(random, 0);
        fill_with(row, |channel| size * either_sign(random, channel));
    }

    fn pairs(self, row: &mut [f64]) -> impl Iterator<Item = (usize, &mut [f64])> {
        row.rchunks_exact_mut(2).take(self.bits).enumerate()
    }
}
