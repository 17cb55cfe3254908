//! Turns a case's description into calls on filled buffers, variant by variant and round by round.

use anyhow::{Result, ensure};
use kernproof_reference::call::{Call, Graph};
use kernproof_reference::{Buffer, Memory};

use crate::batch::Lengths;
use crate::builder::{InputBuilder, Tensors};
use crate::common::Common;
use crate::description::Description;
use crate::random::Random;
use crate::step::Step;
use crate::{GENERATOR_VERSION, special};

/// A case, ready to run: its calls in order, on one memory. Outputs are poisoned.
pub struct Instance {
    pub memory: Memory,
    pub calls: Vec<Call>,
}

pub fn build(id: &str, op: &str, description: &Description, seed: u64) -> Result<Instance> {
    let random = Random::new(seed).at(GENERATOR_VERSION as usize).named(id);
    let mut instance = Instance { memory: Memory::default(), calls: Vec::new() };
    for variant in description.variants()? {
        let draw = variant.common().draw;
        let random = if draw == 0 { random } else { random.named("draw").at(draw) };
        let first_buffer = instance.memory.buffers().len();
        let mut calls = rounds(&Step::new(op, &variant)?, random, &mut instance.memory)?;
        special::apply(variant.common(), &mut calls, &mut instance.memory)?;
        instance.calls.extend(calls);
        if variant.common().fenced {
            instance.memory.buffers_mut()[first_buffer..].iter_mut().for_each(Buffer::fence);
        }
    }
    Ok(instance)
}

/// The calls of one variant: its first round, and those that `decode_steps` or `replays` add.
/// `main` is the step of the id's operation.
fn rounds(main: &Step, random: Random, memory: &mut Memory) -> Result<Vec<Call>> {
    let common = main.common();
    let mut first_buffer = memory.buffers().len();
    let mut tensors = Tensors::default();
    let mut calls = Vec::new();
    for round in 0..=common.decode_steps + common.replays {
        let lengths = lengths_in_round(common, round);
        let random = if round == 0 { random } else { random.at(round) };
        let mut builder = InputBuilder {
            step: main.clone(),
            common,
            lengths: &lengths,
            live: &live_keys(common, &lengths, round, random.named("live")),
            random,
            design_random: random,
            first_buffer,
            memory,
            tensors,
        };
        // An operation without tensors is called once, and alone.
        if !main.recipe.has_tensors() {
            return (main.recipe.build)(&mut builder);
        }
        let mut fresh = all_steps(&mut builder)?;
        tensors = builder.tensors.for_next_round();
        if common.replays > 0 {
            // A replay has buffers of its own, which are laid out as the captured ones were.
            tensors = Tensors::default();
            first_buffer = memory.buffers().len();
            mark_graphs(&mut fresh, &calls)?;
        }
        calls.extend(fresh);
    }
    Ok(calls)
}

fn all_steps(builder: &mut InputBuilder) -> Result<Vec<Call>> {
    let description = builder.step.description.clone();
    if let Some(pipeline) = description.pipeline() {
        return (pipeline.build)(&pipeline.knobs, builder);
    }
    let mut calls = Vec::new();
    for step in description.steps(builder.step.recipe.name())? {
        calls.extend(builder.add_step(step)?);
    }
    Ok(calls)
}

fn lengths_in_round(common: &Common, round: usize) -> Vec<Lengths> {
    let mut lengths = common.lengths();
    if round > 0 && common.decode_steps > 0 {
        for sequence in &mut lengths {
            *sequence = Lengths { q: 1, k: sequence.k + round };
        }
    }
    lengths
}

/// How many of its keys each sequence has in a round. A server captures its graphs on the shortest
/// sequences, and later pads its batches with empty ones.
fn live_keys(common: &Common, lengths: &[Lengths], round: usize, random: Random) -> Vec<usize> {
    let live = |(sequence, &Lengths { q, k }): (usize, &Lengths)| match round {
        0 if common.replays > 0 => q.min(k),
        2.. if common.replays > 0 && (sequence + round).is_multiple_of(3) => 0,
        2.. if common.replays > 0 => random.below(sequence, k + 1),
        _ => k,
    };
    lengths.iter().enumerate().map(live).collect()
}

/// The calls of the first round are captured, and those of later ones replay them.
fn mark_graphs(round: &mut [Call], earlier: &[Call]) -> Result<()> {
    let layout = |call: &Call| {
        let views = call.inputs.values().chain(call.outputs.values());
        let views = views.map(|view| (view.offset, view.shape.clone(), view.strides.clone()));
        (call.params.clone(), Vec::from_iter(views))
    };
    for (number, call) in round.iter_mut().enumerate() {
        call.graph =
            Some(if earlier.is_empty() { Graph::Capture(number) } else { Graph::Replay(number) });
        let repeats = earlier.is_empty() || earlier.get(number).map(layout) == Some(layout(call));
        ensure!(
            repeats,
            "`replays` needs the same shapes in every round, and those of {} vary",
            call.op
        );
    }
    Ok(())
}
