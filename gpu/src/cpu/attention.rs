//! Flash-style attention: tiles of keys, an online softmax in f32, and P rounded before it meets V.
//! Sequences with few queries are cut into KV splits and merged, as in decode on a GPU.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use anyhow::Result;
use kernproof_reference::nvfp4::{BLOCK, Qdq};
use kernproof_reference::ops::attention::{Align, Attention, PQdq, Problem, Sequence};
use kernproof_reference::ops::nm_sparsify::Ties;
use kernproof_reference::{DType, Inputs, Op, Params, Tensor};
use ndarray::Array2;
use ndarray::linalg::general_mat_mul;
use rayon::prelude::*;

use super::softmax::{self, Softmax};
use super::{Implementation, Written, descales, masks, merge, nm_sparsify, nvfp4};
use crate::{strict_precision, unsupported};

const BLOCK_ROWS: usize = 128;
const TILE_KEYS: usize = 64;
const DECODE_ROWS: usize = 32;
const SPLIT_KEYS: usize = 8 * TILE_KEYS;

/// Rows of one sequence that share a KV head.
struct Block<'a> {
    problem: &'a Problem<'a>,
    sequence: &'a Sequence,
    kv_head: usize,
    rows: Vec<Row>,
}

struct Row {
    /// token * heads + head
    index: usize,
    position: i64,
    visible: Range<i64>,
}

/// Normalised outputs, and LSEs in base 2.
type Partial = (Array2<f32>, Vec<f32>);

pub const ATTENTION: Implementation =
    Implementation { op: Attention::NAME, run, precision: strict_precision };

fn run(params: &Params, inputs: &Inputs) -> Result<Vec<Written>> {
    let problem = &Attention::problem(params, inputs)?;
    let settings = &problem.settings;
    if settings.follows_schedule() && settings.kv_tile % BLOCK != 0 {
        unsupported!("`kv_tile` {} is no multiple of {BLOCK}", settings.kv_tile);
    }
    let blocks: Vec<Block> =
        problem.sequences.iter().flat_map(|s| Block::all(problem, s)).collect();
    let pairs: f64 =
        blocks.iter().map(|block| (block.rows.len() * block.keys().len()) as f64).sum();
    super::require_affordable(pairs * (problem.head_size + problem.v_head_size) as f64)?;

    let found_amax = || nvfp4::largest(&super::values(problem.q));
    let q_amax = (settings.q_qdq == Qdq::Nvfp4)
        .then(|| settings.q_amax.map_or_else(found_amax, |amax| amax as f32));
    let results: Vec<Partial> =
        blocks.par_iter().with_max_len(1).map(|block| block.attend(q_amax)).collect();
    let rows: Vec<usize> =
        blocks.iter().flat_map(|block| &block.rows).map(|row| row.index).collect();
    let from_log2 = (std::f64::consts::LN_2 / settings.lse_base.ln()) as f32;
    let mut lse = vec![0.0; rows.len()];
    for (row, log2_sum) in rows.iter().zip(results.iter().flat_map(|result| &result.1)) {
        lse[*row] = log2_sum * from_log2;
    }
    let values =
        results.into_iter().flat_map(|result| result.0.into_raw_vec_and_offset().0).collect();
    Ok(vec![Written::rows("out", rows, values), Written::whole("lse", lse)])
}

impl<'a> Block<'a> {
    fn all(problem: &'a Problem<'a>, sequence: &'a Sequence) -> impl Iterator<Item = Self> {
        let (settings, keys) = (&problem.settings, sequence.keys as i64);
        // The rows that vote on skipping a tile are `q_tile` queries of one head.
        let (fold, size) =
            if settings.skips() { (1, settings.q_tile) } else { (problem.group(), BLOCK_ROWS) };
        let rows = sequence.queries.len() * fold;
        let shift = match settings.causal_align {
            Align::BottomRight => keys - sequence.queries.len() as i64,
            Align::TopLeft => 0,
        };
        let reach = |window: i64| if window < 0 { 1 << 40 } else { window.min(1 << 40) };
        let right = if settings.causal { 0 } else { reach(settings.window_right) };
        let row = move |first_head: usize, folded: usize| {
            let (query, head) = (folded / fold, first_head + folded % fold);
            let position = query as i64 + shift;
            let visible =
                (position - reach(settings.window_left)).max(0)..(position + right + 1).min(keys);
            Row {
                index: (sequence.queries.start + query) * problem.q_heads + head,
                position,
                visible: masks::with_spans_and_chunks(problem, sequence, position, visible),
            }
        };
        (0..problem.q_heads).step_by(fold).flat_map(move |first_head| {
            (0..rows).step_by(size).map(move |first| {
                let rows = (first..rows.min(first + size)).map(|at| row(first_head, at)).collect();
                Self { problem, sequence, kv_head: first_head / problem.group(), rows }
            })
        })
    }

    /// Every key that some row sees, widened to whole blocks where groups of keys act together.
    fn keys(&self) -> Range<usize> {
        let (first, last) = (&self.rows[0].visible, &self.rows[self.rows.len() - 1].visible);
        let (start, end) = (first.start as usize, last.end.max(first.start) as usize);
        match self.problem.settings.is_lossy() && start < end {
            true => start / BLOCK * BLOCK..end.next_multiple_of(BLOCK).min(self.sequence.keys),
            false => start..end,
        }
    }

    fn attend(&self, q_amax: Option<f32>) -> Partial {
        let (settings, keys) = (&self.problem.settings, self.keys());
        let mut q = gather(self.problem.q, self.rows.iter().map(|row| row.index));
        descales::scale_queries(
            self.problem,
            self.sequence,
            self.rows.iter().map(|row| row.index),
            &mut q,
        );
        q_amax.inspect(|amax| {
            nvfp4::quantize_rows(flat(&mut q), self.problem.head_size, *amax, DType::F32)
        });
        let (tile, split) = match settings.follows_schedule() {
            true => {
                let tiles =
                    self.sequence.keys.div_ceil(settings.kv_tile).div_ceil(settings.kv_splits);
                (settings.kv_tile, settings.kv_tile * tiles.max(1))
            }
            false => {
                (TILE_KEYS, if self.rows.len() > DECODE_ROWS { usize::MAX } else { SPLIT_KEYS })
            }
        };
        let splits: Vec<Range<usize>> = pieces(keys.clone(), split).collect();
        if splits.len() <= 1 {
            return self.walk(&q, pieces(keys, tile), true);
        }
        let walk = |split: &Range<usize>| {
            self.walk(&q, pieces(split.clone(), tile), split.start == keys.start)
        };
        let splits: Vec<Partial> = splits.par_iter().map(walk).collect();
        let mut out = Array2::zeros(splits[0].0.raw_dim());
        let lse = rows_mut(&mut out).enumerate().map(|(row, out)| {
            let lses: Vec<f32> = splits.iter().map(|split| split.1[row]).collect();
            merge::row(&lses, 1.0, out, |part, into| {
                into.iter_mut().zip(splits[part].0.row(row)).for_each(|(into, x)| *into = *x);
            })
        });
        let lse = lse.collect();
        (out, lse)
    }

    fn walk(
        &self,
        q: &Array2<f32>,
        tiles: impl Iterator<Item = Range<usize>>,
        with_sink: bool,
    ) -> Partial {
        let (problem, settings) = (self.problem, &self.problem.settings);
        let mut out = Array2::zeros((self.rows.len(), problem.v_head_size));
        let mut states = vec![Softmax::EMPTY; self.rows.len()];
        let log2_threshold = settings.skip_softmax_threshold.log2() as f32;

        for tile in tiles {
            let [k, v] = self.load(tile.clone());
            let mut p = Array2::zeros((self.rows.len(), tile.len()));
            general_mat_mul(1.0, q, &k.t(), 0.0, &mut p);
            self.rows
                .iter()
                .zip(rows_mut(&mut p))
                .for_each(|(row, scores)| self.score(row, tile.start as i64, scores));
            let is_faint = |(scores, state): (&mut [f32], &Softmax)| {
                softmax::largest(scores) < state.top + log2_threshold
            };
            if settings.skips() && rows_mut(&mut p).zip(&states).all(is_faint) {
                continue;
            }
            for (state, (scores, out)) in
                states.iter_mut().zip(rows_mut(&mut p).zip(rows_mut(&mut out)))
            {
                state.absorb(scores, out);
                self.narrow(scores);
            }
            general_mat_mul(1.0, &p, &v, 1.0, &mut out);
        }

        let lse =
            self.rows.iter().zip(states).zip(rows_mut(&mut out)).map(|((row, mut state), out)| {
                if let Some(sinks) = problem.sinks.filter(|_| with_sink) {
                    state.absorb(
                        &mut [sinks.get(row.index % sinks.view.count()) as f32 * LOG2_E],
                        out,
                    );
                }
                let factor =
                    if state.sum > 0.0 { settings.v_scale as f32 / state.sum } else { 0.0 };
                out.iter_mut().for_each(|x| *x *= factor);
                state.top + state.sum.log2()
            });
        let lse = lse.collect();
        (out, lse)
    }

    /// The tile's keys and values.
    fn load(&self, tile: Range<usize>) -> [Array2<f32>; 2] {
        let (problem, settings) = (self.problem, &self.problem.settings);
        let rows = || tile.clone().map(|key| problem.kv_row(self.sequence, key, self.kv_head));
        let keys = || (self.sequence, self.kv_head, tile.clone());
        let mut k =
            descales::dequantized(problem, problem.descales[1], keys(), gather(problem.k, rows()));
        let mut v =
            descales::dequantized(problem, problem.descales[2], keys(), gather(problem.v, rows()));
        if settings.k_qdq == Qdq::Nvfp4 {
            nvfp4::quantize_rows(
                flat(&mut k),
                problem.head_size,
                settings.k_amax as f32,
                problem.k.dtype(),
            );
        }
        if settings.v_qdq == Qdq::Nvfp4 {
            let finished =
                problem.first_raw_key(self.sequence).clamp(tile.start, tile.end) - tile.start;
            let raw = &mut flat(&mut v)[finished * problem.v_head_size..];
            nvfp4::quantize_columns(
                raw,
                problem.v_head_size,
                settings.v_amax as f32,
                problem.v.dtype(),
            );
        }
        [k, v]
    }

    /// Turns a tile's products into scores in base 2.
    fn score(&self, row: &Row, first_key: i64, scores: &mut [f32]) {
        let (problem, settings) = (self.problem, &self.problem.settings);
        let scale = (problem.scale * settings.q_scale * settings.k_scale) as f32;
        let cap = settings.softcap as f32;
        scores.iter_mut().for_each(|x| *x *= scale);
        if cap > 0.0 {
            scores.iter_mut().for_each(|x| *x = cap * (*x / cap).tanh());
        }
        if let Some(slopes) = problem.alibi_slopes {
            let slope = slopes.get(row.index % problem.q_heads) as f32;
            (first_key..)
                .zip(&mut *scores)
                .for_each(|(key, x)| *x -= slope * (row.position - key).abs() as f32);
        }
        if let Some(rel_logits) = problem.rel_logits {
            let (extent, farthest) = (rel_logits.view.width() as i64, row.position - first_key);
            let distances = (farthest + 1 - scores.len() as i64).max(0)..(farthest + 1).min(extent);
            let mut logits = vec![0.0; distances.clone().count()];
            rel_logits
                .read_f32(row.index * extent as usize + distances.start as usize, &mut logits);
            distances
                .zip(logits)
                .for_each(|(distance, logit)| scores[(farthest - distance) as usize] += logit);
        }
        masks::apply(problem, self.sequence, row.index, first_key, scores);
        for (key, x) in (first_key..).zip(&mut *scores) {
            *x = if row.visible.contains(&key) { *x * LOG2_E } else { f32::NEG_INFINITY };
        }
        if problem.is_sparse(self.sequence) {
            self.sparsify(row, first_key as usize, scores);
        }
    }

    fn sparsify(&self, row: &Row, first_key: usize, scores: &mut [f32]) {
        let settings = &self.problem.settings;
        let ties = if settings.sparsity_m == 8 { Ties::KeepAll } else { Ties::LowestIndex };
        for (first, group) in
            (first_key..).step_by(settings.sparsity_m).zip(scores.chunks_mut(settings.sparsity_m))
        {
            for loser in nm_sparsify::losers(group, settings.sparsity_n, ties) {
                let distance = row.position - (first + loser) as i64;
                let is_recent = distance >= 0 && (distance as usize) < settings.dense_recent_tokens;
                if !is_recent && first + loser >= settings.dense_sink_tokens {
                    group[loser] = f32::NEG_INFINITY;
                }
            }
        }
    }

    /// Rounds or quantizes one row of a tile's weights.
    fn narrow(&self, weights: &mut [f32]) {
        let amax = self.problem.settings.p_amax as f32;
        match self.problem.settings.p_qdq {
            PQdq::None => softmax::round(self.problem.out_type(), weights),
            PQdq::Fp8 => weights
                .iter_mut()
                .for_each(|p| *p = nvfp4::e4m3(*p / (amax / 448.0)) * (amax / 448.0)),
            PQdq::Nvfp4 => {
                softmax::round(self.problem.v.dtype(), weights);
                nvfp4::quantize_rows(weights, BLOCK, amax, DType::F32);
            }
        }
    }
}

/// Cuts `keys` at the multiples of `size`.
fn pieces(keys: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let starts = (keys.start / size * size..keys.end).step_by(size);
    starts
        .map(move |start| start.max(keys.start)..keys.end.min(start + size))
        .filter(|piece| !piece.is_empty())
}

fn gather(tensor: Tensor, rows: impl ExactSizeIterator<Item = usize>) -> Array2<f32> {
    let width = tensor.view.width();
    let mut matrix = Array2::zeros((rows.len(), width));
    rows.zip(rows_mut(&mut matrix)).for_each(|(row, into)| tensor.read_f32(row * width, into));
    matrix
}

fn flat(matrix: &mut Array2<f32>) -> &mut [f32] {
    matrix.as_slice_mut().expect("allocated in row-major order")
}

fn rows_mut(matrix: &mut Array2<f32>) -> impl Iterator<Item = &mut [f32]> {
    let width = matrix.ncols();
    flat(matrix).chunks_mut(width)
}
