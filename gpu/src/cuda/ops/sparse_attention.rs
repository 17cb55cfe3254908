//! A batch that fills the GPU runs in one pass. A smaller one splits its lists as `split_plan` does,
//! into scratch that `scratch_plan` has sized.

use anyhow::Result;
use kernproof_reference::call::Call;
use kernproof_reference::ops::sparse::attention::{NegativeIndex, Problem, SparseAttention};
use kernproof_reference::planners::sparse::split::{ScratchPlan, SplitPlan};
use kernproof_reference::{DType, Op, Precision, View};

use super::{Implementation, Launch, Planner, hopper, int, require_aligned, require_operands};
use crate::cuda::args::{Packed, Tensor, c_struct};
use crate::cuda::{Kernel, Target, wgmma};
use crate::{strict_precision, unsupported};

const MAX_WIDTH: usize = 576;
const MAX_V_DIM: usize = 512;
/// A shorter chunk costs more to merge than it saves.
const LEAST_CHUNK: usize = 64;
/// A partial output ends with its largest score. That takes this many channels, to keep rows aligned.
const SCORE_CHANNELS: usize = 8;
const HOPPER_HEADS: usize = 64;

c_struct!(Args {
    q: Tensor,
    kv: Packed,
    indices: Tensor,
    lengths: Tensor,
    extra_kv: Packed,
    extra_indices: Tensor,
    extra_lengths: Tensor,
    sink: Tensor,
    out: Tensor,
    lse: Tensor,
    max_logits: Tensor,
    /// By row, split and head.
    partial_out: Tensor,
    partial_lse: Tensor,
    heads: i32,
    v_dim: i32,
    entries: i32,
    extra_entries: i32,
    splits: i32,
    /// The entries in one split. The second list counts as following the first.
    split_entries: i32,
    stops: i32,
    lse_includes_sink: i32,
    scale: f32,
    lse_from_log2: f32,
    empty_lse: f32,
    padding: i32,
});

#[derive(Clone, Copy)]
struct Tiling {
    /// Warps that divide the heads, and warps that divide the dims.
    warps: (usize, usize),
    keys: usize,
}

const NARROW: Tiling = Tiling { warps: (1, 4), keys: 16 };
const WIDE: [Tiling; 2] = [Tiling { warps: (4, 2), keys: 32 }, Tiling { warps: (2, 2), keys: 16 }];

impl Tiling {
    fn choose(heads: usize, target: &Target) -> Self {
        let fits =
            |tiling: &Self| heads > NARROW.heads() && tiling.shared_bytes() <= target.shared_bytes;
        WIDE.into_iter().find(fits).unwrap_or(NARROW)
    }

    fn heads(self) -> usize {
        16 * self.warps.0
    }

    fn threads(self) -> usize {
        32 * self.warps.0 * self.warps.1
    }

    /// The size of the kernel's `Shared`, which asserts it.
    fn shared_bytes(self) -> usize {
        let heads = self.heads();
        let keys = self.keys;
        2 * (heads + 2 * keys) * (MAX_WIDTH + 8)
            + 4 * self.warps.1 * heads * keys
            + 48 * keys
            + 8 * heads
            + 16
    }

    fn kernel(self, dtype: DType) -> Kernel {
        let defines = vec![
            ("IS_BF16", usize::from(dtype == DType::BF16)),
            ("LOSSY", 0),
            ("WARPS_M", self.warps.0),
            ("WARPS_D", self.warps.1),
            ("BLOCK_KEYS", self.keys),
            ("SHARED_BYTES", self.shared_bytes()),
        ];
        Kernel { name: "sparse_attention", args: Args::declaration(), defines }
    }
}

fn hopper_kernel(dtype: DType, is_packed: bool) -> Kernel {
    let defines = vec![
        ("IS_BF16", usize::from(dtype == DType::BF16)),
        ("LOSSY", 0),
        ("PACKED", usize::from(is_packed)),
        ("SHARED_BYTES", hopper::SHARED_BYTES),
    ];
    let args = Args::declaration() + &wgmma::declarations(dtype, &[64, 256]);
    Kernel { name: "hopper_sparse", args, defines }
}

/// The Hopper kernel, if it serves the call.
fn hopper_choice(planner: &Planner, problem: &Problem, args: &Args) -> Result<Option<Kernel>> {
    let caches = || problem.lists.iter().map(|list| list.cache).zip([args.kv, args.extra_kv]);
    let are_unpacked = caches().all(|(cache, _)| cache.dtype() == problem.out_type());
    // The channels after the codes are bf16, and are copied as they are.
    let are_packed = problem.out_type() == DType::BF16
        && caches().all(|(cache, rows)| {
            (rows.coded, rows.group_log2, rows.scale_type) == (512, 7, DType::F32 as i32)
                && require_aligned("kv", cache.view, 16).is_ok()
        });
    let needs = [
        (problem.heads > NARROW.heads(), "more than 16 heads"),
        (!problem.q.dtype().is_fp8() && args.scale > 0.0, "a 16-bit `q` and a positive scale"),
        (are_unpacked || are_packed, "16-bit rows, or bf16 beside aligned `v32_fp8` or `glm_fp8`"),
    ];
    let takes = planner.takes_hopper("sparse attention", &needs)?;
    Ok(takes.then(|| hopper_kernel(problem.out_type(), are_packed)))
}

fn merge_kernel() -> Kernel {
    Kernel { name: "sparse_merge", args: Args::declaration(), defines: vec![("LOSSY", 0)] }
}

pub fn kernels(target: &Target) -> Vec<Kernel> {
    let tilings = [NARROW, Tiling::choose(usize::MAX, target)].into_iter();
    let attend =
        tilings.flat_map(|tiling| [DType::BF16, DType::F16].map(|dtype| tiling.kernel(dtype)));
    let builds = [(DType::BF16, false), (DType::BF16, true), (DType::F16, false)];
    let builds = builds.into_iter().filter(|_| target.is_hopper());
    let hopper = builds.map(|(dtype, is_packed)| hopper_kernel(dtype, is_packed));
    attend.chain(hopper).chain([merge_kernel()]).collect()
}

pub const SPARSE_ATTENTION: Implementation =
    Implementation { op: SparseAttention::NAME, plan, precision, kernels };

/// Packed rows are widened to 16 bits for the tensor cores, and the partial results have 16 bits.
fn precision(call: &Call) -> Precision {
    let mut precision = strict_precision(call);
    precision.dequantized = None;
    precision.partials = None;
    precision
}

fn plan(planner: &mut Planner) -> Result<Vec<Launch>> {
    let problem = &planner.problem::<SparseAttention>()?;
    let mut args = arguments(planner, problem)?;
    let tiling = Tiling::choose(problem.heads, planner.target);
    let (kernel, heads, threads, shared_bytes) = match hopper_choice(planner, problem, &args)? {
        Some(kernel) => (kernel, HOPPER_HEADS, hopper::THREADS, hopper::SHARED_BYTES),
        None => (
            tiling.kernel(problem.out_type()),
            tiling.heads(),
            tiling.threads(),
            tiling.shared_bytes(),
        ),
    };
    let blocks = problem.rows * problem.heads.div_ceil(heads);
    let resident = planner.target.shared_bytes / shared_bytes;
    split(planner, problem, planner.target.multiprocessors * resident / blocks.max(1), &mut args)?;

    let attend = Launch::simple(kernel, blocks * args.splits as usize, threads, &args);
    let merge = (args.splits > 1).then(|| {
        Launch::simple(merge_kernel(), problem.rows * problem.heads, MAX_V_DIM / 8, &args)
            .overlapping()
    });
    Ok([Launch { shared_bytes, ..attend }].into_iter().chain(merge).collect())
}

/// Joins the planner's chunks into at most `room` splits.
fn split(planner: &mut Planner, problem: &Problem, room: usize, args: &mut Args) -> Result<()> {
    let rows = problem.rows;
    let heads = problem.heads;
    let width = problem.list_width().max(1);
    let max_chunks = width.div_ceil(LEAST_CHUNK) as i64;
    let chunks = SplitPlan {
        rows: Some(rows as i64),
        width: Some(width as i64),
        max_chunks,
        decode_row_capacity: None,
    }
    .plan()?;
    let joined = chunks.num_chunks.div_ceil(room.max(1) as u64);
    let splits = chunks.num_chunks.div_ceil(joined) as usize;
    (args.splits, args.split_entries) = (int(splits)?, int((joined * chunks.chunk_size) as usize)?);
    if splits == 1 || rows == 0 {
        return Ok(());
    }

    let channels = problem.settings.v_dim + SCORE_CHANNELS;
    let scratch = ScratchPlan {
        heads: Some(heads as u64),
        rows: Some(rows as u64),
        width: Some(width as u64),
        indexed_width: Some(0),
        chunks_per_row: splits as u64,
        max_q_chunks: 0,
        v_dim: channels as u64,
    };
    let regions = scratch.plan()?;
    let start = (planner.scratch)(regions.bytes as usize)?;
    let region = |number: usize, dtype: DType, shape: &[usize]| {
        Tensor::new(
            start + regions.offsets[number],
            dtype,
            &View::packed(0, 0, dtype, shape).strides,
        )
    };
    args.partial_out = region(0, problem.out_type(), &[rows, splits, heads, channels]);
    args.partial_lse = region(1, DType::F32, &[rows, splits, heads]);
    Ok(())
}

fn arguments(planner: &Planner, problem: &Problem) -> Result<Args> {
    let settings = &problem.settings;
    let width = problem.width;
    let v_dim = problem.settings.v_dim;
    if width > MAX_WIDTH
        || v_dim > MAX_V_DIM
        || !width.is_multiple_of(8)
        || !v_dim.is_multiple_of(8)
    {
        unsupported!(
            "widths {width} and {v_dim} are not multiples of 8 up to {MAX_WIDTH} and {MAX_V_DIM}"
        );
    }
    let mut operands = vec![("q", problem.q.view), ("out", planner.call.output("out")?)];
    let mut lists = [(Packed::default(), 0); 2];
    for ((list, name), (cache, entries)) in
        problem.lists.iter().zip(["kv", "extra_kv"]).zip(&mut lists)
    {
        operands.extend(list.page.is_none().then_some((name, list.cache.view)));
        (*cache, *entries) =
            (planner.packed(name, list.cache.view, list.page)?, int(list.indices.view.width())?);
    }
    require_operands(problem.out_type(), &operands)?;
    Ok(Args {
        q: planner.input("q"),
        kv: lists[0].0,
        indices: planner.input("indices"),
        lengths: planner.input("lengths"),
        extra_kv: lists[1].0,
        extra_indices: planner.input("extra_indices"),
        extra_lengths: planner.input("extra_lengths"),
        sink: planner.input("sink"),
        out: planner.output("out")?,
        lse: planner.output("lse")?,
        max_logits: planner.output("max_logits")?,
        heads: int(problem.heads)?,
        v_dim: int(v_dim)?,
        entries: lists[0].1,
        extra_entries: lists[1].1,
        stops: (settings.negative_index == NegativeIndex::Stop).into(),
        lse_includes_sink: settings.lse_includes_sink.into(),
        scale: problem.scale as f32,
        lse_from_log2: (std::f64::consts::LN_2 / settings.lse_base.ln()) as f32,
        empty_lse: settings.empty_lse.value() as f32,
        ..Args::default()
    })
}
