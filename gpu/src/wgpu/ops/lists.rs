//! The operations that turn a selection into a list of slots.

use anyhow::Result;
use kernproof_reference::call::Call;
use kernproof_reference::ops::sparse::indexer::PageTable;
use kernproof_reference::ops::sparse::kpool_expand::{KpoolExpand, Layout};
use kernproof_reference::ops::sparse::kpool_select::KpoolSelect;
use kernproof_reference::ops::sparse::slots::IndexToSlot;
use kernproof_reference::ops::sparse::{kpool_select, slots};
use kernproof_reference::{DType, Op, Precision};

use super::indexer::{Logits, Window};
use super::{Implementation, Planner, pool, shader_precision};
use crate::wgpu::args::{Tensor, Value, args};

pub fn page_table(
    planner: &Planner,
    table: &PageTable,
    page_size: usize,
    page_count: Option<usize>,
) -> Value {
    args! {
        page_size,
        pages: planner.tensor(table.pages),
        row_requests: table.requests.map(|requests| planner.tensor(requests)),
        requests: table.pages.shape()[0],
        columns: table.pages.shape()[1],
        // A negative page is past this too.
        page_count: page_count.unwrap_or(usize::MAX).min(1 << 31) as u32,
    }
}

fn mapping(planner: &Planner, mapping: &slots::Mapping) -> Value {
    args! {
        table: page_table(planner, &mapping.table, mapping.page_size, mapping.num_pages),
        page_stride: mapping.page_stride as u32,
        base: mapping.base as u32,
    }
}

pub const INDEX_TO_SLOT: Implementation =
    Implementation { op: IndexToSlot::NAME, plan: to_slots, precision: shader_precision };

fn to_slots(planner: &mut Planner) -> Result<()> {
    let problem = planner.problem::<IndexToSlot>()?;
    let args = args! {
        indices: planner.tensor(problem.indices),
        slots: planner.output("slots")?,
        mapping: mapping(planner, &problem.mapping),
        width: problem.indices.view.width(),
    };
    planner.items("index_to_slot", problem.indices.view.count(), args);
    Ok(())
}

pub const KPOOL_EXPAND: Implementation =
    Implementation { op: KpoolExpand::NAME, plan: expand, precision: shader_precision };

fn expand(planner: &mut Planner) -> Result<()> {
    let problem = planner.problem::<KpoolExpand>()?;
    let mapping = problem.mapping.as_ref().map(|given| mapping(planner, given));
    expansion(planner, &problem.layout, planner.tensor(problem.pool_ids), mapping)
}

pub const KPOOL_SELECT: Implementation =
    Implementation { op: KpoolSelect::NAME, plan: select, precision: select_precision };

/// The pooled keys are stored in their own type.
fn select_precision(call: &Call) -> Precision {
    let mut precision = shader_precision(call);
    precision.intermediates = None;
    precision
}

fn select(planner: &mut Planner) -> Result<()> {
    let kpool_select::Problem { layout, queries, pooling, .. } =
        planner.problem::<KpoolSelect>()?;
    let columns = pooling.groups().len();
    let keys = planner.temporary(pooling.out_type(), &[columns, queries.width]);
    pool::pool(planner, &pooling, &keys);
    let ends = planner.input("seq_lens");
    let window = Window { starts: None, ends, column_tokens: layout.pool, columns };
    let pool_ids = planner.temporary(DType::I32, &[layout.rows, layout.pools]);
    let logits = Logits { queries: &queries, keys: args! { keys: keys.repeated(0) }, window };
    logits.select(planner, &pool_ids, None);
    expansion(planner, &layout, pool_ids, None)
}

fn expansion(
    planner: &mut Planner,
    layout: &Layout,
    pool_ids: Tensor,
    mapping: Option<Value>,
) -> Result<()> {
    let Layout { rows, pool, pools, tail, width } = *layout;
    let args = args! {
        pool_ids, mapping, width, pool, pools,
        seq_lens: planner.input("seq_lens"),
        indices: planner.output("indices")?,
        counts: planner.output("counts")?,
        tail: tail as u32,
    };
    planner.items("kpool_expand", rows * width.max(1), args);
    Ok(())
}
