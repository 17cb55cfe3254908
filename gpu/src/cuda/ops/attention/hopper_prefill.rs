//! The prefill kernels for SM 9.0, and what each needs of a call.

use anyhow::{Context, Result};
use kernproof_reference::DType;
use kernproof_reference::nvfp4::Qdq;
use kernproof_reference::ops::attention::Problem;

use super::{Args, Served, needs_16_bits, needs_no_additions, needs_no_bias, pages_and_tokens};
use crate::cuda::args::Tensor;
use crate::cuda::ops::hopper::SHARED_BYTES;
use crate::cuda::ops::{Launch, Planner, int};
use crate::cuda::tensor_map::{Axis, TensorMap};
use crate::cuda::{Kernel, wgmma};

/// The rows of one block, or of the two in a wide cluster.
const PREFILL_ROWS: usize = 128;
/// The rows and the threads of a group of warps.
const GROUP_ROWS: usize = 64;
const GROUP_THREADS: usize = 128;
/// The keys, and the mean rows for a KV head, from which a prefill counts as long.
const LONG_KEYS: usize = 4096;
const LONG_ROWS: usize = 2048;
/// The elements of the lossy prefill's copy of K, or of V.
const MOST_COPIED: usize = 1 << 28;
/// TMA takes a tile in at most eight boxes.
const LEAST_BOX_KEYS: usize = 16;
/// The rows of a warp, and the distances in its box of relative logits.
const WARP_ROWS: usize = 16;
const REL_WIDTH: usize = 136;

/// A build of one of the two prefill kernels.
#[derive(Clone, Copy)]
struct Prefill {
    head_sizes: (usize, usize),
    has_rel_logits: bool,
    is_lossy: bool,
    /// The blocks that share each copy of K and V.
    cluster: usize,
}

const LOSSY_PREFILL: Prefill = Prefill { is_lossy: true, ..Prefill::plain(128, 128) };

const LONG_PREFILL: Prefill = Prefill { cluster: 2, ..Prefill::plain(128, 128) };

const PREFILLS: [Prefill; 6] = [
    Prefill::plain(64, 64),
    Prefill::plain(128, 128),
    Prefill { has_rel_logits: true, ..Prefill::plain(128, 128) },
    Prefill::plain(256, 256),
    Prefill::plain(512, 512),
    Prefill::plain(576, 512),
];

impl Prefill {
    const fn plain(of_k: usize, of_v: usize) -> Self {
        let cluster = if of_v > 128 { 2 } else { 1 };
        Self { head_sizes: (of_k, of_v), has_rel_logits: false, is_lossy: false, cluster }
    }

    fn is_wide(self) -> bool {
        self.head_sizes.1 > 256
    }

    /// Those of a cluster.
    fn rows(self) -> usize {
        if self.is_wide() { PREFILL_ROWS } else { self.cluster * self.groups() * GROUP_ROWS }
    }

    /// The groups of warps that consume. The lossy build needs more of them to hide its long chains of arithmetic.
    fn groups(self) -> usize {
        if self.is_lossy { 3 } else { 2 }
    }

    /// The lossy build follows the default schedule. Relative logits need room too, and five tiles of 112 just cover a window of 512.
    fn keys(self) -> usize {
        match self {
            Self { is_lossy: true, .. } => 32,
            _ if self.head_sizes.1 > 128 => 64,
            Self { has_rel_logits: true, .. } => 112,
            _ => 128,
        }
    }

    fn kernel(self, dtype: DType) -> Kernel {
        let defines = vec![
            ("IS_BF16", usize::from(dtype == DType::BF16)),
            ("LOSSY", usize::from(self.is_lossy)),
            ("DK", self.head_sizes.0),
            ("DV", self.head_sizes.1),
            ("REL_LOGITS", usize::from(self.has_rel_logits)),
            ("REL_WIDTH", REL_WIDTH),
            ("BLOCK_KEYS", self.keys()),
            ("CLUSTER", self.cluster),
            ("GROUPS", self.groups()),
            ("SHARED_BYTES", SHARED_BYTES),
        ];
        let products = wgmma::declarations(dtype, &[self.keys(), self.head_sizes.1.min(256)])
            + &wgmma::by_rows(dtype, self.keys());
        let name = if self.is_wide() { "hopper_wide_prefill" } else { "hopper_prefill" };
        Kernel { name, args: Args::declaration() + &products, defines }
    }

    fn launch(
        self,
        planner: &Planner,
        problem: &Problem,
        args: Args,
        maps: Vec<TensorMap>,
    ) -> Result<Launch> {
        let tasks = args.tasks(problem);
        let args = Args { tasks: int(tasks)?, ..args };
        let kernel = self.kernel(problem.out_type());
        let launch = Launch::persistent(kernel, (tasks, self.cluster), planner.target, &args, maps);
        Ok(Launch { threads: (self.groups() + 1) * GROUP_THREADS, ..launch })
    }
}

fn copying_kernel(dtype: DType) -> Kernel {
    let defines = vec![
        ("IS_BF16", usize::from(dtype == DType::BF16)),
        ("LOSSY", 1),
        ("DK", LOSSY_PREFILL.head_sizes.0),
        ("BLOCK_KEYS", LOSSY_PREFILL.keys()),
    ];
    Kernel { name: "lossy_keys", args: Args::declaration(), defines }
}

pub fn kernels(dtype: DType) -> impl Iterator<Item = Kernel> {
    let builds = PREFILLS.into_iter().chain([LONG_PREFILL, LOSSY_PREFILL]);
    builds.map(move |build| build.kernel(dtype)).chain([copying_kernel(dtype)])
}

pub fn plan(
    planner: &Planner,
    problem: &Problem,
    head_sizes: (usize, usize),
    served: &Served,
) -> Result<Option<Vec<Launch>>> {
    let args = served.args;
    let has_rel_logits = problem.rel_logits.is_some();
    let is_built =
        |build: &Prefill| (build.head_sizes, build.has_rel_logits) == (head_sizes, has_rel_logits);
    let is_long = has_long_walks(problem, served);
    let build = [LONG_PREFILL].into_iter().filter(|_| is_long).chain(PREFILLS).find(is_built);
    let keys = build.map_or(LEAST_BOX_KEYS, Prefill::keys);
    // A box lies in one page.
    let divides = |size: &usize| {
        keys.is_multiple_of(*size) && (args.page_size as usize).is_multiple_of(*size)
    };
    let box_keys = (LEAST_BOX_KEYS..=keys).step_by(LEAST_BOX_KEYS).filter(divides).max();
    let maps = box_keys.and_then(|box_keys| {
        Some([
            keys_map(problem, args.k, problem.head_size, box_keys)?,
            keys_map(problem, args.v, problem.v_head_size, box_keys)?,
        ])
    });
    let rel_map = rel_logits_map(problem, &args);
    let needs = [
        needs_16_bits(problem),
        needs_no_additions(problem),
        (
            build.is_some(),
            "head sizes other than 192 and 128; past 64 and up to 128 for relative logits",
        ),
        needs_no_bias(problem, &args),
        (maps.is_some(), "some keys, in pages of a multiple of 16"),
        (
            rel_map.is_some() || !has_rel_logits,
            "relative logits in multiples of 16 bytes, for a group that is a power of two",
        ),
    ];
    let (true, Some(build), Some(box_keys), Some([k, v])) =
        (planner.takes_hopper("prefill", &needs)?, build, box_keys, maps)
    else {
        return Ok(None);
    };
    let args = Args { box_keys: int(box_keys)?, ..served.in_blocks_of(build.rows())? };
    let maps = if build.is_wide() { vec![k, v] } else { vec![k, v, rel_map.unwrap_or(k)] };
    Ok(Some(vec![build.launch(planner, problem, args, maps)?]))
}

/// Whether sharing K and V pays for tasks of twice the rows, which see more keys that are masked.
fn has_long_walks(problem: &Problem, served: &Served) -> bool {
    let rows = problem.tokens * problem.group();
    problem.group() >= 4
        && served.args.window_left as usize >= LONG_KEYS
        && served.keys >= LONG_KEYS
        && rows >= LONG_ROWS * served.count
}

/// By distance, head and token. A box has the rows of one warp.
fn rel_logits_map(problem: &Problem, args: &Args) -> Option<TensorMap> {
    let heads = problem.group().min(WARP_ROWS);
    let axes = [
        Axis { index: 1, size: problem.q_heads, in_box: heads },
        Axis { index: 0, size: problem.tokens, in_box: WARP_ROWS / heads },
    ];
    let map = TensorMap::new(args.rel_logits, 2, args.extent as usize, &axes)?;
    problem.group().is_power_of_two().then(|| map.with_unswizzled_rows(REL_WIDTH))
}

fn keys_map(problem: &Problem, keys: Tensor, width: usize, box_keys: usize) -> Option<TensorMap> {
    let (pages, tokens) = pages_and_tokens(problem);
    paged_map(keys, [pages, tokens, problem.kv_heads, width], box_keys)
}

/// K or V by dim, token, head and page.
fn paged_map(keys: Tensor, shape: [usize; 4], box_keys: usize) -> Option<TensorMap> {
    let [pages, tokens, heads, width] = shape;
    let axes = [(1, tokens, box_keys), (2, heads, 1), (0, pages, 1)];
    TensorMap::new(keys, 2, width, &axes.map(|(index, size, in_box)| Axis { index, size, in_box }))
}

/// The lossy prefill, after a launch that quantizes K and V for it. `args` are those of the kernel for every GPU.
pub fn plan_lossy(
    planner: &mut Planner,
    problem: &Problem,
    head_sizes: (usize, usize),
    args: Args,
) -> Result<Option<Vec<Launch>>> {
    let (build, settings, dtype) = (LOSSY_PREFILL, &problem.settings, problem.out_type());
    let keys = build.keys();
    // A replayed graph may bring longer sequences, so the copies have room for any that fits the inputs.
    let room = match (problem.pages, planner.call.inputs.get("block_table")) {
        (Some(pages), Some(table)) => pages.size * table.width(),
        _ => problem.k.shape()[0],
    };
    let shape = [
        problem.sequences.len(),
        room.next_multiple_of(keys),
        problem.kv_heads,
        build.head_sizes.0,
    ];
    let elements = shape.iter().fold(1, |count: usize, size| count.saturating_mul(*size));
    let rows = args.max_queries as usize * problem.group();
    let has_schedule = (settings.kv_tile, settings.kv_splits) == (keys, 1);
    let needs = [
        needs_no_bias(problem, &args),
        (head_sizes == build.head_sizes, "a head size past 64 and up to 128"),
        (problem.rel_logits.is_none(), "no relative logits"),
        (
            problem.q.dtype() == dtype && settings.q_qdq == Qdq::None,
            "a 16-bit Q that is not quantized",
        ),
        (!settings.skips(), "no skipping of tiles"),
        (has_schedule || !settings.follows_schedule(), "tiles of 32 keys, in one split"),
        (rows > 2 * PREFILL_ROWS, "more than 256 rows for a KV head"),
        ((1..=MOST_COPIED).contains(&elements), "some keys, whose copies take at most 1 GiB"),
    ];
    if !planner.takes_hopper("lossy prefill", &needs)? {
        return Ok(None);
    }
    let (k_copy, v_copy) = (planner.temporary(dtype, &shape)?, planner.temporary(dtype, &shape)?);
    let by_tiles = Args { k_copy, v_copy, row_blocks: 1, splits: int(shape[1] / keys)?, ..args };
    let copying = Launch::simple(copying_kernel(dtype), by_tiles.tasks(problem), 256, &by_tiles);

    let map = |copy| paged_map(copy, shape, keys).context("TMA cannot read the copies of K and V");
    let maps = vec![map(k_copy)?, map(v_copy)?, map(k_copy)?];
    let args = Args {
        block_rows: int(build.rows())?,
        row_blocks: int(rows.div_ceil(build.rows()))?,
        box_keys: int(keys)?,
        ..args
    };
    Ok(Some(vec![copying, build.launch(planner, problem, args, maps)?]))
}
