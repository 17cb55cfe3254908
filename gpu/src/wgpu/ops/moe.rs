//! Routing, sorting by expert, and the fused layer.

use anyhow::Result;
use kernproof_reference::ops::moe::align::MoeAlign;
use kernproof_reference::ops::moe::fused::FusedMoe;
use kernproof_reference::ops::moe::route::{MoeRoute, Scoring};
use kernproof_reference::ops::moe::{align, fused, route};
use kernproof_reference::{DType, Op};

use super::{ITEM_WORK, Implementation, Planner, indexer, linear, quantize, shader_precision};
use crate::wgpu::args::{Tensor, Value, args};
use crate::wgpu::shader::LANES;

pub const MOE_ROUTE: Implementation =
    Implementation { op: MoeRoute::NAME, plan: route, precision: shader_precision };

fn route(planner: &mut Planner) -> Result<()> {
    let route::Problem { settings, tokens, experts, top_k, groups, .. } =
        planner.problem::<MoeRoute>()?;
    let [scores, keys] = [(); 2].map(|()| planner.temporary(DType::F32, &[tokens, experts]));
    let merits = planner.temporary(DType::I32, &[tokens, experts / groups.size]);
    let args = args! {
        scores, keys, merits, experts,
        logits: planner.input("logits"),
        bias: planner.input("bias"),
        is_sigmoid: settings.scoring == Scoring::Sigmoid,
        group_size: groups.size,
        kept_groups: groups.kept,
        counts_two: groups.counted == 2,
    };
    planner.groups("moe_score", tokens, experts * ITEM_WORK, args);

    let ids = planner.output("topk_ids")?;
    indexer::select(planner, &keys, args! { columns: experts, column_tokens: 1_u32 }, &ids, None);
    let args = args! {
        scores, ids, top_k,
        weights: planner.output("topk_weights")?,
        renormalizes: settings.renormalize,
        routed_scale: settings.routed_scale,
    };
    planner.items("moe_weights", tokens, args);
    Ok(())
}

pub const MOE_ALIGN: Implementation =
    Implementation { op: MoeAlign::NAME, plan: align, precision: shader_precision };

fn align(planner: &mut Planner) -> Result<()> {
    let align::Problem { topk_ids, experts, block_size, .. } = planner.problem::<MoeAlign>()?;
    let lists = [planner.output("sorted_ids")?, planner.output("expert_ids")?];
    let ids = planner.tensor(topk_ids);
    let num_padded = planner.output("num_padded")?;
    sort(planner, &ids, experts, block_size, &lists, Some(num_padded));
    Ok(())
}

fn sort(
    planner: &mut Planner,
    ids: &Tensor,
    experts: usize,
    block_size: usize,
    [sorted_ids, expert_ids]: &[Tensor; 2],
    num_padded: Option<Tensor>,
) {
    let slots = ids.count();
    let counts = planner.temporary(DType::I32, &[experts]);
    planner.fill(sorted_ids, slots as u32);
    planner.fill(expert_ids, u32::MAX);
    let common =
        args! { ids: ids.flat(), expert_map: planner.input("expert_map"), counts, experts };
    planner.items("moe_count", slots, common.clone());
    let args = common.and(args! { sorted_ids, expert_ids, num_padded, slots, block_size });
    planner.groups("moe_align", experts, 64 * slots, args);
}

pub const FUSED_MOE: Implementation =
    Implementation { op: FusedMoe::NAME, plan: fused, precision: shader_precision };

fn fused(planner: &mut Planner) -> Result<()> {
    let problem = &planner.problem::<FusedMoe>()?;
    let fused::Problem { tokens, top_k, experts, w1, w2, .. } = *problem;
    let x = planner.tensor(problem.x);
    let ids = planner.tensor(problem.topk_ids);
    let slots = tokens * top_k;
    let width = w2.depth();
    let hidden = w2.rows();
    let room = align::room_for(slots, experts, LANES, true);
    let lists = [room, room / LANES].map(|length| planner.temporary(DType::I32, &[length]));
    sort(planner, &ids, experts, LANES, &lists, None);
    let [sorted_slots, block_experts] = lists;
    let order =
        args! { sorted_slots, block_experts, slots, choices: top_k, sum_format: DType::F32 };

    let projected = planner.temporary(x.dtype, &[slots, 2 * width]);
    let args = operand(planner, problem, &x, |rows| rows.repeated(1))?
        .and(args! { y: projected.clone().grouped(top_k), bias: planner.input("w1_bias") });
    linear::multiply_by_weights(planner, &w1, room, args.and(order.clone()));

    let gated_type = if problem.settings.round_activation { x.dtype } else { DType::F32 };
    let gated = planner.temporary(gated_type, &[slots, width]);
    planner.items("moe_activate", slots * width, args! { projected, out: gated.clone(), width });

    // The terms of a slot without an expert stay zero.
    let terms = planner.temporary(x.dtype, &[tokens, top_k, hidden]);
    let args = operand(planner, problem, &gated, |rows| rows.grouped(top_k))?.and(args! {
        y: terms.clone(),
        bias: planner.input("w2_bias"),
        factors: planner.input("topk_weights"),
    });
    linear::multiply_by_weights(planner, &w2, room, args.and(order));
    let args = args! { terms, y: planner.output("y")?, top_k, width: hidden };
    planner.items("moe_sum", tokens * hidden, args);
    Ok(())
}

/// What a product reads in place of `x`, by token and choice.
fn operand(
    planner: &mut Planner,
    problem: &fused::Problem,
    x: &Tensor,
    by_choice: impl Fn(Tensor) -> Tensor,
) -> Result<Value> {
    let Some(quantizer) = problem.settings.quantizer() else {
        return Ok(args! { a: by_choice(x.clone()) });
    };
    let q = planner.temporary(DType::E4M3, &x.shape);
    let scale = planner.temporary(DType::F32, &quantizer.cells([x.shape[0], x.shape[1]])?.1);
    quantize::fp8_scales(planner, &quantizer, x, &scale)?;
    quantize::fp8_codes(planner, &quantizer, x, &scale, &q)?;
    Ok(args! { a: by_choice(q), a_scale: by_choice(scale) })
}
