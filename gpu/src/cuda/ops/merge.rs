use anyhow::Result;
use kernproof_reference::Op;
use kernproof_reference::ops::LseBase;
use kernproof_reference::ops::merge::{MergeAttentionStates, Problem};

use super::{Implementation, Launch, Planner, int};
use crate::cuda::Kernel;
use crate::cuda::args::{Tensor, c_struct};
use crate::{strict_precision, unsupported};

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
    Kernel::new("merge", Args::declaration())
}

pub const MERGE_ATTENTION_STATES: Implementation = Implementation {
    op: MergeAttentionStates::NAME,
    plan,
    precision: strict_precision,
    kernels: |_| vec![kernel()],
};

fn plan(planner: &mut Planner) -> Result<Vec<Launch>> {
    let Problem { settings, last, parts, tokens, heads, head_size, .. } =
        planner.problem::<MergeAttentionStates>()?;
    if last.is_some() {
        unsupported!("the kernel takes all parts in one tensor");
    }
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
    let threads = 32 * shape[3].div_ceil(4 * 32).clamp(1, 4);
    Ok(Launch::simple(kernel(), shape[1] * shape[2], threads, &args).overlapping())
}
