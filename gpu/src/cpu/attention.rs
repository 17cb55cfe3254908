//! Flash-style attention: tiles of keys, an online softmax in f32, and P rounded before it meets V.
//! Sequences with few queries are cut into KV splits and merged, as in decode on a GPU.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use anyhow::Result;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use kernproof_reference::ops::attention::{Align, Problem, Sequence};
use kernproof_reference::{DType, Inputs, Params, Tensor};
use ndarray::Array2;
use ndarray::linalg::general_mat_mul;
use rayon::prelude::*;

use super::{Written, merge};
use crate::unsupported;

const BLOCK_ROWS: usize = 128;
const TILE_KEYS: usize = 64;
const DECODE_ROWS: usize = 32;
const SPLIT_KEYS: usize = 8 * TILE_KEYS;
/// About two minutes on two cores.
const MAX_MULTIPLY_ADDS: f64 = 2e12;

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

pub fn run(params: &Params, inputs: &Inputs) -> Result<Vec<Written>> {
    let problem = &Problem::bind(params, inputs)?;
    let blocks: Vec<Block> =
        problem.sequences.iter().flat_map(|s| Block::all(problem, s)).collect();
    let pairs: f64 =
        blocks.iter().map(|block| (block.rows.len() * block.keys().len()) as f64).sum();
    let cost = pairs * (problem.head_size + problem.v_head_size) as f64;
    if cost > MAX_MULTIPLY_ADDS {
        unsupported!("{cost:.1e} multiply-adds are past cpu's limit of {MAX_MULTIPLY_ADDS:.0e}");
    }

    let results: Vec<Partial> = blocks.par_iter().with_max_len(1).map(Block::attend).collect();
    let rows: Vec<usize> =
        blocks.iter().flat_map(|block| &block.rows).map(|row| row.index).collect();
    let from_log2 = (std::f64::consts::LN_2 / problem.settings.lse_base.ln()) as f32;
    let mut lse = vec![0.0; rows.len()];
    for (row, log2_sum) in rows.iter().zip(results.iter().flat_map(|result| &result.1)) {
        lse[*row] = log2_sum * from_log2;
    }
    let values =
        results.into_iter().flat_map(|result| result.0.into_raw_vec_and_offset().0).collect();
    Ok(vec![Written { name: "out", rows: Some(rows), values }, Written::whole("lse", lse)])
}

impl<'a> Block<'a> {
    fn all(problem: &'a Problem<'a>, sequence: &'a Sequence) -> impl Iterator<Item = Self> {
        let (settings, group, keys) = (&problem.settings, problem.group(), sequence.keys as i64);
        let rows = sequence.queries.len() * group;
        let shift = match settings.causal_align {
            Align::BottomRight => keys - sequence.queries.len() as i64,
            Align::TopLeft => 0,
        };
        let reach = |window: i64| if window < 0 { 1 << 40 } else { window.min(1 << 40) };
        let right = if settings.causal { 0 } else { reach(settings.window_right) };
        let row = move |kv_head: usize, folded: usize| {
            let (query, head) = (folded / group, kv_head * group + folded % group);
            let position = query as i64 + shift;
            let visible =
                (position - reach(settings.window_left)).max(0)..(position + right + 1).min(keys);
            Row {
                index: (sequence.queries.start + query) * problem.q_heads + head,
                position,
                visible,
            }
        };
        (0..problem.kv_heads).flat_map(move |kv_head| {
            (0..rows).step_by(BLOCK_ROWS).map(move |first| {
                let rows =
                    (first..rows.min(first + BLOCK_ROWS)).map(|at| row(kv_head, at)).collect();
                Self { problem, sequence, kv_head, rows }
            })
        })
    }

    /// Every key that some row sees.
    fn keys(&self) -> Range<usize> {
        let (first, last) = (&self.rows[0].visible, &self.rows[self.rows.len() - 1].visible);
        first.start as usize..last.end.max(first.start) as usize
    }

    fn attend(&self) -> Partial {
        let keys = self.keys();
        if self.rows.len() > DECODE_ROWS || keys.len() <= SPLIT_KEYS {
            return self.walk(keys, true);
        }
        let split =
            |start: usize| self.walk(start..keys.end.min(start + SPLIT_KEYS), start == keys.start);
        let splits: Vec<Partial> =
            keys.clone().into_par_iter().step_by(SPLIT_KEYS).map(split).collect();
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

    fn walk(&self, keys: Range<usize>, with_sink: bool) -> Partial {
        let problem = self.problem;
        let q = gather(problem.q, self.rows.iter().map(|row| row.index));
        let mut out = Array2::zeros((self.rows.len(), problem.v_head_size));
        let mut states = vec![Softmax { top: f32::NEG_INFINITY, sum: 0.0 }; self.rows.len()];

        for start in keys.clone().step_by(TILE_KEYS) {
            let tile = start..keys.end.min(start + TILE_KEYS);
            let kv_rows =
                || tile.clone().map(|key| problem.kv_row(self.sequence, key, self.kv_head));
            let mut p = Array2::zeros((self.rows.len(), tile.len()));
            general_mat_mul(1.0, &q, &gather(problem.k, kv_rows()).t(), 0.0, &mut p);
            let rows = self.rows.iter().zip(&mut states);
            for ((row, state), (scores, out)) in rows.zip(rows_mut(&mut p).zip(rows_mut(&mut out)))
            {
                self.score(row, start as i64, scores);
                state.absorb(scores, out);
                round(problem.out_type(), scores);
            }
            general_mat_mul(1.0, &p, &gather(problem.v, kv_rows()), 1.0, &mut out);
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
                    if state.sum > 0.0 { problem.settings.v_scale as f32 / state.sum } else { 0.0 };
                out.iter_mut().for_each(|x| *x *= factor);
                state.top + state.sum.log2()
            });
        let lse = lse.collect();
        (out, lse)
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
            let logits = &mut [0.0; TILE_KEYS][..distances.clone().count()];
            rel_logits.read_f32(row.index * extent as usize + distances.start as usize, logits);
            distances
                .zip(logits)
                .for_each(|(distance, logit)| scores[(farthest - distance) as usize] += *logit);
        }
        for (key, x) in (first_key..).zip(scores) {
            *x = if row.visible.contains(&key) { *x * LOG2_E } else { f32::NEG_INFINITY };
        }
    }
}

#[derive(Clone, Copy)]
struct Softmax {
    top: f32,
    sum: f32,
}

impl Softmax {
    /// Turns scores into weights, rescaling `out` if the maximum rises.
    fn absorb(&mut self, scores: &mut [f32], out: &mut [f32]) {
        let top = scores.iter().fold(self.top, |top, x| x.max(top));
        if top == f32::NEG_INFINITY {
            return scores.fill(0.0);
        }
        // Like a GPU's exp, this flushes subnormal results; they would also be slow.
        let weight = |score: f32| if score - top < -126.0 { 0.0 } else { (score - top).exp2() };
        if top > self.top {
            let shrink = weight(self.top);
            out.iter_mut().for_each(|x| *x *= shrink);
            *self = Self { top, sum: self.sum * shrink };
        }
        scores.iter_mut().for_each(|x| *x = weight(*x));
        self.sum += scores.iter().sum::<f32>();
    }
}

fn round(dtype: DType, tile_row: &mut [f32]) {
    match dtype {
        DType::BF16 => tile_row.iter_mut().for_each(|x| *x = bf16::from_f32(*x).to_f32()),
        DType::F16 => {
            let narrow = &mut [f16::ZERO; TILE_KEYS][..tile_row.len()];
            narrow.convert_from_f32_slice(tile_row);
            narrow.convert_to_f32_slice(tile_row);
        }
        _ => {}
    }
}

fn gather(tensor: Tensor, rows: impl ExactSizeIterator<Item = usize>) -> Array2<f32> {
    let width = tensor.view.width();
    let mut matrix = Array2::zeros((rows.len(), width));
    rows.zip(rows_mut(&mut matrix)).for_each(|(row, into)| tensor.read_f32(row * width, into));
    matrix
}

fn rows_mut(matrix: &mut Array2<f32>) -> impl Iterator<Item = &mut [f32]> {
    let width = matrix.ncols();
    matrix.as_slice_mut().expect("allocated in row-major order").chunks_mut(width)
}
