//! The indexer's logits of one row, with their budgets. `docs/verdict.md` derives each term.

use ndarray::{Array2, ArrayView1, ArrayView2, Zip};

use super::indexer::Queries;
use crate::approx::{Approx, Budget, sum_error};
use crate::bind::{finite_row, gather};
use crate::precision::{FP8_SUM_ERROR, U32};
use crate::{DType, Element, Result, Scope};

/// A sum of independent errors stays within this many times the root of their squared bounds.
const SCATTER: f64 = 3.0;

/// Takes the heads' weights and their dot products with one key, and writes each head's term.
pub(super) type HeadTerms = fn(&[f64], ArrayView1<f64>, &mut [f64]);

pub(super) fn weighted_relu(weights: &[f64], dots: ArrayView1<f64>, terms: &mut [f64]) {
    for ((term, weight), dot) in terms.iter_mut().zip(weights).zip(dots) {
        *term = weight * dot.max(0.0);
    }
}

pub(super) struct Keys<'a> {
    pub values: ArrayView2<'a, f64>,
    /// The squared error bounds of keys that the kernel computes itself.
    pub errors: Option<ArrayView2<'a, f32>>,
}

pub(super) struct Scorer {
    /// A row for each head.
    q: Array2<f64>,
    q_squares: Array2<f32>,
    /// Each head's weight times the scale.
    weights: Vec<f64>,
    head_terms: HeadTerms,
    /// A dot product's error, as shares of its size and of sqrt(Σ q² k²).
    of_dot: f64,
    of_quad: f64,
    /// The share by which a truncating sum shrinks every dot product.
    shrink: f64,
    /// The error of weighing and adding the heads, as a share of their sizes.
    of_heads: f64,
}

impl Scorer {
    pub fn new(queries: &Queries, row: usize, key_type: DType, scope: &Scope) -> Result<Self> {
        let Queries { heads, width, .. } = *queries;
        let declared = &scope.precision;
        let q = gather("q", queries.q, row * heads..(row + 1) * heads)?;
        let mut weights = finite_row("weights", queries.weights, row)?;
        weights.iter_mut().for_each(|weight| *weight *= queries.scale);

        let fp8 = if queries.q.dtype().is_fp8() && key_type.is_fp8() { FP8_SUM_ERROR } else { 0.0 };
        let roundoff = |dtype: Option<DType>| dtype.unwrap_or(DType::F32).roundoff().max(U32);
        Ok(Self {
            q_squares: q.mapv(|x| (x * x) as f32),
            q,
            weights,
            // Terms of one sign are all truncated the same way.
            of_dot: sum_error::running(width) + 2.0 * fp8,
            // Σ |q k| is at most sqrt(D) times the root of the squares.
            of_quad: 8.0 * U32 * (width as f64).sqrt()
                + SCATTER * (fp8 + roundoff(declared.dequantized)),
            shrink: fp8,
            of_heads: 4.0 * roundoff(declared.scores) + sum_error::running(heads),
            head_terms: queries.head_terms,
        })
    }

    pub fn logits(&self, keys: &Keys, scales: &[f64]) -> Vec<Element> {
        let dots = keys.values.dot(&self.q.t());
        let dot_errors = self.dot_errors(keys, &dots);
        let mut terms = vec![0.0; self.weights.len()];
        let logit = |(key, scale): (usize, &f64)| {
            (self.head_terms)(&self.weights, dots.row(key), &mut terms);
            let sum = self.sum_of_heads(&terms, dots.row(key), dot_errors.row(key));
            (sum * *scale).finish(DType::F32)
        };
        scales.iter().enumerate().map(logit).collect()
    }

    /// A bound on the error of each key's dot product with each head.
    fn dot_errors(&self, keys: &Keys, dots: &Array2<f64>) -> Array2<f64> {
        let quads = keys.values.mapv(|x| (x * x) as f32).dot(&self.q_squares.t());
        let mut errors = Zip::from(dots).and(&quads).map_collect(|dot, quad| {
            self.of_dot * dot.abs() + self.of_quad * f64::from(quad.sqrt())
        });
        if let Some(key_errors) = keys.errors {
            let moved = key_errors.dot(&self.q_squares.t());
            errors.zip_mut_with(&moved, |error, moved| *error += SCATTER * f64::from(moved.sqrt()));
        }
        errors
    }

    fn sum_of_heads(
        &self,
        terms: &[f64],
        dots: ArrayView1<f64>,
        errors: ArrayView1<f64>,
    ) -> Approx {
        let mut sum = Approx::default();
        let mut size = 0.0;
        for ((&term, weight), (&dot, &error)) in
            terms.iter().zip(&self.weights).zip(dots.iter().zip(errors))
        {
            // The ReLU removes the error of a head that is clearly negative.
            let bound = if dot > -error || term != 0.0 { weight.abs() * error } else { 0.0 };
            sum = sum + Approx { value: term, bound, variance: (bound / SCATTER).powi(2) };
            size += term.abs();
        }
        let shrunk = Budget { bound: 0.0, variance: (self.shrink * sum.value).powi(2) };
        sum.with_error(shrunk).with_error(Budget::systematic(self.of_heads * size))
    }
}
