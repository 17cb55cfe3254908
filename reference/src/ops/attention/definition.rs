//! The definition of `attention`, one query and head at a time.
//!
//! It is far too slow for real sizes, so `blocked` computes the results, and a test holds the two
//! together. It leaves out the budget, and the quantized and sparse variants.

use super::operands::{K, V};
use super::{Problem, Sequence};
use crate::Result;

/// `out` and `lse` of one query and head.
pub fn attend(
    problem: &Problem,
    sequence: &Sequence,
    token: usize,
    head: usize,
) -> Result<(Vec<f64>, f64)> {
    let settings = &problem.settings;
    let row = token * problem.q_heads + head;
    let stored = |operand, key| {
        problem.keys_or_values(operand, sequence, head / problem.group(), key..key + 1)
    };
    let q = problem.queries(sequence, &[(token, head)])? * settings.q_scale;
    let position = problem.position(sequence, token);
    let chunk = |position: i64| position.checked_div_euclid(settings.chunk_size as i64);
    let slope = problem.alibi_slopes.map_or(0.0, |slopes| slopes.get(head));
    let rel_logits = problem.rel_logits.map_or(Vec::new(), |logits| logits.row(row));
    // There is a sink for each head, or for each token and head.
    let sink = problem.sinks.map_or(f64::NEG_INFINITY, |sinks| sinks.get(row % sinks.view.count()));

    let mut scores = Vec::new();
    for key in 0..sequence.keys {
        let distance = position - key as i64;
        let shares_a_span = sequence
            .spans
            .iter()
            .any(|span| span.contains(&position) && span.contains(&(key as i64)));
        let is_visible = (!settings.causal || distance >= 0 || shares_a_span)
            && chunk(position) == chunk(key as i64)
            && (settings.window_left < 0 || distance <= settings.window_left)
            && (settings.window_right < 0 || -distance <= settings.window_right);
        if !is_visible {
            continue;
        }
        let k = stored(K, key)? * settings.k_scale;
        let mut score = problem.scale * q.iter().zip(k).map(|(q, k)| q * k).sum::<f64>();
        if settings.softcap > 0.0 {
            score = settings.softcap * (score / settings.softcap).tanh();
        }
        score -= slope * distance.abs() as f64;
        score += usize::try_from(distance).ok().and_then(|at| rel_logits.get(at)).unwrap_or(&0.0);
        if let Some(mask) = &problem.mask {
            score += mask.biases(sequence, (token, head), key..key + 1)?[0];
        }
        scores.push((key, score));
    }

    let mut out = vec![0.0; problem.v_head_size];
    let top = scores.iter().map(|(_, score)| *score).fold(sink, f64::max);
    if top == f64::NEG_INFINITY {
        return Ok((out, f64::NEG_INFINITY));
    }
    let total =
        (sink - top).exp() + scores.iter().map(|(_, score)| (score - top).exp()).sum::<f64>();
    for (key, score) in scores {
        let weight = (score - top).exp() / total;
        for (out, v) in out.iter_mut().zip(stored(V, key)? * settings.v_scale) {
            *out += weight * v;
        }
    }
    Ok((out, (top + total.ln()) / settings.lse_base.ln()))
}
