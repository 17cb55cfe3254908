//! Expected values and their budgets.

use ndarray::Array2;

use crate::error::require;
use crate::precision::ROUNDING_RMS;
use crate::{DType, Format, Output, Result};

/// The most elements of one output that the reference computes in one call.
const MAX_EXPECTED: usize = 1 << 28;

/// What the reference expects of one output.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Expected {
    pub name: &'static str,
    pub rule: Rule,
    /// Where each row of `elements` starts in the output, counting in row-major order. What is not
    /// listed keeps its value if the output is written in place, and was out of scope otherwise.
    pub starts: Vec<usize>,
    pub elements: Array2<Element>,
    /// How many budgets were widened because a rounding or a selection could go either way.
    pub widened: usize,
}

/// How an output is compared.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Rule {
    /// Equal values with equal signs. Any NaN equals any other.
    Exact,
    /// Equal values. The sign of a zero is free.
    Values,
    /// Equal codes of a format. Any NaN code equals any other.
    Codes(Format),
    /// Each element within its bound, and the RMS of error / sigma under its limit.
    #[non_exhaustive]
    Budget {
        /// At most this many of the errors are independent; fewer widen the RMS limit.
        independent: f64,
    },
}

/// One output element.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Element {
    pub value: f64,
    /// How far an honest kernel may be from `value`.
    pub bound: f32,
    /// The RMS of an honest kernel's error.
    pub sigma: f32,
}

impl Expected {
    /// Room for `rows` runs of `width` elements, where `start` gives each run's place.
    pub(crate) fn new(
        name: &'static str,
        rule: Rule,
        (rows, width): (usize, usize),
        start: impl FnMut(usize) -> usize,
    ) -> Result<Self> {
        require!(
            rows.saturating_mul(width.max(1)) <= MAX_EXPECTED,
            "output `{name}` has {rows} x {width} elements, past the limit of 2^{}",
            MAX_EXPECTED.ilog2()
        );
        let rows = if width == 0 { 0 } else { rows };
        let starts = (0..rows).map(start).collect();
        Ok(Self { name, rule, starts, elements: Array2::default((rows, width)), widened: 0 })
    }

    /// Every element of an exact output, in row-major order.
    pub(crate) fn whole(
        output: &Output,
        rule: Rule,
        values: impl IntoIterator<Item = f64>,
    ) -> Result<Self> {
        let (width, rows) =
            output.shape.split_last().map_or((1, 1), |(last, rest)| (*last, rest.iter().product()));
        let mut expected = Self::new(output.name, rule, (rows, width), |row| row * width)?;
        expected
            .flat_mut()
            .iter_mut()
            .zip(values)
            .for_each(|(element, value)| *element = Element::exact(value));
        Ok(expected)
    }

    /// Every head of the listed tokens of a [tokens, heads, width] output, each error independent.
    pub(crate) fn per_head(
        name: &'static str,
        tokens: &[usize],
        heads: usize,
        width: usize,
    ) -> Result<Self> {
        let rows = tokens.len() * heads;
        let rule = Rule::Budget { independent: rows as f64 * width as f64 };
        Self::new(name, rule, (rows, width), |row| {
            (tokens[row / heads] * heads + row % heads) * width
        })
    }

    pub(crate) fn flat_mut(&mut self) -> &mut [Element] {
        self.elements.as_slice_mut().expect("allocated in row-major order")
    }
}

/// A kernel's error before it rounds its output.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Budget {
    pub bound: f64,
    pub variance: f64,
}

impl Budget {
    /// An error that may take its full size in every element.
    pub fn systematic(bound: f64) -> Self {
        Self { bound, variance: bound * bound }
    }

    /// One rounding of a value of this size.
    pub fn rounding(roundoff: f64, size: f64) -> Self {
        let bound = roundoff * size.abs();
        Self { bound, variance: (ROUNDING_RMS * bound).powi(2) }
    }

    pub fn times(self, factor: f64) -> Self {
        Self { bound: self.bound * factor.abs(), variance: self.variance * factor * factor }
    }

    /// Adds the rounding of `value` to the output's type.
    #[inline]
    pub fn finish(self, value: f64, output: DType) -> Element {
        if !value.is_finite() || (value == 0.0 && self.bound == 0.0) {
            return Element::exact(value);
        }
        let rounding = output.half_ulp(value).powi(2) / 3.0;
        // GPUs may flush f32 subnormals to zero.
        let flush = f64::from(f32::MIN_POSITIVE);
        Element {
            value,
            bound: ((self.bound + output.half_ulp(value.abs() + self.bound) + flush) as f32)
                .next_up(),
            sigma: ((self.variance + rounding).sqrt() + flush) as f32,
        }
    }
}

impl std::ops::Add for Budget {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { bound: self.bound + other.bound, variance: self.variance + other.variance }
    }
}

impl Element {
    pub(crate) fn exact(value: f64) -> Self {
        Self { value, bound: 0.0, sigma: 0.0 }
    }
}
