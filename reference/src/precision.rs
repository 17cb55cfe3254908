//! What a kernel declares about its own arithmetic.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::error::require;
use crate::format::power_of_two;
use crate::{DType, Inputs, Result};

pub(crate) const U32: f64 = DType::F32.roundoff();
/// Relative error of a sum of 128 products on FP8 tensor cores, which keep about 14 bits.
pub(crate) const FP8_SUM_ERROR: f64 = power_of_two(-10);
/// FP8 tensor cores hand their sum to f32 after this many terms, unless a kernel leaves that out.
pub const PROMOTED_TERMS: usize = 128;
/// What an unpromoted FP8 sum loses with each term, as a share of the sum so far.
pub(crate) const UNPROMOTED_ERROR: f64 = power_of_two(-14);
/// The RMS of one rounding's relative error, as a share of the unit roundoff.
pub(crate) const ROUNDING_RMS: f64 = 0.43;

/// A kernel's declared precision. The defaults (`None`) are meant to pass every mainstream kernel.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Precision {
    /// The type that the softmax weights, P, are rounded to before they multiply V. Default: the type of `q`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub p: Option<DType>,
    /// What Q is rounded to, such as the FP8 type of the cache. Default: its own type.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub q: Option<DType>,
    /// What a running sum is kept in: of V, of a product, or of the experts. Default: f32.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accumulator: Option<DType>,
    /// What the results of KV splits are rounded to before the merge. Default: the output's type.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub partials: Option<DType>,
    /// What scaled K and V, or the operands of a product with weights, are rounded to. Default: the output's type.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dequantized: Option<DType>,
    /// What scores are kept in, of attention or of a router. Default: f32.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scores: Option<DType>,
    /// What the steps of a fused element-wise chain, or the operands of a recurrence, are rounded to. Default: the output's type.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub intermediates: Option<DType>,
    /// What the state of a recurrence is rounded to between tokens. Default: the type that it is stored in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<DType>,
    /// The most tokens that a recurrence takes at once; 1 is token by token. Default: 128, and 256 for the scan.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chunk: Option<usize>,
    /// What a scan adds `dt` and its bias in, and keeps the step in. Default: f32.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dt: Option<DType>,
    /// Q or K is multiplied by the scale and rounded again.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub prescaled_q: bool,
    /// FP8 products, with weights or of P and V, are summed on the tensor cores to the end, not promoted to f32.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub fast_accumulation: bool,
    /// Values are rounded toward zero (truncated), not to nearest.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub round_toward_zero: bool,
    /// Subnormal values of P, of an f16 V and of the output become zero.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub flush_subnormals: bool,
    /// Float activations are quantized to 8 bits, in blocks, before they meet quantized weights, as in ggml.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub int8_activations: bool,
    /// With `int8_activations`, the offsets of the weights meet the unrounded activations, as in ggml on CUDA.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub unrounded_offsets: bool,
    /// Beside `int8` activations, the scales of the weights become multiples of 1/4096 of the largest.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub integer_scales: bool,
    /// Relative error of exp. Default: 2^-13.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exp_error: Option<f64>,
    /// Relative error of tanh. Default: 2^-11.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tanh_error: Option<f64>,
}

#[doc(hidden)]
impl Precision {
    /// The largest relative error that may be declared for exp or tanh.
    pub const LARGEST_FUNCTION_ERROR: f64 = power_of_two(-4);

    /// The longest chunk that may be declared.
    pub const LONGEST_CHUNK: usize = 1024;

    /// The weakest declaration that is legal.
    pub fn weakest() -> Self {
        let fp8 = Some(DType::E5M2);
        let bf16 = Some(DType::BF16);
        Self {
            p: fp8,
            q: fp8,
            dequantized: fp8,
            accumulator: bf16,
            partials: bf16,
            scores: bf16,
            intermediates: bf16,
            state: bf16,
            dt: bf16,
            chunk: Some(Self::LONGEST_CHUNK),
            prescaled_q: true,
            fast_accumulation: true,
            round_toward_zero: true,
            flush_subnormals: true,
            int8_activations: true,
            unrounded_offsets: true,
            integer_scales: true,
            exp_error: Some(Self::LARGEST_FUNCTION_ERROR),
            tanh_error: Some(Self::LARGEST_FUNCTION_ERROR),
        }
    }

    /// Whether it allows more than the default does in a call whose output has this type.
    pub fn is_weak(&self, out: DType) -> bool {
        let is_coarser = |dtype: Option<DType>, than: DType| {
            dtype.is_some_and(|own| own.roundoff() > than.roundoff())
        };
        let default = Self::default();
        [self.p, self.q, self.dequantized, self.partials].iter().any(|own| is_coarser(*own, out))
            || [self.accumulator, self.scores, self.state, self.dt]
                .iter()
                .any(|own| is_coarser(*own, DType::F32))
            || [
                self.prescaled_q,
                self.fast_accumulation,
                self.round_toward_zero,
                self.flush_subnormals,
                self.int8_activations,
                self.integer_scales,
            ]
            .contains(&true)
            || self.exp_error() > default.exp_error()
            || self.tanh_error() > default.tanh_error()
    }

    /// What is left of this declaration on the inputs of a tight case, whose values FP8 holds exactly,
    /// whose sums have one term, and whose exponents are 0 or negligible. What costs no more than a
    /// 16-bit rounding stays.
    pub(crate) fn on_exact_inputs(&self, inputs: &Inputs) -> Self {
        let default = Self::default();
        let not_fp8 = |dtype: DType| if dtype.is_fp8() { DType::BF16 } else { dtype };
        let narrow_sums = [self.partials, self.accumulator]
            .into_iter()
            .flatten()
            .filter(|dtype| dtype.size() == 2);
        Self {
            p: self.p.or(inputs.get("q").map(|q| q.dtype()).filter(|q| q.is_fp8())).map(not_fp8),
            q: self.q.map(not_fp8),
            dequantized: self.dequantized.map(not_fp8),
            // A narrow accumulator rounds the one term once.
            accumulator: None,
            partials: narrow_sums
                .max_by(|a, b| a.roundoff().total_cmp(&b.roundoff()))
                .or(self.partials),
            fast_accumulation: false,
            exp_error: Some(self.exp_error().min(default.exp_error())),
            tanh_error: Some(self.tanh_error().min(default.tanh_error())),
            ..self.clone()
        }
    }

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
            ("q", self.q, true),
            ("dequantized", self.dequantized, true),
            ("accumulator", self.accumulator, false),
            ("partials", self.partials, false),
            ("scores", self.scores, false),
            ("intermediates", self.intermediates, false),
            ("state", self.state, false),
            ("dt", self.dt, false),
        ] {
            let Some(dtype) = dtype else { continue };
            let allowed = dtype.is_float() && (may_be_fp8 || !dtype.is_fp8());
            require!(allowed, "precision `{key}` cannot be {dtype}");
        }
        let (chunk, longest) = (self.chunk.unwrap_or(1), Self::LONGEST_CHUNK);
        require!(
            (1..=longest).contains(&chunk),
            "precision `chunk` is {chunk}; the limits are 1 and {longest}"
        );
        for (key, error) in [("exp_error", self.exp_error()), ("tanh_error", self.tanh_error())] {
            let allowed = (0.0..=Self::LARGEST_FUNCTION_ERROR).contains(&error);
            require!(allowed, "precision `{key}` is {error}; the limits are 0 and 2^-4");
        }
        Ok(())
    }
}
