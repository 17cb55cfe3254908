//! Inkling's preparation in f32, with one rounding at the end.

use anyhow::Result;
use kernproof_reference::ops::inkling_prep::{Convolved, InklingQkvPrep, Problem};
use kernproof_reference::{Inputs, Op, Params, Tensor};
use ndarray::ArrayView2;

use super::{Implementation, Written, values};
use crate::strict_precision;

pub const INKLING_QKV_PREP: Implementation =
    Implementation { op: InklingQkvPrep::NAME, run, precision: strict_precision };

fn run(params: &Params, inputs: &Inputs) -> Result<Vec<Written>> {
    let problem = &InklingQkvPrep::problem(params, inputs)?;
    let (mut q, mut k) = (values(problem.q), convolve(problem, problem.k));
    normalise(problem, &mut q, problem.q_norm_weight);
    normalise(problem, &mut k, problem.k_norm_weight);

    let (r, rel_proj) = (values(problem.r), values(problem.rel_proj));
    let r = ArrayView2::from_shape((problem.tokens * problem.q_heads, problem.rank), &r)?;
    let rel_logits = r.dot(&ArrayView2::from_shape((problem.rank, problem.extent), &rel_proj)?);
    let mut rel_logits: Vec<f32> = rel_logits.iter().copied().collect();

    if let Some(floor) = problem.settings.log_scaling_n_floor {
        let sequences = problem.sequences.iter().zip(&problem.start_pos);
        let positions = sequences.flat_map(|(rows, start)| *start..start + rows.len());
        let q_tokens = q.chunks_mut(problem.q_heads * problem.head_size);
        let tokens = q_tokens.zip(rel_logits.chunks_mut(problem.q_heads * problem.extent));
        for (position, (q, rel_logits)) in positions.zip(tokens) {
            let growth = ((position + 1) as f32 / floor as f32).max(1.0).ln();
            let tau = 1.0 + problem.settings.log_scaling_alpha as f32 * growth;
            q.iter_mut().chain(rel_logits).for_each(|x| *x *= tau);
        }
    }
    let outputs =
        [("q", q), ("k", k), ("v", convolve(problem, problem.v)), ("rel_logits", rel_logits)];
    Ok(outputs.map(|(name, values)| Written::whole(name, values)).into())
}

fn convolve(problem: &Problem, side: Convolved) -> Vec<f32> {
    let (channels, history) = (problem.kv_heads * problem.head_size, problem.taps - 1);
    let (raw, weights, states) = (values(side.raw), values(side.weight), side.state.map(values));
    let mut out = raw.clone();
    for (sequence, (rows, start)) in problem.sequences.iter().zip(&problem.start_pos).enumerate() {
        // The sequence's tokens, preceded by its state from position 0 on and by zeros before that.
        let mut line = vec![0.0; history * channels];
        if let Some(states) = &states {
            let known = history.saturating_sub(*start) * channels..history * channels;
            line[known.clone()].copy_from_slice(&states[sequence * history * channels..][known]);
        }
        line.extend(&raw[rows.start * channels..rows.end * channels]);
        for (at, out) in out[rows.start * channels..rows.end * channels].iter_mut().enumerate() {
            let taps = weights[at % channels * problem.taps..][..problem.taps].iter();
            *out += taps.zip(line[at..].iter().step_by(channels)).map(|(w, x)| w * x).sum::<f32>();
        }
    }
    out
}

fn normalise(problem: &Problem, heads: &mut [f32], weights: Tensor) {
    let weights = values(weights);
    for head in heads.chunks_mut(problem.head_size) {
        let mean = head.iter().map(|x| x * x).sum::<f32>() / head.len() as f32;
        let factor = (mean + problem.settings.eps as f32).sqrt().recip();
        head.iter_mut().zip(&weights).for_each(|(x, weight)| *x *= factor * weight);
    }
}
