//! Inputs of the operations of sparse latent attention.

pub mod attention;
pub mod codec;
pub mod indexer;
mod latent;
mod layer;
pub mod lists;
pub mod pool;
pub mod topk;

use anyhow::{Context, Result};
use kernproof_reference::{Operation, typed};
use serde::de::DeserializeOwned;

pub(super) use layer::layer;
pub use layer::layer_steps;

use super::Scene;
use crate::paging::Paging;
use crate::settings::{Lengths, Settings};

/// The size of a page where the case names none.
const DEFAULT_PAGE_SIZE: usize = 64;

/// One query.
#[derive(Clone, Copy)]
struct Row {
    sequence: usize,
    /// Its index among the sequence's queries.
    token: usize,
    /// The tokens that it sees, its own included. 0 for a padding row.
    length: usize,
}

impl Settings {
    /// The parameters of `op`, typed.
    fn of<T: DeserializeOwned>(&self, op: &str) -> Result<T> {
        typed::decode(self.params_of(Operation::named(op)?)).context("parameters")
    }

    fn required(&self, name: &str) -> Result<usize> {
        self.count(name)?.with_context(|| format!("parameter `{name}` is missing"))
    }

    /// Tokens for each pooled key.
    fn ratio(&self) -> Result<usize> {
        Ok(self.count("ratio")?.unwrap_or(1))
    }
}

impl Scene<'_> {
    fn rows(&self) -> Result<Vec<Row>> {
        let packing = self.packing(|lengths| lengths.q)?;
        let row = |at: usize| {
            let place = packing.place(at, 1);
            let length = (self.live[place.sequence] + place.token + 1)
                .saturating_sub(self.lengths[place.sequence].q);
            Row { sequence: place.sequence, token: place.token, length }
        };
        Ok((0..packing.tokens()).map(row).collect())
    }

    /// The batch with one key for every `ratio` tokens.
    fn pooled_lengths(&self, ratio: usize) -> Vec<Lengths> {
        self.lengths.iter().map(|lengths| Lengths { q: 0, k: lengths.k / ratio }).collect()
    }

    /// Shuffled pages, `pitch` elements apart.
    fn shuffled_pages(
        &self,
        name: &str,
        lengths: &[Lengths],
        page_size: usize,
        pitch: usize,
    ) -> Paging {
        let far_page = self.settings.pool_elements_log2.map(|bits| (1 << bits) / pitch.max(1));
        Paging::new(lengths, page_size, 0, far_page, self.random.named(name).named("pages"))
    }

    /// A number for each row, unless an earlier step left a tensor of this name.
    fn per_row(
        &mut self,
        name: &'static str,
        rows: &[Row],
        value: impl Fn(&Row) -> f64 + Sync,
    ) -> Result<&'static str> {
        self.generate(name, self.settings.index_dtype, &[rows.len()], |_, _, values| {
            values.iter_mut().zip(rows).for_each(|(x, row)| *x = value(row));
        })
    }

    /// Adds `page_table` and, unless each row is a request of its own, `row_request`. With `holes`,
    /// some pages are missing, and with `limit` some of those lie past the cache.
    fn request_tables(
        &mut self,
        paging: &Paging,
        rows: &[Row],
        limit: Option<usize>,
    ) -> Result<Vec<&'static str>> {
        let ((table, columns), holes) = (paging.table(self.unused_entry())?, self.settings.holes);
        let shape = [paging.tables.len(), columns];
        let mut names = vec![self.generate(
            "page_table",
            self.settings.index_dtype,
            &shape,
            |random, request, pages| {
                for (column, page) in pages.iter_mut().enumerate() {
                    *page = match (holes, random.below(column, 12), limit) {
                        (true, 0, _) => -1.0,
                        (true, 1, Some(pages)) => (pages + column % 2) as f64,
                        _ => table[request * columns + column],
                    };
                }
            },
        )?];
        if self.settings.replays > 0 || self.lengths.iter().any(|lengths| lengths.q != 1) {
            let request = |row: &Row| if row.length == 0 { -1.0 } else { row.sequence as f64 };
            names.push(self.per_row("row_request", rows, request)?);
        }
        Ok(names)
    }
}
