//! `rope` in f32, with one rounding at the end.

use std::f64::consts::TAU;

use anyhow::Result;
use kernproof_reference::ops::rope::{Angle, Angles, Problem, Rope, Style};
use kernproof_reference::{Inputs, Op, Params, Tensor};
use rayon::prelude::*;

use super::{Implementation, Written, values};
use crate::strict_precision;

pub const ROPE: Implementation =
    Implementation { op: Rope::NAME, run, precision: strict_precision };

fn run(params: &Params, inputs: &Inputs) -> Result<Vec<Written>> {
    let problem = &Rope::problem(params, inputs)?;
    Ok(problem.operands().map(|(name, x)| Written::whole(name, rotated(problem, x))).collect())
}

fn rotated(problem: &Problem, x: Tensor) -> Vec<f32> {
    let (heads, width) = (x.shape()[1], x.shape()[2]);
    let mut y = values(x);
    y.par_chunks_mut(heads * width).enumerate().for_each(|(token, of_token)| {
        for pair in 0..problem.pairs {
            let (sin, cos) = sin_cos(problem, position(problem, token, pair), pair);
            let (first, second) = match problem.settings.style {
                Style::Neox => (pair, pair + problem.pairs),
                Style::Interleaved => (2 * pair, 2 * pair + 1),
            };
            for head in of_token.chunks_mut(width) {
                let rotary = &mut head[problem.settings.rotary_offset..];
                let (x1, x2) = (rotary[first], rotary[second]);
                rotary[first] = x1 * cos - x2 * sin;
                rotary[second] = x2 * cos + x1 * sin;
            }
        }
    });
    y
}

fn position(problem: &Problem, token: usize, pair: usize) -> usize {
    let sections = problem.settings.mrope_section.unwrap_or([problem.pairs, 0, 0]);
    let row = if problem.settings.mrope_interleaved {
        if pair / 3 < sections[pair % 3] { pair % 3 } else { 0 }
    } else if pair < sections[0] {
        0
    } else if pair < sections[0] + sections[1] {
        1
    } else {
        2
    };
    problem.positions.get(row * problem.tokens + token) as usize
}

fn sin_cos(problem: &Problem, position: usize, pair: usize) -> (f32, f32) {
    let (sin, cos) = match problem.angles {
        Angles::Table(table) => {
            let start = position * table.view.width();
            (table.get(start + problem.pairs + pair) as f32, table.get(start + pair) as f32)
        }
        Angles::Frequencies(frequencies) => {
            angle(position, frequencies.get(pair) as f32, problem.settings.angle).sin_cos()
        }
    };
    let factor = problem.settings.attention_factor as f32;
    let direction = if problem.settings.inverse { -1.0 } else { 1.0 };
    (direction * sin * factor, cos * factor)
}

fn angle(position: usize, frequency: f32, kind: Angle) -> f32 {
    match kind {
        Angle::F32 => position as f32 * frequency,
        // An f32 holds the exact angle closely enough only once the whole turns are taken off.
        Angle::Exact => {
            let turns = position as f64 * f64::from(frequency) / TAU;
            ((turns - turns.round()) * TAU) as f32
        }
    }
}
