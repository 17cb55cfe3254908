//! Values that the inputs of many operations are made of.

use kernproof_reference::{DType, Format};

use crate::common::Unused;
use crate::random::Random;

/// The standard deviation of stale values, against 1 for live ones.
pub const STALE_SPREAD: f64 = 100.0;

/// Times a power of two, this is exact in every FP8 type. It is also 448 times a power of two, so it
/// stays exact when a kernel scales a tensor by its largest value.
pub const EXACT: f64 = 1.75;
/// A logit this far below the largest one has no weight in any type.
pub const NEGLIGIBLE_LOGIT: f64 = -32.0;

/// Draws 1 or 2.
pub fn one_or_two(random: Random, index: usize) -> f64 {
    (1 + random.named("size").below(index, 2)) as f64
}

/// Draws -1 or 1.
pub fn either_sign(random: Random, index: usize) -> f64 {
    if random.named("sign").below(index, 2) == 0 { -1.0 } else { 1.0 }
}

/// Whether multiplying by this changes only the exponent.
pub fn is_power_of_two(x: f64) -> bool {
    libm::frexp(x).0 == 0.5
}

/// Fills a row of memory that a call must not use.
pub fn unused_values(unused: Unused, random: Random, row: &mut [f64]) {
    match unused {
        Unused::Stale => random.fill(STALE_SPREAD, row),
        Unused::Nan => row.fill(f64::NAN),
    }
}

/// Turns real values into those that a tensor with this scale stores.
pub fn descale(row: &mut [f64], scale: f64, dtype: DType) {
    let factor = if scale == 0.0 { 1.0 } else { scale.recip() };
    let largest = dtype.largest();
    row.iter_mut().for_each(|x| *x = (*x * factor).clamp(-largest, largest));
}

/// Sets each element of a row from its index.
pub fn fill_with(row: &mut [f64], value: impl Fn(usize) -> f64) {
    for (at, x) in row.iter_mut().enumerate() {
        *x = value(at);
    }
}

/// Every value and midpoint of a format with its f32 neighbours, in both signs, and both range ends.
pub fn rounding_edges(format: Format) -> Vec<f32> {
    let mut values: Vec<f64> =
        (0..=format.layout().largest_code).map(|c| format.decode(c)).collect();
    let top_step = values[values.len() - 1] - values[values.len() - 2];
    values.push(format.largest() + if format == Format::E8M0 { 2.0 * top_step } else { top_step });
    let points = values.windows(2).flat_map(|pair| [pair[0], (pair[0] + pair[1]) / 2.0]);
    let near = points.map(|x| x as f32).flat_map(|x| [x.next_down().abs(), x, x.next_up()]);
    let ends = [0.0, f32::from_bits(1), f32::MIN_POSITIVE, 2.0 * format.largest() as f32, f32::MAX];
    near.chain(ends).chain([f32::INFINITY]).flat_map(|x| [x, -x]).collect()
}
