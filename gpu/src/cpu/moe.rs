//! Routing, sorting and the fused layer, in f32.

use anyhow::Result;
use kernproof_reference::call::Call;
use kernproof_reference::ops::moe::align::MoeAlign;
use kernproof_reference::ops::moe::fused::FusedMoe;
use kernproof_reference::ops::moe::groups::Groups;
use kernproof_reference::ops::moe::route::{MoeRoute, Scoring};
use kernproof_reference::ops::moe::{align, fused, route};
use kernproof_reference::{Inputs, Op, Params, Precision, Tensor};
use ndarray::{Array2, s};

use super::linear::{Operand, multiply, quantize_cells};
use super::softmax::round;
use super::{Implementation, Written, flat, matrix, require_affordable, values};
use crate::strict_precision;

pub const MOE_ROUTE: Implementation =
    Implementation { op: MoeRoute::NAME, run: route, precision: strict_precision };

fn route(params: &Params, inputs: &Inputs) -> Result<Vec<Written>> {
    let route::Problem { settings, logits, bias, tokens, experts, top_k, groups } =
        MoeRoute::problem(params, inputs)?;
    let (bias, mut ids, mut weights) =
        (bias.map_or(vec![0.0; experts], values), Vec::new(), Vec::new());
    for logits in matrix(logits, 0..tokens).rows() {
        let top = logits.fold(f32::NEG_INFINITY, |top, x| top.max(*x));
        let sum = logits.mapv(|x| (x - top).exp()).sum();
        let scores = logits.mapv(|x| match settings.scoring {
            Scoring::Softmax => (x - top).exp() / sum,
            Scoring::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        });
        let scores = scores.mapv(|score| if score.is_nan() { 0.0 } else { score });
        let mut keys = Vec::from_iter(scores.iter().zip(&bias).map(|(score, bias)| score + bias));
        exclude_groups(&mut keys, groups);
        let order = best_first(&keys);
        let total: f32 = order[..top_k].iter().map(|expert| scores[*expert]).sum();
        let divisor = if settings.renormalize && total != 0.0 { total } else { 1.0 };
        ids.extend(order[..top_k].iter().map(|expert| *expert as i32));
        weights.extend(
            order[..top_k]
                .iter()
                .map(|expert| scores[*expert] / divisor * settings.routed_scale as f32),
        );
    }
    Ok(vec![Written::indices("topk_ids", ids), Written::whole("topk_weights", weights)])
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

pub const FUSED_MOE: Implementation =
    Implementation { op: FusedMoe::NAME, run: fused, precision: fused_precision };

/// A 16-bit second product rounds an activation that the definition leaves in f32.
fn fused_precision(call: &Call) -> Precision {
    let mut precision = strict_precision(call);
    let stays_in_f32 = call.params.get("round_activation").is_some_and(|rounds| rounds == false);
    if stays_in_f32 && call.params.get("quant").is_none_or(|quant| quant != "fp8_w8a8") {
        precision.intermediates = None;
    }
    precision
}

fn fused(params: &Params, inputs: &Inputs) -> Result<Vec<Written>> {
    let problem = FusedMoe::problem(params, inputs)?;
    let fused::Problem { ref settings, x, w1, w2, tokens, top_k, .. } = problem;
    require_affordable(problem.multiply_adds(tokens))?;
    let (dtype, width, tile_depth) =
        (x.dtype(), w2.depth(), settings.tiles.map_or(usize::MAX, |tiles| tiles.k));
    let operand = |mut values: Array2<f32>| -> Result<Operand> {
        let Some(quantizer) = settings.quantizer() else {
            return Ok(Operand { values, scales: None });
        };
        let scales = quantize_cells(&mut values, &quantizer, [1, quantizer.group_size], None);
        let shape = (values.nrows(), scales.len() / values.nrows());
        Ok(Operand { values, scales: Some(Array2::from_shape_vec(shape, scales)?) })
    };
    let narrowed = |mut values: Array2<f32>, rounds: bool| {
        if rounds {
            round(dtype, flat(&mut values));
        }
        values
    };

    let mut y = Array2::<f32>::zeros((tokens, w2.rows()));
    for (expert, choices) in problem
        .choices(&Vec::from_iter(0..tokens))
        .iter()
        .enumerate()
        .filter(|(_, choices)| !choices.is_empty())
    {
        let rows = operand(matrix(x, choices.iter().map(|(_, slot)| slot / top_k)))?;
        let [first_bias, second_bias] = problem.biases;
        let projected =
            narrowed(biased(multiply(&rows, &w1, expert, tile_depth)?, first_bias, expert), true);
        let activation = Array2::from_shape_fn((choices.len(), width), |at| {
            projected[at] / (1.0 + (-projected[at]).exp())
        });
        let gated =
            narrowed(activation, settings.round_activation) * projected.slice(s![.., width..]);
        let gated = operand(narrowed(gated, settings.round_activation))?;
        let down = biased(multiply(&gated, &w2, expert, tile_depth)?, second_bias, expert);
        let weights = Array2::from_shape_fn((choices.len(), 1), |(row, _)| {
            problem.topk_weights.get(choices[row].1) as f32
        });
        for ((token, _), row) in choices.iter().zip(narrowed(down * weights, true).rows()) {
            y.row_mut(*token).scaled_add(1.0, &row);
        }
    }
    Ok(vec![Written::whole("y", y.into_iter().collect())])
}

fn biased(sums: Array2<f32>, bias: Option<Tensor>, expert: usize) -> Array2<f32> {
    bias.into_iter().fold(sums, |sums, bias| sums + matrix(bias, expert..expert + 1))
}
