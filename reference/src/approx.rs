//! [`Approx`]: an exact value, together with how far an honest kernel may be from it.
//!
//! An operation writes its formula once, on `Approx`, and gets its budget with its value. The
//! operators only carry errors forward. Each rounding that a kernel may make is a step of its own:
//!
//! ```
//! use kernproof_reference::DType;
//! use kernproof_reference::approx::Approx;
//!
//! // a·b + c, by a kernel that may round the product to bf16, and returns bf16.
//! let [a, b, c] = [1.5, 3.0, -4.0].map(Approx::exact);
//! let y = ((a * b).kept_in(DType::BF16) + c).finish(DType::BF16);
//! assert_eq!(y.value, 0.5);
//! // The sum cancels, so most of the bound is the rounding of the product.
//! assert!((0.019..0.020).contains(&y.bound));
//! ```
//!
//! Roundings, squares, `exp` and `rsqrt` are bounded to first order in the error so far. Variances
//! add, as those of independent errors do.

mod budget;
pub(crate) mod sum_error;
#[cfg(test)]
mod tests;

use std::ops::{Add, Mul, Sub};

pub use budget::Budget;

use crate::dtype::Spacing;
use crate::{DType, Element, Precision};

/// An exact value, and a kernel's error in it so far.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Approx {
    pub value: f64,
    /// The largest error.
    pub bound: f64,
    /// The mean square of the error.
    pub variance: f64,
}

impl Approx {
    /// A value that every kernel has without error, such as an input.
    #[inline(always)]
    pub fn exact(value: f64) -> Self {
        Self::new(value, Budget::default())
    }

    #[inline(always)]
    pub fn new(value: f64, Budget { bound, variance }: Budget) -> Self {
        Self { value, bound, variance }
    }

    #[inline(always)]
    pub fn error(self) -> Budget {
        Budget { bound: self.bound, variance: self.variance }
    }

    /// Adds one more source of error.
    #[inline(always)]
    pub fn with_error(self, term: Budget) -> Self {
        Self::new(self.value, self.error() + term)
    }

    /// A rounding that a kernel may make, although the definition has none. The value stays.
    #[inline]
    pub fn kept_in(self, dtype: DType) -> Self {
        self.with_error(Budget::kept_in(dtype, self.value))
    }

    /// Like [`Self::kept_in`], for a value that many outputs share or resemble.
    ///
    /// They all round the same way, which an average error would not cover. So sigma also counts the
    /// error of this very rounding.
    #[inline]
    pub fn kept_alike(self, dtype: DType) -> Self {
        let known = dtype.round(self.value) - self.value;
        let variance = if known.is_finite() { known * known } else { 0.0 };
        self.kept_in(dtype).with_error(Budget { bound: 0.0, variance })
    }

    /// Like [`Self::kept_alike`], but an exact value that the type holds stays exact.
    #[inline]
    pub fn converted_to(self, dtype: DType) -> Self {
        let is_held = self.bound == 0.0 && dtype.round(self.value) == self.value;
        if is_held { self } else { self.kept_alike(dtype) }
    }

    /// A rounding that is part of the definition. It absorbs the error, unless a boundary lies
    /// within it: then the neighbouring results are right too.
    #[inline]
    pub fn rounded_to(self, dtype: DType) -> Self {
        let rounded = dtype.round(self.value);
        let step = |end: f64| (dtype.round(end) - rounded).abs();
        let largest_step = step(self.value - self.bound).max(step(self.value + self.bound));
        Self::new(rounded, Budget::systematic(largest_step))
    }

    /// Applies a function that has this value and this slope here.
    #[inline]
    pub fn through(self, value: f64, slope: f64) -> Self {
        Self::new(value, self.error().times(slope))
    }

    /// What [`Self::through`] leaves out for a function whose second derivative is at most `most`.
    #[inline]
    pub fn curvature_error(self, most: f64) -> Budget {
        Budget { bound: most * self.bound.powi(2) / 2.0, variance: (most * self.variance).powi(2) }
    }

    /// Unlike `x * x`, this knows that both factors err alike.
    #[inline]
    pub fn square(self) -> Self {
        self.through(self.value * self.value, 2.0 * self.value)
    }

    /// The exponential, by a function with this relative error.
    #[inline]
    pub fn exp(self, relative_error: f64) -> Self {
        let value = libm::exp(self.value);
        self.through(value, value).with_error(Budget::systematic(relative_error * value))
    }

    /// 1 / sqrt of a positive value, by a function with this relative error.
    pub fn rsqrt(self, relative_error: f64) -> Self {
        let value = self.value.sqrt().recip();
        self.through(value, -0.5 * value / self.value)
            .with_error(Budget::systematic(relative_error * value))
    }

    /// The sine and the cosine, by functions with this absolute error.
    pub fn sin_cos(self, absolute_error: f64) -> (Self, Self) {
        let (sin, cos) = libm::sincos(self.value);
        let added = self.curvature_error(1.0) + Budget::systematic(absolute_error);
        (self.through(sin, cos).with_error(added), self.through(cos, -sin).with_error(added))
    }

    /// The sum, with the errors of its terms. The additions themselves count as exact.
    #[inline]
    pub fn sum(terms: impl IntoIterator<Item = Self>) -> Self {
        terms.into_iter().fold(Self::default(), Self::add)
    }

    /// The sum of the products of exact factors. The kernel's arithmetic errs by `share` of the
    /// products' magnitudes; `sum_error` has the formulas for that share.
    #[inline]
    pub fn dot(factors: impl IntoIterator<Item = (f64, f64)>, share: f64) -> Self {
        let (mut value, mut magnitudes) = (0.0, 0.0);
        for (a, b) in factors {
            value += a * b;
            magnitudes += (a * b).abs();
        }
        Self::new(value, Budget::systematic(share * magnitudes))
    }

    /// The mean of exact values under weights that sum to 1, such as those of a softmax.
    ///
    /// The kernel divides by the sum of its own weights. So an error in a weight only pulls the mean
    /// toward that weight's value. The additions themselves count as exact.
    #[inline]
    pub fn weighted_mean(terms: impl Iterator<Item = (Self, f64)> + Clone) -> Self {
        let mean: f64 = terms.clone().map(|(weight, x)| weight.value * x).sum();
        let pull = terms.map(|(weight, x)| weight.bound * (x - mean).abs()).sum();
        Self::new(mean, Budget::systematic(pull))
    }

    /// Ends a computation: the kernel rounds its result to the output's type.
    #[inline]
    pub fn finish(self, output: DType) -> Element {
        self.finish_on(output.spacing())
    }

    /// Like [`Self::finish`]. It has no branch, so a loop over it is vectorized.
    #[inline(always)]
    pub(crate) fn finish_on(self, output: Spacing) -> Element {
        let value = self.value;
        let rounding = output.half_ulp(value).powi(2) * (1.0 / 3.0);
        // GPUs may flush f32 subnormals to zero.
        let flush = f64::from(f32::MIN_POSITIVE);
        let bound = (self.bound + output.half_ulp(value.abs() + self.bound) + flush) as f32;
        let next_up = f32::from_bits(bound.to_bits().wrapping_add(bound.is_finite().into()));
        let sigma = ((self.variance + rounding).sqrt() + flush) as f32;
        let is_exact = !value.is_finite() | ((value == 0.0) & (self.bound == 0.0));
        if is_exact { Element::exact(value) } else { Element { value, bound: next_up, sigma } }
    }

    /// Ends a computation whose definition ends with a rounding to the output's type.
    pub fn finish_rounded(self, output: DType) -> Element {
        let Self { value, bound, .. } = self.rounded_to(output);
        Element { value, bound: bound as f32, sigma: bound as f32 }
    }
}

impl Add for Approx {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self::new(self.value + other.value, self.error() + other.error())
    }
}

impl Sub for Approx {
    type Output = Self;

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        self + other * -1.0
    }
}

impl Mul for Approx {
    type Output = Self;

    #[inline]
    fn mul(self, other: Self) -> Self {
        let both =
            Budget { bound: self.bound * other.bound, variance: self.variance * other.variance };
        (self * other.value).with_error(other.error().times(self.value)).with_error(both)
    }
}

/// Multiplies by an exact factor.
impl Mul<f64> for Approx {
    type Output = Self;

    #[inline(always)]
    fn mul(self, factor: f64) -> Self {
        self.through(self.value * factor, factor)
    }
}

/// The roundings that a definition makes on the way to its output, where kernels differ on them.
#[derive(Clone, Copy)]
pub(crate) struct StepRounding {
    dtype: DType,
    /// A kernel may make one a step earlier. Declaring f32 `intermediates` ends that.
    pub is_lenient: bool,
}

impl StepRounding {
    pub fn new(dtype: DType, precision: &Precision) -> Self {
        Self { dtype, is_lenient: precision.intermediates != Some(DType::F32) }
    }

    /// A rounding that the definition makes. To leave it out is more exact, and never wrong.
    pub fn defined(self, x: Approx) -> Approx {
        let rounded = x.rounded_to(self.dtype);
        // The error of a kernel that leaves the rounding out.
        let skipped = Budget::systematic((rounded.value - x.value).abs()) + x.error();
        // The variance of one that makes it, and may land on a neighbour.
        let flipped =
            (2.0 * skipped.variance + self.dtype.half_ulp(x.value).powi(2)).min(rounded.variance);
        let bound = rounded.bound.max(skipped.bound);
        Approx { bound, variance: flipped.max(skipped.variance), ..rounded }
    }

    /// A rounding that the definition does not make, but a lenient kernel may.
    pub fn optional(self, x: Approx) -> Approx {
        let step = if self.is_lenient { self.dtype.half_ulp(x.value.abs() + x.bound) } else { 0.0 };
        x.with_error(Budget::uniform(step))
    }

    /// Like [`Self::optional`], for a rounding before the value got its last scale, in another binade.
    pub fn optional_unscaled(self, x: Approx) -> Approx {
        let roundoff = if self.is_lenient { self.dtype.roundoff() } else { 0.0 };
        x.with_error(Budget::rounding(roundoff, x.value.abs() + x.bound))
    }

    /// An input of a wider type, which a lenient kernel may convert first.
    pub fn optional_conversion(self, x: f64) -> Approx {
        if self.is_lenient { Approx::exact(x).converted_to(self.dtype) } else { Approx::exact(x) }
    }
}
