//! The cases of `indexer_logits`, `indexer_logits_paged`, `indexer_topk` and `kpool_select`.
//!
//! The indexer takes the geometry's `scale` as a mere factor.

use anyhow::Result;
use kernproof_reference::DType;
use kernproof_reference::call::Call;
use kernproof_reference::mla::{CacheFormat, Page};
use kernproof_reference::ops::sparse::{indexer, kpool_select, topk};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::indexer_inputs::{Heads, Indexer, Keys};
use super::{RequestPages, latent, pooled_lengths, smaller_pools};
use crate::Tag;
use crate::batch::Place;
use crate::builder::InputBuilder;
use crate::common::{Common, Design, Unused};
use crate::cost::Cost;
use crate::footprint::Footprint;
use crate::knobs::required;
use crate::ops::page_pool::{HUGE_OFFSETS, PAGE_SIZE};
use crate::paging::Paging;
use crate::recipe::{Link, Recipe};
use crate::shrink::{Change, fewer};
use crate::step::Step;
use crate::values::unused_values;

const DESIGNS: &[Design] =
    &[Design::Normal, Design::Flat, Design::Tied, Design::Close, Design::Negative, Design::Tight];

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Logits {
    #[serde(flatten)]
    indexer: Indexer,
}

impl Recipe for Logits {
    type Op = indexer::IndexerLogits;
    const DESIGNS: &[Design] = DESIGNS;
    const LINKS: &[Link] = &[];
    const TAGS: &[(Tag, &str)] = &[];

    fn check(&self, _: &Common) -> Result<()> {
        Ok(())
    }

    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>> {
        let inputs = self.indexer.add_contiguous(builder)?;
        builder.call(&inputs)
    }

    fn cost(&self, step: &Step) -> Cost {
        self.indexer.heads.cost(step.common())
    }

    fn footprint(&self, step: &Step) -> Result<Footprint> {
        let (footprint, logits) = self.indexer.count_contiguous(step)?;
        Ok(footprint.sampled_output("logits", DType::F32, &logits))
    }

    fn smaller(&self) -> Vec<Change> {
        self.indexer.smaller()
    }

    fn can_be_tight(&self, _: &Step) -> Result<bool> {
        Ok(true)
    }
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct IndexerTopk {
    #[serde(flatten)]
    indexer: Indexer,
    #[serde(rename = "params.k")]
    k: Option<usize>,
}

impl Recipe for IndexerTopk {
    type Op = topk::IndexerTopk;
    const DESIGNS: &[Design] = DESIGNS;
    const LINKS: &[Link] = &[];
    const TAGS: &[(Tag, &str)] = &[];

    fn check(&self, _: &Common) -> Result<()> {
        Ok(())
    }

    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>> {
        let inputs = self.indexer.add_contiguous(builder)?;
        builder.call(&inputs)
    }

    fn cost(&self, step: &Step) -> Cost {
        self.indexer.heads.cost(step.common())
    }

    fn footprint(&self, step: &Step) -> Result<Footprint> {
        let (footprint, logits) = self.indexer.count_contiguous(step)?;
        Ok(super::topk::count_selection(footprint, logits, required("k", self.k)?))
    }

    fn smaller(&self) -> Vec<Change> {
        [self.indexer.smaller(), fewer("params.k", self.k, 1)].concat()
    }

    fn can_be_tight(&self, _: &Step) -> Result<bool> {
        Ok(true)
    }
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PagedLogits {
    #[serde(flatten)]
    indexer: Indexer,
    #[serde(flatten)]
    pages: RequestPages,
}

impl PagedLogits {
    fn page(&self) -> Result<Page> {
        Ok(Page::new(CacheFormat::IndexFp8, "page_size", self.pages.size())?)
    }
}

impl Recipe for PagedLogits {
    type Op = indexer::IndexerLogitsPaged;
    const DESIGNS: &[Design] = DESIGNS;
    const LINKS: &[Link] = &[PAGE_SIZE];
    const TAGS: &[(Tag, &str)] = &[HUGE_OFFSETS];

    fn check(&self, _: &Common) -> Result<()> {
        Ok(())
    }

    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>> {
        let InputBuilder { common, lengths, live, random, .. } = *builder;
        let rows = builder.rows()?;
        let page = self.page()?;
        let ratio = self.indexer.ratio()?;
        let mut inputs =
            self.indexer.heads.add_queries(builder, &rows, self.indexer.indexer_dtype)?;
        let cache_random = random.named("cache");
        let paging = builder.tensors.paging.clone().unwrap_or_else(|| {
            self.pages.pool.deal(
                &pooled_lengths(lengths, ratio),
                latent::shape_of(page),
                cache_random,
            )
        });
        if !builder.tensors.has("cache") {
            let keys = Keys::new(builder);
            latent::add_packed(builder, "cache", &paging, (page, true), &|slot, place, row| {
                match place.filter(|place| place.token < live[place.sequence] / ratio) {
                    Some(place) => keys.fill(place, row),
                    None if common.unused == Unused::Nan => return false,
                    None => unused_values(Unused::Stale, cache_random.at(slot), row),
                }
                true
            })?;
        }
        inputs.extend(self.pages.add_tables(builder, &paging, &rows, Some(paging.pool_pages()))?);
        inputs.extend([
            "cache",
            builder.per_row("lengths", &rows, |row| (row.length / ratio) as f64)?,
        ]);
        builder.call(&inputs)
    }

    fn cost(&self, step: &Step) -> Cost {
        self.indexer.heads.cost(step.common())
    }

    fn footprint(&self, step: &Step) -> Result<Footprint> {
        let common = step.common();
        let page = self.page()?;
        let ratio = self.indexer.ratio()?;
        let pages = Paging::least_pages(&pooled_lengths(&common.lengths(), ratio), page.size, 0);
        let columns = (common.longest() / ratio).next_multiple_of(page.size);
        Ok(self
            .indexer
            .heads
            .count_queries(step, self.indexer.indexer_dtype, columns)
            .input("cache", DType::U8, &[pages, page.bytes(false)])
            .sampled_output("logits", DType::F32, &[common.queries(), columns]))
    }

    /// The packed format fixes the width of the keys.
    fn smaller(&self) -> Vec<Change> {
        [
            fewer("index_heads", self.indexer.heads.index_heads, 1),
            fewer("params.ratio", self.indexer.ratio, 1),
            fewer("page_size", self.pages.size(), 1),
        ]
        .concat()
    }

    fn can_be_tight(&self, _: &Step) -> Result<bool> {
        Ok(true)
    }
}

/// All rows are queries of one sequence.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct KpoolSelect {
    #[serde(flatten)]
    heads: Heads,
    #[serde(rename = "params.pool")]
    pool: Option<usize>,
    #[serde(rename = "params.topk")]
    topk: Option<usize>,
}

impl Recipe for KpoolSelect {
    type Op = kpool_select::KpoolSelect;
    const DESIGNS: &[Design] = &[Design::Normal, Design::Tied, Design::Negative];
    const LINKS: &[Link] = &[];
    const TAGS: &[(Tag, &str)] = &[];

    fn check(&self, _: &Common) -> Result<()> {
        Ok(())
    }

    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>> {
        let Common { dtype, design, spread, .. } = *builder.common;
        let rows = builder.rows()?;
        let keys = Keys::new(builder);
        let pool = required("pool", self.pool)?;
        let longest = builder.lengths.iter().map(|lengths| lengths.k).max().unwrap_or(0);
        let shape @ [_, width] = [longest, self.heads.index_head_size];
        let mut inputs = self.heads.add_queries(builder, &rows, dtype)?;
        inputs.extend([
            builder.generate("k", dtype, &shape, |_, token, row| {
                // Tied pools have equal tokens.
                let token = if design == Design::Tied { token / pool } else { token };
                keys.fill_direction(Place { sequence: 0, token, head: 0 }, 1.0, row);
            })?,
            builder.noise("gates", &shape, 2.0 * spread)?,
            builder.noise("bias", &[pool, width], 1.0)?,
            builder.per_row("seq_lens", &rows, |row| row.length as f64)?,
        ]);
        builder.call(&inputs)
    }

    fn cost(&self, step: &Step) -> Cost {
        self.heads.cost(step.common())
    }

    fn footprint(&self, step: &Step) -> Result<Footprint> {
        let common = step.common();
        let shape = [common.longest(), self.heads.index_head_size];
        // The last row is always judged, and every judged row is scored against as many pools.
        let last = common.lengths().into_iter().rfind(|lengths| lengths.q > 0);
        let pools = last.map_or(0, |lengths| lengths.k) / required("pool", self.pool)?;
        let footprint = self.heads.count_queries(step, common.dtype, pools);
        let judged = footprint.judged(common.queries());
        Ok(footprint
            .input("k", common.dtype, &shape)
            .input("gates", common.dtype, &shape)
            .reference_holds("logits", &[judged, pools])
            .sampled_output(
                "indices",
                DType::I32,
                &[common.queries(), required("topk", self.topk)?],
            ))
    }

    fn smaller(&self) -> Vec<Change> {
        [self.heads.smaller(), smaller_pools(self.topk, self.pool)].concat()
    }
}
