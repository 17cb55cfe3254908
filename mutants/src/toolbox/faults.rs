//! The parts of reported faults that are too long for an edit. A panic stands for an illegal address.

use std::ops::Range;

use kernproof_reference::mla::{CacheFormat, Page};
use kernproof_reference::ops::attention::{Problem, Sequence};
use kernproof_reference::{DType, Tensor};
use ndarray::Array2;

/// F4.
pub fn has_equal_maxima(problem: &Problem) -> bool {
    let most = |length: fn(&Sequence) -> usize| problem.sequences.iter().map(length).max();
    most(|sequence| sequence.queries.len()) == most(|sequence| sequence.keys)
}

/// F10, F11.
pub fn in_32_bits(index: usize, stride: usize) -> usize {
    usize::try_from((index * stride) as i32).expect("illegal address") / stride
}

/// F10: the row that is read in place of one of a paged cache.
pub fn paged_row_in_32_bits(cache: Tensor, row: usize) -> usize {
    let [_, a, b, _] = *cache.shape() else { return row };
    in_32_bits(row / (a * b), cache.view.strides[0]) * a * b + row % (a * b)
}

/// F15: zero times the slots after the last key joins that key's V.
pub fn with_rest_of_page(
    problem: &Problem,
    sequence: &Sequence,
    kv_head: usize,
    mut v: Array2<f32>,
) -> Array2<f32> {
    let (page, last) = (problem.pages.map_or(1, |pages| pages.size), v.nrows() - 1);
    for key in sequence.keys..sequence.keys.next_multiple_of(page) {
        let unused = problem.v.row(problem.kv_row(sequence, key, kv_head));
        v.row_mut(last).iter_mut().zip(unused).for_each(|(x, unused)| *x += 0.0 * unused as f32);
    }
    v
}

/// F18: the rows and values of the heads that some work item computes.
pub fn permuted_heads(
    problem: &Problem,
    rows: Vec<usize>,
    values: Vec<f32>,
) -> (Vec<usize>, Vec<f32>) {
    let (heads, group) = (problem.q_heads, problem.group());
    let is_computed =
        |row: usize| (0..heads).any(|item| item % group * group + item / group == row % heads);
    let kept =
        rows.iter().zip(values.chunks(problem.v_head_size)).filter(|(row, _)| is_computed(**row));
    (
        kept.clone().map(|(row, _)| *row).collect(),
        kept.flat_map(|(_, values)| values).copied().collect(),
    )
}

/// F21: transposes each tile of 4 tokens by 4 scales.
pub fn swizzle_scales(page: &Page, bytes: &mut [u8]) {
    let (layout, [_, scales, _]) = (page.format.layout(), page.planes());
    let rows = if page.format == CacheFormat::V41Fp4 { page.size / 4 * 4 } else { 0 };
    let at = |row: usize, group: usize| scales.start + row * scales.pitch + group;
    for (row, group) in
        (0..rows).flat_map(|row| (0..layout.coded / layout.group).map(move |group| (row, group)))
    {
        if row % 4 < group % 4 {
            bytes.swap(at(row, group), at(row / 4 * 4 + group % 4, group / 4 * 4 + row % 4));
        }
    }
}

/// F31: of the scores that share their high bits with the k-th best, only the first 4,096 stay.
pub fn with_full_bucket(mut scores: Vec<f32>, k: usize) -> Vec<f32> {
    let mut sorted = scores.clone();
    sorted.sort_by(|a, b| b.total_cmp(a));
    let bucket = sorted.get(k - 1).map(|score| score.to_bits() >> 16);
    let members = scores.iter_mut().filter(|score| Some(score.to_bits() >> 16) == bucket);
    members.skip(4096).for_each(|score| *score = f32::NEG_INFINITY);
    scores
}

/// F36: of the codes that share a 32-bit word, only the first is written.
pub fn racing(
    codes: impl Iterator<Item = u8>,
    bits: usize,
    races: bool,
) -> impl Iterator<Item = u8> {
    codes
        .enumerate()
        .map(move |(at, code)| if races && bits < 8 && at * bits % 32 >= bits { 0 } else { code })
}

/// F41. Its kernel takes a dense batch, whose sequences have one length.
pub fn is_long_grouped_decode(problem: &Problem) -> bool {
    let keys = problem.sequences[0].keys;
    problem.group() > 1
        && keys >= 8192
        && problem.sequences.iter().all(|one| one.queries.len() == 1 && one.keys == keys)
}

/// F42: the sum is cut in the middle, and the second half counts its blocks from there.
pub fn split_in_half(pieces: Vec<Range<usize>>, tokens: usize) -> Vec<Range<usize>> {
    let depth = pieces.last().map_or(0, |last| last.end);
    let are_blocks = pieces.iter().all(|piece| piece.len() == 128);
    if tokens > 8 || !are_blocks || pieces.len() < 3 || pieces.len().is_multiple_of(2) {
        return pieces;
    }
    let blocks =
        |half: Range<usize>| half.clone().step_by(128).map(move |at| at..half.end.min(at + 128));
    blocks(0..depth / 2).chain(blocks(depth / 2..depth)).collect()
}

/// F45: each request after the first gets partial results that are not its own.
pub fn with_tile_steps(problem: &Problem, mut values: Vec<f32>) -> Vec<f32> {
    let drafts = problem.sequences[0].queries.len();
    let is_triggered = problem.head_size == 512
        && (2..=8).contains(&drafts)
        && problem.sequences.iter().all(|one| one.queries.len() == drafts && one.keys > 512);
    let token = problem.q_heads * problem.v_head_size;
    if is_triggered && problem.sequences.len() > 1 {
        values[drafts * token..].rotate_left(token);
    }
    values
}

/// F46: a score is infinite if one of its scaled terms is past f16's range.
pub fn overflow_terms(
    problem: &Problem,
    q: &Array2<f32>,
    k: &Array2<f32>,
    scores: &mut Array2<f32>,
) {
    let largest = |x: &Array2<f32>| x.fold(0.0, |top, x| x.abs().max(top));
    let limit = 65504.0 / problem.scale.abs() as f32;
    if problem.k.dtype() != DType::F16 || largest(q) * largest(k) <= limit {
        return;
    }
    for ((row, key), score) in scores.indexed_iter_mut() {
        let terms = &q.row(row) * &k.row(key);
        *score += terms
            .iter()
            .filter(|term| term.abs() > limit)
            .map(|term| term * f32::INFINITY)
            .sum::<f32>();
    }
}
