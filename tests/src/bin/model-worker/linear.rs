//! Faults of FP8 products and of experts, made by misreading a call that `cpu` then computes.

use anyhow::Result;
use kernproof_gpu::Backend;
use kernproof_gpu::cpu::Cpu;
use kernproof_reference::call::Call;
use kernproof_reference::{DType, Memory};

use crate::Model;

pub fn run(model: &Model, call: &Call, memory: &mut Memory) -> Result<()> {
    // The misread inputs live in a memory of their own, so the call's stay as they are.
    let (mut own, mut copy) = (Memory::default(), call.clone());
    for (name, view) in &mut copy.inputs {
        let mut values = memory.tensor(view)?.to_vec();
        misread(model, name, &view.shape, &mut values);
        *view = own.add_values(view.dtype, &view.shape, &values)?;
    }
    copy.outputs.clear();
    copy.allocate_outputs(&mut own)?;
    Cpu.run(&copy, &mut own)?;
    for (name, view) in &call.outputs {
        let mut values = own.tensor(&copy.outputs[name])?.to_vec();
        match name.as_str() {
            "y" if model.has("unpromoted") => values = unpromoted(&copy, &own)?,
            "y" if model.has("two-percent-more") => values.iter_mut().for_each(|y| *y *= 1.02),
            "topk_ids" | "topk_weights" if model.has("rising") => {
                values.chunks_mut(view.width()).for_each(<[f64]>::reverse)
            }
            "topk_ids" if model.has("ids-rising") => {
                values.chunks_mut(view.width()).for_each(<[f64]>::reverse)
            }
            "sorted_ids" if model.has("swap-neighbours") => values.swap(0, 1),
            "sorted_ids" if model.has("swap-experts") => values.swap(0, view.count() / 2),
            "scale" if model.has("scale-one-step-up") => {
                values.iter_mut().for_each(|scale| *scale = (*scale as f32).next_up().into())
            }
            "q" if model.has("one-code-down") => values[0] = DType::E4M3.round(values[0] * 0.9),
            _ => {}
        }
        memory.write_rows(view, view.rows(), |row, into: &mut [f64]| {
            into.copy_from_slice(&values[row * into.len()..][..into.len()]);
            row
        });
    }
    Ok(())
}

fn misread(model: &Model, name: &str, shape: &[usize], values: &mut [f64]) {
    let width = shape[shape.len() - 1];
    match name {
        "w_scale" | "w2_scale" if model.has("last-scale-stale") => {
            values.chunks_mut(width).for_each(|row| row[width - 1] = row[width - 2])
        }
        "a" if model.has("ragged-k-dropped") => {
            values.chunks_mut(width).for_each(|row| row[width / 128 * 128..].fill(0.0))
        }
        "w1" if model.has("up-first") => values
            .chunks_mut(shape[1] * width)
            .for_each(|expert| expert.rotate_left(expert.len() / 2)),
        "topk_weights" if model.has("unweighted") => values.fill(1.0),
        "topk_ids" if model.has("none-is-expert-0") => {
            values.iter_mut().for_each(|id| *id = id.max(0.0))
        }
        _ => {}
    }
}

/// One scale for each row, and a running sum that is cut to 14 bits after every 32 terms.
fn unpromoted(call: &Call, memory: &Memory) -> Result<Vec<f64>> {
    let inputs = call.inputs(memory)?;
    let [a, a_scale, w, w_scale] = ["a", "a_scale", "w", "w_scale"]
        .map(|name| inputs.get(name).expect("a W8A8 call").to_vec());
    let (depth, cut) =
        (call.inputs["a"].width(), |sum: f64| f64::from_bits(sum.to_bits() & !((1 << 39) - 1)));
    let one = |(token, a): (usize, &[f64]), (row, w): (usize, &[f64])| {
        let steps = a
            .chunks(32)
            .zip(w.chunks(32))
            .map(|(a, w)| a.iter().zip(w).map(|(a, w)| a * w).sum::<f64>());
        steps.fold(0.0, |sum, step| cut(sum + step)) * a_scale[token] * w_scale[row / 128]
    };
    Ok(a.chunks(depth)
        .enumerate()
        .flat_map(|a| w.chunks(depth).enumerate().map(move |w| one(a, w)))
        .collect())
}
