//! For operations that take each query as a row of its own, with its own length.

use anyhow::Result;

use super::Scene;
use crate::paging::Paging;
use crate::settings::Lengths;

/// One query.
#[derive(Clone, Copy)]
pub(super) struct Row {
    pub sequence: usize,
    /// Its index among the sequence's queries.
    pub token: usize,
    /// The tokens that it sees, its own included. 0 for a padding row.
    pub length: usize,
}

impl Scene<'_> {
    pub(super) fn rows(&self) -> Result<Vec<Row>> {
        let packing = self.packing(|lengths| lengths.q)?;
        let row = |at: usize| {
            let place = packing.place(at, 1);
            let length = (self.live[place.sequence] + place.token + 1)
                .saturating_sub(self.lengths[place.sequence].q);
            Row { sequence: place.sequence, token: place.token, length }
        };
        Ok((0..packing.tokens()).map(row).collect())
    }

    /// Shuffled pages, `pitch` elements apart.
    pub(super) fn shuffled_pages(
        &self,
        name: &str,
        lengths: &[Lengths],
        page_size: usize,
        pitch: usize,
    ) -> Paging {
        let far_page = self.settings.pool_elements_log2.map(|bits| (1 << bits) / pitch.max(1));
        Paging::new(lengths, page_size, 0, far_page, self.random.named(name).named("pages"))
            .with_page_zero(self.settings.page_zero)
    }

    /// A number for each row, unless an earlier step left a tensor of this name.
    pub(super) fn per_row(
        &mut self,
        name: &'static str,
        rows: &[Row],
        value: impl Fn(&Row) -> f64 + Sync,
    ) -> Result<&'static str> {
        self.generate(name, self.settings.index_dtype, &[rows.len()], |_, _, values| {
            values.iter_mut().zip(rows).for_each(|(x, row)| *x = value(row));
        })
    }
}
