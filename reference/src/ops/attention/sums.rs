//! The two matrix products of attention, with the sums that the budgets need beside them.
//!
//! Values are f64. The sums behind the budgets need few digits and are f32.

use std::ops::Range;

use ndarray::{Array2, ArrayView2, ArrayViewMut2, s};

use super::budget::{ElementSums, ProductSizes, Roundings, RowSums};
use super::chunks::{Chunks, KEY_CHUNK, Source};
use super::score::Row;
use super::weights::{Weights, budget_factor};
use crate::simd::{Panels, Store, higher, largest, rows, rows_mut, transpose, vectorized};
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
    wide: [Store<f64>; 5],
    narrow: [Store<f32>; 5],
}

impl Sums {
    /// Fills `into` with the products of every row of the scaled `q` with every key.
    pub fn products(
        &mut self,
        roundings: &Roundings,
        (q, of_q): (&Array2<f64>, &[Row]),
        keys: Range<usize>,
        mut into: ArrayViewMut2<f64>,
        source: &Source,
    ) -> Result<Vec<ProductSizes>> {
        let q_abs =
            q.mapv(|x| if x == 0.0 { 0.0 } else { x.abs().max(roundings.least_query) as f32 });
        let q_squares = roundings.needs_product_quad().then(|| q_abs.mapv(|x| x * x));
        let mut sizes = vec![ProductSizes::default(); of_q.len()];
        for (number, chunk) in spans(keys.clone(), KEY_CHUNK).enumerate() {
            let k = self.keys.place(source, number, q.ncols());
            if !k.holds(source, &chunk) {
                let mut real = self.transposed.matrix((q.ncols(), chunk.len()));
                transpose(k.load(source, &chunk)?.view(), real.view_mut());
                k.exact.set(real.view(), |x| x);
                k.magnitudes.set(real.view(), |x| x.abs() as f32);
                if q_squares.is_some() {
                    k.squares.set(real.view(), |x| x as f32 * x as f32);
                }
            }

            let columns = chunk.start - keys.start..chunk.end - keys.start;
            k.exact.multiply(q.view(), into.slice_mut(s![.., columns]));
            for band in spans(0..of_q.len(), BAND) {
                let mut sums = self.band[0].matrix((band.len(), chunk.len()));
                let mut tops = |q: &Array2<f32>, k: &Panels<f32>| {
                    k.multiply(q.slice(s![band.clone(), ..]), sums.view_mut());
                    largest_visible(sums.view(), &of_q[band.clone()], &chunk)
                };
                let lin = tops(&q_abs, &k.magnitudes);
                let squares = q_squares.as_ref().map_or([0.0; BAND], |q| tops(q, &k.squares));
                for ((sizes, lin), squares) in sizes[band].iter_mut().zip(lin).zip(squares) {
                    sizes.lin = sizes.lin.max(lin);
                    sizes.quad = sizes.quad.max(squares.sqrt());
                }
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
        let [mut value, mut steps, lin, squares, error] =
            self.wide.each_mut().map(|store| store.zeros(size));
        let [mut low, mut high, recent @ ..] = self.narrow.each_mut().map(|it| it.zeros(size));
        let mut budget = BudgetSums { recent, unit: 0.0, earlier: [lin, squares, error] };
        let has_steps =
            roundings.least_value > 0.0 || weights.rows.iter().any(|row| !row.steps.is_empty());
        for (number, chunk) in spans(weights.keys.clone(), KEY_CHUNK).enumerate() {
            let v = self.values.place(source, number, width);
            if has_steps || !v.holds(source, &chunk) || budget.fit_unit(v.top) != v.unit {
                let real = v.load(source, &chunk)?;
                add_steps(weights, &chunk, real.view(), steps.view_mut());
                add_flushed(roundings.least_value, weights, &chunk, real.view(), steps.view_mut());
                v.top = largest_magnitude(real.view());
                v.unit = budget.fit_unit(v.top);
                let per_unit = v.unit.recip();
                v.exact.set(real.view(), |x| x);
                v.magnitudes.set(real.view(), move |x| budget_factor(x.abs() * per_unit));
                v.squares.set(real.view(), move |x| budget_factor(x.abs() * per_unit).powi(2));
            }

            let columns = chunk.start - weights.keys.start..chunk.end - weights.keys.start;
            for band in spans(0..height, BAND) {
                let here = s![band.clone(), ..];
                let p = weights.p.slice(s![band.clone(), columns.clone()]);
                let mut factors = self.band.each_mut().map(|store| store.matrix(p.dim()));
                v.exact.multiply_add(p, value.slice_mut(here));
                note_range(value.slice(here), low.slice_mut(here), high.slice_mut(here));

                weights.budget_factors(band, columns.clone(), &mut factors);
                let values = [&v.magnitudes, &v.squares, &v.magnitudes];
                for ((factors, values), sums) in factors.iter().zip(values).zip(&mut budget.recent)
                {
                    values.multiply_add(factors.view(), sums.slice_mut(here));
                }
            }
        }

        budget.settle();
        let [lin, squares, error] = &budget.earlier;
        let mut widened = 0;
        let mut sigmas = vec![[0.0; 2]; width];
        for (at, (out, row)) in out.chunks_exact_mut(width).zip(&weights.rows).enumerate() {
            let wide = [&value, lin, squares, error, &steps].map(|all| row_of(all, at));
            let range = [&low, &high].map(|all| row_of(all, at));
            widened += budgets(roundings, &row.sums, wide, range, &mut sigmas);
            for ((out, &[bound, sigma]), &value) in out.iter_mut().zip(&sigmas).zip(wide[0]) {
                *out = Element { value, bound, sigma };
            }
        }
        Ok(widened)
    }
}

/// For each row, the largest of its sums with the keys that it sees.
fn largest_visible(sums: ArrayView2<f32>, of_rows: &[Row], keys: &Range<usize>) -> [f64; BAND] {
    let mut tops = [0.0; BAND];
    vectorized!(for ((row, sums), top) in of_rows.iter().zip(rows(sums)).zip(&mut tops) {
        let inside = |key: usize| key.clamp(keys.start, keys.end) - keys.start;
        let visible = &sums[inside(row.visible.start)..inside(row.visible.end)];
        *top = largest(visible, 0.0, |x| x).into();
    });
    tops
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
    row: &RowSums,
    wide: [&[f64]; 5],
    range: [&[f32]; 2],
    into: &mut [[f32; 2]],
) -> usize {
    vectorized!({
        let roundings = *roundings;
        let row = *row;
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
                weight_error: error[at],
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
    /// Over the chunks before those.
    earlier: [ArrayViewMut2<'a, f64>; 3],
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

    fn settle(&mut self) {
        if self.unit == 0.0 {
            return;
        }
        let units = [self.unit, self.unit * self.unit, self.unit];
        for ((earlier, recent), unit) in self.earlier.iter_mut().zip(&mut self.recent).zip(units) {
            let both = rows_mut(earlier.view_mut()).zip(rows_mut(recent.view_mut()));
            vectorized!(for (earlier, recent) in both {
                for (sum, recent) in earlier.iter_mut().zip(recent) {
                    *sum += f64::from(std::mem::take(recent)) * unit;
                }
            });
        }
    }
}

fn row_of<'a, T>(matrix: &'a ArrayViewMut2<T>, at: usize) -> &'a [T] {
    matrix.row(at).to_slice().expect("rows are contiguous")
}

fn spans(whole: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    whole.clone().step_by(size).map(move |start| start..whole.end.min(start + size))
}
