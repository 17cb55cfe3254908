//! The product of activations and weights with its budget, for linear layers and experts.

use std::ops::Range;

use ndarray::{Array2, ArrayView2, Zip, s};
use rayon::prelude::*;

use crate::approx::{Approx, Budget, sum_error};
use crate::expected::first_error;
use crate::precision::{FP8_SUM_ERROR, UNPROMOTED_ERROR};
use crate::{DType, Expected, Output, Precision, Result, Rule};

const CHUNK_ROWS: usize = 64;

/// A matrix of weights, and what kernels may do to it.
pub(crate) trait Operand: Sync {
    /// What [`Self::allow_roundings`] needs to know of some rows, beside their values.
    type Unpacked;

    fn rows(&self) -> usize;

    /// The ranges of columns whose sums are promoted to f32 together.
    fn stretches(&self) -> Vec<Range<usize>>;

    /// Whether the sums may be made on FP8 tensor cores.
    fn has_fp8_sums(&self) -> bool;

    /// The values that the definition gives these rows.
    fn values(&self, rows: Range<usize>) -> Result<(Array2<f64>, Self::Unpacked)>;

    /// Adds what the rounding of the operands may cost. `squares` has Σ a²w² for each result.
    fn allow_roundings(
        &self,
        a: &Activations,
        rows: (&Array2<f64>, &Self::Unpacked),
        squares: &Array2<f64>,
        product: &mut Array2<Approx>,
    ) -> Result<()>;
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

/// `a` times the transpose of `weights`, before any rounding.
pub(crate) fn multiply(
    a: &Activations,
    weights: &impl Operand,
    precision: &Precision,
) -> Result<Array2<Approx>> {
    let squares = a.values.mapv(|x| x * x);
    let (tokens, depth) = a.values.dim();
    let stretches = weights.stretches();
    let errors = a.errors.as_ref().map(|errors| {
        (errors.mapv(|error| error.bound.powi(2)), errors.mapv(|error| error.variance))
    });
    let chunks = (0..weights.rows()).into_par_iter().step_by(CHUNK_ROWS).map(|first| {
        let (w, unpacked) = weights.values(first..weights.rows().min(first + CHUNK_ROWS))?;
        let w_squares = w.mapv(|w| w * w);
        let mut sums = Array2::<Sum>::default((tokens, w.nrows()));
        for stretch in &stretches {
            let columns = s![.., stretch.clone()];
            let values = a.values.slice(columns);
            let parts = values.dot(&w.slice(columns).t());
            let squares = squares.slice(columns).dot(&w_squares.slice(columns).t());
            add_stretch(&mut sums, values, &parts, &squares);
        }
        let mut product = Zip::indexed(&sums).map_collect(|(token, _), sum| {
            let drift = Budget::systematic(a.drift[token] * sum.size);
            Approx::new(sum.total, sum.budget(depth, weights.has_fp8_sums(), precision) + drift)
        });
        weights.allow_roundings(a, (&w, &unpacked), &sums.map(|sum| sum.squares), &mut product)?;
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
    Ok(Array2::from_shape_fn((tokens, weights.rows()), |(token, row)| {
        chunks[row / CHUNK_ROWS][[token, row % CHUNK_ROWS]]
    }))
}

/// The output of a layer, with a row of `product` for each of `tokens`. `last_step` takes a sum and
/// its column, and gives what the kernel rounds to the output's type.
pub(crate) fn expect_output(
    output: &Output,
    tokens: &[usize],
    product: &Array2<Approx>,
    last_step: impl Fn(Approx, usize) -> Approx + Sync,
) -> Result<Expected> {
    Expected::by_rows(output, Rule::independent(product.len()), tokens, |token, row| {
        for (column, (element, sum)) in row.iter_mut().zip(product.row(token)).enumerate() {
            *element = last_step(*sum, column).finish(output.dtype);
        }
        Ok(())
    })
}

/// Allows each result the largest of these errors, of which a kernel has one.
pub(crate) fn with_furthest(
    product: &mut Array2<Approx>,
    errors: impl IntoIterator<Item = Array2<f64>>,
) {
    let mut furthest = Array2::<f64>::zeros(product.dim());
    for errors in errors {
        furthest.zip_mut_with(&errors, |most, error| *most = most.max(error.abs()));
    }
    product.zip_mut_with(&furthest, |sum, most| *sum = sum.with_error(Budget::systematic(*most)));
}

impl Sum {
    fn budget(&self, depth: usize, is_fp8: bool, precision: &Precision) -> Budget {
        let half_typical = |bound: f64| Budget { bound, variance: bound * bound / 4.0 };
        let running = sum_error::along_product(depth) * self.trail;
        // Each stretch's sum is multiplied by two scales, and added to the total.
        let scaling = sum_error::worst_case(4) * self.size;
        let mut budget = half_typical(running + scaling);
        if is_fp8 {
            let bound = FP8_SUM_ERROR * (2.0 * self.summed_size + 3.0 * self.summed_squares.sqrt());
            let typical = self.total.abs().min(self.summed_size).powi(2) + self.summed_squares;
            budget = budget + Budget { bound, variance: FP8_SUM_ERROR.powi(2) * typical };
            if precision.fast_accumulation {
                budget = budget + half_typical(UNPROMOTED_ERROR * self.trail);
            }
        }
        if let Some(partials) = precision.partials.filter(|partials| *partials != DType::F32) {
            let size = self.size + 2.0 * self.squares.sqrt();
            budget = budget + Budget::rounding(partials.roundoff(), size);
        }
        if let Some(narrow) = precision.accumulator.filter(|dtype| dtype.size() == 2) {
            // Tensor cores round the running sum once for every 16 terms. The errors add up by chance.
            let terms = depth as f64;
            let walk = (self.trail / terms).max(self.total.abs()) * (1.0 + terms / 16.0).sqrt();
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
