//! The scores of a router, and the weights that follow from them, with their budgets.

use super::route::{Params, Problem, Scoring};
use crate::approx::{Budget, sum_error};
use crate::bind::finite_values;
use crate::error::refuse;
use crate::expected::require_room;
use crate::ops::activation::softplus;
use crate::precision::U32;
use crate::{DType, Element, Precision, Result};

/// transformers adds this to the sum of DeepSeek's weights before it divides by it.
const GUARD_OF_SUM: f64 = 1e-20;

pub(super) struct Scores {
    settings: Params,
    exp_error: f64,
    /// The 16-bit type that the kernel declares for its scores.
    narrow: Option<DType>,
    /// By token and expert, as f32.
    pub rounded: Vec<Vec<Element>>,
    /// With shared experts, the logits, whose sigmoids are not rounded.
    logits: Vec<Vec<f64>>,
    /// For each expert, the last factor of its weight, and how much it counts in the sum.
    pub factors: Vec<f64>,
    pub share_of_sum: Vec<f64>,
}

impl Scores {
    pub fn new(problem: &Problem, precision: &Precision) -> Result<Self> {
        let (settings, width) = (problem.settings, problem.logits.view.width());
        require_room("topk_ids", problem.tokens, width)?;
        let factors = problem.expert_scale.map(|scale| finite_values("expert_scale", scale));
        let mut scores = Self {
            settings,
            exp_error: precision.exp_error(),
            narrow: precision.scores.filter(|dtype| dtype.size() == 2),
            rounded: Vec::new(),
            logits: Vec::new(),
            factors: factors.unwrap_or(Ok(vec![1.0; width]))?,
            share_of_sum: vec![1.0; width],
        };
        for token in 0..problem.tokens {
            let logits = problem.logits.row(token);
            let infinite = logits.iter().position(|logit| *logit == f64::INFINITY);
            if let Some(expert) = infinite.filter(|_| settings.scoring == Scoring::Sqrtsoftplus) {
                refuse!("`logits`[{token}, {expert}] is inf, whose sqrtsoftplus is no weight");
            }
            scores.rounded.push(scores.of_token(&logits));
            scores.logits.extend((settings.num_shared > 0).then_some(logits));
        }
        Ok(scores)
    }

    fn of_token(&self, logits: &[f64]) -> Vec<Element> {
        let top = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let sum: f64 = logits.iter().map(|logit| (logit - top).exp()).sum();
        let score = |logit: f64| {
            // An exponential below the least normal f32 may become 0.
            let flushed = f32::MIN_POSITIVE;
            let (exact, argument, flushed) = match self.settings.scoring {
                Scoring::Softmax => ((logit - top).exp() / sum, logit - top, flushed),
                Scoring::Sigmoid => (1.0 / (1.0 + (-logit).exp()), logit, flushed),
                Scoring::Sqrtsoftplus => (softplus(logit).sqrt(), logit.min(0.0), flushed.sqrt()),
            };
            let value = if exact.is_nan() { 0.0 } else { DType::F32.round(exact) };
            // Past 128 the exponential is 0 or infinite in f32, however its argument is rounded.
            let relative = self.relative_error(argument.abs().min(128.0), logits.len());
            Element {
                value,
                bound: (value * relative + self.narrowing(value)) as f32 + flushed,
                sigma: 0.0,
            }
        };
        logits.iter().copied().map(score).collect()
    }

    /// The error of one rounding to the declared type of the scores.
    pub fn narrowing(&self, value: f64) -> f64 {
        self.narrow.map_or(0.0, |dtype| Budget::kept_in(dtype, value).bound)
    }

    /// The relative error of a score whose exponential has an argument of this size.
    fn relative_error(&self, argument: f64, experts: usize) -> f64 {
        2.0 * self.exp_error + sum_error::running(experts) + U32 * (8.0 + 3.0 * argument)
    }

    /// The sigmoids of the chosen experts as shares of the largest, so that none is too small to count.
    fn unrounded(&self, token: usize, chosen: &[usize]) -> Vec<Element> {
        let logarithm = |expert: &usize| -softplus(-self.logits[token][*expert]);
        let top = chosen.iter().map(logarithm).fold(f64::NEG_INFINITY, f64::max);
        let score = |logarithm: f64| {
            let value = Some((logarithm - top).exp()).filter(|value| *value > 0.0);
            let bound = value.map(|value| value * self.relative_error(-logarithm, chosen.len()));
            Element {
                value: value.unwrap_or(0.0),
                bound: bound.unwrap_or(0.0) as f32 + f32::MIN_POSITIVE,
                sigma: 0.0,
            }
        };
        chosen.iter().map(logarithm).map(score).collect()
    }

    /// The weights of a token's chosen experts.
    pub fn weights(&self, token: usize, chosen: &[usize]) -> Vec<Element> {
        let (scores, guard) = match self.settings.num_shared {
            0 => (chosen.iter().map(|expert| self.rounded[token][*expert]).collect(), GUARD_OF_SUM),
            _ => (self.unrounded(token, chosen), 0.0),
        };
        let (sum, error) =
            scores.iter().zip(chosen).fold((0.0, 0.0), |(sum, error), (score, expert)| {
                let share = self.share_of_sum[*expert];
                (sum + score.value * share, error + f64::from(score.bound) * share.abs())
            });
        let (divisor, doubt) = match self.settings.renormalize && sum != 0.0 {
            true => (sum, error / sum.abs() + guard / (sum.abs() + guard)),
            false => (1.0, 0.0),
        };
        let rounding = 4.0 * U32 + sum_error::running(chosen.len());
        let weight = |(Element { value, bound, .. }, expert): (&Element, &usize)| {
            let factor = self.settings.routed_scale / divisor * self.factors[*expert];
            let bound = (f64::from(*bound) + value * (doubt + rounding)) * factor.abs();
            Element { value: value * factor, bound: bound as f32, sigma: 0.0 }
        };
        scores.iter().zip(chosen).map(weight).collect()
    }
}
