//! The indexer's logits of one row, with their budgets. `docs/verdict.md` derives each term.

use ndarray::{Array2, ArrayView2};

use super::indexer::{Queries, RELU_AFTER_WEIGHT, RELU_MISSING};
use crate::bind::{gather, read_finite};
use crate::expected::Budget;
use crate::precision::{FP8_SUM_ERROR, U32, running_sum_error};
use crate::{DType, Element, Result, Scope};

/// A sum of independent errors stays within this many times the root of their squared bounds.
const SCATTER: f64 = 3.0;

pub(super) struct Keys<'a> {
    pub values: ArrayView2<'a, f64>,
    /// The squared error bounds of keys that the kernel computes itself.
    pub errors: Option<ArrayView2<'a, f32>>,
}

pub(super) struct Scorer {
    /// A row for each head.
    q: Array2<f64>,
    q_squares: Array2<f32>,
    /// Scaled.
    weights: Vec<f64>,
    /// A dot product's error, as shares of its size and of sqrt(Σ q² k²).
    of_dot: f64,
    of_quad: f64,
    /// The share by which a truncating sum shrinks every dot product.
    shrink: f64,
    /// The error of weighing and adding the heads, as a share of their sizes.
    of_heads: f64,
    confusion: Option<&'static str>,
}

impl Scorer {
    pub fn new(queries: &Queries, row: usize, key_type: DType, scope: &Scope) -> Result<Self> {
        let (Queries { heads, width, .. }, declared) = (*queries, &scope.precision);
        let q = gather("q", queries.q, row * heads..(row + 1) * heads)?;
        let mut weights = vec![0.0; heads];
        read_finite("weights", queries.weights, row * heads, &mut weights)?;
        weights.iter_mut().for_each(|weight| *weight *= queries.scale);

        let fp8 = if queries.q.dtype().is_fp8() && key_type.is_fp8() { FP8_SUM_ERROR } else { 0.0 };
        let roundoff = |dtype: Option<DType>| dtype.unwrap_or(DType::F32).roundoff().max(U32);
        Ok(Self {
            q_squares: q.mapv(|x| (x * x) as f32),
            q,
            weights,
            // Terms of one sign are all truncated the same way.
            of_dot: running_sum_error(width) + 2.0 * fp8,
            // Σ |q k| is at most sqrt(D) times the root of the squares.
            of_quad: 8.0 * U32 * (width as f64).sqrt()
                + SCATTER * (fp8 + roundoff(declared.dequantized)),
            shrink: fp8,
            of_heads: 4.0 * roundoff(declared.scores) + running_sum_error(heads),
            confusion: scope.confusion,
        })
    }

    pub fn logits(&self, keys: &Keys, scales: &[f64]) -> Vec<Element> {
        let dots = keys.values.dot(&self.q.t());
        let quads = keys.values.mapv(|x| (x * x) as f32).dot(&self.q_squares.t());
        let moved = keys.errors.map(|errors| errors.dot(&self.q_squares.t()));
        let logit = |(key, scale): (usize, &f64)| {
            let (mut value, mut size, mut budget) = (0.0, 0.0, Budget::default());
            let heads = dots.row(key).into_iter().zip(quads.row(key)).zip(&self.weights);
            for (head, ((&dot, quad), weight)) in heads.enumerate() {
                let of_key =
                    moved.as_ref().map_or(0.0, |moved| f64::from(moved[(key, head)].sqrt()));
                let error = self.of_dot * dot.abs()
                    + self.of_quad * f64::from(quad.sqrt())
                    + SCATTER * of_key;
                let term = match self.confusion {
                    Some(RELU_MISSING) => weight * dot,
                    Some(RELU_AFTER_WEIGHT) => (weight * dot).max(0.0),
                    _ => weight * dot.max(0.0),
                };
                // The ReLU removes the error of a head that is clearly negative.
                let bound = if dot > -error || term != 0.0 { weight.abs() * error } else { 0.0 };
                budget = budget + Budget { bound, variance: (bound / SCATTER).powi(2) };
                (value, size) = (value + term, size + term.abs());
            }
            let shrunk = Budget { bound: 0.0, variance: (self.shrink * value).powi(2) };
            let budget = budget + shrunk + Budget::systematic(self.of_heads * size);
            budget.times(*scale).finish(value * scale, DType::F32)
        };
        scales.iter().enumerate().map(logit).collect()
    }
}
