//! The keys and values of a case, and the paged cache that holds them.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use kernproof_reference::nvfp4::BLOCK;
use kernproof_reference::ops::pages::Pages;
use kernproof_reference::{DType, View};

use super::{Scene, descale, unused_values};
use crate::design::{Designer, Place};
use crate::layout::{Plan, place_pair};
use crate::paging::Paging;
use crate::random::Random;
use crate::settings::{Lengths, Strides, Unused};

/// K or V.
pub struct Side<'a> {
    pub name: &'static str,
    pub width: usize,
    /// As stored in the cache.
    pub dtype: DType,
    pub scale: f64,
    designer: &'a Designer<'a>,
}

impl<'a> Side<'a> {
    pub(super) fn both(scene: &Scene<'a>) -> [Self; 2] {
        let Scene { settings, attention, designer, .. } = *scene;
        let dtype = settings.kv_dtype.unwrap_or(settings.dtype);
        [
            ("k", settings.head_size, attention.k_scale),
            ("v", settings.v_head_size(), attention.v_scale),
        ]
        .map(|(name, width, scale)| Self { name, width, dtype, scale, designer })
    }

    pub fn real(&self, place: Place, row: &mut [f64]) {
        if self.name == "k" {
            self.designer.key(place, row)
        } else {
            self.designer.value(place, row)
        }
    }

    pub fn stored(&self, place: Place, row: &mut [f64]) {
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

impl Scene<'_> {
    /// Adds `k_cache` and `v_cache` with the first `cached` keys of each sequence, unless they exist.
    pub(super) fn cache(&mut self, cached: impl Fn(&Lengths) -> usize + Sync) -> Result<&Paging> {
        let paging = match self.paging.take() {
            Some(paging) => paging,
            None => self.new_cache(cached)?,
        };
        Ok(self.paging.insert(paging))
    }

    /// Adds `block_table` and `seq_lens_k`, once there is a cache.
    pub(super) fn page_tables(&mut self) -> Result<[&'static str; 2]> {
        let (lengths, paging) = (self.lengths, self.paging.as_ref().context("there is no cache")?);
        let (table, columns) = paging.table(self.unused_entry())?;
        let keys: Vec<f64> = lengths.iter().map(|lengths| lengths.k as f64).collect();
        Ok([
            self.indices("block_table", &[lengths.len(), columns], &table)?,
            self.indices("seq_lens_k", &[lengths.len()], &keys)?,
        ])
    }

    /// What a page table holds past the end of a sequence.
    pub(super) fn unused_entry(&self) -> f64 {
        if self.settings.unused == Unused::Nan { -1.0 } else { 0.0 }
    }

    /// Places K and V. With `v_in_k`, V is the first channels of K, and only K is to be filled.
    pub(super) fn place_sides(
        &mut self,
        suffix: &str,
        [k, v]: [Plan; 2],
        used: Option<&[Range<usize>]>,
    ) -> Result<Vec<View>> {
        let views = if self.settings.v_in_k {
            let (k, width) = (k.place(&mut self.memory, used)?, self.settings.v_head_size());
            ensure!(width <= k.width(), "`v_in_k` needs a `v_head_size` of at most `head_size`");
            let mut v = k.clone();
            v.shape[k.shape.len() - 1] = width;
            [k, v]
        } else {
            place_pair([k, v], self.settings.strides, &mut self.memory, used)?
        };
        self.tensors.extend(
            ["k", "v"].map(|name| format!("{name}{suffix}")).into_iter().zip(views.clone()),
        );
        Ok(views[..if self.settings.v_in_k { 1 } else { 2 }].to_vec())
    }

    /// A server frees the pages that lie wholly before the window. A block of V stays whole.
    fn evicted_keys(&self, sequence: usize, page_size: usize) -> usize {
        let left = self.attention.window_left;
        if !self.settings.evicted || left < 0 || self.settings.shared_prefix > 0 {
            return 0;
        }
        let oldest = self
            .designer
            .position(Place { sequence, token: 0, head: 0 })
            .saturating_sub(left)
            .max(0);
        oldest as usize / BLOCK * BLOCK / page_size * page_size
    }

    fn new_cache(&mut self, cached: impl Fn(&Lengths) -> usize + Sync) -> Result<Paging> {
        let (settings, lengths, sides) = (self.settings, self.lengths, Side::both(self));
        let size = settings.page_size.context("a paged cache needs a `page_size`")?;
        let pool =
            Pages { layout: self.attention.kv_layout, count: 1, size, heads: settings.kv_heads };
        let plans = |pool: Pages| -> Result<_> {
            let plan = |at: usize| self.plan(sides[at].dtype, &pool.shape(sides[at].width), at);
            Ok([plan(0)?, plan(1)?])
        };

        let [k_pitch, v_pitch] = plans(pool)?.map(|plan| plan.pitch());
        let pitch = if settings.v_in_k {
            k_pitch
        } else if settings.strides == Strides::Fused {
            k_pitch + v_pitch
        } else {
            k_pitch.min(v_pitch)
        };
        let far_page = settings.pool_elements_log2.map(|bits| (1 << bits) / pitch);
        let grown = |l: &Lengths| Lengths {
            q: l.q + settings.decode_steps,
            k: l.k + settings.decode_steps,
        };
        let in_the_end: Vec<Lengths> = lengths.iter().map(grown).collect();
        let paging = Paging::new(
            &in_the_end,
            size,
            settings.shared_prefix,
            far_page,
            self.random.named("pages"),
        )
        .with_page_zero(settings.page_zero);
        let pool = Pages { count: paging.pool_pages(), ..pool };
        let plans = plans(pool)?;
        let views = self.place_sides("_cache", plans, Some(&paging.resident))?;

        let evicted =
            Vec::from_iter((0..lengths.len()).map(|sequence| self.evicted_keys(sequence, size)));
        let rows_per_page = size * pool.heads;
        for (side, view) in sides.iter().zip(views) {
            let name = format!("{}_cache", side.name);
            let stale = self.random.named(&name);
            self.memory.write_rows(&view, paging.pages.len() * rows_per_page, |at, values| {
                let page = paging.pages[at / rows_per_page];
                let (offset, head) = (at % rows_per_page / pool.heads, at % pool.heads);
                match page.owner.map(|(sequence, first)| Place {
                    sequence,
                    token: first + offset,
                    head,
                }) {
                    Some(place)
                        if (evicted[place.sequence]..cached(&lengths[place.sequence]))
                            .contains(&place.token) =>
                    {
                        side.stored(place, values)
                    }
                    _ => side.unused(settings.unused, stale.at(at), values),
                }
                pool.row(page.id * size + offset, head)
            });
        }
        Ok(paging)
    }
}
