//! The decode kernels for SM 9.0, and what each needs of a call.

use anyhow::Result;
use kernproof_reference::DType;
use kernproof_reference::ops::attention::Problem;

use super::tiling::splits_to_fill;
use super::{
    Args, Served, needs_16_bits, needs_no_additions, needs_no_bias, pages_and_tokens, with_merge,
};
use crate::cuda::args::Tensor;
use crate::cuda::ops::hopper::{SHARED_BYTES, Stream, THREADS};
use crate::cuda::ops::{Launch, Planner, int};
use crate::cuda::tensor_map::{Axis, TensorMap};
use crate::cuda::{Kernel, wgmma};

/// The head size, and the KV heads of a block. A call takes the first build that fits, since longer
/// runs of memory are read faster.
const DECODES: [(usize, Stream); 3] =
    [(128, Stream { heads: 8 }), (128, Stream { heads: 4 }), (64, Stream { heads: 4 })];
const DECODE_ROWS: usize = 16;
/// The dims in a line of 128 bytes.
const LINE_DIMS: usize = 64;
/// The rows of a block of the latent kernel, and the most channels of its V.
const LATENT_ROWS: usize = 64;
const LATENT_VALUES: usize = 512;

fn decode_kernel(dtype: DType, head_size: usize, stream: Stream) -> Kernel {
    let own = [("IS_BF16", usize::from(dtype == DType::BF16)), ("LOSSY", 0), ("DK", head_size)];
    let defines = [&own[..], &stream.defines()].concat();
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
    let decodes = DECODES.map(|(head_size, stream)| decode_kernel(dtype, head_size, stream));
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
    let mut streams =
        DECODES.iter().filter(|(size, _)| *size == head_size).map(|(_, stream)| *stream).peekable();
    let is_built = head_size == problem.v_head_size && streams.peek().is_some();
    let fitting =
        streams.find(|stream| problem.kv_heads.is_multiple_of(stream.heads)).and_then(|stream| {
            let map = |keys| heads_map(problem, keys, stream);
            Some((stream, vec![map(args.k)?, map(args.v)?]))
        });
    let needs = [
        needs_16_bits(problem),
        needs_no_additions(problem),
        (is_built, "head size 64 or 128"),
        (fitting.is_some() || !is_built, "KV heads side by side, in fours"),
    ];
    let (true, Some((stream, maps))) = (planner.takes_hopper("decode", &needs)?, fitting) else {
        return Ok(None);
    };
    let args = served.in_blocks_of(DECODE_ROWS)?;
    let heads = served.count * args.row_blocks as usize * problem.kv_heads;
    let room = Stream::RESIDENT_HEADS * planner.target.multiprocessors;
    let args = Args { splits: int(splits_to_fill(room, heads, served.keys))?, ..args };
    let kernel = decode_kernel(problem.out_type(), head_size, stream);
    let launches = with_merge(planner, problem, args, |args| Launch {
        shared_bytes: stream.shared_bytes(),
        maps,
        ..Launch::simple(kernel, args.tasks(problem) / stream.heads, stream.threads(), args)
    });
    launches.map(Some)
}

/// K or V by dim, line of a token's heads, token and page. A box has the heads of one block.
/// `None` if the heads do not lie side by side.
fn heads_map(problem: &Problem, keys: Tensor, stream: Stream) -> Option<TensorMap> {
    let [page, token, head, dim] = keys.byte_strides;
    let (pages, tokens) = pages_and_tokens(problem);
    let lines = problem.head_size / LINE_DIMS;
    let by_lines = Tensor { byte_strides: [page, token, 2 * LINE_DIMS as i64, dim], ..keys };
    let axes = [(2, problem.kv_heads * lines, stream.heads * lines), (1, tokens, 1), (0, pages, 1)];
    let axes = axes.map(|(index, size, in_box)| Axis { index, size, in_box });
    let are_adjacent = head == 2 * problem.head_size as i64;
    TensorMap::new(by_lines, 2, LINE_DIMS, &axes)
        .filter(|_| are_adjacent)
        .map(TensorMap::without_promotion)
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
