use anyhow::Result;
use kernproof_reference::Op;
use kernproof_reference::ops::nm_sparsify::{Mode, NmSparsify, Problem, Ties};

use super::{Implementation, Launch, Planner, int};
use crate::cuda::Kernel;
use crate::cuda::args::{Tensor, c_struct};
use crate::strict_precision;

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
    Kernel::new("nm_sparsify", Args::declaration())
}

pub const NM_SPARSIFY: Implementation = Implementation {
    op: NmSparsify::NAME,
    plan,
    precision: strict_precision,
    kernels: |_| vec![kernel()],
};

fn plan(planner: &mut Planner) -> Result<Vec<Launch>> {
    let Problem { settings, x } = planner.problem::<NmSparsify>()?;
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
