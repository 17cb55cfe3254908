use std::collections::BTreeMap;

use anyhow::Result;
use kernproof_reference::ops::cache_write::{KvCacheWrite, Problem, Side};
use kernproof_reference::{Inputs, Op, Params, Tensor};

use super::{Implementation, Written, descales, nvfp4};
use crate::strict_precision;

pub const KV_CACHE_WRITE: Implementation =
    Implementation { op: KvCacheWrite::NAME, run, precision: strict_precision };

fn run(params: &Params, inputs: &Inputs) -> Result<Vec<Written>> {
    let problem = KvCacheWrite::problem(params, inputs)?;
    let outputs = |side: &Side| match &side.descale {
        Some(descale) => descales::write(&problem, side, descale).into(),
        None => vec![write(&problem, side)],
    };
    Ok(problem.sides.iter().flat_map(outputs).collect())
}

fn write(problem: &Problem, side: &Side) -> Written {
    let (pages, width, dtype) = (problem.pages, side.new.view.width(), side.cache.dtype());
    let read = |tensor: Tensor, row: &dyn Fn(usize) -> usize| {
        let mut values = vec![0.0; pages.heads * width];
        values
            .chunks_mut(width)
            .enumerate()
            .for_each(|(head, into)| tensor.read_f32(row(head) * width, into));
        values
    };
    let largest = dtype.largest() as f32;
    let narrow = |x: f32| {
        dtype.round(side.scale.map_or(x, |scale| (x / scale).clamp(-largest, largest)).into())
            as f32
    };
    let token = |token: usize| {
        read(side.new, &|head| token * pages.heads + head).into_iter().map(narrow).collect()
    };
    let mut slots: BTreeMap<usize, Vec<f32>> =
        problem.writes.iter().map(|write| (write.1, token(write.0))).collect();

    match side.amax.map(|amax| amax as f32) {
        None => {}
        Some(amax) if side.cache_name == "k_cache" => {
            slots.values_mut().for_each(|key| nvfp4::quantize_rows(key, width, amax, dtype));
        }
        Some(amax) => {
            for block in &problem.finished_blocks {
                let held = |slot: &usize| {
                    slots
                        .remove(slot)
                        .unwrap_or_else(|| read(side.cache, &|head| pages.row(*slot, head)))
                };
                let mut values: Vec<f32> = block.iter().flat_map(held).collect();
                nvfp4::quantize_columns(&mut values, pages.heads * width, amax, dtype);
                slots.extend(
                    block.iter().copied().zip(values.chunks(pages.heads * width).map(Vec::from)),
                );
            }
        }
    }
    let rows =
        slots.keys().flat_map(|slot| (0..pages.heads).map(|head| pages.row(*slot, head))).collect();
    Written::rows(side.cache_name, rows, slots.into_values().flatten().collect())
}
