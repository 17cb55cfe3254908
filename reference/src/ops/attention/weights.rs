//! From a block's products to its normalised weights, with what the budgets need to know of them.

use std::ops::Range;

use ndarray::{ArrayViewMut2, s};

use super::budget::{ProductSizes, Roundings, RowSums};
use super::decisions::{Schedule, Scores};
use super::lossy::PQdq;
use super::score::{Row, Score};
use super::{Problem, Sequence};
use crate::format::power_of_two;
use crate::precision::U32;
use crate::simd::{
    Prefetcher, exp, fuses, higher, largest, preload, row_of, rows, rows_mut, sum, vectorized,
};

/// Budget sums raise smaller weights and relative values to this, so that no square underflows f32.
const LEAST_FACTOR: f32 = power_of_two(-31) as f32;
/// A doubtful key that is left out here may weigh this many times its own weight once quantized.
const QUANTIZED_GROWTH: f64 = 2.0;
/// Weights this far below the largest are 0. They lie far outside f32, and subnormal arithmetic is slow.
const NEGLIGIBLE: f64 = 300.0;
/// This many scores become weights between two steps of the prefetcher.
const SCORES_PER_STEP: usize = 32;

/// A matrix row for each row of the block, and a column for each of its `keys`.
pub(super) struct Weights<'a> {
    pub keys: Range<usize>,
    /// What each value is multiplied by.
    pub p: ArrayViewMut2<'a, f64>,
    /// The relative error of each weight, for the rows whose errors are uneven.
    errors: ArrayViewMut2<'a, f32>,
    pub rows: Vec<RowWeights>,
}

pub(super) struct RowWeights {
    pub sums: RowSums,
    /// Keys whose weight may jump, and by how much.
    pub steps: Vec<(usize, f64)>,
    /// See [`Roundings::underflow`].
    underflow: (f64, f64),
    pub errors: Errors,
}

/// The relative errors δ of a row's weights.
#[derive(Clone, Copy)]
pub(super) enum Errors {
    /// Their mean stands for them all, so Σ pδ|v| is a multiple of Σ p|v| and needs no product.
    Even(f64),
    /// They are in this row of [`Weights::errors`].
    Uneven(usize),
}

impl RowWeights {
    pub fn is_even(&self) -> bool {
        matches!(self.errors, Errors::Even(_))
    }
}

pub(super) struct Softmax<'a> {
    /// For a call of `attention`, which may quantize, sparsify or skip.
    pub call: Option<(&'a Problem<'a>, &'a Sequence)>,
    pub roundings: &'a Roundings,
}

impl Softmax<'_> {
    /// With skip-softmax, `rows` are one whole query group of one head.
    pub fn weights<'b>(
        &self,
        rows: &[Row],
        keys: Range<usize>,
        mut p: ArrayViewMut2<'b, f64>,
        mut errors: ArrayViewMut2<'b, f32>,
        sizes: &[ProductSizes],
    ) -> Weights<'b> {
        let given = rows.iter().zip(sizes).zip(rows_mut(p.view_mut()));
        let ahead = &mut Prefetcher::default();
        let mut finished = Vec::with_capacity(rows.len());
        match self.call.filter(|(problem, _)| problem.settings.skips()) {
            // Each row is finished while it is in the cache. An even one leaves its place to the next.
            None => {
                let mut place = 0;
                let mut given = given.peekable();
                while let Some(((row, sizes), p)) = given.next() {
                    *ahead = Prefetcher::default();
                    given.peek().inspect(|(_, next)| ahead.add(next));
                    let errors = errors.row_mut(place).into_slice().expect("rows are contiguous");
                    let scores = self.scores(row, *sizes, keys.start, p, errors);
                    let weights = self.normalise(scores, row, *sizes, place, ahead);
                    place += usize::from(!weights.is_even());
                    finished.push(weights);
                }
            }
            Some((Problem { settings, .. }, sequence)) => {
                let given = given.zip(rows_mut(errors.view_mut()));
                let mut scores = Vec::from_iter(given.map(|(((row, sizes), p), errors)| {
                    self.scores(row, *sizes, keys.start, p, errors)
                }));
                let threshold = settings.skip_softmax_threshold;
                Schedule::new(settings, sequence.keys).skip(&mut scores, keys.clone(), threshold);
                for (at, scores) in scores.into_iter().enumerate() {
                    finished.push(self.normalise(scores, &rows[at], sizes[at], at, ahead));
                }
            }
        }
        Weights { keys, p, errors, rows: finished }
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
        for hidden in [0..visible.start, visible.end..p.len()] {
            p[hidden.clone()].fill(0.0);
            errors[hidden].fill(0.0);
        }
        let values = &mut p[visible.clone()];
        let errors = &mut errors[visible];

        let keys = self.call.map_or(0, |(_, sequence)| sequence.keys);
        let mut shared_error = self.roundings.row_score_error(row, keys, sizes);
        // Over many keys this error averages out, but a decision rests on single scores.
        if self.call.is_some_and(|(problem, sequence)| {
            problem.settings.follows_schedule() || problem.is_sparse(sequence)
        }) {
            shared_error += self.roundings.rounded_key_error(sizes);
        }
        let roundings = *self.roundings;
        // A bias of -inf hides its key exactly.
        let error_of = move |score: &Score| {
            let error = (shared_error + roundings.key_score_error(score)) as f32;
            if score.value.is_finite() { error } else { 0.0 }
        };
        if row.is_unbiased() {
            vectorized!({
                // A copy of its own is known not to change in the loop.
                let error_of = { error_of };
                for (value, error) in values.iter().zip(&mut *errors) {
                    *error = error_of(&Score::unbiased(*value));
                }
            });
        } else {
            for (key, (value, error)) in
                row.visible.clone().zip(values.iter_mut().zip(&mut *errors))
            {
                let score = row.score(key, *value);
                (*value, *error) = (score.value, error_of(&score));
            }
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

    /// Turns scores into weights, and their errors into relative errors of the weights. `place` is
    /// the row of the matrix that those errors lie in.
    fn normalise(
        &self,
        mut scores: Scores,
        row: &Row,
        products: ProductSizes,
        place: usize,
        ahead: &mut Prefetcher,
    ) -> RowWeights {
        let sink = row.sink;
        let top = vectorized!(largest(scores.values, sink, |x| x));
        let mut sums = RowSums {
            keys: scores.values.len() as f64,
            products,
            top,
            lse: top,
            largest: 1.0,
            ..RowSums::default()
        };
        if top == f64::NEG_INFINITY {
            scores.values.fill(0.0);
            return RowWeights {
                sums,
                steps: Vec::new(),
                underflow: (0.0, 0.0),
                errors: Errors::Even(0.0),
            };
        }
        let exp_error = self.roundings.exp_error;
        let mut steps = Vec::new();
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
            sums.rounded_sink = total * self.roundings.rounded_sink_error(sink);
        }
        let p = &mut *scores.values;
        let errors = scores.errors;
        let (mut of_keys, mut error_of_keys) = (0.0, 0.0);
        vectorized!({
            sums.tied = match fuses() {
                true => exponentiate::<true>(p, errors, top, exp_error, ahead),
                false => exponentiate::<false>(p, errors, top, exp_error, ahead),
            };
            of_keys = sum(p, p, |p, _| p);
            sums.squares = sum(p, p, |p, _| p * p);
            error_of_keys = sum(p, errors, |p, error| p * f64::from(error));
        });
        total += of_keys;
        sums.weight_error += error_of_keys;
        let weighed = match row.has_mask() {
            true => scores.values.iter().filter(|p| **p > 0.0).count() as f64,
            false => sums.keys,
        };
        if self.roundings.rounds_alike(weighed * sums.squares / of_keys.powi(2) - 1.0) {
            sums.tied = sums.tied.max(of_keys * (1.0 - weighed.recip()));
        }
        if let Some(quantized) = quantized {
            // The denominator keeps the unquantized weights. The quantized ones take few values.
            scores.values.copy_from_slice(&quantized);
            sums.tied = total;
        }
        let largest = total.recip();
        let underflow @ (subnormal, flushed) = self.roundings.underflow(largest);
        let underflows = vectorized!(scale(scores.values, largest, subnormal.max(flushed)));
        steps.iter_mut().for_each(|step| step.1 *= largest);
        sums.lse = top + total.ln();
        sums.largest = largest;
        sums.squares *= largest * largest;
        [&mut sums.weight_error, &mut sums.rounded_sink, &mut sums.tied, &mut sums.doubt]
            .into_iter()
            .for_each(|sum| *sum *= largest);
        let mean = if of_keys > 0.0 { error_of_keys / of_keys } else { 0.0 };
        // A weight that underflows has an error of its own, far from the mean.
        let is_even = !underflows
            && unevenness(errors, mean) <= self.roundings.negligible_unevenness(weighed);
        let errors = if is_even { Errors::Even(mean) } else { Errors::Uneven(place) };
        RowWeights { sums, steps, underflow, errors }
    }
}

/// sqrt(Σ (δ - mean)²). A key without a weight has the error 0, and does not count.
fn unevenness(errors: &[f32], mean: f64) -> f64 {
    let mean = mean as f32;
    let square = move |error: f32, _| if error > 0.0 { (error - mean).powi(2) } else { 0.0 };
    f64::from(vectorized!(sum(errors, errors, square))).sqrt()
}

/// A row's errors come from its weights, so no more are independent than keys matter.
pub(super) fn independent_errors(rows: &[RowWeights], width: usize) -> f64 {
    let rows_with_keys = rows.iter().map(|row| &row.sums).filter(|sums| sums.squares > 0.0);
    rows_with_keys.map(|sums| sums.squares.recip().min(width as f64).min(sums.keys)).sum()
}

impl Weights<'_> {
    /// A kernel may multiply each weight by its key's descale before it rounds the weight. If that
    /// product is subnormal in P's type, the rounding is no longer relative to it.
    pub fn allow_scaled_underflow(&mut self, roundings: &Roundings, descales: &[f64]) {
        for (row, p) in self.rows.iter_mut().zip(rows(self.p.view())) {
            for ((key, p), descale) in self.keys.clone().zip(p).zip(descales) {
                let step = roundings.subnormal_step(*p, row.sums.largest / descale.abs());
                row.steps.extend((step > 0.0).then_some((key, step)));
            }
        }
    }

    /// For each weight: the size that its rounding error is relative to, the square of that, and its
    /// other errors. Those are 0 in an even row.
    pub fn budget_factors(
        &self,
        band: Range<usize>,
        columns: Range<usize>,
        into: &mut [ArrayViewMut2<f32>; 3],
    ) {
        let [rounded, squares, moved] = into.each_mut().map(|factors| rows_mut(factors.view_mut()));
        let of_rows = &self.rows[band.clone()];
        let errors_of = |row: &RowWeights| match row.errors {
            Errors::Even(_) => None,
            Errors::Uneven(place) => Some(&row_of(&self.errors, place)[columns.clone()]),
        };
        preload(of_rows.iter().filter_map(errors_of));
        let is_mixed = !of_rows.iter().all(RowWeights::is_even);
        let given = rows(self.p.slice(s![band, columns.clone()])).zip(of_rows);
        let all = given.zip(rounded.zip(squares).zip(moved));
        vectorized!(for ((p, row), ((rounded, squares), moved)) in all {
            let Some(errors) = errors_of(row) else {
                for (&p, (rounded, square)) in p.iter().zip(rounded.iter_mut().zip(squares)) {
                    let size = budget_factor(p);
                    (*rounded, *square) = (size, size * size);
                }
                if is_mixed {
                    moved.fill(0.0);
                }
                continue;
            };
            let (subnormal, flushed) = row.underflow;
            let given = p.iter().zip(errors);
            let results = rounded.iter_mut().zip(squares).zip(moved);
            for ((&p, &error), ((rounded, square), moved)) in given.zip(results) {
                let lost = p < flushed;
                let size = budget_factor(if lost { p } else { higher(subnormal, p) });
                (*rounded, *square) = (size, size * size);
                *moved = budget_factor(p) * (error + if lost { 1.0 } else { 0.0 });
            }
        });
    }
}

/// Returns the weight of the keys that score the same as the key before.
#[inline(always)]
fn exponentiate<const FUSED: bool>(
    scores: &mut [f64],
    errors: &mut [f32],
    top: f64,
    exp_error: f64,
    ahead: &mut Prefetcher,
) -> f64 {
    let pairs = scores.iter().zip(scores.get(1..).unwrap_or_default());
    let is_tie =
        |(before, score): (&f64, &f64)| (top - score == top - before) & (top - score < NEGLIGIBLE);
    let mut has_ties = false;
    let mut tied = 0.0;
    for pair in pairs.clone() {
        has_ties |= is_tie(pair);
    }
    if has_ties {
        for (_, score) in pairs.filter(|pair| is_tie(*pair)) {
            tied += exp::<FUSED>(score - top);
        }
    }
    let (scores, last_scores) = scores.as_chunks_mut::<SCORES_PER_STEP>();
    let (errors, last_errors) = errors.as_chunks_mut::<SCORES_PER_STEP>();
    for (scores, errors) in scores.iter_mut().zip(errors) {
        ahead.step();
        weigh::<FUSED>(scores, errors, top, exp_error);
    }
    weigh::<FUSED>(last_scores, last_errors, top, exp_error);
    tied
}

#[inline(always)]
fn weigh<const FUSED: bool>(scores: &mut [f64], errors: &mut [f32], top: f64, exp_error: f64) {
    for (p, error) in scores.iter_mut().zip(errors) {
        let below = top - *p;
        let weighed = (exp::<FUSED>(-below), *error + (exp_error + 2.0 * U32 * below) as f32);
        (*p, *error) = if below < NEGLIGIBLE { weighed } else { (0.0, 0.0) };
    }
}

/// Multiplies the weights by `factor`, and returns whether any then lies between 0 and `least`.
#[inline(always)]
fn scale(weights: &mut [f64], factor: f64, least: f64) -> bool {
    let mut any = false;
    for p in weights {
        *p *= factor;
        any |= (*p > 0.0) & (*p < least);
    }
    any
}

#[inline(always)]
pub(super) fn budget_factor(x: f64) -> f32 {
    if x > 0.0 { higher(LEAST_FACTOR, x as f32) } else { 0.0 }
}
