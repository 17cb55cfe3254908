//! How B12X splits a sparse decode, and the scratch that takes.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::error::require;
use crate::params::{required, within};
use crate::planners::Planner;

const CHUNK_SIZES: [u64; 3] = [12, 64, 1024];
const MOST_CHUNKS: i64 = 256;
/// Batches up to this size are decodes, whatever capacity is given.
const DECODE_ROWS: u64 = 256;
const REGION_ALIGNMENT: u128 = 1024;
/// Four such counts multiply without overflow in 128 bits.
const LARGEST: u64 = 1 << 30;

#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SplitPlan {
    /// Required. The number of query rows. 0 counts as 1.
    pub rows: Option<i64>,
    /// Required. The total number of entries in the main and the extra list of keys. 0 counts as 1.
    pub width: Option<i64>,
    /// The most chunks for a row, clamped to 1 to 256.
    pub max_chunks: i64,
    /// Batches up to this size, or 256, count as decodes.
    pub decode_row_capacity: Option<i64>,
}

#[derive(Serialize, JsonSchema)]
pub struct Chunks {
    pub chunk_size: u64,
    pub num_chunks: u64,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ScratchPlan {
    /// Required. Query heads.
    pub heads: Option<u64>,
    /// Required. Query rows.
    pub rows: Option<u64>,
    /// Required. The total number of entries in the main and the extra list of keys.
    pub width: Option<u64>,
    /// The number of entries of `width` that are mapped through a page table. Null is `width`.
    pub indexed_width: Option<u64>,
    /// Partial results for each row.
    pub chunks_per_row: u64,
    /// The least number of partial results to reserve memory for.
    pub max_q_chunks: u64,
    /// Channels of an output.
    pub v_dim: u64,
}

#[derive(Serialize, JsonSchema)]
pub struct Regions {
    pub q_chunks: u64,
    /// Where each region starts: the partial outputs, partial LSE, final LSE, chunk size, chunk
    /// count, scale and mapped indices.
    pub offsets: [u64; 7],
    pub bytes: u64,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct ScratchEnvelope {
    /// Required. Query heads.
    heads: Option<u64>,
    /// Required. The largest batch, in query rows.
    max_rows: Option<u64>,
    /// Required. The total number of entries in the main and the extra list of keys.
    width: Option<u64>,
    /// The number of entries of `width` that are mapped through a page table. Null is `width`.
    indexed_width: Option<u64>,
    /// The most chunks for a row. Null is one for every 64 entries.
    max_chunks: Option<i64>,
    /// Batches up to this size, or 256, count as decodes.
    decode_row_capacity: Option<i64>,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Reservation {
    max_q_chunks: u64,
    /// The least batch that needs `max_q_chunks`.
    worst_rows: u64,
    bytes: u64,
}

impl Default for SplitPlan {
    fn default() -> Self {
        Self { rows: None, width: None, max_chunks: MOST_CHUNKS, decode_row_capacity: None }
    }
}

impl Default for ScratchPlan {
    fn default() -> Self {
        let [heads, rows, width, indexed_width] = [None; 4];
        Self { heads, rows, width, indexed_width, chunks_per_row: 64, max_q_chunks: 0, v_dim: 512 }
    }
}

fn count(name: &str, value: Option<u64>) -> Result<u64> {
    within(name, required(name, value)?, 1..=LARGEST)
}

impl SplitPlan {
    /// The largest batch that may take small chunks.
    fn decode_rows(&self) -> Result<u64> {
        let capacity =
            within("decode_row_capacity", self.decode_row_capacity.unwrap_or(1), 1..=i64::MAX)?;
        Ok(DECODE_ROWS.max(capacity as u64))
    }

    pub fn plan(&self) -> Result<Chunks> {
        let at_least_1 = |name, value| required(name, value).map(|value: i64| value.max(1) as u64);
        let rows = at_least_1("rows", self.rows)?;
        let width = at_least_1("width", self.width)?;
        let most = self.max_chunks.clamp(1, MOST_CHUNKS) as u64;
        let sizes = if rows <= self.decode_rows()? { &CHUNK_SIZES[..] } else { &CHUNK_SIZES[2..] };
        Ok(match sizes.iter().find(|size| width.div_ceil(**size) <= most) {
            Some(&chunk_size) => Chunks { chunk_size, num_chunks: width.div_ceil(chunk_size) },
            None => Chunks { chunk_size: width.div_ceil(most), num_chunks: most },
        })
    }
}

impl ScratchPlan {
    pub fn plan(&self) -> Result<Regions> {
        let heads = count("heads", self.heads)?;
        let rows = count("rows", self.rows)?;
        let width = count("width", self.width)?;
        let indexed = within("indexed_width", self.indexed_width.unwrap_or(width), 0..=width)?;
        let q_chunks =
            self.max_q_chunks.max(rows * count("chunks_per_row", Some(self.chunks_per_row))?);
        let parts = u128::from(q_chunks) * u128::from(heads);
        let v_dim = count("v_dim", Some(self.v_dim))?;
        let words = |count: u64| 4 * u128::from(count);
        let sizes = [
            2 * parts * u128::from(v_dim),
            4 * parts,
            words(rows * heads),
            4,
            4,
            4,
            words(rows * indexed),
        ];
        let mut end = 0;
        let offsets = sizes.map(|size| {
            let start = end;
            end += size.next_multiple_of(REGION_ALIGNMENT);
            start as u64
        });
        require!(end < 1 << 63, "the scratch takes {end} bytes, past the limit of 2^63");
        Ok(Regions { q_chunks, offsets, bytes: end as u64 })
    }
}

impl Planner for SplitPlan {
    const NAME: &str = "split_plan";

    type Answer = Chunks;

    fn answer(&self) -> Result<Chunks> {
        self.plan()
    }
}

impl Planner for ScratchPlan {
    const NAME: &str = "scratch_plan";

    type Answer = Regions;

    fn answer(&self) -> Result<Regions> {
        self.plan()
    }
}

impl ScratchEnvelope {
    fn split(&self, rows: u64) -> Result<SplitPlan> {
        let width = count("width", self.width)?;
        let max_chunks = self.max_chunks.unwrap_or(width.div_ceil(64) as i64);
        let decode_row_capacity = self.decode_row_capacity;
        Ok(SplitPlan {
            rows: Some(rows as i64),
            width: Some(width as i64),
            max_chunks,
            decode_row_capacity,
        })
    }

    fn scratch(&self, rows: u64, max_q_chunks: u64) -> Result<Regions> {
        let Self { heads, width, indexed_width, .. } = *self;
        let chunks_per_row = self.split(rows)?.plan()?.num_chunks;
        ScratchPlan {
            heads,
            rows: Some(rows),
            width,
            indexed_width,
            chunks_per_row,
            max_q_chunks,
            ..ScratchPlan::default()
        }
        .plan()
    }
}

impl Planner for ScratchEnvelope {
    const NAME: &str = "scratch_envelope";

    type Answer = Reservation;

    fn answer(&self) -> Result<Reservation> {
        let max_rows = count("max_rows", self.max_rows)?;
        // The need grows with the batch, but drops once, where decodes end.
        let last_decode = max_rows.min(self.split(max_rows)?.decode_rows()?);
        let need = |rows: u64| Ok(rows * self.split(rows)?.plan()?.num_chunks);
        let worst_rows = if need(last_decode)? >= need(max_rows)? { last_decode } else { max_rows };
        let max_q_chunks = need(worst_rows)?;
        Ok(Reservation {
            max_q_chunks,
            worst_rows,
            bytes: self.scratch(max_rows, max_q_chunks)?.bytes,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::option;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Config::default() })]

        #[test]
        fn the_envelope_covers_every_smaller_batch_and_no_more(
            heads in 1..129_u64,
            max_rows in 1..3000_u64,
            width in 1..20_000_u64,
            max_chunks in option::of(0..300_i64),
            decode_row_capacity in option::of(1..1200_i64),
        ) {
            let heads = Some(heads);
            let width = Some(width);
            let envelope = ScratchEnvelope { heads, max_rows: Some(max_rows), width, indexed_width: None, max_chunks, decode_row_capacity };
            let reserved = envelope.answer().unwrap();
            let plans: Vec<Regions> = (1..=max_rows).map(|rows| envelope.scratch(rows, 0).unwrap()).collect();
            prop_assert!(plans.iter().all(|plan| plan.bytes <= reserved.bytes));
            prop_assert_eq!(plans.iter().map(|plan| plan.q_chunks).max(), Some(reserved.max_q_chunks));
            let first_worst = plans.iter().position(|plan| plan.q_chunks == reserved.max_q_chunks);
            prop_assert_eq!(first_worst, Some(reserved.worst_rows as usize - 1));
        }

        #[test]
        fn the_chunks_cover_the_list(rows in -2..600_i64, width in 1..400_000_i64, max_chunks in -1..300_i64) {
            let split = SplitPlan { rows: Some(rows), width: Some(width), max_chunks, decode_row_capacity: None };
            let Chunks { chunk_size, num_chunks } = split.plan().unwrap();
            prop_assert!(chunk_size * num_chunks >= width as u64 && num_chunks as i64 <= max_chunks.clamp(1, 256));
        }
    }
}
