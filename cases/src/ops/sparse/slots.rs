//! The cases of `index_to_slot` and `kpool_expand`, which turn a selection into slots.

use anyhow::Result;
use kernproof_reference::DType;
use kernproof_reference::call::Call;
use kernproof_reference::ops::sparse::{kpool_expand, slots};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::lists::{Lists, arrange, sample};
use super::{RequestPages, pooled_lengths, ratio, smaller_pools};
use crate::Tag;
use crate::batch::Row;
use crate::builder::{InputBuilder, Name};
use crate::common::{Common, Design};
use crate::cost::Cost;
use crate::footprint::Footprint;
use crate::knobs::required;
use crate::ops::page_pool::{HUGE_OFFSETS, PAGE_SIZE, PageShape};
use crate::recipe::{Link, Recipe};
use crate::shrink::{Change, fewer};
use crate::step::Step;
use crate::values::fill_with;

/// The knobs of a list of positions, and of the pages that map them to slots.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
struct Mapping {
    #[serde(flatten)]
    pages: RequestPages,
    /// How a list marks its dead entries.
    lists: Lists,
    #[serde(rename = "params.page_stride")]
    page_stride: Option<usize>,
    #[serde(rename = "params.num_pages")]
    num_pages: Option<usize>,
}

impl Mapping {
    fn add_tables(
        &self,
        builder: &mut InputBuilder,
        rows: &[Row],
        ratio: usize,
    ) -> Result<Vec<Name>> {
        let tokens = self.pages.size();
        let page = PageShape { tokens, pitch: self.page_stride.unwrap_or(tokens) };
        let paging = builder.tensors.paging.clone().unwrap_or_else(|| {
            let lengths = pooled_lengths(builder.lengths, ratio);
            self.pages.pool.deal(&lengths, page, builder.random.named("page_table"))
        });
        self.pages.add_tables(builder, &paging, rows, self.num_pages)
    }

    fn count_table(&self, step: &Step, ratio: usize) -> Footprint {
        let common = step.common();
        let shape =
            [common.lengths().len(), (common.longest() / ratio).div_ceil(self.pages.size())];
        Footprint::new(step).input("page_table", common.index_dtype, &shape)
    }
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct IndexToSlot {
    #[serde(flatten)]
    mapping: Mapping,
    #[serde(rename = "params.k")]
    k: Option<usize>,
    #[serde(rename = "params.ratio")]
    ratio: Option<usize>,
}

impl Recipe for IndexToSlot {
    type Op = slots::IndexToSlot;
    const DESIGNS: &[Design] = &[Design::Normal];
    const LINKS: &[Link] = &[PAGE_SIZE];
    const TAGS: &[(Tag, &str)] = &[HUGE_OFFSETS];

    fn check(&self, _: &Common) -> Result<()> {
        Ok(())
    }

    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>> {
        let rows = builder.rows()?;
        let ratio = ratio(self.ratio)?;
        let shape @ [_, width] = [rows.len(), required("k", self.k)?];
        let mut inputs = self.mapping.add_tables(builder, &rows, ratio)?;
        let limit = builder.tensors["page_table"].width() * self.mapping.pages.size();
        let dtype = builder.common.index_dtype;
        inputs.push(builder.generate("indices", dtype, &shape, |random, at, values| {
            let keys = |count| sample(random.named("keys"), rows[at].length / ratio, count);
            let (entries, _) = arrange(self.mapping.lists, at, width, random, keys);
            fill_with(values, |column| entries[column].value(limit, |key| key));
        })?);
        builder.call(&inputs)
    }

    fn cost(&self, _: &Step) -> Cost {
        Cost::default()
    }

    fn footprint(&self, step: &Step) -> Result<Footprint> {
        let shape = [step.common().queries(), required("k", self.k)?];
        let footprint = self.mapping.count_table(step, ratio(self.ratio)?);
        Ok(footprint.input("indices", DType::I32, &shape).output("slots", DType::I32, &shape))
    }

    fn smaller(&self) -> Vec<Change> {
        [
            fewer("params.k", self.k, 1),
            fewer("params.ratio", self.ratio, 1),
            self.mapping.pages.smaller(),
        ]
        .concat()
    }

    fn lift(&self, tag: Tag, _: &Step) -> Result<Change> {
        Ok(self.mapping.lists.lift(tag))
    }
}

/// A case without a `page_size` has no page table.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct KpoolExpand {
    #[serde(flatten)]
    mapping: Mapping,
    #[serde(rename = "params.pool")]
    pool: Option<usize>,
    #[serde(rename = "params.topk")]
    topk: Option<usize>,
}

impl Recipe for KpoolExpand {
    type Op = kpool_expand::KpoolExpand;
    const DESIGNS: &[Design] = &[Design::Normal];
    const LINKS: &[Link] = &[PAGE_SIZE];
    const TAGS: &[(Tag, &str)] = &[HUGE_OFFSETS];

    fn check(&self, _: &Common) -> Result<()> {
        Ok(())
    }

    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>> {
        let rows = builder.rows()?;
        let style = self.mapping.lists;
        let pool = required("pool", self.pool)?;
        let shape @ [_, width] = [rows.len(), required("topk", self.topk)? / pool];
        let mut inputs = Vec::new();
        if self.mapping.pages.page_size.is_some() {
            inputs = self.mapping.add_tables(builder, &rows, 1)?;
        }
        inputs.push(builder.per_row("seq_lens", &rows, |row| row.length as f64)?);
        let dtype = builder.common.index_dtype;
        inputs.push(builder.generate("pool_ids", dtype, &shape, |random, at, values| {
            let finished = rows[at].length / pool;
            // Counted ids fill their share of the row, since the sequence's length counts them.
            let count = |most| if style == Lists::Counted { width } else { most };
            let ids = |most| sample(random.named("ids"), finished, count(most));
            let (entries, _) = arrange(style, at, width, random, ids);
            fill_with(values, |column| entries[column].value(finished, |id| id));
        })?);
        builder.call(&inputs)
    }

    fn cost(&self, _: &Step) -> Cost {
        Cost::default()
    }

    fn footprint(&self, step: &Step) -> Result<Footprint> {
        let rows = step.common().queries();
        let pool = required("pool", self.pool)?;
        let pools = required("topk", self.topk)? / pool;
        let footprint = match self.mapping.pages.page_size {
            Some(_) => self.mapping.count_table(step, 1),
            None => Footprint::new(step),
        };
        Ok(footprint.input("pool_ids", DType::I32, &[rows, pools]).output(
            "indices",
            DType::I32,
            &[rows, pools * pool],
        ))
    }

    fn smaller(&self) -> Vec<Change> {
        [smaller_pools(self.topk, self.pool), self.mapping.pages.smaller()].concat()
    }

    fn lift(&self, tag: Tag, _: &Step) -> Result<Change> {
        Ok(self.mapping.lists.lift(tag))
    }
}
