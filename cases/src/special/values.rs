//! Special values, which replace those that a design gave one input.

use anyhow::Result;
use kernproof_reference::{DType, Memory, View};
use serde::{Deserialize, Serialize};

use super::resident_rows;
use crate::random::Random;

/// Far enough past f16's range to overflow it, and small enough that no product overflows f32.
const HUGE: f64 = 1e6;
/// Its square is 0 in f32, while its products with ordinary values are still normal numbers.
const TINY: f64 = 1e-25;
const OUTLIER_FACTOR: f64 = 1000.0;
/// exp of this is infinite in f32, and exp of its negative is 0.
const SHIFT: f64 = 120.0;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Values {
    Zeros,
    /// Some rows are zero, and the first half of some others.
    SomeZeros,
    /// The subnormals of the tensor's own type.
    Subnormal,
    /// The subnormals of f16.
    Small,
    Tiny,
    /// Each row reaches the largest number of f16.
    Large,
    Huge,
    /// One channel is far larger than the others.
    Outliers,
    Positive,
    Negative,
    /// Each row repeats one value.
    Constant,
    /// Neighbouring channels are opposite, so each row adds up to zero.
    Cancel,
    Low,
    High,
    /// Every other value is -inf, which only some inputs may hold.
    Masked,
    /// The case runs with its ordinary values, and then again with NaN in one request.
    Nan,
}

impl Values {
    /// NaN and infinities stay, since they mark what a call must not use.
    pub(super) fn rewrite(self, view: &View, memory: &mut Memory) -> Result<()> {
        let rows = resident_rows(view, memory);
        let tensor = memory.tensor(view)?;
        let old = Vec::from_iter(rows.iter().map(|row| tensor.row(*row)));
        let largest = view.dtype.largest();
        memory.write_rows(view, rows.len(), |at, new: &mut [f64]| {
            new.copy_from_slice(&old[at]);
            new.iter_mut().filter(|x| !x.is_finite()).for_each(|x| *x = 0.0);
            self.change(view.dtype, at, rows.len(), new);
            for (new, old) in new.iter_mut().zip(&old[at]).filter(|(new, _)| new.is_finite()) {
                *new = if old.is_finite() { new.clamp(-largest, largest) } else { *old };
            }
            rows[at]
        });
        Ok(())
    }

    /// Changes the row with this number, of `count` rows.
    fn change(self, dtype: DType, number: usize, count: usize, row: &mut [f64]) {
        let width = row.len();
        let least_step = 2.0 * dtype.half_ulp(0.0);
        let f16_subnormal = DType::F16.least_normal() / 2.0;
        match self {
            Self::Zeros => row.fill(0.0),
            Self::SomeZeros => match Random::new(0).below(number, 4) {
                0 if number > 0 => row.fill(0.0),
                _ if number > 0 && number + 1 == count => row.fill(0.0),
                kind if kind == 1 || number == 0 => row[..width / 2].fill(0.0),
                _ => {}
            },
            Self::Subnormal => scale_to(dtype.least_normal() - least_step, row),
            Self::Small => scale_to(f16_subnormal.max(dtype.least_normal() - least_step), row),
            Self::Tiny => scale_to(TINY.max(2.0 * least_step), row),
            Self::Large => scale_to(just_below(DType::F16.largest(), dtype), row),
            Self::Huge => scale_to(HUGE.min(dtype.largest()), row),
            Self::Outliers => row[width * 5 / 8] *= OUTLIER_FACTOR,
            Self::Positive => row.iter_mut().for_each(|x| *x = x.abs()),
            Self::Negative => row.iter_mut().for_each(|x| *x = -x.abs()),
            Self::Constant => row.fill(row[0]),
            Self::Cancel => row.chunks_exact_mut(2).for_each(|pair| pair[1] = -pair[0]),
            Self::Low => row.iter_mut().for_each(|x| *x -= SHIFT),
            Self::High => row.iter_mut().for_each(|x| *x += SHIFT),
            Self::Masked => row.iter_mut().step_by(2).for_each(|x| *x = f64::NEG_INFINITY),
            Self::Nan => {}
        }
    }
}

/// Scales a row so that its largest magnitude is `size`.
fn scale_to(size: f64, row: &mut [f64]) {
    let top = row.iter().fold(f64::MIN_POSITIVE, |top, x| x.abs().max(top));
    row.iter_mut().for_each(|x| *x = *x / top * size);
}

/// A number that does not round to more than `limit` in this type.
fn just_below(limit: f64, dtype: DType) -> f64 {
    let limit = limit.min(dtype.largest());
    if dtype.round(limit) > limit { limit - dtype.half_ulp(limit) } else { limit }
}
