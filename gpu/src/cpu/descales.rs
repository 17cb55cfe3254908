//! Reads and writes values whose scales are tensors.

use std::ops::Range;

use kernproof_reference::ops::attention::{Problem, Sequence};
use kernproof_reference::ops::cache_write::{self, LEAST_SCALE, Side};
use kernproof_reference::ops::descales::{Descale, DescaleLayout};
use kernproof_reference::ops::pages::{KvLayout, Pages};
use kernproof_reference::{DType, Format};
use ndarray::Array2;

use super::{Written, nvfp4};

/// Applies `q_descale` to these rows of Q, which count tokens and heads.
pub fn scale_queries(
    problem: &Problem,
    sequence: &Sequence,
    rows: impl Iterator<Item = usize>,
    q: &mut Array2<f32>,
) {
    let Some(descale) = &problem.descales[0] else { return };
    for (row, mut values) in rows.zip(q.rows_mut()) {
        let kv_head = row % problem.q_heads / problem.group();
        let scales = scales_of_row(problem, descale, sequence, kv_head, row);
        scale_groups(values.iter_mut(), &scales);
    }
}

/// The real values of stored keys or values.
pub fn dequantized(
    problem: &Problem,
    descale: Option<Descale>,
    (sequence, kv_head, keys): (&Sequence, usize, Range<usize>),
    stored: Array2<f32>,
) -> Array2<f32> {
    let Some(descale) = descale else { return stored };
    let mut real = if descale.tensor.dtype() == DType::E4M3 { unpacked(&stored) } else { stored };
    for (key, mut values) in keys.zip(real.rows_mut()) {
        let row = problem.kv_row(sequence, key, kv_head);
        scale_groups(values.iter_mut(), &scales_of_row(problem, &descale, sequence, kv_head, row));
    }
    real
}

fn unpacked(bytes: &Array2<f32>) -> Array2<f32> {
    Array2::from_shape_fn((bytes.nrows(), 2 * bytes.ncols()), |(row, channel)| {
        let byte = bytes[[row, channel / 2]] as u16;
        Format::E2M1.decode([byte & 0xF, byte >> 4][channel % 2]) as f32
    })
}

fn scales_of_row(
    problem: &Problem,
    descale: &Descale,
    sequence: &Sequence,
    kv_head: usize,
    row: usize,
) -> Vec<f32> {
    let tensor = descale.tensor;
    let Some(groups) = descale.groups else {
        return vec![
            tensor.get(sequence.number % tensor.shape()[0] * problem.kv_heads + kv_head) as f32
        ];
    };
    (0..groups)
        .map(|group| tensor.get(element(descale, problem.pages, row, group)) as f32)
        .collect()
}

fn scale_groups<'a>(values: impl ExactSizeIterator<Item = &'a mut f32>, scales: &[f32]) {
    let size = values.len() / scales.len();
    values.enumerate().for_each(|(channel, x)| *x *= scales[channel / size]);
}

/// Where the scale of one group of a row lies.
fn element(descale: &Descale, pages: Option<Pages>, row: usize, group: usize) -> usize {
    let groups = descale.tensor.view.width();
    let Some(pages) = pages.filter(|_| descale.layout == DescaleLayout::Trtllm) else {
        return row * groups + group;
    };
    let rows_per_token = if pages.layout == KvLayout::Nhd { pages.heads } else { 1 };
    let phase = row / rows_per_token % 4;
    let number = 4 * group + phase;
    (row - phase * rows_per_token + number / groups * rows_per_token) * groups + number % groups
}

/// Quantizes the new tokens of K or V, and stores their codes and scales.
pub fn write(problem: &cache_write::Problem, side: &Side, descale: &Descale) -> [Written; 2] {
    let (pages, width) = (problem.pages, side.new.view.width());
    let (mut rows, mut codes, mut scales) = (Vec::new(), Vec::new(), Vec::new());
    for (token, slot) in &problem.writes {
        for head in 0..pages.heads {
            let mut x = vec![0.0; width];
            side.new.read_f32((token * pages.heads + head) * width, &mut x);
            let row = pages.row(*slot, head);
            rows.push(row);
            for (group, x) in x.chunks(width / descale.tensor.view.width()).enumerate() {
                let scale = match side.cache.dtype() {
                    DType::U8 => to_nvfp4(x, side.scale.unwrap_or(1.0), &mut codes),
                    _ => to_e4m3(x, &mut codes),
                };
                let mut bytes = vec![0; descale.tensor.dtype().size()];
                descale.tensor.dtype().encode(&[scale], &mut bytes);
                scales.push((element(descale, Some(pages), row, group), bytes));
            }
        }
    }
    [Written::rows(side.cache_name, rows, codes), Written::spans(descale.name, scales)]
}

/// Adds the values of a head's codes, and returns its scale.
fn to_e4m3(x: &[f32], codes: &mut Vec<f32>) -> f32 {
    let scale = (nvfp4::largest(x) / 448.0).max(LEAST_SCALE);
    codes.extend(x.iter().map(|x| (x * (1.0 / scale)).clamp(-448.0, 448.0)));
    scale
}

/// Adds the bytes of a block, and returns its scale.
fn to_nvfp4(x: &[f32], global: f32, bytes: &mut Vec<f32>) -> f32 {
    let scale = nvfp4::e4m3(nvfp4::largest(x) / (6.0 * global));
    let inverse = if scale == 0.0 { 0.0 } else { 1.0 / (scale * global) };
    let code =
        |x: f32| Format::E2M1.encode((x * inverse).clamp(-6.0, 6.0).into()).unwrap_or_default();
    bytes.extend(x.chunks(2).map(|pair| f32::from(code(pair[0]) | code(pair[1]) << 4)));
    scale
}
