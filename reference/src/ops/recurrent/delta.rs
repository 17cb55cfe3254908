//! `gated_delta_rule`: the recurrence of Gated DeltaNet and of KDA. For each token and head,
//!
//! ```text
//! S = diag(exp(γ)) S      w = β (v - kᵀ S)      S = S + k wᵀ      out = scale · qᵀ S
//! ```
//!
//! γ comes from `g`, for the head or for each key channel.

use ndarray::Array2;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::head::Head;
use super::recurrence::{Kind, Problem};
use super::states::{Drafts, Sequence, States};
use super::{confusions, probes};
use crate::bind::{Binder, FLOAT, finite_element, read_finite};
use crate::error::require;
use crate::ops::activation::{sigmoid, softplus};
use crate::params::{require_finite, require_positive};
use crate::probe::Probe;
use crate::{Approximation, Confusion, Expected, Op, Output, Result, Scope, Tensor, Work};

/// Above 2, a write overshoots and the state can explode. The rest is room for rounded keys.
const LARGEST_STEP: f64 = 2.1;

pub struct GatedDeltaRule;

impl Op for GatedDeltaRule {
    const NAME: &str = "gated_delta_rule";
    const INPUTS: &[&str] = &[
        "q",
        "k",
        "v",
        "g",
        "beta",
        "a_log",
        "dt_bias",
        "cu_seqlens_q",
        "initial_state",
        "state",
        "state_indices",
        "has_initial_state",
        "num_accepted",
    ];
    const OUTPUTS: &[&str] = &["out", "final_state", "state"];
    const CONFUSIONS: &[Confusion] = confusions::OF_THE_DELTA_RULE;
    const APPROXIMATIONS: &[Approximation] = &[];
    const PROBE: Option<Probe> = Some(probes::probe::<Self>);
    const MEASURES_INTERMEDIATES: bool = true;

    type Params = Params;
    type Problem<'a> = Problem<'a>;

    fn expect(problem: &Problem, scope: &Scope) -> Result<Vec<Expected>> {
        problem.expect(scope)
    }

    fn outputs(problem: &Problem) -> Vec<Output> {
        problem.outputs()
    }

    fn work(problem: &Problem) -> Work {
        problem.work()
    }

    fn bind<'a>(mut settings: Params, binder: &mut Binder<'a, '_>) -> Result<Problem<'a>> {
        let q = binder.required("q", FLOAT, &["T", "Hk", "Dk"])?;
        let k = binder.required("k", FLOAT, &["T", "Hk", "Dk"])?;
        let v = binder.required("v", FLOAT, &["T", "Hv", "Dv"])?;
        let [key_heads, heads] = [binder.width("Hk")?, binder.width("Hv")?];
        let [key_size, value_size] = [binder.width("Dk")?, binder.width("Dv")?];
        require!(
            heads.is_multiple_of(key_heads),
            "`v` has {heads} heads, which is not a multiple of the {key_heads} of `k`"
        );
        let is_by_channel = binder.any_shape("g", FLOAT)?.shape().len() > 2;
        let axes: &[&str] = if is_by_channel { &["T", "Hv", "Dk"] } else { &["T", "Hv"] };
        let g = binder.required("g", FLOAT, axes)?;
        let beta = binder.required("beta", FLOAT, &["T", "Hv"])?;
        let a_log = match settings.gate {
            Gate::Log => None,
            _ => Some(binder.required("a_log", FLOAT, &["Hv"])?),
        };
        for name in ["a_log", "dt_bias"] {
            let is_idle = a_log.is_none() && binder.get(name).is_some();
            require!(!is_idle, "`{name}` is given, but the `gate` log does not use it");
        }
        let dt_bias = binder.optional("dt_bias", FLOAT, &axes[1..])?;
        let scale = *settings.scale.get_or_insert((key_size as f64).sqrt().recip());
        settings.validate(scale)?;
        let axes = match settings.state_layout {
            StateLayout::Kv => ["Hv", "Dk", "Dv"],
            StateLayout::Vk => ["Hv", "Dv", "Dk"],
        };
        Ok(Problem {
            q,
            k,
            v,
            dt_bias,
            kind: Kind::Delta(Gates { settings, scale, g, beta, a_log, is_by_channel }),
            states: States::bind(binder, &axes, settings.null_slot, Drafts::InSlotsOfTheirOwn)?,
            tokens: binder.size("T"),
            key_heads,
            heads,
            key_size,
            value_size,
        })
    }

    fn params(problem: &Problem) -> Params {
        let Kind::Delta(gates) = problem.kind else { unreachable!("`bind` made it") };
        gates.settings
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    /// Multiplies q, after its norm. Default: 1 / sqrt(Dk).
    pub scale: Option<f64>,
    /// Each head of q and k becomes x / sqrt(Σ x² + eps).
    pub qk_l2norm: bool,
    /// Is added under the root of `qk_l2norm`.
    pub eps: f64,
    /// How `g` gives γ, the logarithm of the decay.
    pub gate: Gate,
    /// The least γ of the gate `bounded`.
    pub gate_lower_bound: f64,
    /// The input `beta` is a logit.
    pub beta_sigmoid: bool,
    /// Multiplies β, after any sigmoid.
    pub beta_scale: f64,
    /// The axes of one head's state: keys and values, or values and keys.
    pub state_layout: StateLayout,
    /// A slot that stands for padding, as negative ones do. vLLM's is 0.
    pub null_slot: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Gate {
    /// γ = g.
    Log,
    /// γ = -exp(a_log) · softplus(g + dt_bias).
    Softplus,
    /// γ = gate_lower_bound · sigmoid(exp(a_log) · (g + dt_bias)).
    Bounded,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
pub enum StateLayout {
    Kv,
    Vk,
}

impl Default for Params {
    fn default() -> Self {
        Self {
            scale: None,
            qk_l2norm: false,
            eps: 1e-6,
            gate: Gate::Log,
            gate_lower_bound: -5.0,
            beta_sigmoid: false,
            beta_scale: 1.0,
            state_layout: StateLayout::Kv,
            null_slot: None,
        }
    }
}

impl Params {
    fn validate(&self, scale: f64) -> Result<()> {
        require_finite("scale", scale)?;
        require_positive("eps", self.eps)?;
        require_finite("beta_scale", self.beta_scale)?;
        let bound = self.gate_lower_bound;
        require!(bound < 0.0, "`gate_lower_bound` is {bound}; it must be negative");
        require_finite("gate_lower_bound", bound)
    }
}

/// What only the delta rule has.
#[derive(Clone, Copy)]
pub struct Gates<'a> {
    pub settings: Params,
    pub scale: f64,
    pub g: Tensor<'a>,
    pub beta: Tensor<'a>,
    pub a_log: Option<Tensor<'a>>,
    /// `g` has an entry for each key channel, as in KDA.
    pub is_by_channel: bool,
}

impl Gates<'_> {
    /// Normalises and scales the head's queries and keys, and fills in its gates.
    pub(super) fn apply(
        &self,
        problem: &Problem,
        sequence: &Sequence,
        head: usize,
        own: &mut Head,
    ) -> Result<()> {
        let settings = self.settings;
        if settings.qk_l2norm {
            for mut row in own.q.rows_mut().into_iter().chain(own.k.rows_mut()) {
                let squares: f64 = row.iter().map(|x| x * x).sum();
                row /= (squares + settings.eps).sqrt();
            }
        }
        own.q *= self.scale;
        own.predicts = true;

        let width = if self.is_by_channel { problem.key_size } else { 1 };
        let a_log = self.a_log.map_or(Ok(0.0), |a_log| finite_element("a_log", a_log, head))?;
        let rate = libm::exp(a_log);
        own.softplus_factor = if settings.gate == Gate::Softplus { rate } else { 0.0 };
        let mut bias = vec![0.0; width];
        if let Some(dt_bias) = problem.dt_bias {
            read_finite("dt_bias", dt_bias, head * width, &mut bias)?;
        }
        own.gamma = Array2::zeros((own.tokens(), width));
        for (at, token) in sequence.tokens.clone().enumerate() {
            let place = token * problem.heads + head;
            let gamma = own.gamma.row_mut(at).into_slice().expect("rows are contiguous");
            read_finite("g", self.g, place * width, gamma)?;
            for (column, (g, bias)) in gamma.iter_mut().zip(&bias).enumerate() {
                *g = match settings.gate {
                    Gate::Log => *g,
                    Gate::Softplus => -rate * softplus(*g + bias),
                    Gate::Bounded => settings.gate_lower_bound * sigmoid(rate * (*g + bias)),
                };
                require!(
                    *g <= 0.0,
                    "`g`{:?} gives γ = {g}, so the state would grow; `g` is the logarithm of the decay",
                    self.g.view.index_of(place * width + column)
                );
            }

            let beta = finite_element("beta", self.beta, place)?;
            own.beta[at] =
                settings.beta_scale * if settings.beta_sigmoid { sigmoid(beta) } else { beta };
            let step = own.beta[at] * own.k.row(at).iter().map(|k| k * k).sum::<f64>();
            require!(
                (0.0..=LARGEST_STEP).contains(&step),
                "`beta`[{token}, {head}] and `k` give β · Σ k² = {step:.3}; the limits are 0 and \
                 {LARGEST_STEP}, past which the state can explode (is `qk_l2norm` or `beta_sigmoid` missing?)"
            );
        }
        Ok(())
    }
}
