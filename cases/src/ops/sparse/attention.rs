//! The cases of `sparse_attention`. With a window, the first list is that window and the second one
//! holds pooled rows. Otherwise the one list is a sample of the earlier tokens, and its width is
//! `topk` + `pool` - 1, or `k`.

use anyhow::{Result, ensure};
use kernproof_reference::DType;
use kernproof_reference::call::Call;
use kernproof_reference::mla::{CacheFormat, Page};
use kernproof_reference::ops::sparse::attention::{self, Params};
use rayon::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::lists::{Entry, Lists, arrange, sample};
use super::{latent, pooled_lengths, smaller_pools};
use crate::Tag;
use crate::batch::{Lengths, Place, Row};
use crate::builder::{InputBuilder, Name};
use crate::common::{Common, Design, Unused};
use crate::cost::Cost;
use crate::footprint::{Footprint, output_type, product};
use crate::knobs::{count, required};
use crate::ops::attention::Sinks;
use crate::ops::attention_layer::AttentionLayer;
use crate::ops::designer::Designer;
use crate::ops::one_hot::OneHot;
use crate::ops::page_pool::{HUGE_OFFSETS, PAGE_SIZE, PagePool, PageShape};
use crate::paging::Paging;
use crate::random::Random;
use crate::recipe::{Link, Recipe};
use crate::shrink::{Change, fewer, narrower};
use crate::step::Step;
use crate::values::fill_with;

const MAX_ENTRIES: usize = 1 << 26;
/// The names of a cache, of its indices and of their lengths.
pub(super) const FIRST_LIST: [Name; 3] = ["kv", "indices", "lengths"];
pub(super) const SECOND_LIST: [Name; 3] = ["extra_kv", "extra_indices", "extra_lengths"];

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct SparseAttention {
    #[serde(flatten)]
    pub(super) layer: AttentionLayer,
    #[serde(flatten)]
    pages: PagePool,
    /// The type of Q, if it is not `dtype`.
    q_dtype: Option<DType>,
    /// The type of an unquantized cache, if it is not `dtype`.
    kv_dtype: Option<DType>,
    /// Any other value than `"none"` adds the input `sink`, with a logit for each head.
    sinks: Sinks,
    /// The type of `sink`, if it is not f32.
    side_dtype: Option<DType>,
    /// How a list marks its dead entries.
    lists: Lists,
    #[serde(rename = "params.k")]
    k: Option<usize>,
    #[serde(rename = "params.ratio")]
    ratio: Option<usize>,
    #[serde(rename = "params.pool")]
    pool: Option<usize>,
    #[serde(rename = "params.topk")]
    topk: Option<usize>,
    #[serde(rename = "params.pad_page")]
    pad_page: Option<bool>,
}

/// One cache, and what each row takes from it.
struct List {
    names: [Name; 3],
    /// The form of a packed cache.
    page: Option<Page>,
    /// The keys of each sequence in this cache.
    lengths: Vec<Lengths>,
    /// The number of tokens for each key.
    ratio: usize,
    width: usize,
    /// A row lists the newest keys in order, and not a sample.
    is_window: bool,
}

impl Recipe for SparseAttention {
    type Op = attention::SparseAttention;
    const DESIGNS: &[Design] =
        &[Design::Normal, Design::Sunk, Design::Ladder, Design::Flat, Design::Tight];
    const LINKS: &[Link] = &[PAGE_SIZE];
    const TAGS: &[(Tag, &str)] = &[HUGE_OFFSETS];

    fn check(&self, common: &Common) -> Result<()> {
        self.layer.check(common)
    }

    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>> {
        let common = builder.common;
        let designer = self.layer.designer(builder)?;
        let rows = builder.rows()?;
        let (tokens, pooled) = self.lists(&builder.step, builder.lengths)?;

        let shape @ [_, heads, _] = [rows.len(), self.layer.q_heads, self.layer.head_size];
        let q_type = self.q_dtype.unwrap_or(common.dtype);
        let mut inputs = vec![builder.generate("q", q_type, &shape, |_, at, values| {
            let Row { sequence, token, .. } = rows[at / heads];
            designer.query(Place { sequence, token, head: at % heads }, values);
        })?];
        inputs.extend(self.add_list(builder, &tokens, &designer, &rows)?);
        if let Some(pooled) = pooled {
            let layer = self.layer.unmasked();
            let random = builder.random.named("pooled");
            let designer = Designer::new(&layer, common, &pooled.lengths, random).for_second_list();
            inputs.extend(self.add_list(builder, &pooled, &designer, &rows)?);
        }

        if self.sinks != Sinks::None {
            let level = designer.sink_level();
            let dtype = self.side_dtype.unwrap_or(DType::F32);
            inputs.push(builder.generate("sink", dtype, &[heads], |random, _, sinks| {
                fill_with(sinks, |head| match (self.lists, head) {
                    (Lists::Wild, 1) => f64::INFINITY,
                    (Lists::Wild, 2) => f64::NEG_INFINITY,
                    _ => level + random.normal(head),
                });
            })?);
        }
        builder.call(&inputs)
    }

    fn cost(&self, step: &Step) -> Cost {
        let common = step.common();
        let queries = common.queries() as f64;
        let k = count("k", self.k).ok().flatten().unwrap_or(1);
        let listed = (common.pairs() as f64).min(queries * k.max(512) as f64);
        Cost {
            elements: 2.0 * queries * self.layer.q_width()
                + common.keys() as f64 * self.layer.kv_width(),
            products: listed * self.layer.q_width(),
        }
    }

    fn footprint(&self, step: &Step) -> Result<Footprint> {
        let common = step.common();
        let AttentionLayer { q_heads, head_size, .. } = self.layer;
        let rows = common.queries();
        let q_type = self.q_dtype.unwrap_or(common.dtype);
        let v_dim = step.params::<Params>()?.v_dim;
        let mut footprint = Footprint::new(step)
            .input("q", q_type, &[rows, q_heads, head_size])
            .sampled_output("out", output_type(q_type), &[rows, q_heads, v_dim]);

        let (tokens, pooled) = self.lists(step, &common.lengths())?;
        let mut entries = 0.0;
        for list in std::iter::once(tokens).chain(pooled) {
            let [cache, indices, _] = list.names;
            let size = self.page_shape(list.page).tokens;
            let pages = Paging::least_pages(&list.lengths, size, 0);
            footprint = match list.page {
                Some(page) => footprint.input(cache, DType::U8, &[pages, page.bytes(false)]),
                None => footprint.input(cache, self.cache_type(common), &[pages * size, head_size]),
            };
            // A list that an earlier step expands may have no room for the tail.
            let width = list.width.saturating_sub(self.pool.unwrap_or(0));
            footprint = footprint.input(indices, DType::I32, &[rows, width]);
            entries += width as f64;
        }
        let per_entry = product(&[q_heads, head_size]) + product(&[q_heads, v_dim]);
        Ok(footprint.multiply_adds(rows, entries * per_entry))
    }

    fn smaller(&self) -> Vec<Change> {
        let mut narrower = narrower("head_size", self.layer.head_size);
        for change in &mut narrower {
            change.push(("params.v_dim", change[0].1.clone()));
        }
        [
            self.layer.smaller(),
            fewer("params.k", self.k, 1),
            smaller_pools(self.topk, self.pool),
            fewer("params.ratio", self.ratio, 1),
            narrower,
        ]
        .concat()
    }

    fn can_be_tight(&self, step: &Step) -> Result<bool> {
        let (tokens, _) = self.lists(step, &[])?;
        // The scales of FP4 blocks are themselves rounded.
        let is_exact = tokens.page.is_none_or(|page| page.format != CacheFormat::V41Fp4);
        Ok(is_exact
            && matches!(self.lists, Lists::Packed | Lists::Counted)
            && self.layer.scale != Some(0.0)
            && OneHot::new(step.common().longest()).works(self.layer.head_size, 0.0))
    }

    fn lift(&self, tag: Tag, _: &Step) -> Result<Change> {
        Ok(self.lists.lift(tag))
    }
}

impl SparseAttention {
    /// The list of tokens, and the list of pooled rows if there is one.
    fn lists(&self, step: &Step, lengths: &[Lengths]) -> Result<(List, Option<List>)> {
        let [page, extra_page] = step.params::<Params>()?.pages()?;
        for format in [page, extra_page].into_iter().flatten().map(|page| page.format) {
            let width = format.layout().width;
            let given = self.layer.head_size;
            ensure!(
                width == given,
                "rows of {format} have {width} channels, but `head_size` is {given}"
            );
        }
        let window = self.layer.window();
        let width = match (window, count("pool", self.pool)?) {
            (Some(window), _) => window,
            (None, Some(pool)) => required("topk", self.topk)? + pool - 1,
            (None, None) => required("k", self.k)?,
        };
        let tokens = List {
            names: FIRST_LIST,
            page,
            lengths: lengths.to_vec(),
            ratio: 1,
            width,
            is_window: window.is_some(),
        };
        let (Some(_), Some(ratio)) = (window, count("ratio", self.ratio)?) else {
            return Ok((tokens, None));
        };
        let lengths = pooled_lengths(lengths, ratio);
        let chosen = count("k", self.k)?;
        let all = lengths.iter().map(|lengths| lengths.k).max().unwrap_or(0);
        let pooled = List {
            names: SECOND_LIST,
            page: extra_page,
            lengths,
            ratio,
            width: chosen.unwrap_or(all.max(1).next_multiple_of(64)),
            is_window: chosen.is_none(),
        };
        Ok((tokens, Some(pooled)))
    }

    /// Generates what a layer's earlier steps have not left of a list and its cache.
    fn add_list(
        &self,
        builder: &mut InputBuilder,
        list: &List,
        designer: &Designer,
        rows: &[Row],
    ) -> Result<Vec<Name>> {
        let [cache, indices, lengths] = list.names;
        if !builder.tensors.has(indices) {
            ensure!(
                rows.len().saturating_mul(list.width) <= MAX_ENTRIES,
                "`{indices}` is past the limit of 2^26 entries"
            );
            let is_given = builder.tensors.has(cache);
            let given = builder.tensors.paging.clone().filter(|_| is_given);
            let paging =
                given.unwrap_or_else(|| self.deal_pages(builder, cache, &list.lengths, list.page));
            let random = builder.random.named(indices);
            let arranged = |(at, row): (usize, &Row)| {
                arrange(self.lists, at, list.width, random.at(at), |count| {
                    list.keys(designer, row, count, random.at(at).named("keys"))
                })
            };
            let (entries, counts): (Vec<Vec<Entry>>, Vec<f64>) =
                rows.par_iter().enumerate().map(arranged).unzip();

            if !is_given {
                let mut named = Vec::from_iter(list.lengths.iter().map(|of| vec![false; of.k]));
                for (row, entries) in rows.iter().zip(&entries) {
                    let keys = entries.iter().filter_map(Entry::key);
                    keys.for_each(|key| named[row.sequence][key] = true);
                }
                let is_named = |place: Place| named[place.sequence].get(place.token) == Some(&true);
                self.add_cache(builder, cache, (&paging, list.page), designer, &is_named)?;
            }
            let slots = paging.pool_pages() * paging.page_size;
            let shape = [rows.len(), list.width];
            builder.generate(indices, builder.common.index_dtype, &shape, |_, at, values| {
                let slot = |key| paging.slot(rows[at].sequence, key);
                fill_with(values, |column| entries[at][column].value(slots, slot));
            })?;
            if matches!(self.lists, Lists::Counted | Lists::Wild) {
                builder.indices(lengths, &[rows.len()], &counts)?;
            }
        }
        Ok(list.names.into_iter().filter(|name| builder.tensors.has(name)).collect())
    }

    pub(super) fn deal_pages(
        &self,
        builder: &InputBuilder,
        name: Name,
        lengths: &[Lengths],
        page: Option<Page>,
    ) -> Paging {
        self.pages.deal(lengths, self.page_shape(page), builder.random.named(name))
    }

    /// Adds a cache of designed rows. The slots that `is_used` rejects hold what must not be read.
    pub(super) fn add_cache(
        &self,
        builder: &mut InputBuilder,
        name: Name,
        (paging, page): (&Paging, Option<Page>),
        designer: &Designer,
        is_used: &(dyn Fn(Place) -> bool + Sync),
    ) -> Result<()> {
        let common = builder.common;
        let stale = builder.random.named(name);
        let fill = |slot: usize, place: Option<Place>, row: &mut [f64]| {
            match place.filter(|place| is_used(*place)) {
                Some(place) if common.design == Design::Flat => designer.value(place, row),
                Some(place) => designer.key(place, row),
                None if common.unused == Unused::Nan => return false,
                None => designer.stale_key(stale.at(slot), row),
            }
            true
        };
        match page {
            Some(page) => latent::add_packed(
                builder,
                name,
                paging,
                (page, self.pad_page != Some(false)),
                &fill,
            ),
            None => {
                let rows = (self.cache_type(common), self.layer.head_size);
                latent::add_unquantized(builder, name, paging, rows, &fill)
            }
        }
    }

    fn page_shape(&self, packed: Option<Page>) -> PageShape {
        let tokens = self.layer.page_size.unwrap_or(1);
        packed.map_or(PageShape { tokens, pitch: tokens * self.layer.head_size }, latent::shape_of)
    }

    fn cache_type(&self, common: &Common) -> DType {
        self.kv_dtype.unwrap_or(common.dtype)
    }
}

impl List {
    /// Chooses at most `count` keys. A sample has the rungs of a ladder at its ends and at tile edges.
    /// That of a tight case has the row's own key.
    fn keys(&self, designer: &Designer, row: &Row, count: usize, random: Random) -> Vec<usize> {
        let visible = row.length / self.ratio;
        if self.is_window {
            return Vec::from_iter(visible.saturating_sub(count)..visible);
        }
        let mut keys = sample(random, visible, count);
        let last = keys.len().saturating_sub(1);
        if designer.is_tight() && !keys.is_empty() && !keys.contains(&(visible - 1)) {
            keys[last / 2] = visible - 1;
        }
        let places = [last, 0, 63, 64, last / 64 * 64, 31, 1024, last / 2];
        for (place, rung) in places.into_iter().zip(designer.rungs(row.sequence)) {
            match keys.iter().position(|key| key == rung) {
                Some(at) if place < keys.len() => keys.swap(at, place),
                None if place < keys.len() && *rung < visible => keys[place] = *rung,
                _ => {}
            }
        }
        keys
    }
}
