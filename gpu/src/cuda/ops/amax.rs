use anyhow::Result;

use super::{Launch, Planner, int};
use crate::cuda::Kernel;
use crate::cuda::args::{Tensor, c_struct};

c_struct!(Args { x: Tensor, result: u64, count: i64, middle: i32, inner: i32 });

pub fn kernel() -> Kernel {
    Kernel::new("amax", Args::declaration())
}

/// The launch, and where it leaves the largest magnitude of `x`.
pub fn launch(planner: &mut Planner, x: Tensor, shape: [usize; 3]) -> Result<(Launch, u64)> {
    let result = (planner.scratch)(4)?;
    let count = shape.iter().product::<usize>();
    let args =
        Args { x, result, count: count as i64, middle: int(shape[1])?, inner: int(shape[2])? };
    Ok((
        Launch::per_element(kernel(), count.min(planner.target.multiprocessors * 2048), &args),
        result,
    ))
}
