//! `moe_route`: each token's best experts, and their weights.
//!
//! ```text
//! score        = softmax(logits), or sigmoid(logits)
//! topk_ids     = the top_k experts by score + bias, among those of the best groups
//! topk_weights = routed_scale · score[topk_ids], divided by their sum with `renormalize`
//! ```

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::groups::Groups;
use crate::approx::sum_error;
use crate::bind::{Binder, FLOAT, finite_values};
use crate::expected::require_room;
use crate::params::{require_finite, required, within};
use crate::precision::U32;
use crate::probe::Probe;
use crate::ranking::Ranking;
use crate::{
    Approximation, Confusion, DType, Element, Expected, Fault, Op, Output, Precision, Result, Rule,
    Scope, Tensor, Work,
};

pub struct MoeRoute;

impl Op for MoeRoute {
    const NAME: &str = "moe_route";
    const INPUTS: &[&str] = &["logits", "bias"];
    const OUTPUTS: &[&str] = &["topk_ids", "topk_weights"];
    const CONFUSIONS: &[Confusion] = CONFUSIONS;
    const APPROXIMATIONS: &[Approximation] = &[];
    const PROBE: Option<Probe> = None;

    type Params = Params;
    type Problem<'a> = Problem<'a>;

    /// Any choice among equal keys is right, so the weights are judged on the kernel's own choice.
    fn expect(problem: &Problem, scope: &Scope) -> Result<Vec<Expected>> {
        let settings = problem.settings;
        let top_k = problem.top_k;
        let [ids, weights] = problem.outputs();
        require_room("topk_ids", problem.tokens, problem.experts)?;
        let bias = problem
            .bias
            .map_or(Ok(vec![0.0; problem.experts]), |bias| finite_values("bias", bias))?;
        let scores = Arc::new(Vec::from_iter(
            (0..problem.tokens).map(|token| problem.scores(token, &scope.precision)),
        ));
        let key = |(score, bias): (&Element, &f64)| {
            let value = DType::F32.round(score.value + bias);
            Element { value, bound: score.bound + (2.0 * U32 * value.abs()) as f32, sigma: 0.0 }
        };
        let keys = Vec::from_iter(
            scores.iter().map(|scores| Ranking(scores.iter().zip(&bias).map(key).collect())),
        );
        let groups = problem.groups;
        let best = Vec::from_iter(keys.iter().map(|keys| groups.best(keys, top_k)));

        let weights = Expected::all_rows(&weights, Rule::Values, |token, row| {
            row.copy_from_slice(&weights_of(
                &settings,
                best[token].iter().map(|expert| scores[token][*expert]).collect(),
            ));
            Ok(())
        })?;
        let weights = weights.judged_by(move |token, got, returned| {
            let chosen = returned.get("topk_ids")?.row(token);
            let score = |expert: &f64| scores[token].get(*expert as usize).copied();
            let due = weights_of(&settings, chosen.iter().map(score).collect::<Option<_>>()?);
            let is_near = |at: &usize| (got[*at] - due[*at].value).abs() <= due[*at].bound.into();
            let column = (0..top_k).find(|at| !is_near(at))?;
            let Element { value, bound, .. } = due[column];
            Some(Fault {
                column,
                what: format!(
                    "weighs expert {} with {:e}; expected {:e} ± {bound:.1e}",
                    chosen[column], got[column] as f32, value as f32
                ),
            })
        });
        let ids = Expected::whole(
            &ids,
            Rule::Values,
            best.iter().flatten().map(|expert| *expert as f64),
        )?;
        Ok(vec![ids.judged_by(move |token, got, _| groups.fault(&keys[token], got)), weights])
    }

    fn outputs(problem: &Problem) -> Vec<Output> {
        problem.outputs().into()
    }

    fn work(_: &Problem) -> Work {
        Work::MEMORY_ONLY
    }

    fn bind<'a>(settings: Params, binder: &mut Binder<'a, '_>) -> Result<Problem<'a>> {
        require_finite("routed_scale", settings.routed_scale)?;
        let logits = binder.required("logits", FLOAT, &["M", "E"])?;
        let bias = binder.optional("bias", FLOAT, &["E"])?;
        let tokens = binder.size("M");
        let experts = binder.width("E")?;
        let top_k = within("top_k", required("top_k", settings.top_k)?, 1..=experts)?;
        let groups = Groups::new(&settings, experts, top_k, bias.is_some())?;
        Ok(Problem { settings, logits, bias, tokens, experts, top_k, groups })
    }

    fn params(problem: &Problem) -> Params {
        problem.settings
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    /// Experts for each token. Required.
    pub top_k: Option<usize>,
    /// What turns logits into weights.
    pub scoring: Scoring,
    /// The chosen weights are divided by their sum, unless that is 0.
    pub renormalize: bool,
    /// The last factor of the weights.
    pub routed_scale: f64,
    /// The experts form this number of equal groups of neighbours.
    pub num_groups: usize,
    /// The number of best groups whose experts may be chosen. Null is all groups.
    pub topk_groups: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Scoring {
    Softmax,
    Sigmoid,
}

impl Default for Params {
    fn default() -> Self {
        Self {
            top_k: None,
            scoring: Scoring::Softmax,
            renormalize: false,
            routed_scale: 1.0,
            num_groups: 1,
            topk_groups: None,
        }
    }
}

pub struct Problem<'a> {
    pub settings: Params,
    pub logits: Tensor<'a>,
    pub bias: Option<Tensor<'a>>,
    pub tokens: usize,
    pub experts: usize,
    pub top_k: usize,
    pub groups: Groups,
}

impl<'a> Problem<'a> {
    fn outputs(&self) -> [Output; 2] {
        let shape = [self.tokens, self.top_k];
        [
            Output::indices("topk_ids", &shape),
            Output::float("topk_weights", DType::F32, &shape).along(&["row", "column"]),
        ]
    }

    /// A token's weight for every expert.
    fn scores(&self, token: usize, precision: &Precision) -> Vec<Element> {
        let logits = self.logits.row(token);
        let top = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let sum: f64 = logits.iter().map(|logit| (logit - top).exp()).sum();
        let score = |logit: f64| {
            let (exact, argument) = match self.settings.scoring {
                Scoring::Softmax => ((logit - top).exp() / sum, logit - top),
                Scoring::Sigmoid => (1.0 / (1.0 + (-logit).exp()), logit),
            };
            let value = if exact.is_nan() { 0.0 } else { DType::F32.round(exact) };
            let relative = self.score_error(argument, precision);
            Element { value, bound: (value * relative) as f32 + f32::MIN_POSITIVE, sigma: 0.0 }
        };
        logits.iter().copied().map(score).collect()
    }

    /// The relative error of a score whose exponential has this argument.
    fn score_error(&self, argument: f64, precision: &Precision) -> f64 {
        // Past 128 the exponential is 0 or infinite in f32, however its argument is rounded.
        let roundings = U32 * (8.0 + 3.0 * argument.abs().min(128.0));
        2.0 * precision.exp_error() + sum_error::running(self.experts) + roundings
    }
}

/// The weights of the chosen experts, from their scores.
fn weights_of(settings: &Params, chosen: Vec<Element>) -> Vec<Element> {
    let (sum, error) = chosen.iter().fold((0.0, 0.0), |(sum, error), score| {
        (sum + score.value, error + f64::from(score.bound))
    });
    let (divisor, doubt) =
        if settings.renormalize && sum != 0.0 { (sum, error / sum) } else { (1.0, 0.0) };
    let factor = settings.routed_scale / divisor;
    let rounding = 4.0 * U32 + sum_error::running(chosen.len());
    let weight = |Element { value, bound, .. }: &Element| {
        let bound = (f64::from(*bound) + value * (doubt + rounding)) * factor.abs();
        Element { value: value * factor, bound: bound as f32, sigma: 0.0 }
    };
    chosen.iter().map(weight).collect()
}

const CONFUSIONS: &[Confusion] = &[
    Confusion::new("renormalize-ignored", "does not divide the weights by their sum", |call| {
        call.set("renormalize", false)
    }),
    Confusion::new("routed-scale-ignored", "does not multiply by `routed_scale`", |call| {
        call.ignore_scales(&["routed_scale"])
    }),
    Confusion::new("groups-ignored", "chooses among the experts of all groups", |call| {
        call.set("topk_groups", ())
    }),
    Confusion::new("expert-bias-ignored", "selects without the bias", |call| call.ignore("bias")),
];
