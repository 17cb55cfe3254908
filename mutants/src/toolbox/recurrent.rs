//! The chunked form of a recurrence, and the faults that only it can have.

use kernproof_reference::DType;
use kernproof_reference::ops::recurrent::states::Sequence;
use ndarray::{Array1, Array2, Axis, s};

use super::narrow;

/// Where a chunked kernel rounds, and what it gets wrong.
#[derive(Clone, Copy, PartialEq)]
pub enum Chunks {
    /// As fla-core: it applies the inverse to βV and to βK, and subtracts afterwards.
    SolvedApart,
    /// As our CUDA kernel: it applies the inverse to what the state does not predict.
    SolvedTogether,
    /// F71: the decay of a whole chunk is that of its first 62 tokens.
    TotalTakenEarly,
    /// F75: two tokens without any decay between them count as masked.
    StrictMask,
}

/// One head: its q, k, v, γ and initial state, as the `cpu` kernel has them, and its β.
pub type HeadArrays<'a> = ([&'a Array2<f32>; 5], &'a Array1<f32>);

/// The outputs and the last state, with each operand of a product rounded to `kept`. `None` if the
/// sequence stores other states too.
pub fn in_chunks(
    ([q, k, v, gamma, initial], beta): HeadArrays,
    predicts: bool,
    sequence: &Sequence,
    (length, kept, form): (usize, DType, Chunks),
) -> Option<(Array2<f32>, Vec<Array2<f32>>)> {
    matches!(sequence.stores[..], [store] if store.after == v.nrows()).then_some(())?;
    let keep = |x: Array2<f32>| x.mapv(|x| narrow(kept, x));
    let (mut state, mut out) = (initial.clone(), Array2::zeros(v.dim()));
    for first in (0..v.nrows()).step_by(length) {
        let tokens = first..v.nrows().min(first + length);
        let own = |x: &Array2<f32>| x.slice(s![tokens.clone(), ..]).to_owned();
        let is_apart = form == Chunks::SolvedApart;
        let [q, k] = [q, k].map(|x| if is_apart { keep(own(x)) } else { own(x) });
        let (v, beta) = (own(v), beta.slice(s![tokens.clone()]).insert_axis(Axis(1)));
        let mut sums = own(gamma);
        sums.accumulate_axis_inplace(Axis(0), |before, sum| *sum += before);

        let count = tokens.len();
        let pairs = |rows: &Array2<f32>| {
            Array2::from_shape_fn((count, count), |(t, s)| {
                let exponent = &sums.row(t) - &sums.row(s);
                let is_masked =
                    s > t || (form == Chunks::StrictMask && s < t && exponent[0] == 0.0);
                if is_masked {
                    0.0
                } else {
                    (&rows.row(t) * &exponent.mapv(f32::exp)).dot(&k.row(s))
                }
            })
        };
        let inverse =
            if predicts { inverse_below_diagonal(&(pairs(&k) * beta)) } else { Array2::eye(count) };
        let so_far = sums.mapv(f32::exp);
        let (k_read, carried) = (&k * &so_far * f32::from(u8::from(predicts)), keep(state.clone()));
        let w = if is_apart {
            let inverse = keep(inverse);
            keep(inverse.dot(&keep(&v * &beta)))
                - keep(inverse.dot(&keep(k_read * beta))).dot(&carried)
        } else {
            keep(inverse * beta.t()).dot(&keep(v - keep(k_read).dot(&carried)))
        };
        let read = keep(&q * &so_far).dot(&carried) + keep(pairs(&q)).dot(&keep(w.clone()));
        out.slice_mut(s![tokens, ..]).assign(&read);

        let last = if form == Chunks::TotalTakenEarly { (count - 1).min(61) } else { count - 1 };
        let rest = (&sums.row(count - 1) - &sums).mapv(f32::exp);
        state = state * so_far.row(last).insert_axis(Axis(1)) + keep(k * rest).t().dot(&keep(w));
    }
    Some((out, vec![state]))
}

/// (I + A)⁻¹, for the part of A below its diagonal.
fn inverse_below_diagonal(links: &Array2<f32>) -> Array2<f32> {
    let mut inverse = Array2::eye(links.nrows());
    for t in 1..links.nrows() {
        let earlier = links.slice(s![t, ..t]).dot(&inverse.slice(s![..t, ..]));
        inverse.row_mut(t).scaled_add(-1.0, &earlier);
    }
    inverse
}

/// F74: the tokens past the end of a partial chunk have the sum 0, so their decays overflow.
pub fn overflows_past_the_end(gamma: &Array2<f32>) -> bool {
    let partial = gamma.slice(s![gamma.nrows() / 64 * 64.., ..]);
    partial.nrows() > 1 && partial.sum_axis(Axis(0)).iter().any(|sum| (-sum).exp().is_infinite())
}

/// F87: γ as the differences of sums that a parallel scan made, each in its own order.
pub fn from_parallel_sums(gamma: &Array2<f32>) -> Array2<f32> {
    let mut all = gamma.clone();
    for mut chunk in all.axis_chunks_iter_mut(Axis(0), 256) {
        let tokens = chunk.nrows();
        for step in (0..8).map(|bits| 1 << bits) {
            (step..tokens).rev().for_each(|t| chunk[[t, 0]] += chunk[[t - step, 0]]);
        }
        (1..tokens).rev().for_each(|t| chunk[[t, 0]] -= chunk[[t - 1, 0]]);
    }
    all
}
