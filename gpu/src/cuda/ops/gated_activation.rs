use anyhow::Result;
use kernproof_reference::Op;
use kernproof_reference::ops::gated_activation::{GatedActivation, Layout};

use super::rows::{self, Build};
use super::{Implementation, Launch, Planner, int};
use crate::cuda::args::{Ending, Tensor, c_struct};
use crate::strict_precision;

c_struct!(Args {
    x: Tensor,
    ending: Ending,
    width: i32,
    activation: i32,
    interleaved: i32,
    limit: f32,
    alpha: f32,
    up_offset: f32,
});

pub const GATED_ACTIVATION: Implementation = Implementation {
    op: GatedActivation::NAME,
    plan,
    precision: strict_precision,
    kernels: |_| Build::all("gated_activation", &Args::declaration()),
};

fn plan(planner: &mut Planner) -> Result<Vec<Launch>> {
    let problem = planner.problem::<GatedActivation>()?;
    let (settings, width) = (&problem.settings, problem.width);
    let end = planner.end_rows(&problem.ending, &[problem.x.view], width)?;
    let args = Args {
        x: planner.by_head(problem.x.view),
        ending: end.ending,
        width: int(width)?,
        activation: settings.activation as i32,
        interleaved: (settings.layout == Layout::Interleaved).into(),
        limit: settings.ceiling() as f32,
        alpha: settings.alpha as f32,
        up_offset: settings.up_offset as f32,
    };
    let kernel = end.build.kernel("gated_activation", Args::declaration());
    let launch = Launch {
        shared_bytes: if end.keeps_the_row() { planner.room_for_row(width)? } else { 0 },
        ..Launch::simple(kernel, problem.x.shape()[0], rows::threads(2 * width), &args)
    };
    Ok(std::iter::once(launch).chain(end.then).collect())
}
