use anyhow::Result;
use kernproof_reference::ops::fp8::quantize::{Apply, Fp8Quantize, Params, Problem};
use kernproof_reference::{DType, Op};

use super::gating::Gating;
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
    gating: Gating,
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

fn kernel(name: &'static str) -> Kernel {
    Kernel::new(name, Gating::declaration() + &Args::declaration())
}

pub fn groups_kernel(is_gated: bool) -> Kernel {
    Kernel { defines: vec![("GATED", is_gated.into())], ..kernel("fp8_groups") }
}

pub const FP8_QUANTIZE: Implementation = Implementation {
    op: Fp8Quantize::NAME,
    plan,
    precision: strict_precision,
    kernels: |_| vec![kernel("fp8_quantize"), groups_kernel(false)],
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

pub fn launch(settings: &Params, shape: [usize; 2], tensors: Args) -> Result<Launch> {
    let args = arguments(settings, shape, tensors)?;
    let [row_stride, stride, ..] = args.q.byte_strides;
    let has_aligned_codes = args.q.dtype == DType::E4M3 as i32
        && stride == 1
        && (args.q.data | row_stride as u64).is_multiple_of(8);
    if has_whole_groups(settings, shape)? && has_aligned_codes && args.given_scale.data == 0 {
        return Ok(Launch::per_run(groups_kernel(false), shape, &args));
    }
    let (cell, scales) = settings.cells(shape)?;
    let elements = int(cell[0].min(shape[0]) * cell[1].min(shape[1]))? as usize;
    let threads = (elements / 4).next_multiple_of(32).clamp(32, 1024);
    Ok(Launch::simple(kernel("fp8_quantize"), scales.iter().product(), threads, &args))
}

/// Whether the cells are what `fp8_groups.cu` takes.
pub fn has_whole_groups(settings: &Params, shape: [usize; 2]) -> Result<bool> {
    let ([rows, columns], _) = settings.cells(shape)?;
    let fits_warp = [8, 16, 32, 64, 128, 256].contains(&columns);
    Ok(rows == 1 && fits_warp && shape[1].is_multiple_of(columns))
}

/// Quantizes the activation of `x` in the same launch. The groups are whole, and `q` is packed.
pub fn launch_gated(settings: &Params, shape: [usize; 2], tensors: Args) -> Result<Launch> {
    Ok(Launch::per_run(groups_kernel(true), shape, &arguments(settings, shape, tensors)?))
}

fn arguments(settings: &Params, [rows, columns]: [usize; 2], tensors: Args) -> Result<Args> {
    let ([cell_rows, cell_columns], _) = settings.cells([rows, columns])?;
    Ok(Args {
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
    })
}
