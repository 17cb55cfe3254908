//! The parts of reported faults that are too long for an edit. A panic stands for an illegal address.

use kernproof_reference::Tensor;
use kernproof_reference::mla::{CacheFormat, Page};
use kernproof_reference::ops::attention::{Problem, Sequence};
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
