use anyhow::Result;
use kernproof_reference::ops::LseBase;
use kernproof_reference::ops::merge::Problem;

use super::{Launch, Planner, int};
use crate::cuda::Kernel;
use crate::cuda::args::{Tensor, c_struct};

c_struct!(Args {
    outs: Tensor,
    lses: Tensor,
    out: Tensor,
    lse: Tensor,
    /// This and the next two are set only for the splits of a decode.
    cu_seqlens_q: Tensor,
    q_tokens: i32,
    max_queries: i32,
    parts: i32,
    heads: i32,
    head_size: i32,
    lse_to_log2: f32,
});

pub fn kernel() -> Kernel {
    Kernel::plain("merge", Args::declaration())
}

pub fn plan(planner: &Planner) -> Result<Vec<Launch>> {
    let Problem { settings, parts, tokens, heads, head_size, .. } =
        Problem::bind(&planner.call.params, &planner.inputs)?;
    let args = Args {
        outs: planner.input("outs"),
        lses: planner.input("lses"),
        out: planner.output("out")?,
        ..Args::default()
    };
    Ok(vec![launch(planner, args, [parts, tokens, heads, head_size], settings.lse_base)?])
}

/// Merges parts of this shape into their `out` and the call's `lse`.
pub fn launch(planner: &Planner, parts: Args, shape: [usize; 4], base: LseBase) -> Result<Launch> {
    let args = Args {
        lse: planner.output("lse")?,
        parts: int(shape[0])?,
        heads: int(shape[2])?,
        head_size: int(shape[3])?,
        lse_to_log2: (base.ln() / std::f64::consts::LN_2) as f32,
        ..parts
    };
    Ok(Launch::simple(kernel(), shape[1] * shape[2], 128, &args).overlapping())
}
