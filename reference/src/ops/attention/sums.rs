//! The two matrix products of attention, with the sums that the budgets need beside them.
//!
//! Values are f64. The sums behind the budgets need few digits and are f32.

use std::ops::Range;

use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, CowArray, Ix2, Zip, s};

use super::budget::{ElementSums, ProductSizes, Roundings};
use super::score::Row;
use super::weights::{Weights, budget_factor};
use crate::{Element, Result};

const KEY_CHUNK: usize = 128;

/// The real keys or values of a run of keys.
type Chunk<'a> = Result<CowArray<'a, f64, Ix2>>;

/// The products of every row of the scaled `q` with every key.
pub(super) fn products<'a>(
    roundings: &Roundings,
    q: &Array2<f64>,
    rows: &[Row],
    keys: Range<usize>,
    read_keys: impl Fn(Range<usize>) -> Chunk<'a>,
) -> Result<(Array2<f64>, Vec<ProductSizes>)> {
    let q_abs = q.mapv(|x| x.abs() as f32);
    let q_squares = roundings.needs_product_quad().then(|| q_abs.mapv(|x| x * x));

    let mut products = Array2::zeros((rows.len(), keys.len()));
    let mut sizes = vec![ProductSizes::default(); rows.len()];
    for chunk in chunks(keys.clone()) {
        let k = read_keys(chunk.clone())?;
        let columns = s![.., chunk.start - keys.start..chunk.end - keys.start];
        general_mat_mul(1.0, q, &k.t(), 0.0, &mut products.slice_mut(columns));

        let k_abs = k.mapv(|x| x.abs() as f32);
        let lin = q_abs.dot(&k_abs.t());
        let quad = q_squares.as_ref().map(|q| q.dot(&k_abs.mapv(|x| x * x).t()));
        for (at, (row, sizes)) in rows.iter().zip(&mut sizes).enumerate() {
            let inside = |key: usize| key.clamp(chunk.start, chunk.end) - chunk.start;
            let visible = s![at, inside(row.visible.start)..inside(row.visible.end)];
            let largest =
                |of: &Array2<f32>| f64::from(of.slice(visible).fold(0.0, |a, &b| b.max(a)));
            sizes.lin = sizes.lin.max(largest(&lin));
            sizes.quad = sizes.quad.max(quad.as_ref().map_or(0.0, largest).sqrt());
        }
    }
    Ok((products, sizes))
}

/// Fills `out`, and returns how many of its elements an open decision has widened.
pub(super) fn weigh_values<'a>(
    roundings: &Roundings,
    weights: &Weights,
    out: &mut [Element],
    read_values: impl Fn(Range<usize>) -> Chunk<'a>,
) -> Result<usize> {
    let size = (weights.rows.len(), out.len() / weights.rows.len());
    let [mut value, mut low, mut high, mut lin, mut quad, mut error, mut steps] =
        std::array::from_fn(|_| Array2::<f64>::zeros(size));
    for chunk in chunks(weights.keys.clone()) {
        let v = read_values(chunk.clone())?;
        let columns = chunk.start - weights.keys.start..chunk.end - weights.keys.start;
        general_mat_mul(1.0, &weights.p.slice(s![.., columns.clone()]), &v, 1.0, &mut value);
        Zip::from(&mut low).and(&mut high).and(&value).for_each(|low, high, &value| {
            (*low, *high) = (value.min(*low), value.max(*high));
        });
        for (mut sums, row) in steps.rows_mut().into_iter().zip(&weights.rows) {
            for (key, step) in row.steps.iter().filter(|(key, _)| chunk.contains(key)) {
                sums.zip_mut_with(&v.row(key - chunk.start), |sum, v| *sum += step * v.abs());
            }
        }

        let unit = v.fold(f64::MIN_POSITIVE, |largest, x| x.abs().max(largest));
        let per_unit = unit.recip();
        let v = v.mapv(|x| budget_factor(x.abs() * per_unit));
        let (rounded, moved) = weights.budget_factors(columns);
        let add = |sum: &mut Array2<f64>, part: Array2<f32>, unit: f64| {
            sum.zip_mut_with(&part, |sum, part| *sum += f64::from(*part) * unit);
        };
        add(&mut error, moved.dot(&v), unit);
        add(&mut lin, rounded.dot(&v), unit);
        let square = |x: f32| x * x;
        add(&mut quad, rounded.mapv_into(square).dot(&v.mapv_into(square)), unit * unit);
    }

    let mut widened = 0;
    for (row, (out, weights)) in out.chunks_mut(size.1).zip(&weights.rows).enumerate() {
        for (channel, out) in out.iter_mut().enumerate() {
            let at = (row, channel);
            let sums = ElementSums {
                value: value[at],
                lin: lin[at],
                quad: quad[at].sqrt(),
                weight_error: error[at],
                swing: high[at] - low[at],
                steps: steps[at],
            };
            *out = roundings.out(&weights.sums, &sums);
            widened += usize::from(sums.widening(&weights.sums) > 0.0);
        }
    }
    Ok(widened)
}

fn chunks(keys: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    keys.clone().step_by(KEY_CHUNK).map(move |start| start..keys.end.min(start + KEY_CHUNK))
}
