//! The fused layer: sort the slots, multiply, activate, multiply, and sum.

use anyhow::Result;
use kernproof_reference::call::Call;
use kernproof_reference::ops::fp8::product::Weights;
use kernproof_reference::ops::fp8::quantize;
use kernproof_reference::ops::moe::align::room_for;
use kernproof_reference::ops::moe::fused::{ExpertWeights, FusedMoe, Problem};
use kernproof_reference::weights::Matrix;
use kernproof_reference::{DType, Op, Precision, Selection};

use super::gating::Gating;
use super::hopper_experts::{self, HopperExperts};
use super::linear::{self, Tiled};
use super::moe_tiles::tiles;
use super::{
    Implementation, Launch, Planner, block_quantize, fp8_quantize, int, require_aligned, routing,
    weights,
};
use crate::cuda::args::{Tensor, c_struct};
use crate::cuda::{Kernel, Target};
use crate::experts_precision;

c_struct!(Args {
    from: Tensor,
    to: Tensor,
    topk_ids: Tensor,
    /// The shape of `to`.
    rows: i32,
    width: i32,
    top_k: i32,
    padding: i32,
    gating: Gating,
});

fn kernel(name: &'static str) -> Kernel {
    Kernel::new(name, Gating::declaration() + &Args::declaration())
}

fn kernels(target: &Target) -> Vec<Kernel> {
    let steps = [kernel("moe_activate"), kernel("moe_sum")];
    // Only W8A8 quantizes its activation, and that needs FP8 tensor cores.
    let quantizing = target.has_fp8().then(|| fp8_quantize::groups_kernel(true));
    steps.into_iter().chain(quantizing).chain(hopper_experts::kernels(target)).collect()
}

fn per_run(name: &'static str, args: &Args) -> Launch {
    let shape = [args.rows as usize, args.width as usize];
    Launch::per_run(kernel(name), shape, args)
}

pub const FUSED_MOE: Implementation =
    Implementation { op: FusedMoe::NAME, plan, precision, kernels };

/// The tensor cores take the formats of `linear` in the type of `x`.
fn precision(call: &Call) -> Precision {
    let mut precision = experts_precision(call);
    precision.dequantized = None;
    precision
}

fn plan(planner: &mut Planner) -> Result<Vec<Launch>> {
    let problem = &planner.problem::<FusedMoe>()?;
    let Problem { tokens, top_k, experts, w1, w2, x, .. } = *problem;
    let [first, second] = match HopperExperts::choose(planner, problem)? {
        Some(products) => products.map(Product::Hopper),
        None => {
            [Product::new(planner, problem, "w1", w1)?, Product::new(planner, problem, "w2", w2)?]
        }
    };

    let slots = tokens * top_k;
    let dtype = x.dtype();
    let width = w2.depth();
    let hidden = w2.rows();
    let block_size = first.tile_tokens();
    let topk_ids = planner.input("topk_ids");
    let room = room_for(slots, experts, block_size, true);
    let sorted_ids = planner.temporary(DType::I32, &[room])?;
    let expert_ids = planner.temporary(DType::I32, &[room / block_size])?;
    let slot_count = int(slots)?;
    let top_k = int(top_k)?;
    let num_padded = planner.temporary(DType::I32, &[1])?;
    let mut launches = Vec::new();
    let (a, a_scale) =
        operand(planner, problem, 0, planner.input("x"), [tokens, hidden], &mut launches)?;
    launches.push(routing::align_launch(&routing::Args {
        num_padded,
        topk_ids,
        sorted_ids,
        expert_ids,
        experts: int(experts)?,
        top_k,
        slots: slot_count,
        block_size: int(block_size)?,
        room: int(room)?,
        ..routing::Args::default()
    })?);
    let sorted = linear::Args {
        num_padded,
        sorted_ids,
        expert_ids,
        top_k,
        slots: slot_count,
        ..linear::Args::default()
    };

    let projected = planner.temporary(dtype, &[slots, w1.rows()])?;
    let args = linear::Args {
        a,
        a_scale,
        w: planner.input("w1"),
        w_scale: planner.input("w1_scale"),
        expert_bias: planner.input("w1_bias"),
        out: projected,
        slots_per_row: top_k,
        ..sorted
    };
    launches.push(first.launch(planner, dtype, room, args)?);

    let (a, a_scale) = activated(planner, problem, projected, [slots, width], &mut launches)?;
    let out = planner.temporary(dtype, &[slots, hidden])?;
    let args = linear::Args {
        a,
        a_scale,
        w: planner.input("w2"),
        w_scale: planner.input("w2_scale"),
        expert_bias: planner.input("w2_bias"),
        out,
        topk_weights: planner.input("topk_weights"),
        slots_per_row: 1,
        is_second: 1,
        ..sorted
    };
    launches.push(second.launch(planner, dtype, room, args)?);
    launches.push(per_run(
        "moe_sum",
        &Args {
            from: out,
            to: planner.output("y")?,
            rows: int(tokens)?,
            width: int(hidden)?,
            topk_ids,
            top_k,
            ..Args::default()
        },
    ));
    Ok(launches)
}

/// The kernel of one of the two products, with its weights.
enum Product<'a> {
    Hopper(HopperExperts<'a>),
    Tiled(Tiled, Weights<'a>),
    Formatted(Box<Matrix<'a>>),
}

impl<'a> Product<'a> {
    fn new(
        planner: &Planner,
        problem: &Problem,
        name: &str,
        matrices: ExpertWeights<'a>,
    ) -> Result<Self> {
        let weights = match matrices {
            ExpertWeights::Floats(weights) => weights,
            ExpertWeights::Formatted(matrix) => return Ok(Self::Formatted(matrix.into())),
        };
        planner.select(linear::consider_tiled(Selection::default(), &weights, planner.target))?;
        require_aligned(name, weights.w.view, 1)?;
        require_aligned("x", problem.x.view, 1)?;
        Ok(Self::Tiled(
            Tiled::new(&weights, tiles(problem, planner.target)?, planner.target)?,
            weights,
        ))
    }

    fn tile_tokens(&self) -> usize {
        match self {
            Self::Hopper(product) => product.tile_tokens,
            Self::Tiled(tiled, _) => tiled.tiles.m,
            Self::Formatted(_) => weights::TILE_TOKENS,
        }
    }

    /// `dtype` is that of `x`.
    fn launch(
        &self,
        planner: &Planner,
        dtype: DType,
        places: usize,
        args: linear::Args,
    ) -> Result<Launch> {
        let matrix = match self {
            Self::Hopper(product) => return product.launch(planner.target, places, args),
            Self::Tiled(tiled, weights) => return tiled.launch(weights, places, args),
            Self::Formatted(matrix) => matrix,
        };
        let linear::Args {
            a,
            out,
            sorted_ids,
            expert_ids,
            topk_weights,
            top_k,
            slots,
            slots_per_row,
            ..
        } = args;
        let bias = args.expert_bias;
        let args = weights::Args {
            a,
            bias,
            out,
            sorted_ids,
            expert_ids,
            topk_weights,
            top_k,
            slots,
            slots_per_row,
            ..weights::Args::default()
        };
        weights::multiply(planner, matrix, dtype, places, args)
    }
}

/// What the first or the second product reads in place of `x`, and its scales.
fn operand(
    planner: &mut Planner,
    problem: &Problem,
    step: usize,
    x: Tensor,
    shape: [usize; 2],
    launches: &mut Vec<Launch>,
) -> Result<(Tensor, Tensor)> {
    if let Some(quantizer) = &problem.quantizers[step] {
        let values = planner.temporary(problem.x.dtype(), &shape)?;
        launches.push(block_quantize::requantize(quantizer, x, shape, values)?);
        return Ok((values, Tensor::default()));
    }
    let Some(quantizer) = problem.settings.quantizer() else { return Ok((x, Tensor::default())) };
    let (q, scale) = room_for_codes(planner, &quantizer, shape)?;
    launches.push(fp8_quantize::launch(
        &quantizer,
        shape,
        fp8_quantize::Args { x, q, scale, ..Default::default() },
    )?);
    Ok((q, scale))
}

/// What the second product reads, and its scales.
fn activated(
    planner: &mut Planner,
    problem: &Problem,
    projected: Tensor,
    shape: [usize; 2],
    launches: &mut Vec<Launch>,
) -> Result<(Tensor, Tensor)> {
    let settings = &problem.settings;
    let stays_wide = !settings.round_activation && settings.quantizes_activations();
    let dtype = if stays_wide { DType::F32 } else { problem.x.dtype() };
    let gating = Gating::new(problem, dtype);
    if let (None, Some(quantizer)) = (&problem.quantizers[1], settings.quantizer())
        && fp8_quantize::has_whole_groups(&quantizer, shape)?
    {
        let (q, scale) = room_for_codes(planner, &quantizer, shape)?;
        let tensors = fp8_quantize::Args { x: projected, q, scale, gating, ..Default::default() };
        launches.push(fp8_quantize::launch_gated(&quantizer, shape, tensors)?);
        return Ok((q, scale));
    }
    let to = planner.temporary(dtype, &shape)?;
    let (rows, width) = (int(shape[0])?, int(shape[1])?);
    let args = Args { from: projected, to, rows, width, gating, ..Args::default() };
    launches.push(per_run("moe_activate", &args));
    operand(planner, problem, 1, to, shape, launches)
}

fn room_for_codes(
    planner: &mut Planner,
    quantizer: &quantize::Params,
    shape: [usize; 2],
) -> Result<(Tensor, Tensor)> {
    let codes = planner.temporary(DType::E4M3, &shape)?;
    Ok((codes, planner.temporary(DType::F32, &quantizer.cells(shape)?.1)?))
}
