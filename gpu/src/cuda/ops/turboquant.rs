use anyhow::Result;
use kernproof_reference::call::Call;
use kernproof_reference::ops::LseBase;
use kernproof_reference::ops::turboquant::attention::TurboquantAttention;
use kernproof_reference::ops::turboquant::decode;
use kernproof_reference::ops::turboquant::decode::TurboquantDecode;
use kernproof_reference::ops::turboquant::encode::TurboquantEncode;
use kernproof_reference::turboquant::{KeyFormat, Slot};
use kernproof_reference::{DType, Op, Precision};

use super::hopper::Stream;
use super::{Implementation, Launch, Planner, int, merge, require_aligned};
use crate::cuda::args::{Tensor, TurboSlot, c_struct};
use crate::cuda::{Kernel, Target};
use crate::{strict_precision, unsupported};

/// The head sizes that attention is compiled for. A call takes the first that holds it.
const WIDTHS: [usize; 3] = [128, 256, 512];
const STREAM: Stream = Stream { heads: 4 };
const HOPPER_WIDTHS: [usize; 2] = [128, 256];
const BLOCK_HEADS: usize = 16;
const MAX_SPLITS: usize = 64;
const LEAST_SPLIT_KEYS: usize = 128;

c_struct!(Args {
    slot: TurboSlot,
    cache: Tensor,
    key: Tensor,
    value: Tensor,
    slots: Tensor,
    slot_mapping: Tensor,
    centroids: Tensor,
    key_rotated: Tensor,
    query: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    /// By split, request and head.
    outs: Tensor,
    lses: Tensor,
    tokens: i32,
    heads: i32,
    group: i32,
    block_size: i32,
    splits: i32,
    scale: f32,
});

fn codec_kernel(name: &'static str) -> Kernel {
    Kernel { name, args: Args::declaration(), defines: vec![("MAX_WIDTH", WIDTHS[2])] }
}

fn shared_bytes(width: usize) -> usize {
    2 * (BLOCK_HEADS + 2 * 32) * (width + 8) + 8192 + 256
}

fn attention_kernel(width: usize) -> Kernel {
    let defines = vec![
        ("IS_BF16", 0),
        ("LOSSY", 0),
        ("WARPS_D", 4),
        ("MAX_WIDTH", width),
        ("SHARED_BYTES", shared_bytes(width)),
    ];
    Kernel { name: "turboquant_attention", args: Args::declaration(), defines }
}

fn hopper_kernel(width: usize) -> Kernel {
    let defines =
        [&[("IS_BF16", 0), ("LOSSY", 0), ("WIDTH", width)][..], &STREAM.defines()].concat();
    Kernel { name: "hopper_turboquant", args: Args::declaration(), defines }
}

pub fn kernels(target: &Target) -> Vec<Kernel> {
    ["turboquant_encode", "turboquant_decode"]
        .map(codec_kernel)
        .into_iter()
        .chain(WIDTHS.map(attention_kernel))
        .chain(HOPPER_WIDTHS.into_iter().filter(|_| target.is_hopper()).map(hopper_kernel))
        .collect()
}

fn describe(slot: &Slot) -> Result<TurboSlot> {
    if slot.width > WIDTHS[2] {
        unsupported!("head size {} is past the largest, {}", slot.width, WIDTHS[2]);
    }
    let at = slot.offsets();
    let (key_bits, value_bits) = slot.preset.bits();
    Ok(TurboSlot {
        centroids: std::array::from_fn(|code| slot.centroids.get(code).copied().unwrap_or(0.0)),
        width: int(slot.width)?,
        key_bits: int(key_bits)?,
        value_bits: int(value_bits)?,
        is_e4b15: (slot.key_format == KeyFormat::E4b15).into(),
        norm: int(at.norm)?,
        values: int(at.values)?,
        scale: int(at.scale)?,
        bytes: int(slot.bytes())?,
    })
}

pub const TURBOQUANT_ENCODE: Implementation = Implementation {
    op: TurboquantEncode::NAME,
    plan: encode,
    precision: strict_precision,
    kernels,
};

fn encode(planner: &mut Planner) -> Result<Vec<Launch>> {
    let problem = planner.problem::<TurboquantEncode>()?;
    let args = Args {
        slot: describe(&problem.slot)?,
        cache: planner.input("cache"),
        key: planner.input("key"),
        value: planner.input("value"),
        slots: planner.output("slots")?,
        slot_mapping: planner.input("slot_mapping"),
        centroids: planner.output("centroids").unwrap_or_default(),
        tokens: int(problem.tokens)?,
        heads: int(problem.heads)?,
        block_size: int(problem.settings.block_size)?,
        ..Args::default()
    };
    Ok(vec![Launch::simple(
        codec_kernel("turboquant_encode"),
        (problem.tokens * problem.heads).max(1),
        32,
        &args,
    )])
}

pub const TURBOQUANT_DECODE: Implementation = Implementation {
    op: TurboquantDecode::NAME,
    plan: decode,
    precision: strict_precision,
    kernels,
};

fn decode(planner: &mut Planner) -> Result<Vec<Launch>> {
    let decode::Problem { slot, slots, .. } = planner.problem::<TurboquantDecode>()?;
    require_aligned("slots", slots.view, 1)?;
    let args = Args {
        slot: describe(&slot)?,
        slots: planner.input("slots"),
        key: planner.output("key")?,
        value: planner.output("value")?,
        key_rotated: planner.output("key_rotated").unwrap_or_default(),
        heads: int(slots.shape()[1])?,
        ..Args::default()
    };
    Ok(vec![Launch::simple(codec_kernel("turboquant_decode"), slots.view.rows(), 32, &args)])
}

pub const TURBOQUANT_ATTENTION: Implementation = Implementation {
    op: TurboquantAttention::NAME,
    plan: attend,
    precision: attention_precision,
    kernels,
};

/// P and the decoded slots are rounded to f16, whatever the type of the query.
fn attention_precision(call: &Call) -> Precision {
    let mut precision = strict_precision(call);
    precision.p = Some(DType::F16);
    precision.dequantized = Some(DType::F16);
    precision
}

fn attend(planner: &mut Planner) -> Result<Vec<Launch>> {
    let problem = planner.problem::<TurboquantAttention>()?;
    let slot = describe(&problem.slot)?;
    let cache = problem.cache;
    let width = WIDTHS.into_iter().find(|width| problem.slot.width <= *width).unwrap_or(WIDTHS[2]);
    let is_aligned = require_aligned("cache", &planner.call.inputs["cache"], 16).is_ok();
    let needs = [
        ((slot.key_bits, slot.is_e4b15) == (8, 0), "`turboquant_k8v4` with E4M3 keys"),
        (HOPPER_WIDTHS.contains(&problem.slot.width), "head size 128 or 256"),
        (planner.call.inputs["query"].dtype.size() == 2, "a 16-bit query"),
        (
            is_aligned && cache.heads % STREAM.heads == 0,
            "KV heads in fours, in pages aligned to 16 bytes",
        ),
    ];
    let (kernel, block_heads, threads, shared_bytes) =
        match planner.takes_hopper("TurboQuant", &needs)? {
            true => (hopper_kernel(width), STREAM.heads, STREAM.threads(), STREAM.shared_bytes()),
            false => (attention_kernel(width), 1, 128, shared_bytes(width)),
        };
    let blocks = problem.requests * cache.heads / block_heads * problem.group.div_ceil(BLOCK_HEADS);
    let room =
        planner.target.multiprocessors * (planner.target.shared_bytes / (shared_bytes + 1024));
    let most_keys = problem.block_table.view.width() * cache.block_size;
    let splits = (room / blocks.max(1)).min(most_keys / LEAST_SPLIT_KEYS).clamp(1, MAX_SPLITS);

    let shape = [splits, problem.requests, cache.heads * problem.group, problem.slot.width];
    let outs = planner.temporary(DType::F32, &shape)?;
    let lses = planner.temporary(DType::F32, &shape[..3])?;
    let args = Args {
        slot,
        cache: planner.input("cache"),
        query: planner.input("query"),
        block_table: planner.input("block_table"),
        seq_lens: planner.input("seq_lens"),
        outs,
        lses,
        heads: int(cache.heads)?,
        group: int(problem.group)?,
        block_size: int(cache.block_size)?,
        splits: int(splits)?,
        scale: problem.scale as f32,
        ..Args::default()
    };
    let attend = Launch::simple(kernel, blocks * splits, threads, &args);
    let parts =
        merge::Args { outs, lses, out: planner.output("output")?, ..merge::Args::default() };
    Ok(vec![Launch { shared_bytes, ..attend }, merge::launch(planner, parts, shape, LseBase::E)?])
}
