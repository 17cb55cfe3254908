//! Chunks of keys or values, laid out for the products. Blocks that read the same chunks share that work.

use std::ops::Range;

use ndarray::{CowArray, Ix2};

use crate::Result;
use crate::simd::Panels;

pub(super) const KEY_CHUNK: usize = 128;
/// The most elements of K, and of V, that are kept for the next block.
const MAX_KEPT_ELEMENTS: usize = 1 << 19;

/// Tells the keys of one sequence and KV head from all others of the call.
pub(super) type Origin = (usize, usize);
pub(super) type Values<'a> = Result<CowArray<'a, f64, Ix2>>;

/// The real keys or values of a block.
pub(super) struct Source<'r, 'a> {
    /// `None` if keeping them would not pay.
    pub origin: Option<Origin>,
    pub read: &'r dyn Fn(Range<usize>) -> Values<'a>,
}

#[derive(Default)]
pub(super) struct Chunk {
    holds: Option<(Origin, Range<usize>)>,
    pub exact: Panels<f64>,
    pub magnitudes: Panels<f32>,
    pub squares: Panels<f32>,
    /// The magnitudes of the longest keys in a chunk of K.
    pub longest: Panels<f32>,
    /// The greatest length among its other keys, if `longest` is set.
    pub other_length: Option<f64>,
    /// The largest magnitude in a chunk of V.
    pub top: f64,
    /// What the `magnitudes` of a chunk of V are multiples of.
    pub unit: f64,
}

#[derive(Default)]
pub(super) struct Chunks(Vec<Chunk>);

impl Chunks {
    /// The place of a block's chunk of this number. Past the limit, all share the last.
    pub fn place(&mut self, source: &Source, number: usize, width: usize) -> &mut Chunk {
        let at = source.origin.map_or(0, |_| number.min(MAX_KEPT_ELEMENTS / (KEY_CHUNK * width)));
        if self.0.len() <= at {
            self.0.resize_with(at + 1, Chunk::default);
        }
        &mut self.0[at]
    }

    /// What an earlier block has left in the place after that of this number.
    pub fn after(&self, source: &Source, number: usize) -> Option<&Chunk> {
        source.origin.and(self.0.get(number + 1))
    }
}

impl Chunk {
    pub fn holds(&self, source: &Source, keys: &Range<usize>) -> bool {
        source.origin.is_some_and(|origin| self.holds == Some((origin, keys.clone())))
    }

    /// Reads the keys, which the caller then lays out here.
    pub fn load<'a>(&mut self, source: &Source<'_, 'a>, keys: &Range<usize>) -> Values<'a> {
        let values = (source.read)(keys.clone())?;
        self.holds = source.origin.map(|origin| (origin, keys.clone()));
        Ok(values)
    }
}
