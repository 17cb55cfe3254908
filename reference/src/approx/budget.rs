//! The terms that a budget is added up from.

use crate::DType;
use crate::precision::ROUNDING_RMS;

/// One source of a kernel's error, or the sum of several.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Budget {
    /// The largest error.
    pub bound: f64,
    /// The mean square of the error.
    pub variance: f64,
}

impl Budget {
    /// An error that may take its full size in every element.
    #[inline(always)]
    pub fn systematic(bound: f64) -> Self {
        Self { bound, variance: bound * bound }
    }

    /// An error that is spread evenly between `-bound` and `bound`.
    #[inline]
    pub fn uniform(bound: f64) -> Self {
        Self { bound, variance: bound * bound / 3.0 }
    }

    /// One rounding of a value of this size, with this unit roundoff.
    #[inline]
    pub fn rounding(roundoff: f64, size: f64) -> Self {
        let bound = roundoff * size.abs();
        Self { bound, variance: (ROUNDING_RMS * bound).powi(2) }
    }

    /// One rounding of a value of this size to a type, or to f32 if the type is wider.
    #[inline]
    pub fn kept_in(dtype: DType, size: f64) -> Self {
        let dtype = if dtype == DType::F64 { DType::F32 } else { dtype };
        if size == 0.0 || size.abs() >= dtype.least_normal() {
            return Self::rounding(dtype.roundoff(), size);
        }
        // Below the least normal value, the steps get no smaller.
        Self::uniform(dtype.half_ulp(size))
    }

    /// The error after its value is multiplied by an exact factor.
    #[inline(always)]
    pub fn times(self, factor: f64) -> Self {
        Self { bound: self.bound * factor.abs(), variance: self.variance * factor * factor }
    }
}

impl std::ops::Add for Budget {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self { bound: self.bound + other.bound, variance: self.variance + other.variance }
    }
}
