use anyhow::Result;
use kernproof_reference::Op;
use kernproof_reference::ops::rms_norm::{GateActivation, GateOrder, RmsNorm};

use super::rows::{self, Build};
use super::{Implementation, Launch, Planner, int};
use crate::cuda::args::{Ending, Tensor, c_struct};
use crate::strict_precision;

c_struct!(Args {
    /// All by token and head.
    x: Tensor,
    weight: Tensor,
    residual: Tensor,
    new_residual: Tensor,
    gate: Tensor,
    ending: Ending,
    heads: i32,
    width: i32,
    gate_is_before: i32,
    gate_is_silu: i32,
    eps: f32,
    weight_offset: f32,
});

pub const RMS_NORM: Implementation = Implementation {
    op: RmsNorm::NAME,
    plan,
    precision: strict_precision,
    kernels: |_| Build::all("rms_norm", &Args::declaration()),
};

fn plan(planner: &mut Planner) -> Result<Vec<Launch>> {
    let problem = planner.problem::<RmsNorm>()?;
    if problem.is_layer_norm() {
        crate::unsupported!("the kernel has neither `center` nor `bias`");
    }
    let (settings, width) = (&problem.settings, problem.width);
    let [weight, residual, gate] =
        [problem.weight, problem.residual, problem.gate].map(|tensor| Some(tensor?.view));
    let new_residual = planner.call.outputs.get("residual");
    let views = Vec::from_iter(
        [Some(problem.x.view), weight, residual, new_residual, gate].into_iter().flatten(),
    );
    let end = planner.end_rows(&problem.ending, &views, width)?;

    let by_head = |view: Option<_>| view.map(|view| planner.by_head(view)).unwrap_or_default();
    let weight = match weight.is_some_and(|weight| weight.shape.len() == 2) {
        true => planner.input("weight").broadcast(),
        false => planner.input("weight").broadcast().broadcast(),
    };
    let args = Args {
        x: planner.by_head(problem.x.view),
        weight,
        residual: by_head(residual),
        new_residual: by_head(new_residual),
        gate: by_head(gate),
        ending: end.ending,
        heads: int(problem.heads)?,
        width: int(width)?,
        gate_is_before: (settings.gate_order == GateOrder::Before).into(),
        gate_is_silu: (settings.gate_activation == GateActivation::Silu).into(),
        eps: settings.eps as f32,
        weight_offset: settings.weight_offset as f32,
    };
    let kernel = end.build.kernel("rms_norm", Args::declaration());
    let launch = Launch {
        shared_bytes: planner.room_for_row(width)?,
        ..Launch::simple(kernel, problem.x.view.rows(), rows::threads(width), &args)
    };
    Ok(std::iter::once(launch).chain(end.then).collect())
}
