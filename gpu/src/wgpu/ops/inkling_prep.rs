//! `inkling_qkv_prep`, with f32 between its steps.

use anyhow::Result;
use kernproof_reference::ops::inkling_prep::{Convolved, InklingQkvPrep, Problem};
use kernproof_reference::{DType, Op};

use super::{Implementation, Planner, linear, shader_precision};
use crate::wgpu::args::{MAX_COUNT, Tensor, Value, args};

pub const INKLING_QKV_PREP: Implementation =
    Implementation { op: InklingQkvPrep::NAME, plan, precision: shader_precision };

fn plan(planner: &mut Planner) -> Result<()> {
    let problem = &planner.problem::<InklingQkvPrep>()?;
    let Problem { ref settings, tokens, q_heads, kv_heads, head_size, taps, .. } = *problem;
    if let Some(start) = problem.start_pos.iter().find(|start| **start > MAX_COUNT) {
        crate::unsupported!("a `start_pos` of {start} is past the kernels' limit of 2^30");
    }
    let sequences = problem.sequences.iter().enumerate();
    let places = sequences.flat_map(|(number, rows)| (0..rows.len()).map(move |at| [number, at]));
    let places = planner.table(&Vec::from_iter(places));
    let positions = args! { places, start_pos: planner.input("start_pos") };

    let tau = settings.log_scaling_n_floor.map(|floor| {
        let tau = planner.temporary(DType::F32, &[tokens]);
        let args = args! { tau, floor, alpha: settings.log_scaling_alpha };
        planner.items("inkling_tau", tokens, args.and(positions.clone()));
        tau
    });

    let k = planner.temporary(DType::F32, &[tokens, kv_heads, head_size]);
    for (side, out) in [(problem.k, k.clone()), (problem.v, planner.output("v")?)] {
        let Convolved { raw, weight, state, .. } = side;
        let args = args! {
            out, taps,
            raw: planner.tensor(raw),
            weight: planner.tensor(weight),
            state: state.map(|state| planner.tensor(state)),
            channels: kv_heads * head_size,
            width: head_size,
        };
        planner.items("inkling_convolve", out.count(), args.and(positions.clone()));
    }

    let q = (planner.tensor(problem.q), "q", problem.q_norm_weight, tau.clone());
    for (x, name, weight, factors) in [q, (k, "k", problem.k_norm_weight, None)] {
        let args = args! { weight: planner.tensor(weight), factors, eps: settings.eps };
        normalise(planner, x, planner.output(name)?, args);
    }

    let args = args! {
        a: planner.tensor(problem.r),
        factors: tau,
        y: planner.output("rel_logits")?,
        sum_format: DType::F32,
        slots: tokens * q_heads,
        choices: q_heads,
    };
    let projection = planner.tensor(problem.rel_proj).swapped(0, 1).repeated(0);
    linear::multiply(planner, projection, DType::F32, tokens * q_heads, args);
    Ok(())
}

/// `x` and `out` are by token and head. `args` says which steps of `rms_norm.wgsl` there are.
pub fn normalise(planner: &mut Planner, x: Tensor, out: Tensor, args: Value) {
    let tokens = x.shape[0];
    let heads = x.shape[1];
    let width = x.shape[2];
    planner.groups(
        "rms_norm",
        tokens * heads,
        256 * width,
        args! { x, out, heads, width }.and(args),
    );
}
