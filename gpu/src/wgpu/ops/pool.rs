//! `softmax_pool`.

use anyhow::Result;
use kernproof_reference::ops::sparse::pool::{Problem, Rounding, SoftmaxPool, Stream};
use kernproof_reference::{DType, Op};

use super::{Implementation, Planner, inkling_prep, shader_precision};
use crate::wgpu::args::{Tensor, args};

pub const SOFTMAX_POOL: Implementation =
    Implementation { op: SoftmaxPool::NAME, plan, precision: shader_precision };

fn plan(planner: &mut Planner) -> Result<()> {
    let problem = &planner.problem::<SoftmaxPool>()?;
    pool(planner, problem, &planner.output("out")?);
    for (stream, ring) in problem.states() {
        let tokens = planner.tensor(stream.new);
        let ring = planner.tensor(ring);
        let kept = problem.kept();
        let turn = kept.start.next_multiple_of(ring.shape[0]).min(kept.end);
        for run in [kept.start..turn, turn..kept.end] {
            let from = tokens.clone().rows(run.start - problem.tokens().start, run.len());
            planner.copy(&from, &ring.clone().rows(run.start % ring.shape[0], run.len()));
        }
    }
    Ok(())
}

pub fn pool(planner: &mut Planner, problem: &Problem, out: &Tensor) {
    let Problem { ref settings, ratio, width, norm_weight, rope, .. } = *problem;
    let is_final = norm_weight.is_none() && rope.is_none();
    let sums = if is_final { out.clone() } else { planner.temporary(DType::F32, &out.shape) };
    let tensor = |tensor| planner.tensor(tensor);
    let stream = |stream: Stream| {
        let state = stream.state.map(|state| planner.tensor(state));
        args! { tokens: planner.tensor(stream.new), state }
    };
    let format = |rounds: bool| if rounds { DType::BF16 } else { DType::F32 };
    let pooling = args! {
        ratio, width,
        values: stream(problem.values),
        gates: problem.gates.map(stream),
        bias: problem.bias.map(tensor),
        out: sums.clone(),
        term_format: format(settings.rounding == Rounding::Bf16Terms),
        sum_format: format(settings.rounding != Rounding::None),
        start_pos: settings.start_pos,
        span: settings.span(),
    };
    let finishing = args! {
        weight: norm_weight.map(tensor),
        cosines: rope.map(|[cosines, _]| tensor(cosines)),
        sines: rope.map(|[_, sines]| tensor(sines)),
        pairs: rope.map(|[cosines, _]| cosines.view.width()),
        eps: settings.norm_eps,
    };
    planner.items("pool", out.count(), pooling);
    if !is_final {
        inkling_prep::normalise(planner, sums.repeated(1), out.clone().repeated(1), finishing);
    }
}
