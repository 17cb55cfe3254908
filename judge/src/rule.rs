//! The pass rule: which types an output may have, how far one element may be off, and how large
//! the RMS of all errors may be.

use kernproof_reference::{DType, Element, Expected, Output, Rule, View};

/// The limit on the RMS of error / sigma, where many errors are independent.
const RMS_LIMIT: f64 = 1.25;
/// The RMS of n independent normal errors passes 1 + this / sqrt(n) about once in 10^9 times.
const RMS_SCATTER: f64 = 4.3;

/// The types in which a kernel may return an output: its own, and those that are at least as fine.
pub fn accepted_types(output: &Output) -> Vec<DType> {
    use DType::{BF16, E4M3, E4M3Fnuz, E5M2, F16, F32, F64, I32, I64};
    match output.dtype {
        own if output.in_place => vec![own],
        I32 => vec![I32, I64],
        own if own.is_float() => [F64, F32, F16, BF16, E4M3, E4M3Fnuz, E5M2]
            .into_iter()
            .filter(|other| other.roundoff() <= own.roundoff())
            .collect(),
        own => vec![own],
    }
}

/// Why a tensor cannot be this output.
pub fn misfit(output: &Output, view: &View) -> Option<String> {
    let Output { name, shape, dtype, .. } = output;
    let accepted = accepted_types(output);
    if view.shape != *shape {
        Some(format!("`{name}` has shape {:?}; expected {shape:?}", view.shape))
    } else if accepted.contains(&view.dtype) {
        None
    } else {
        let wider = if accepted.len() > 1 { " or wider" } else { "" };
        Some(format!("`{name}` has type {}; expected {dtype}{wider}", view.dtype))
    }
}

/// The tokens that the reference did not compute must at least have been written, without NaN.
pub fn forbids_nan(output: &Output, expected: &Expected) -> bool {
    let is_sampled = expected.elements.len() < output.shape.iter().product();
    is_sampled && !output.in_place && !output.partly_free
}

/// An error as a share of its bound. The element is wrong if this is above 1.
#[inline]
pub fn share_of_bound(error: f64, expected: &Element) -> f64 {
    if error == 0.0 { 0.0 } else { error / f64::from(expected.bound) }
}

/// The same share, for the value that a kernel gave.
pub fn bound_used(rule: Rule, dtype: DType, got: f64, expected: &Element) -> f64 {
    share_of_bound(rule.error(dtype, got, expected), expected)
}

/// The RMS of error / sigma as a share of its limit. The output is wrong if this is above 1.
pub fn rms_used(expected: &Expected, dtype: DType, rms: f64) -> f64 {
    let Rule::Budget { independent, .. } = expected.rule else { return 0.0 };
    // Allowing for errors that are alike takes two passes, so it is done only when it matters.
    if rms <= RMS_LIMIT {
        return rms / rms_limit(independent);
    }
    let noisy = with_sigma(expected);
    let own_error = (rms * rms - unlucky_rounding(noisy.clone(), dtype)).max(0.0).sqrt();
    own_error / rms_limit(independent.min(distinct(noisy)))
}

/// The RMS of error / sigma above which an output is wrong.
pub fn rms_threshold(expected: &Expected, dtype: DType) -> f64 {
    let Rule::Budget { independent, .. } = expected.rule else { return f64::INFINITY };
    threshold_of(with_sigma(expected), independent, dtype)
}

/// The same threshold, for chosen elements that each have a sigma.
pub fn threshold_of<'a>(
    elements: impl Iterator<Item = &'a Element> + Clone,
    independent: f64,
    dtype: DType,
) -> f64 {
    let limit = rms_limit(independent.min(distinct(elements.clone())));
    (limit * limit + unlucky_rounding(elements, dtype)).sqrt()
}

fn rms_limit(independent: f64) -> f64 {
    RMS_LIMIT.max(1.0 + RMS_SCATTER / independent.max(1.0).sqrt())
}

fn with_sigma(expected: &Expected) -> impl Iterator<Item = &Element> + Clone {
    expected.elements.iter().filter(|element| element.sigma > 0.0)
}

/// How many different values the output effectively holds: equal values have equal errors.
fn distinct<'a>(elements: impl Iterator<Item = &'a Element>) -> f64 {
    let mut counts = vec![0_u32; 1 << 16];
    let mut total = 0_u64;
    let mut sum_of_squares = 0_u64;
    for element in elements {
        let hash = (element.value as f32).to_bits().wrapping_mul(0x9E37_79B1) >> 16;
        let count = &mut counts[hash as usize];
        sum_of_squares += 2 * u64::from(*count) + 1;
        *count += 1;
        total += 1;
    }
    (total as f64).powi(2) / sum_of_squares as f64
}

/// How far the mean (error / sigma)² of the correctly rounded result exceeds its share of sigma.
/// Values that crowd near one midpoint all round by nearly half an ulp, not by a uniform amount.
fn unlucky_rounding<'a>(elements: impl Iterator<Item = &'a Element> + Clone, dtype: DType) -> f64 {
    let excess = |&Element { value, sigma, .. }: &Element| {
        let half_ulp = dtype.half_ulp(value);
        let error = (dtype.round(value) - value).abs().min(half_ulp);
        (error.powi(2) - half_ulp.powi(2) / 3.0) / f64::from(sigma).powi(2)
    };
    let total: f64 = elements.clone().map(excess).sum();
    (total / elements.count() as f64).max(0.0)
}
