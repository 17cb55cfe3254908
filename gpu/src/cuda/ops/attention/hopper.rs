//! The attention kernels for SM 9.0, and what each needs of a call.

use anyhow::Result;
use kernproof_reference::DType;
use kernproof_reference::ops::attention::Problem;

use super::tiling::splits_to_fill;
use super::{Args, Served, with_merge};
use crate::cuda::args::Tensor;
use crate::cuda::ops::hopper::{SHARED_BYTES, stream};
use crate::cuda::ops::{Launch, Planner, int};
use crate::cuda::tensor_map::{Axis, TensorMap};
use crate::cuda::{Kernel, wgmma};

const DECODE_HEAD_SIZES: [usize; 2] = [64, 128];
const DECODE_ROWS: usize = 16;
/// The rows of one block, or of the two in a wide cluster.
const PREFILL_ROWS: usize = 128;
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
}

const PREFILLS: [Prefill; 5] = [
    Prefill { head_sizes: (64, 64), has_rel_logits: false },
    Prefill { head_sizes: (128, 128), has_rel_logits: false },
    Prefill { head_sizes: (128, 128), has_rel_logits: true },
    Prefill { head_sizes: (512, 512), has_rel_logits: false },
    Prefill { head_sizes: (576, 512), has_rel_logits: false },
];

impl Prefill {
    fn is_wide(self) -> bool {
        self.head_sizes.1 > 128
    }

    fn cluster(self) -> usize {
        if self.is_wide() { 2 } else { 1 }
    }

    /// Relative logits need room too, and five tiles of 112 just cover a window of 512.
    fn keys(self) -> usize {
        match self {
            _ if self.is_wide() => 64,
            Self { has_rel_logits: true, .. } => 112,
            _ => 128,
        }
    }

    fn kernel(self, dtype: DType) -> Kernel {
        let defines = vec![
            ("IS_BF16", usize::from(dtype == DType::BF16)),
            ("LOSSY", 0),
            ("DK", self.head_sizes.0),
            ("DV", self.head_sizes.1),
            ("REL_LOGITS", usize::from(self.has_rel_logits)),
            ("REL_WIDTH", REL_WIDTH),
            ("BLOCK_KEYS", self.keys()),
            ("CLUSTER", self.cluster()),
            ("SHARED_BYTES", SHARED_BYTES),
        ];
        let products = wgmma::declarations(dtype, &[self.keys(), self.head_sizes.1.min(256)]);
        let name = if self.is_wide() { "hopper_wide_prefill" } else { "hopper_prefill" };
        Kernel { name, args: Args::declaration() + &products, defines }
    }
}

fn decode_kernel(dtype: DType, head_size: usize) -> Kernel {
    let defines = vec![
        ("IS_BF16", usize::from(dtype == DType::BF16)),
        ("LOSSY", 0),
        ("DK", head_size),
        ("SHARED_BYTES", stream::SHARED_BYTES),
    ];
    Kernel { name: "hopper_decode", args: Args::declaration(), defines }
}

pub fn kernels(dtype: DType) -> impl Iterator<Item = Kernel> {
    let decodes = DECODE_HEAD_SIZES.map(|head_size| decode_kernel(dtype, head_size));
    PREFILLS.map(|build| build.kernel(dtype)).into_iter().chain(decodes)
}

fn needs_16_bits(problem: &Problem) -> (bool, &'static str) {
    let operands = [problem.q, problem.k, problem.v];
    (operands.iter().all(|operand| !operand.dtype().is_fp8()), "16-bit operands")
}

fn needs_no_additions(problem: &Problem) -> (bool, &'static str) {
    (!problem.has_additions(), "no mask, spans, chunks or descales")
}

pub fn prefill(
    planner: &Planner,
    problem: &Problem,
    head_sizes: (usize, usize),
    served: &Served,
) -> Result<Option<Vec<Launch>>> {
    let args = served.args;
    let has_rel_logits = problem.rel_logits.is_some();
    let is_built =
        |build: &Prefill| (build.head_sizes, build.has_rel_logits) == (head_sizes, has_rel_logits);
    let build = PREFILLS.into_iter().find(is_built);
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
    let is_unbiased = args.softcap == 0.0 && problem.alibi_slopes.is_none() && args.scale > 0.0;
    let needs = [
        needs_16_bits(problem),
        needs_no_additions(problem),
        (
            build.is_some(),
            "a head size up to 128 or past 256; past 64 and up to 128 for relative logits",
        ),
        (is_unbiased, "a positive scale, and neither a soft cap nor ALiBi"),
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
    let args = served.in_blocks_of(PREFILL_ROWS)?;
    let tasks = args.tasks(problem);
    let args = Args { tasks: int(tasks)?, box_keys: int(box_keys)?, ..args };
    let kernel = build.kernel(problem.out_type());
    let maps = if build.is_wide() { vec![k, v] } else { vec![k, v, rel_map.unwrap_or(k)] };
    Ok(Some(vec![Launch::persistent(
        kernel,
        (tasks, build.cluster()),
        planner.target,
        &args,
        maps,
    )]))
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

/// K or V by dim, token, head and page.
fn keys_map(problem: &Problem, keys: Tensor, width: usize, box_keys: usize) -> Option<TensorMap> {
    let outer = problem.k.shape()[0];
    let (pages, tokens) = problem.pages.map_or((1, outer), |pages| (outer, pages.size));
    let axes = [(1, tokens, box_keys), (2, problem.kv_heads, 1), (0, pages, 1)];
    TensorMap::new(keys, 2, width, &axes.map(|(index, size, in_box)| Axis { index, size, in_box }))
}

pub fn decode(
    planner: &mut Planner,
    problem: &Problem,
    served: &Served,
) -> Result<Option<Vec<Launch>>> {
    let args = served.args;
    let head_size = problem.head_size;
    let is_built = head_size == problem.v_head_size && DECODE_HEAD_SIZES.contains(&head_size);
    let are_adjacent =
        [args.k, args.v].iter().all(|keys| keys.byte_strides[2] == 2 * head_size as i64);
    let needs = [
        needs_16_bits(problem),
        needs_no_additions(problem),
        (is_built, "head size 64 or 128"),
        (
            are_adjacent && problem.kv_heads.is_multiple_of(stream::HEADS),
            "KV heads side by side, in fours",
        ),
    ];
    if !planner.takes_hopper("decode", &needs)? {
        return Ok(None);
    }
    let args = served.in_blocks_of(DECODE_ROWS)?;
    let blocks = served.count * args.row_blocks as usize * problem.kv_heads / stream::HEADS;
    let room = stream::RESIDENT * planner.target.multiprocessors;
    let args = Args { splits: int(splits_to_fill(room, blocks, served.keys))?, ..args };
    let kernel = decode_kernel(problem.out_type(), head_size);
    let launches = with_merge(planner, problem, args, |args| Launch {
        shared_bytes: stream::SHARED_BYTES,
        ..Launch::simple(kernel, args.tasks(problem) / stream::HEADS, stream::THREADS, args)
    });
    launches.map(Some)
}
