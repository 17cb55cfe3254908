//! `selective_scan`: the recurrence of Mamba-2. For each token and head,
//!
//! ```text
//! Δ = clamp(softplus(dt + dt_bias))      S = exp(a Δ) S + Δ x bᵀ      out = (S c + d x) · silu(z)
//! ```

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::head::Head;
use super::recurrence::{Kind, Problem};
use super::states::{Drafts, Sequence, States};
use super::{confusions, probes};
use crate::approx::Approx;
use crate::bind::{Binder, FLOAT, finite_element, finite_row};
use crate::error::require;
use crate::ops::activation::{Activations, sigmoid, softplus};
use crate::params::require_finite;
use crate::probe::Probe;
use crate::{
    Approximation, Confusion, Expected, Op, Output, Precision, Result, Scope, Tensor, Work,
};

pub struct SelectiveScan;

impl Op for SelectiveScan {
    const NAME: &str = "selective_scan";
    const INPUTS: &[&str] = &[
        "x",
        "dt",
        "a",
        "b",
        "c",
        "dt_bias",
        "d",
        "z",
        "cu_seqlens_q",
        "initial_state",
        "state",
        "state_indices",
        "has_initial_state",
        "num_accepted",
    ];
    const OUTPUTS: &[&str] = &["out", "final_state", "state"];
    const CONFUSIONS: &[Confusion] = confusions::OF_THE_SCAN;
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

    fn bind<'a>(settings: Params, binder: &mut Binder<'a, '_>) -> Result<Problem<'a>> {
        settings.validate()?;
        let x = binder.required("x", FLOAT, &["T", "H", "P"])?;
        let b = binder.required("b", FLOAT, &["T", "G", "Ds"])?;
        let c = binder.required("c", FLOAT, &["T", "G", "Ds"])?;
        let [groups, heads] = [binder.width("G")?, binder.width("H")?];
        require!(
            heads.is_multiple_of(groups),
            "`x` has {heads} heads, which is not a multiple of the {groups} groups of `b`"
        );
        let is_by_channel = binder.get("d").is_some_and(|d| d.shape().len() > 1);
        let gates = Gates {
            settings,
            dt: binder.required("dt", FLOAT, &["T", "H"])?,
            a: binder.required("a", FLOAT, &["H"])?,
            d: binder.optional("d", FLOAT, if is_by_channel { &["H", "P"] } else { &["H"] })?,
            z: binder.optional("z", FLOAT, &["T", "H", "P"])?,
            is_skip_stepped: false,
        };
        let axes = ["H", "P", "Ds"];
        Ok(Problem {
            q: c,
            k: b,
            v: x,
            dt_bias: binder.optional("dt_bias", FLOAT, &["H"])?,
            kind: Kind::Scan(gates),
            states: States::bind(binder, &axes, settings.null_slot, Drafts::InSlotsOfTheirOwn)?,
            tokens: binder.size("T"),
            key_heads: groups,
            heads,
            key_size: binder.width("Ds")?,
            value_size: binder.width("P")?,
        })
    }

    fn params(problem: &Problem) -> Params {
        let Kind::Scan(gates) = problem.kind else { unreachable!("`bind` made it") };
        gates.settings
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    /// The step Δ is the softplus of `dt + dt_bias`.
    pub dt_softplus: bool,
    /// The least step.
    pub dt_min: f64,
    /// The largest step. Null is no limit.
    pub dt_max: Option<f64>,
    /// A slot that stands for padding, as negative ones do. vLLM's is 0.
    pub null_slot: Option<i64>,
}

impl Params {
    fn validate(&self) -> Result<()> {
        let Self { dt_min, dt_max, .. } = *self;
        require_finite("dt_min", dt_min)?;
        require!(dt_min >= 0.0, "`dt_min` is {dt_min}; it must not be negative");
        let dt_max = dt_max.unwrap_or(dt_min);
        require!(dt_min <= dt_max, "`dt_min` is {dt_min}, which is above the `dt_max` of {dt_max}");
        require_finite("dt_max", dt_max)
    }

    pub fn clamped(&self, step: f64) -> f64 {
        step.clamp(self.dt_min, self.dt_max.unwrap_or(f64::INFINITY))
    }
}

/// What only the scan has.
#[derive(Clone, Copy)]
pub struct Gates<'a> {
    pub settings: Params,
    pub dt: Tensor<'a>,
    pub a: Tensor<'a>,
    pub d: Option<Tensor<'a>>,
    pub z: Option<Tensor<'a>>,
    /// Only a confusion multiplies `d x` by Δ.
    pub(super) is_skip_stepped: bool,
}

impl Gates<'_> {
    /// Δ, and how far the roundings of the bias, the sum and Δ itself move it, per unit of roundoff.
    fn step(&self, problem: &Problem, token: usize, head: usize) -> Result<(f64, f64)> {
        let bias = problem.dt_bias.map_or(Ok(0.0), |bias| finite_element("dt_bias", bias, head))?;
        let dt = finite_element("dt", self.dt, token * problem.heads + head)? + bias;
        let (step, slope) =
            if self.settings.dt_softplus { (softplus(dt), sigmoid(dt)) } else { (dt, 1.0) };
        let step = self.settings.clamped(step);
        Ok((step, (slope * bias.hypot(dt)).hypot(step)))
    }

    /// Fills in the head's steps and decays.
    pub(super) fn apply(
        &self,
        problem: &Problem,
        sequence: &Sequence,
        head: usize,
        own: &mut Head,
    ) -> Result<()> {
        let a = finite_element("a", self.a, head)?;
        require!(a <= 0.0, "`a`[{head}] is {a}, so the state would grow; `a` is -exp(A_log)");
        for (at, token) in sequence.tokens.clone().enumerate() {
            (own.beta[at], own.step_slack[at]) = self.step(problem, token, head)?;
            own.gamma[[at, 0]] = a * own.beta[at];
        }
        own.rate = -a;
        own.softplus_factor = if self.settings.dt_softplus { -a } else { 0.0 };
        Ok(())
    }

    /// Adds `d x` to what a token read, and multiplies by its gate.
    pub(super) fn skip_and_gate(
        &self,
        problem: &Problem,
        precision: &Precision,
        [token, head]: [usize; 2],
        row: &mut [Approx],
    ) -> Result<()> {
        let functions = Activations::new(problem.v.dtype(), precision);
        let (place, kept) = (token * problem.heads + head, functions.kept);
        if let Some(d) = self.d {
            let d = match d.shape() {
                [_] => vec![finite_element("d", d, head)?; row.len()],
                _ => finite_row("d", d, head)?,
            };
            let factor =
                if self.is_skip_stepped { self.step(problem, token, head)?.0 } else { 1.0 };
            for ((y, d), x) in row.iter_mut().zip(d).zip(problem.v.row(place)) {
                *y = (*y + (Approx::exact(d).converted_to(kept) * (factor * x)).kept_in(kept))
                    .kept_in(kept);
            }
        }
        if let Some(z) = self.z {
            for (y, z) in row.iter_mut().zip(finite_row("z", z, place)?) {
                *y = (*y * functions.silu(Approx::exact(z), 1.0)).kept_in(crate::DType::F32);
            }
        }
        Ok(())
    }
}
