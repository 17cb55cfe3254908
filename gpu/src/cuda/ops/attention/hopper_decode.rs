//! The decode kernels for SM 9.0, and what each needs of a call.

use anyhow::Result;
use kernproof_reference::DType;
use kernproof_reference::ops::attention::Problem;

use super::tiling::splits_to_fill;
use super::{Args, Served, needs_16_bits, needs_no_additions, needs_no_bias, with_merge};
use crate::cuda::ops::hopper::{SHARED_BYTES, THREADS, stream};
use crate::cuda::ops::{Launch, Planner, int};
use crate::cuda::{Kernel, wgmma};

const DECODE_HEAD_SIZES: [usize; 2] = [64, 128];
const DECODE_ROWS: usize = 16;
/// The rows of a block of the latent kernel, and the most channels of its V.
const LATENT_ROWS: usize = 64;
const LATENT_VALUES: usize = 512;

fn decode_kernel(dtype: DType, head_size: usize) -> Kernel {
    let defines = vec![
        ("IS_BF16", usize::from(dtype == DType::BF16)),
        ("LOSSY", 0),
        ("DK", head_size),
        ("SHARED_BYTES", stream::SHARED_BYTES),
    ];
    Kernel { name: "hopper_decode", args: Args::declaration(), defines }
}

fn latent_kernel(dtype: DType) -> Kernel {
    let defines = vec![
        ("IS_BF16", usize::from(dtype == DType::BF16)),
        ("LOSSY", 0),
        ("SHARED_BYTES", SHARED_BYTES),
    ];
    let args = Args::declaration() + &wgmma::declarations(dtype, &[64, 256]);
    Kernel { name: "hopper_latent_decode", args, defines }
}

pub fn kernels(dtype: DType) -> impl Iterator<Item = Kernel> {
    let decodes = DECODE_HEAD_SIZES.map(|head_size| decode_kernel(dtype, head_size));
    decodes.into_iter().chain([latent_kernel(dtype)])
}

pub fn plan(
    planner: &mut Planner,
    problem: &Problem,
    served: &Served,
) -> Result<Option<Vec<Launch>>> {
    let args = served.args;
    let head_size = problem.head_size;
    if head_size > LATENT_VALUES {
        return plan_latent(planner, problem, served);
    }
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
    let args = Args {
        splits: int(splits_to_fill(room, blocks, served.keys))?,
        has_fast_memory: planner.target.device.contains("H200").into(),
        ..args
    };
    let kernel = decode_kernel(problem.out_type(), head_size);
    let launches = with_merge(planner, problem, args, |args| Launch {
        shared_bytes: stream::SHARED_BYTES,
        ..Launch::simple(kernel, args.tasks(problem) / stream::HEADS, stream::THREADS, args)
    });
    launches.map(Some)
}

fn plan_latent(
    planner: &mut Planner,
    problem: &Problem,
    served: &Served,
) -> Result<Option<Vec<Launch>>> {
    let [k, v] =
        [problem.k, problem.v].map(|it| (it.view.buffer, it.view.offset, &it.view.strides));
    let needs = [
        needs_16_bits(problem),
        needs_no_additions(problem),
        needs_no_bias(problem, &served.args),
        (problem.rel_logits.is_none(), "no relative logits"),
        (k == v, "a V that is the start of K"),
    ];
    if !planner.takes_hopper("latent decode", &needs)? {
        return Ok(None);
    }
    let args = served.in_blocks_of(LATENT_ROWS)?;
    let blocks = served.count * args.row_blocks as usize * problem.kv_heads;
    let splits = splits_to_fill(planner.target.multiprocessors, blocks, served.keys);
    let kernel = latent_kernel(problem.out_type());
    let launches =
        with_merge(planner, problem, Args { splits: int(splits)?, ..args }, |args| Launch {
            shared_bytes: SHARED_BYTES,
            ..Launch::simple(kernel, args.tasks(problem), THREADS, args)
        });
    launches.map(Some)
}
