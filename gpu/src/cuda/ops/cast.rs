use anyhow::Result;
use kernproof_reference::ops::cast::{Cast, Direction};
use kernproof_reference::{Op, View};

use super::{Implementation, Launch, Planner};
use crate::cuda::Kernel;
use crate::cuda::args::{Format, Tensor, c_struct};
use crate::strict_precision;

c_struct!(Args {
    values: Tensor,
    codes: Tensor,
    format: Format,
    count: i64,
    decodes: i32,
    saturates: i32,
});

pub fn kernel() -> Kernel {
    Kernel::new("cast", Args::declaration())
}

pub const CAST: Implementation = Implementation {
    op: Cast::NAME,
    plan,
    precision: strict_precision,
    kernels: |_| vec![kernel()],
};

fn plan(planner: &mut Planner) -> Result<Vec<Launch>> {
    let problem = planner.problem::<Cast>()?;
    let flat = |view: &View| planner.reshaped(view, &[view.count()]);
    let input = flat(problem.input.view)?;
    let output = flat(planner.call.output(problem.output().name)?)?;
    let count = problem.input.view.count();
    let decodes = problem.settings.direction == Direction::Decode;
    let args = Args {
        values: if decodes { output } else { input },
        codes: if decodes { input } else { output },
        format: problem.format.into(),
        count: count as i64,
        decodes: decodes.into(),
        saturates: problem.settings.saturate.into(),
    };
    Ok(vec![Launch::per_element(kernel(), count, &args)])
}
