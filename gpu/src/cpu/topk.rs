//! Tiled top-k: the best of each tile, then the best of those.

use anyhow::Result;
use kernproof_reference::ops::sparse::topk::{
    IndexerTopk, IndexerTopkProblem, Topk, TopkProblem, TopkShape,
};
use kernproof_reference::{Inputs, Op, Params};
use rayon::prelude::*;

use super::{Implementation, Written, indexer};
use crate::strict_precision;

const TILE: usize = 8192;

pub const TOPK: Implementation =
    Implementation { op: Topk::NAME, run: of_logits, precision: strict_precision };

fn of_logits(params: &Params, inputs: &Inputs) -> Result<Vec<Written>> {
    let TopkProblem { logits, window, choice, .. } = Topk::problem(params, inputs)?;
    Ok(all_rows(choice, |row| {
        let (mut scores, columns) = (vec![f32::NEG_INFINITY; choice.columns], window.of(row));
        logits.read_f32(row * choice.columns + columns.start, &mut scores[columns]);
        scores
    }))
}

pub const INDEXER_TOPK: Implementation =
    Implementation { op: IndexerTopk::NAME, run: of_indexer, precision: strict_precision };

fn of_indexer(params: &Params, inputs: &Inputs) -> Result<Vec<Written>> {
    let IndexerTopkProblem { indexer, choice, .. } = IndexerTopk::problem(params, inputs)?;
    indexer::check_cost(&indexer.queries, choice.columns)?;
    Ok(all_rows(choice, |row| indexer::row(&indexer, row)))
}

fn all_rows(choice: TopkShape, scores: impl Fn(usize) -> Vec<f32> + Sync) -> Vec<Written> {
    let rows = (0..choice.rows).into_par_iter().flat_map_iter(|row| select(&scores(row), choice.k));
    let (indices, values) = rows.unzip();
    vec![Written::indices("indices", indices), Written::whole("values", values)]
}

/// `k` columns with their scores, in no order, and the padding after them.
pub fn select(scores: &[f32], k: usize) -> Vec<(i32, f32)> {
    let keep_best = |mut candidates: Vec<(i32, f32)>| {
        if candidates.len() > k {
            candidates.select_nth_unstable_by(k, |a, b| b.1.total_cmp(&a.1));
            candidates.truncate(k);
        }
        candidates
    };
    let candidates: Vec<_> =
        (0..).zip(scores.iter().copied()).filter(|(_, score)| *score > f32::NEG_INFINITY).collect();
    let mut chosen =
        keep_best(candidates.chunks(TILE).flat_map(|tile| keep_best(tile.to_vec())).collect());
    chosen.resize(k, (-1, f32::NEG_INFINITY));
    chosen
}
