//! The values and budgets of `softmax_pool`.

use super::pool::{Problem, Rounding, Stream};
use crate::bind::{finite_values, read_finite};
use crate::expected::{Budget, Inexact};
use crate::ops::norm::rms_norm;
use crate::precision::U32;
use crate::{DType, Error, Result, Scope};

pub(super) const HALVES_SWAPPED: &str = "overlap-halves-swapped";

pub(super) struct Pooler<'a> {
    problem: &'a Problem<'a>,
    bias: Option<Vec<f64>>,
    norm_weight: Option<Vec<f64>>,
    exp_error: f64,
    /// The roundoffs of a logit, and of a step whose rounding is left to the kernel.
    logit: f64,
    step: DType,
    swapped: bool,
}

/// One member token's value and logit in every channel.
struct Member {
    values: Vec<f64>,
    logits: Vec<f64>,
}

impl<'a> Pooler<'a> {
    pub fn new(problem: &'a Problem<'a>, scope: &Scope) -> Result<Self> {
        let declared = &scope.precision;
        Ok(Self {
            problem,
            bias: problem.bias.map(|bias| finite_values("bias", bias)).transpose()?,
            norm_weight: problem
                .norm_weight
                .map(|weight| finite_values("norm_weight", weight))
                .transpose()?,
            exp_error: declared.exp_error(),
            logit: declared.scores.unwrap_or(DType::F32).roundoff().max(U32),
            step: declared.intermediates.unwrap_or(problem.out_type()),
            swapped: scope.confusion == Some(HALVES_SWAPPED),
        })
    }

    /// A row of the output, before its last rounding.
    pub fn row(&self, row: usize) -> Result<Vec<Inexact>> {
        let problem = self.problem;
        let (members, mut weights) = (self.members(problem.groups().start + row)?, Vec::new());
        let mut y: Vec<Inexact> =
            (0..problem.width).map(|at| self.channel(&members, at, &mut weights)).collect();
        if let Some(weight) = &self.norm_weight {
            y = rms_norm(y, weight, problem.settings.norm_eps, self.step).ok_or_else(|| {
                Error::new(format!("group {row} is all zero and `norm_eps` is 0"))
            })?;
        }
        if let Some([cos, sin]) = problem.rope {
            let pairs = cos.view.width();
            let (mut cosines, mut sines) = (vec![0.0; pairs], vec![0.0; pairs]);
            read_finite("rope_cos", cos, row * pairs, &mut cosines)?;
            read_finite("rope_sin", sin, row * pairs, &mut sines)?;
            let rotary = y[problem.width - 2 * pairs..].chunks_mut(2);
            for (pair, (cos, sin)) in rotary.zip(cosines.into_iter().zip(sines)) {
                let (u, v) = (pair[0], pair[1]);
                (pair[0], pair[1]) =
                    (self.combine([(u, cos), (v, -sin)]), self.combine([(v, cos), (u, sin)]));
            }
        }
        Ok(y)
    }

    /// A sum of two products. A kernel may round each operand, each factor and each product.
    fn combine(&self, terms: [(Inexact, f64); 2]) -> Inexact {
        terms.into_iter().fold((0.0, Budget::default()), |(sum, error), ((x, budget), factor)| {
            let rounding = Budget::kept_in(self.step, x * factor);
            (sum + x * factor, error + budget.times(factor) + rounding + rounding + rounding)
        })
    }

    fn members(&self, group: usize) -> Result<Vec<Member>> {
        let Problem { ratio, width, .. } = *self.problem;
        let span = self.problem.settings.span();
        let positions = (group + 1).saturating_sub(span) * ratio..(group + 1) * ratio;
        let member = |position: usize| {
            let is_own = position / ratio == group;
            let first = if span == 2 && is_own != self.swapped { width } else { 0 };
            let read = |stream: Stream<'a>| {
                let ((name, tensor, row), mut x) =
                    (self.problem.locate(stream, position), vec![0.0; width]);
                read_finite(name, tensor, row * span * width + first, &mut x).map(|()| x)
            };
            let mut logits = self.problem.gates.map_or(Ok(vec![0.0; width]), read)?;
            if let Some(bias) = &self.bias {
                let bias = &bias[position % ratio * span * width + first..];
                logits.iter_mut().zip(bias).for_each(|(logit, bias)| *logit += bias);
            }
            Ok(Member { values: read(self.problem.values)?, logits })
        };
        positions.map(member).collect()
    }

    fn channel(&self, members: &[Member], at: usize, weights: &mut Vec<f64>) -> Inexact {
        let top = members.iter().fold(f64::NEG_INFINITY, |top, member| top.max(member.logits[at]));
        weights.clear();
        weights.extend(members.iter().map(|member| libm::exp(member.logits[at] - top)));
        let total: f64 = weights.iter().sum();
        // Each member's weight, its value, and the relative error of its exponential.
        let terms = || {
            members.iter().zip(&*weights).map(|(member, weight)| {
                let logit = member.logits[at];
                let error = self.exp_error + self.logit * logit.abs() + 4.0 * U32 * (top - logit);
                (weight / total, member.values[at], error)
            })
        };
        let count = members.len() as f64;
        let lin: f64 = terms().map(|(p, x, _)| p * x.abs()).sum();
        let summing = if count > 1.0 {
            Budget::systematic(U32 * (4.0 + count) * lin)
        } else {
            Budget::default()
        };

        let rounding = self.problem.settings.rounding;
        let (value, budget) = if rounding == Rounding::Bf16Terms {
            let shared = terms().map(|(p, _, error)| p * error).sum::<f64>() + U32 * (4.0 + count);
            terms().fold((0.0, summing), |(sum, budget), (p, x, error)| {
                let flush = DType::F32.least_normal();
                let (p, open) = Budget::systematic(p * (error + shared) + flush)
                    .through_rounding(p, DType::BF16);
                let product =
                    open.times(x) + Budget::systematic((p * x - DType::F32.round(p * x)).abs());
                let (term, open) = product.through_rounding(p * x, DType::BF16);
                (sum + term, budget + open)
            })
        } else {
            let value: f64 = terms().map(|(p, x, _)| p * x).sum();
            let moved = terms().map(|(p, x, error)| p * error * (x - value).abs()).sum();
            // Where no rounding is defined, a kernel may round each weight and product.
            let roundings = if rounding == Rounding::None && count > 1.0 { 2.0 } else { 0.0 };
            let rounded =
                terms().map(|(p, x, _)| Budget::kept_in(self.step, p * x).times(roundings));
            (value, rounded.fold(summing + Budget::systematic(moved), |sum, budget| sum + budget))
        };
        if rounding == Rounding::None {
            (value, budget)
        } else {
            budget.through_rounding(value, DType::BF16)
        }
    }
}
