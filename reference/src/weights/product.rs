//! What a kernel may round when it multiplies by a [`Matrix`]. `ops::product` has the budget of the sums.

use std::ops::Range;

use ndarray::{Array2, ArrayView2, Zip};

use super::matrix::{Group, Row};
use super::{ActivationFormat, Matrix, WeightFormat};
use crate::approx::{Approx, Budget};
use crate::dtype::Spacing;
use crate::ops::product::{Activations, Operand, with_furthest};
use crate::precision::{PROMOTED_TERMS, ROUNDING_RMS, U32};
use crate::simd::{rows_mut, vectorized};
use crate::{DType, Precision, Result};

/// Independent roundings add up to at most this number of standard deviations.
const DEVIATIONS: f64 = 6.0;
/// With `integer_scales`, the largest scale of a matrix becomes this integer.
const SCALE_STEPS: f64 = 4096.0;
/// With `int8_activations`, a block has at most this number of values. K formats take 256 on a CPU.
const ACTIVATION_BLOCKS: [usize; 2] = [32, 256];

/// One expert's matrix, as one kernel sees it.
pub(crate) struct Dequantized<'a> {
    matrix: &'a Matrix<'a>,
    expert: usize,
    a_format: ActivationFormat,
    precision: &'a Precision,
    /// What both operands may be rounded to.
    kept: DType,
    /// What the scales are multiples of, if the kernel makes integers of them.
    scale_step: Option<f64>,
}

impl<'a> Dequantized<'a> {
    /// `dtype` is that of float activations, or else of the output.
    pub fn new(
        matrix: &'a Matrix<'a>,
        expert: usize,
        (a_format, dtype): (ActivationFormat, DType),
        precision: &'a Precision,
    ) -> Self {
        let has_steps = precision.integer_scales && a_format == ActivationFormat::Int8;
        let scale_step = matrix.scale.filter(|_| has_steps).map(|scale| {
            // Experts that are not in use may hold anything, and so cannot set the step.
            let rows = (expert * matrix.rows..).take(matrix.rows);
            let scales = rows.flat_map(|row| scale.tensor.row(row));
            scales.fold(0.0, |most: f64, scale| most.max(scale.abs())) / SCALE_STEPS
        });
        let kept = precision.dequantized.unwrap_or(dtype);
        Self { matrix, expert, a_format, precision, kept, scale_step }
    }

    /// A matrix with one value for each weight.
    fn each(&self, rows: &[Row], value: impl Fn(f64, &Group, f64) -> f64) -> Array2<f64> {
        let mut values = Array2::zeros((rows.len(), self.matrix.depth));
        for (row, into) in rows.iter().zip(rows_mut(values.view_mut())) {
            vectorized!(row.fill(into, |code, group| value(code, group, row.global)));
        }
        values
    }

    /// The weights as kernels make them that round some step to `kept`. There are none if no step rounds.
    fn rounded_weights(&self, rows: &[Row], w: &Array2<f64>) -> Vec<Array2<f64>> {
        let kept = self.kept.spacing();
        let round = move |x: f64| kept.nearest(x);
        let is_held = |x: f64| round(x) == x;
        let mut variants = Vec::new();
        if !all_held(w.view(), kept) {
            variants.push(w.mapv(round));
        }
        let any_group = |test: &dyn Fn(&Group, f64) -> bool| {
            rows.iter().any(|row| row.groups.iter().any(|group| test(group, row.global)))
        };
        if any_group(&|own, global| !is_held(own.scale * global)) {
            // The scale is rounded, and then meets either each code or the sum of a group.
            let scaled = self.each(rows, |code, own, global| {
                (code - own.zero) * round(own.scale * global) - own.minimum
            });
            variants.extend([scaled.mapv(round), scaled]);
        }
        if rows.iter().any(|row| !is_held(row.global)) {
            variants.push(self.each(rows, |code, own, global| code * own.scale * round(global)));
        }
        let offset = move |own: &Group| own.zero * round(own.scale) + own.minimum;
        if any_group(&|own, _| !is_held(offset(own))) {
            // The offset is rounded alone, so its error meets the sum of the group's activations.
            for product in [Spacing::EXACT, kept] {
                variants.push(self.each(rows, |code, own, _| {
                    round(product.nearest(code * round(own.scale)) - round(offset(own)))
                }));
            }
        }
        if let Some(step) = self.scale_step.filter(|step| *step > 0.0) {
            let stepped = |scale: f64| (scale / step).round_ties_even() * step;
            variants.push(self.each(rows, |code, own, _| (code - own.zero) * stepped(own.scale)));
        }
        variants
    }

    /// The activations as kernels make them that round them again.
    fn rounded_activations(&self, a: &Array2<f64>) -> Vec<Array2<f64>> {
        let kept = self.kept.spacing();
        Vec::from_iter((!all_held(a.view(), kept)).then(|| a.mapv(|x| kept.nearest(x))))
    }

    /// The variance of each activation when a kernel quantizes it to 8 bits, as ggml does.
    fn int8_variances(&self, a: &Array2<f64>) -> Array2<f64> {
        let is_k_format = matches!(self.matrix.format, WeightFormat::Q4K | WeightFormat::Q6K);
        let mut variances = a.clone();
        for row in rows_mut(variances.view_mut()) {
            for block in row.chunks_mut(ACTIVATION_BLOCKS[usize::from(is_k_format)]) {
                let step = block.iter().fold(0.0, |most: f64, x| most.max(x.abs())) / 127.0;
                // The step is kept in f16, and may be subnormal there.
                let share = DType::F16.half_ulp(step) / step.max(f64::MIN_POSITIVE);
                for x in block.iter_mut().filter(|x| **x != 0.0) {
                    *x = step * step / 12.0 + (*x * share.min(1.0)).powi(2) / 3.0;
                }
            }
        }
        variances
    }

    fn allow_int8_activations(
        &self,
        a: &Array2<f64>,
        rows: &[Row],
        w: &Array2<f64>,
        product: &mut Array2<Approx>,
    ) {
        let unsigned = self.each(rows, |code, own, global| code * own.scale * global);
        let mut squares = w.mapv(|w| w * w);
        if self.precision.unrounded_offsets {
            squares.zip_mut_with(&unsigned, |most, other| *most = most.max(other * other));
        }
        let variances = self.int8_variances(a).dot(&squares.t());
        // Equal activations round alike, so the error of the plain rounding counts in full.
        let mut errors = Vec::new();
        for size in ACTIVATION_BLOCKS {
            let mut error = a.clone();
            for block in rows_mut(error.view_mut()).flat_map(|row| row.chunks_mut(size)) {
                let step =
                    block.iter().fold(f64::MIN_POSITIVE, |most, x| most.max(x.abs())) / 127.0;
                block
                    .iter_mut()
                    .for_each(|x| *x = (*x / step).round() * DType::F16.round(step) - *x);
            }
            errors.push(error.dot(&w.t()));
            errors.extend(self.precision.unrounded_offsets.then(|| error.dot(&unsigned.t())));
            if !matches!(self.matrix.format, WeightFormat::Q4K | WeightFormat::Q6K) {
                break;
            }
        }
        with_furthest(product, errors);
        with_variances(product, &variances);
    }
}

impl Operand for Dequantized<'_> {
    type Unpacked = Vec<Row>;

    fn rows(&self) -> usize {
        self.matrix.rows
    }

    fn stretches(&self) -> Vec<Range<usize>> {
        let depth = self.matrix.depth;
        (0..depth).step_by(PROMOTED_TERMS).map(|at| at..depth.min(at + PROMOTED_TERMS)).collect()
    }

    fn has_fp8_sums(&self) -> bool {
        self.a_format.stored_as().code_format().is_some()
    }

    fn values(&self, rows: Range<usize>) -> Result<(Array2<f64>, Vec<Row>)> {
        let mut values = Array2::zeros((rows.len(), self.matrix.depth));
        let mut unpacked = Vec::new();
        for (row, into) in rows.zip(rows_mut(values.view_mut())) {
            let own = self.matrix.row(self.expert, row)?;
            self.matrix.finite_values(&own, self.expert * self.matrix.rows + row, into)?;
            unpacked.push(own);
        }
        Ok((values, unpacked))
    }

    fn allow_roundings(
        &self,
        a: &Activations,
        (w, rows): (&Array2<f64>, &Vec<Row>),
        squares: &Array2<f64>,
        product: &mut Array2<Approx>,
    ) -> Result<()> {
        let a = &a.values;
        let of_weights = self.rounded_weights(rows, w);
        let of_activations = self.rounded_activations(a);
        // Other orders of the same steps err by about as much, at random. Every kernel rounds to f32.
        let roundings = usize::from(!of_weights.is_empty()) + of_activations.len();
        let variance = ROUNDING_RMS.powi(2)
            * (roundings as f64 * self.kept.roundoff().powi(2) + 2.0 * U32 * U32);
        with_variances(product, &(squares * variance));
        with_furthest(product, of_weights.into_iter().map(|own| a.dot(&(own - w).t())));
        with_furthest(product, of_activations.into_iter().map(|own| (own - a).dot(&w.t())));

        let has_offsets = self.matrix.format.is_integer() || self.matrix.format.is_ggml();
        if has_offsets {
            // A kernel may sum the unsigned codes in f32, and take off the offsets afterwards.
            let offsets = self.each(rows, |_, own, _| (own.zero * own.scale + own.minimum).abs());
            let sizes = a.mapv(f64::abs).dot(&offsets.t());
            let error = |size: &f64| Budget::uniform(2.0 * U32 * size);
            product.zip_mut_with(&sizes, |sum, size| *sum = sum.with_error(error(size)));
        }
        let is_float = self.a_format == ActivationFormat::Float;
        if self.precision.int8_activations && is_float && !self.matrix.format.is_float() {
            self.allow_int8_activations(a, rows, w, product);
        }
        Ok(())
    }
}

fn all_held(values: ArrayView2<f64>, spacing: Spacing) -> bool {
    let values = values.to_slice().expect("allocated in row-major order");
    vectorized!(values.iter().fold(true, |is_held, x| is_held & (spacing.nearest(*x) == *x)))
}

fn with_variances(product: &mut Array2<Approx>, variances: &Array2<f64>) {
    Zip::from(product).and(variances).for_each(|sum, &variance| {
        *sum = sum.with_error(Budget { bound: DEVIATIONS * variance.sqrt(), variance });
    });
}
