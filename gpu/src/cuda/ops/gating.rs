//! The activation between an expert's two products, as `gating.cuh` takes it.

use kernproof_reference::DType;
use kernproof_reference::ops::gated_activation::Layout;
use kernproof_reference::ops::moe::fused::Problem;

use crate::cuda::args::{CType, c_struct};

c_struct!(Gating {
    activation: i32,
    interleaved: i32,
    /// Whether the activation is rounded before it meets the other factor.
    rounds: i32,
    /// What the result is rounded to.
    dtype: i32,
    limit: f32,
    alpha: f32,
    up_offset: f32,
    padding: i32,
});

impl CType for Gating {
    const NAME: &str = "Gating";
}

impl Gating {
    pub fn new(problem: &Problem, dtype: DType) -> Self {
        let settings = &problem.settings;
        Self {
            activation: settings.activation as i32,
            interleaved: (settings.layout == Layout::Interleaved).into(),
            rounds: settings.round_activation.into(),
            dtype: dtype as i32,
            limit: settings.limit.unwrap_or(f64::INFINITY) as f32,
            alpha: settings.alpha as f32,
            up_offset: settings.up_offset as f32,
            padding: 0,
        }
    }
}
