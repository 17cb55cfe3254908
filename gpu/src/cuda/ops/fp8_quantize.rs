use anyhow::Result;
use kernproof_reference::Op;
use kernproof_reference::ops::fp8::quantize::{Apply, Fp8Quantize, Params, Problem};

use super::{Implementation, Launch, Planner, int};
use crate::cuda::Kernel;
use crate::cuda::args::{Format, Tensor, c_struct};
use crate::strict_precision;

c_struct!(Args {
    x: Tensor,
    given_scale: Tensor,
    q: Tensor,
    scale: Tensor,
    format: Format,
    rows: i32,
    columns: i32,
    cell_rows: i32,
    cell_columns: i32,
    cells_across: i32,
    is_pow2: i32,
    divides: i32,
    largest: f32,
    eps: f32,
    min_scale: f32,
    amax_limit: f32,
    padding: i32,
});

pub fn kernel() -> Kernel {
    Kernel::new("fp8_quantize", Args::declaration())
}

pub const FP8_QUANTIZE: Implementation = Implementation {
    op: Fp8Quantize::NAME,
    plan,
    precision: strict_precision,
    kernels: |_| vec![kernel()],
};

fn plan(planner: &mut Planner) -> Result<Vec<Launch>> {
    let Problem { settings, x, .. } = planner.problem::<Fp8Quantize>()?;
    let q = planner.output("q")?;
    let scale = planner.output("scale")?;
    let tensors = Args {
        x: planner.input("x"),
        given_scale: planner.input("scale"),
        q,
        scale,
        ..Args::default()
    };
    Ok(vec![launch(&settings, [x.shape()[0], x.shape()[1]], tensors)?])
}

pub fn launch(settings: &Params, [rows, columns]: [usize; 2], tensors: Args) -> Result<Launch> {
    let ([cell_rows, cell_columns], scales) = settings.cells([rows, columns])?;
    let elements = int(cell_rows.min(rows) * cell_columns.min(columns))? as usize;
    let args = Args {
        format: settings.format.into(),
        rows: int(rows)?,
        columns: int(columns)?,
        cell_rows: int(cell_rows)?,
        cell_columns: int(cell_columns)?,
        cells_across: int(columns.div_ceil(cell_columns))?,
        is_pow2: settings.pow2_scale.into(),
        divides: (settings.apply == Apply::Divide).into(),
        largest: settings.largest(),
        eps: settings.eps as f32,
        min_scale: settings.min_scale as f32,
        amax_limit: settings.amax_limit.unwrap_or(f64::INFINITY) as f32,
        ..tensors
    };
    let threads = (elements / 4).next_multiple_of(32).clamp(32, 1024);
    Ok(Launch::simple(kernel(), scales.iter().product(), threads, &args))
}
