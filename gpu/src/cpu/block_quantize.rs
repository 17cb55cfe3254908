//! Quantizes blocks of a row to MX, NVFP4 or 8-bit integers, in f32.

use anyhow::Result;
use kernproof_reference::ops::block_quantize::{BlockQuantize, Problem, ScaleLayout};
use kernproof_reference::weights::WeightFormat;
use kernproof_reference::weights::quantizer::{INT8_FLOOR, Quantizer};
use kernproof_reference::{Format, Inputs, Op, Params};
use ndarray::Array2;

use super::{Implementation, Written, flat, values};
use crate::strict_precision;

pub const BLOCK_QUANTIZE: Implementation =
    Implementation { op: BlockQuantize::NAME, run, precision: strict_precision };

fn run(params: &Params, inputs: &Inputs) -> Result<Vec<Written>> {
    let Problem { x, quantizer, scales, .. } = BlockQuantize::problem(params, inputs)?;
    let (format, mut codes) = (quantizer.format, values(x));
    let mut stored = vec![0.0; scales.shape().iter().product()];
    for (number, block) in codes.chunks_mut(format.block().0).enumerate() {
        let (row, column) = (number / scales.columns, number % scales.columns);
        let tile = row / 128 * scales.columns.div_ceil(4) + column / 4;
        let place = match scales.layout {
            ScaleLayout::Linear => number,
            ScaleLayout::Tiled => 512 * tile + 16 * (row % 32) + 4 * (row / 32 % 4) + column % 4,
        };
        stored[place] =
            if format.is_mx() { mx(&quantizer, block) } else { nvfp4(&quantizer, block) };
    }
    let q = format.stored(&Vec::from_iter(codes.into_iter().map(f64::from)));
    let q = Vec::from_iter(q.into_iter().map(|x| x as f32));
    Ok(vec![Written::whole("q", q), Written::whole("scale", stored)])
}

/// Replaces each value by the one that its code stands for.
pub fn requantize(quantizer: &Quantizer, rows: &mut Array2<f32>) {
    let size = quantizer.block(rows.ncols());
    for block in flat(rows).chunks_mut(size) {
        let unit = match quantizer.format {
            WeightFormat::Int8 => int8(block),
            WeightFormat::Nvfp4 => nvfp4(quantizer, block) / quantizer.global_inv,
            _ => Format::E8M0.decode(mx(quantizer, block) as u16) as f32,
        };
        block.iter_mut().for_each(|code| *code *= unit);
    }
}

fn largest(block: &[f32]) -> f32 {
    block.iter().fold(0.0, |amax, x| x.abs().max(amax))
}

fn nearest(format: Format, x: f32) -> f32 {
    format.decode(format.encode_saturating(x.into()).unwrap_or_default()) as f32
}

/// Turns a block into the values of its codes, and returns the code of its scale.
fn mx(quantizer: &Quantizer, block: &mut [f32]) -> f32 {
    let (elements, bias) = match quantizer.format {
        WeightFormat::Mxfp4 => (Format::E2M1, 124),
        _ => (Format::E4M3Fn, 118),
    };
    let amax = largest(block);
    let (half, exponent) = libm::frexpf(amax);
    let is_raised = 2.0 * half >= quantizer.rounding.threshold(quantizer.format);
    let code = if amax == 0.0 { 0 } else { (exponent + bias + i32::from(is_raised)).clamp(0, 254) };
    block.iter_mut().for_each(|x| *x = nearest(elements, libm::ldexpf(*x, 127 - code)));
    code as f32
}

/// Likewise, and returns the value of its scale.
fn nvfp4(quantizer: &Quantizer, block: &mut [f32]) -> f32 {
    let global_inv = quantizer.global_inv;
    let scale = nearest(Format::E4M3Fn, global_inv * (largest(block) * (1.0 / 6.0)));
    let factor = if scale == 0.0 { 0.0 } else { 1.0 / (scale * (1.0 / global_inv)) };
    block.iter_mut().for_each(|x| *x = nearest(Format::E2M1, *x * factor));
    scale
}

/// Likewise, and returns what the code 1 stands for.
fn int8(row: &mut [f32]) -> f32 {
    let amax = largest(row).max(INT8_FLOOR);
    row.iter_mut().for_each(|x| *x = (*x * (127.0 / amax)).round());
    amax / 127.0
}
