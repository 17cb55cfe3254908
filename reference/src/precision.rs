//! What a kernel declares about its own arithmetic.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::error::require;
use crate::format::power_of_two;
use crate::{DType, Result};

pub(crate) const U32: f64 = DType::F32.roundoff();
/// Relative error of a sum of 128 products on FP8 tensor cores, which keep about 14 bits.
pub(crate) const FP8_SUM_ERROR: f64 = power_of_two(-10);
/// The RMS of one rounding's relative error, as a share of the unit roundoff.
pub(crate) const ROUNDING_RMS: f64 = 0.43;

/// A kernel's declared precision. The defaults (`None`) are meant to pass every mainstream kernel.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Precision {
    /// What P is rounded to before it meets V. Default: the type of `q`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub p: Option<DType>,
    /// What the weighted sum of V is kept in. Default: f32.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accumulator: Option<DType>,
    /// What the results of KV splits are rounded to before the merge. Default: the output's type.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub partials: Option<DType>,
    /// What scaled K and V are rounded to. Default: the output's type.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dequantized: Option<DType>,
    /// What scores are kept in. Default: f32.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scores: Option<DType>,
    /// What the steps of a fused element-wise chain are rounded to. Default: the output's type.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub intermediates: Option<DType>,
    /// Q is multiplied by the scale and rounded again.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub prescaled_q: bool,
    /// FP8 products with weights are summed on the tensor cores to the end, not promoted to f32.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub fast_accumulation: bool,
    /// Relative error of exp. Default: 2^-13.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exp_error: Option<f64>,
    /// Relative error of tanh. Default: 2^-11.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tanh_error: Option<f64>,
}

#[doc(hidden)]
impl Precision {
    pub fn exp_error(&self) -> f64 {
        self.exp_error.unwrap_or(power_of_two(-13))
    }

    pub fn tanh_error(&self) -> f64 {
        self.tanh_error.unwrap_or(power_of_two(-11))
    }

    /// Refuses a declaration so weak that it would be a tolerance in disguise.
    pub fn validate(&self) -> Result<()> {
        for (key, dtype, may_be_fp8) in [
            ("p", self.p, true),
            ("dequantized", self.dequantized, true),
            ("accumulator", self.accumulator, false),
            ("partials", self.partials, false),
            ("scores", self.scores, false),
            ("intermediates", self.intermediates, false),
        ] {
            let Some(dtype) = dtype else { continue };
            let allowed = dtype.is_float() && (may_be_fp8 || !dtype.is_fp8());
            require!(allowed, "precision `{key}` cannot be {dtype}");
        }
        for (key, error) in [("exp_error", self.exp_error()), ("tanh_error", self.tanh_error())] {
            let allowed = (0.0..=power_of_two(-4)).contains(&error);
            require!(allowed, "precision `{key}` is {error}; the limits are 0 and 2^-4");
        }
        Ok(())
    }
}
