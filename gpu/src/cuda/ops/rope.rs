//! `rope` and `rope_frequencies`.

use anyhow::Result;
use kernproof_reference::Op;
use kernproof_reference::ops::rope::{Angle, Rope, Style};
use kernproof_reference::ops::rope_frequencies::RopeFrequencies;

use super::rows::{self, Build};
use super::{Implementation, Launch, Planner, int};
use crate::cpu::rope_frequencies::{Blend, attention_factor, blend};
use crate::cuda::Kernel;
use crate::cuda::args::{Tensor, c_struct};
use crate::strict_precision;

c_struct!(Args {
    q: Tensor,
    k: Tensor,
    new_q: Tensor,
    new_k: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    inv_freq: Tensor,
    q_heads: i32,
    kv_heads: i32,
    head_size: i32,
    pairs: i32,
    offset: i32,
    interleaved: i32,
    exact_angle: i32,
    has_sections: i32,
    sections_in_turn: i32,
    time_pairs: i32,
    height_pairs: i32,
    width_pairs: i32,
    cos_factor: f32,
    sin_factor: f32,
});

c_struct!(FrequencyArgs {
    inv_freq: Tensor,
    attention_factor: Tensor,
    /// The logarithm of the ratio between the base frequencies of neighbouring pairs.
    log2_step: f64,
    factor: f64,
    /// These four are the `Blend`.
    per_frequency: f64,
    per_pair: f64,
    zero: f64,
    slope: f64,
    factor_of_attention: f64,
    pairs: i32,
    turning_pairs: i32,
});

pub const ROPE: Implementation = Implementation {
    op: Rope::NAME,
    plan,
    precision: strict_precision,
    kernels: |_| Build::all("rope", &Args::declaration()),
};

pub const ROPE_FREQUENCIES: Implementation = Implementation {
    op: RopeFrequencies::NAME,
    plan: plan_frequencies,
    precision: strict_precision,
    kernels: |_| vec![frequency_kernel()],
};

fn plan(planner: &mut Planner) -> Result<Vec<Launch>> {
    let problem = planner.problem::<Rope>()?;
    let params = &problem.settings;
    let [time, height, width] = params.mrope_section.unwrap_or_default();
    let factor = params.attention_factor as f32;
    let (q_heads, head_size) = (problem.q.shape()[1], problem.q.shape()[2]);
    let kv_heads = problem.k.map_or(0, |k| k.shape()[1]);
    let args = Args {
        q: planner.input("q"),
        k: planner.input("k"),
        new_q: planner.output("q")?,
        new_k: problem.k.map(|_| planner.output("k")).transpose()?.unwrap_or_default(),
        positions: planner.input("positions"),
        cos_sin: planner.input("cos_sin"),
        inv_freq: planner.input("inv_freq"),
        q_heads: int(q_heads)?,
        kv_heads: int(kv_heads)?,
        head_size: int(head_size)?,
        pairs: int(problem.pairs)?,
        offset: int(params.rotary_offset)?,
        interleaved: (params.style == Style::Interleaved).into(),
        exact_angle: (params.angle == Angle::Exact).into(),
        has_sections: params.mrope_section.is_some().into(),
        sections_in_turn: params.mrope_interleaved.into(),
        time_pairs: int(time)?,
        height_pairs: int(height)?,
        width_pairs: int(width)?,
        cos_factor: factor,
        sin_factor: if params.inverse { -factor } else { factor },
    };
    let views = problem.operands().map(|(_, x)| x.view).chain(planner.call.outputs.values());
    let build = Build::choose(views, &[head_size, problem.pairs, params.rotary_offset]);
    let threads = rows::threads(int((q_heads + kv_heads) * head_size)? as usize);
    Ok(vec![Launch {
        shared_bytes: planner.room_for_row(2 * problem.pairs)?,
        ..Launch::simple(build.kernel("rope", Args::declaration()), problem.tokens, threads, &args)
    }])
}

fn frequency_kernel() -> Kernel {
    Kernel::new("rope_frequencies", FrequencyArgs::declaration() + "typedef FrequencyArgs Args;\n")
}

fn plan_frequencies(planner: &mut Planner) -> Result<Vec<Launch>> {
    let problem = &planner.problem::<RopeFrequencies>()?;
    let Blend { per_frequency, per_pair, zero, slope } = blend(problem);
    let args = FrequencyArgs {
        inv_freq: planner.output("inv_freq")?,
        attention_factor: planner.output("attention_factor")?,
        log2_step: -problem.settings.rope_theta.log2() / problem.pairs as f64,
        factor: problem.settings.factor,
        per_frequency,
        per_pair,
        zero,
        slope,
        factor_of_attention: attention_factor(problem).into(),
        pairs: int(problem.pairs)?,
        turning_pairs: int(problem.turning_pairs)?,
    };
    Ok(vec![Launch::per_element(frequency_kernel(), problem.pairs, &args)])
}
