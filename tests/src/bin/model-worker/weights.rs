//! Faults in weight formats, experts and routers: the `cpu` kernel on changed inputs, or with its result changed.

use anyhow::Result;
use kernproof_reference::call::Call;
use kernproof_reference::{DType, Memory};

use crate::Model;
use crate::layer::Edit;
use crate::sparse::rewrite;

/// SiLU of this times a gate is this times its ReLU.
const STEEP: f64 = 65_536.0;

pub fn change_inputs(model: &Model, call: &mut Call, memory: &mut Memory) -> Result<()> {
    let mut edit = Edit { call, memory };
    model.quirks.iter().try_for_each(|quirk| apply(&mut edit, quirk))
}

fn apply(edit: &mut Edit, quirk: &str) -> Result<()> {
    match quirk {
        "high-nibble-first" => edit.map("w", |byte| (byte as u8).rotate_left(4).into()),
        "signed-nibbles" => edit.map("w", |byte| (byte as u8 ^ 0x88).into()),
        "q4-0-neighbours" => edit.rows("w", |row| {
            for codes in row.chunks_mut(18).map(|block| &mut block[2..]) {
                let code = |at: usize| codes[at / 2] as u8 >> (at % 2 * 4) & 15;
                let bytes =
                    Vec::from_iter((0..16).map(|at| f64::from(code(at) | code(at + 16) << 4)));
                codes.copy_from_slice(&bytes);
            }
        }),
        "no-minimum" => {
            edit.rows("w", |row| row.chunks_mut(144).for_each(|block| block[2..4].fill(0.0)))
        }
        "w-global-one" => edit.map("w_global", |_| 1.0),
        "a-global-one" => edit.map("a_global", |_| 1.0),
        "w-global-inverted" => edit.map("w_global", f64::recip),
        "first-global" => ["w1_global", "w2_global"]
            .into_iter()
            .try_for_each(|name| edit.rows(name, |row| row.fill(row[0]))),
        "e8m0-up" => edit.map("w_scale", |code| code + 1.0),
        "e8m0-down" => edit.map("w_scale", |code| code - 1.0),
        // It takes one tile of 128 x 4 scales.
        "scales-as-tiled" => {
            let scales = edit.values("w_scale")?;
            let read = |at: usize| scales[at / 4 % 32 * 16 + at / 128 * 4 + at % 4];
            edit.put("w_scale", DType::U8, &[128, 4], &Vec::from_iter((0..512).map(read)))
        }
        "awq-in-order" => {
            let moved =
                |word: u32, row: u32| (word >> (4 * row) & 15) << (4 * (row / 2 + row % 2 * 4));
            let reordered = |word: f64| {
                f64::from((0..8).map(|row| moved(word as i32 as u32, row)).sum::<u32>() as i32)
            };
            edit.map("w", reordered).and(edit.map("w_zero", reordered))
        }
        "a-little-larger" => as_f32(edit, "x", |x| x * (1.0 + 1e-6)),
        "global-inv-inverted" => edit.map("global_inv", f64::recip),
        "softplus-unrooted" => as_f32(edit, "logits", |x| x.exp().ln_1p().powi(2).exp_m1().ln()),
        // It takes one choice of one token.
        "bias-after-weight" => {
            let weight = edit.values("topk_weights")?[0];
            as_f32(edit, "w2_bias", |bias| bias / weight)
        }
        "relu-once" => relu_once(edit),
        _ => Ok(()),
    }
}

fn as_f32(edit: &mut Edit, name: &str, change: impl Fn(f64) -> f64) -> Result<()> {
    let (shape, values) = (edit.call.inputs[name].shape.clone(), edit.values(name)?);
    edit.put(name, DType::F32, &shape, &Vec::from_iter(values.into_iter().map(change)))
}

/// Gives one f32 expert a steep gate, and an up projection that undoes its steepness.
fn relu_once(edit: &mut Edit) -> Result<()> {
    let [_, width, hidden] = edit.call.inputs["w1"].shape[..] else { anyhow::bail!("no experts") };
    let mut w1 = Vec::from_iter(edit.values("w1")?.into_iter().map(|w| w * STEEP));
    w1.resize(2 * w1.len(), 0.0);
    edit.call
        .params
        .extend([("activation".into(), "silu".into()), ("up_offset".into(), STEEP.recip().into())]);
    edit.put("w1", DType::F32, &[1, 2 * width, hidden], &w1)
}

pub fn change_outputs(model: &Model, call: &Call, memory: &mut Memory) -> Result<()> {
    let Some(weights) = call.outputs.get("topk_weights") else { return Ok(()) };
    let top_k = call.params["top_k"].as_u64().unwrap_or(1) as usize;
    if model.has("renormalize-last") {
        rewrite(weights, memory, |_, row| {
            let sum: f64 = row[..top_k].iter().sum();
            row.iter_mut().for_each(|weight| *weight /= sum);
        })?;
    }
    Ok(())
}
