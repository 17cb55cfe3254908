//! The discrete decisions inside attention: N:M, skip-softmax and the codes of P.
//!
//! A score is known only to within its error. Where that leaves a decision open, both outcomes are
//! right: the key is marked doubtful, and the outputs that it feeds are widened by its step.

use std::ops::Range;

use super::lossy::PQdq;
use super::{Params, Problem};
use crate::DType;
use crate::approx::{Approx, Budget};
use crate::nvfp4::{BLOCK, Quantizer, e4m3};
use crate::ops::nm_sparsify::Ties;
use crate::precision::U32;

/// The running maximum before the first key.
const NO_SCORE: Approx = Approx { value: f64::NEG_INFINITY, bound: 0.0, variance: 0.0 };

/// The scores of one row's visible keys. A key that is left out has the score -inf.
pub(super) struct Scores<'a> {
    pub keys: Range<usize>,
    pub position: i64,
    pub values: &'a mut [f64],
    /// How far a kernel's score may be from each.
    pub errors: &'a mut [f32],
    /// Keys that a kernel may keep or leave out, with their scores.
    pub doubtful: Vec<(usize, f64)>,
}

impl Scores<'_> {
    /// The indices of the visible keys among `keys`.
    fn within(&self, keys: Range<usize>) -> Range<usize> {
        let index = |key: usize| key.clamp(self.keys.start, self.keys.end) - self.keys.start;
        index(keys.start)..index(keys.end)
    }

    /// Groups of `size` keys, counted from key 0, as indices.
    fn groups(&self, size: usize) -> Vec<Range<usize>> {
        let starts = (self.keys.start / size * size..self.keys.end).step_by(size);
        starts.map(|start| self.within(start..start + size)).collect()
    }

    fn largest(&self, among: Range<usize>) -> Approx {
        let top = self.values[among.clone()].iter().fold(f64::NEG_INFINITY, |top, x| x.max(top));
        let contenders = among.filter(|at| self.values[*at] + f64::from(self.errors[*at]) >= top);
        let error = contenders.map(|at| self.errors[at]).fold(0.0, f32::max);
        Approx::new(top, Budget::systematic(error.into()))
    }

    pub fn sparsify(&mut self, settings: &Params) {
        let ties = if settings.sparsity_m == 4 { Ties::LowestIndex } else { Ties::KeepAll };
        for group in self.groups(settings.sparsity_m) {
            let before: Vec<f64> = self.values[group.clone()].to_vec();
            let score = |at: usize| before[at - group.start];
            for own in group.clone() {
                let key = self.keys.start + own;
                let is_recent = usize::try_from(self.position - key as i64)
                    .is_ok_and(|d| d < settings.dense_recent_tokens);
                if key < settings.dense_sink_tokens || is_recent {
                    continue;
                }
                // `lean` moves the others up or down by as much as the two errors allow.
                let is_dropped = |lean: f64| {
                    let moved = |other: usize| {
                        score(other) + lean * f64::from(self.errors[own] + self.errors[other])
                    };
                    let rivals = group.clone().filter(|other| *other != own);
                    rivals
                        .filter(|other| ties.beats((*other, moved(*other)), (own, score(own))))
                        .count()
                        >= settings.sparsity_n
                };
                if is_dropped(1.0) != is_dropped(-1.0) {
                    self.doubtful.push((key, score(own)));
                }
                if is_dropped(0.0) {
                    self.values[own] = f64::NEG_INFINITY;
                }
            }
        }
    }
}

/// The order in which a sequence's keys are walked.
pub(super) struct Schedule {
    tile: usize,
    tiles_per_split: usize,
}

impl Schedule {
    pub fn new(settings: &Params, keys: usize) -> Self {
        Self {
            tile: settings.kv_tile,
            tiles_per_split: keys.div_ceil(settings.kv_tile).div_ceil(settings.kv_splits),
        }
    }

    /// For each tile that touches `keys`: the row's part of it, its largest score there, and its
    /// running maximum before.
    fn walk(&self, row: &Scores, keys: Range<usize>) -> Vec<(Range<usize>, Approx, Approx)> {
        let mut running = NO_SCORE;
        let step = |tile: usize| {
            if tile.is_multiple_of(self.tiles_per_split) {
                running = NO_SCORE;
            }
            let part = row.within(tile * self.tile..(tile + 1) * self.tile);
            let top = row.largest(part.clone());
            let before = running;
            running = higher(before, top);
            (part, top, before)
        };
        (keys.start / self.tile..keys.end.div_ceil(self.tile)).map(step).collect()
    }

    /// Leaves out the tiles that every row of a query group agrees to skip. A skipped tile is below
    /// the running maximum, so no decision changes a later one.
    pub fn skip(&self, group: &mut [Scores], keys: Range<usize>, threshold: f64) {
        let walks: Vec<_> = group.iter().map(|row| self.walk(row, keys.clone())).collect();
        for tile in 0..walks.first().map_or(0, Vec::len) {
            let is_skipped = |lean: f64| {
                walks.iter().map(|walk| &walk[tile]).all(|(_, top, before)| {
                    let error = top.bound
                        + before.bound
                        + 4.0 * U32 * (before.value.abs() + threshold.ln().abs());
                    before.value.is_finite()
                        && top.value + lean * error < before.value + threshold.ln()
                })
            };
            let skipped = is_skipped(0.0);
            let in_doubt = is_skipped(1.0) != is_skipped(-1.0);
            for (row, walk) in group.iter_mut().zip(&walks) {
                let part = walk[tile].0.clone();
                if in_doubt {
                    row.doubtful
                        .extend(part.clone().map(|at| (row.keys.start + at, row.values[at])));
                }
                if skipped {
                    row.values[part].fill(f64::NEG_INFINITY);
                }
            }
        }
    }

    /// Each key's quantized weight, relative to exp(`top`). Adds to `steps` the keys whose code is
    /// open, with how far their weight may move, and to each error that of the running maximum.
    pub fn quantize(
        &self,
        row: &mut Scores,
        problem: &Problem,
        top: f64,
        exp_error: f64,
        steps: &mut Vec<(usize, f64)>,
    ) -> Vec<f64> {
        let mut weights = vec![0.0; row.values.len()];
        for (part, tile_top, before) in self.walk(row, row.keys.clone()) {
            let Approx { value: base, bound: base_error, .. } = higher(before, tile_top);
            if tile_top.value == f64::NEG_INFINITY {
                continue;
            }
            let to_top = (base - top).exp();
            let first_block = (row.keys.start + part.start) / BLOCK * BLOCK;
            for start in (first_block..row.keys.start + part.end).step_by(BLOCK) {
                let block = row.within(start..start + BLOCK);
                let block = block.start.max(part.start)..block.end.min(part.end);
                // The weights as computed, and at either end of their errors.
                let leaning = [0.0, -1.0, 1.0].map(|lean: f64| {
                    let weight = |at: usize| {
                        let below = (base - row.values[at]).min(300.0);
                        let error = f64::from(row.errors[at])
                            + base_error
                            + exp_error
                            + U32 * (2.0 + 2.0 * below + base.abs());
                        (lean * error - below).exp() as f32
                    };
                    block.clone().map(weight).collect::<Vec<f32>>()
                });
                for (at, (weight, step)) in block.clone().zip(quantize_block(&leaning, problem)) {
                    weights[at] = weight * to_top;
                    row.errors[at] += base_error as f32;
                    steps.extend((step > 0.0).then_some((row.keys.start + at, step * to_top)));
                }
            }
        }
        weights
    }
}

/// The higher of two scores. If the other may overtake it, it has the larger of the two errors.
fn higher(a: Approx, b: Approx) -> Approx {
    let (top, other) = if a.value >= b.value { (a, b) } else { (b, a) };
    let may_overtake = other.value + other.bound >= top.value;
    if may_overtake && other.bound > top.bound {
        Approx::new(top.value, other.error())
    } else {
        top
    }
}

/// Each weight quantized, and how far from that an honest kernel's may be.
fn quantize_block([exact, low, high]: &[Vec<f32>; 3], problem: &Problem) -> Vec<(f64, f64)> {
    let amax = problem.settings.p_amax;
    let is_fp8 = problem.settings.p_qdq == PQdq::Fp8;
    let quantizer = Quantizer::modelopt(amax);
    let stored = if is_fp8 { DType::F32 } else { problem.v.dtype() };
    // Rounding to 16 bits makes exact ties, which a GPU's fast division may settle either way.
    let narrow =
        |p: f32, lean: f32| stored.round(p.into()) as f32 * (1.0 + lean * 4.0 * f32::EPSILON);
    let scale = |block: &[f32], lean: f32| {
        quantizer.block_scale(narrow(block.iter().fold(0.0, |a, b| b.max(a)), lean))
    };
    let round = |p: f32, scale: f32| match is_fp8 {
        true => e4m3(p / (amax as f32 / 448.0)) * (amax as f32 / 448.0),
        false => quantizer.round(p, scale),
    };
    let own_scale = scale(exact, 0.0);
    let scales = [scale(low, -1.0), scale(high, 1.0)];
    let quantized = |at: usize| {
        let own = round(narrow(exact[at], 0.0), own_scale);
        let ends = [narrow(low[at], -1.0), narrow(high[at], 1.0)];
        let others = scales.iter().flat_map(|scale| ends.map(|p| round(p, *scale)));
        (f64::from(own), f64::from(others.fold(0.0, |step, other| (other - own).abs().max(step))))
    };
    (0..exact.len()).map(quantized).collect()
}
