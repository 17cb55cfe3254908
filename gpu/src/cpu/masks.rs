//! The spans, the chunks and the mask of `attention`.

use std::ops::Range;

use kernproof_reference::ops::attention::{MaskKeys, Problem, Sequence};

/// Changes the keys that `causal` and the windows leave to a position.
pub fn with_spans_and_chunks(
    problem: &Problem,
    sequence: &Sequence,
    position: i64,
    keys: Range<i64>,
) -> Range<i64> {
    let Range { mut start, mut end } = keys;
    let ahead = u32::try_from(problem.settings.window_right).unwrap_or(u32::MAX);
    for span in sequence.spans.iter().filter(|span| span.contains(&position)) {
        end = end.max(span.end.min(position + i64::from(ahead) + 1).min(sequence.keys as i64));
    }
    let size = problem.settings.chunk_size as i64;
    if let Some(chunk) = position.checked_div_euclid(size) {
        (start, end) = (start.max(chunk * size), end.min(chunk * size + size));
    }
    start..end
}

/// Applies the mask to the scores of a tile. `row` counts tokens and heads.
pub fn apply(
    problem: &Problem,
    sequence: &Sequence,
    row: usize,
    first_key: i64,
    scores: &mut [f32],
) {
    let Some(mask) = problem.mask else { return };
    let [block_rows, block_keys] = problem.settings.mask_block;
    let &[_, heads, rows, columns] = mask.tensor.shape() else { return };
    let (query, head) = (row / problem.q_heads - sequence.queries.start, row % problem.q_heads);
    let plane = sequence.number / mask.sharers * heads + head / mask.readers;
    let start = (plane * rows + query / block_rows % rows) * columns;
    let prefix = match problem.settings.mask_keys {
        MaskKeys::All => 0,
        MaskKeys::Newest => sequence.keys - sequence.queries.len(),
    };
    for (key, score) in (first_key as usize..).zip(scores) {
        let Some(column) = key.checked_sub(prefix) else { continue };
        let entry = mask.tensor.get(start + column / block_keys) as f32;
        *score = match mask.tensor.dtype().is_float() {
            true => *score + entry,
            false if entry == 0.0 => f32::NEG_INFINITY,
            false => *score,
        };
    }
}
