use anyhow::Result;
use kernproof_reference::nvfp4::{BLOCK, UNIT_AMAX};
use kernproof_reference::ops::cache_write::{Problem, Side};

use super::{Launch, Planner, int};
use crate::cuda::Kernel;
use crate::cuda::args::{Tensor, c_struct};

c_struct!(Args {
    cache: Tensor,
    slot_mapping: Tensor,
    block_table: Tensor,
    seq_lens_k: Tensor,
    cu_seqlens_q: Tensor,
    page_size: i32,
    heads: i32,
    head_size: i32,
    /// The most V blocks that one sequence can finish; 0 for K.
    max_blocks: i32,
    global: f32,
    padding: i32,
});

pub fn kernel() -> Kernel {
    Kernel::new("cache_qdq", Args::declaration())
}

/// Follows the write of one side, if that is quantized.
pub fn launch(planner: &Planner, problem: &Problem, side: &Side) -> Result<Option<Launch>> {
    let Some(amax) = side.amax else { return Ok(None) };
    let mut blocks = side.new.shape()[0];
    let mut max_blocks = 0;
    if let Some(offsets) =
        planner.inputs.get("cu_seqlens_q").filter(|_| side.cache_name == "v_cache")
    {
        let offsets = offsets.to_vec();
        let longest =
            offsets.windows(2).map(|pair| (pair[1] - pair[0]) as usize).max().unwrap_or(0);
        max_blocks = longest.div_ceil(BLOCK);
        blocks = (offsets.len() - 1) * max_blocks;
    }
    let args = Args {
        cache: planner.cache(side.cache_name, problem.pages.layout),
        slot_mapping: planner.input("slot_mapping"),
        block_table: planner.input("block_table"),
        seq_lens_k: planner.input("seq_lens_k"),
        cu_seqlens_q: planner.input("cu_seqlens_q"),
        page_size: int(problem.pages.size)?,
        heads: int(problem.pages.heads)?,
        head_size: int(side.new.view.width())?,
        max_blocks: int(max_blocks)?,
        global: amax as f32 / UNIT_AMAX,
        padding: 0,
    };
    Ok(Some(Launch::simple(kernel(), blocks, 256, &args)))
}
