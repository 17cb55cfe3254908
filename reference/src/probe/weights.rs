//! Probes of a product with quantized weights.

use super::{Rig, is_near};
use crate::weights::{Matrix, WeightFormat};

/// In a block whose largest value is this, 8-bit activations are the whole numbers.
const LARGEST_CODE: f64 = 127.0;
/// Beside it, this is lost.
const FRACTION: f64 = 0.25;

/// A kernel's product of one token with one row of weights.
pub(crate) trait Layer {
    /// Both rows end in zeros if they are short.
    fn dot(&mut self, rig: &mut Rig, activations: &[f64], weights: &[f64]) -> Option<f64>;
}

/// Makes every scale of a matrix 1, and gives it the usual zero points.
pub(crate) fn reset_scales(rig: &mut Rig, matrix: &Matrix) {
    rig.fill(matrix.names.scale, if matrix.format.is_mx() { 127.0 } else { 1.0 });
    rig.fill(matrix.names.zero, matrix.format.zero().into());
    rig.fill(matrix.names.global, 1.0);
}

/// Writes the start of a row, and zeros after it. `None` unless the format holds the values, which takes
/// one magnitude for all.
pub(crate) fn write_weights(
    rig: &mut Rig,
    matrix: &Matrix,
    row: usize,
    values: &[f64],
) -> Option<()> {
    let size = values.iter().map(|x| x.abs()).find(|size| *size > 0.0).unwrap_or(1.0);
    let mut signs = Vec::from_iter(values.iter().map(|x| x / size));
    let is_ternary = signs.iter().all(|sign| [-1.0, 0.0, 1.0].contains(sign));
    (is_ternary && signs.len() <= matrix.depth).then_some(())?;
    signs.resize(matrix.depth, 0.0);
    let (codes, scale) = matrix.format.ternary_row(&signs, size)?;
    if matrix.scale.is_some() {
        rig.write(matrix.names.scale, row, &vec![scale; matrix.groups()])?;
    }
    rig.write(matrix.names.codes, row, &codes)
}

/// Notes whether the kernel quantizes float activations to 8 bits, and returns that.
pub(crate) fn measure_int8_activations(
    layer: &mut dyn Layer,
    rig: &mut Rig,
    matrix: &Matrix,
) -> Option<bool> {
    // Only the second activation has a weight. A whole number there is the control.
    let whole = layer.dot(rig, &[LARGEST_CODE, 2.0], &[0.0, 1.0])?;
    rig.control(whole, 2.0);
    let fraction = layer.dot(rig, &[LARGEST_CODE, FRACTION], &[0.0, 1.0])?;
    // What a code's offset makes of the part that was lost, if it meets the unrounded activation.
    let offset = if matrix.format == WeightFormat::Q4K { 1.0 } else { matrix.format.zero().into() };
    let has_offset = offset > 0.0 && is_near(fraction, -offset * FRACTION, 0.25);
    let is_lost = has_offset || fraction.abs() < FRACTION / 4.0;
    rig.measured.note("int8_activations", is_lost, false);
    rig.measured.note("unrounded_offsets", has_offset, false);
    Some(is_lost)
}
