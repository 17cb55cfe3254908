//! The declarations that widen the budgets of every operation alike.

use crate::{DType, Expected, Precision, Rule};

/// The mean relative error of one rounding toward zero, as a share of the unit roundoff.
const TRUNCATION_BIAS: f64 = 0.72;
/// The biases of this number of roundings may add up: of P or a product, and of the output.
const BIASED_ROUNDINGS: f64 = 2.0;

/// Widens the budgets of an output of type `dtype`.
pub(crate) fn widen(expected: &mut Expected, dtype: DType, declared: &Precision) {
    if !matches!(expected.rule, Rule::Budget { .. }) {
        return;
    }
    for element in expected.flat_mut().iter_mut().filter(|element| element.bound > 0.0) {
        let size = element.value.abs();
        if declared.round_toward_zero {
            // Each rounding may be off by a whole ulp, and their errors all have one sign.
            let bias = (BIASED_ROUNDINGS * TRUNCATION_BIAS * dtype.roundoff() * size) as f32;
            element.bound = 2.0 * element.bound + bias;
            element.sigma = (2.0 * element.sigma).hypot(bias);
        }
        if declared.flush_subnormals && size - f64::from(element.bound) < dtype.least_normal() {
            element.bound = (element.bound + size as f32).next_up();
            element.sigma = element.sigma.hypot(size as f32);
        }
    }
}
