//! The values and budgets of `softmax_pool`.

use super::pool::{Problem, Rounding, Stream};
use crate::approx::{Approx, Budget, sum_error};
use crate::bind::{finite_row, finite_values, read_finite};
use crate::ops::norm::rms_norm;
use crate::precision::U32;
use crate::{DType, Error, Result, Scope};

pub(super) struct Pooler<'a> {
    problem: &'a Problem<'a>,
    bias: Option<Vec<f64>>,
    norm_weight: Option<Vec<f64>>,
    exp_error: f64,
    /// The unit roundoff of the type that a kernel keeps its logits in.
    logit_roundoff: f64,
    /// The type of each step whose rounding is left to the kernel.
    step: DType,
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
            logit_roundoff: declared.scores.unwrap_or(DType::F32).roundoff().max(U32),
            step: declared.intermediates.unwrap_or(problem.out_type()),
        })
    }

    /// A row of the output, before its last rounding.
    pub fn row(&self, row: usize) -> Result<Vec<Approx>> {
        let problem = self.problem;
        let members = self.members(problem.groups().start + row)?;
        let mut weights = Vec::new();
        let mut y =
            Vec::from_iter((0..problem.width).map(|at| self.pool(&members, at, &mut weights)));
        if let Some(weight) = &self.norm_weight {
            y = rms_norm(y, weight, problem.settings.norm_eps, self.step).ok_or_else(|| {
                Error::new(format!("group {row} is all zero and `norm_eps` is 0"))
            })?;
        }
        if let Some([cos, sin]) = problem.rope {
            self.rotate(
                &mut y,
                &finite_row("rope_cos", cos, row)?,
                &finite_row("rope_sin", sin, row)?,
            );
        }
        Ok(y)
    }

    /// One channel's mean over the members. `weights` is only memory to work in.
    fn pool(&self, members: &[Member], at: usize, weights: &mut Vec<Approx>) -> Approx {
        self.softmax(members.iter().map(|member| member.logits[at]), weights);
        let terms =
            weights.iter().zip(members).map(|(weight, member)| (*weight, member.values[at]));

        // A single member has the weight 1, so nothing is added or rounded.
        let is_single = members.len() == 1;
        let adding = sum_error::worst_case(4 + members.len());
        let size: f64 = terms.clone().map(|(weight, x)| weight.value * x.abs()).sum();
        let summing = Budget::systematic(if is_single { 0.0 } else { adding * size });

        match self.problem.settings.rounding {
            Rounding::None if is_single => Approx::weighted_mean(terms),
            Rounding::None => {
                // A kernel may round each weight and each product.
                let roundings = terms
                    .clone()
                    .map(|(weight, x)| Budget::kept_in(self.step, weight.value * x).times(2.0));
                roundings.fold(Approx::weighted_mean(terms).with_error(summing), Approx::with_error)
            }
            Rounding::Bf16Pooled => {
                Approx::weighted_mean(terms).with_error(summing).rounded_to(DType::BF16)
            }
            Rounding::Bf16Terms => {
                let denominator_error =
                    weights.iter().map(|weight| weight.bound).sum::<f64>() + adding;
                let terms = terms.map(|(weight, x)| rounded_term(weight, denominator_error, x));
                Approx::sum(terms).with_error(summing).rounded_to(DType::BF16)
            }
        }
    }

    /// Each weight carries the error of its own exponential, but not that of the denominator.
    fn softmax(&self, logits: impl Iterator<Item = f64> + Clone, weights: &mut Vec<Approx>) {
        let top = logits.clone().fold(f64::NEG_INFINITY, f64::max);
        let exponential = |logit: f64| {
            let error = self.logit_roundoff * logit.abs() + 4.0 * U32 * (top - logit);
            Approx::new(logit - top, Budget::systematic(error)).exp(self.exp_error)
        };
        weights.clear();
        weights.extend(logits.map(exponential));
        let total: f64 = weights.iter().map(|weight| weight.value).sum();
        for weight in weights {
            *weight = weight.through(weight.value / total, total.recip());
        }
    }

    /// Rotates the last channels in neighbouring pairs.
    fn rotate(&self, y: &mut [Approx], cosines: &[f64], sines: &[f64]) {
        // A kernel may round the operand, the factor and the product.
        let times = |x: Approx, factor: f64| {
            (x * factor).kept_in(self.step).kept_in(self.step).kept_in(self.step)
        };
        let first = y.len() - 2 * cosines.len();
        for (pair, (&cos, &sin)) in y[first..].chunks_mut(2).zip(cosines.iter().zip(sines)) {
            let (u, v) = (pair[0], pair[1]);
            pair[0] = times(u, cos) - times(v, sin);
            pair[1] = times(v, cos) + times(u, sin);
        }
    }

    /// The tokens that a group's result draws on.
    fn members(&self, group: usize) -> Result<Vec<Member>> {
        let Problem { ratio, width, first_own_channel, first_earlier_channel, .. } = *self.problem;
        let span = self.problem.settings.span();
        let positions = (group + 1).saturating_sub(span) * ratio..(group + 1) * ratio;
        let member = |position: usize| {
            let is_own = position / ratio == group;
            let first = if is_own { first_own_channel } else { first_earlier_channel };
            let read = |stream: Stream<'a>| {
                let (name, tensor, row) = self.problem.locate(stream, position);
                let mut x = vec![0.0; width];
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
}

/// `bf16(bf16(weight) · x)`. The denominator's error is relative, and the product is formed in f32.
fn rounded_term(weight: Approx, denominator_error: f64, x: f64) -> Approx {
    let flush = DType::F32.least_normal();
    let weight = weight.with_error(Budget::systematic(weight.value * denominator_error + flush));
    let product = weight.rounded_to(DType::BF16) * x;
    let in_f32 = Budget::systematic((product.value - DType::F32.round(product.value)).abs());
    product.with_error(in_f32).rounded_to(DType::BF16)
}
