use anyhow::Result;
use kernproof_reference::View;
use kernproof_reference::ops::cast::{Direction, Problem};

use super::{Launch, Planner};
use crate::cuda::Kernel;
use crate::cuda::args::{Format, Tensor, c_struct};

c_struct!(Args {
    values: Tensor,
    codes: Tensor,
    format: Format,
    count: i64,
    decodes: i32,
    saturates: i32,
});

pub fn kernel() -> Kernel {
    Kernel::plain("cast", Args::declaration())
}

pub fn plan(planner: &Planner) -> Result<Vec<Launch>> {
    let problem = Problem::bind(&planner.call.params, &planner.inputs)?;
    let flat = |view: &View| planner.reshaped(view, &[view.count()]);
    let (input, output) =
        (flat(problem.input.view)?, flat(planner.call.output(problem.output().name)?)?);
    let (count, decodes) =
        (problem.input.view.count(), problem.settings.direction == Direction::Decode);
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
