//! `causal_conv1d`: the outputs, and then the states.

use anyhow::Result;
use kernproof_reference::Op;
use kernproof_reference::ops::recurrent::conv::{CausalConv1d, ConvActivation, ConvLayout};

use super::states::States;
use super::{Implementation, Launch, Planner, int};
use crate::cuda::Kernel;
use crate::cuda::args::{Tensor, c_struct};
use crate::strict_precision;

c_struct!(Args {
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    out: Tensor,
    /// By entry, input and channel.
    states: States,
    channels: i32,
    taps: i32,
    has_silu: i32,
    padding: i32,
});

pub const CAUSAL_CONV1D: Implementation = Implementation {
    op: CausalConv1d::NAME,
    plan,
    precision: strict_precision,
    kernels: |_| ["conv", "conv_state"].map(kernel).into(),
};

fn kernel(name: &'static str) -> Kernel {
    Kernel::new(name, States::declaration() + &Args::declaration())
}

fn plan(planner: &mut Planner) -> Result<Vec<Launch>> {
    let problem = planner.problem::<CausalConv1d>()?;
    let (settings, channels) = (problem.settings, problem.channels);
    let args = Args {
        x: planner.input("x"),
        weight: planner.input("weight"),
        bias: planner.input("bias"),
        out: planner.output("out")?,
        states: planner.states(
            &problem.states,
            problem.tokens,
            settings.conv_layout == ConvLayout::Cl,
        )?,
        channels: int(channels)?,
        taps: int(problem.taps)?,
        has_silu: (settings.activation == ConvActivation::Silu).into(),
        padding: 0,
    };
    Ok(vec![
        Launch::per_element(kernel("conv"), problem.tokens * channels, &args),
        Launch::per_element(kernel("conv_state"), problem.states.sequences.len() * channels, &args),
    ])
}
