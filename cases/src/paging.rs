//! Deals the pages of a pool out to the sequences, in shuffled order.

use std::ops::Range;

use anyhow::{Result, ensure};

use crate::batch::{Lengths, Packing};
use crate::random::Random;

#[derive(Clone)]
pub struct Paging {
    pub page_size: usize,
    /// The pages of each sequence, in order.
    pub tables: Vec<Vec<usize>>,
    /// Every page that exists. No sequence has the first, which is page 0 unless the ids were traded.
    pub pages: Vec<Page>,
    /// The ids of those pages.
    pub resident: Vec<Range<usize>>,
}

#[derive(Clone, Copy)]
pub struct Page {
    pub id: usize,
    /// The sequence whose keys it holds, and the first of them.
    pub owner: Option<(usize, usize)>,
}

impl Paging {
    /// With `far_page`, most pages lie on both sides of that id and the rest at the pool's start,
    /// where an offset that wraps round would land.
    pub fn new(
        lengths: &[Lengths],
        page_size: usize,
        shared_prefix: usize,
        far_page: Option<usize>,
        random: Random,
    ) -> Self {
        let shared = |sequence: usize| shared_pages(lengths, sequence, page_size, shared_prefix);
        let own = |sequence: usize| shared(sequence)..lengths[sequence].k.div_ceil(page_size);

        let used = Self::least_pages(lengths, page_size, shared_prefix) - 1;
        let count = used + 2 + used / 32;
        let near = count / 4 + 1;
        let far_start = far_page.map_or(near, |far| far.saturating_sub(count / 8).max(near));
        let resident = vec![0..near, far_start..far_start + count - near];
        let ids = resident.iter().cloned().flatten();
        let mut pages: Vec<Page> = ids.map(|id| Page { id, owner: None }).collect();
        random.shuffle(&mut pages[1..]);

        let mut free = pages[1..].iter_mut();
        let mut tables: Vec<Vec<usize>> = Vec::new();
        for sequence in 0..lengths.len() {
            let mut table =
                tables.first().map_or(Vec::new(), |first| first[..shared(sequence)].to_vec());
            for (column, page) in own(sequence).zip(&mut free) {
                page.owner = Some((sequence, column * page_size));
                table.push(page.id);
            }
            tables.push(table);
        }
        Self { page_size, tables, pages, resident }
    }

    /// The pages that the sequences fill, and the one that is left unused in every pool.
    pub fn least_pages(lengths: &[Lengths], page_size: usize, shared_prefix: usize) -> usize {
        let own = |sequence: usize| {
            lengths[sequence].k.div_ceil(page_size)
                - shared_pages(lengths, sequence, page_size, shared_prefix)
        };
        1 + (0..lengths.len()).map(own).sum::<usize>()
    }

    /// Gives each sequence consecutive pages, the last sequence first. Page 0 is unused.
    pub fn consecutive(lengths: &[Lengths], page_size: usize) -> Self {
        let mut pages = vec![Page { id: 0, owner: None }];
        let mut tables = vec![Vec::new(); lengths.len()];
        for (sequence, table) in tables.iter_mut().enumerate().rev() {
            for first in (0..lengths[sequence].k).step_by(page_size) {
                table.push(pages.len());
                pages.push(Page { id: pages.len(), owner: Some((sequence, first)) });
            }
        }
        Self { page_size, tables, resident: vec![0..1, 1..pages.len()], pages }
    }

    /// If `is_wanted`, page 0 trades ids with the first page in use.
    pub fn with_page_zero(mut self, is_wanted: bool) -> Self {
        if let Some(&first) = self.tables.iter().flatten().next().filter(|_| is_wanted) {
            let ids = self.pages.iter_mut().map(|page| &mut page.id);
            for id in ids.chain(self.tables.iter_mut().flatten()) {
                *id = if *id == first {
                    0
                } else if *id == 0 {
                    first
                } else {
                    *id
                };
            }
        }
        self
    }

    /// The tables side by side, with a spare column, and how many columns that makes.
    pub fn table(&self, unused_entry: f64) -> Result<(Vec<f64>, usize)> {
        let columns = 1 + self.tables.iter().map(Vec::len).max().unwrap_or(0);
        ensure!(
            self.tables.len() * columns <= 1 << 26,
            "the page table is past the limit of 2^26 entries"
        );
        let entry = |at: usize| {
            self.tables[at / columns].get(at % columns).map_or(unused_entry, |page| *page as f64)
        };
        Ok(((0..self.tables.len() * columns).map(entry).collect(), columns))
    }

    pub fn pool_pages(&self) -> usize {
        self.resident[1].end
    }

    /// The slot that each query token is written to. With `holes`, a quarter of them are -1.
    pub fn slots_of_new_tokens(
        &self,
        new: &Packing,
        lengths: &[Lengths],
        holes: Option<Random>,
    ) -> Vec<f64> {
        let slot = |token: usize| {
            let place = new.place(token, 1).among_keys(lengths);
            let is_skipped = holes.is_some_and(|holes| holes.below(token, 4) == 0);
            if is_skipped { -1.0 } else { self.slot(place.sequence, place.token) as f64 }
        };
        (0..new.tokens()).map(slot).collect()
    }

    pub fn slot(&self, sequence: usize, key: usize) -> usize {
        self.tables[sequence][key / self.page_size] * self.page_size + key % self.page_size
    }
}

/// The number of pages that a sequence shares with the first one. Only cached keys are shared.
fn shared_pages(lengths: &[Lengths], sequence: usize, page_size: usize, prefix: usize) -> usize {
    let shareable = |lengths: Lengths| prefix.min(lengths.k.saturating_sub(lengths.q)) / page_size;
    if sequence == 0 { 0 } else { shareable(lengths[0]).min(shareable(lengths[sequence])) }
}
