//! Quantizes blocks of a row, for `block_quantize` and for the activations of experts.

use anyhow::Result;
use kernproof_reference::ops::block_quantize::{BlockQuantize, Problem, ScaleLayout};
use kernproof_reference::weights::WeightFormat;
use kernproof_reference::weights::quantizer::{INT8_FLOOR, Quantizer};
use kernproof_reference::{self as reference, Op};

use super::{Implementation, Launch, Planner, int};
use crate::cuda::Kernel;
use crate::cuda::args::{Format, Tensor, c_struct};
use crate::strict_precision;

c_struct!(Args {
    x: Tensor,
    /// Either the codes and their scales, or the values that they stand for.
    q: Tensor,
    scale: Tensor,
    values: Tensor,
    elements: Format,
    is_int8: i32,
    is_nvfp4: i32,
    /// From this fraction of the largest magnitude on, an MX scale is doubled.
    threshold: f32,
    /// The exponent of the largest code.
    top_exponent: i32,
    global_inv: f32,
    floor: f32,
    size: i32,
    /// The rows, and the blocks in one.
    rows: i32,
    blocks: i32,
    /// The same with the padding of tiled scales.
    scale_rows: i32,
    scale_columns: i32,
    is_tiled: i32,
});

fn kernel() -> Kernel {
    Kernel::new("block_quantize", Args::declaration())
}

pub const BLOCK_QUANTIZE: Implementation = Implementation {
    op: BlockQuantize::NAME,
    plan,
    precision: strict_precision,
    kernels: |_| vec![kernel()],
};

fn plan(planner: &mut Planner) -> Result<Vec<Launch>> {
    let Problem { x, quantizer, scales, .. } = planner.problem::<BlockQuantize>()?;
    let args = Args {
        q: planner.output("q")?,
        scale: planner.output("scale")?,
        scale_rows: int(scales.shape()[0])?,
        scale_columns: int(scales.shape()[1])?,
        is_tiled: (scales.layout == ScaleLayout::Tiled).into(),
        ..arguments(&quantizer, planner.input("x"), [scales.rows, x.view.width()])?
    };
    Ok(vec![launch(&args)])
}

/// Writes the values that the codes of `x` stand for.
pub fn requantize(
    quantizer: &Quantizer,
    x: Tensor,
    shape: [usize; 2],
    values: Tensor,
) -> Result<Launch> {
    Ok(launch(&Args { values, ..arguments(quantizer, x, shape)? }))
}

fn launch(args: &Args) -> Launch {
    Launch::per_element(kernel(), 32 * args.scale_rows as usize * args.scale_columns as usize, args)
}

fn arguments(quantizer: &Quantizer, x: Tensor, [rows, width]: [usize; 2]) -> Result<Args> {
    let (format, size) = (quantizer.format, quantizer.block(width));
    let elements = format.code_format().unwrap_or(reference::Format::E4M3Fn);
    let (rows, blocks) = (int(rows)?, int(width / size)?);
    Ok(Args {
        x,
        elements: elements.into(),
        is_int8: (format == WeightFormat::Int8).into(),
        is_nvfp4: (format == WeightFormat::Nvfp4).into(),
        threshold: quantizer.rounding.threshold(format),
        top_exponent: elements.largest().log2() as i32,
        global_inv: quantizer.global_inv,
        floor: INT8_FLOOR,
        size: int(size)?,
        rows,
        blocks,
        scale_rows: rows,
        scale_columns: blocks,
        ..Args::default()
    })
}
