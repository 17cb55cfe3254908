//! Attention of a few heads over keys that another operation has gathered, under the same budget.

use ndarray::{Array2, ArrayView2, s};

use super::budget::{Arithmetic, Roundings};
use super::chunks::Source;
use super::score::Row;
use super::scratch::{Scratch, ScratchPool};
use super::sizes::Queries;
use super::weights::{Softmax, independent_errors};
use crate::{Element, Precision, Result};

pub(crate) struct Listed {
    roundings: Roundings,
    scratch_pool: ScratchPool,
}

/// What a softmax tells of one head, beside its output.
#[derive(Clone, Copy)]
pub(crate) struct Summary {
    pub lse: Element,
    pub lse_with_sink: Element,
    pub top: Element,
}

impl Listed {
    pub fn new(call: Arithmetic, declared: &Precision) -> Self {
        Self { roundings: Roundings::new(call, declared), scratch_pool: ScratchPool::default() }
    }

    /// `q` is scaled, and has a row for each head. A sink is -inf for none. Fills `out`, and also
    /// returns how many of its errors are independent. The rows of each matrix are contiguous.
    pub fn attend(
        &self,
        q: &Array2<f64>,
        (k, v): (ArrayView2<f64>, ArrayView2<f64>),
        sinks: &[f64],
        out: &mut [Element],
    ) -> Result<(Vec<Summary>, f64)> {
        let roundings = &self.roundings;
        let keys = k.nrows();
        let softmax = Softmax { call: None, roundings };
        let size = (sinks.len(), keys);
        let bare: Vec<Row> = sinks.iter().map(|_| Row::unbiased(keys, f64::NEG_INFINITY)).collect();
        let rows: Vec<Row> = sinks.iter().map(|sink| Row::unbiased(keys, *sink)).collect();
        self.scratch_pool.with(|Scratch { scores, errors, sums }| {
            let mut products = scores.matrix(size);
            let k = Source { origin: None, read: &|chunk| Ok(k.slice(s![chunk, ..]).into()) };
            // The budget of the largest score has no error of exp to hide a slack in.
            let queries = Queries::new(roundings, q, &bare, None);
            let sizes = sums.products(&queries, 0..keys, products.view_mut(), &k)?;
            let mut copies = sinks
                .iter()
                .any(|sink| sink.is_finite())
                .then(|| (products.to_owned(), Array2::zeros(size)));
            let without = copies.as_mut().map(|(products, errors)| {
                softmax.weights(&bare, 0..keys, products.view_mut(), errors.view_mut(), &sizes)
            });
            let weights = softmax.weights(&rows, 0..keys, products, errors.matrix(size), &sizes);
            let values = Source { origin: None, read: &|chunk| Ok(v.slice(s![chunk, ..]).into()) };
            sums.weigh_values(roundings, &weights, out, &values)?;

            let of_bare = without.as_ref().map_or(&weights.rows, |without| &without.rows);
            let summary = |head: usize| Summary {
                lse: roundings.lse(&of_bare[head].sums),
                lse_with_sink: roundings.lse(&weights.rows[head].sums),
                top: roundings.top(&bare[head], &of_bare[head].sums),
            };
            Ok(((0..sinks.len()).map(summary).collect(), independent_errors(of_bare, v.ncols())))
        })
    }
}
