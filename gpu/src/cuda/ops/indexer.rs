//! FP8 operands go to FP8 tensor cores where there are any, and are widened exactly otherwise.

use std::ops::Range;

use anyhow::Result;
use kernproof_reference::ops::sparse::indexer::{
    Indexer, IndexerLogits, IndexerLogitsPaged, KeySource, Queries,
};
use kernproof_reference::{DType, Op};

use super::{Implementation, Launch, Planner, int, require_aligned, require_operands};
use crate::cuda::args::{Packed, PageMap, Tensor, Window, c_struct};
use crate::cuda::tensor_map::{Axis, TensorMap};
use crate::cuda::{Kernel, Target, wgmma};
use crate::{strict_precision, unsupported};

const MAX_HEADS: usize = 64;
const MAX_WIDTH: usize = 128;
const BLOCK_COLUMNS: usize = 1024;
/// A tile of the Hopper kernel has 64 keys for each of three groups of warps.
const TILE_KEYS: usize = 192;
/// The most columns in one task of the Hopper kernel.
const TASK_COLUMNS: usize = 48 * TILE_KEYS;
/// The rest of a multiprocessor's memory is its L1 cache, which keeps the scales of the keys.
const HOPPER_SHARED_BYTES: usize = 131 << 10;

c_struct!(Args {
    q: Tensor,
    weights: Tensor,
    k: Packed,
    k_scale: Tensor,
    map: PageMap,
    window: Window,
    logits: Tensor,
    heads: i32,
    scale: f32,
    /// These are read only by the Hopper kernel.
    rows: i32,
    tasks: i32,
});

/// The logits of a call, before they have a place.
#[derive(Clone, Copy)]
pub struct Logits {
    /// What the tensor cores multiply.
    dtype: DType,
    pub args: Args,
    /// Present if the Hopper kernel serves.
    keys_map: Option<TensorMap>,
}

fn shared_bytes(dtype: DType) -> usize {
    3 * 64 * if dtype.is_fp8() { MAX_WIDTH } else { 2 * (MAX_WIDTH + 8) } + 3072
}

fn kernel(dtype: DType) -> Kernel {
    let defines = vec![
        ("IS_FP8", usize::from(dtype.is_fp8())),
        ("IS_BF16", usize::from(dtype == DType::BF16)),
        ("BLOCK_COLUMNS", BLOCK_COLUMNS),
        ("SHARED_BYTES", shared_bytes(dtype)),
    ];
    let args = Args::declaration() + &wgmma::declarations(DType::E4M3, &[MAX_HEADS]);
    Kernel { name: "indexer", args, defines }
}

fn hopper_kernel() -> Kernel {
    let defines = vec![
        ("TILE_KEYS", TILE_KEYS),
        ("TASK_COLUMNS", TASK_COLUMNS),
        ("SHARED_BYTES", HOPPER_SHARED_BYTES),
    ];
    let args = Args::declaration() + &wgmma::declarations(DType::E4M3, &[2 * MAX_HEADS]);
    Kernel { name: "hopper_indexer", args, defines }
}

/// Q by dim, head and row. A box has two rows.
fn queries_map(args: &Args, rows: usize) -> Option<TensorMap> {
    let heads = Axis { index: 1, size: args.heads as usize, in_box: MAX_HEADS };
    TensorMap::new(
        args.q,
        1,
        args.k.width as usize,
        &[heads, Axis { index: 0, size: rows, in_box: 2 }],
    )
}

pub fn kernels(target: &Target) -> Vec<Kernel> {
    [DType::BF16, DType::F16]
        .into_iter()
        .chain(target.has_fp8().then_some(DType::E4M3))
        .map(kernel)
        .chain(target.is_hopper().then(hopper_kernel))
        .collect()
}

pub const INDEXER_LOGITS: Implementation = Implementation {
    op: IndexerLogits::NAME,
    plan: contiguous,
    precision: strict_precision,
    kernels,
};

fn contiguous(planner: &mut Planner) -> Result<Vec<Launch>> {
    into_output(planner, &planner.problem::<IndexerLogits>()?.indexer)
}

pub const INDEXER_LOGITS_PAGED: Implementation = Implementation {
    op: IndexerLogitsPaged::NAME,
    plan: paged,
    precision: strict_precision,
    kernels,
};

fn paged(planner: &mut Planner) -> Result<Vec<Launch>> {
    into_output(planner, &planner.problem::<IndexerLogitsPaged>()?.indexer)
}

fn into_output(planner: &Planner, indexer: &Indexer) -> Result<Vec<Launch>> {
    let rows = 0..indexer.queries.rows;
    let logits = planner.output("logits")?;
    Ok(vec![Logits::of(planner, indexer)?.launch(rows, logits, planner.target)?])
}

impl Planner<'_> {
    pub(super) fn window(&self, start: &str, end: &str, columns: usize) -> Result<Window> {
        Ok(Window {
            start: self.input(start),
            end: self.input(end),
            pool: 1,
            columns: int(columns)?,
        })
    }
}

impl Window {
    pub fn skip(self, rows: usize) -> Self {
        Self { start: self.start.skip(rows), end: self.end.skip(rows), ..self }
    }
}

impl Logits {
    /// Everything but the keys, which have this type.
    pub fn without_keys(planner: &Planner, queries: &Queries, key_type: DType) -> Result<Self> {
        let Queries { heads, width, q, .. } = *queries;
        if heads > MAX_HEADS || width > MAX_WIDTH || width % 16 != 0 {
            unsupported!(
                "{heads} heads of {width}: the indexer takes up to {MAX_HEADS}, of multiples of 16 up to {MAX_WIDTH}"
            );
        }
        let widened = [q.dtype(), key_type].into_iter().find(|dtype| !dtype.is_fp8());
        require_operands(widened.unwrap_or(DType::BF16), &[("q", q.view)])?;
        let dtype =
            widened.unwrap_or(if planner.target.has_fp8() { DType::E4M3 } else { DType::BF16 });
        if key_type != dtype && !key_type.is_fp8() {
            unsupported!("the keys are {key_type}; beside `q` they must be {dtype} or FP8");
        }
        require_aligned("q", q.view, 16 / dtype.size())?;
        let args = Args {
            q: planner.input("q"),
            weights: planner.input("weights"),
            heads: int(heads)?,
            scale: queries.scale as f32,
            ..Args::default()
        };
        Ok(Self { dtype, args, keys_map: None })
    }

    pub fn of(planner: &Planner, indexer: &Indexer) -> Result<Self> {
        let Self { dtype, mut args, .. } =
            Self::without_keys(planner, &indexer.queries, indexer.key_type())?;
        let (name, keys, page, end) = match indexer.keys {
            KeySource::Contiguous { k, .. } => ("k", k, None, "k_end"),
            KeySource::Paged { cache, page, table } => {
                args.map = planner.page_map(&table, page.size, cache.shape()[0]);
                ("cache", cache, Some(page), "lengths")
            }
        };
        require_aligned(name, keys.view, 16 / dtype.size())?;
        (args.k, args.k_scale) = (planner.packed(name, keys.view, page)?, planner.input("k_scale"));
        args.window = planner.window("k_start", end, indexer.window.columns)?;

        let tile = Axis { index: 0, size: indexer.window.columns, in_box: TILE_KEYS };
        let keys_map = TensorMap::new(args.k.pages, 1, indexer.queries.width, &[tile]);
        let scales = planner.call.inputs.get("k_scale");
        let needs = [
            (dtype.is_fp8() && page.is_none() && keys_map.is_some(), "contiguous FP8 keys"),
            (
                scales.is_none_or(|scales| scales.dtype == DType::F32 && scales.strides == [1]),
                "contiguous f32 scales",
            ),
        ];
        let takes_hopper = planner.takes_hopper("indexer", &needs)?;
        Ok(Self { dtype, args, keys_map: keys_map.filter(|_| takes_hopper) })
    }

    /// Writes these rows to the first ones of `logits`. Only contiguous keys may skip rows.
    pub fn launch(&self, rows: Range<usize>, logits: Tensor, target: &Target) -> Result<Launch> {
        let Args { q, weights, window, .. } = self.args;
        let q = q.skip(rows.start);
        let weights = weights.skip(rows.start);
        let window = window.skip(rows.start);
        let args = Args { q, weights, window, logits, ..self.args };
        let columns = window.columns as usize;
        let maps = queries_map(&args, rows.len()).zip(self.keys_map);
        if let Some(maps) = maps.filter(|_| logits.byte_strides[1] == 4) {
            let tasks = rows.len().div_ceil(2) * columns.div_ceil(TASK_COLUMNS);
            let args = Args { rows: int(rows.len())?, tasks: int(tasks)?, ..args };
            let launch = Launch::persistent(
                hopper_kernel(),
                (tasks, 1),
                target,
                &args,
                vec![maps.0, maps.1],
            );
            return Ok(Launch {
                threads: 128 + 2 * TILE_KEYS,
                shared_bytes: HOPPER_SHARED_BYTES,
                ..launch
            });
        }
        let blocks = rows.len() * columns.div_ceil(BLOCK_COLUMNS);
        let launch = Launch::simple(kernel(self.dtype), blocks, 128, &args);
        Ok(Launch { shared_bytes: shared_bytes(self.dtype), ..launch })
    }
}
