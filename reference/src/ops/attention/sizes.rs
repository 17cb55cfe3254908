//! The largest Σ |q k| of each row, which the errors of its scores are relative to.
//!
//! It nearly always belongs to a long key. So the shorter keys of a chunk are passed over wherever
//! Cauchy-Schwarz shows that they could raise it by no more than a negligible slack.

use std::ops::Range;

use ndarray::{Array2, ArrayView2, ArrayViewMut2, Axis, s};

use super::budget::{ProductSizes, Roundings};
use super::chunks::{Chunk, KEY_CHUNK};
use super::score::Row;
use crate::simd::{Panels, Prefetcher, Store, largest, rows, rows_mut, sum, transpose, vectorized};

/// The number of keys in a chunk that are never passed over.
const LONGEST_KEYS: usize = KEY_CHUNK / 4;

/// The scaled queries of a block.
pub(super) struct Queries<'a> {
    pub values: &'a Array2<f64>,
    rows: &'a [Row],
    magnitudes: Array2<f32>,
    squares: Option<Array2<f32>>,
    lengths: Vec<f64>,
    /// See [`Roundings::negligible_product`].
    slack: Option<f64>,
}

impl<'a> Queries<'a> {
    pub fn new(
        roundings: &Roundings,
        values: &'a Array2<f64>,
        of_rows: &'a [Row],
        slack: Option<f64>,
    ) -> Self {
        let least = roundings.least_query;
        let mut magnitudes = Array2::zeros(values.dim());
        vectorized!(for (into, row) in rows_mut(magnitudes.view_mut()).zip(rows(values.view())) {
            for (into, &x) in into.iter_mut().zip(row) {
                *into = if x == 0.0 { 0.0 } else { x.abs().max(least) as f32 };
            }
        });
        let squares = roundings.needs_product_quad().then(|| magnitudes.mapv(|x| x * x));
        Self { values, rows: of_rows, magnitudes, squares, lengths: lengths(values.view()), slack }
    }

    /// Lays out a chunk of keys, which has a row for each, for the products with these queries.
    pub fn lay_out(&self, keys: ArrayView2<f64>, into: &mut Chunk, scratch: &mut Store<f64>) {
        let columns = transposed(keys, scratch);
        into.exact.set(columns.view(), |x| x);
        into.magnitudes.set(columns.view(), |x| x.abs() as f32);
        if self.squares.is_some() {
            into.squares.set(columns.view(), |x| x as f32 * x as f32);
        }

        into.other_length = None;
        if self.slack.is_some() && keys.nrows() == KEY_CHUNK {
            let lengths = lengths(keys);
            let mut order = Vec::from_iter(0..KEY_CHUNK);
            let longer_first = |a: &usize, b: &usize| lengths[*b].total_cmp(&lengths[*a]);
            let (longest, next, _) = order.select_nth_unstable_by(LONGEST_KEYS, longer_first);
            let columns = transposed(keys.select(Axis(0), longest).view(), scratch);
            into.longest.set(columns.view(), |x| x.abs() as f32);
            into.other_length = Some(lengths[*next]);
        }
    }

    /// Raises the `sizes` of a band of rows to those with the chunk `k`, which holds `keys`.
    pub fn raise_sizes(
        &self,
        band: Range<usize>,
        (k, keys): (&Chunk, &Range<usize>),
        sizes: &mut [ProductSizes],
        scratch: &mut Store<f32>,
        ahead: &mut Prefetcher,
    ) {
        let visible = |at: usize| {
            let inside = |key: usize| key.clamp(keys.start, keys.end) - keys.start;
            inside(self.rows[at].visible.start)..inside(self.rows[at].visible.end)
        };
        let passes_over = |at: usize| match (k.other_length, self.slack) {
            (Some(length), Some(slack)) if visible(at).len() == keys.len() => {
                self.lengths[at] * length <= sizes[at].lin + slack
            }
            _ => false,
        };
        // The columns that count for each row, among the longest keys and among all.
        let split = |at: usize| match passes_over(at) {
            true => (0..LONGEST_KEYS, 0..0),
            false => (0..0, visible(at)),
        };
        let (of_longest, of_all): (Vec<_>, Vec<_>) = band.clone().map(split).unzip();

        let here = s![band.clone(), ..];
        let sizes = &mut sizes[band];
        for (k, columns) in [(&k.longest, &of_longest), (&k.magnitudes, &of_all)] {
            let tops = largest_sums(self.magnitudes.slice(here), k, columns, scratch, ahead);
            sizes.iter_mut().zip(tops).for_each(|(sizes, top)| sizes.lin = sizes.lin.max(top));
        }
        // With squares there is no slack, so no key was passed over.
        if let Some(squares) = &self.squares {
            let tops = largest_sums(squares.slice(here), &k.squares, &of_all, scratch, ahead);
            for (sizes, top) in sizes.iter_mut().zip(tops) {
                sizes.quad = sizes.quad.max(top.sqrt());
            }
        }
    }
}

/// For each row of `q` · `k`, the largest element in its `columns`, or 0.
fn largest_sums(
    q: ArrayView2<f32>,
    k: &Panels<f32>,
    columns: &[Range<usize>],
    scratch: &mut Store<f32>,
    ahead: &mut Prefetcher,
) -> Vec<f64> {
    let mut tops = vec![0.0; columns.len()];
    if !columns.iter().all(Range::is_empty) {
        let mut sums = scratch.matrix((q.nrows(), k.columns()));
        k.multiply(q, sums.view_mut(), ahead);
        vectorized!(for ((top, sums), columns) in
            tops.iter_mut().zip(rows(sums.view())).zip(columns)
        {
            *top = largest(&sums[columns.clone()], 0.0, |x| x).into();
        });
    }
    tops
}

/// The Euclidean length of each row.
fn lengths(matrix: ArrayView2<f64>) -> Vec<f64> {
    let mut lengths = vec![0.0; matrix.nrows()];
    vectorized!(for (length, row) in lengths.iter_mut().zip(rows(matrix)) {
        *length = sum(row, row, |a, b| a * b).sqrt();
    });
    lengths
}

fn transposed<'s>(matrix: ArrayView2<f64>, scratch: &'s mut Store<f64>) -> ArrayViewMut2<'s, f64> {
    let mut into = scratch.matrix((matrix.ncols(), matrix.nrows()));
    transpose(matrix, into.view_mut());
    into
}
