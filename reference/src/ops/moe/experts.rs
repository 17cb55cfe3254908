//! The values and budgets of `fused_moe`.

use ndarray::Array2;

use super::fused::{Problem, Quant};
use super::requantize::requantize;
use crate::approx::{Approx, Budget, StepRounding};
use crate::bind::{gather, read_finite};
use crate::expected::require_room;
use crate::ops::fp8::product::{Activations, Weights};
use crate::precision::U32;
use crate::scope::require_affordable;
use crate::{DType, Expected, Precision, Result, Rule, Scope, Tensor};

pub(super) fn expect(problem: &Problem, scope: &Scope) -> Result<Expected> {
    let tokens = scope.tokens(problem.tokens);
    let hidden = problem.w2.rows();
    require_room("y", tokens.len() * problem.top_k, hidden.max(problem.w1.rows()))?;
    require_affordable(problem.multiply_adds(tokens.len()))?;
    let precision = &scope.precision;
    let rounding = StepRounding::new(problem.x.dtype(), precision);
    let accumulator = precision.accumulator.unwrap_or(DType::F32).roundoff();

    let mut y = Array2::<Approx>::default((tokens.len(), hidden));
    let mut shared = vec![SharedErrors::default(); tokens.len()];
    let choices = problem.choices(&tokens);
    for (number, choices) in choices.iter().enumerate().filter(|(_, choices)| !choices.is_empty()) {
        let slots = Vec::from_iter(choices.iter().map(|choice| choice.1));
        let expert = Expert { problem, number, precision, rounding };
        let (terms, errors_in_h) = expert.apply(&slots)?;
        for (row, &(place, _)) in choices.iter().enumerate() {
            for (sum, &term) in y.row_mut(place).iter_mut().zip(terms.row(row)) {
                // In some order, each term passes through every addition.
                let additions = Budget::rounding(accumulator, term.value * problem.top_k as f64);
                *sum = (*sum + term).with_error(additions);
            }
            errors_in_h.row(row).iter().for_each(|error| shared[place].add(error));
        }
    }

    let rule = Rule::Budget { independent: SharedErrors::independent(&shared, hidden) };
    let mut expected = Expected::by_rows(&problem.output(), rule, &tokens, |place, row| {
        for (element, sum) in row.iter_mut().zip(y.row(place)) {
            *element = sum.finish(problem.x.dtype());
        }
        Ok(())
    })?;
    if problem.settings.quant == Quant::Fp8W8a8 {
        expected.widened = hidden * shared.iter().filter(|errors| errors.variances > 0.0).count();
    }
    Ok(expected)
}

struct Expert<'a> {
    problem: &'a Problem<'a>,
    number: usize,
    precision: &'a Precision,
    rounding: StepRounding,
}

impl Expert<'_> {
    /// What the expert adds to the token of each of these slots of `topk_ids`, and the errors in h.
    fn apply(&self, slots: &[usize]) -> Result<(Array2<Approx>, Array2<Budget>)> {
        let Self { problem, rounding, .. } = *self;

        let x = gather("x", problem.x, slots.iter().map(|slot| slot / problem.top_k))?;
        let x = self.quantized(&x.mapv(Approx::exact)).unwrap_or(Activations::exact(x));
        let projected = self.linear(&x, problem.w1, "w1_bias", problem.biases[0])?;
        let h = Array2::from_shape_fn((slots.len(), problem.w2.depth()), |(row, at)| {
            let gate = rounding.defined(projected[[row, problem.first_gate_row + at]]);
            let up = rounding.defined(projected[[row, problem.first_up_row + at]]);
            let activation = silu(gate, self.precision);
            if problem.settings.round_activation {
                rounding.defined((rounding.defined(activation) * up).kept_in(DType::F32))
            } else {
                rounding.optional((activation * up).kept_in(DType::F32))
            }
        });

        let h = self.quantized(&h).unwrap_or_else(|| Activations {
            errors: Some(h.mapv(Approx::error)),
            ..Activations::exact(h.mapv(|h| h.value))
        });
        let mut y = self.linear(&h, problem.w2, "w2_bias", problem.biases[1])?;
        for (mut row, slot) in y.rows_mut().into_iter().zip(slots) {
            let mut weight = [0.0];
            read_finite("topk_weights", problem.topk_weights, *slot, &mut weight)?;
            row.mapv_inplace(|y| {
                rounding.defined((rounding.optional(y) * weight[0]).kept_in(DType::F32))
            });
        }
        Ok((y, h.errors.unwrap_or_default()))
    }

    /// `None` unless the activations are quantized.
    fn quantized(&self, x: &Array2<Approx>) -> Option<Activations> {
        Some(requantize(x, &self.problem.settings.quantizer()?, self.rounding.is_lenient))
    }

    fn linear(
        &self,
        x: &Activations,
        weights: Weights,
        bias_name: &str,
        bias: Option<Tensor>,
    ) -> Result<Array2<Approx>> {
        let mut y = weights.multiply(x, self.number, self.precision)?;
        if let Some(bias) = bias {
            let bias = gather(bias_name, bias, std::iter::once(self.number))?;
            // A kernel may round the product before it adds the bias.
            y.zip_mut_with(&bias, |y, bias| {
                *y = (self.rounding.optional(*y) + Approx::exact(*bias)).kept_in(DType::F32);
            });
        }
        Ok(y)
    }
}

/// `x · sigmoid(x)`
fn silu(x: Approx, precision: &Precision) -> Approx {
    let gate = x.value;
    let sigmoid = 1.0 / (1.0 + (-gate).exp());
    let value = gate * sigmoid;
    let slope = sigmoid * (1.0 + gate * (1.0 - sigmoid));

    // A kernel may form the sigmoid from exp or from tanh.
    let by_exp =
        value.abs() * (precision.exp_error() + U32 * (4.0 + 2.0 * gate.abs() * (1.0 - sigmoid)));
    let by_tanh = (gate * (sigmoid - 0.5)).abs() * precision.tanh_error();
    x.through(value, slope)
        .with_error(x.curvature_error(0.5))
        .with_error(Budget::systematic(by_exp.max(by_tanh)))
}

/// The errors in one token's h. Every channel of the token shares them, so a few flipped codes move
/// all its channels together.
#[derive(Clone, Copy, Default)]
struct SharedErrors {
    variances: f64,
    squared_variances: f64,
}

impl SharedErrors {
    fn add(&mut self, error: &Budget) {
        self.variances += error.variance;
        self.squared_variances += error.variance * error.variance;
    }

    /// The number of independent errors in the outputs of these tokens.
    fn independent(tokens: &[Self], channels: usize) -> f64 {
        let share_of_one = |token: &Self| {
            let share = 2.0 * token.squared_variances / (token.variances * token.variances);
            share.max(1.0 / channels as f64).min(1.0)
        };
        let shares: f64 = tokens.iter().map(share_of_one).sum();
        (tokens.len() as f64).powi(2) / shares.max(f64::MIN_POSITIVE)
    }
}
