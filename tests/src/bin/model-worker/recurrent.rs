//! Faults of the recurrences and of their convolution. Most are the `cpu` kernel on changed inputs.

use anyhow::Result;
use kernproof_reference::call::Call;
use kernproof_reference::{DType, Memory};

use crate::Model;
use crate::layer::Edit;
use crate::sparse::rewrite;

/// The faults that change a token's decay, or the order of its steps.
const OF_THE_LOOP: [&str; 5] =
    ["g-is-decay", "predict-first", "decay-last", "read-first", "decay-values"];

pub fn change_inputs(model: &Model, call: &mut Call, memory: &mut Memory) -> Result<()> {
    let mut edit = Edit { call, memory };
    model.quirks.iter().try_for_each(|quirk| apply(&mut edit, quirk))
}

fn apply(edit: &mut Edit, quirk: &str) -> Result<()> {
    match quirk {
        "gate-late" => rearrange(edit, "g", |g| [&[0.0], &g[..g.len() - 1]].concat()),
        "gate-early" => rearrange(edit, "g", |g| [&g[1..], &g[g.len() - 1..]].concat()),
        "sigmoid-twice" => edit.map("beta", |beta| 1.0 / (1.0 + (-beta).exp())),
        "key-head-modulo" => ["q", "k"].into_iter().try_for_each(|name| by_modulo(edit, name)),
        "group-modulo" => ["b", "c"].into_iter().try_for_each(|name| by_modulo(edit, name)),
        "a-is-logarithm" => edit.map("a", |a| -a.exp()),
        "b-for-c" => {
            let [b, c] = ["b", "c"].map(|name| edit.call.inputs[name].clone());
            edit.call.inputs.extend([("b".into(), c), ("c".into(), b)]);
            Ok(())
        }
        // These two take one head.
        "bias-after-softplus" => {
            edit.call.params["dt_softplus"] = false.into();
            rearrange(edit, "dt", |dt| dt.iter().map(|dt| dt.exp().ln_1p()).collect())
        }
        "skip-stepped" => {
            let step = edit.values("dt")?[0];
            edit.map("d", |d| d * step)
        }
        "taps-reversed" => edit.rows("weight", <[f64]>::reverse),
        "input-added" => edit.rows("weight", |taps| taps[taps.len() - 1] += 1.0),
        "accepted-next" => edit.map("num_accepted", |count| count + 1.0),
        "accepted-one" => edit.map("num_accepted", |_| 1.0),
        // The convolution's states are [entry, input, channel].
        "state-transposed" => {
            let (inputs, channels) = last_axes(edit, "initial_state");
            let read = |old: &[f64], at: usize| old[at % channels * inputs + at / channels];
            rearrange(edit, "initial_state", |old| (0..old.len()).map(|at| read(old, at)).collect())
        }
        "state-from-its-end" => {
            let (inputs, channels) = last_axes(edit, "state");
            let (pool, spare) =
                (edit.values("state")?, inputs + 1 - edit.call.inputs["weight"].width());
            let (view, used) = (edit.call.inputs["state"].clone(), inputs - spare);
            rewrite(&view, edit.memory, |row, values| {
                if row % inputs < used {
                    values.copy_from_slice(&pool[(row + spare) * channels..][..channels]);
                }
            })
        }
        "one-sequence" => {
            let tokens = edit.call.inputs["x"].shape[0] as f64;
            edit.map("cu_seqlens_q", |offset| if offset > 0.0 { tokens } else { 0.0 })
        }
        _ => Ok(()),
    }
}

fn last_axes(edit: &Edit, name: &str) -> (usize, usize) {
    let shape = &edit.call.inputs[name].shape;
    (shape[1], shape[2])
}

fn rearrange(edit: &mut Edit, name: &str, change: impl Fn(&[f64]) -> Vec<f64>) -> Result<()> {
    let shape = edit.call.inputs[name].shape.clone();
    edit.put(name, DType::F32, &shape, &change(&edit.values(name)?))
}

/// Repeats two heads as four, in the order 0, 1, 0, 1.
fn by_modulo(edit: &mut Edit, name: &str) -> Result<()> {
    let view = edit.call.inputs[name].clone();
    let tokens = edit.values(name)?;
    let repeated = Vec::from_iter(tokens.chunks(2 * view.width()).flat_map(|both| both.repeat(2)));
    edit.put(name, view.dtype, &[view.shape[0], 4, view.width()], &repeated)
}

pub fn change_outputs(model: &Model, call: &Call, memory: &mut Memory) -> Result<()> {
    let values = |memory: &Memory, view| memory.tensor(view).map(|tensor| tensor.to_vec());
    if model.has("bias-last") {
        let mut bare = call.clone();
        let bias = values(memory, &call.inputs["bias"])?;
        bare.inputs.remove("bias");
        crate::sparse::run(model, &bare, memory)?;
        rewrite(call.output("out")?, memory, |_, row| {
            row.iter_mut().zip(&bias).for_each(|(y, bias)| *y += bias);
        })?;
    }
    if model.has("store-outputs") {
        let (out, state) = (values(memory, call.output("out")?)?, call.output("final_state")?);
        let kept = &out[out.len() - state.count()..];
        rewrite(state, memory, |at, row| {
            row.copy_from_slice(&kept[at * row.len()..][..row.len()])
        })?;
    }
    match OF_THE_LOOP.iter().any(|quirk| model.has(quirk)) {
        true => delta_rule(model, call, memory),
        false => Ok(()),
    }
}

/// One fresh sequence of one square head, with the default parameters.
fn delta_rule(model: &Model, call: &Call, memory: &mut Memory) -> Result<()> {
    let input = |name: &str| memory.tensor(&call.inputs[name]).map(|tensor| tensor.to_vec());
    let (q, k, v, g, beta) = (input("q")?, input("k")?, input("v")?, input("g")?, input("beta")?);
    let (size, gates) = (call.inputs["k"].width(), g.len() / beta.len());
    let (mut state, mut out) = (vec![0.0; size * size], Vec::new());
    for t in 0..beta.len() {
        let read = |state: &[f64], by: &[f64]| {
            let column = |j: usize| (0..size).map(|i| by[t * size + i] * state[i * size + j]).sum();
            Vec::<f64>::from_iter((0..size).map(column))
        };
        let decay = |state: &mut [f64]| {
            for (at, s) in state.iter_mut().enumerate() {
                let channel = if model.has("decay-values") { at % size } else { at / size };
                let gate = g[t * gates + channel % gates];
                *s *= if model.has("g-is-decay") { gate } else { gate.exp() };
            }
        };
        let undecayed = state.clone();
        if !model.has("decay-last") {
            decay(&mut state);
        }
        let predicted = read(if model.has("predict-first") { &undecayed } else { &state }, &k);
        let early = read(&state, &q);
        for (at, s) in state.iter_mut().enumerate() {
            *s += k[t * size + at / size]
                * beta[t]
                * (v[t * size + at % size] - predicted[at % size]);
        }
        if model.has("decay-last") {
            decay(&mut state);
        }
        let own = if model.has("read-first") { early } else { read(&state, &q) };
        out.extend(own.iter().map(|y| y / (size as f64).sqrt()));
    }
    for (name, all) in [("out", out), ("final_state", state)] {
        rewrite(call.output(name)?, memory, |at, row| {
            row.copy_from_slice(&all[at * size..][..size])
        })?;
    }
    Ok(())
}
