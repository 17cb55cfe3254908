//! `rms_norm` in f32, with one rounding at the end.

use anyhow::Result;
use kernproof_reference::ops::rms_norm::{GateActivation, GateOrder, Problem, RmsNorm};
use kernproof_reference::{Inputs, Op, Params};
use rayon::prelude::*;

use super::activation::sigmoid;
use super::{Implementation, Written, linear, values};
use crate::strict_precision;

/// The squares are summed in runs of this length, as by the threads of a GPU.
const RUN: usize = 32;

pub const RMS_NORM: Implementation =
    Implementation { op: RmsNorm::NAME, run, precision: strict_precision };

fn run(params: &Params, inputs: &Inputs) -> Result<Vec<Written>> {
    let problem = &RmsNorm::problem(params, inputs)?;
    let mut h = values(problem.x);
    let mut outputs = Vec::new();
    if let Some(residual) = problem.residual {
        h.iter_mut().zip(values(residual)).for_each(|(h, residual)| *h += residual);
        outputs.push(Written::whole("residual", h.clone()));
    }
    let (weights, biases) = (problem.weight.map(values), problem.bias.map(values));
    h.par_chunks_mut(problem.width).enumerate().for_each(|(row, h)| {
        apply_gate(problem, GateOrder::Before, row, h);
        normalise(problem, h);
        if let Some(weights) = &weights {
            let weights = &weights[row * problem.width % weights.len()..];
            let offset = problem.settings.weight_offset as f32;
            h.iter_mut().zip(weights).for_each(|(h, weight)| *h *= offset + weight);
        }
        if let Some(biases) = &biases {
            let biases = &biases[row * problem.width % biases.len()..];
            h.iter_mut().zip(biases).for_each(|(h, bias)| *h += bias);
        }
        apply_gate(problem, GateOrder::After, row, h);
    });
    outputs.extend(linear::finish_rows(&problem.ending, h)?);
    Ok(outputs)
}

fn normalise(problem: &Problem, h: &mut [f32]) {
    if problem.settings.center {
        let sum: f32 = h.chunks(RUN).map(|run| run.iter().sum::<f32>()).sum();
        let mean = sum / h.len() as f32;
        h.iter_mut().for_each(|h| *h -= mean);
    }
    let squares: f32 = h.chunks(RUN).map(|run| run.iter().map(|h| h * h).sum::<f32>()).sum();
    let eps = problem.settings.eps as f32;
    let factor = 1.0 / (squares / h.len() as f32 + eps).sqrt();
    h.iter_mut().for_each(|h| *h *= factor);
}

fn apply_gate(problem: &Problem, order: GateOrder, row: usize, h: &mut [f32]) {
    let Some(gate) = problem.gate.filter(|_| problem.settings.gate_order == order) else { return };
    for (h, gate) in h.iter_mut().zip(gate.row(row)) {
        let gate = gate as f32;
        *h *= match problem.settings.gate_activation {
            GateActivation::Silu => gate * sigmoid(gate),
            GateActivation::Sigmoid => sigmoid(gate),
        };
    }
}
