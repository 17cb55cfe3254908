//! `kv_cache_write`, and what attention shares with it.

use std::ops::Range;

use anyhow::Result;
use kernproof_reference::nvfp4::BLOCK;
use kernproof_reference::ops::cache_write::{KvCacheWrite, LEAST_SCALE, Problem};
use kernproof_reference::ops::descales::DescaleLayout;
use kernproof_reference::ops::pages::{KvLayout, Pages};
use kernproof_reference::{DType, Op};

use super::{Implementation, Planner, shader_precision};
use crate::wgpu::args::{Tensor, Value, args};

/// Up to 16 keys of a sequence.
pub struct KeySpan {
    pub sequence: usize,
    pub keys: Range<usize>,
    /// They were quantized before.
    pub is_copied: bool,
}

pub const KV_CACHE_WRITE: Implementation =
    Implementation { op: KvCacheWrite::NAME, plan, precision: shader_precision };

fn plan(planner: &mut Planner) -> Result<()> {
    let Problem { pages, sides, .. } = planner.problem::<KvCacheWrite>()?;
    for (side, is_across_keys) in sides.iter().zip([false, true]) {
        let tokens = side.new.shape()[0];
        let heads = pages.heads;
        let width = side.new.view.width();
        let common = args! {
            heads,
            rows: planner.tensor(side.new),
            slot_mapping: planner.input("slot_mapping"),
            cache: by_token(planner.tensor(side.cache), pages),
            page_size: pages.size,
        };
        if let Some(descale) = side.descale {
            let groups = descale.tensor.view.width();
            let args = args! {
                groups,
                scales: by_token(planner.tensor(descale.tensor), pages),
                group_size: width / groups,
                is_nvfp4: side.cache.dtype() == DType::U8,
                is_interleaved: descale.layout == DescaleLayout::Trtllm,
                global: side.scale,
                least_scale: LEAST_SCALE,
            };
            planner.items("cache_quantize", tokens * heads * groups, common.and(args));
            continue;
        }
        let args = args! {
            width,
            scale: side.scale,
            amax: side.amax.filter(|_| !is_across_keys),
        };
        planner.items("cache_write", tokens * heads * width.div_ceil(BLOCK), common.and(args));

        if let Some(amax) = side.amax.filter(|_| is_across_keys) {
            let stored = paged(planner, planner.tensor(side.cache), pages);
            let args = args! { stored, quantized: stored, amax, is_across_keys };
            quantize_spans(planner, &finished_spans(planner), [heads, width], args);
        }
    }
    Ok(())
}

/// The blocks of V that the write completes.
fn finished_spans(planner: &Planner) -> Vec<KeySpan> {
    let [lengths, offsets] = ["seq_lens_k", "cu_seqlens_q"]
        .map(|name| planner.inputs.get(name).map(|tensor| tensor.to_vec()).unwrap_or_default());
    let of_sequence = |(sequence, (length, rows)): (usize, (&f64, &[f64]))| {
        let before = (length - (rows[1] - rows[0])) as usize;
        let after = *length as usize;
        (before / BLOCK..after / BLOCK).map(move |block| KeySpan {
            sequence,
            keys: block * BLOCK..(block + 1) * BLOCK,
            is_copied: false,
        })
    };
    lengths.iter().zip(offsets.windows(2)).enumerate().flat_map(of_sequence).collect()
}

fn by_token(cache: Tensor, pages: Pages) -> Tensor {
    if pages.layout == KvLayout::Hnd { cache.swapped(1, 2) } else { cache }
}

/// A `Cache` that is reached through the call's `block_table`.
pub fn paged(planner: &Planner, cache: Tensor, pages: Pages) -> Value {
    let table = planner.input("block_table");
    args! { pages: by_token(cache, pages), table, page_size: pages.size }
}

pub fn quantize_spans(
    planner: &mut Planner,
    runs: &[KeySpan],
    [heads, width]: [usize; 2],
    args: Value,
) {
    let row = |run: &KeySpan| [run.sequence, run.keys.start, run.keys.len(), run.is_copied.into()];
    let table = planner.table(&Vec::from_iter(runs.iter().map(row)));
    let items = runs.len() * heads * width.next_multiple_of(BLOCK);
    planner.items("kv_qdq", items, args! { runs: table, heads, width }.and(args));
}
