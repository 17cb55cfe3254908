//! Activation functions with their budgets, as steps of other operations.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use crate::approx::{Approx, Budget};
use crate::format::power_of_two;
use crate::precision::U32;
use crate::{DType, Precision};

/// The absolute error of 1 + erf, and that of 1 + tanh beside tanh's own. It covers the short
/// polynomials that libraries use.
const SUM_WITH_ONE_ERROR: f64 = power_of_two(-20);
/// From this argument on, every tanh gives 1.
const TANH_SATURATES: f64 = 16.0;
/// No GELU is steeper than this.
const GELU_SLOPE: f64 = 1.13;

/// The functions of one kernel.
#[derive(Clone, Copy)]
pub(super) struct Activations {
    /// The type that each step may be rounded to.
    pub kept: DType,
    exp_error: f64,
    tanh_error: f64,
}

impl Activations {
    pub fn new(input: DType, declared: &Precision) -> Self {
        Self {
            kept: declared.intermediates.unwrap_or(input),
            exp_error: declared.exp_error(),
            tanh_error: declared.tanh_error(),
        }
    }

    /// 1 / (1 + exp(-z))
    pub fn sigmoid(self, z: Approx) -> Approx {
        let value = sigmoid(z.value);
        // A kernel takes z to base 2 in f32. Far below zero, a first-order bound would be too small.
        let shift = z.bound + 2.0 * U32 * z.value.abs() + self.exp_error;
        let moved = (sigmoid(z.value + shift) - value).max(value - sigmoid(z.value - shift));
        // The exponential may overflow, and the division may be approximate.
        let rest = 4.0 * U32 * value + f64::from(f32::MIN_POSITIVE);
        let typical = (shift - z.bound + z.variance.sqrt()) / shift.max(f64::MIN_POSITIVE) * moved;
        let error = Budget { bound: moved, variance: typical * typical } + Budget::systematic(rest);
        Approx::new(value, error).kept_alike(self.kept)
    }

    /// g · sigmoid(alpha · g)
    pub fn silu(self, g: Approx, alpha: f64) -> Approx {
        let z = match alpha {
            1.0 => g,
            _ => (g * Approx::exact(alpha).kept_in(DType::F32)).kept_alike(self.kept),
        };
        (g * self.sigmoid(z)).kept_alike(self.kept)
    }

    /// g/2 · (1 + erf(g / √2))
    pub fn gelu(self, g: Approx) -> Approx {
        self.half_times(g, libm::erfc(-g.value * FRAC_1_SQRT_2), 0.0)
    }

    /// g/2 · (1 + tanh(sqrt(2/π) · (g + 0.044715 g³)))
    pub fn gelu_tanh(self, g: Approx) -> Approx {
        let inner = FRAC_2_PI.sqrt() * (g.value + 0.044715 * g.value.powi(3));
        let sum = 2.0 * sigmoid(2.0 * inner);
        let of_tanh = if inner.abs() < TANH_SATURATES { self.tanh_error } else { 0.0 };
        // Some kernels form the sum from an exponential.
        let of_exp = self.exp_error * sum * (1.0 - sum / 2.0);
        self.half_times(g, sum, (of_tanh * (sum - 1.0).abs()).max(of_exp))
    }

    /// g/2 times a sum with 1. That sum cancels at negative g, so its error is an absolute one.
    fn half_times(self, g: Approx, sum: f64, error: f64) -> Approx {
        let half = g.value / 2.0;
        g.through(half * sum, GELU_SLOPE)
            .with_error(Budget::systematic(half.abs() * (error + SUM_WITH_ONE_ERROR)))
            .kept_alike(self.kept)
    }
}

pub(super) fn sigmoid(z: f64) -> f64 {
    (1.0 + libm::exp(-z)).recip()
}

/// ln(1 + e^x), accurate in both tails.
pub(super) fn softplus(x: f64) -> f64 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}
