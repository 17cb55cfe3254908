//! Turns a case's settings into calls on filled buffers.
//!
//! Steps are joined by name: an operation takes a tensor that an earlier step left under the name
//! of one of its inputs, and the rest are generated.

mod attention;
mod cache;
mod cache_write;
mod cast;
mod inkling_prep;
mod merge;
mod quantize;

use anyhow::{Result, bail, ensure};
use kernproof_reference::call::{Call, Views};
use kernproof_reference::{DType, Memory, Operation, Params, View, ops};

use crate::GENERATOR_VERSION;
use crate::design::{Designer, Place, STALE_SPREAD};
use crate::layout::Plan;
use crate::paging::Paging;
use crate::random::Random;
use crate::settings::{Design, Lengths, Settings, Unused};

/// Adds an operation's inputs to the scene and names them.
type Builder = fn(&mut Scene) -> Result<Vec<&'static str>>;

fn builder(op: &str) -> Result<(Builder, &'static [Design])> {
    use Design::*;
    Ok(match op {
        "attention" => (attention::inputs, &[Normal, Sunk, Ladder, Flat, Terraced]),
        "merge_attention_states" => (merge::inputs, &[Normal, Sunk]),
        "kv_cache_write" => (cache_write::inputs, &[Normal, Sunk, Ladder, Flat, Terraced, Edges]),
        "inkling_qkv_prep" => (inkling_prep::inputs, &[Normal]),
        "nvfp4_qdq" => (quantize::nvfp4_inputs, &[Normal, Edges]),
        "nm_sparsify" => (quantize::nm_inputs, &[Normal, Edges]),
        "cast" => (cast::inputs, &[Edges]),
        _ => bail!("no inputs can be generated for {op}"),
    })
}

/// A case, ready to run: its calls in order, on one memory. Outputs are poisoned.
pub struct Instance {
    pub memory: Memory,
    pub calls: Vec<Call>,
}

pub fn instance(id: &str, op: &str, settings: &Settings, seed: u64) -> Result<Instance> {
    let random = Random::new(seed).at(GENERATOR_VERSION as usize).named(id);
    let attention =
        ops::attention::Settings::parse(&settings.params_of(Operation::named("attention")?))?;
    let first = settings.lengths();
    let decode =
        |round: usize| first.iter().map(|lengths| Lengths { q: 1, k: lengths.k + round }).collect();
    let rounds: Vec<Vec<Lengths>> =
        std::iter::once(first.clone()).chain((1..=settings.decode_steps).map(decode)).collect();

    let (mut memory, mut tensors, mut paging, mut calls) =
        (Memory::default(), Views::new(), None, Vec::new());
    for (round, lengths) in rounds.iter().enumerate() {
        let random = if round == 0 { random } else { random.at(round) };
        let designer = &Designer::new(settings, &attention, lengths, random);
        let mut scene = Scene {
            settings,
            attention: &attention,
            lengths,
            designer,
            random,
            memory,
            tensors,
            paging,
        };
        for (at, op) in settings.step_names(op).into_iter().enumerate() {
            calls.push(scene.step(op, settings.steps.get(at).map(|step| &step.params))?);
        }
        Scene { memory, tensors, paging, .. } = scene;
        tensors.retain(|name, _| name.ends_with("_cache"));
    }
    Ok(Instance { memory, calls })
}

struct Scene<'a> {
    settings: &'a Settings,
    /// Designs and caches follow the scale, masks and layout that attention will use.
    attention: &'a ops::attention::Settings,
    lengths: &'a [Lengths],
    designer: &'a Designer<'a>,
    random: Random,
    memory: Memory,
    tensors: Views,
    paging: Option<Paging>,
}

impl Scene<'_> {
    fn step(&mut self, op: &str, own_params: Option<&Params>) -> Result<Call> {
        let (build, designs) = builder(op)?;
        let design = self.settings.design;
        ensure!(
            designs.contains(&design),
            "{op} has no `design` {}",
            format!("{design:?}").to_lowercase()
        );
        let inputs =
            build(self)?.into_iter().map(|name| (name.to_owned(), self.tensors[name].clone()));
        let mut params = self.settings.params_of(Operation::named(op)?);
        params.extend(own_params.cloned().unwrap_or_default());
        let mut call = Call::new(op, &params, inputs.collect(), &self.memory)?;
        for output in call.describe_outputs(&self.memory)?.iter().filter(|output| !output.in_place)
        {
            let view = self.allocate(output.dtype, &output.shape)?;
            call.outputs.insert(output.name.to_owned(), view);
        }
        self.tensors.extend(call.outputs.clone());
        Ok(call)
    }

    fn plan(&self, dtype: DType, shape: &[usize], variety: usize) -> Result<Plan> {
        Plan::new(dtype, shape, self.settings.strides, self.memory.buffers().len() + variety)
    }

    fn allocate(&mut self, dtype: DType, shape: &[usize]) -> Result<View> {
        self.plan(dtype, shape, 0)?.place(&mut self.memory, None)
    }

    /// Generates a tensor row by row, unless an earlier step left one of this name.
    fn generate(
        &mut self,
        name: &'static str,
        dtype: DType,
        shape: &[usize],
        fill: impl Fn(Random, usize, &mut [f64]) + Sync,
    ) -> Result<&'static str> {
        if !self.tensors.contains_key(name) {
            let (view, random) = (self.allocate(dtype, shape)?, self.random.named(name));
            self.memory.write_rows(&view, view.rows(), |row, values| {
                fill(random.at(row), row, values);
                row
            });
            self.tensors.insert(name.to_owned(), view);
        }
        Ok(name)
    }

    /// Normal values in the case's type.
    fn noise(
        &mut self,
        name: &'static str,
        shape: &[usize],
        deviation: f64,
    ) -> Result<&'static str> {
        self.generate(name, self.settings.dtype, shape, |random, _, row| {
            random.fill(deviation, row)
        })
    }

    fn indices(
        &mut self,
        name: &'static str,
        shape: &[usize],
        values: &[f64],
    ) -> Result<&'static str> {
        // Serving stacks keep slots in 64 bits, whatever the other indices are.
        let dtype = if name == "slot_mapping" { DType::I64 } else { self.settings.index_dtype };
        let view = self.memory.add_values(dtype, shape, values)?;
        self.tensors.insert(name.to_owned(), view);
        Ok(name)
    }

    fn offsets(&mut self, name: &'static str, packing: &Packing) -> Result<&'static str> {
        let offsets: Vec<f64> = packing.offsets.iter().map(|offset| *offset as f64).collect();
        self.indices(name, &[offsets.len()], &offsets)
    }

    /// How the queries, or the keys, of the batch are packed.
    fn packing(&self, length: impl Fn(&Lengths) -> usize) -> Result<Packing> {
        ensure!(self.lengths.iter().any(|lengths| lengths.q > 0), "`batch` has no query tokens");
        let mut offsets = vec![0];
        self.lengths
            .iter()
            .for_each(|lengths| offsets.push(offsets[offsets.len() - 1] + length(lengths)));
        Ok(Packing { offsets })
    }
}

struct Packing {
    offsets: Vec<usize>,
}

impl Packing {
    fn tokens(&self) -> usize {
        self.offsets[self.offsets.len() - 1]
    }

    /// What a row of a [tokens, heads, width] tensor holds.
    fn place(&self, row: usize, heads: usize) -> Place {
        let sequence = self.offsets.partition_point(|offset| *offset <= row / heads) - 1;
        Place { sequence, token: row / heads - self.offsets[sequence], head: row % heads }
    }
}

/// Turns real values into those that a tensor with this scale stores.
fn descale(row: &mut [f64], scale: f64, dtype: DType) {
    let (factor, largest) = (if scale == 0.0 { 1.0 } else { scale.recip() }, dtype.largest());
    row.iter_mut().for_each(|x| *x = (*x * factor).clamp(-largest, largest));
}

/// Values for memory that a call must not use.
fn unused_values(unused: Unused, random: Random, row: &mut [f64]) {
    match unused {
        Unused::Stale => random.fill(STALE_SPREAD, row),
        Unused::Nan => row.fill(f64::NAN),
    }
}
