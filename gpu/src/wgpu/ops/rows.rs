//! `rms_norm` and `gated_activation`. A quantizer runs afterwards, on a result in f32.

use anyhow::Result;
use kernproof_reference::ops::fp8::fused::Ending;
use kernproof_reference::ops::gated_activation::{self, GatedActivation, Layout};
use kernproof_reference::ops::rms_norm::{GateActivation, GateOrder, RmsNorm};
use kernproof_reference::{DType, Op};

use super::{Implementation, Planner, quantize, shader_precision};
use crate::wgpu::args::{Tensor, Value, args};

pub const RMS_NORM: Implementation =
    Implementation { op: RmsNorm::NAME, plan: norm, precision: shader_precision };

pub const GATED_ACTIVATION: Implementation =
    Implementation { op: GatedActivation::NAME, plan: activation, precision: shader_precision };

fn norm(planner: &mut Planner) -> Result<()> {
    let problem = planner.problem::<RmsNorm>()?;
    if problem.is_layer_norm() {
        crate::unsupported!("the kernel has neither `center` nor `bias`");
    }
    let (settings, heads, width) = (&problem.settings, problem.heads, problem.width);
    let for_each_token = |weight: Tensor| {
        if weight.shape.len() == 1 { weight.repeated(0) } else { weight }.repeated(0)
    };
    let args = args! {
        heads, width,
        x: by_head(planner.tensor(problem.x)),
        weight: planner.input("weight").map(for_each_token),
        residual: planner.input("residual").map(by_head),
        new_residual: problem.residual.map(|_| planner.output("residual")).transpose()?.map(by_head),
        gate: planner.input("gate").map(by_head),
        gate_is_before: settings.gate_order == GateOrder::Before,
        gate_is_silu: settings.gate_activation == GateActivation::Silu,
        eps: settings.eps,
        weight_offset: settings.weight_offset,
    };
    with_ending(planner, &problem.ending, width, |planner, y| {
        planner.groups("fused_norm", problem.x.view.rows(), 256 * width, args.and(args! { y }));
    })
}

fn activation(planner: &mut Planner) -> Result<()> {
    let problem = planner.problem::<GatedActivation>()?;
    let (settings, width) = (&problem.settings, problem.width);
    let args = args! {
        width,
        x: planner.tensor(problem.x),
        gating: gating(settings),
    };
    with_ending(planner, &problem.ending, width, |planner, y| {
        planner.items("gated_activation", y.count(), args.and(args! { y }));
    })
}

/// The `Gating` of `pieces/gating.wgsl`.
pub fn gating(settings: &gated_activation::Params) -> Value {
    args! {
        activation: settings.activation as u32,
        interleaved: settings.layout == Layout::Interleaved,
        limit: settings.limit.unwrap_or(f32::MAX.into()),
        alpha: settings.alpha,
        up_offset: settings.up_offset,
    }
}

fn by_head(tensor: Tensor) -> Tensor {
    if tensor.shape.len() == 2 { tensor.repeated(1) } else { tensor }
}

/// `launch` gets the tensor to write, by token and head.
fn with_ending(
    planner: &mut Planner,
    ending: &Ending,
    width: usize,
    launch: impl FnOnce(&mut Planner, Tensor),
) -> Result<()> {
    let Some((settings, _)) = &ending.quantizer else {
        let y = by_head(planner.output("y")?);
        launch(planner, y);
        return Ok(());
    };
    let [tokens, columns] = ending.matrix();
    let y = planner.temporary(DType::F32, &[tokens, columns / width, width]);
    let matrix = Tensor {
        shape: vec![tokens, columns],
        strides: vec![y.strides[0], y.strides[2]],
        ..y.clone()
    };
    launch(planner, y);
    quantize::fp8_of(planner, settings, &matrix)
}
