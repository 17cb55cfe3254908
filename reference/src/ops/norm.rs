//! The RMS norm, as a step of other operations.

use crate::DType;
use crate::approx::{Approx, sum_error};

/// `x / sqrt(mean(x²) + eps) · weight`. `None` if there is nothing to divide by.
///
/// A kernel may round to `kept` an `x` that it has computed itself, and the result before its weight.
pub(super) fn rms_norm(
    mut x: Vec<Approx>,
    weights: &[f64],
    eps: f64,
    kept: DType,
) -> Option<Vec<Approx>> {
    x.iter_mut().filter(|x| x.bound > 0.0).for_each(|x| *x = x.kept_in(kept));
    let squares = Approx::sum(x.iter().map(|x| x.square()));
    let mean_square = squares * (x.len() as f64).recip() + Approx::exact(eps);
    let inverse_rms = mean_square.rsqrt(sum_error::root_of_squares(x.len()));
    // Unlike `x * inverse_rms`, this leaves out the product of the two errors.
    let normalised =
        |x: Approx| (x * inverse_rms.value).with_error(inverse_rms.error().times(x.value));
    let y = x.into_iter().zip(weights).map(|(x, weight)| (normalised(x) * *weight).kept_in(kept));
    (mean_square.value > 0.0).then(|| y.collect())
}
