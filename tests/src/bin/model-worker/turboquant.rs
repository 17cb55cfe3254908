//! Faults of the TurboQuant kernels.

use anyhow::{Context, Result};
use kernproof_gpu::Backend;
use kernproof_gpu::cpu::Cpu;
use kernproof_reference::call::Call;
use kernproof_reference::ops::turboquant::{attention, decode, encode};
use kernproof_reference::{Format, Memory, Op};

use crate::Model;

pub fn run(model: &Model, call: &Call, memory: &mut Memory) -> Result<()> {
    let mut changed = call.clone();
    if model.has("content-stride") {
        let inputs = call.inputs(memory)?;
        let cache = match call.op.as_str() {
            "turboquant_encode" => encode::TurboquantEncode::problem(&call.params, &inputs)?
                .cache
                .context("no cache")?,
            _ => attention::TurboquantAttention::problem(&call.params, &inputs)?.cache,
        };
        let content = cache.block_size * cache.heads * cache.slot_bytes;
        for view in [&mut changed.inputs, &mut changed.outputs]
            .into_iter()
            .filter_map(|views| views.get_mut("cache"))
        {
            (view.shape[1], view.strides[0]) = (content, content);
        }
    }
    Cpu.run(&changed, memory)?;

    if let Some(cache) = call.outputs.get("cache") {
        let byte = [("write-page-end", cache.width() - 1), ("write-other-layer", cache.count())]
            .into_iter()
            .find(|quirk| model.has(quirk.0));
        byte.into_iter().for_each(|(_, byte)| {
            memory.buffers_mut()[cache.buffer].bytes_mut()[cache.offset + byte] ^= 1
        });
    }
    if model.has("uncorrected") {
        uncorrect(call, memory)?;
    }
    Ok(())
}

/// Multiplies each decoded key by the length of its codebook points again.
fn uncorrect(call: &Call, memory: &mut Memory) -> Result<()> {
    let decode::Problem { slot, slots, .. } =
        decode::TurboquantDecode::problem(&call.params, &call.inputs(memory)?)?;
    let (bytes, norm) = (slots.to_bytes(), slot.offsets().norm);
    let point = |byte: u8, shift: u8| f64::from(slot.centroids[usize::from(byte >> shift & 15)]);
    for name in ["key", "key_rotated"] {
        crate::sparse::rewrite(call.output(name)?, memory, |row, key| {
            let slot = &bytes[row * slot.bytes()..];
            let length = slot[..norm]
                .iter()
                .map(|byte| point(*byte, 0).powi(2) + point(*byte, 4).powi(2))
                .sum::<f64>()
                .sqrt();
            let stored = Format::F16.decode(u16::from_le_bytes([slot[norm], slot[norm + 1]]));
            let points = slot[..norm].iter().flat_map(|byte| [point(*byte, 0), point(*byte, 4)]);
            key.iter_mut().zip(points).for_each(|(x, point)| {
                *x = if name == "key" { *x * length } else { point * stored }
            });
        })?;
    }
    Ok(())
}
