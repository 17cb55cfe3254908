//! Routing, sorting by expert, and the fused layer.

use anyhow::Result;
use kernproof_reference::ops::moe::align::MoeAlign;
use kernproof_reference::ops::moe::fused::{ExpertWeights, FusedMoe};
use kernproof_reference::ops::moe::route::MoeRoute;
use kernproof_reference::ops::moe::{align, fused, route};
use kernproof_reference::{DType, Op};

use super::{
    ITEM_WORK, Implementation, Planner, indexer, linear, quantize, rows, shader_precision, weights,
};
use crate::wgpu::args::{Tensor, Value, args};
use crate::wgpu::shader::LANES;

pub const MOE_ROUTE: Implementation =
    Implementation { op: MoeRoute::NAME, plan: route, precision: shader_precision };

fn route(planner: &mut Planner) -> Result<()> {
    let route::Problem { settings, tokens, experts, top_k, groups, hashing, .. } =
        planner.problem::<MoeRoute>()?;
    let [scores, keys] = [(); 2].map(|()| planner.temporary(DType::F32, &[tokens, experts]));
    let merits = planner.temporary(DType::I32, &[tokens, experts / groups.size]);
    let args = args! {
        scores, keys, merits, experts,
        logits: planner.input("logits"),
        bias: planner.input("bias"),
        scoring: settings.scoring as u32,
        group_size: groups.size,
        kept_groups: groups.kept,
        counts_two: groups.counted == 2,
    };
    planner.groups("moe_score", tokens, experts * ITEM_WORK, args);

    let ids = planner.output("topk_ids")?;
    if hashing.is_none() {
        let routed = Tensor { shape: vec![tokens, top_k], ..ids.clone() };
        indexer::select(
            planner,
            &keys,
            args! { columns: experts, column_tokens: 1_u32 },
            &routed,
            None,
        );
    }
    let args = args! {
        scores, ids, experts, top_k,
        logits: planner.input("logits"),
        expert_scale: planner.input("expert_scale"),
        hash_table: planner.input("hash_table"),
        token_ids: planner.input("token_ids"),
        shared_experts: settings.num_shared,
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

    let projected = planner.temporary(x.dtype, &[slots, w1.rows()]);
    let args = operand(planner, problem, (0, &x), |rows| rows.repeated(1))?
        .and(args! { y: projected.clone().grouped(top_k), bias: planner.input("w1_bias") });
    multiply(planner, &w1, room, args.and(order.clone()));

    let gated_type = if problem.settings.round_activation { x.dtype } else { DType::F32 };
    let gated = planner.temporary(gated_type, &[slots, width]);
    let gating = problem.settings.gating().as_ref().map(rows::gating);
    let args =
        args! { projected, width, out: gated.clone(), squares_relu: gating.is_none(), gating };
    planner.items("moe_activate", slots * width, args);

    // The terms of a slot without an expert stay zero.
    let terms = planner.temporary(x.dtype, &[tokens, top_k, hidden]);
    let args = operand(planner, problem, (1, &gated), |rows| rows.grouped(top_k))?.and(args! {
        y: terms.clone(),
        bias: planner.input("w2_bias"),
        factors: planner.input("topk_weights"),
    });
    multiply(planner, &w2, room, args.and(order));
    let args = args! { terms, y: planner.output("y")?, top_k, width: hidden };
    planner.items("moe_sum", tokens * hidden, args);
    Ok(())
}

fn multiply(planner: &mut Planner, matrices: &ExpertWeights, places: usize, args: Value) {
    match matrices {
        ExpertWeights::Floats(own) => linear::multiply_by_weights(planner, own, places, args),
        ExpertWeights::Formatted(own) => weights::multiply_by_matrix(planner, own, places, args),
    }
}

/// What the first or the second product reads in place of `x`, by token and choice.
fn operand(
    planner: &mut Planner,
    problem: &fused::Problem,
    (step, x): (usize, &Tensor),
    by_choice: impl Fn(Tensor) -> Tensor,
) -> Result<Value> {
    if let Some(quantizer) = &problem.quantizers[step] {
        return Ok(args! { a: by_choice(weights::requantized(planner, quantizer, x)) });
    }
    let Some(quantizer) = problem.settings.quantizer() else {
        return Ok(args! { a: by_choice(x.clone()) });
    };
    let q = planner.temporary(DType::E4M3, &x.shape);
    let scale = planner.temporary(DType::F32, &quantizer.cells([x.shape[0], x.shape[1]])?.1);
    quantize::fp8_scales(planner, &quantizer, x, &scale)?;
    quantize::fp8_codes(planner, &quantizer, x, &scale, &q)?;
    Ok(args! { a: by_choice(q), a_scale: by_choice(scale) })
}
