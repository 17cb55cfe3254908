//! `gated_activation` in f32, with one rounding at the end.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use anyhow::Result;
use kernproof_reference::ops::gated_activation::{
    Activation, GatedActivation, Layout, Params as Settings,
};
use kernproof_reference::{Inputs, Op, Params};
use rayon::prelude::*;

use super::{Implementation, Written, linear, values};
use crate::strict_precision;

pub const GATED_ACTIVATION: Implementation =
    Implementation { op: GatedActivation::NAME, run, precision: strict_precision };

fn run(params: &Params, inputs: &Inputs) -> Result<Vec<Written>> {
    let problem = &GatedActivation::problem(params, inputs)?;
    let (settings, width) = (&problem.settings, problem.width);
    let x = values(problem.x);
    let y = x.par_chunks(2 * width).flat_map_iter(|row| {
        (0..width).map(move |column| match settings.layout {
            Layout::Halves => gated(settings, row[column], row[width + column]),
            Layout::Interleaved => gated(settings, row[2 * column], row[2 * column + 1]),
        })
    });
    linear::finish_rows(&problem.ending, y.collect())
}

fn gated(settings: &Settings, gate: f32, up: f32) -> f32 {
    let limit = settings.ceiling() as f32;
    activated(settings, gate.min(limit)) * (up.clamp(-limit, limit) + settings.up_offset as f32)
}

pub fn activated(settings: &Settings, g: f32) -> f32 {
    match settings.activation {
        Activation::Silu => g * sigmoid(settings.alpha as f32 * g),
        Activation::Gelu => 0.5 * g * (1.0 + libm::erff(g * FRAC_1_SQRT_2)),
        Activation::GeluTanh => {
            let inner = FRAC_2_PI.sqrt() * (g + 0.044715 * g * g * g);
            0.5 * g * (1.0 + inner.tanh())
        }
    }
}

pub fn sigmoid(z: f32) -> f32 {
    1.0 / (1.0 + (-z).exp())
}
