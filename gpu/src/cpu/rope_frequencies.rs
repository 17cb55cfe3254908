//! `rope_frequencies`. The GPU back ends share the few constants that the host works out.

use std::f64::consts::TAU;

use anyhow::Result;
use kernproof_reference::ops::rope_frequencies::{Problem, RopeFrequencies, RopeType};
use kernproof_reference::{Inputs, Op, Params};

use super::{Implementation, Written};
use crate::strict_precision;

/// The slope of a blend that is a step.
const STEP: f64 = 1e30;

pub(super) const ROPE_FREQUENCIES: Implementation =
    Implementation { op: RopeFrequencies::NAME, run, precision: strict_precision };

/// Pair i with the base frequency b keeps the share `(per_frequency · b + zero - per_pair · i) · slope`
/// of it, clamped to 0 and 1. The rest is divided by `factor`.
#[derive(Default)]
pub struct Blend {
    pub per_frequency: f64,
    pub per_pair: f64,
    pub zero: f64,
    pub slope: f64,
}

fn run(params: &Params, inputs: &Inputs) -> Result<Vec<Written>> {
    let problem = &RopeFrequencies::problem(params, inputs)?;
    let blend = blend(problem);
    let frequency = |pair: usize| {
        let base = problem.settings.rope_theta.powf(-(pair as f64) / problem.pairs as f64);
        let place = blend.per_frequency * base + blend.zero - blend.per_pair * pair as f64;
        let kept = (place * blend.slope).clamp(0.0, 1.0);
        (base * (kept + (1.0 - kept) / problem.settings.factor)) as f32
    };
    let mut frequencies = Vec::from_iter((0..problem.turning_pairs).map(frequency));
    frequencies.resize(problem.pairs, 0.0);
    Ok(vec![
        Written::whole("inv_freq", frequencies),
        Written::whole("attention_factor", vec![attention_factor(problem)]),
    ])
}

pub fn blend(problem: &Problem) -> Blend {
    let settings = &problem.settings;
    match settings.rope_type {
        RopeType::Default => Blend { zero: 1.0, slope: 1.0, ..Blend::default() },
        RopeType::Linear | RopeType::Proportional => Blend::default(),
        RopeType::Llama3 => Blend {
            per_frequency: problem.context / TAU,
            zero: -settings.low_freq_factor,
            slope: (settings.high_freq_factor - settings.low_freq_factor).recip().min(STEP),
            ..Blend::default()
        },
        RopeType::Yarn => {
            let size = 2 * problem.pairs;
            let pair_with = |turns: f64| {
                size as f64 * (problem.context / (turns * TAU)).ln()
                    / (2.0 * settings.rope_theta.ln())
            };
            let (mut start, mut end) =
                (pair_with(settings.beta_fast), pair_with(settings.beta_slow));
            if settings.truncate {
                (start, end) = (start.floor(), end.ceil());
            }
            (start, end) = (start.max(0.0), end.min((size - 1) as f64));
            if start == end {
                end += 0.001;
            }
            Blend { per_pair: 1.0, zero: end, slope: (end - start).recip(), ..Blend::default() }
        }
    }
}

pub fn attention_factor(problem: &Problem) -> f32 {
    let settings = &problem.settings;
    if settings.rope_type != RopeType::Yarn {
        return 1.0;
    }
    let growth = |weight: f64| 1.0 + 0.1 * weight * settings.factor.max(1.0).ln();
    let weights = settings.mscale.zip(settings.mscale_all_dim).filter(|(a, b)| a * b != 0.0);
    let derived = weights.map_or(growth(1.0), |(above, below)| growth(above) / growth(below));
    settings.attention_factor.unwrap_or(derived) as f32
}
