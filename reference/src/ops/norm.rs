//! The RMS norm, with the errors of its input carried through.

use crate::DType;
use crate::expected::{Budget, Inexact};
use crate::precision::U32;

/// A kernel may round a computed `x`, and the result before its weight, to `kept`. `None` if
/// there is nothing to divide by.
pub(super) fn rms_norm(
    mut x: Vec<Inexact>,
    weights: &[f64],
    eps: f64,
    kept: DType,
) -> Option<Vec<Inexact>> {
    for (x, budget) in x.iter_mut().filter(|(_, budget)| budget.bound > 0.0) {
        *budget = *budget + Budget::kept_in(kept, *x);
    }
    let count = x.len() as f64;
    let squares = x.iter().map(|(x, _)| x * x).sum::<f64>() + count * eps;
    let rms = (squares / count).sqrt();
    // The relative error of 1 / rms: its own arithmetic, and the errors in x.
    let own = Budget::systematic(U32 * (12.0 + count.sqrt()));
    let rms_error = x.iter().fold(own, |sum, (x, budget)| sum + budget.times(x / squares));
    let scaled = x.into_iter().zip(weights).map(|((x, budget), weight)| {
        let value = x / rms * weight;
        let rounding = Budget::kept_in(kept, value);
        (value, budget.times(weight / rms) + rms_error.times(value) + rounding)
    });
    (squares > 0.0).then(|| scaled.collect())
}
