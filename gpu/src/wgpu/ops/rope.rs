//! `rope`, with a launch for `q` and one for `k`, and `rope_frequencies`.

use std::f64::consts::TAU;

use anyhow::Result;
use kernproof_reference::ops::rope::{Angle, Rope, Style};
use kernproof_reference::ops::rope_frequencies::RopeFrequencies;
use kernproof_reference::{DType, Op};

use super::{Implementation, Planner, shader_precision};
use crate::cpu::rope_frequencies::{Blend, attention_factor, blend};
use crate::wgpu::args::{Tensor, args};

/// The exponents that `rope.wgsl` can ask for. It has the same lower end.
const EXPONENTS: std::ops::Range<i32> = -32..288;

pub const ROPE: Implementation =
    Implementation { op: Rope::NAME, plan, precision: shader_precision };

fn plan(planner: &mut Planner) -> Result<()> {
    let problem = planner.problem::<Rope>()?;
    let params = &problem.settings;
    let positions = planner.tensor(problem.positions);
    let positions = if params.mrope_section.is_some() { positions } else { positions.repeated(0) };
    let [time_pairs, height_pairs, width_pairs] = params.mrope_section.unwrap_or_default();
    let factor = params.attention_factor;
    let turns = turns_of_powers(planner);
    for (name, x) in problem.operands() {
        let args = args! {
            x: planner.tensor(x),
            y: planner.output(name)?,
            positions,
            cos_sin: planner.input("cos_sin"),
            inv_freq: planner.input("inv_freq"),
            turns,
            heads: x.shape()[1],
            head_size: x.shape()[2],
            pairs: problem.pairs,
            offset: params.rotary_offset,
            interleaved: params.style == Style::Interleaved,
            exact_angle: params.angle == Angle::Exact,
            sections_in_turn: params.mrope_interleaved,
            time_pairs,
            height_pairs,
            width_pairs,
            cos_factor: factor,
            sin_factor: if params.inverse { -factor } else { factor },
        };
        planner.items("rope", x.view.count(), args);
    }
    Ok(())
}

/// For each exponent of an f32, the part of a turn that its last bit leaves as an angle, in 64 bits.
/// WGSL has no f64 with which to take the whole turns off a large angle.
fn turns_of_powers(planner: &mut Planner) -> Tensor {
    let words = EXPONENTS.flat_map(|exponent| {
        let turn = ((2_f64.powi(exponent - 150) / TAU).fract() * 2_f64.powi(64)) as u64;
        [(turn >> 32) as u32, turn as u32]
    });
    planner.constant(DType::I32, &[EXPONENTS.len(), 2], words.collect())
}

pub const ROPE_FREQUENCIES: Implementation =
    Implementation { op: RopeFrequencies::NAME, plan: frequencies, precision: shader_precision };

fn frequencies(planner: &mut Planner) -> Result<()> {
    let problem = &planner.problem::<RopeFrequencies>()?;
    let Blend { per_frequency, per_pair, zero, slope } = blend(problem);
    let step = -problem.settings.rope_theta.log2() / problem.pairs as f64;
    let log2_step = DType::BF16.round(step);
    let args = args! {
        log2_step, per_frequency, per_pair, slope,
        inv_freq: planner.output("inv_freq")?,
        attention_factor: planner.output("attention_factor")?,
        turning_pairs: problem.turning_pairs,
        factor_of_attention: attention_factor(problem),
        inverse_factor: problem.settings.factor.recip(),
        log2_step_rest: step - log2_step,
        zero: zero.round() as i32 as u32,
        zero_rest: zero - zero.round(),
    };
    planner.items("rope_frequencies", problem.pairs, args);
    Ok(())
}
