//! The values and budgets of `fused_moe`.

use ndarray::Array2;

use super::fused::{ExpertWeights, Problem};
use super::gating::Gating;
use super::requantize::Requantizer;
use crate::approx::{Approx, Budget, StepRounding};
use crate::bind::{gather, read_finite};
use crate::expected::require_room;
use crate::ops::fp8::product::OfExpert;
use crate::ops::product::{Activations, multiply};
use crate::scope::require_affordable;
use crate::weights::Dequantized;
use crate::{DType, Expected, Precision, Result, Rule, Scope};

/// The steps of an expert that a confusion may replace.
pub(super) struct Steps {
    /// Of x and of h.
    pub requantizers: [Option<Requantizer>; 2],
    /// Makes an element of h from a gate and its up projection.
    pub gated: fn(&Gating, Approx, Approx) -> Approx,
    /// Gives the factor of the second bias, for a routing weight.
    pub bias_factor: fn(f64) -> f64,
}

impl Steps {
    pub fn of(problem: &Problem) -> Self {
        let fp8 = problem.settings.quantizer().map(Requantizer::Fp8);
        Self {
            requantizers: problem.quantizers.map(|own| own.map(Requantizer::Blocks).or(fp8)),
            gated: |gating, gate, up| gating.apply(gate, up),
            bias_factor: |weight| weight,
        }
    }
}

pub(super) fn expect(problem: &Problem, scope: &Scope, steps: &Steps) -> Result<Expected> {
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
        let expert = Expert { problem, steps, number, precision, rounding };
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
    if problem.settings.quantizes_activations() {
        expected.widened = hidden * shared.iter().filter(|errors| errors.variances > 0.0).count();
    }
    Ok(expected)
}

struct Expert<'a> {
    problem: &'a Problem<'a>,
    steps: &'a Steps,
    number: usize,
    precision: &'a Precision,
    rounding: StepRounding,
}

impl Expert<'_> {
    /// What the expert adds to the token of each of these slots of `topk_ids`, and the errors in h.
    fn apply(&self, slots: &[usize]) -> Result<(Array2<Approx>, Array2<Budget>)> {
        let Self { problem, steps, rounding, .. } = *self;
        let quantized = |step: usize, x: &Array2<Approx>| {
            steps.requantizers[step].map(|own| own.apply(x, rounding.is_lenient))
        };

        let x = gather("x", problem.x, slots.iter().map(|slot| slot / problem.top_k))?;
        let x = quantized(0, &x.mapv(Approx::exact)).unwrap_or(Activations::exact(x));
        let mut projected = self.product(&x, &problem.w1)?;
        if let Some(bias) = self.bias("w1_bias", 0)? {
            projected.zip_mut_with(&bias, |sum, bias| *sum = self.biased(*sum, *bias));
        }
        let gating = Gating::new(&problem.settings, problem.x.dtype(), self.precision);
        let h = Array2::from_shape_fn((slots.len(), problem.w2.depth()), |(row, at)| {
            let [gate, up] = problem.rows_of_channel(at).map(|own| projected[[row, own]]);
            (steps.gated)(&gating, rounding.defined(gate), rounding.defined(up))
        });

        let h = quantized(1, &h).unwrap_or_else(|| Activations {
            errors: Some(h.mapv(Approx::error)),
            ..Activations::exact(h.mapv(|h| h.value))
        });
        let mut y = self.product(&h, &problem.w2)?;
        let bias = self.bias("w2_bias", 1)?;
        for (mut row, slot) in y.rows_mut().into_iter().zip(slots) {
            let mut weight = [0.0];
            read_finite("topk_weights", problem.topk_weights, *slot, &mut weight)?;
            let [weight] = weight;
            for (channel, y) in row.iter_mut().enumerate() {
                let bias = bias.as_ref().map(|bias| bias[[0, channel]]);
                let sum = bias.map_or(*y, |bias| self.biased(*y, bias));
                let further = bias.unwrap_or(0.0) * ((steps.bias_factor)(weight) - weight);
                // Marlin and transformers keep the routing weights in the type of `x`.
                let weighted = rounding.optional(sum) * rounding.optional_conversion(weight)
                    + Approx::exact(further);
                *y = rounding.defined(weighted.kept_in(DType::F32));
            }
        }
        Ok((y, h.errors.unwrap_or_default()))
    }

    fn product(&self, x: &Activations, weights: &ExpertWeights) -> Result<Array2<Approx>> {
        let matrix = match weights {
            ExpertWeights::Floats(own) => {
                return multiply(x, &OfExpert(own, self.number), self.precision);
            }
            ExpertWeights::Formatted(matrix) => matrix,
        };
        let operands = (self.problem.settings.a_format, self.problem.x.dtype());
        let weights = Dequantized::new(matrix, self.number, operands, self.precision);
        let mut sums = multiply(x, &weights, self.precision)?;
        if matrix.scales_whole_sums() {
            sums.mapv_inplace(|sum| self.rounding.optional_unscaled(sum));
        }
        Ok(sums)
    }

    /// The expert's row of the first or the second bias.
    fn bias(&self, name: &str, step: usize) -> Result<Option<Array2<f64>>> {
        self.problem.biases[step]
            .map(|bias| gather(name, bias, std::iter::once(self.number)))
            .transpose()
    }

    /// A kernel may round the product before it adds the bias.
    fn biased(&self, sum: Approx, bias: f64) -> Approx {
        (self.rounding.optional(sum) + Approx::exact(bias)).kept_in(DType::F32)
    }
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
