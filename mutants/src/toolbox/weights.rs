//! Other ways to unpack quantized weights, and to multiply by them.

use kernproof_reference::DType;
use kernproof_reference::weights::{Matrix, WeightFormat};
use ndarray::{Array2, Axis};

use super::narrow;

/// Marlin's limit on the block scales of NVFP4.
const LEAST_SCALE: f64 = 1.0 / 64.0;

/// F62.
pub fn without_small_scales(w: &Matrix, mut values: Array2<f32>) -> Array2<f32> {
    let is_small = |row: usize, column: usize| {
        w.scale.is_some_and(|scale| {
            scale.tensor.get(row * w.groups() + column / w.group_size) < LEAST_SCALE
        })
    };
    values
        .indexed_iter_mut()
        .filter(|((row, column), _)| is_small(*row, *column))
        .for_each(|(_, x)| *x = 0.0);
    values
}

/// F65. Padding and guard zones hold bytes of 0xFF, which are NaN in E8M0.
pub fn reads_nan_past_scales(w: &Matrix, row: usize) -> bool {
    let Some(scales) = w.scale.filter(|_| w.format == WeightFormat::Mxfp4) else { return false };
    let is_padded = scales.tensor.view.strides[0] > w.groups();
    !w.depth.is_multiple_of(128) && (is_padded || row + 1 == w.rows)
}

/// Integer weights, each made from its code, zero point and scale.
fn integer_weights(w: &Matrix, value: impl Fn(f32, f32, f32) -> f32) -> Array2<f32> {
    let mut values = Array2::zeros((w.rows, w.depth));
    let order = w.group.map(|order| order.row(0));
    for (row, mut into) in values.rows_mut().into_iter().enumerate() {
        let codes = w.codes.row(row, w.depth);
        let scales = w.scale.map(|scale| scale.row(row, w.groups())).unwrap_or_default();
        let zeros = w.zero.map(|zero| zero.row(row, w.groups()));
        for (column, x) in into.iter_mut().enumerate() {
            let group =
                order.as_ref().map_or(column / w.group_size, |order| order[column] as usize);
            let zero = zeros.as_ref().map_or(w.format.zero().into(), |zeros| zeros[group]);
            *x = value(codes[column] as f32, zero as f32, scales[group] as f32);
        }
    }
    values
}

/// As Machete makes them: one fused step of the code, the scale, and their rounded offset.
pub fn with_rounded_offsets(w: &Matrix, dtype: DType) -> Array2<f32> {
    integer_weights(w, |code, zero, scale| {
        let scale = narrow(dtype, scale);
        narrow(dtype, code.mul_add(scale, -narrow(dtype, zero * scale)))
    })
}

pub fn with_integer_scales(w: &Matrix) -> Array2<f32> {
    let scales = w.scale.map(|scale| scale.tensor.to_vec()).unwrap_or_default();
    let step = scales.iter().fold(f64::MIN_POSITIVE, |most, scale| most.max(scale.abs())) / 4096.0;
    integer_weights(w, |code, zero, scale| {
        (code - zero) * ((f64::from(scale) / step).round() * step) as f32
    })
}

/// Rounds the sums of `int4` by channel before their scale, and all sums before a bias.
pub fn rounded_before_scale(
    w: &Matrix,
    dtype: DType,
    has_bias: bool,
    mut sums: Array2<f32>,
) -> Array2<f32> {
    let by_channel = w.scale.filter(|_| w.format == WeightFormat::Int4 && w.groups() == 1);
    for ((_, row), sum) in sums.indexed_iter_mut() {
        let scale = by_channel.map_or(0.0, |scale| scale.tensor.get(row) as f32);
        *sum = if scale == 0.0 { *sum } else { narrow(dtype, *sum / scale) * scale };
        *sum = if has_bias { narrow(dtype, *sum) } else { *sum };
    }
    sums
}

/// Quantizes each block of the activations to 8 bits, unless the weights are floats. With the `offsets`
/// of each group, those meet the unrounded activations.
pub fn product_in_int8(
    a: &Array2<f32>,
    weights: &Array2<f32>,
    w: &Matrix,
    offsets: Option<&Array2<f32>>,
) -> Array2<f32> {
    let size = if matches!(w.format, WeightFormat::Q4K | WeightFormat::Q6K) { 256 } else { 32 };
    let mut rounded = a.clone();
    for mut row in rounded.rows_mut().into_iter().filter(|_| !w.format.is_float()) {
        for mut block in row.axis_chunks_iter_mut(Axis(0), size) {
            let step = block.fold(f32::MIN_POSITIVE, |most, x| most.max(x.abs())) / 127.0;
            let stored = if size == 32 { narrow(DType::F16, step) } else { step };
            block.mapv_inplace(|x| (x / step).round() * stored);
        }
    }
    let sums = rounded.dot(&weights.t());
    let Some(offsets) = offsets else { return sums };
    let by_column =
        Array2::from_shape_fn(weights.dim(), |(row, column)| offsets[[row, column / size]]);
    sums + (rounded - a).dot(&by_column.t())
}
