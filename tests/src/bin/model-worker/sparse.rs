//! Faults of the sparse family: the `cpu` kernel on changed inputs, or with its result changed.

use anyhow::Result;
use kernproof_gpu::Backend;
use kernproof_gpu::cpu::Cpu;
use kernproof_reference::call::Call;
use kernproof_reference::{Memory, View};

use crate::Model;

pub fn run(model: &Model, call: &Call, memory: &mut Memory) -> Result<()> {
    let mut call = call.clone();
    let mut change = |name: &str, change: &dyn Fn(&mut [f64])| -> Result<()> {
        let Some(view) = call.inputs.get(name) else { return Ok(()) };
        let mut values = memory.tensor(view)?.to_vec();
        values.chunks_mut(view.width()).for_each(change);
        call.inputs.insert(name.to_owned(), memory.add_values(view.dtype, &view.shape, &values)?);
        Ok(())
    };
    if model.has("clamp-indices") {
        change("indices", &|row| row.iter_mut().for_each(|index| *index = index.max(0.0)))?;
    }
    if model.has("swap-halves") {
        for name in ["values", "gates", "bias"] {
            change(name, &|row| row.rotate_left(row.len() / 2))?;
        }
    }
    if model.has("width-as-stride") {
        call.inputs.entry("logits".into()).and_modify(|view| view.strides[0] = view.shape[1]);
    }
    Cpu.run(&call, memory)?;

    match call.op.as_str() {
        "indexer_logits" => indexer(model, &call, memory),
        "topk" | "indexer_topk" => selection(model, &call, memory),
        "rope" if model.has("pairs-as-halves") => call.outputs.values().try_for_each(|view| {
            rewrite(view, memory, |_, values| {
                let (firsts, seconds) = (values.iter().step_by(2), values[1..].iter().step_by(2));
                let halves = Vec::from_iter(firsts.chain(seconds).copied());
                values.copy_from_slice(&halves);
            })
        }),
        _ => Ok(()),
    }
}

pub fn rewrite(
    view: &View,
    memory: &mut Memory,
    change: impl Fn(usize, &mut [f64]) + Sync,
) -> Result<()> {
    let old = memory.tensor(view)?.to_vec();
    memory.write_rows(view, view.rows(), |row, values| {
        values.copy_from_slice(&old[row * values.len()..][..values.len()]);
        change(row, values);
        row
    });
    Ok(())
}

/// Computes the visible logits again, with the ReLU elsewhere.
fn indexer(model: &Model, call: &Call, memory: &mut Memory) -> Result<()> {
    let term: fn(f64, f64) -> f64 = match () {
        () if model.has("no-relu") => |weight, dot| weight * dot,
        () if model.has("late-relu") => |weight, dot| (weight * dot).max(0.0),
        () => |weight, dot| weight * dot.max(0.0),
    };
    let read = |name: &str| {
        call.inputs.get(name).map(|view| memory.tensor(view).map(|x| x.to_vec())).transpose()
    };
    let (Some(q), Some(k), Some(weights), scales) =
        (read("q")?, read("k")?, read("weights")?, read("k_scale")?)
    else {
        return Ok(());
    };
    let (shape, scale) =
        (call.inputs["q"].shape.clone(), call.params["scale"].as_f64().unwrap_or(1.0));
    let hidden = if model.has("unclean") { f64::NAN } else { f64::NEG_INFINITY };
    rewrite(call.output("logits")?, memory, |row, logits| {
        for (key, logit) in logits.iter_mut().enumerate() {
            let dot = |head: usize| {
                (0..shape[2]).map(|d| q[head * shape[2] + d] * k[key * shape[2] + d]).sum()
            };
            let sum = || {
                (row * shape[1]..(row + 1) * shape[1])
                    .map(|head| term(weights[head], dot(head)))
                    .sum::<f64>()
            };
            *logit = if logit.is_finite() {
                sum() * scale * scales.as_ref().map_or(1.0, |scales| scales[key])
            } else {
                hidden
            };
        }
    })
}

fn selection(model: &Model, call: &Call, memory: &mut Memory) -> Result<()> {
    let (indices, values, k) =
        (call.output("indices")?, call.output("values")?, call.output("indices")?.width());
    if model.has("miss-best") {
        // The best k + 1, without the best.
        let mut wider = call.clone();
        wider.params.insert("k".into(), (k + 1).into());
        wider.outputs.clear();
        wider.allocate_outputs(memory)?;
        Cpu.run(&wider, memory)?;
        let scores = memory.tensor(wider.output("values")?)?.to_vec();
        for (name, view) in [("indices", indices), ("values", values)] {
            let more = memory.tensor(wider.output(name)?)?.to_vec();
            rewrite(view, memory, |row, entries| {
                let places = row * (k + 1)..(row + 1) * (k + 1);
                let best = places.clone().max_by(|a, b| scores[*a].total_cmp(&scores[*b]));
                entries
                    .iter_mut()
                    .zip(places.filter(|at| Some(*at) != best))
                    .for_each(|(x, at)| *x = more[at]);
            })?;
        }
    }
    for view in [indices, values] {
        rewrite(view, memory, |_, entries| match () {
            () if model.has("repeat-one") => entries[k - 1] = entries[0],
            () if model.has("reversed") => entries.reverse(),
            () if model.has("values-reversed") && view == values => entries.reverse(),
            () => {}
        })?;
    }
    Ok(())
}
