//! From a block's products to its normalised weights, with what the budgets need to know of them.

use std::ops::Range;

use ndarray::{Array2, Zip, s};

use super::budget::{ProductSizes, Roundings, RowSums};
use super::decisions::{Schedule, Scores};
use super::lossy::PQdq;
use super::score::Row;
use super::{Problem, Sequence};
use crate::format::power_of_two;
use crate::precision::U32;

/// Budget sums raise smaller weights and relative values to this, so that no square underflows f32.
const LEAST_FACTOR: f32 = power_of_two(-31) as f32;
/// A doubtful key that is left out here may weigh this many times its own weight once quantized.
const QUANTIZED_GROWTH: f64 = 2.0;

/// A matrix row for each row of the block, and a column for each of its `keys`.
pub(super) struct Weights {
    pub keys: Range<usize>,
    /// What each value is multiplied by.
    pub p: Array2<f64>,
    /// The relative error of each weight.
    errors: Array2<f32>,
    pub rows: Vec<RowWeights>,
}

#[derive(Default)]
pub(super) struct RowWeights {
    pub sums: RowSums,
    /// Keys whose weight may jump, and by how much.
    pub steps: Vec<(usize, f64)>,
    /// See [`Roundings::underflow`].
    underflow: (f64, f64),
}

pub(super) struct Softmax<'a> {
    /// For a call of `attention`, which may quantize, sparsify or skip.
    pub call: Option<(&'a Problem<'a>, &'a Sequence)>,
    pub roundings: &'a Roundings,
}

impl Softmax<'_> {
    /// With skip-softmax, `rows` are one whole query group of one head.
    pub fn weights(
        &self,
        rows: &[Row],
        keys: Range<usize>,
        mut p: Array2<f64>,
        sizes: &[ProductSizes],
    ) -> Weights {
        let mut errors = Array2::zeros(p.raw_dim());
        let matrix_rows = p.rows_mut().into_iter().zip(errors.rows_mut());
        let scores = rows.iter().zip(sizes).zip(matrix_rows).map(|((row, sizes), (p, errors))| {
            let (p, errors) = p.into_slice().zip(errors.into_slice()).expect("rows are contiguous");
            self.scores(row, *sizes, keys.start, p, errors)
        });
        let mut scores: Vec<Scores> = scores.collect();
        if let Some((Problem { settings, .. }, sequence)) = self.call
            && settings.skips()
        {
            Schedule::new(settings, sequence.keys).skip(
                &mut scores,
                keys.clone(),
                settings.skip_softmax_threshold,
            );
        }
        let normalised = scores.into_iter().zip(rows.iter().zip(sizes));
        let rows = normalised
            .map(|(scores, (row, sizes))| self.normalise(scores, row.sink, *sizes))
            .collect();
        Weights { keys, p, errors, rows }
    }

    /// Turns one row of products into scores, and zeroes the keys that it does not see.
    fn scores<'b>(
        &self,
        row: &Row,
        sizes: ProductSizes,
        first_key: usize,
        p: &'b mut [f64],
        errors: &'b mut [f32],
    ) -> Scores<'b> {
        let inside = |key: usize| key.saturating_sub(first_key).min(p.len());
        let visible = inside(row.visible.start)..inside(row.visible.end);
        p[..visible.start].fill(0.0);
        p[visible.end..].fill(0.0);
        let (values, errors) = (&mut p[visible.clone()], &mut errors[visible]);

        let keys = self.call.map_or(0, |(_, sequence)| sequence.keys);
        let mut shared_error = self.roundings.row_score_error(row, keys, sizes);
        // Over many keys this error averages out, but a decision rests on single scores.
        if self.call.is_some_and(|(problem, sequence)| {
            problem.settings.follows_schedule() || problem.is_sparse(sequence)
        }) {
            shared_error += self.roundings.rounded_key_error(sizes);
        }
        for (key, (value, error)) in row.visible.clone().zip(values.iter_mut().zip(&mut *errors)) {
            let score = row.score(key, *value);
            *value = score.value;
            // A bias of -inf hides its key exactly.
            *error = if score.value.is_finite() {
                (shared_error + self.roundings.key_score_error(&score)) as f32
            } else {
                0.0
            };
        }
        let mut scores = Scores {
            keys: row.visible.clone(),
            position: row.position,
            values,
            errors,
            doubtful: Vec::new(),
        };
        if let Some((problem, sequence)) = self.call
            && problem.is_sparse(sequence)
        {
            scores.sparsify(&problem.settings);
        }
        scores
    }

    /// Turns scores into weights, and their errors into relative errors of the weights.
    fn normalise(&self, mut scores: Scores, sink: f64, products: ProductSizes) -> RowWeights {
        let top = scores.values.iter().fold(sink, |top, x| x.max(top));
        let mut sums = RowSums {
            keys: scores.values.len() as f64,
            products,
            top,
            lse: top,
            ..RowSums::default()
        };
        if top == f64::NEG_INFINITY {
            scores.values.fill(0.0);
            return RowWeights { sums, ..RowWeights::default() };
        }
        let (exp_error, mut steps) = (self.roundings.exp_error, Vec::new());
        let quantizing = self.call.filter(|(problem, _)| problem.settings.p_qdq != PQdq::None);
        let quantized = quantizing.map(|(problem, sequence)| {
            Schedule::new(&problem.settings, sequence.keys).quantize(
                &mut scores,
                problem,
                top,
                exp_error,
                &mut steps,
            )
        });
        let quantizes = quantized.is_some();
        for &(key, score) in &scores.doubtful {
            sums.doubt += (score - top).exp();
            steps.push((key, (score - top).exp() * if quantizes { QUANTIZED_GROWTH } else { 1.0 }));
        }

        let mut total = (sink - top).exp();
        if total > 0.0 {
            sums.weight_error = total * self.roundings.sink_weight_error(sink);
        }
        let mut previous = f64::NAN;
        for (p, error) in scores.values.iter_mut().zip(scores.errors) {
            let below = top - *p;
            // Smaller weights are far below f32's range, and subnormal arithmetic is slow.
            (*p, *error) = match below < 300.0 {
                true => ((-below).exp(), *error + (exp_error + 2.0 * U32 * below) as f32),
                false => (0.0, 0.0),
            };
            total += *p;
            sums.squares += *p * *p;
            sums.weight_error += *p * f64::from(*error);
            sums.tied += if below == previous { *p } else { 0.0 };
            previous = below;
        }
        if let Some(quantized) = quantized {
            // The denominator keeps the unquantized weights. The quantized ones take few values.
            scores.values.copy_from_slice(&quantized);
            sums.tied = total;
        }
        let largest = total.recip();
        scores
            .values
            .iter_mut()
            .chain(steps.iter_mut().map(|step| &mut step.1))
            .for_each(|p| *p *= largest);
        sums.lse = top + total.ln();
        sums.squares *= largest * largest;
        [&mut sums.weight_error, &mut sums.tied, &mut sums.doubt]
            .into_iter()
            .for_each(|sum| *sum *= largest);
        RowWeights { sums, steps, underflow: self.roundings.underflow(largest) }
    }
}

impl Weights {
    /// A row's errors come from its weights, so no more are independent than keys matter.
    pub fn independent_errors(&self, width: usize) -> f64 {
        let rows_with_keys =
            self.rows.iter().map(|row| &row.sums).filter(|sums| sums.squares > 0.0);
        rows_with_keys.map(|sums| sums.squares.recip().min(width as f64).min(sums.keys)).sum()
    }

    /// For each weight: the size that its rounding error is relative to, and its other errors.
    pub fn budget_factors(&self, columns: Range<usize>) -> (Array2<f32>, Array2<f32>) {
        let size = (self.rows.len(), columns.len());
        let (mut rounded, mut moved) = (Array2::zeros(size), Array2::zeros(size));
        for (row, &RowWeights { underflow: (subnormal, flushed), .. }) in
            self.rows.iter().enumerate()
        {
            let at = s![row, columns.clone()];
            let results = Zip::from(rounded.row_mut(row)).and(moved.row_mut(row));
            results.and(self.p.slice(at)).and(self.errors.slice(at)).for_each(
                |rounded, moved, &p, &error| {
                    let lost = p < flushed;
                    *rounded = budget_factor(if lost || p > subnormal { p } else { subnormal });
                    *moved = budget_factor(p) * (error + if lost { 1.0 } else { 0.0 });
                },
            );
        }
        (rounded, moved)
    }
}

#[inline]
pub(super) fn budget_factor(x: f64) -> f32 {
    if x > 0.0 { LEAST_FACTOR.max(x as f32) } else { 0.0 }
}
