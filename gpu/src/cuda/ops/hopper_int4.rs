//! The product of many tokens with INT4 weights on SM 9.0.

use anyhow::Result;
use kernproof_reference::DType;

use super::weights::{self, Args};
use super::{Launch, Planner, hopper, int};
use crate::cuda::tensor_map::{Axis, TensorMap};
use crate::cuda::{Kernel, Target, wgmma};

const TILE_TOKENS: [usize; 2] = [32, 64];
const TILE_ROWS: usize = 128;
/// One more warp than usual drives TMA, while four fetch scales.
const THREADS: usize = hopper::THREADS + 32;

fn kernel(dtype: DType, tile_tokens: usize) -> Kernel {
    let defines = vec![
        ("IS_BF16", usize::from(dtype == DType::BF16)),
        ("TILE_M", tile_tokens),
        ("SHARED_BYTES", hopper::SHARED_BYTES),
    ];
    let args = weights::declarations() + &wgmma::by_rows(dtype, tile_tokens);
    Kernel { name: "hopper_int4_gemm", args, defines }
}

pub fn kernels(target: &Target) -> impl Iterator<Item = Kernel> {
    let dtypes = [DType::BF16, DType::F16].into_iter().filter(|_| target.is_hopper());
    dtypes.flat_map(|dtype| TILE_TOKENS.map(|tokens| kernel(dtype, tokens)))
}

/// `args` are those of a dense layer that the INT4 kernel for every GPU would serve.
pub fn plan(planner: &Planner, dtype: DType, args: &Args) -> Result<Option<Launch>> {
    let [tokens, rows, depth] = [args.slots, args.w.rows, args.w.depth].map(|size| size as usize);
    let tile_tokens = TILE_TOKENS[usize::from(tokens > TILE_TOKENS[0])];
    let maps = [
        TensorMap::new(args.a, 2, depth, &[Axis { index: 0, size: tokens, in_box: tile_tokens }]),
        TensorMap::new(
            args.w.codes.tensor,
            1,
            depth / 2,
            &[Axis { index: 1, size: rows, in_box: TILE_ROWS }],
        ),
    ];
    // With less, the other kernel's smaller tiles keep more multiprocessors busy.
    let work = tokens.div_ceil(weights::TILE_TOKENS) * rows;
    let needs = [
        (tokens > weights::TILE_TOKENS, "more than 16 tokens"),
        (work >= TILE_ROWS * planner.target.multiprocessors, "enough work to fill the GPU"),
        (planner.call.output("y")?.dtype == dtype, "an output in the type of the tokens"),
        (maps.iter().all(Option::is_some), "rows in multiples of 16 bytes"),
    ];
    let (true, [Some(a), Some(w)]) = (planner.takes_hopper("INT4", &needs)?, maps) else {
        return Ok(None);
    };
    let tasks = tokens.div_ceil(tile_tokens) * rows.div_ceil(TILE_ROWS);
    int(tasks)?;
    let kernel = kernel(dtype, tile_tokens);
    let launch = Launch::persistent(kernel, (tasks, 1), planner.target, args, vec![a, w]);
    Ok(Some(Launch { threads: THREADS, ..launch }))
}
