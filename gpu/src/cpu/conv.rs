//! `causal_conv1d` in f32.

use anyhow::Result;
use kernproof_reference::ops::recurrent::conv::{
    CausalConv1d, ConvActivation, ConvLayout, Problem,
};
use kernproof_reference::{Inputs, Op, Params};
use ndarray::{Array1, Array2, Axis, concatenate, s};

use super::activation::sigmoid;
use super::{Implementation, Written, matrix, values};
use crate::strict_precision;

pub const CAUSAL_CONV1D: Implementation =
    Implementation { op: CausalConv1d::NAME, run, precision: strict_precision };

fn run(params: &Params, inputs: &Inputs) -> Result<Vec<Written>> {
    let problem = &CausalConv1d::problem(params, inputs)?;
    let Problem { channels, taps, .. } = *problem;
    let weight = matrix(problem.weight, 0..channels);
    let bias = Array1::from(problem.bias.map_or(vec![0.0; channels], values));
    let (mut out_rows, mut outs, mut state_rows, mut new_states) = (vec![], vec![], vec![], vec![]);
    for sequence in problem.states.live() {
        let first = sequence.accepted - 1;
        let history = held(problem, sequence.source).slice_move(s![first..first + taps - 1, ..]);
        let x = matrix(problem.x, sequence.tokens.clone());
        let all = concatenate(Axis(0), &[history.view(), x.view()])?;

        let mut sums = Array2::zeros(x.dim());
        for (tap, weights) in weight.columns().into_iter().enumerate() {
            sums += &(&all.slice(s![tap..tap + x.nrows(), ..]) * &weights);
        }
        out_rows.extend(sequence.tokens.clone());
        outs.extend(activated(problem, sums + &bias));

        for store in &sequence.stores {
            let kept = problem.kept(sequence);
            let mut state = held(problem, Some(store.entry));
            state.slice_mut(s![..kept, ..]).assign(&all.slice(s![all.nrows() - kept.., ..]));
            state_rows.extend(rows_of_state(problem, store.entry));
            new_states.extend(swapped_for_layout(problem, state));
        }
    }
    Ok(vec![
        Written::rows("out", out_rows, outs),
        Written::rows(problem.states.output_name(), state_rows, new_states),
    ])
}

fn activated(problem: &Problem, sums: Array2<f32>) -> Array2<f32> {
    match problem.settings.activation {
        ConvActivation::None => sums,
        ConvActivation::Silu => sums.mapv(|y| y * sigmoid(y)),
    }
}

fn rows_of_state(problem: &Problem, entry: usize) -> std::ops::Range<usize> {
    let rows = problem.states.shape[0];
    entry * rows..entry * rows + rows
}

fn swapped_for_layout(problem: &Problem, state: Array2<f32>) -> Array2<f32> {
    if problem.settings.conv_layout == ConvLayout::Cl { state.reversed_axes() } else { state }
}

/// What an entry of the states holds, as [L, C].
fn held(problem: &Problem, entry: Option<usize>) -> Array2<f32> {
    match problem.states.tensor.zip(entry) {
        Some((tensor, entry)) => {
            swapped_for_layout(problem, matrix(tensor, rows_of_state(problem, entry)))
        }
        None => Array2::zeros((problem.length, problem.channels)),
    }
}
