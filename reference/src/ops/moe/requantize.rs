//! Activations that a kernel quantizes itself. Where its error reaches a rounding boundary, either
//! code is right.

use ndarray::{Array2, Axis};

use crate::approx::{Approx, Budget};
use crate::ops::fp8::product::Activations;
use crate::ops::fp8::quantize::{DIVISION_ERROR, Params};

/// Errors are well within their bounds, so an open code flips less often than this.
const FLIP_CHANCE: f64 = 0.25;

/// The real values of the codes. With `is_lenient`, the kernel may divide in another way.
pub(super) fn requantize(
    input: &Array2<Approx>,
    quantizer: &Params,
    is_lenient: bool,
) -> Activations {
    let mut values = Array2::zeros(input.dim());
    let mut errors = Array2::<Budget>::default(input.dim());
    let mut drift = vec![0.0_f64; input.nrows()];
    let slack = if is_lenient { DIVISION_ERROR as f32 } else { 0.0 };
    for (token, row) in input.rows().into_iter().enumerate() {
        for (number, group) in row.axis_chunks_iter(Axis(0), quantizer.group_size).enumerate() {
            let [least, scale, most] = [-1.0, 0.0, 1.0].map(|side| {
                let amax = group.iter().map(|x| x.value.abs() + side * x.bound).fold(0.0, f64::max);
                quantizer.scale_of(amax) * (1.0 + side as f32 * slack)
            });
            drift[token] = drift[token].max(((most - scale).max(scale - least) / scale).into());
            for (column, &Approx { value, bound, .. }) in
                (number * quantizer.group_size..).zip(group)
            {
                let code = quantizer.quantized(value, scale);
                let ends = [value - bound, value + bound]
                    .map(|end| [least, most].map(|scale| quantizer.quantized(end, scale)));
                let step =
                    ends.as_flattened().iter().map(|end| (end - code).abs()).fold(0.0, f64::max)
                        * f64::from(most);
                values[[token, column]] = code * f64::from(scale);
                errors[[token, column]] =
                    Budget { bound: step, variance: FLIP_CHANCE * step * step };
            }
        }
    }
    Activations { values, errors: Some(errors), drift }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_value_near_a_boundary_is_open() {
        let input = [(448.0, 0.0), (16.9, 0.2), (16.5, 0.2)]
            .map(|(value, bound)| Approx::new(value, Budget::systematic(bound)));
        let quantized = requantize(&ndarray::arr2(&[input]), &Params::default(), false);
        assert_eq!(quantized.values, ndarray::arr2(&[[448.0, 16.0, 16.0]]));
        assert_eq!(
            quantized.errors.unwrap().map(|error| error.bound),
            ndarray::arr2(&[[0.0, 2.0, 0.0]])
        );
    }
}
