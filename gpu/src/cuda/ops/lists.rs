//! The operations that turn a selection into a list of slots.

use anyhow::Result;
use kernproof_reference::call::Call;
use kernproof_reference::ops::sparse::indexer::PageTable;
use kernproof_reference::ops::sparse::kpool_expand::{KpoolExpand, Layout, Tail};
use kernproof_reference::ops::sparse::kpool_select::KpoolSelect;
use kernproof_reference::ops::sparse::slots::IndexToSlot;
use kernproof_reference::ops::sparse::{kpool_select, slots};
use kernproof_reference::{DType, Op, Precision};

use super::indexer::Logits;
use super::{Implementation, Launch, Planner, int, mla_cache, pool, topk};
use crate::cuda::Kernel;
use crate::cuda::args::{PageMap, Tensor, Window, c_struct};
use crate::strict_precision;

c_struct!(Args {
    map: PageMap,
    indices: Tensor,
    /// Entries in all, and in a row.
    count: i64,
    width: i64,
    /// For `index_to_slot`. The rest is for `kpool_expand`.
    slots: Tensor,
    seq_lens: Tensor,
    pool_ids: Tensor,
    counts: Tensor,
    pool: i32,
    pools: i32,
    has_tail: i32,
    is_compact: i32,
});

fn kernel(name: &'static str) -> Kernel {
    Kernel::new(name, Args::declaration())
}

pub fn kernels() -> Vec<Kernel> {
    ["index_to_slot", "kpool_expand"].map(kernel).into()
}

impl Planner<'_> {
    pub(super) fn page_map(&self, table: &PageTable, page_size: usize, pages: usize) -> PageMap {
        let shape = table.pages.shape();
        PageMap {
            table: self.input("page_table"),
            row_request: self.input("row_request"),
            requests: shape[0] as i64,
            columns: shape[1] as i64,
            page_size: page_size as i64,
            page_stride: page_size as i64,
            base: 0,
            pages: pages.try_into().unwrap_or(i64::MAX),
        }
    }

    fn mapping(&self, mapping: &slots::Mapping) -> PageMap {
        let map = self.page_map(
            &mapping.table,
            mapping.page_size,
            mapping.num_pages.unwrap_or(usize::MAX),
        );
        PageMap { page_stride: mapping.page_stride as i64, base: mapping.base as i64, ..map }
    }
}

pub const INDEX_TO_SLOT: Implementation = Implementation {
    op: IndexToSlot::NAME,
    plan: to_slots,
    precision: strict_precision,
    kernels: |_| kernels(),
};

fn to_slots(planner: &mut Planner) -> Result<Vec<Launch>> {
    let slots::Problem { indices, mapping } = planner.problem::<IndexToSlot>()?;
    let args = Args {
        map: planner.mapping(&mapping),
        indices: planner.input("indices"),
        count: indices.view.count() as i64,
        width: indices.view.width() as i64,
        slots: planner.output("slots")?,
        ..Args::default()
    };
    Ok(vec![Launch::per_element(kernel("index_to_slot"), indices.view.count(), &args)])
}

pub const KPOOL_EXPAND: Implementation = Implementation {
    op: KpoolExpand::NAME,
    plan: expand,
    precision: strict_precision,
    kernels: |_| kernels(),
};

fn expand(planner: &mut Planner) -> Result<Vec<Launch>> {
    let problem = planner.problem::<KpoolExpand>()?;
    let map = problem.mapping.map(|mapping| planner.mapping(&mapping)).unwrap_or_default();
    Ok(vec![expansion(planner, &problem.layout, planner.input("pool_ids"), map)?])
}

pub const KPOOL_SELECT: Implementation = Implementation {
    op: KpoolSelect::NAME,
    plan: select,
    precision: select_precision,
    kernels: |_| kernels(),
};

/// The pooled keys are stored in their own type.
fn select_precision(call: &Call) -> Precision {
    let mut precision = strict_precision(call);
    precision.intermediates = None;
    precision
}

fn select(planner: &mut Planner) -> Result<Vec<Launch>> {
    let kpool_select::Problem { layout, queries, pooling, .. } =
        planner.problem::<KpoolSelect>()?;
    let pools = pooling.groups().len();
    let dtype = pooling.out_type();
    let mut logits = Logits::without_keys(planner, &queries, dtype)?;
    let keys = planner.temporary(dtype, &[pools, queries.width])?;
    logits.args.k = mla_cache::unpacked(keys, pools, queries.width)?;
    logits.args.window = Window {
        end: planner.input("seq_lens"),
        pool: int(layout.pool)?,
        columns: int(pools)?,
        ..Window::default()
    };
    let pool_ids = planner.temporary(DType::I32, &[layout.rows, layout.pools])?;
    let chosen = topk::Args { indices: pool_ids, k: int(layout.pools)?, ..topk::Args::default() };

    let mut launches = vec![pool::launch(planner, &pooling, keys)?];
    launches.extend(topk::score_and_select(planner, &logits, layout.rows, chosen)?);
    launches.push(expansion(planner, &layout, pool_ids, PageMap::default())?);
    Ok(launches)
}

fn expansion(planner: &Planner, layout: &Layout, pool_ids: Tensor, map: PageMap) -> Result<Launch> {
    let args = Args {
        map,
        indices: planner.output("indices")?,
        count: (layout.rows * layout.width) as i64,
        width: layout.width as i64,
        seq_lens: planner.input("seq_lens"),
        pool_ids,
        counts: planner.output("counts")?,
        pool: int(layout.pool)?,
        pools: int(layout.pools)?,
        has_tail: (layout.tail != Tail::None).into(),
        is_compact: (layout.tail == Tail::Compact).into(),
        ..Args::default()
    };
    Ok(Launch::per_element(kernel("kpool_expand"), layout.rows * layout.width, &args))
}
