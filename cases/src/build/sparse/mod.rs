//! Inputs of the operations of sparse latent attention.

pub mod attention;
pub mod codec;
pub mod indexer;
mod latent;
mod layer;
pub mod lists;
pub mod pool;
pub mod topk;

use anyhow::Result;

pub(super) use layer::layer;
pub use layer::layer_steps;

use super::Scene;
use super::rows::Row;
use crate::paging::Paging;
use crate::settings::{Lengths, Settings};

/// The size of a page where the case names none.
const DEFAULT_PAGE_SIZE: usize = 64;

impl Settings {
    /// Tokens for each pooled key.
    fn ratio(&self) -> Result<usize> {
        Ok(self.count("ratio")?.unwrap_or(1))
    }
}

impl Scene<'_> {
    /// The batch with one key for every `ratio` tokens.
    fn pooled_lengths(&self, ratio: usize) -> Vec<Lengths> {
        self.lengths.iter().map(|lengths| Lengths { q: 0, k: lengths.k / ratio }).collect()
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
