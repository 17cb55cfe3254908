//! The values and budgets of `rms_norm`.
//!
//! A kernel sums the squares in f32. It may round every other step to the type of `intermediates`,
//! which is that of `x` unless it declares another.

use super::{GateActivation, GateOrder, Problem};
use crate::approx::{Approx, Budget, sum_error};
use crate::bind::finite_row;
use crate::error::require;
use crate::ops::activation::Activations;
use crate::{DType, Element, Expected, Result, Rule, Scope};

/// One call, for a kernel of some precision.
pub(super) struct Norm<'a> {
    pub problem: &'a Problem<'a>,
    functions: Activations,
}

/// `factor` gives what a row is multiplied by, before its weight.
pub(super) fn expect(
    problem: &Problem,
    scope: &Scope,
    factor: impl Fn(&Norm, usize) -> Result<Approx> + Sync,
) -> Result<Vec<Expected>> {
    let norm = Norm { problem, functions: Activations::new(problem.x.dtype(), &scope.precision) };
    let kept = norm.functions.kept;
    let tokens = problem.ending.tokens(scope);
    let weights = norm.weights(scope)?;
    let mut outputs = problem.ending.expect(&tokens, kept, |row| {
        let factor = factor(&norm, row)?;
        // Unlike `h * factor`, this leaves out the product of the two errors.
        let normalised = |h: Approx| (h * factor.value).with_error(factor.error().times(h.value));
        let mut y = Vec::from_iter(norm.input(row)?.into_iter().map(normalised));
        let multiply = |y: &mut [Approx], factors: &[Approx]| {
            y.iter_mut().zip(factors).for_each(|(y, factor)| *y = y.kept_alike(kept) * *factor);
        };
        if !weights.is_empty() {
            multiply(&mut y, &weights[row % weights.len()]);
        }
        if let Some(bias) = problem.bias {
            for (y, bias) in y.iter_mut().zip(finite_row("bias", bias, row % bias.view.rows())?) {
                *y = y.kept_alike(kept) + Approx::exact(bias).converted_to(kept);
            }
        }
        if let Some(gate) = norm.gate(row, GateOrder::After)? {
            multiply(&mut y, &gate);
        }
        Ok(y.into_iter().map(|y| y.kept_in(DType::F32)).collect())
    })?;

    if let Some(output) = problem.residual_output() {
        let heads = problem.heads;
        let rows =
            Vec::from_iter(tokens.iter().flat_map(|token| token * heads..(token + 1) * heads));
        let mut sums = Expected::by_rows(&output, Rule::Values, &rows, |at, stored| {
            for (stored, sum) in stored.iter_mut().zip(norm.sum(rows[at])?) {
                *stored = Element::exact(output.dtype.round(sum));
                require!(stored.value.is_finite(), "`x` + `residual` overflows {}", output.dtype);
            }
            Ok(())
        })?;
        sums.follows_scope = true;
        outputs.push(sums);
    }
    Ok(outputs)
}

impl Norm<'_> {
    /// x + residual
    fn sum(&self, row: usize) -> Result<Vec<f64>> {
        let mut sum = finite_row("x", self.problem.x, row)?;
        if let Some(residual) = self.problem.residual {
            sum.iter_mut().zip(finite_row("residual", residual, row)?).for_each(|(x, r)| *x += r);
        }
        Ok(sum)
    }

    /// The row that is normalised.
    fn input(&self, row: usize) -> Result<Vec<Approx>> {
        let (mut row, kept) = (self.uncentered(row)?, self.functions.kept);
        if self.problem.settings.center {
            let mean = mean(&row).kept_alike(kept);
            // A kernel may scale both terms before it subtracts them.
            let center = |h: Approx| h.kept_in(DType::F32) - mean.kept_alike(DType::F32);
            row.iter_mut().for_each(|h| *h = center(*h).kept_alike(kept));
        }
        Ok(row)
    }

    /// Kernels differ on whether they take this row from the stored residual.
    fn uncentered(&self, row: usize) -> Result<Vec<Approx>> {
        let kept = self.functions.kept;
        let stored = self.problem.residual.map_or(kept, |residual| coarser(kept, residual.dtype()));
        let sum = self.sum(row)?.into_iter().map(|h| flushable(h).converted_to(stored));
        Ok(match self.gate(row, GateOrder::Before)? {
            Some(gate) => sum.zip(gate).map(|(h, gate)| (h * gate).kept_alike(kept)).collect(),
            None => sum.collect(),
        })
    }

    /// The activated gate, if there is one at this place.
    fn gate(&self, row: usize, order: GateOrder) -> Result<Option<Vec<Approx>>> {
        let Problem { gate, settings, .. } = self.problem;
        let Some(gate) = gate.filter(|_| settings.gate_order == order) else { return Ok(None) };
        let activate = |g: f64| match settings.gate_activation {
            GateActivation::Silu => self.functions.silu(Approx::exact(g), 1.0),
            GateActivation::Sigmoid => self.functions.sigmoid(Approx::exact(g)),
        };
        Ok(Some(finite_row("gate", gate, row)?.into_iter().map(activate).collect()))
    }

    /// Each row of `weight_offset + weight`. A kernel may add them in the weight's own type.
    fn weights(&self, scope: &Scope) -> Result<Vec<Vec<Approx>>> {
        let Some(weight) = self.problem.weight else { return Ok(Vec::new()) };
        let declared = scope.precision.intermediates;
        let kept = declared.unwrap_or(coarser(self.functions.kept, weight.dtype()));
        let offset = Approx::exact(self.problem.settings.weight_offset).converted_to(DType::F32);
        let row = |row: usize| {
            let stored = finite_row("weight", weight, row)?.into_iter();
            Ok(stored.map(|w| (offset + Approx::exact(w)).converted_to(kept)).collect())
        };
        (0..weight.view.rows()).map(row).collect()
    }

    pub fn mean_square(&self, row: usize) -> Result<Approx> {
        let squares = Approx::sum(self.input(row)?.into_iter().map(Approx::square));
        require!(squares.value < f64::from(f32::MAX), "the squares of a row of `x` overflow f32");
        let flushed = Budget::systematic(f32::MIN_POSITIVE.into());
        let mean_square = (squares * (self.problem.width as f64).recip()).with_error(flushed);
        if !self.problem.settings.center {
            return Ok(mean_square);
        }
        // A kernel of one pass takes mean(h²) - mean(h)², and both terms err at the size of the second.
        let cancelled = mean(&self.uncentered(row)?).square();
        let of_sum = sum_error::by_chance(self.problem.width) * cancelled.value;
        Ok(mean_square.with_error(cancelled.error() + Budget::systematic(of_sum)))
    }

    /// 1 / sqrt(mean_square + eps)
    pub fn with_eps(&self, mean_square: Approx) -> Approx {
        let total = mean_square + Approx::exact(self.problem.settings.eps);
        total.rsqrt(sum_error::root_of_squares(self.problem.width))
    }
}

/// A GPU may read a subnormal f32 as zero, and the norm then multiplies that loss by up to 1 / sqrt(eps).
fn flushable(h: f64) -> Approx {
    let lost = if h.abs() < f32::MIN_POSITIVE.into() { h.abs() } else { 0.0 };
    Approx::new(h, Budget::systematic(lost))
}

/// The mean of a row, summed in f32.
fn mean(row: &[Approx]) -> Approx {
    let magnitude: f64 = row.iter().map(|h| h.value.abs()).sum();
    let of_sum = Budget::systematic(sum_error::by_chance(row.len()) * magnitude);
    Approx::sum(row.iter().copied()).with_error(of_sum) * (row.len() as f64).recip()
}

fn coarser(a: DType, b: DType) -> DType {
    if b.roundoff() > a.roundoff() { b } else { a }
}
