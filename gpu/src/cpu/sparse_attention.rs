//! Sparse attention in tiles, with the lists of a small batch split and merged as on the GPU.

use std::f32::consts::{LN_2, LOG2_E};

use anyhow::Result;
use kernproof_reference::call::Call;
use kernproof_reference::ops::sparse::attention::{List, NegativeIndex, Problem, SparseAttention};
use kernproof_reference::{Inputs, Op, Params, Precision};
use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, s};
use rayon::prelude::*;

use super::softmax::{Softmax, largest, round};
use super::{Implementation, Written, flat, matrix, merge, mla_cache, require_affordable};
use crate::strict_precision;

const TILE: usize = 64;
/// In a batch up to this size, each list is split into parts of `SPLIT_ENTRIES`.
const DECODE_ROWS: usize = 8;
const SPLIT_ENTRIES: usize = 256;

/// One row's heads over some of its entries. The outputs are normalised and free of the sink.
struct Part {
    out: Array2<f32>,
    log2_sums: Vec<f32>,
    tops: Vec<f32>,
}

pub const SPARSE_ATTENTION: Implementation =
    Implementation { op: SparseAttention::NAME, run, precision };

/// As on a GPU, packed rows are widened to 16 bits, and the partial results have 16 bits.
fn precision(call: &Call) -> Precision {
    let mut precision = strict_precision(call);
    precision.dequantized = None;
    precision.partials = None;
    precision
}

fn run(params: &Params, inputs: &Inputs) -> Result<Vec<Written>> {
    let problem = &SparseAttention::problem(params, inputs)?;
    let (heads, v_dim) = (problem.heads, problem.settings.v_dim);
    require_affordable(
        problem.rows as f64
            * problem.list_width() as f64
            * (heads * (problem.width + v_dim)) as f64,
    )?;
    let rows: Vec<[Vec<f32>; 3]> =
        (0..problem.rows).into_par_iter().map(|row| attend(problem, row)).collect();
    let output = |(at, name)| {
        Written::whole(
            name,
            rows.iter().flat_map(|row: &[Vec<f32>; 3]| &row[at] as &[f32]).copied().collect(),
        )
    };
    Ok(["out", "lse", "max_logits"].into_iter().enumerate().map(output).collect())
}

/// The three outputs of one row.
fn attend(problem: &Problem, row: usize) -> [Vec<f32>; 3] {
    let (settings, heads) = (&problem.settings, problem.heads);
    let q = matrix(problem.q, row * heads..(row + 1) * heads);
    let live: Vec<_> =
        problem.lists.iter().flat_map(|list| live_slots(problem, list, row)).collect();
    let size = if problem.rows <= DECODE_ROWS { SPLIT_ENTRIES } else { usize::MAX };
    let mut parts: Vec<Part> =
        live.par_chunks(size).map(|entries| part(problem, &q, entries)).collect();
    if parts.len() > 1 {
        parts.iter_mut().for_each(|part| round(problem.out_type(), flat(&mut part.out)));
    }

    let (mut out, mut lses, mut tops) = (vec![0.0; heads * settings.v_dim], Vec::new(), Vec::new());
    for (head, out) in out.chunks_mut(settings.v_dim).enumerate() {
        let sums: Vec<f32> = parts.iter().map(|part| part.log2_sums[head]).collect();
        let keys = merge::row(&sums, 1.0, out, |part, into| {
            into.iter_mut().zip(parts[part].out.row(head)).for_each(|(into, x)| *into = *x);
        });
        let sink = problem.sink.map_or(f32::NEG_INFINITY, |sink| sink.get(head) as f32 * LOG2_E);
        if keys.is_finite() {
            let share = 1.0 / (1.0 + (sink - keys).exp2());
            out.iter_mut().for_each(|x| *x *= share);
        }
        let lse = match keys.max(sink) {
            _ if !settings.lse_includes_sink => keys,
            high if high.is_finite() => high + (keys.min(sink) - high).exp2().ln_1p() * LOG2_E,
            infinite => infinite,
        };
        let scaled = lse * (LN_2 / settings.lse_base.ln() as f32);
        lses.push(if lse == f32::NEG_INFINITY {
            settings.empty_lse.value() as f32
        } else {
            scaled
        });
        tops.push(parts.iter().fold(f32::NEG_INFINITY, |top, part| top.max(part.tops[head])));
    }
    [out, lses, tops]
}

fn live_slots<'a>(problem: &Problem, list: &'a List<'a>, row: usize) -> Vec<(&'a List<'a>, usize)> {
    let mut entries = list.indices.row(row);
    entries.truncate(list.lengths.map_or(usize::MAX, |lengths| lengths.get(row) as usize));
    if problem.settings.negative_index == NegativeIndex::Stop {
        entries.truncate(entries.iter().position(|entry| *entry < 0.0).unwrap_or(usize::MAX));
    }
    entries.retain(|entry| *entry >= 0.0 && *entry < list.slots as f64);
    entries.into_iter().map(|entry| (list, entry as usize)).collect()
}

fn part(problem: &Problem, q: &Array2<f32>, entries: &[(&List, usize)]) -> Part {
    let (heads, v_dim, dtype) = (problem.heads, problem.settings.v_dim, problem.out_type());
    let mut out = Array2::zeros((heads, v_dim));
    let (mut states, mut tops) = (vec![Softmax::EMPTY; heads], vec![f32::NEG_INFINITY; heads]);
    for tile in entries.chunks(TILE) {
        let mut kv = Array2::zeros((tile.len(), problem.width));
        for ((list, slot), row) in tile.iter().zip(flat(&mut kv).chunks_mut(problem.width)) {
            match &list.page {
                Some(page) => mla_cache::read_row(page, list.cache, *slot, row),
                None => list.cache.read_f32(slot * row.len(), row),
            }
            round(dtype, row);
        }
        let mut scores = Array2::zeros((heads, tile.len()));
        general_mat_mul(problem.scale as f32, q, &kv.t(), 0.0, &mut scores);
        let rows = flat(&mut scores).chunks_mut(tile.len()).zip(flat(&mut out).chunks_mut(v_dim));
        for (head, (scores, out)) in rows.enumerate() {
            tops[head] = tops[head].max(largest(scores));
            scores.iter_mut().for_each(|score| *score *= LOG2_E);
            states[head].absorb(scores, out);
            round(dtype, scores);
        }
        general_mat_mul(1.0, &scores, &kv.slice(s![.., ..v_dim]), 1.0, &mut out);
    }
    out.rows_mut().into_iter().zip(&states).for_each(|(mut out, state)| out /= state.sum);
    Part { out, log2_sums: states.iter().map(|state| state.top + state.sum.log2()).collect(), tops }
}
