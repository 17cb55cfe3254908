//! The formats of `linear`: products with them, dequantizing, and quantizing blocks.

use anyhow::Result;
use kernproof_reference::ops::block_quantize::{self, BlockQuantize, ScaleLayout};
use kernproof_reference::ops::linear::{self, Linear};
use kernproof_reference::ops::weight_dequantize::WeightDequantize;
use kernproof_reference::weights::quantizer::{INT8_FLOOR, Quantizer};
use kernproof_reference::weights::{Matrix, Packed, WeightFormat};
use kernproof_reference::{DType, Format, Op};

use super::linear::{launch_product, multiply};
use super::{Implementation, Planner, shader_precision};
use crate::wgpu::args::{Tensor, Value, args};

pub const LINEAR: Implementation =
    Implementation { op: Linear::NAME, plan: linear, precision: shader_precision };

fn linear(planner: &mut Planner) -> Result<()> {
    let linear::Problem { a, w, .. } = planner.problem::<Linear>()?;
    let mut activations = planner.tensor(a.codes.tensor);
    if !a.format.is_float() {
        activations = planner.temporary(DType::F32, &[a.rows, a.depth]);
        dequantize_into(planner, &a, activations.clone());
    }
    let args = args! {
        a: activations.repeated(1),
        bias: planner.input("bias").map(|bias| bias.repeated(0)),
        y: planner.output("y")?.repeated(1),
        sum_format: DType::F32,
        slots: a.rows,
        choices: 1_u32,
    };
    multiply_by_matrix(planner, &w, a.rows, args);
    Ok(())
}

/// `args` has the operand, the result and the order of the `places`.
pub fn multiply_by_matrix(planner: &mut Planner, w: &Matrix, places: usize, args: Value) {
    if w.format.is_float() {
        let weights = planner.tensor(w.codes.tensor).repeated(0);
        let args = args.and(args! { block_rows: w.rows, block_depth: w.depth });
        return multiply(planner, weights, DType::F32, places, args);
    }
    let args = args.and(args! { matrix: matrix(planner, w) });
    launch_product(planner, "formatted_linear", [w.rows, w.depth], places, args);
}

pub const WEIGHT_DEQUANTIZE: Implementation =
    Implementation { op: WeightDequantize::NAME, plan: dequantize, precision: shader_precision };

fn dequantize(planner: &mut Planner) -> Result<()> {
    let (w, y) = (planner.problem::<WeightDequantize>()?.w, planner.output("y")?);
    dequantize_into(planner, &w, y);
    Ok(())
}

fn dequantize_into(planner: &mut Planner, w: &Matrix, y: Tensor) {
    let args = args! { w: matrix(planner, w), y, depth: w.depth };
    planner.items("weight_dequantize", w.rows * w.depth, args);
}

/// The `Matrix` of `pieces/weights.wgsl`.
fn matrix(planner: &Planner, w: &Matrix) -> Value {
    let has_experts = w.codes.tensor.shape().len() == 3;
    let by_expert = |tensor: Tensor| if has_experts { tensor } else { tensor.repeated(0) };
    let fields = |Packed { tensor, fields }: Packed, format: Option<Format>| {
        let mut tensor = by_expert(planner.tensor(tensor));
        tensor.format = format.or(tensor.format);
        args! {
            rows: if fields.spans_rows { fields.count } else { 1 },
            columns: if fields.spans_rows { 1 } else { fields.count },
            bits: if fields.count == 1 { 8 * tensor.dtype.size() } else { fields.bits },
            has_awq_order: fields.has_awq_order,
            tensor: if fields.is_transposed { tensor.swapped(1, 2) } else { tensor },
        }
    };
    args! {
        codes: fields(w.codes, w.format.code_format()),
        scales: w.scale.map(|scale| fields(scale, None)),
        zeros: w.zero.map(|zero| fields(zero, None)),
        order: w.group.map(|order| by_expert(planner.tensor(order))),
        global: w.global.map(|global| by_expert(planner.tensor(global)).repeating()),
        format: w.format as u32,
        group_size: w.group_size,
        usual_zero: u32::from(w.format.zero()),
        zero_offset: w.zero_offset(),
        divides_by_global: w.divides_by_global(),
    }
}

pub const BLOCK_QUANTIZE: Implementation =
    Implementation { op: BlockQuantize::NAME, plan: quantize, precision: shader_precision };

fn quantize(planner: &mut Planner) -> Result<()> {
    let block_quantize::Problem { x, quantizer, scales, .. } =
        planner.problem::<BlockQuantize>()?;
    let (x, scale) = (planner.tensor(x), planner.output("scale")?);
    let is_tiled = scales.layout == ScaleLayout::Tiled;
    if is_tiled {
        planner.fill(&scale, 0);
    }
    let outputs = args! { q: planner.output("q")?, scale, is_tiled };
    launch_quantizer(planner, &quantizer, &x, outputs);
    Ok(())
}

/// The values that the codes of `x` stand for.
pub fn requantized(planner: &mut Planner, quantizer: &Quantizer, x: &Tensor) -> Tensor {
    let values = planner.temporary(DType::F32, &x.shape);
    launch_quantizer(planner, quantizer, x, args! { values });
    values
}

fn launch_quantizer(planner: &mut Planner, quantizer: &Quantizer, x: &Tensor, outputs: Value) {
    let (format, size) = (quantizer.format, quantizer.block(x.shape[1]));
    let elements = format.code_format().unwrap_or(Format::E4M3Fn);
    let args = args! {
        x, size, elements,
        is_int8: format == WeightFormat::Int8,
        is_nvfp4: format == WeightFormat::Nvfp4,
        threshold: quantizer.rounding.threshold(format),
        top_exponent: elements.largest().log2() as u32,
        global_inv: quantizer.global_inv,
        floor: INT8_FLOOR,
        blocks: x.shape[1] / size,
    };
    planner.items("block_quantize", x.count() / size, args.and(outputs));
}
