use anyhow::Result;
use half::bf16;
use kernproof_reference::ops::sparse::pool::{Problem, Rounding, SoftmaxPool, Stream};
use kernproof_reference::{Inputs, Op, Params};
use ndarray::{Array1, Array2, Axis, s};
use rayon::prelude::*;

use super::{Implementation, Written, matrix, values};
use crate::strict_precision;

pub const SOFTMAX_POOL: Implementation =
    Implementation { op: SoftmaxPool::NAME, run, precision: strict_precision };

fn run(params: &Params, inputs: &Inputs) -> Result<Vec<Written>> {
    let problem = &SoftmaxPool::problem(params, inputs)?;
    let states = problem.states().map(|(stream, ring)| {
        let rows = problem.kept().map(|position| position % ring.shape()[0]);
        let newest =
            matrix(stream.new, problem.kept().map(|position| position - problem.tokens().start));
        Written::rows(stream.state_name, rows.collect(), newest.into_iter().collect())
    });
    Ok(states.chain([Written::whole("out", rows(problem))]).collect())
}

pub fn rows(problem: &Problem) -> Vec<f32> {
    let bias = problem.bias.map(|bias| matrix(bias, 0..problem.ratio));
    let norm_weight = problem.norm_weight.map(|weight| Array1::from(values(weight)));
    let row = |row: usize| {
        let mut y = pooled(problem, problem.groups().start + row, bias.as_ref());
        if let Some(weight) = &norm_weight {
            let squares: f32 = y.dot(&y);
            y = y / (squares / problem.width as f32 + problem.settings.norm_eps as f32).sqrt()
                * weight;
        }
        let mut y = y.to_vec();
        if let Some([cos, sin]) = problem.rope {
            let angles = cos.row(row).into_iter().zip(sin.row(row)).rev();
            for (pair, (cos, sin)) in y.rchunks_mut(2).zip(angles) {
                let (u, v, cos, sin) = (pair[0], pair[1], cos as f32, sin as f32);
                pair.copy_from_slice(&[u * cos - v * sin, v * cos + u * sin]);
            }
        }
        y
    };
    (0..problem.groups().len()).into_par_iter().flat_map_iter(row).collect()
}

fn pooled(problem: &Problem, group: usize, bias: Option<&Array2<f32>>) -> Array1<f32> {
    let (ratio, width, span) = (problem.ratio, problem.width, problem.settings.span());
    let members = (group * ratio).saturating_sub((span - 1) * ratio)..(group + 1) * ratio;
    let first_channel =
        |position: usize| if position >= group * ratio { (span - 1) * width } else { 0 };
    let read = |stream: Option<Stream<'_>>| {
        let mut tile = Array2::zeros((members.len(), width));
        for (position, into) in members.clone().zip(tile.rows_mut()) {
            let Some((_, tensor, row)) = stream.map(|stream| problem.locate(stream, position))
            else {
                break;
            };
            tensor.read_f32(
                row * span * width + first_channel(position),
                into.into_slice().expect("rows are contiguous"),
            );
        }
        tile
    };
    let mut weights = read(problem.gates);
    for (position, mut logits) in members.clone().zip(weights.rows_mut()) {
        let Some(bias) = bias else { break };
        logits += &bias
            .slice(s![position % ratio, first_channel(position)..first_channel(position) + width]);
    }
    weights -= &weights.fold_axis(Axis(0), f32::NEG_INFINITY, |top, x| top.max(*x));
    weights.mapv_inplace(f32::exp);
    weights /= &weights.sum_axis(Axis(0));

    let (rounding, round) = (problem.settings.rounding, |x: f32| bf16::from_f32(x).to_f32());
    let terms = match rounding {
        Rounding::Bf16Terms => {
            (weights.mapv_into(round) * read(Some(problem.values))).mapv_into(round)
        }
        _ => weights * read(Some(problem.values)),
    };
    let sum = terms.sum_axis(Axis(0));
    if rounding == Rounding::None { sum } else { sum.mapv_into(round) }
}
