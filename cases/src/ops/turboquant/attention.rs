//! The cases of `turboquant_attention`. Each query token is a request of its own.

use anyhow::Result;
use kernproof_reference::call::Call;
use kernproof_reference::ops::turboquant::attention;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::PackedCache;
use crate::Tag;
use crate::batch::{Lengths, Place, Row};
use crate::builder::InputBuilder;
use crate::common::{Common, Design};
use crate::cost::Cost;
use crate::footprint::{Footprint, output_type};
use crate::ops::one_hot::OneHot;
use crate::ops::page_pool::HUGE_OFFSETS;
use crate::recipe::{Link, Recipe};
use crate::shrink::Change;
use crate::step::Step;

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Attention {
    #[serde(flatten)]
    pub(super) cache: PackedCache,
}

impl Recipe for Attention {
    type Op = attention::TurboquantAttention;
    const DESIGNS: &[Design] =
        &[Design::Normal, Design::Sunk, Design::Ladder, Design::Flat, Design::Tight];
    const LINKS: &[Link] = &[Link::Size { param: "num_kv_heads", knob: "kv_heads" }];
    const TAGS: &[(Tag, &str)] = &[HUGE_OFFSETS];

    fn check(&self, common: &Common) -> Result<()> {
        self.cache.layer.check(common)
    }

    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>> {
        let common = builder.common;
        let layer = &self.cache.layer;
        let designer = layer.designer(builder)?;
        let rows = builder.rows()?;
        let unused_entry = builder.unused_entry();
        let paging = self.cache.add(builder, &designer, &|lengths| lengths.k.max(1))?;
        let (table, columns) = paging.table(unused_entry)?;
        let shape @ [_, heads, _] = [rows.len(), layer.q_heads, layer.head_size];
        let inputs = [
            "cache",
            builder.generate("query", common.dtype, &shape, |_, at, values| {
                let Row { sequence, token, .. } = rows[at / heads];
                designer.query(Place { sequence, token, head: at % heads }, values);
            })?,
            builder.generate(
                "block_table",
                common.index_dtype,
                &[rows.len(), columns],
                |_, at, row| {
                    row.copy_from_slice(&table[rows[at].sequence * columns..][..columns]);
                },
            )?,
            // The operation has no empty requests, so a padding row has one key.
            builder.per_row("seq_lens", &rows, |row| row.length.max(1) as f64)?,
        ];
        builder.call(&inputs)
    }

    fn cost(&self, step: &Step) -> Cost {
        self.cache.layer.cost_of_attention(step.common())
    }

    fn footprint(&self, step: &Step) -> Result<Footprint> {
        let common = step.common();
        let layer = &self.cache.layer;
        let rows = common.queries();
        let shape = [rows, layer.q_heads, layer.head_size];
        let columns = common.longest().div_ceil(self.cache.block_size()?);
        let keys_seen = |Lengths { q, k }| (1..=q).map(move |token| (k + token).saturating_sub(q));
        let seen = common.lengths().into_iter().flat_map(keys_seen);
        let footprint = Footprint::new(step)
            .input("query", common.dtype, &shape)
            .input("block_table", common.index_dtype, &[rows, columns])
            .sampled_output("output", output_type(common.dtype), &shape)
            .uneven_multiply_adds(rows, seen.map(|keys| 2.0 * keys as f64 * layer.q_width()));
        self.cache.count_cache(footprint, common)
    }

    fn smaller(&self) -> Vec<Change> {
        self.cache.smaller()
    }

    fn can_be_tight(&self, step: &Step) -> Result<bool> {
        let layer = &self.cache.layer;
        let one_hot = OneHot::new(step.common().longest());
        Ok(layer.scale != Some(0.0) && one_hot.works(layer.head_size, 0.0))
    }
}
