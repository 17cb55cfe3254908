//! NVFP4 in f32, with E2M1 as a ladder of thresholds; and the operation `nvfp4_qdq`.

use anyhow::Result;
use kernproof_reference::nvfp4::{Recipe, UNIT_AMAX};
use kernproof_reference::ops::nvfp4_qdq::{Nvfp4Qdq, Problem};
use kernproof_reference::{DType, Inputs, Op, Params};

use super::{Implementation, Written};
use crate::strict_precision;

pub fn e4m3(x: f32) -> f32 {
    DType::E4M3.round(x.min(448.0).into()) as f32
}

fn e2m1(x: f32) -> f32 {
    let size = x.abs();
    let passed =
        [size > 0.25, size >= 0.75, size > 1.25, size >= 1.75, size > 2.5, size >= 3.5, size > 5.0];
    [0.0_f32, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][passed.iter().filter(|passed| **passed).count()]
        .copysign(x)
}

pub fn largest(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |largest, x| x.abs().max(largest))
}

/// Quantizes the block that is every `stride`th of `values`, into `dtype`. Returns its scale.
pub fn quantize(values: &mut [f32], stride: usize, recipe: Recipe, amax: f32, dtype: DType) -> f32 {
    let top = values.iter().step_by(stride).fold(0.0, |top, x| x.abs().max(top));
    let (global, inverse) = (amax / UNIT_AMAX, UNIT_AMAX / amax);
    let ratio = top / (6.0 * global);
    let scale = match recipe {
        _ if amax == 0.0 => 0.0,
        Recipe::Modelopt => e4m3(ratio),
        Recipe::ModeloptExport if ratio == 0.0 => 1.0,
        Recipe::ModeloptExport => e4m3(ratio.max(2_f32.powi(-9))),
        Recipe::Torchao => e4m3((top / 6.0 / global).max(2_f32.powi(-6))),
        Recipe::Vllm => e4m3(inverse * (top * 6_f32.recip())),
    };
    for x in values.iter_mut().step_by(stride) {
        let y = match recipe {
            _ if scale == 0.0 => 0.0,
            Recipe::Torchao => e2m1(*x * (global.recip() / scale)) * (global * scale),
            Recipe::Vllm => e2m1(*x * (scale * inverse.recip()).recip()) * (scale / inverse),
            _ => e2m1(*x / (scale * global)) * (scale * global),
        };
        *x = dtype.round(y.into()) as f32;
    }
    scale
}

/// Blocks of 16 along each row, by the recipe of attention.
pub fn quantize_rows(matrix: &mut [f32], width: usize, amax: f32, dtype: DType) {
    for block in matrix.chunks_mut(width).flat_map(|row| row.chunks_mut(16)) {
        quantize(block, 1, Recipe::Modelopt, amax, dtype);
    }
}

/// Blocks of 16 down each column.
pub fn quantize_columns(matrix: &mut [f32], width: usize, amax: f32, dtype: DType) {
    for rows in matrix.chunks_mut(16 * width) {
        for column in 0..width {
            quantize(&mut rows[column..], width, Recipe::Modelopt, amax, dtype);
        }
    }
}

pub const NVFP4_QDQ: Implementation =
    Implementation { op: Nvfp4Qdq::NAME, run, precision: strict_precision };

fn run(params: &Params, inputs: &Inputs) -> Result<Vec<Written>> {
    let Problem { settings, x, folded: [_, length, inner], .. } =
        Nvfp4Qdq::problem(params, inputs)?;
    let (mut y, mut scales) = (super::values(x), Vec::new());
    let amax = settings.global_amax.map_or(largest(&y), |amax| amax as f32);
    let lanes = y.chunks_mut((length * inner).max(1));
    for blocks in lanes.flat_map(|lanes| lanes.chunks_mut(settings.block_size * inner)) {
        scales.extend(
            (0..inner)
                .map(|at| quantize(&mut blocks[at..], inner, settings.recipe, amax, x.dtype())),
        );
    }
    Ok(vec![Written::whole("y", y), Written::whole("block_scales", scales)])
}
