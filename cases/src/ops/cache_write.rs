//! The cases of `kv_cache_write`. The last `q` keys of each sequence are new.

use anyhow::{Result, ensure};
use kernproof_reference::Format;
use kernproof_reference::call::Call;
use kernproof_reference::nvfp4::Qdq;
use kernproof_reference::ops::cache_write::{self, Params};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::descales::Descales;
use super::kv_cache::{KvCache, add_page_tables};
use super::page_pool::HUGE_OFFSETS;
use crate::Tag;
use crate::builder::InputBuilder;
use crate::common::{Common, Design};
use crate::cost::Cost;
use crate::footprint::Footprint;
use crate::recipe::{Link, Recipe};
use crate::shrink::Change;
use crate::step::Step;
use crate::values::{fill_with, rounding_edges};

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct CacheWrite {
    #[serde(flatten)]
    cache: KvCache,
    /// A quarter of the tokens have the slot -1, and are skipped.
    holes: bool,
}

impl Recipe for CacheWrite {
    type Op = cache_write::KvCacheWrite;
    const DESIGNS: &[Design] = &[
        Design::Normal,
        Design::Sunk,
        Design::Ladder,
        Design::Flat,
        Design::Terraced,
        Design::Edges,
    ];
    const LINKS: &[Link] = &[];
    const TAGS: &[(Tag, &str)] =
        &[HUGE_OFFSETS, (Tag::Lossy, "params.k_qdq"), (Tag::Lossy, "params.v_qdq")];

    fn check(&self, common: &Common) -> Result<()> {
        self.cache.check(common)
    }

    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>> {
        ensure!(!self.cache.v_in_k, "kv_cache_write cannot write a V that is a view of K");
        builder.require_queries_among_keys()?;
        let InputBuilder { common, lengths, .. } = *builder;
        let designer = self.cache.layer.designer(builder)?;
        let new = builder.queries()?;
        let heads = self.cache.layer.kv_heads;

        for side in self.cache.sides(builder, &designer) {
            let edges = (common.design == Design::Edges)
                .then(|| rounding_edges(side.scaling.dtype.format().unwrap_or(Format::BF16)));
            let shape = [new.tokens(), heads, side.width];
            builder.generate(
                side.name,
                common.dtype,
                &shape,
                |random, row, values| match &edges {
                    None => side.real(new.place(row, heads).among_keys(lengths), values),
                    Some(_) if self.cache.descales != Descales::None => {
                        side.scaling.fill_with_edges(random, values);
                    }
                    Some(edges) => fill_with(values, |at| {
                        f64::from(edges[random.below(at, edges.len())]) * side.scaling.scale
                    }),
                },
            )?;
        }

        let holes = self.holes.then(|| builder.random.named("holes"));
        let paging = self.cache.add_paged(builder, &designer, |lengths| lengths.k - lengths.q)?;
        let slots = paging.slots_of_new_tokens(&new, lengths, holes);
        let mut inputs = vec!["k", "v", "k_cache", "v_cache", builder.slot_mapping(&slots)?];
        inputs.extend(self.cache.add_descales(builder, &designer)?);
        if builder.step.params::<Params>()?.v_qdq == Qdq::Nvfp4 {
            inputs.extend(add_page_tables(builder)?);
            inputs.push(builder.offsets("cu_seqlens_q", &new)?);
        }
        builder.call(&inputs)
    }

    fn cost(&self, step: &Step) -> Cost {
        self.cache.layer.cost_of_writing(step.common())
    }

    fn footprint(&self, step: &Step) -> Result<Footprint> {
        let common = step.common();
        let shape = |width| [common.queries(), self.cache.layer.kv_heads, width];
        let k = shape(self.cache.layer.head_size);
        let v = shape(self.cache.v_head_size());
        let mut footprint =
            Footprint::new(step).input("k", common.dtype, &k).input("v", common.dtype, &v);
        // How many tokens are skipped depends on the seed.
        if !self.holes && self.cache.descales == Descales::None {
            footprint = footprint.reference_holds("k_cache", &k).reference_holds("v_cache", &v);
        }
        Ok(self.cache.count_stored(footprint, common))
    }

    fn smaller(&self) -> Vec<Change> {
        self.cache.smaller()
    }
}
