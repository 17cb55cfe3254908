//! The keys and values of `attention` and `kv_cache_write`, and the paged cache that holds them.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use kernproof_reference::nvfp4::{BLOCK, Qdq};
use kernproof_reference::ops::attention::Params;
use kernproof_reference::ops::descales::DescaleLayout;
use kernproof_reference::ops::pages::{KvLayout, Pages};
use kernproof_reference::{DType, View};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::attention_layer::AttentionLayer;
use super::descales::{Descales, Scaling};
use super::designer::Designer;
use super::page_pool::{PagePool, PageShape};
use crate::batch::{Lengths, Packing, Place};
use crate::builder::{InputBuilder, Name};
use crate::common::{Common, Strides, Unused};
use crate::footprint::Footprint;
use crate::knobs::MAX_WIDTH;
use crate::layout::{Layout, place_pair};
use crate::paging::{Page, Paging};
use crate::random::Random;
use crate::shrink::{Change, narrower};
use crate::values::{STALE_SPREAD, descale, fill_with, unused_values};

const CACHES: [Name; 2] = ["k_cache", "v_cache"];
const DESCALES: [Name; 2] = ["k_descale", "v_descale"];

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
    /// Adds the inputs `k_descale` and `v_descale`, and `q_descale` beside an FP8 Q.
    pub descales: Descales,
    /// G, the descales of one token and head.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    descale_groups: usize,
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
    #[serde(rename = "params.v_descale_layout")]
    v_descale_layout: DescaleLayout,
}

impl Default for KvCache {
    fn default() -> Self {
        let Params { k_scale, v_scale, kv_layout, v_qdq, v_descale_layout, .. } = Params::default();
        Self {
            layer: AttentionLayer::default(),
            pool: PagePool::default(),
            v_head_size: None,
            kv_dtype: None,
            descales: Descales::None,
            descale_groups: 1,
            v_in_k: false,
            shared_prefix: 0,
            evicted: false,
            k_scale,
            v_scale,
            kv_layout,
            v_qdq,
            v_descale_layout,
        }
    }
}

/// K or V.
pub struct Side<'a> {
    pub name: Name,
    pub width: usize,
    pub scaling: Scaling,
    designer: &'a Designer<'a>,
}

impl Side<'_> {
    pub fn real(&self, place: Place, row: &mut [f64]) {
        if self.name == "k" {
            self.designer.key(place, row)
        } else {
            self.designer.value(place, row)
        }
        if self.scaling.is_nvfp4() {
            self.scaling.vary_blocks(place, row);
        }
    }

    fn real_row(&self, place: Place) -> Vec<f64> {
        let mut row = vec![0.0; self.width];
        self.real(place, &mut row);
        row
    }

    /// The elements of a row in the cache.
    fn stored_width(&self) -> usize {
        if self.scaling.is_nvfp4() { self.width / 2 } else { self.width }
    }

    fn stored(&self, place: Place, row: &mut [f64]) {
        if self.scaling.is_nvfp4() {
            return self.scaling.pack(&self.real_row(place), row);
        }
        self.real(place, row);
        self.scaling.store(place, row);
    }

    /// The descales of a token and head.
    fn descales(&self, place: Place) -> Vec<f64> {
        let scaling = &self.scaling;
        match scaling.is_nvfp4() {
            true => {
                self.real_row(place).chunks(BLOCK).map(|block| scaling.block_scale(block)).collect()
            }
            false => (0..scaling.groups).map(|group| scaling.descale(place, group)).collect(),
        }
    }

    fn unused(&self, unused: Unused, random: Random, row: &mut [f64]) {
        match (self.name, unused) {
            _ if self.scaling.is_nvfp4() => {
                return fill_with(row, |at| random.below(at, 256) as f64);
            }
            ("k", Unused::Stale) => self.designer.stale_key(random, row),
            _ => unused_values(unused, random, row),
        }
        descale(row, self.scaling.scale, self.scaling.dtype);
    }
}

impl KvCache {
    pub fn check(&self, common: &Common) -> Result<()> {
        let is_paged = self.layer.page_size.is_some();
        ensure!(common.decode_steps == 0 || is_paged, "`decode_steps` needs a `page_size`");
        if self.kv_dtype == Some(DType::U8) {
            let is_whole =
                [self.layer.head_size, self.v_head_size()].iter().all(|size| size % BLOCK == 0);
            ensure!(
                is_paged && is_whole,
                "NVFP4 needs a `page_size`, and heads that are multiples of {BLOCK}"
            );
            ensure!(self.descales == Descales::PerToken, "NVFP4 needs `descales` for each token");
        }
        ensure!(
            self.descales == Descales::None || !self.v_in_k,
            "`descales` cannot be used with `v_in_k`"
        );
        self.layer.check(common)
    }

    pub fn v_head_size(&self) -> usize {
        self.v_head_size.unwrap_or(self.layer.head_size)
    }

    pub fn sides<'a>(&self, builder: &InputBuilder, designer: &'a Designer<'a>) -> [Side<'a>; 2] {
        let dtype = self.kv_dtype.unwrap_or(builder.common.dtype);
        [("k", self.layer.head_size, self.k_scale), ("v", self.v_head_size(), self.v_scale)].map(
            |(name, width, scale)| Side {
                name,
                width,
                scaling: self.scaling(builder, name, width, dtype, scale),
                designer,
            },
        )
    }

    pub fn scaling(
        &self,
        builder: &InputBuilder,
        name: Name,
        width: usize,
        dtype: DType,
        scale: f64,
    ) -> Scaling {
        let groups = match self.descales {
            _ if dtype == DType::U8 => width / BLOCK,
            Descales::PerToken => self.descale_groups,
            _ => 1,
        };
        let random = builder.design_random.named("descales").named(name);
        Scaling { kind: self.descales, groups, dtype, scale, random }
    }

    /// Adds the descale of an operand that is not paged. `rows` are its tokens, of `heads` heads each.
    pub fn add_descale(
        &self,
        builder: &mut InputBuilder,
        (name, scaling): (Name, Scaling),
        (rows, heads): (&Packing, usize),
    ) -> Result<Name> {
        if self.descales == Descales::PerToken {
            return builder.generate(
                name,
                DType::F32,
                &[rows.tokens(), heads, scaling.groups],
                |_, row, into| {
                    fill_with(into, |group| scaling.descale(rows.place(row, heads), group));
                },
            );
        }
        let sequences = if self.descales == Descales::PerHead { 1 } else { builder.lengths.len() };
        builder.generate(
            name,
            DType::F32,
            &[sequences, self.layer.kv_heads],
            |_, sequence, into| {
                fill_with(into, |head| scaling.descale(Place { sequence, token: 0, head }, 0));
            },
        )
    }

    /// Adds `k_descale` and `v_descale`, if there are any. A paged cache brings those that go by token.
    pub fn add_descales(
        &self,
        builder: &mut InputBuilder,
        designer: &Designer,
    ) -> Result<Vec<Name>> {
        if self.descales == Descales::None {
            return Ok(Vec::new());
        }
        let keys = builder.packing(|lengths| lengths.k)?;
        let sides = DESCALES.into_iter().zip(self.sides(builder, designer));
        let add = |(name, side): (Name, Side)| {
            self.add_descale(builder, (name, side.scaling), (&keys, self.layer.kv_heads))
        };
        sides.map(add).collect()
    }

    /// Adds `k`, `v` and their offsets.
    pub fn add_packed(&self, builder: &mut InputBuilder, designer: &Designer) -> Result<[Name; 3]> {
        let keys = builder.packing(|lengths| lengths.k)?;
        let heads = self.layer.kv_heads;
        if !builder.tensors.has("k") {
            let sides = self.sides(builder, designer);
            let layout = |at: usize| {
                builder.layout(
                    sides[at].scaling.dtype,
                    &[keys.tokens(), heads, sides[at].width],
                    at,
                )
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
        let shape = |width| {
            [tokens, self.layer.kv_heads, if dtype == DType::U8 { width / 2 } else { width }]
        };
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
        let sides = self.sides(builder, designer);
        let size = self.layer.page_size.context("a paged cache needs a `page_size`")?;
        let one_page = Pages { layout: self.kv_layout, count: 1, size, heads: self.layer.kv_heads };
        let layouts = |pool: Pages| -> Result<_> {
            let layout = |at: usize| {
                builder.layout(sides[at].scaling.dtype, &pool.shape(sides[at].stored_width()), at)
            };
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
        let rows = paging.pages.len() * rows_per_page;
        // The page, offset and head of a row, by its number among those that exist.
        let locate = |at: usize| {
            (paging.pages[at / rows_per_page], at % rows_per_page / pool.heads, at % pool.heads)
        };
        let place_of = |page: Page, offset: usize, head: usize| {
            let (sequence, first) = page.owner?;
            stored[sequence].contains(&(first + offset)).then_some(Place {
                sequence,
                token: first + offset,
                head,
            })
        };
        for ((side, view), name) in sides.iter().zip(views).zip(CACHES) {
            let stale = random.named(name);
            builder.memory.write_rows(&view, rows, |at, values| {
                let (page, offset, head) = locate(at);
                match place_of(page, offset, head) {
                    Some(place) => side.stored(place, values),
                    None => side.unused(common.unused, stale.at(at), values),
                }
                pool.row(page.id * size + offset, head)
            });
        }
        for (side, name) in
            sides.iter().zip(DESCALES).filter(|_| self.descales == Descales::PerToken)
        {
            let Scaling { groups, .. } = side.scaling;
            let layout =
                if side.name == "v" { self.v_descale_layout } else { DescaleLayout::Linear };
            // Which offset and group each element of a page belongs to.
            let mut owners = vec![(0, 0); size * groups];
            for (offset, group) in (0..size * groups).map(|at| (at / groups, at % groups)) {
                let (row, column) = layout.place(offset, group, groups);
                let owner = owners.get_mut(row * groups + column);
                *owner.context(
                    "`v_descale_layout` trtllm needs a `page_size` that is a multiple of 4",
                )? = (offset, group);
            }
            let view = builder.allocate(
                name,
                side.scaling.descale_type(),
                &pool.shape(groups),
                Some(&paging.resident),
            )?;
            builder.tensors.keep_between_rounds(name);
            let unused = if common.unused == Unused::Nan { f64::NAN } else { STALE_SPREAD };
            builder.memory.write_rows(&view, rows, |at, values| {
                let (page, row, head) = locate(at);
                // Neighbouring elements mostly belong to a few tokens.
                let mut known = BTreeMap::new();
                for (value, (offset, group)) in values.iter_mut().zip(&owners[row * groups..]) {
                    let descales =
                        || place_of(page, *offset, head).map(|place| side.descales(place));
                    *value = known
                        .entry(offset)
                        .or_insert_with(descales)
                        .as_ref()
                        .map_or(unused, |own| own[*group]);
                }
                pool.row(page.id * size + row, head)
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
