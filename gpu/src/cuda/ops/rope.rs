//! `rope`, with a launch for `q` and one for `k`.

use anyhow::Result;
use kernproof_reference::Op;
use kernproof_reference::ops::rope::{Angle, Rope, Style};

use super::{Implementation, Launch, Planner, int};
use crate::cuda::Kernel;
use crate::cuda::args::{Tensor, c_struct};
use crate::strict_precision;

c_struct!(Args {
    x: Tensor,
    y: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    inv_freq: Tensor,
    heads: i32,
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
    padding: i32,
});

fn kernel() -> Kernel {
    Kernel::new("rope", Args::declaration())
}

pub const ROPE: Implementation = Implementation {
    op: Rope::NAME,
    plan,
    precision: strict_precision,
    kernels: |_| vec![kernel()],
};

fn plan(planner: &mut Planner) -> Result<Vec<Launch>> {
    let problem = planner.problem::<Rope>()?;
    let params = &problem.settings;
    let [time, height, width] = params.mrope_section.unwrap_or_default();
    let factor = params.attention_factor as f32;
    let mut launches = Vec::new();
    for (name, x) in problem.operands() {
        let args = Args {
            x: planner.input(name),
            y: planner.output(name)?,
            positions: planner.input("positions"),
            cos_sin: planner.input("cos_sin"),
            inv_freq: planner.input("inv_freq"),
            heads: int(x.shape()[1])?,
            head_size: int(x.shape()[2])?,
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
            padding: 0,
        };
        launches.push(Launch::simple(kernel(), problem.tokens, 64, &args));
    }
    Ok(launches)
}
