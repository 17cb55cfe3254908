//! Activations that a kernel quantizes itself. Where its error reaches a rounding boundary, either
//! code is right.

use ndarray::{Array2, Axis};

use crate::approx::{Approx, Budget};
use crate::ops::fp8::quantize::{DIVISION_ERROR, Params};
use crate::ops::product::Activations;
use crate::weights::WeightFormat;
use crate::weights::quantizer::Quantizer;

/// Errors are well within their bounds, so an open code flips less often than this.
const FLIP_CHANCE: f64 = 0.25;

#[derive(Clone, Copy)]
pub(super) enum Requantizer {
    Fp8(Params),
    Blocks(Quantizer),
}

impl Requantizer {
    /// The real values of the codes. With `is_lenient`, the kernel may divide in another way.
    pub fn apply(&self, input: &Array2<Approx>, is_lenient: bool) -> Activations {
        let mut values = Array2::zeros(input.dim());
        let mut errors = Array2::<Budget>::default(input.dim());
        let mut drift = vec![0.0_f64; input.nrows()];
        let is_mx = matches!(self, Self::Blocks(own) if own.format.is_mx());
        let slack = if is_lenient && !is_mx { DIVISION_ERROR } else { 0.0 };
        let size = self.block(input.ncols());
        for (token, row) in input.rows().into_iter().enumerate() {
            for (number, group) in row.axis_chunks_iter(Axis(0), size).enumerate() {
                let scales @ [least, scale, most] = [-1.0, 0.0, 1.0].map(|side| {
                    let amax =
                        group.iter().map(|x| x.value.abs() + side * x.bound).fold(0.0, f64::max);
                    self.scale_of(amax, side * slack)
                });
                if !self.has_coarse_scales() {
                    drift[token] =
                        drift[token].max(((most - scale).max(scale - least) / scale).into());
                }
                for (column, x) in (number * size..).zip(group) {
                    values[[token, column]] = self.code(x.value, scale) * self.unit(scale);
                    errors[[token, column]] = self.error(*x, scales, slack);
                }
            }
        }
        Activations { values, errors: Some(errors), drift }
    }

    /// How far another code, or a code under another scale, may be from the defined one.
    fn error(&self, x: Approx, [least, scale, most]: [f32; 3], slack: f64) -> Budget {
        let code = self.code(x.value, scale);
        if !self.has_coarse_scales() {
            let ends = [x.value - x.bound, x.value + x.bound]
                .map(|end| [least, most].map(|scale| (self.code(end, scale) - code).abs()));
            let step =
                ends.as_flattened().iter().fold(0.0, |most, step| step.max(most)) * self.unit(most);
            return Budget { bound: step, variance: FLIP_CHANCE * step * step };
        }
        let (value, reach) = (code * self.unit(scale), x.bound + slack * x.value.abs());
        let steps = [least, scale, most].map(|scale| {
            [x.value - reach, x.value, x.value + reach]
                .map(|end| (self.code(end, scale) * self.unit(scale) - value).abs())
        });
        let step = steps.as_flattened().iter().fold(0.0, |most, step| step.max(most));
        // If the scale flips, every code of its block moves at once.
        let chance = if least == most { FLIP_CHANCE } else { 1.0 };
        Budget { bound: step, variance: chance * step * step }
    }

    /// Whether a scale is rounded to 8 bits. It then jumps, where an f32 scale would drift a little.
    fn has_coarse_scales(&self) -> bool {
        matches!(self, Self::Blocks(own) if own.format != WeightFormat::Int8)
    }

    fn block(&self, width: usize) -> usize {
        match self {
            Self::Fp8(own) => own.group_size,
            Self::Blocks(own) => own.block(width),
        }
    }

    /// The scale of a kernel whose arithmetic errs by this share.
    fn scale_of(&self, amax: f64, error: f64) -> f32 {
        match self {
            Self::Fp8(own) => own.scale_of(amax) * (1.0 + error as f32),
            Self::Blocks(own) => own.scale_of(amax * (1.0 + error)),
        }
    }

    fn code(&self, x: f64, scale: f32) -> f64 {
        match self {
            Self::Fp8(own) => own.quantized(x, scale),
            Self::Blocks(own) => own.rounded(own.scaled(x, scale)),
        }
    }

    fn unit(&self, scale: f32) -> f64 {
        match self {
            Self::Fp8(_) => scale.into(),
            Self::Blocks(own) => own.unit(scale),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_value_near_a_boundary_is_open() {
        let input = [(448.0, 0.0), (16.9, 0.2), (16.5, 0.2)]
            .map(|(value, bound)| Approx::new(value, Budget::systematic(bound)));
        let quantized = Requantizer::Fp8(Params::default()).apply(&ndarray::arr2(&[input]), false);
        assert_eq!(quantized.values, ndarray::arr2(&[[448.0, 16.0, 16.0]]));
        assert_eq!(
            quantized.errors.unwrap().map(|error| error.bound),
            ndarray::arr2(&[[0.0, 2.0, 0.0]])
        );
    }
}
