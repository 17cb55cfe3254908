//! TurboQuant: its slots, and attention over them.

use anyhow::Result;
use kernproof_reference::call::Call;
use kernproof_reference::ops::turboquant::attention::TurboquantAttention;
use kernproof_reference::ops::turboquant::decode::TurboquantDecode;
use kernproof_reference::ops::turboquant::encode::TurboquantEncode;
use kernproof_reference::ops::turboquant::{Cache, attention, decode};
use kernproof_reference::turboquant::{KeyFormat, Slot};
use kernproof_reference::{DType, Op, Precision};

use super::flash::{self, Block, Flash};
use super::{ITEM_WORK, Implementation, Planner, shader_precision};
use crate::unsupported;
use crate::wgpu::args::{Tensor, Value, args};

/// A rotated row lies in workgroup memory.
const MAX_ROTATED_WIDTH: usize = 4096;

fn describe(planner: &mut Planner, slot: &Slot) -> Result<Value> {
    if slot.has_codebook() && slot.width > MAX_ROTATED_WIDTH {
        unsupported!(
            "head size {} is past the largest with a codebook, {MAX_ROTATED_WIDTH}",
            slot.width
        );
    }
    let at = slot.offsets();
    let (key_bits, value_bits) = slot.preset.bits();
    Ok(args! {
        key_bits, value_bits,
        centroids: slot.has_codebook().then(|| planner.floats(&slot.centroids)),
        width: slot.width,
        is_e4b15: slot.key_format == KeyFormat::E4b15,
        norm_at: at.norm,
        values_at: at.values,
        step_at: at.scale,
        bytes: slot.bytes(),
    })
}

/// By page, token, head and byte.
fn pages(planner: &Planner, cache: &Cache) -> Tensor {
    let pages = planner.tensor(cache.pages);
    let strides = vec![pages.strides[0], cache.heads * cache.slot_bytes, cache.slot_bytes, 1];
    Tensor { strides, ..pages }
}

fn rotate(planner: &mut Planner, x: &Tensor, out: &Tensor) {
    let tokens = x.shape[0];
    let heads = x.shape[1];
    let width = x.shape[2];
    let args = args! { x, out, heads, width, scale: (width as f64).sqrt().recip() };
    planner.groups("hadamard", tokens * heads, 256 * width, args);
}

/// In the basis of the stored keys. FP8 keys are not rotated.
fn rotated(planner: &mut Planner, slot: &Slot, x: Tensor) -> Tensor {
    if !slot.has_codebook() {
        return x;
    }
    let out = planner.temporary(DType::F32, &x.shape);
    rotate(planner, &x, &out);
    out
}

pub const TURBOQUANT_ENCODE: Implementation =
    Implementation { op: TurboquantEncode::NAME, plan: encode, precision: shader_precision };

fn encode(planner: &mut Planner) -> Result<()> {
    let problem = planner.problem::<TurboquantEncode>()?;
    let slot = &problem.slot;
    let key = planner.tensor(problem.key);
    let common = args! {
        key,
        slot: describe(planner, slot)?,
        rotated: rotated(planner, slot, key),
        value: planner.tensor(problem.value),
        heads: problem.heads,
    };
    let into_slots = args! { pages: planner.output("slots")?.repeated(1), page_size: 1_u32 };
    let into_cache = problem.cache.map(|cache| {
        let slot_mapping = planner.input("slot_mapping");
        args! { pages: pages(planner, &cache), slot_mapping, page_size: cache.block_size }
    });
    for place in [into_slots].into_iter().chain(into_cache) {
        let groups = problem.tokens * problem.heads;
        let work = slot.width * ITEM_WORK;
        planner.groups("turboquant_encode", groups, work, common.clone().and(place));
    }
    if slot.has_codebook() {
        let centroids = planner.floats(&slot.centroids);
        planner.copy(&centroids, &planner.output("centroids")?);
    }
    Ok(())
}

pub const TURBOQUANT_DECODE: Implementation =
    Implementation { op: TurboquantDecode::NAME, plan: decode, precision: shader_precision };

fn decode(planner: &mut Planner) -> Result<()> {
    let decode::Problem { slot, slots, .. } = planner.problem::<TurboquantDecode>()?;
    if slots.view.strides[2] != 1 {
        unsupported!("the bytes of a slot in `slots` are not contiguous");
    }
    let key = planner.output("key")?;
    let stored = match slot.has_codebook() {
        true => planner.temporary(DType::F32, &key.shape),
        false => key.clone(),
    };
    let args = args! {
        slot: describe(planner, &slot)?,
        slots: planner.tensor(slots),
        key: stored.clone(),
        value: planner.output("value")?,
        heads: slots.shape()[1],
    };
    planner.items("turboquant_decode", slots.view.rows(), args);
    if slot.has_codebook() {
        planner.copy(&stored, &planner.output("key_rotated")?);
        rotate(planner, &stored, &key);
    }
    Ok(())
}

pub const TURBOQUANT_ATTENTION: Implementation =
    Implementation { op: TurboquantAttention::NAME, plan: attend, precision: attention_precision };

/// P is rounded to f16, whatever the type of the query.
fn attention_precision(call: &Call) -> Precision {
    let mut precision = shader_precision(call);
    precision.p = Some(DType::F16);
    precision
}

fn attend(planner: &mut Planner) -> Result<()> {
    let problem = &planner.problem::<TurboquantAttention>()?;
    let attention::Problem { ref slot, cache, group, scale, .. } = *problem;
    let args = args! {
        scale,
        slot: describe(planner, slot)?,
        cache: args! {
            pages: pages(planner, &cache),
            table: planner.tensor(problem.block_table),
            page_size: cache.block_size,
        },
    };
    let blocks = (0..problem.requests).flat_map(|sequence| {
        let keys = problem.slots(sequence).len();
        flash::row_blocks(cache.heads, 0..group).map(move |(kv_head, rows)| Block {
            sequence,
            tokens: sequence..sequence + 1,
            keys,
            kv_head,
            rows,
            visible: 0..keys,
        })
    });
    let flash = Flash {
        q: rotated(planner, slot, planner.tensor(problem.query)),
        p_type: if problem.query.dtype() == DType::F32 { DType::F32 } else { DType::F16 },
        group,
        v_head_size: slot.width,
        split_keys: flash::split_keys(slot.width, slot.width, slot.width / 4),
    };
    let results = args! {
        out: planner.output("output")?,
        lse: planner.output("lse")?,
        v_scale: 1.0,
        lse_factor: 1.0,
        empty_lse: f32::NEG_INFINITY,
    };
    flash.attend(planner, "turboquant_attention", &Vec::from_iter(blocks), args, results);
    Ok(())
}
