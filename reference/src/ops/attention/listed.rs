//! Attention of a few heads over keys that another operation has gathered, under the same budget.

use ndarray::{Array2, ArrayView2, s};

use super::budget::{Arithmetic, Roundings};
use super::score::Row;
use super::sums::{products, weigh_values};
use super::weights::{Softmax, Weights};
use crate::{Element, Precision, Result};

pub(crate) struct Listed(Roundings);

/// What a softmax tells of one head, beside its output.
#[derive(Clone, Copy)]
pub(crate) struct Summary {
    pub lse: Element,
    pub lse_with_sink: Element,
    pub top: Element,
}

impl Listed {
    pub fn new(call: Arithmetic, declared: &Precision) -> Self {
        Self(Roundings::new(call, declared))
    }

    /// `q` is scaled, and has a row for each head. A sink is -inf for none. Fills `out`, and also
    /// returns how many of its errors are independent.
    pub fn attend(
        &self,
        q: &Array2<f64>,
        (k, v): (ArrayView2<f64>, ArrayView2<f64>),
        sinks: &[f64],
        out: &mut [Element],
    ) -> Result<(Vec<Summary>, f64)> {
        let (roundings, keys) = (&self.0, k.nrows());
        let bare: Vec<Row> = sinks.iter().map(|_| Row::plain(keys, f64::NEG_INFINITY)).collect();
        let (products, sizes) =
            products(roundings, q, &bare, 0..keys, |chunk| Ok(k.slice(s![chunk, ..]).into()))?;
        let softmax = |rows: &[Row], products| -> Weights {
            Softmax { call: None, roundings }.weights(rows, 0..keys, products, &sizes)
        };
        let with_sinks = sinks.iter().any(|sink| sink.is_finite()).then(|| {
            let rows: Vec<Row> = sinks.iter().map(|sink| Row::plain(keys, *sink)).collect();
            softmax(&rows, products.clone())
        });
        let without = softmax(&bare, products);
        let weights = with_sinks.as_ref().unwrap_or(&without);
        weigh_values(roundings, weights, out, |chunk| Ok(v.slice(s![chunk, ..]).into()))?;

        let summary = |head: usize| Summary {
            lse: roundings.lse(&without.rows[head].sums),
            lse_with_sink: roundings.lse(&weights.rows[head].sums),
            top: roundings.top(&bare[head], &without.rows[head].sums),
        };
        Ok(((0..sinks.len()).map(summary).collect(), without.independent_errors(v.ncols())))
    }
}
