//! Chooses experts for tokens, and sorts the choices by expert.

use anyhow::Result;
use kernproof_reference::Op;
use kernproof_reference::ops::moe::align::MoeAlign;
use kernproof_reference::ops::moe::groups::MAX_GROUPS;
use kernproof_reference::ops::moe::route::MoeRoute;

use super::{Implementation, Launch, Planner, int};
use crate::cuda::Kernel;
use crate::cuda::args::{Tensor, c_struct};
use crate::{strict_precision, unsupported};

/// Each takes a word of shared memory.
const MAX_EXPERTS: usize = 16_384;

c_struct!(Args {
    logits: Tensor,
    bias: Tensor,
    expert_scale: Tensor,
    hash_table: Tensor,
    token_ids: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    expert_map: Tensor,
    sorted_ids: Tensor,
    expert_ids: Tensor,
    num_padded: Tensor,
    experts: i32,
    top_k: i32,
    scoring: i32,
    renormalizes: i32,
    routed_scale: f32,
    slots: i32,
    block_size: i32,
    room: i32,
    group_size: i32,
    kept_groups: i32,
    /// The keys that make up a group's merit.
    counted_keys: i32,
    shared_experts: i32,
});

pub fn kernels() -> Vec<Kernel> {
    ["moe_route", "moe_align"].map(|name| Kernel::new(name, Args::declaration())).into()
}

fn launch(name: &'static str, blocks: usize, threads: usize, args: &Args) -> Result<Launch> {
    if args.experts as usize > MAX_EXPERTS {
        unsupported!("{} experts are past the kernels' limit of {MAX_EXPERTS}", args.experts);
    }
    let launch = Launch::simple(Kernel::new(name, Args::declaration()), blocks, threads, args);
    Ok(Launch { shared_bytes: 4 * (args.experts as usize + MAX_GROUPS), ..launch })
}

pub const MOE_ROUTE: Implementation = Implementation {
    op: MoeRoute::NAME,
    plan: route,
    precision: strict_precision,
    kernels: |_| kernels(),
};

fn route(planner: &mut Planner) -> Result<Vec<Launch>> {
    let problem = planner.problem::<MoeRoute>()?;
    let args = Args {
        logits: planner.input("logits"),
        bias: planner.input("bias"),
        topk_ids: planner.output("topk_ids")?,
        topk_weights: planner.output("topk_weights")?,
        experts: int(problem.experts)?,
        top_k: int(problem.top_k)?,
        scoring: problem.settings.scoring as i32,
        shared_experts: int(problem.settings.num_shared)?,
        expert_scale: planner.input("expert_scale"),
        hash_table: planner.input("hash_table"),
        token_ids: planner.input("token_ids"),
        renormalizes: problem.settings.renormalize.into(),
        routed_scale: problem.settings.routed_scale as f32,
        group_size: int(problem.groups.size)?,
        kept_groups: int(problem.groups.kept)?,
        counted_keys: int(problem.groups.counted)?,
        ..Args::default()
    };
    Ok(vec![launch("moe_route", problem.tokens, 32, &args)?])
}

pub const MOE_ALIGN: Implementation = Implementation {
    op: MoeAlign::NAME,
    plan: align,
    precision: strict_precision,
    kernels: |_| kernels(),
};

fn align(planner: &mut Planner) -> Result<Vec<Launch>> {
    let problem = planner.problem::<MoeAlign>()?;
    let args = Args {
        topk_ids: planner.input("topk_ids"),
        expert_map: planner.input("expert_map"),
        sorted_ids: planner.output("sorted_ids")?,
        expert_ids: planner.output("expert_ids")?,
        num_padded: planner.output("num_padded")?,
        experts: int(problem.experts)?,
        top_k: int(problem.topk_ids.view.width())?,
        slots: int(problem.topk_ids.view.count())?,
        block_size: int(problem.block_size)?,
        room: int(problem.room)?,
        ..Args::default()
    };
    Ok(vec![align_launch(&args)?])
}

pub fn align_launch(args: &Args) -> Result<Launch> {
    let threads = (args.slots as usize / 8).next_multiple_of(32).clamp(256, 1024);
    Ok(launch("moe_align", args.experts as usize + 1, threads, args)?.overlapping())
}
