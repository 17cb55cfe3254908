use anyhow::Result;
use kernproof_reference::Op;
use kernproof_reference::ops::sparse::pool::{Problem, Rounding, SoftmaxPool};

use super::{Implementation, Launch, Planner, int};
use crate::cuda::Kernel;
use crate::cuda::args::{Tensor, c_struct};
use crate::{strict_precision, unsupported};

const MAX_WIDTH: usize = 2048;

c_struct!(Args {
    values: Tensor,
    gates: Tensor,
    state_values: Tensor,
    state_gates: Tensor,
    bias: Tensor,
    norm_weight: Tensor,
    rope_cos: Tensor,
    rope_sin: Tensor,
    out: Tensor,
    ratio: i32,
    /// The groups that each result draws on.
    span: i32,
    width: i32,
    rope_pairs: i32,
    start_pos: i32,
    rounds_terms: i32,
    rounds_sum: i32,
    eps: f32,
});

mod state {
    use super::{Tensor, c_struct};

    c_struct!(Args {
        fresh: Tensor,
        ring: Tensor,
        tokens: i32,
        channels: i32,
        first_position: i32,
        ring_rows: i32
    });
}

fn pool_kernel() -> Kernel {
    Kernel { name: "pool", args: Args::declaration(), defines: vec![("MAX_WIDTH", MAX_WIDTH)] }
}

fn state_kernel() -> Kernel {
    Kernel::new("pool_state", state::Args::declaration())
}

pub fn kernels() -> Vec<Kernel> {
    vec![pool_kernel(), state_kernel()]
}

pub const SOFTMAX_POOL: Implementation = Implementation {
    op: SoftmaxPool::NAME,
    plan,
    precision: strict_precision,
    kernels: |_| kernels(),
};

fn plan(planner: &mut Planner) -> Result<Vec<Launch>> {
    let problem = &planner.problem::<SoftmaxPool>()?;
    let mut launches = vec![launch(planner, problem, planner.output("out")?)?];
    let kept = problem.kept();
    for (stream, ring) in problem.states() {
        let args = state::Args {
            fresh: planner.tensor(stream.new.view).skip(kept.start - problem.tokens().start),
            ring: planner.tensor(ring.view),
            tokens: int(kept.len())?,
            channels: int(ring.view.width())?,
            first_position: int(kept.start)?,
            ring_rows: int(ring.shape()[0])?,
        };
        launches.push(Launch::per_element(state_kernel(), kept.len() * ring.view.width(), &args));
    }
    Ok(launches)
}

pub fn launch(planner: &Planner, problem: &Problem, out: Tensor) -> Result<Launch> {
    let settings = &problem.settings;
    let width = problem.width;
    if width > MAX_WIDTH {
        unsupported!("a pooled row has {width} channels, past the kernel's limit of {MAX_WIDTH}");
    }
    int(problem.tokens().end)?;
    let args = Args {
        values: planner.input(problem.values.name),
        gates: planner.input("gates"),
        state_values: planner.input("state_values"),
        state_gates: planner.input("state_gates"),
        bias: planner.input("bias"),
        norm_weight: planner.input("norm_weight"),
        rope_cos: planner.input("rope_cos"),
        rope_sin: planner.input("rope_sin"),
        out,
        ratio: int(problem.ratio)?,
        span: int(settings.span())?,
        width: int(width)?,
        rope_pairs: int(problem.rope.map_or(0, |[cos, _]| cos.view.width()))?,
        start_pos: int(settings.start_pos)?,
        rounds_terms: (settings.rounding == Rounding::Bf16Terms).into(),
        rounds_sum: (settings.rounding != Rounding::None).into(),
        eps: settings.norm_eps as f32,
    };
    Ok(Launch::simple(
        pool_kernel(),
        problem.groups().len(),
        width.next_multiple_of(32).min(512),
        &args,
    ))
}
