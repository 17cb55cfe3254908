//! `rms_norm`: divides each row by its root mean square, with what engines fuse into that step.
//!
//! ```text
//! h = x + residual                                  also an output, rounded to its type
//! h = h · act(gate)                                 if the gate comes before
//! h = h - mean(h)                                   with `center`, as in a layer norm
//! y = h / sqrt(mean(h²) + eps) · (weight_offset + weight) + bias
//! y = y · act(gate)                                 if it comes after
//! ```
//!
//! `maths` has these lines as code, with their budget.

mod confusions;
mod maths;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::fp8::fused::Ending;
use super::fp8::quantize;
use crate::bind::{Binder, FLOAT};
use crate::params::{require_finite, require_positive};
use crate::probe::Probe;
use crate::{
    Addition, Approximation, Confusion, Expected, Op, Output, Result, Scope, Tensor, Work,
};

pub struct RmsNorm;

impl Op for RmsNorm {
    const NAME: &str = "rms_norm";
    const INPUTS: &[&str] = &["x", "weight", "residual", "gate", "scale", "bias"];
    const OUTPUTS: &[&str] = &["y", "q", "scale", "residual"];
    const CONFUSIONS: &[Confusion] = confusions::ALL;
    const ADDITIONS: &[Addition] =
        &[Addition::of_params(&["center"]), Addition::of_inputs("bias", &["bias"])];
    const APPROXIMATIONS: &[Approximation] = &[];
    const PROBE: Option<Probe> = None;
    const IS_EXACT_WHEN_TIGHT: bool = false;

    type Params = Params;
    type Problem<'a> = Problem<'a>;

    fn expect(problem: &Problem, scope: &Scope) -> Result<Vec<Expected>> {
        maths::expect(problem, scope, |norm, row| {
            norm.mean_square(row).map(|mean| norm.with_eps(mean))
        })
    }

    fn outputs(problem: &Problem) -> Vec<Output> {
        problem.ending.outputs().into_iter().chain(problem.residual_output()).collect()
    }

    fn work(_: &Problem) -> Work {
        Work::MEMORY_ONLY
    }

    fn bind<'a>(settings: Params, binder: &mut Binder<'a, '_>) -> Result<Problem<'a>> {
        require_positive("eps", settings.eps)?;
        require_finite("weight_offset", settings.weight_offset)?;
        let rank = |name: &str| binder.get(name).map(|tensor| tensor.shape().len());
        let has_heads = rank("x") == Some(3);
        let axes: &[&str] = if has_heads { &["T", "H", "D"] } else { &["T", "D"] };
        let [weight_axes, bias_axes] = ["weight", "bias"].map(|name| -> &[&str] {
            if has_heads && rank(name) == Some(2) { &["H", "D"] } else { &["D"] }
        });

        let x = binder.required("x", FLOAT, axes)?;
        let y = Output::float("y", x.dtype(), x.shape());
        let y = if has_heads { y } else { y.along(&["token", "channel"]) };
        Ok(Problem {
            settings,
            x,
            heads: if has_heads { binder.width("H")? } else { 1 },
            width: binder.width("D")?,
            weight: binder.optional("weight", FLOAT, weight_axes)?,
            bias: binder.optional("bias", FLOAT, bias_axes)?,
            residual: binder.optional("residual", FLOAT, axes)?,
            gate: binder.optional("gate", FLOAT, axes)?,
            ending: Ending::bind(y, settings.quantize, binder)?,
        })
    }

    fn params(problem: &Problem) -> Params {
        problem.settings
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    /// Is added to the mean square, under the root.
    pub eps: f64,
    /// Is added to `weight`. Gemma 3 and Qwen3.5 have 1.
    pub weight_offset: f64,
    /// Whether the row's mean is subtracted first, which makes this a layer norm.
    pub center: bool,
    /// Whether `gate` multiplies the result, or the row before it is normalised.
    pub gate_order: GateOrder,
    /// The function of `gate`.
    pub gate_activation: GateActivation,
    /// The parameters of an `fp8_quantize` that takes `y`, with a row for each token. The outputs `q`
    /// and `scale` then replace `y`.
    pub quantize: Option<quantize::Params>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum GateOrder {
    After,
    Before,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum GateActivation {
    Silu,
    Sigmoid,
}

impl Default for Params {
    fn default() -> Self {
        Self {
            eps: 1e-6,
            weight_offset: 0.0,
            center: false,
            gate_order: GateOrder::After,
            gate_activation: GateActivation::Silu,
            quantize: None,
        }
    }
}

pub struct Problem<'a> {
    pub settings: Params,
    pub x: Tensor<'a>,
    /// One row for all heads, or one for each.
    pub weight: Option<Tensor<'a>>,
    /// Likewise.
    pub bias: Option<Tensor<'a>>,
    pub residual: Option<Tensor<'a>>,
    pub gate: Option<Tensor<'a>>,
    /// 1 if `x` is a matrix.
    pub heads: usize,
    pub width: usize,
    pub ending: Ending<'a>,
}

impl Problem<'_> {
    /// Whether it has the mean or the bias of a layer norm.
    pub fn is_layer_norm(&self) -> bool {
        self.settings.center || self.bias.is_some()
    }

    fn residual_output(&self) -> Option<Output> {
        self.residual.map(|given| Output::exact("residual", given.dtype(), given.shape()))
    }
}
