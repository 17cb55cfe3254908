//! The product of activations and weights with its budget, for `fp8_block_gemm` and `fused_moe`.

use std::ops::Range;

use ndarray::{Array2, ArrayView2, Axis, Zip, s};
use rayon::prelude::*;

use super::checked_block;
use crate::approx::{Approx, Budget, sum_error};
use crate::bind::{gather, read_finite};
use crate::error::require;
use crate::expected::first_error;
pub use crate::precision::PROMOTED_TERMS;
use crate::precision::{FP8_SUM_ERROR, UNPROMOTED_ERROR};
use crate::{DType, Precision, Result, Tensor};

const CHUNK_ROWS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arithmetic {
    /// The weights have the activations' type.
    Unquantized,
    W8a8,
    /// The weights are scaled and rounded to this type.
    W8a16(DType),
}

/// A matrix, or one for each expert.
#[derive(Clone, Copy)]
pub struct Weights<'a> {
    name: &'static str,
    pub w: Tensor<'a>,
    pub scale: Option<Tensor<'a>>,
    pub block: [usize; 2],
    pub arithmetic: Arithmetic,
}

/// Real values by token, and a kernel's errors in them.
pub(crate) struct Activations {
    pub values: Array2<f64>,
    /// Errors that are independent from one element to the next.
    pub errors: Option<Array2<Budget>>,
    /// For each token, the share by which a whole group of it may be off.
    pub drift: Vec<f64>,
}

impl Activations {
    pub fn exact(values: Array2<f64>) -> Self {
        Self { drift: vec![0.0; values.nrows()], errors: None, values }
    }
}

/// One dot product, gathered stretch by stretch.
#[derive(Clone, Copy, Default)]
struct Sum {
    total: f64,
    /// The magnitudes of the stretches' sums.
    size: f64,
    /// The squares of the terms.
    squares: f64,
    /// The size of the running sum, added up over the terms.
    trail: f64,
    /// `size` and `squares` of the stretches with several terms. A single FP8 product is exact.
    summed_size: f64,
    summed_squares: f64,
}

impl<'a> Weights<'a> {
    pub(crate) fn new(
        name: &'static str,
        w: Tensor<'a>,
        scale: Option<Tensor<'a>>,
        block: [usize; 2],
        arithmetic: Arithmetic,
    ) -> Result<Self> {
        let weights = Self { name, w, scale, block: checked_block(block)?, arithmetic };
        if let Some(shape) = scale.map(|scale| scale.shape()) {
            let needed = weights.scale_shape();
            require!(
                shape == needed,
                "`{name}_scale` has shape {shape:?}; `{name}` of {:?} in blocks of {block:?} needs {needed:?}",
                w.shape()
            );
        }
        Ok(weights)
    }

    pub fn rows(&self) -> usize {
        self.w.shape()[self.w.shape().len() - 2]
    }

    pub fn depth(&self) -> usize {
        self.w.view.width()
    }

    fn scale_shape(&self) -> Vec<usize> {
        let experts = &self.w.shape()[..self.w.shape().len() - 2];
        [experts, &[self.rows().div_ceil(self.block[0]), self.depth().div_ceil(self.block[1])]]
            .concat()
    }

    /// The row of `scale` for a row of an expert's matrix.
    pub fn scale_row(&self, expert: usize, row: usize) -> usize {
        expert * self.rows().div_ceil(self.block[0]) + row / self.block[0]
    }

    /// The ranges of columns that share a scale and one promotion to f32.
    pub fn stretches(&self) -> Vec<Range<usize>> {
        let depth = self.depth();
        let block = if self.scale.is_some() { self.block[1] } else { self.depth() };
        let of_block = |first: usize| {
            let end = depth.min(first + block);
            (first..end)
                .step_by(PROMOTED_TERMS)
                .map(move |start| start..end.min(start + PROMOTED_TERMS))
        };
        (0..depth).step_by(block).flat_map(of_block).collect()
    }

    /// The real values of some rows. `dequantize` makes one of a code and its scale.
    fn real_values(
        &self,
        expert: usize,
        rows: Range<usize>,
        dequantize: impl Fn(f64, f64) -> f64,
    ) -> Result<Array2<f64>> {
        let mut values =
            gather(self.name, self.w, rows.clone().map(|row| expert * self.rows() + row))?;
        let Some(scale) = self.scale else { return Ok(values) };
        let mut scales = vec![0.0; scale.view.width()];
        let name = format!("{}_scale", self.name);
        for (row, mut values) in rows.zip(values.rows_mut()) {
            read_finite(&name, scale, self.scale_row(expert, row) * scales.len(), &mut scales)?;
            for (mut block, &scale) in
                values.axis_chunks_iter_mut(Axis(0), self.block[1]).zip(&scales)
            {
                block.mapv_inplace(|code| dequantize(code, scale));
            }
        }
        Ok(values)
    }

    /// The weights of the definition, which rounds the scale and the scaled weight of W8A16.
    fn defined_values(&self, expert: usize, rows: Range<usize>) -> Result<Array2<f64>> {
        match self.arithmetic {
            Arithmetic::W8a16(dtype) => {
                self.real_values(expert, rows, |code, scale| dtype.round(code * dtype.round(scale)))
            }
            _ => self.real_values(expert, rows, |code, scale| code * scale),
        }
    }

    /// A kernel may leave out either rounding of W8A16, as one does that scales the sum. That is more
    /// exact than the definition, so the distance to each such result is allowed.
    fn allow_exact_weights(
        &self,
        a: &Array2<f64>,
        (expert, rows): (usize, Range<usize>),
        product: &mut Array2<Approx>,
    ) -> Result<()> {
        let Arithmetic::W8a16(dtype) = self.arithmetic else { return Ok(()) };
        let mut furthest = Array2::<f64>::zeros(product.dim());
        for w in [
            self.real_values(expert, rows.clone(), |code, scale| code * scale)?,
            self.real_values(expert, rows.clone(), |code, scale| code * dtype.round(scale))?,
            self.real_values(expert, rows, |code, scale| dtype.round(code * scale))?,
        ] {
            Zip::from(&mut furthest)
                .and(&*product)
                .and(&a.dot(&w.t()))
                .for_each(|most, defined, other| *most = most.max((other - defined.value).abs()));
        }
        product
            .zip_mut_with(&furthest, |sum, most| *sum = sum.with_error(Budget::systematic(*most)));
        Ok(())
    }

    /// `a` times the transpose of an expert's matrix, before any rounding.
    pub(crate) fn multiply(
        &self,
        a: &Activations,
        expert: usize,
        precision: &Precision,
    ) -> Result<Array2<Approx>> {
        let squares = a.values.mapv(|x| x * x);
        let stretches = self.stretches();
        let errors = a.errors.as_ref().map(|errors| {
            (errors.mapv(|error| error.bound.powi(2)), errors.mapv(|error| error.variance))
        });
        let chunks = (0..self.rows()).into_par_iter().step_by(CHUNK_ROWS).map(|first| {
            let rows = first..self.rows().min(first + CHUNK_ROWS);
            let w = self.defined_values(expert, rows.clone())?;
            let w_squares = w.mapv(|w| w * w);
            let mut sums = Array2::<Sum>::default((a.values.nrows(), w.nrows()));
            for stretch in &stretches {
                let columns = s![.., stretch.clone()];
                let values = a.values.slice(columns);
                let parts = values.dot(&w.slice(columns).t());
                let squares = squares.slice(columns).dot(&w_squares.slice(columns).t());
                add_stretch(&mut sums, values, &parts, &squares);
            }
            let mut product = Zip::indexed(&sums).map_collect(|(token, _), sum| {
                let drift = Budget::systematic(a.drift[token] * sum.size);
                Approx::new(sum.total, self.budget(sum, precision) + drift)
            });
            self.allow_exact_weights(&a.values, (expert, rows), &mut product)?;
            if let Some((bounds, variances)) = &errors {
                Zip::from(&mut product)
                    .and(&bounds.dot(&w_squares.t()))
                    .and(&variances.dot(&w_squares.t()))
                    .for_each(|sum, bounds, &variance| {
                        // A few codes may all flip the same way; many add up by chance.
                        let bound = 1.5 * bounds.sqrt() + 4.0 * variance.sqrt();
                        *sum = sum.with_error(Budget { bound, variance });
                    });
            }
            Ok(product)
        });
        let chunks = first_error(chunks)?;
        Ok(Array2::from_shape_fn((a.values.nrows(), self.rows()), |(token, row)| {
            chunks[row / CHUNK_ROWS][[token, row % CHUNK_ROWS]]
        }))
    }

    fn budget(&self, sum: &Sum, precision: &Precision) -> Budget {
        let half_typical = |bound: f64| Budget { bound, variance: bound * bound / 4.0 };
        let running = sum_error::along_product(self.depth()) * sum.trail;
        // Each stretch's sum is multiplied by two scales, and added to the total.
        let scaling = sum_error::worst_case(4) * sum.size;
        let mut budget = half_typical(running + scaling);
        if self.arithmetic == Arithmetic::W8a8 {
            let bound = FP8_SUM_ERROR * (2.0 * sum.summed_size + 3.0 * sum.summed_squares.sqrt());
            let typical = sum.total.abs().min(sum.summed_size).powi(2) + sum.summed_squares;
            budget = budget + Budget { bound, variance: FP8_SUM_ERROR.powi(2) * typical };
            if precision.fast_accumulation {
                budget = budget + half_typical(UNPROMOTED_ERROR * sum.trail);
            }
        }
        if let Some(partials) = precision.partials.filter(|partials| *partials != DType::F32) {
            budget =
                budget + Budget::rounding(partials.roundoff(), sum.size + 2.0 * sum.squares.sqrt());
        }
        if let Some(narrow) = precision.accumulator.filter(|dtype| dtype.size() == 2) {
            // Tensor cores round the running sum once for every 16 terms. The errors add up by chance.
            let terms = self.depth() as f64;
            let walk = (sum.trail / terms).max(sum.total.abs()) * (1.0 + terms / 16.0).sqrt();
            let typical = Budget::rounding(narrow.roundoff(), walk);
            budget = budget + Budget { bound: 2.0 * typical.bound, ..typical };
        }
        budget
    }
}

fn add_stretch(
    sums: &mut Array2<Sum>,
    values: ArrayView2<f64>,
    parts: &Array2<f64>,
    squares: &Array2<f64>,
) {
    let terms = Vec::from_iter(
        values.rows().into_iter().map(|row| row.iter().filter(|x| **x != 0.0).count()),
    );
    Zip::indexed(sums).and(parts).and(squares).for_each(|(token, _), sum, part, squares| {
        let running = sum.total.abs().max((sum.total + part).abs()) + squares.sqrt();
        sum.trail += terms[token] as f64 * running;
        sum.total += part;
        sum.size += part.abs();
        sum.squares += squares;
        if terms[token] > 1 {
            sum.summed_size += part.abs();
            sum.summed_squares += squares;
        }
    });
}
