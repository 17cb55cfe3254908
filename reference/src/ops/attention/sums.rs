//! The two matrix products of attention, with the sums that the budgets need beside them.
//!
//! Values are f64. The sums behind the budgets need few digits and are f32.

use std::ops::Range;

use ndarray::{Array2, ArrayView2, ArrayViewMut2, s};

use super::budget::{ElementSums, ProductSizes, Roundings};
use super::chunks::{Chunks, KEY_CHUNK, Source};
use super::sizes::Queries;
use super::weights::{Errors, RowWeights, Weights, budget_factor};
use crate::simd::{Prefetcher, Store, higher, largest, row_of, rows, rows_mut, vectorized};
use crate::{Element, Result};

/// The number of rows that go through all the work on a chunk together, while they are in the
/// cache.
const BAND: usize = 48;
/// The budget sums keep their unit while the largest value of each chunk is within this of it.
const UNIT_RANGE: f64 = 16.0;

/// Holds only memory to work in.
#[derive(Default)]
pub(super) struct Sums {
    transposed: Store<f64>,
    keys: Chunks,
    values: Chunks,
    band: [Store<f32>; 3],
    value: Store<f64>,
    narrow: [Store<f32>; 5],
}

impl Sums {
    /// Fills `into` with the products of every query with every key.
    pub fn products(
        &mut self,
        q: &Queries,
        keys: Range<usize>,
        mut into: ArrayViewMut2<f64>,
        source: &Source,
    ) -> Result<Vec<ProductSizes>> {
        let (height, width) = q.values.dim();
        let mut sizes = vec![ProductSizes::default(); height];
        for (number, chunk) in spans(keys.clone(), KEY_CHUNK).enumerate() {
            let ahead = &mut Prefetcher::default();
            if let Some(next) = self.keys.after(source, number) {
                let magnitudes =
                    if next.other_length.is_some() { &next.longest } else { &next.magnitudes };
                magnitudes.prefetch(ahead);
                next.exact.prefetch(ahead);
            }
            let k = self.keys.place(source, number, width);
            if !k.holds(source, &chunk) {
                let real = k.load(source, &chunk)?;
                q.lay_out(real.view(), k, &mut self.transposed);
            }
            let columns = chunk.start - keys.start..chunk.end - keys.start;
            for band in spans(0..height, BAND) {
                prefetch_after(into.view(), &band, &columns, ahead);
                let products = into.slice_mut(s![band.clone(), columns.clone()]);
                k.exact.multiply(q.values.slice(s![band.clone(), ..]), products, ahead);
                q.raise_sizes(band, (k, &chunk), &mut sizes, &mut self.band[0], ahead);
            }
        }
        Ok(sizes)
    }

    /// Fills `out`, and returns how many of its elements an open decision has widened.
    pub fn weigh_values(
        &mut self,
        roundings: &Roundings,
        weights: &Weights,
        out: &mut [Element],
        source: &Source,
    ) -> Result<usize> {
        let size @ (height, width) = (weights.rows.len(), out.len() / weights.rows.len());
        let mut value = self.value.zeros(size);
        let [mut low, mut high, recent @ ..] = self.narrow.each_mut().map(|it| it.zeros(size));
        let mut budget = BudgetSums { recent, unit: 0.0, earlier: None };
        let has_steps =
            roundings.least_value > 0.0 || weights.rows.iter().any(|row| !row.steps.is_empty());
        let mut steps = has_steps.then(|| Array2::zeros(size));
        for (number, chunk) in spans(weights.keys.clone(), KEY_CHUNK).enumerate() {
            let ahead = &mut Prefetcher::default();
            if let Some(next) = self.values.after(source, number) {
                next.squares.prefetch(ahead);
                next.magnitudes.prefetch(ahead);
                next.exact.prefetch(ahead);
            }
            let v = self.values.place(source, number, width);
            if has_steps || !v.holds(source, &chunk) || budget.fit_unit(v.top) != v.unit {
                let real = v.load(source, &chunk)?;
                if let Some(steps) = &mut steps {
                    add_steps(weights, &chunk, real.view(), steps.view_mut());
                    add_flushed(
                        roundings.least_value,
                        weights,
                        &chunk,
                        real.view(),
                        steps.view_mut(),
                    );
                }
                v.top = largest_magnitude(real.view());
                v.unit = budget.fit_unit(v.top);
                let per_unit = v.unit.recip();
                v.exact.set(real.view(), |x| x);
                v.magnitudes.set(real.view(), move |x| budget_factor(x.abs() * per_unit));
                v.squares.set(real.view(), move |x| budget_factor(x.abs() * per_unit).powi(2));
            }

            let columns = chunk.start - weights.keys.start..chunk.end - weights.keys.start;
            for band in spans(0..height, BAND) {
                prefetch_after(weights.p.view(), &band, &columns, ahead);
                let here = s![band.clone(), ..];
                let p = weights.p.slice(s![band.clone(), columns.clone()]);
                let mut factors = self.band.each_mut().map(|store| store.matrix(p.dim()));
                v.exact.multiply_add(p, value.slice_mut(here), ahead);
                note_range(value.slice(here), low.slice_mut(here), high.slice_mut(here));

                weights.budget_factors(band.clone(), columns.clone(), &mut factors);
                let [lin, squares, error] = &mut budget.recent;
                v.magnitudes.multiply_add(factors[0].view(), lin.slice_mut(here), ahead);
                v.squares.multiply_add(factors[1].view(), squares.slice_mut(here), ahead);
                if !weights.rows[band].iter().all(RowWeights::is_even) {
                    v.magnitudes.multiply_add(factors[2].view(), error.slice_mut(here), ahead);
                }
            }
        }

        let mut widened = 0;
        let mut sigmas = vec![[0.0; 2]; width];
        let mut totals = [(); 3].map(|()| vec![0.0; width]);
        let no_steps = vec![0.0; width];
        for (at, (out, row)) in out.chunks_exact_mut(width).zip(&weights.rows).enumerate() {
            budget.totals(at, &mut totals);
            let [lin, squares, error] = &totals;
            let steps = steps.as_ref().map_or(&no_steps[..], |steps| row_of(steps, at));
            let wide = [row_of(&value, at), lin, squares, error, steps];
            let range = [&low, &high].map(|all| row_of(all, at));
            widened += budgets(roundings, row, wide, range, &mut sigmas);
            for ((out, &[bound, sigma]), &value) in out.iter_mut().zip(&sigmas).zip(wide[0]) {
                *out = Element { value, bound, sigma };
            }
        }
        Ok(widened)
    }
}

/// Asks for the part of the scores that follows this one: the next band, or the next chunk's first.
fn prefetch_after(
    scores: ArrayView2<f64>,
    band: &Range<usize>,
    columns: &Range<usize>,
    ahead: &mut Prefetcher,
) {
    let (height, keys) = scores.dim();
    let (row, column) =
        if band.end < height { (band.end, columns.start) } else { (0, columns.end) };
    let next = s![row..height.min(row + BAND), column..keys.min(column + KEY_CHUNK)];
    rows(scores.slice(next)).for_each(|row| ahead.add(row));
}

fn largest_magnitude(values: ArrayView2<f64>) -> f64 {
    let mut top = UNIT_RANGE * f64::MIN_POSITIVE;
    vectorized!(for row in rows(values) {
        top = largest(row, top, f64::abs);
    });
    top
}

/// Adds |v| times the step that its weight may jump by.
fn add_steps(weights: &Weights, keys: &Range<usize>, v: ArrayView2<f64>, into: ArrayViewMut2<f64>) {
    for (sums, row) in rows_mut(into).zip(&weights.rows) {
        for (key, step) in row.steps.iter().filter(|(key, _)| keys.contains(key)) {
            let v = v.row(key - keys.start);
            sums.iter_mut().zip(v).for_each(|(sum, v)| *sum += step * v.abs());
        }
    }
}

/// Adds the terms whose value is below `least`, and may be flushed to zero.
fn add_flushed(
    least: f64,
    weights: &Weights,
    keys: &Range<usize>,
    v: ArrayView2<f64>,
    mut into: ArrayViewMut2<f64>,
) {
    if least > 0.0 {
        let tiny = v.mapv(|x| if x.abs() < least { x.abs() } else { 0.0 });
        let columns = keys.start - weights.keys.start..keys.end - weights.keys.start;
        into += &weights.p.slice(s![.., columns]).dot(&tiny);
    }
}

/// Widens the range that each running sum has covered.
fn note_range(sums: ArrayView2<f64>, low: ArrayViewMut2<f32>, high: ArrayViewMut2<f32>) {
    vectorized!(for ((sums, low), high) in rows(sums).zip(rows_mut(low)).zip(rows_mut(high)) {
        for ((sum, low), high) in sums.iter().zip(low).zip(high) {
            let sum = (*sum as f32).clamp(f32::MIN, f32::MAX);
            (*low, *high) = (if sum < *low { sum } else { *low }, higher(*high, sum));
        }
    });
}

/// Stores the bound and the sigma of each element of a row, and counts the widened ones.
fn budgets(
    roundings: &Roundings,
    row: &RowWeights,
    wide: [&[f64]; 5],
    range: [&[f32]; 2],
    into: &mut [[f32; 2]],
) -> usize {
    vectorized!({
        let roundings = *roundings;
        let even_error = if let Errors::Even(mean) = row.errors { mean } else { 0.0 };
        let row = row.sums;
        let width = into.len();
        let mut widened = 0;
        let [value, lin, squares, error, steps] = wide;
        let value = &value[..width];
        let lin = &lin[..width];
        let squares = &squares[..width];
        let error = &error[..width];
        let steps = &steps[..width];
        let (low, high) = (&range[0][..width], &range[1][..width]);
        for at in 0..width {
            let sums = ElementSums {
                value: value[at],
                lin: lin[at],
                quad: squares[at].sqrt(),
                weight_error: error[at] + even_error * lin[at],
                swing: f64::from(high[at]) - f64::from(low[at]),
                steps: steps[at],
            };
            let Element { bound, sigma, .. } = roundings.out(&row, &sums);
            into[at] = [bound, sigma];
            widened += usize::from(sums.widening(&row) > 0.0);
        }
        widened
    })
}

/// Σ p|v|, Σ p²v² and Σ pδ|v| of each element.
struct BudgetSums<'a> {
    /// Over the latest chunks, with V in multiples of `unit`, so that no square leaves f32's range.
    recent: [ArrayViewMut2<'a, f32>; 3],
    unit: f64,
    /// Over the chunks before those, if the unit has changed.
    earlier: Option<[Array2<f64>; 3]>,
}

impl BudgetSums<'_> {
    /// The unit for a chunk whose largest magnitude is `top`.
    fn fit_unit(&mut self, top: f64) -> f64 {
        if !(self.unit..=self.unit * UNIT_RANGE).contains(&top) {
            self.settle();
            self.unit = top / UNIT_RANGE.sqrt();
        }
        self.unit
    }

    fn units(&self) -> [f64; 3] {
        [self.unit, self.unit * self.unit, self.unit]
    }

    /// Stores the three sums of one row, over all chunks.
    fn totals(&self, row: usize, into: &mut [Vec<f64>; 3]) {
        vectorized!(for (at, (totals, unit)) in into.iter_mut().zip(self.units()).enumerate() {
            match &self.earlier {
                Some(earlier) => totals.copy_from_slice(row_of(&earlier[at], row)),
                None => totals.fill(0.0),
            }
            for (total, recent) in totals.iter_mut().zip(row_of(&self.recent[at], row)) {
                *total += f64::from(*recent) * unit;
            }
        });
    }

    fn settle(&mut self) {
        if self.unit == 0.0 {
            return;
        }
        let units = self.units();
        let size = self.recent[0].dim();
        let earlier = self.earlier.get_or_insert_with(|| [(); 3].map(|()| Array2::zeros(size)));
        for ((earlier, recent), unit) in earlier.iter_mut().zip(&mut self.recent).zip(units) {
            let both = rows_mut(earlier.view_mut()).zip(rows_mut(recent.view_mut()));
            vectorized!(for (earlier, recent) in both {
                for (sum, recent) in earlier.iter_mut().zip(recent) {
                    *sum += f64::from(std::mem::take(recent)) * unit;
                }
            });
        }
    }
}

fn spans(whole: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    whole.clone().step_by(size).map(move |start| start..whole.end.min(start + size))
}
