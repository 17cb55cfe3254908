//! The definition of `attention`, one query and head at a time.
//!
//! It is far too slow for real sizes, so `blocked` computes the results, and a test holds the two
//! together. It leaves out the budget, and the quantized and sparse variants.

use super::{Problem, Sequence};
use crate::Tensor;

/// `out` and `lse` of one query and head.
pub fn attend(
    problem: &Problem,
    sequence: &Sequence,
    token: usize,
    head: usize,
) -> (Vec<f64>, f64) {
    let settings = &problem.settings;
    let row = token * problem.q_heads + head;
    let kv_row = |key| problem.kv_row(sequence, key, head / problem.group());
    let q = real_values(problem.q, row, settings.q_scale);
    let slope = problem.alibi_slopes.map_or(0.0, |slopes| slopes.get(head));
    let rel_logits = problem.rel_logits.map_or(Vec::new(), |logits| logits.row(row));
    // There is a sink for each head, or for each token and head.
    let sink = problem.sinks.map_or(f64::NEG_INFINITY, |sinks| sinks.get(row % sinks.view.count()));

    let mut scores = Vec::new();
    for key in 0..sequence.keys {
        let distance = problem.position(sequence, token) - key as i64;
        let is_visible = (!settings.causal || distance >= 0)
            && (settings.window_left < 0 || distance <= settings.window_left)
            && (settings.window_right < 0 || -distance <= settings.window_right);
        if !is_visible {
            continue;
        }
        let k = real_values(problem.k, kv_row(key), settings.k_scale);
        let mut score = problem.scale * q.iter().zip(k).map(|(q, k)| q * k).sum::<f64>();
        if settings.softcap > 0.0 {
            score = settings.softcap * (score / settings.softcap).tanh();
        }
        score -= slope * distance.abs() as f64;
        score += usize::try_from(distance).ok().and_then(|at| rel_logits.get(at)).unwrap_or(&0.0);
        scores.push((key, score));
    }

    let mut out = vec![0.0; problem.v_head_size];
    let top = scores.iter().map(|(_, score)| *score).fold(sink, f64::max);
    if top == f64::NEG_INFINITY {
        return (out, f64::NEG_INFINITY);
    }
    let total =
        (sink - top).exp() + scores.iter().map(|(_, score)| (score - top).exp()).sum::<f64>();
    for (key, score) in scores {
        let weight = (score - top).exp() / total;
        for (out, v) in out.iter_mut().zip(real_values(problem.v, kv_row(key), settings.v_scale)) {
            *out += weight * v;
        }
    }
    (out, (top + total.ln()) / settings.lse_base.ln())
}

/// One stored row, times its scale.
fn real_values(tensor: Tensor, row: usize, scale: f64) -> Vec<f64> {
    tensor.row(row).into_iter().map(|x| x * scale).collect()
}
