//! The fused layer of experts, in f32.

use anyhow::Result;
use kernproof_reference::ops::moe::fused::{self, ExpertWeights, FusedMoe};
use kernproof_reference::{Inputs, Op, Params, Tensor};
use ndarray::Array2;

use super::activation::activated;
use super::block_quantize::requantize;
use super::linear::{Operand, multiply, quantize_cells};
use super::softmax::round;
use super::{Implementation, Written, flat, matrix, require_affordable, weights};
use crate::experts_precision;

pub const FUSED_MOE: Implementation =
    Implementation { op: FusedMoe::NAME, run: fused, precision: experts_precision };

fn fused(params: &Params, inputs: &Inputs) -> Result<Vec<Written>> {
    let problem = FusedMoe::problem(params, inputs)?;
    let fused::Problem { ref settings, x, w1, w2, tokens, top_k, .. } = problem;
    require_affordable(problem.multiply_adds(tokens))?;
    let (dtype, width, tile_depth) =
        (x.dtype(), w2.depth(), settings.tiles.map_or(usize::MAX, |tiles| tiles.k));
    let operand = |mut values: Array2<f32>, step: usize| -> Result<Operand> {
        if let Some(quantizer) = &problem.quantizers[step] {
            requantize(quantizer, &mut values);
        }
        let Some(quantizer) = settings.quantizer() else {
            return Ok(Operand { values, scales: None });
        };
        let scales = quantize_cells(&mut values, &quantizer, [1, quantizer.group_size], None);
        let shape = (values.nrows(), scales.len() / values.nrows());
        Ok(Operand { values, scales: Some(Array2::from_shape_vec(shape, scales)?) })
    };
    let product = |rows: &Operand, matrices: &ExpertWeights, expert: usize| match matrices {
        ExpertWeights::Floats(own) => multiply(rows, own, expert, tile_depth),
        ExpertWeights::Formatted(own) => weights::product(&rows.values, own, expert),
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
        let rows = operand(matrix(x, choices.iter().map(|(_, slot)| slot / top_k)), 0)?;
        let [first_bias, second_bias] = problem.biases;
        let projected = narrowed(biased(product(&rows, &w1, expert)?, first_bias, expert), true);
        let [gates, ups] = [0, 1].map(|part| {
            let value = |(row, channel)| projected[[row, problem.rows_of_channel(channel)[part]]];
            Array2::from_shape_fn((choices.len(), width), value)
        });
        let gated = match settings.gating() {
            Some(gating) => {
                let limit = gating.ceiling() as f32;
                let activation = gates.mapv(|gate| activated(&gating, gate.min(limit)));
                let factors = ups.mapv(|up| up.clamp(-limit, limit) + gating.up_offset as f32);
                narrowed(activation, settings.round_activation) * factors
            }
            None => gates.mapv(|gate| gate.max(0.0).powi(2)),
        };
        let gated = operand(narrowed(gated, settings.round_activation), 1)?;
        let down = biased(product(&gated, &w2, expert)?, second_bias, expert);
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
