//! Chooses experts for tokens, and sorts the choices by expert, in f32.

use anyhow::Result;
use kernproof_reference::ops::moe::align::{self, MoeAlign};
use kernproof_reference::ops::moe::groups::Groups;
use kernproof_reference::ops::moe::route::{self, MoeRoute, Scoring};
use kernproof_reference::{Inputs, Op, Params};

use super::{Implementation, Written, matrix, values};
use crate::strict_precision;

pub const MOE_ROUTE: Implementation =
    Implementation { op: MoeRoute::NAME, run: route, precision: strict_precision };

fn route(params: &Params, inputs: &Inputs) -> Result<Vec<Written>> {
    let route::Problem {
        settings,
        logits,
        bias,
        expert_scale,
        hashing,
        tokens,
        experts,
        top_k,
        groups,
    } = MoeRoute::problem(params, inputs)?;
    let (bias, mut ids, mut weights) =
        (bias.map_or(vec![0.0; experts], values), Vec::new(), Vec::new());
    let factors = expert_scale.map_or(vec![1.0; logits.view.width()], values);
    for (token, logits) in matrix(logits, 0..tokens).rows().into_iter().enumerate() {
        let top = logits.fold(f32::NEG_INFINITY, |top, x| top.max(*x));
        let sum = logits.mapv(|x| (x - top).exp()).sum();
        let scores = logits.mapv(|x| match settings.scoring {
            Scoring::Softmax => (x - top).exp() / sum,
            Scoring::Sigmoid => 1.0 / (1.0 + (-x).exp()),
            Scoring::Sqrtsoftplus => softplus(x).sqrt(),
        });
        let mut scores = scores.mapv(|score| if score.is_nan() { 0.0 } else { score });
        let mut keys = Vec::from_iter(scores.iter().zip(&bias).map(|(score, bias)| score + bias));
        exclude_groups(&mut keys, groups);
        let mut chosen = best_first(&keys)[..top_k].to_vec();
        if let Some(hashing) = hashing {
            let row = hashing.table.row(hashing.token_ids.get(token) as usize);
            chosen = row.into_iter().map(|expert| expert as usize).collect();
        }
        if settings.num_shared != 0 {
            chosen.extend(experts..logits.len());
            // These are the sigmoids as shares of the largest, which f32 holds however small they are.
            let logarithms = logits.mapv(|x| -softplus(-x));
            let top = chosen.iter().fold(f32::MIN, |top, expert| top.max(logarithms[*expert]));
            scores = logarithms.mapv(|logarithm| (logarithm - top).exp().max(0.0));
        }
        let total: f32 = chosen.iter().map(|expert| scores[*expert]).sum();
        let divisor = if settings.renormalize && total != 0.0 { total } else { 1.0 };
        ids.extend(chosen.iter().map(|expert| *expert as i32));
        weights.extend(chosen.iter().map(|expert| {
            scores[*expert] / divisor * factors[*expert] * settings.routed_scale as f32
        }));
    }
    Ok(vec![Written::indices("topk_ids", ids), Written::whole("topk_weights", weights)])
}

pub fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

/// Of equal keys, the lower index comes first.
fn best_first(keys: &[f32]) -> Vec<usize> {
    let mut order = Vec::from_iter(0..keys.len());
    order.sort_by(|a, b| keys[*b].total_cmp(&keys[*a]));
    order
}

fn exclude_groups(keys: &mut [f32], Groups { size, kept, counted }: Groups) {
    let merit = |group: &[f32]| best_first(group)[..counted].iter().map(|at| group[*at]).sum();
    for group in &best_first(&Vec::from_iter(keys.chunks(size).map(merit)))[kept..] {
        keys[group * size..][..size].fill(f32::NEG_INFINITY);
    }
}

pub const MOE_ALIGN: Implementation =
    Implementation { op: MoeAlign::NAME, run: align, precision: strict_precision };

/// A counting sort.
fn align(params: &Params, inputs: &Inputs) -> Result<Vec<Written>> {
    let align::Problem { topk_ids, expert_map, experts, block_size, room, .. } =
        MoeAlign::problem(params, inputs)?;
    let (ids, local) = (topk_ids.to_vec(), |expert: usize| {
        expert_map.map_or(expert as i32, |map| map.get(expert) as i32)
    });
    let kept = ids
        .iter()
        .enumerate()
        .filter(|(_, id)| (0.0..experts as f64).contains(*id) && local(**id as usize) >= 0);
    let mut places = vec![0_usize; experts];
    kept.clone().for_each(|(_, id)| places[*id as usize] += 1);

    let (mut sorted, mut owners, mut used) =
        (vec![ids.len() as i32; room], vec![-1; room.div_ceil(block_size)], 0);
    for (expert, place) in places.iter_mut().enumerate() {
        let blocks = place.div_ceil(block_size);
        owners[used / block_size..][..blocks].fill(local(expert));
        (*place, used) = (used, used + blocks * block_size);
    }
    for (slot, id) in kept {
        sorted[places[*id as usize]] = slot as i32;
        places[*id as usize] += 1;
    }
    Ok(vec![
        Written::indices("sorted_ids", sorted),
        Written::indices("expert_ids", owners),
        Written::indices("num_padded", vec![used as i32]),
    ])
}
