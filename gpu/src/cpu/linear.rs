//! FP8 quantizing and products with weights, in f32.

use anyhow::Result;
use kernproof_reference::ops::fp8::fused::Ending;
use kernproof_reference::ops::fp8::gemm;
use kernproof_reference::ops::fp8::gemm::Fp8BlockGemm;
use kernproof_reference::ops::fp8::product::{Arithmetic, Weights};
use kernproof_reference::ops::fp8::quantize::{self, Apply, Cells, Fp8Quantize};
use kernproof_reference::{Inputs, Op, Params};
use ndarray::{Array1, Array2, Axis, concatenate, s};
use rayon::prelude::*;

use super::softmax::round;
use super::{Implementation, Written, flat, matrix, require_affordable, values};
use crate::strict_precision;

const TILE_ROWS: usize = 64;

/// Values or codes, with a scale for each group of a row if they are codes.
pub struct Operand {
    pub values: Array2<f32>,
    pub scales: Option<Array2<f32>>,
}

pub const FP8_QUANTIZE: Implementation =
    Implementation { op: Fp8Quantize::NAME, run: quantize, precision: strict_precision };

fn quantize(params: &Params, inputs: &Inputs) -> Result<Vec<Written>> {
    let quantize::Problem { settings, x, scale, cell, scale_shape } =
        Fp8Quantize::problem(params, inputs)?;
    let (mut q, cells) = (matrix(x, 0..x.view.rows()), Cells { scale, cell, scale_shape });
    let scales = quantize_matrix(&mut q, &settings, &cells);
    Ok(codes_and_scales(q, scales))
}

/// The outputs of a row-wise operation whose result is `y`.
pub fn finish_rows(ending: &Ending, y: Vec<f32>) -> Result<Vec<Written>> {
    let Some((settings, cells)) = &ending.quantizer else {
        return Ok(vec![Written::whole("y", y)]);
    };
    let mut q = Array2::from_shape_vec(ending.matrix(), y)?;
    let scales = quantize_matrix(&mut q, settings, cells);
    Ok(codes_and_scales(q, scales))
}

fn codes_and_scales(q: Array2<f32>, scales: Vec<f32>) -> Vec<Written> {
    vec![Written::whole("q", q.into_iter().collect()), Written::whole("scale", scales)]
}

/// Turns `q` into codes, and gives their scales.
fn quantize_matrix(q: &mut Array2<f32>, settings: &quantize::Params, cells: &Cells) -> Vec<f32> {
    let given = cells.scale.map(values).unwrap_or_default();
    let mut scales = quantize_cells(q, settings, cells.cell, cells.scale.map(|_| &given[..]));
    // A tensor without rows still has its one scale.
    let empty = given.first().copied().unwrap_or(scale_of(settings, 0.0));
    scales.resize(cells.scale_shape.iter().product(), empty);
    scales
}

fn scale_of(settings: &quantize::Params, amax: f32) -> f32 {
    let amax = settings.amax_limit.map_or(amax, |limit| amax.min(limit as f32));
    let scale = (amax.max(settings.eps as f32) / settings.largest()).max(settings.min_scale as f32);
    if settings.pow2_scale { f64::from(scale).log2().ceil().exp2() as f32 } else { scale }
}

/// Replaces the values by those of their codes, and returns the scales.
pub fn quantize_cells(
    x: &mut Array2<f32>,
    settings: &quantize::Params,
    [rows, columns]: [usize; 2],
    given: Option<&[f32]>,
) -> Vec<f32> {
    let (mut scales, format, largest) = (Vec::new(), settings.format, settings.largest());
    for mut band in x.axis_chunks_iter_mut(Axis(0), rows) {
        for mut cell in band.axis_chunks_iter_mut(Axis(1), columns) {
            let scale = given.map_or_else(
                || scale_of(settings, cell.fold(0.0, |amax, x| x.abs().max(amax))),
                |given| given[scales.len()],
            );
            cell.mapv_inplace(|x| {
                let scaled = match settings.apply {
                    _ if scale == 0.0 => 0.0,
                    Apply::Divide => x / scale,
                    Apply::Reciprocal => x * (1.0 / scale),
                };
                format
                    .encode(scaled.clamp(-largest, largest).into())
                    .map_or(f32::NAN, |code| format.decode(code) as f32)
            });
            scales.push(scale);
        }
    }
    scales
}

pub const FP8_BLOCK_GEMM: Implementation =
    Implementation { op: Fp8BlockGemm::NAME, run: gemm, precision: strict_precision };

fn gemm(params: &Params, inputs: &Inputs) -> Result<Vec<Written>> {
    let gemm::Problem { settings, a, a_scale, weights, bias, tokens } =
        Fp8BlockGemm::problem(params, inputs)?;
    require_affordable(tokens as f64 * weights.w.view.count() as f64)?;
    let a = Operand {
        values: matrix(a, 0..tokens),
        scales: a_scale.map(|scale| matrix(scale, 0..tokens)),
    };
    let mut y = multiply(&a, &weights, 0, usize::MAX)?;
    if let Some(bias) = bias {
        round(settings.out_dtype, flat(&mut y));
        y += &Array1::from(values(bias));
    }
    Ok(vec![Written::whole("y", y.into_iter().collect())])
}

/// Sums at most `tile_depth` terms at a time.
pub fn multiply(
    a: &Operand,
    weights: &Weights,
    expert: usize,
    tile_depth: usize,
) -> Result<Array2<f32>> {
    let pieces = |stretch: std::ops::Range<usize>| {
        stretch
            .clone()
            .step_by(tile_depth)
            .map(move |start| start..stretch.end.min(start.saturating_add(tile_depth)))
    };
    let pieces = Vec::from_iter(weights.stretches().into_iter().flat_map(pieces));
    let tile = |first: usize| {
        let rows = first..weights.rows().min(first + TILE_ROWS);
        let w = matrix(weights.w, rows.clone().map(|row| expert * weights.rows() + row));
        let scales = weights
            .scale
            .map(|scale| matrix(scale, rows.clone().map(|row| weights.scale_row(expert, row))));
        let mut sums = Array2::zeros((a.values.nrows(), rows.len()));
        for piece in &pieces {
            let (columns, block) = (s![.., piece.clone()], piece.start / weights.block[1]);
            let (tokens, w) = (a.values.slice(columns), w.slice(columns));
            sums += &match (weights.arithmetic, &scales, &a.scales) {
                (Arithmetic::W8a16(dtype), Some(scales), _) => {
                    let scales =
                        scales.column(block).mapv(|scale| dtype.round(scale.into()) as f32);
                    let mut widened = Array2::from_shape_fn(w.dim(), |at| w[at] * scales[at.0]);
                    round(dtype, flat(&mut widened));
                    tokens.dot(&widened.t())
                }
                (_, Some(scales), Some(own)) => {
                    tokens.dot(&w.t())
                        * own.column(block).insert_axis(Axis(1))
                        * scales.column(block)
                }
                _ => tokens.dot(&w.t()),
            };
        }
        sums
    };
    let tiles: Vec<Array2<f32>> =
        (0..weights.rows()).into_par_iter().step_by(TILE_ROWS).map(tile).collect();
    Ok(concatenate(Axis(1), &Vec::from_iter(tiles.iter().map(|tile| tile.view())))?
        .as_standard_layout()
        .into_owned())
}
