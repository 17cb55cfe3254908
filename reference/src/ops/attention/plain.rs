//! Attention as the formula reads. The blocked reference is tested against it.

use super::score::Row;
use super::{Problem, Sequence};
use crate::{Result, Tensor};

/// `out` and `lse` of one query and head.
pub(super) fn attend(
    problem: &Problem,
    sequence: &Sequence,
    token: usize,
    head: usize,
) -> Result<(Vec<f64>, f64)> {
    let settings = &problem.settings;
    let vector = |tensor: Tensor, row: usize, scale: f64| {
        let mut values = vec![0.0; tensor.view.width()];
        tensor.read_with(row * values.len(), &mut values, |x| x * scale);
        values
    };
    let kv_row = |key| problem.kv_row(sequence, key, head / problem.group());
    let row = Row::new(problem, sequence, token, head)?;
    let q = vector(problem.q, token * problem.q_heads + head, settings.q_scale);

    let mut scores = Vec::new();
    for key in 0..sequence.keys {
        let distance = row.position - key as i64;
        if (!settings.causal || distance >= 0)
            && (settings.window_left < 0 || distance <= settings.window_left)
            && (settings.window_right < 0 || -distance <= settings.window_right)
        {
            let k = vector(problem.k, kv_row(key), settings.k_scale);
            let product: f64 = q.iter().zip(k).map(|(q, k)| q * k).sum();
            scores.push((key, row.score(key, problem.scale * product).value));
        }
    }

    let mut out = vec![0.0; problem.v_head_size];
    let top = scores.iter().map(|(_, score)| *score).fold(row.sink, f64::max);
    if top == f64::NEG_INFINITY {
        return Ok((out, top));
    }
    let total = (row.sink - top).exp() + scores.iter().map(|(_, s)| (s - top).exp()).sum::<f64>();
    for (key, score) in scores {
        for (out, v) in out.iter_mut().zip(vector(problem.v, kv_row(key), settings.v_scale)) {
            *out += (score - top).exp() / total * v;
        }
    }
    Ok((out, (top + total.ln()) / settings.lse_base.ln()))
}
