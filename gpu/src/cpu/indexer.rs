use anyhow::Result;
use kernproof_reference::ops::sparse::indexer::{
    Indexer, IndexerLogits, IndexerLogitsPaged, KeySource, Queries,
};
use kernproof_reference::{Inputs, Op, Params};
use ndarray::{Array2, ArrayView2};
use rayon::prelude::*;

use super::{Implementation, Written, matrix, mla_cache, require_affordable};
use crate::strict_precision;

const TILE: usize = 256;

pub const INDEXER_LOGITS: Implementation =
    Implementation { op: IndexerLogits::NAME, run: contiguous, precision: strict_precision };

fn contiguous(params: &Params, inputs: &Inputs) -> Result<Vec<Written>> {
    all_rows(&IndexerLogits::problem(params, inputs)?.indexer)
}

pub const INDEXER_LOGITS_PAGED: Implementation =
    Implementation { op: IndexerLogitsPaged::NAME, run: paged, precision: strict_precision };

fn paged(params: &Params, inputs: &Inputs) -> Result<Vec<Written>> {
    all_rows(&IndexerLogitsPaged::problem(params, inputs)?.indexer)
}

fn all_rows(indexer: &Indexer) -> Result<Vec<Written>> {
    check_cost(&indexer.queries, indexer.window.columns)?;
    let rows = (0..indexer.queries.rows).into_par_iter().flat_map_iter(|at| row(indexer, at));
    Ok(vec![Written::whole("logits", rows.collect())])
}

pub fn check_cost(queries: &Queries, keys: usize) -> Result<()> {
    require_affordable(queries.rows as f64 * keys as f64 * (queries.heads * queries.width) as f64)
}

pub fn row(indexer: &Indexer, row: usize) -> Vec<f32> {
    let mut logits = vec![f32::NEG_INFINITY; indexer.window.columns];
    let visible =
        indexer.window.of(row).filter_map(|column| Some((column, indexer.slot(row, column)?)));
    for tile in Vec::from_iter(visible).chunks(TILE) {
        let mut keys = Array2::zeros((tile.len(), indexer.queries.width));
        for ((_, slot), key) in tile.iter().zip(keys.rows_mut()) {
            let key = key.into_slice().expect("rows are contiguous");
            match &indexer.keys {
                KeySource::Paged { cache, page, .. } => {
                    mla_cache::read_row(page, *cache, *slot, key)
                }
                KeySource::Contiguous { k, scales } => {
                    let scale = scales.map_or(1.0, |scales| scales.get(*slot) as f32);
                    k.read_with(slot * key.len(), key, |x| x as f32 * scale);
                }
            }
        }
        tile.iter()
            .zip(score(&indexer.queries, row, keys.view()))
            .for_each(|((column, _), x)| logits[*column] = x);
    }
    logits
}

pub fn score(queries: &Queries, row: usize, keys: ArrayView2<f32>) -> Vec<f32> {
    let q = matrix(queries.q, row * queries.heads..(row + 1) * queries.heads);
    let weights = matrix(queries.weights, row..row + 1);
    let heads = keys.dot(&q.t()).mapv_into(|dot| dot.max(0.0));
    heads.dot(&weights.row(0)).iter().map(|sum| sum * queries.scale as f32).collect()
}
