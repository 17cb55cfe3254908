//! The operations that turn a selection into a list of slots.

use anyhow::Result;
use kernproof_reference::call::Call;
use kernproof_reference::ops::sparse::kpool_expand::{KpoolExpand, Layout, Tail};
use kernproof_reference::ops::sparse::kpool_select;
use kernproof_reference::ops::sparse::kpool_select::KpoolSelect;
use kernproof_reference::ops::sparse::slots::{self, IndexToSlot, Mapping};
use kernproof_reference::{Inputs, Op, Params, Precision, Tensor};
use ndarray::{Array2, s};
use rayon::prelude::*;

use super::softmax::round;
use super::{Implementation, Written, indexer, pool, topk};
use crate::strict_precision;

pub const INDEX_TO_SLOT: Implementation =
    Implementation { op: IndexToSlot::NAME, run: to_slots, precision: strict_precision };

fn to_slots(params: &Params, inputs: &Inputs) -> Result<Vec<Written>> {
    let slots::Problem { indices, mapping } = IndexToSlot::problem(params, inputs)?;
    let entries = indices.to_vec().into_iter().enumerate();
    let slots =
        entries.map(|(at, position)| slot(&mapping, at / indices.view.width(), position as i64));
    Ok(vec![Written::indices("slots", slots.collect())])
}

pub const KPOOL_EXPAND: Implementation =
    Implementation { op: KpoolExpand::NAME, run: expand, precision: strict_precision };

fn expand(params: &Params, inputs: &Inputs) -> Result<Vec<Written>> {
    let problem = KpoolExpand::problem(params, inputs)?;
    let ids = |row: usize| problem.pool_ids.row(row).into_iter().map(|id| id as i64).collect();
    Ok(expansion(&problem.layout, problem.seq_lens, problem.mapping.as_ref(), ids))
}

pub const KPOOL_SELECT: Implementation =
    Implementation { op: KpoolSelect::NAME, run: select, precision: select_precision };

/// The pooled keys are stored in their own type.
fn select_precision(call: &Call) -> Precision {
    let mut precision = strict_precision(call);
    precision.intermediates = None;
    precision
}

fn select(params: &Params, inputs: &Inputs) -> Result<Vec<Written>> {
    let kpool_select::Problem { layout, seq_lens, queries, pooling, .. } =
        KpoolSelect::problem(params, inputs)?;
    let (pools, mut keys) = (pooling.groups().len(), pool::rows(&pooling));
    indexer::check_cost(&queries, pools)?;
    round(pooling.out_type(), &mut keys);
    let keys = Array2::from_shape_vec((pools, queries.width), keys)?;
    Ok(expansion(&layout, seq_lens, None, |row| {
        let finished = pools.min(seq_lens.get(row) as usize / layout.pool);
        let scores = indexer::score(&queries, row, keys.slice(s![..finished, ..]));
        topk::select(&scores, layout.pools).into_iter().map(|(id, _)| id.into()).collect()
    }))
}

fn slot(mapping: &Mapping, row: usize, position: i64) -> i32 {
    let found = usize::try_from(position).ok().and_then(|position| {
        let page = mapping.table.page(row, position / mapping.page_size)?;
        let start = page.wrapping_mul(mapping.page_stride).wrapping_add(mapping.base);
        (page < mapping.num_pages.unwrap_or(usize::MAX))
            .then_some(start.wrapping_add(position % mapping.page_size))
    });
    found.map_or(-1, |slot| slot as i32)
}

fn expansion(
    layout: &Layout,
    seq_lens: Tensor,
    mapping: Option<&Mapping>,
    ids: impl Fn(usize) -> Vec<i64> + Sync,
) -> Vec<Written> {
    let (pool, pools) = (layout.pool as i64, layout.pools as i64);
    let row = |row: usize| {
        let (length, ids) = (seq_lens.get(row) as i64, ids(row));
        let (finished, tail) =
            (length / pool, if layout.tail == Tail::None { 0 } else { length % pool });
        let tail_column =
            pool * if layout.tail == Tail::Compact { finished.min(pools) } else { pools };
        let position = |column: i64| match ids.get((column / pool) as usize) {
            Some(id) if column < tail_column && (0..finished).contains(id) => {
                id * pool + column % pool
            }
            _ if (0..tail).contains(&(column - tail_column)) => {
                finished * pool + column - tail_column
            }
            _ => -1,
        };
        let entry =
            |position: i64| mapping.map_or(position as i32, |mapping| slot(mapping, row, position));
        (
            Vec::from_iter((0..layout.width as i64).map(position).map(entry)),
            (finished.min(pools) * pool + tail) as i32,
        )
    };
    let (indices, counts): (Vec<_>, _) = (0..layout.rows).into_par_iter().map(row).unzip();
    vec![Written::indices("indices", indices.concat()), Written::indices("counts", counts)]
}
