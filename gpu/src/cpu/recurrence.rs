//! The gated delta rule and Mamba-2's scan, token by token in f32.

use anyhow::Result;
use kernproof_reference::ops::recurrent::delta::{self, Gate, GatedDeltaRule};
use kernproof_reference::ops::recurrent::recurrence::{Kind, Problem};
use kernproof_reference::ops::recurrent::scan::{self, SelectiveScan};
use kernproof_reference::ops::recurrent::states::Sequence;
use kernproof_reference::{Op, Tensor};
use ndarray::{Array1, Array2};
use rayon::prelude::*;

use super::activation::sigmoid;
use super::routing::softplus;
use super::{Implementation, Written, matrix, require_affordable};
use crate::token_by_token;

pub const GATED_DELTA_RULE: Implementation = Implementation {
    op: GatedDeltaRule::NAME,
    run: |params, inputs| run(&GatedDeltaRule::problem(params, inputs)?),
    precision: token_by_token,
};

pub const SELECTIVE_SCAN: Implementation = Implementation {
    op: SelectiveScan::NAME,
    run: |params, inputs| run(&SelectiveScan::problem(params, inputs)?),
    precision: token_by_token,
};

/// One head of one sequence. Each array has a row for each token.
struct Head {
    q: Array2<f32>,
    k: Array2<f32>,
    v: Array2<f32>,
    /// The logarithm of the decay, for the head or for each key channel.
    gamma: Array2<f32>,
    beta: Array1<f32>,
    /// [keys, values].
    initial: Array2<f32>,
    predicts: bool,
}

/// The outputs of a head, and the states that it stores.
type Results = (Array2<f32>, Vec<Array2<f32>>);

fn run(problem: &Problem) -> Result<Vec<Written>> {
    require_affordable(problem.multiply_adds())?;
    let (heads, states) = (problem.heads, &problem.states);
    let tasks =
        Vec::from_iter(states.live().flat_map(|one| (0..heads).map(move |head| (one, head))));
    let results = Vec::from_par_iter(tasks.par_iter().map(|&(sequence, number)| {
        let head = read_head(problem, sequence, number);
        let (mut out, stored) = recur(&head, sequence);
        if let Kind::Scan(gates) = &problem.kind {
            skip_and_gate(problem, gates, sequence, number, &head, &mut out);
        }
        (out, stored)
    }));

    let (mut out_rows, mut outs, mut state_rows, mut new_states) = (vec![], vec![], vec![], vec![]);
    for (&(sequence, head), (out, stored)) in tasks.iter().zip(results) {
        out_rows.extend(rows_of(sequence, heads, head));
        outs.extend(out);
        for (store, state) in sequence.stores.iter().zip(stored) {
            state_rows.extend(rows_of_state(problem, store.entry, head));
            new_states.extend(if problem.is_transposed() { state.reversed_axes() } else { state });
        }
    }
    Ok(vec![
        Written::rows("out", out_rows, outs),
        Written::rows(states.output_name(), state_rows, new_states),
    ])
}

fn recur(head: &Head, sequence: &Sequence) -> Results {
    let mut state = head.initial.clone();
    let mut out = Array2::zeros(head.v.dim());
    let is_stored = |after: usize| sequence.stores.iter().any(|store| store.after == after);
    let mut stored = Vec::from_iter(is_stored(0).then(|| state.clone()));
    for token in 0..head.v.nrows() {
        let alpha = head.gamma.row(token).mapv(f32::exp);
        decay(&mut state, &alpha);
        let mut w = head.v.row(token).to_owned();
        if head.predicts {
            w -= &read(&state, head.k.row(token).to_vec());
        }
        w *= head.beta[token];
        for (mut row, k) in state.rows_mut().into_iter().zip(head.k.row(token)) {
            row.scaled_add(*k, &w);
        }
        out.row_mut(token).assign(&read(&state, head.q.row(token).to_vec()));
        stored.extend(is_stored(token + 1).then(|| state.clone()));
    }
    (out, stored)
}

fn decay(state: &mut Array2<f32>, alpha: &Array1<f32>) {
    for (mut row, alpha) in state.rows_mut().into_iter().zip(alpha.iter().cycle()) {
        row *= *alpha;
    }
}

fn read(state: &Array2<f32>, weights: Vec<f32>) -> Array1<f32> {
    let mut sums = Array1::zeros(state.ncols());
    state.rows().into_iter().zip(weights).for_each(|(row, weight)| sums.scaled_add(weight, &row));
    sums
}

fn rows_of(sequence: &Sequence, heads: usize, head: usize) -> impl ExactSizeIterator<Item = usize> {
    sequence.tokens.clone().map(move |token| token * heads + head)
}

fn rows_of_state(problem: &Problem, entry: usize, head: usize) -> std::ops::Range<usize> {
    let rows = problem.states.shape[1];
    let first = (entry * problem.heads + head) * rows;
    first..first + rows
}

fn read_head(problem: &Problem, sequence: &Sequence, number: usize) -> Head {
    let key_head = problem.key_head(number);
    let initial = match problem.states.tensor.zip(sequence.source) {
        Some((tensor, entry)) => {
            let stored = matrix(tensor, rows_of_state(problem, entry, number));
            let state = if problem.is_transposed() { stored.reversed_axes() } else { stored };
            state.as_standard_layout().into_owned()
        }
        None => Array2::zeros((problem.key_size, problem.value_size)),
    };
    let mut head = Head {
        q: matrix(problem.q, rows_of(sequence, problem.key_heads, key_head)),
        k: matrix(problem.k, rows_of(sequence, problem.key_heads, key_head)),
        v: matrix(problem.v, rows_of(sequence, problem.heads, number)),
        gamma: Array2::zeros((0, 0)),
        beta: Array1::zeros(0),
        initial,
        predicts: matches!(problem.kind, Kind::Delta(_)),
    };
    let places = Vec::from_iter(rows_of(sequence, problem.heads, number));
    match &problem.kind {
        Kind::Delta(gates) => gate_delta_rule(problem, gates, &places, number, &mut head),
        Kind::Scan(gates) => gate_scan(problem, gates, &places, number, &mut head),
    }
    head
}

/// An absent tensor reads as zeros.
fn element(tensor: Option<Tensor>, at: usize) -> f32 {
    tensor.map_or(0.0, |tensor| tensor.get(at) as f32)
}

fn gate_delta_rule(
    problem: &Problem,
    gates: &delta::Gates,
    places: &[usize],
    number: usize,
    head: &mut Head,
) {
    let settings = gates.settings;
    if settings.qk_l2norm {
        for mut row in head.q.rows_mut().into_iter().chain(head.k.rows_mut()) {
            row /= (row.dot(&row) + settings.eps as f32).sqrt();
        }
    }
    head.q *= gates.scale as f32;
    let width = if gates.is_by_channel { problem.key_size } else { 1 };
    let rate = element(gates.a_log, number).exp();
    head.gamma = Array2::from_shape_fn((places.len(), width), |(token, channel)| {
        let g = gates.g.get(places[token] * width + channel) as f32;
        let x = g + element(problem.dt_bias, number * width + channel);
        match settings.gate {
            Gate::Log => g,
            Gate::Softplus => -rate * softplus(x),
            Gate::Bounded => settings.gate_lower_bound as f32 * sigmoid(rate * x),
        }
    });
    head.beta = Array1::from_shape_fn(places.len(), |token| {
        let beta = gates.beta.get(places[token]) as f32;
        settings.beta_scale as f32 * if settings.beta_sigmoid { sigmoid(beta) } else { beta }
    });
}

fn gate_scan(
    problem: &Problem,
    gates: &scan::Gates,
    places: &[usize],
    number: usize,
    head: &mut Head,
) {
    let (settings, bias) = (gates.settings, element(problem.dt_bias, number));
    head.beta = Array1::from_shape_fn(places.len(), |token| {
        let dt = gates.dt.get(places[token]) as f32;
        let step = if settings.dt_softplus { softplus(dt + bias) } else { dt + bias };
        step.clamp(settings.dt_min as f32, settings.dt_max.unwrap_or(f64::INFINITY) as f32)
    });
    let a = gates.a.get(number) as f32;
    head.gamma = Array2::from_shape_fn((places.len(), 1), |(token, _)| a * head.beta[token]);
}

fn skip_and_gate(
    problem: &Problem,
    gates: &scan::Gates,
    sequence: &Sequence,
    number: usize,
    head: &Head,
    out: &mut Array2<f32>,
) {
    if let Some(d) = gates.d {
        let d = if d.shape().len() == 2 { d.row(number) } else { vec![d.get(number)] };
        *out += &(&head.v * &Array1::from_iter(d.into_iter().map(|d| d as f32)));
    }
    if let Some(z) = gates.z {
        *out *= &matrix(z, rows_of(sequence, problem.heads, number)).mapv(|z| z * sigmoid(z));
    }
}
