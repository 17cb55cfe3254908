//! The keys and values of `attention` and `kv_cache_write`, and the paged cache that holds them.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use kernproof_reference::nvfp4::{BLOCK, Qdq};
use kernproof_reference::ops::attention::Params;
use kernproof_reference::ops::pages::{KvLayout, Pages};
use kernproof_reference::{DType, View};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::attention_layer::AttentionLayer;
use super::designer::Designer;
use super::page_pool::{PagePool, PageShape};
use crate::batch::{Lengths, Place};
use crate::builder::{InputBuilder, Name};
use crate::common::{Common, Strides, Unused};
use crate::footprint::Footprint;
use crate::knobs::MAX_WIDTH;
use crate::layout::{Layout, place_pair};
use crate::paging::Paging;
use crate::random::Random;
use crate::shrink::{Change, narrower};
use crate::values::{descale, unused_values};

const CACHES: [Name; 2] = ["k_cache", "v_cache"];

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct KvCache {
    #[serde(flatten)]
    pub layer: AttentionLayer,
    #[serde(flatten)]
    pool: PagePool,
    /// The channels of a value, if they are not `head_size`.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    v_head_size: Option<usize>,
    /// The type of stored K and V, if it is not `dtype`.
    kv_dtype: Option<DType>,
    /// V is the first channels of K.
    pub v_in_k: bool,
    /// The number of leading tokens whose pages later sequences share with the first.
    shared_prefix: usize,
    /// The keys of a paged cache and the relative logits that no query sees count as unused.
    pub evicted: bool,
    #[serde(rename = "params.k_scale")]
    k_scale: f64,
    #[serde(rename = "params.v_scale")]
    v_scale: f64,
    #[serde(rename = "params.kv_layout")]
    kv_layout: KvLayout,
    #[serde(rename = "params.v_qdq")]
    v_qdq: Qdq,
}

impl Default for KvCache {
    fn default() -> Self {
        let Params { k_scale, v_scale, kv_layout, v_qdq, .. } = Params::default();
        Self {
            layer: AttentionLayer::default(),
            pool: PagePool::default(),
            v_head_size: None,
            kv_dtype: None,
            v_in_k: false,
            shared_prefix: 0,
            evicted: false,
            k_scale,
            v_scale,
            kv_layout,
            v_qdq,
        }
    }
}

/// K or V.
pub struct Side<'a> {
    pub name: Name,
    pub width: usize,
    /// The type in the cache.
    pub dtype: DType,
    pub scale: f64,
    designer: &'a Designer<'a>,
}

impl Side<'_> {
    pub fn real(&self, place: Place, row: &mut [f64]) {
        if self.name == "k" {
            self.designer.key(place, row)
        } else {
            self.designer.value(place, row)
        }
    }

    fn stored(&self, place: Place, row: &mut [f64]) {
        self.real(place, row);
        descale(row, self.scale, self.dtype);
    }

    fn unused(&self, unused: Unused, random: Random, row: &mut [f64]) {
        match (self.name, unused) {
            ("k", Unused::Stale) => self.designer.stale_key(random, row),
            _ => unused_values(unused, random, row),
        }
        descale(row, self.scale, self.dtype);
    }
}

impl KvCache {
    pub fn check(&self, common: &Common) -> Result<()> {
        let is_paged = self.layer.page_size.is_some();
        ensure!(common.decode_steps == 0 || is_paged, "`decode_steps` needs a `page_size`");
        self.layer.check(common)
    }

    pub fn v_head_size(&self) -> usize {
        self.v_head_size.unwrap_or(self.layer.head_size)
    }

    pub fn sides<'a>(&self, common: &Common, designer: &'a Designer<'a>) -> [Side<'a>; 2] {
        let dtype = self.kv_dtype.unwrap_or(common.dtype);
        [("k", self.layer.head_size, self.k_scale), ("v", self.v_head_size(), self.v_scale)]
            .map(|(name, width, scale)| Side { name, width, dtype, scale, designer })
    }

    /// Adds `k`, `v` and their offsets.
    pub fn add_packed(&self, builder: &mut InputBuilder, designer: &Designer) -> Result<[Name; 3]> {
        let keys = builder.packing(|lengths| lengths.k)?;
        let heads = self.layer.kv_heads;
        if !builder.tensors.has("k") {
            let sides = self.sides(builder.common, designer);
            let layout = |at: usize| {
                builder.layout(sides[at].dtype, &[keys.tokens(), heads, sides[at].width], at)
            };
            let layouts = [layout(0)?, layout(1)?];
            for (side, view) in sides.iter().zip(self.place(builder, ["k", "v"], layouts, None)?) {
                builder.memory.write_rows(&view, view.rows(), |row, values| {
                    side.stored(keys.place(row, heads), values);
                    row
                });
            }
        }
        Ok(["k", "v", builder.offsets("cu_seqlens_k", &keys)?])
    }

    /// Adds `k_cache` and `v_cache` with the first `cached` keys of each sequence, unless they exist.
    pub fn add_paged<'b>(
        &self,
        builder: &'b mut InputBuilder,
        designer: &Designer,
        cached: impl Fn(&Lengths) -> usize + Sync,
    ) -> Result<&'b Paging> {
        let paging = match builder.tensors.paging.take() {
            Some(paging) => paging,
            None => self.new_cache(builder, designer, &cached)?,
        };
        Ok(builder.tensors.paging.insert(paging))
    }

    /// Counts the stored keys and values, paged or packed.
    pub fn count_stored(&self, footprint: Footprint, common: &Common) -> Footprint {
        let (names, tokens) = match self.layer.page_size {
            Some(size) => {
                (CACHES, size * Paging::least_pages(&common.lengths(), size, self.shared_prefix))
            }
            None => (["k", "v"], common.keys()),
        };
        let dtype = self.kv_dtype.unwrap_or(common.dtype);
        let shape = |width| [tokens, self.layer.kv_heads, width];
        let footprint = footprint.input(names[0], dtype, &shape(self.layer.head_size));
        if self.v_in_k {
            footprint
        } else {
            footprint.input(names[1], dtype, &shape(self.v_head_size()))
        }
    }

    pub fn smaller(&self) -> Vec<Change> {
        let mut narrower = narrower("head_size", self.layer.head_size);
        narrower.iter_mut().for_each(|change| change.push(("v_head_size", Value::Null)));
        [self.layer.smaller(), narrower].concat()
    }

    /// Places K and V, and returns those that are to be filled. With `v_in_k` that is K alone.
    fn place(
        &self,
        builder: &mut InputBuilder,
        names: [Name; 2],
        [k, v]: [Layout; 2],
        used: Option<&[Range<usize>]>,
    ) -> Result<Vec<View>> {
        let views = if self.v_in_k {
            let k = k.place(builder.memory, used)?;
            let width = self.v_head_size();
            ensure!(width <= k.width(), "`v_in_k` needs a `v_head_size` of at most `head_size`");
            let mut v = k.clone();
            v.shape[k.shape.len() - 1] = width;
            [k, v]
        } else {
            place_pair([k, v], builder.common.strides, builder.memory, used)?
        };
        for (name, view) in names.into_iter().zip(views.clone()) {
            builder.tensors.insert(name, view);
        }
        Ok(views[..if self.v_in_k { 1 } else { 2 }].to_vec())
    }

    /// The number of leading keys that count as unused.
    fn evicted_keys(&self, designer: &Designer, sequence: usize, unused: Unused) -> usize {
        let left = self.layer.window_left;
        let Some(page_size) = self.layer.page_size else { return 0 };
        if !self.evicted || left < 0 || self.shared_prefix > 0 {
            return 0;
        }
        let first_query = designer.position(Place { sequence, token: 0, head: 0 });
        let oldest = first_query.saturating_sub(left).max(0) as usize;
        // Quantizing V reads a whole block of keys, also those that are masked.
        let whole_blocks = oldest / BLOCK * BLOCK;
        match (unused, self.v_qdq) {
            // Masked keys are finite anyway, so only the pages that a server would free get other values.
            (Unused::Stale, _) => whole_blocks / page_size * page_size,
            (Unused::Nan, Qdq::None) => oldest,
            (Unused::Nan, _) => whole_blocks,
        }
    }

    fn new_cache(
        &self,
        builder: &mut InputBuilder,
        designer: &Designer,
        cached: &(dyn Fn(&Lengths) -> usize + Sync),
    ) -> Result<Paging> {
        let InputBuilder { common, lengths, random, .. } = *builder;
        let sides = self.sides(common, designer);
        let size = self.layer.page_size.context("a paged cache needs a `page_size`")?;
        let one_page = Pages { layout: self.kv_layout, count: 1, size, heads: self.layer.kv_heads };
        let layouts = |pool: Pages| -> Result<_> {
            let layout =
                |at: usize| builder.layout(sides[at].dtype, &pool.shape(sides[at].width), at);
            Ok([layout(0)?, layout(1)?])
        };

        let [k_pitch, v_pitch] = layouts(one_page)?.map(|layout| layout.pitch());
        let pitch = if self.v_in_k {
            k_pitch
        } else if common.strides == Strides::Fused {
            k_pitch + v_pitch
        } else {
            k_pitch.min(v_pitch)
        };
        let steps = common.decode_steps;
        let final_lengths = Vec::from_iter(
            lengths.iter().map(|now| Lengths { q: now.q + steps, k: now.k + steps }),
        );
        let page = PageShape { tokens: size, pitch };
        let paging = self.pool.deal_with_prefix(&final_lengths, page, self.shared_prefix, random);
        let pool = Pages { count: paging.pool_pages(), ..one_page };
        let layouts = layouts(pool)?;
        let views = self.place(builder, CACHES, layouts, Some(&paging.resident))?;
        CACHES.iter().for_each(|name| builder.tensors.keep_between_rounds(name));

        let stored =
            |at: usize| self.evicted_keys(designer, at, common.unused)..cached(&lengths[at]);
        let stored = Vec::from_iter((0..lengths.len()).map(stored));
        let rows_per_page = size * pool.heads;
        for ((side, view), name) in sides.iter().zip(views).zip(CACHES) {
            let stale = random.named(name);
            builder.memory.write_rows(&view, paging.pages.len() * rows_per_page, |at, values| {
                let page = paging.pages[at / rows_per_page];
                let offset = at % rows_per_page / pool.heads;
                let head = at % pool.heads;
                match page.owner {
                    Some((sequence, first)) if stored[sequence].contains(&(first + offset)) => {
                        side.stored(Place { sequence, token: first + offset, head }, values)
                    }
                    _ => side.unused(common.unused, stale.at(at), values),
                }
                pool.row(page.id * size + offset, head)
            });
        }
        Ok(paging)
    }
}

/// Adds `block_table` and `seq_lens_k`, once there is a cache.
pub fn add_page_tables(builder: &mut InputBuilder) -> Result<[Name; 2]> {
    let paging = builder.tensors.paging.as_ref().context("there is no cache")?;
    let (table, columns) = paging.table(builder.unused_entry())?;
    let keys: Vec<f64> = builder.lengths.iter().map(|lengths| lengths.k as f64).collect();
    Ok([
        builder.indices("block_table", &[keys.len(), columns], &table)?,
        builder.indices("seq_lens_k", &[keys.len()], &keys)?,
    ])
}
