//! The operations that change a tensor's values, exactly: `cast`, NVFP4, N:M and FP8 with scales.

use anyhow::Result;
use kernproof_reference::ops::cast::{Cast, Direction};
use kernproof_reference::ops::fp8::quantize::{self, Apply, Fp8Quantize};
use kernproof_reference::ops::nm_sparsify::{self, Mode, NmSparsify, Ties};
use kernproof_reference::ops::nvfp4_qdq::Nvfp4Qdq;
use kernproof_reference::{DType, Format, Op};

use super::{Conversion, Implementation, Planner, shader_precision};
use crate::wgpu::args::{Tensor, args};

/// The elements of one item of `amax.wgsl`.
const AMAX_RUN: usize = 32;

pub const CAST: Implementation =
    Implementation { op: Cast::NAME, plan: cast, precision: shader_precision };

fn cast(planner: &mut Planner) -> Result<()> {
    let problem = planner.problem::<Cast>()?;
    let mut from = planner.tensor(problem.input);
    let mut to = planner.output(problem.output().name)?;
    let (codes, special) = match problem.settings.direction {
        Direction::Encode => (&mut to, Conversion::ToE8m0),
        Direction::Decode => (&mut from, Conversion::FromE8m0),
    };
    codes.format = Some(problem.format);
    let conversion = if problem.format == Format::E8M0 { special } else { Conversion::ByValue };
    let saturates = problem.settings.saturate && problem.settings.direction == Direction::Encode;
    planner.convert(&from, &to, conversion, saturates);
    Ok(())
}

pub const NM_SPARSIFY: Implementation =
    Implementation { op: NmSparsify::NAME, plan: sparsify, precision: shader_precision };

fn sparsify(planner: &mut Planner) -> Result<()> {
    let nm_sparsify::Problem { settings, x } = planner.problem::<NmSparsify>()?;
    let args = args! {
        x: planner.tensor(x).flat(),
        y: planner.output("y")?.flat(),
        width: x.view.width(),
        n: settings.n,
        m: settings.m,
        by_magnitude: settings.mode == Mode::Magnitude,
        keeps_ties: settings.ties == Ties::KeepAll,
    };
    planner.items("nm_sparsify", x.view.count(), args);
    Ok(())
}

pub const NVFP4_QDQ: Implementation =
    Implementation { op: Nvfp4Qdq::NAME, plan: nvfp4, precision: shader_precision };

fn nvfp4(planner: &mut Planner) -> Result<()> {
    let problem = planner.problem::<Nvfp4Qdq>()?;
    let x = planner.tensor(problem.x);
    let [outer, length, inner] = problem.folded;
    let amax = global_amax(planner, &x, problem.settings.global_amax);
    let args = args! {
        amax, length, inner,
        x: x.flat(),
        y: planner.output("y")?.flat(),
        block_scales: planner.output("block_scales")?.flat(),
        recipe: problem.settings.recipe as u32,
        block_size: problem.settings.block_size,
    };
    planner.items("nvfp4_qdq", outer * problem.blocks() * inner, args);
    Ok(())
}

/// One f32: the given amax, or else the largest magnitude in `x`.
pub fn global_amax(planner: &mut Planner, x: &Tensor, given: Option<f64>) -> Tensor {
    match given {
        Some(amax) => planner.floats(&[amax as f32]),
        None => largest_in_cells(planner, x, [1, x.count()], [1, x.count().max(1)]),
    }
}

/// A matrix of at least one cell.
fn largest_in_cells(
    planner: &mut Planner,
    x: &Tensor,
    [rows, columns]: [usize; 2],
    [cell_rows, cell_columns]: [usize; 2],
) -> Tensor {
    let across = columns.div_ceil(cell_columns);
    let amax = planner.temporary(DType::F32, &[rows.div_ceil(cell_rows).max(1), across.max(1)]);
    let args = args! { x: x.flat(), amax, columns, cell_rows, cell_columns };
    planner.items("amax", rows * across * cell_columns.div_ceil(AMAX_RUN), args);
    amax
}

pub const FP8_QUANTIZE: Implementation =
    Implementation { op: Fp8Quantize::NAME, plan: fp8, precision: shader_precision };

fn fp8(planner: &mut Planner) -> Result<()> {
    let problem = planner.problem::<Fp8Quantize>()?;
    fp8_of(planner, &problem.settings, &planner.tensor(problem.x))
}

/// Writes the call's `q` and `scale`.
pub fn fp8_of(planner: &mut Planner, settings: &quantize::Params, x: &Tensor) -> Result<()> {
    let q = planner.output("q")?;
    let scale = planner.output("scale")?;
    match planner.input("scale") {
        Some(given) => planner.copy(&given, &scale),
        None => fp8_scales(planner, settings, x, &scale)?,
    }
    fp8_codes(planner, settings, x, &scale, &q)
}

/// A cell that is no wider than the matrix.
fn cell_of(settings: &quantize::Params, x: &Tensor) -> Result<[usize; 2]> {
    let [rows, columns] = settings.cells([x.shape[0], x.shape[1]])?.0;
    Ok([rows, columns.min(x.shape[1]).max(1)])
}

pub fn fp8_scales(
    planner: &mut Planner,
    settings: &quantize::Params,
    x: &Tensor,
    scale: &Tensor,
) -> Result<()> {
    let amax = largest_in_cells(planner, x, [x.shape[0], x.shape[1]], cell_of(settings, x)?);
    let args = args! {
        amax: amax.flat(),
        scale: scale.flat(),
        fp8_max: settings.largest(),
        amax_limit: settings.amax_limit.unwrap_or(f64::INFINITY),
        eps: settings.eps.abs(),
        min_scale: settings.min_scale.abs(),
        is_power_of_two: settings.pow2_scale,
    };
    planner.items("fp8_scale", scale.count(), args);
    Ok(())
}

pub fn fp8_codes(
    planner: &mut Planner,
    settings: &quantize::Params,
    x: &Tensor,
    scale: &Tensor,
    q: &Tensor,
) -> Result<()> {
    let [cell_rows, cell_columns] = cell_of(settings, x)?;
    let args = args! {
        x, scale, q, cell_rows, cell_columns,
        format: settings.format,
        columns: x.shape[1],
        fp8_max: settings.largest(),
        by_reciprocal: settings.apply == Apply::Reciprocal,
    };
    planner.items("fp8_quantize", x.count(), args);
    Ok(())
}
