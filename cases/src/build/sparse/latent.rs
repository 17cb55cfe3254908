//! Fills a cache of latent rows or indexer keys, plain or packed.

use anyhow::Result;
use kernproof_reference::mla::Page;
use kernproof_reference::{DType, POISON, View};

use super::Scene;
use crate::design::{Designer, Place};
use crate::paging::Paging;
use crate::random::Random;
use crate::settings::{Design, Lengths, Unused};

impl Scene<'_> {
    /// The pages of a cache whose rows have this form.
    pub(super) fn latent_pages(
        &self,
        name: &str,
        lengths: &[Lengths],
        page: Option<Page>,
    ) -> Paging {
        let plain_size = self.settings.page_size.unwrap_or(1);
        let (size, pitch) = page
            .map_or((plain_size, plain_size * self.settings.head_size), |page| {
                (page.size, page.bytes(true))
            });
        self.shuffled_pages(name, lengths, size, pitch)
    }

    /// Adds a cache of designed rows. The slots that `is_used` rejects hold what must not be read.
    pub(super) fn latent_cache(
        &mut self,
        name: &'static str,
        (paging, page): (&Paging, Option<Page>),
        designer: &Designer,
        is_used: impl Fn(Place) -> bool + Sync,
    ) -> Result<()> {
        let (settings, stale) = (self.settings, self.random.named(name));
        let fill = |slot: usize, place: Option<Place>, row: &mut [f64]| {
            match place.filter(|place| is_used(*place)) {
                Some(place) if settings.design == Design::Flat => designer.value(place, row),
                Some(place) => designer.key(place, row),
                None if settings.unused == Unused::Nan => return false,
                None => designer.stale_key(stale.at(slot), row),
            }
            true
        };
        let view = match page {
            Some(page) => self.packed_cache(paging, page, fill)?,
            None => self.plain_cache(paging, fill)?,
        };
        self.tensors.insert(name.to_owned(), view);
        Ok(())
    }

    /// `fill` gets a slot and its owner, and returns false to leave NaN there.
    pub(super) fn packed_cache(
        &mut self,
        paging: &Paging,
        page: Page,
        fill: impl Fn(usize, Option<Place>, &mut [f64]) -> bool + Sync,
    ) -> Result<View> {
        let padded = self.settings.params.get("pad_page") != Some(&false.into());
        let plan = self.plan(DType::U8, &[paging.pool_pages(), page.bytes(padded)], 0)?;
        let (view, rule) =
            (plan.place(&mut self.memory, Some(&paging.resident))?, page.format.scale_rule(None)?);
        self.memory.write_rows(&view, paging.pages.len(), |at, bytes: &mut [u8]| {
            bytes.fill(POISON);
            let mut values = vec![0.0; page.format.layout().width];
            for row in 0..page.size {
                let (slot, place) = owner(paging, at * page.size + row);
                if fill(slot, place, &mut values) {
                    page.encode(rule, &values, (bytes, row));
                }
            }
            paging.pages[at].id
        });
        Ok(view)
    }

    fn plain_cache(
        &mut self,
        paging: &Paging,
        fill: impl Fn(usize, Option<Place>, &mut [f64]) -> bool + Sync,
    ) -> Result<View> {
        let (settings, size) = (self.settings, paging.page_size);
        let shape = [paging.pool_pages() * size, settings.head_size];
        let resident = Vec::from_iter(
            paging.resident.iter().map(|pages| pages.start * size..pages.end * size),
        );
        let view = self
            .plan(settings.kv_dtype.unwrap_or(settings.dtype), &shape, 0)?
            .place(&mut self.memory, Some(&resident))?;
        self.memory.write_rows(&view, paging.pages.len() * size, |at, values| {
            let (slot, place) = owner(paging, at);
            if !fill(slot, place, values) {
                values.fill(f64::NAN);
            }
            slot
        });
        Ok(view)
    }
}

/// The slot and the token of a row, counting through the pages that exist.
fn owner(paging: &Paging, at: usize) -> (usize, Option<Place>) {
    let (page, row) = (paging.pages[at / paging.page_size], at % paging.page_size);
    let place = page.owner.map(|(sequence, first)| Place { sequence, token: first + row, head: 0 });
    (page.id * paging.page_size + row, place)
}

/// `count` different numbers below `limit`, in no order.
pub(super) fn sample(random: Random, limit: usize, count: usize) -> Vec<usize> {
    let mut numbers = Vec::from_iter(0..limit);
    (0..count.min(limit)).for_each(|at| numbers.swap(at, at + random.below(at, limit - at)));
    numbers[..count.min(limit)].to_vec()
}
