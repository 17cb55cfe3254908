//! Measures a kernel's arithmetic from outside.
//!
//! That a result would pass under a weaker precision is no evidence of that precision, since any
//! small fault passes under one that is weak enough. A probe is an input on which one rounding
//! decides the output. Each has a control: a like input on which that rounding changes nothing.
//!
//! Probes rewrite the values of a real call and keep its shapes, types and strides, because a
//! kernel's arithmetic may differ from one code path to the next.

mod measured;
mod rig;
pub(crate) mod sums;
pub(crate) mod weights;

pub use measured::{Finding, Measured, coarseness};
pub(crate) use rig::Rig;

use crate::call::Call;
use crate::{DType, Memory, Result};

/// A kernel that can be called again.
pub trait Kernel {
    /// One row of an output, which is a run along its last axis. `None` if the kernel refused the
    /// call, crashed or did not return that output.
    fn run(
        &mut self,
        call: &Call,
        memory: &mut Memory,
        output: &str,
        row: usize,
    ) -> Option<Vec<f64>>;
}

/// The probes of one operation. They note what they find in the rig.
pub type Probe = fn(&mut Rig) -> Result<()>;

/// The types that a value may be rounded to, finest first. Each loses 2^-n when it is added to 1,
/// and the type before it does not.
pub(crate) const NARROW_TYPES: [(DType, i32); 4] =
    [(DType::F16, 12), (DType::BF16, 9), (DType::E4M3, 5), (DType::E5M2, 3)];

/// The largest power of two that every FP8 type holds.
pub(crate) const LARGE: f64 = 128.0;

/// The largest power of two that is not above the magnitude of `x`.
pub(crate) fn binade(x: f64) -> f64 {
    x.abs().log2().floor().exp2()
}

/// The nearest number with three significant bits, which every type holds.
pub(crate) fn shortened(x: f64) -> f64 {
    let step = binade(x) / 4.0;
    if x == 0.0 { 0.0 } else { (x / step).round() * step }
}

/// Whether `got` is within this share of `expected`.
pub(crate) fn is_near(got: f64, expected: f64, share: f64) -> bool {
    (got - expected).abs() <= share * expected.abs()
}

/// A relative error to declare for a function whose samples were off by up to `error`. The samples
/// may have missed its worst point. `None` if no declaration allows that much.
pub(crate) fn declarable(error: f64) -> Option<f64> {
    let most = crate::Precision::LARGEST_FUNCTION_ERROR;
    (error <= most).then(|| (4.0 * binade(error)).min(most))
}
