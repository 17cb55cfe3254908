use anyhow::Result;
use kernproof_reference::ops::nm_sparsify::{Mode, Problem, Ties};

use super::{Launch, Planner, int};
use crate::cuda::Kernel;
use crate::cuda::args::{Tensor, c_struct};

c_struct!(Args {
    x: Tensor,
    y: Tensor,
    count: i32,
    width: i32,
    n: i32,
    m: i32,
    by_magnitude: i32,
    keeps_ties: i32,
});

pub fn kernel() -> Kernel {
    Kernel::plain("nm_sparsify", Args::declaration())
}

pub fn plan(planner: &Planner) -> Result<Vec<Launch>> {
    let Problem { settings, x } = Problem::bind(&planner.call.params, &planner.inputs)?;
    let shape = [x.view.rows(), x.view.width()];
    let args = Args {
        x: planner.reshaped(x.view, &shape)?,
        y: planner.reshaped(planner.call.output("y")?, &shape)?,
        count: int(x.view.count())?,
        width: int(shape[1])?,
        n: int(settings.n)?,
        m: int(settings.m)?,
        by_magnitude: (settings.mode == Mode::Magnitude).into(),
        keeps_ties: (settings.ties == Ties::KeepAll).into(),
    };
    Ok(vec![Launch::per_element(kernel(), x.view.count(), &args)])
}
