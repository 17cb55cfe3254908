//! The cases of the operations of sparse latent attention.

pub mod attention;
pub mod codec;
pub mod indexer;
mod indexer_inputs;
mod latent;
pub mod layer;
mod lists;
pub mod pool;
pub mod slots;
pub mod topk;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::page_pool::PagePool;
use crate::batch::{Lengths, Row};
use crate::builder::{InputBuilder, Name};
use crate::knobs::{MAX_WIDTH, count};
use crate::paging::Paging;
use crate::shrink::{Change, below, fewer};
use crate::values::fill_with;

/// The size of a page where the case names none.
const DEFAULT_PAGE_SIZE: usize = 64;

/// The number of tokens for each pooled key.
fn ratio(given: Option<usize>) -> Result<usize> {
    Ok(count("ratio", given)?.unwrap_or(1))
}

/// The batch with one key for every `ratio` tokens.
fn pooled_lengths(lengths: &[Lengths], ratio: usize) -> Vec<Lengths> {
    lengths.iter().map(|lengths| Lengths { q: 0, k: lengths.k / ratio }).collect()
}

/// The knobs of an operation that takes a page table for each request.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
struct RequestPages {
    #[serde(flatten)]
    pool: PagePool,
    /// The keys in a page, and the parameter of this name. Pages are shuffled.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    page_size: Option<usize>,
    /// Some entries of the page table are -1, or lie past the cache.
    holes: bool,
}

impl RequestPages {
    fn size(&self) -> usize {
        self.page_size.unwrap_or(DEFAULT_PAGE_SIZE)
    }

    /// Adds `page_table` and, unless each row is a request of its own, `row_request`. Pages from `limit`
    /// on lie past the cache.
    fn add_tables(
        &self,
        builder: &mut InputBuilder,
        paging: &Paging,
        rows: &[Row],
        limit: Option<usize>,
    ) -> Result<Vec<Name>> {
        let common = builder.common;
        let (table, columns) = paging.table(builder.unused_entry())?;
        let shape = [paging.tables.len(), columns];
        let mut names = vec![builder.generate(
            "page_table",
            common.index_dtype,
            &shape,
            |random, request, pages| {
                fill_with(pages, |column| match (self.holes, random.below(column, 12), limit) {
                    (true, 0, _) => -1.0,
                    (true, 1, Some(pages)) => (pages + column % 2) as f64,
                    _ => table[request * columns + column],
                });
            },
        )?];
        if common.replays > 0 || builder.lengths.iter().any(|lengths| lengths.q != 1) {
            let request = |row: &Row| if row.length == 0 { -1.0 } else { row.sequence as f64 };
            names.push(builder.per_row("row_request", rows, request)?);
        }
        Ok(names)
    }

    fn smaller(&self) -> Vec<Change> {
        fewer("page_size", self.page_size, 1)
    }
}

/// Makes the budget `topk` smaller by whole pools, and makes the pools smaller.
fn smaller_pools(topk: Option<usize>, pool: Option<usize>) -> Vec<Change> {
    let Some((topk, pool)) = topk.zip(pool.filter(|pool| *pool > 0)) else { return Vec::new() };
    let budget = |pools: usize, pool: usize| ("params.topk", (pools * pool).into());
    let fewer_pools = below(topk / pool, 1).map(|pools| vec![budget(pools, pool)]);
    let smaller_pools =
        below(pool, 1).map(|less| vec![budget(topk / pool, less), ("params.pool", less.into())]);
    fewer_pools.chain(smaller_pools).collect()
}
