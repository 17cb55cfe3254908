//! Products with weights.

use anyhow::Result;
use kernproof_reference::ops::fp8::gemm::{Fp8BlockGemm, Problem};
use kernproof_reference::ops::fp8::product::{Arithmetic, Weights};
use kernproof_reference::{DType, Op};

use super::{Implementation, Planner, shader_precision};
use crate::wgpu::args::{Tensor, Value, args};
use crate::wgpu::shader::LANES;

pub const FP8_BLOCK_GEMM: Implementation =
    Implementation { op: Fp8BlockGemm::NAME, plan, precision: shader_precision };

fn plan(planner: &mut Planner) -> Result<()> {
    let Problem { settings, a, weights, bias, tokens, .. } = planner.problem::<Fp8BlockGemm>()?;
    let args = args! {
        a: planner.tensor(a).repeated(1),
        a_scale: planner.input("a_scale").map(|scale| scale.repeated(1)),
        bias: planner.input("bias").map(|bias| bias.repeated(0)),
        y: planner.output("y")?.repeated(1),
        sum_format: bias.map_or(DType::F32, |_| settings.out_dtype),
        slots: tokens,
        choices: 1_u32,
    };
    multiply_by_weights(planner, &weights, tokens, args);
    Ok(())
}

/// `args` has the operand, the result and the order of the `places`.
pub fn multiply_by_weights(planner: &mut Planner, weights: &Weights, places: usize, args: Value) {
    let by_expert = |tensor| match planner.tensor(tensor) {
        matrix if matrix.shape.len() == 2 => matrix.repeated(0),
        experts => experts,
    };
    let scales = args! {
        w_scale: weights.scale.map(by_expert),
        block_rows: weights.block[0].min(weights.rows()),
        block_depth: weights.block[1].min(weights.depth()),
    };
    let weight_type = match weights.arithmetic {
        Arithmetic::W8a16(dtype) => dtype,
        Arithmetic::Unquantized | Arithmetic::W8a8 => DType::F32,
    };
    let w = by_expert(weights.w);
    multiply(planner, w, weight_type, places, args.and(scales));
}

/// `w` is by expert, column and term.
pub fn multiply(planner: &mut Planner, w: Tensor, weight_type: DType, places: usize, args: Value) {
    let size = [w.shape[1], w.shape[2]];
    launch_product(
        planner,
        "linear",
        size,
        places,
        args! { w, weight_format: weight_type }.and(args),
    );
}

/// Starts a kernel that is built on `pieces/slots.wgsl`.
pub fn launch_product(
    planner: &mut Planner,
    kernel: &'static str,
    [columns, depth]: [usize; 2],
    places: usize,
    args: Value,
) {
    let groups = places.div_ceil(LANES) * columns.div_ceil(LANES);
    planner.groups(kernel, groups, LANES * LANES * depth, args! { columns, depth }.and(args));
}
