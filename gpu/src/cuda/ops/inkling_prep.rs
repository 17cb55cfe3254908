use anyhow::Result;
use kernproof_reference::Op;
use kernproof_reference::ops::inkling_prep::InklingQkvPrep;

use super::{Implementation, Launch, Planner, int};
use crate::cuda::Kernel;
use crate::cuda::args::{Tensor, c_struct};
use crate::strict_precision;

c_struct!(Args {
    q: Tensor,
    k: Tensor,
    v: Tensor,
    r: Tensor,
    k_conv_weight: Tensor,
    v_conv_weight: Tensor,
    k_conv_state: Tensor,
    v_conv_state: Tensor,
    q_norm_weight: Tensor,
    k_norm_weight: Tensor,
    rel_proj: Tensor,
    cu_seqlens_q: Tensor,
    start_pos: Tensor,
    q_out: Tensor,
    k_out: Tensor,
    v_out: Tensor,
    rel_logits: Tensor,
    sequences: i32,
    q_heads: i32,
    kv_heads: i32,
    head_size: i32,
    rank: i32,
    extent: i32,
    taps: i32,
    eps: f32,
    alpha: f32,
    /// Infinite where the scaling is off.
    n_floor: f32,
});

pub fn kernel() -> Kernel {
    Kernel::new("inkling_prep", Args::declaration())
}

pub const INKLING_QKV_PREP: Implementation = Implementation {
    op: InklingQkvPrep::NAME,
    plan,
    precision: strict_precision,
    kernels: |_| vec![kernel()],
};

fn plan(planner: &mut Planner) -> Result<Vec<Launch>> {
    let problem = planner.problem::<InklingQkvPrep>()?;
    problem.start_pos.iter().try_for_each(|start| int(*start).map(drop))?;
    let args = Args {
        q: planner.input("q"),
        k: planner.input("k"),
        v: planner.input("v"),
        r: planner.input("r"),
        k_conv_weight: planner.input("k_conv_weight"),
        v_conv_weight: planner.input("v_conv_weight"),
        k_conv_state: planner.input("k_conv_state"),
        v_conv_state: planner.input("v_conv_state"),
        q_norm_weight: planner.input("q_norm_weight"),
        k_norm_weight: planner.input("k_norm_weight"),
        rel_proj: planner.input("rel_proj"),
        cu_seqlens_q: planner.input("cu_seqlens_q"),
        start_pos: planner.input("start_pos"),
        q_out: planner.output("q")?,
        k_out: planner.output("k")?,
        v_out: planner.output("v")?,
        rel_logits: planner.output("rel_logits")?,
        sequences: int(problem.sequences.len())?,
        q_heads: int(problem.q_heads)?,
        kv_heads: int(problem.kv_heads)?,
        head_size: int(problem.head_size)?,
        rank: int(problem.rank)?,
        extent: int(problem.extent)?,
        taps: int(problem.taps)?,
        eps: problem.settings.eps as f32,
        alpha: problem.settings.log_scaling_alpha as f32,
        n_floor: problem.settings.log_scaling_n_floor.map_or(f32::INFINITY, |floor| floor as f32),
    };
    Ok(vec![Launch::simple(kernel(), problem.tokens, 256, &args)])
}
