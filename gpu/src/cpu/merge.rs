use anyhow::Result;
use kernproof_reference::ops::merge::MergeAttentionStates;
use kernproof_reference::{Inputs, Op, Params};

use super::{Implementation, Written};
use crate::strict_precision;

pub const MERGE_ATTENTION_STATES: Implementation =
    Implementation { op: MergeAttentionStates::NAME, run, precision: strict_precision };

fn run(params: &Params, inputs: &Inputs) -> Result<Vec<Written>> {
    let problem = MergeAttentionStates::problem(params, inputs)?;
    let (rows, width) = (problem.tokens * problem.heads, problem.head_size);
    let to_log2 = (problem.settings.lse_base.ln() / std::f64::consts::LN_2) as f32;
    let mut out = vec![0.0; rows * width];
    let lse = out.chunks_mut(width).enumerate().map(|(at, out)| {
        let locate = |part: usize| problem.locate(part * rows + at);
        let lses = (0..problem.parts).map(locate).map(|([_, lses], row)| lses.get(row) as f32);
        row(&Vec::from_iter(lses), to_log2, out, |part, into| {
            let ([outs, _], row) = locate(part);
            outs.read_f32(row * width, into)
        })
    });
    let lse = Written::whole("lse", lse.collect());
    Ok(vec![Written::whole("out", out), lse])
}

/// Merges one row into the zeroed `out` and returns its LSE. Empty parts are not read.
pub fn row(lses: &[f32], to_log2: f32, out: &mut [f32], read: impl Fn(usize, &mut [f32])) -> f32 {
    let parts = || lses.iter().enumerate().filter(|(_, lse)| !lse.is_infinite());
    let top = parts().fold(f32::NEG_INFINITY, |top, (_, lse)| top.max(*lse));
    let (mut total, mut values) = (0.0, vec![0.0; out.len()]);
    for (part, lse) in parts() {
        let weight = ((lse - top) * to_log2).exp2();
        read(part, &mut values);
        out.iter_mut().zip(&values).for_each(|(out, x)| *out += weight * x);
        total += weight;
    }
    if total > 0.0 {
        out.iter_mut().for_each(|x| *x /= total);
    }
    top + total.log2() / to_log2
}
