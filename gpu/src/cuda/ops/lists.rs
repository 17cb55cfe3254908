//! The operations that turn a selection into a list of slots.

use anyhow::Result;
use kernproof_reference::DType;
use kernproof_reference::ops::sparse::indexer::PageTable;
use kernproof_reference::ops::sparse::kpool_expand::{self, Layout, Tail};
use kernproof_reference::ops::sparse::{kpool_select, slots};

use super::indexer::Logits;
use super::{Launch, Planner, int, mla_cache, pool, topk};
use crate::cuda::Kernel;
use crate::cuda::args::{PageMap, Tensor, Window, c_struct};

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
    Kernel::plain(name, Args::declaration())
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

pub fn to_slots(planner: &Planner) -> Result<Vec<Launch>> {
    let slots::Problem { indices, mapping } =
        slots::Problem::bind(&planner.call.params, &planner.inputs)?;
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

pub fn expand(planner: &Planner) -> Result<Vec<Launch>> {
    let problem = kpool_expand::Problem::bind(&planner.call.params, &planner.inputs)?;
    let map = problem.mapping.map(|mapping| planner.mapping(&mapping)).unwrap_or_default();
    Ok(vec![expansion(planner, &problem.layout, planner.input("pool_ids"), map)?])
}

pub fn select(planner: &mut Planner) -> Result<Vec<Launch>> {
    let kpool_select::Problem { layout, queries, pooling, .. } =
        kpool_select::Problem::bind(&planner.call.params, &planner.inputs)?;
    let (pools, dtype) = (pooling.groups().len(), pooling.out_type());
    let mut logits = Logits::without_keys(planner, &queries, dtype)?;
    let keys = planner.temporary(dtype, &[pools, queries.width])?;
    logits.args.k = mla_cache::plain(keys, pools, queries.width)?;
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
