//! The delta rule, the scan, and the convolution in front of them.

use anyhow::Result;
use kernproof_reference::call::Call;
use kernproof_reference::ops::recurrent::conv::{CausalConv1d, ConvActivation, ConvLayout};
use kernproof_reference::ops::recurrent::delta::GatedDeltaRule;
use kernproof_reference::ops::recurrent::recurrence::{Kind, Problem};
use kernproof_reference::ops::recurrent::scan::SelectiveScan;
use kernproof_reference::ops::recurrent::states::{Sequence, States};
use kernproof_reference::{DType, Op, Precision};

use super::{Implementation, Planner, shader_precision};
use crate::unsupported;
use crate::wgpu::args::{Tensor, Value, args};
use crate::wgpu::shader::LANES;

/// As in `recurrence.wgsl`.
const MOST_KEYS: usize = 256;
const SCAN_GATE: u32 = 3;
/// The tokens of one launch. More would pass llvmpipe's limit on the turns of loops.
const PIECE: usize = 32;

pub const GATED_DELTA_RULE: Implementation = Implementation {
    op: GatedDeltaRule::NAME,
    plan: |planner| recurrence(planner, &planner.problem::<GatedDeltaRule>()?),
    precision,
};

pub const SELECTIVE_SCAN: Implementation = Implementation {
    op: SelectiveScan::NAME,
    plan: |planner| recurrence(planner, &planner.problem::<SelectiveScan>()?),
    precision,
};

pub const CAUSAL_CONV1D: Implementation =
    Implementation { op: CausalConv1d::NAME, plan: convolution, precision: shader_precision };

fn precision(call: &Call) -> Precision {
    let mut precision = crate::token_by_token(call);
    precision.exp_error = shader_precision(call).exp_error;
    precision
}

/// An entry as the shaders count it, with 0 for none.
fn from_one(entry: Option<usize>) -> usize {
    entry.map_or(0, |entry| entry + 1)
}

/// The sequences that have tokens or a state to write.
fn busy<'a>(states: &'a States) -> Vec<&'a Sequence> {
    states.live().filter(|one| !one.tokens.is_empty() || !one.stores.is_empty()).collect()
}

/// The states that are read and written. With `swaps`, their last two axes trade places.
fn state_tensors(planner: &Planner, states: &States, swaps: bool) -> Result<Value> {
    let last = states.shape.len();
    let turned = |tensor: Tensor| if swaps { tensor.swapped(last - 1, last) } else { tensor };
    Ok(args! {
        initial: planner.input(states.input_name()).map(turned),
        stored: turned(planner.output(states.output_name())?),
    })
}

fn recurrence(planner: &mut Planner, problem: &Problem) -> Result<()> {
    let Problem { heads, key_size, value_size, .. } = *problem;
    if key_size > MOST_KEYS {
        unsupported!("the kernel takes at most {MOST_KEYS} key channels");
    }
    let (mut rounds, mut stores, mut long_ones) = (Vec::<Vec<[usize; 6]>>::new(), Vec::new(), 0);
    for sequence in busy(&problem.states) {
        let (length, first_store) = (sequence.tokens.len(), stores.len());
        stores.resize(first_store + length + 1, [0]);
        for store in &sequence.stores {
            stores[first_store + store.after] = [from_one(Some(store.entry))];
        }
        let pieces = length.div_ceil(PIECE).max(1);
        long_ones += usize::from(pieces > 1);
        rounds.resize(rounds.len().max(pieces), Vec::new());
        for (piece, round) in rounds.iter_mut().enumerate().take(pieces) {
            let done = piece * PIECE;
            round.push([
                sequence.tokens.start + done,
                PIECE.min(length - done),
                first_store + done,
                from_one(sequence.source.filter(|_| piece == 0)),
                if piece == 0 { 0 } else { long_ones },
                if piece + 1 == pieces { 0 } else { long_ones },
            ]);
        }
    }

    let common = args! {
        heads, key_size, value_size,
        q: planner.tensor(problem.q),
        k: planner.tensor(problem.k),
        v: planner.tensor(problem.v),
        dt_bias: planner.input("dt_bias"),
        out: planner.output("out")?,
        carried: planner.temporary(DType::F32, &[long_ones, heads, value_size, key_size]),
        stores: planner.table(&stores),
        group: heads / problem.key_heads,
    };
    let states = state_tensors(planner, &problem.states, !problem.is_transposed())?;
    let common = common.and(states).and(gates(planner, problem));
    for pieces in rounds {
        let groups = pieces.len() * heads * value_size.div_ceil(LANES);
        let args = common.clone().and(args! { pieces: planner.table(&pieces) });
        planner.groups("recurrence", groups, 8 * PIECE * LANES * key_size, args);
    }
    Ok(())
}

fn gates(planner: &Planner, problem: &Problem) -> Value {
    match problem.kind {
        Kind::Delta(gates) => args! {
            g: planner.input("g"),
            beta: planner.input("beta"),
            a: planner.input("a_log"),
            gate: gates.settings.gate as u32,
            normalises: gates.settings.qk_l2norm,
            squashes_beta: gates.settings.beta_sigmoid,
            scale: gates.scale,
            eps: gates.settings.eps,
            gate_lower_bound: gates.settings.gate_lower_bound,
            beta_scale: gates.settings.beta_scale,
        },
        Kind::Scan(gates) => args! {
            beta: planner.input("dt"),
            a: planner.input("a"),
            d: planner.input("d"),
            z: planner.input("z"),
            gate: SCAN_GATE,
            squashes_beta: gates.settings.dt_softplus,
            scale: 1.0,
            least_step: gates.settings.dt_min,
            largest_step: gates.settings.dt_max.unwrap_or(f32::MAX.into()),
        },
    }
}

fn convolution(planner: &mut Planner) -> Result<()> {
    let problem = planner.problem::<CausalConv1d>()?;
    let (settings, channels) = (problem.settings, problem.channels);
    let busy = busy(&problem.states);
    let row = |one: &&Sequence| {
        let (tokens, kept) = (&one.tokens, problem.kept(one));
        [tokens.start, tokens.len(), one.accepted, kept, from_one(one.source), one.stores[0].entry]
    };
    let of_sequence =
        |(number, one): (usize, &&Sequence)| one.tokens.clone().map(move |token| [token, number]);
    let tokens = Vec::from_iter(busy.iter().enumerate().flat_map(of_sequence));
    let common = args! {
        channels,
        x: planner.input("x"),
        weight: planner.input("weight"),
        bias: planner.input("bias"),
        out: planner.output("out")?,
        sequences: planner.table(&Vec::from_iter(busy.iter().map(row))),
        taps: problem.taps,
        has_silu: settings.activation == ConvActivation::Silu,
    };
    let common = common.and(state_tensors(
        planner,
        &problem.states,
        settings.conv_layout == ConvLayout::Cl,
    )?);
    let outputs = common.clone().and(args! { tokens: planner.table(&tokens) });
    planner.items("conv", tokens.len() * channels, outputs);
    planner.items("conv", busy.len() * channels, common);
    Ok(())
}
