//! The parts of the faults U1 to U20 that are too long for an edit.

use kernproof_reference::ops::attention::{Problem, Sequence};
use kernproof_reference::ops::fp8::quantize::{self, Granularity};
use kernproof_reference::{DType, Tensor};
use ndarray::{Array2, s};

/// The units of an H100, each of which takes one tile at a time in a persistent kernel.
const UNITS: usize = 132;

fn is_paged_decode(problem: &Problem) -> bool {
    problem.pages.is_some() && problem.sequences.iter().all(|one| one.queries.len() == 1)
}

/// U1: an f32 prefill keeps only as many rows as the window has keys.
pub fn is_past_the_window(problem: &Problem, sequence: &Sequence, query: usize) -> bool {
    let settings = &problem.settings;
    problem.q.dtype() == DType::F32
        && settings.causal
        && sequence.queries.len() == sequence.keys
        && (0..query as i64).contains(&settings.window_left)
}

/// U5. The report names no cause, so this is its whole configuration but for the head size.
pub fn is_two_sided_window_on_long_pages(problem: &Problem, sequence: &Sequence) -> bool {
    let settings = &problem.settings;
    problem.pages.is_some()
        && problem.k.dtype() == DType::F16
        && !settings.causal
        && settings.window_left.min(settings.window_right) >= 0
        && sequence.queries.len() > 1
        && sequence.keys >= 16384
}

/// U6: requests write each other's rows.
pub fn with_clobbered_rows(problem: &Problem, mut values: Vec<f32>) -> Vec<f32> {
    let page = problem.pages.map_or(1, |pages| pages.size);
    let pages = |sequence: &Sequence| sequence.keys.div_ceil(page);
    if is_paged_decode(problem)
        && ![64, 128, 256, 512].contains(&problem.head_size)
        && problem.sequences.iter().any(|one| pages(one) != pages(&problem.sequences[0]))
    {
        values.rotate_left(problem.q_heads * problem.v_head_size);
    }
    values
}

/// U7: the rows of a sequence are counted head by head, and the remainder is taken for the head.
pub fn row_among_heads(problem: &Problem, sequence: &Sequence, index: usize) -> usize {
    let (query, head) = (index / problem.q_heads - sequence.queries.start, index % problem.q_heads);
    (head * sequence.queries.len() + query) % problem.q_heads
}

/// U9: a -1 that stands before a live entry reads the last slot.
pub fn with_gaps_read(mut entries: Vec<f64>, slots: usize) -> Vec<f64> {
    let live = entries.iter().rposition(|entry| *entry >= 0.0).unwrap_or(0);
    entries[..live].iter_mut().filter(|entry| **entry == -1.0).for_each(|entry| {
        *entry = slots as f64 - 1.0;
    });
    entries
}

/// U10: chunks of 16 entries are skipped once they start past the row's position. That is at
/// least its largest index.
pub fn with_late_chunks_skipped(mut entries: Vec<f64>) -> Vec<f64> {
    let position = entries.iter().fold(0.0, |largest, entry| entry.max(largest)) as usize;
    entries.truncate((position / 16 + 1) * 16);
    entries
}

/// U13.
pub fn extends_a_paged_prefix(problem: &Problem, sequence: &Sequence) -> bool {
    problem.pages.is_some()
        && problem.settings.causal
        && (2..sequence.keys).contains(&sequence.queries.len())
}

/// U14.
pub fn decodes_without_keys(problem: &Problem, sequence: &Sequence) -> bool {
    sequence.keys == 0 && problem.sinks.is_none() && is_paged_decode(problem)
}

/// U15: where one over the scale is past f16's range, every value of the group saturates.
pub fn saturate_small_groups(
    codes: &mut Array2<f32>,
    x: Tensor,
    settings: &quantize::Params,
    scales: &[f32],
) {
    let is_triggered = x.dtype() == DType::F16
        && settings.pow2_scale
        && settings.granularity == Some(Granularity::Group);
    if !is_triggered || codes.is_empty() {
        return;
    }
    let groups = codes.ncols().div_ceil(settings.group_size);
    for ((row, column), code) in codes.indexed_iter_mut().filter(|(_, code)| **code != 0.0) {
        let scale = scales.get(row * groups + column / settings.group_size);
        if scale.is_some_and(|scale| scale.recip() > 65504.0) {
            *code = settings.largest().copysign(*code);
        }
    }
}

/// U17: the later tiles of a unit repeat what the first tile of all computes.
pub fn with_stale_tiles(mut y: Array2<f32>) -> Array2<f32> {
    let (rows, columns) = y.dim();
    let (first, across) =
        (y.slice(s![..rows.min(128), ..columns.min(128)]).to_owned(), columns.div_ceil(128));
    for ((row, column), value) in y.indexed_iter_mut() {
        if row / 128 * across + column / 128 >= UNITS {
            *value = first[(row % 128, column % 128)];
        }
    }
    y
}

/// U3: two bf16 logits are read as one f32, whose value is that of the second.
pub fn read_in_pairs(logits: Array2<f32>, is_triggered: bool) -> Array2<f32> {
    if !is_triggered {
        return logits;
    }
    let (flat, width) = (Vec::from_iter(logits.iter().copied()), logits.ncols());
    Array2::from_shape_fn(logits.dim(), |(row, expert)| {
        flat.get(2 * (row * width + expert) + 1).copied().unwrap_or(0.0)
    })
}
