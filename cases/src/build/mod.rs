//! Turns a case's settings into calls on filled buffers.
//!
//! Steps are joined by name: an operation takes a tensor that an earlier step left under the name
//! of one of its inputs, and the rest are generated.

mod attention;
mod cache;
mod cache_write;
mod cast;
mod hybrid;
mod inkling_prep;
mod linear;
mod merge;
mod moe;
mod quantize;
mod rows;
mod sparse;
mod turboquant;

use anyhow::{Result, bail, ensure};
use kernproof_reference::call::{Call, Graph, Views};
use kernproof_reference::{Buffer, DType, Memory, Operation, Params, View, ops};

pub use hybrid::STEPS as HYBRID_STEPS;
pub use sparse::layer_steps;
pub(crate) use turboquant::key_and_value;

use crate::GENERATOR_VERSION;
use crate::design::{Designer, Place, STALE_SPREAD};
use crate::layout::Plan;
use crate::paging::Paging;
use crate::random::Random;
use crate::settings::{Design, Lengths, Settings, Strides, Unused};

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
        "sparse_attention" => (sparse::attention::inputs, &[Normal, Sunk, Ladder, Flat]),
        "mla_cache_encode" => (sparse::codec::rows, &[Normal, Edges]),
        "mla_cache_decode" => (sparse::codec::cache, &[Normal, Edges]),
        "indexer_logits" | "indexer_topk" => {
            (sparse::indexer::contiguous, &[Normal, Flat, Tied, Close, Negative])
        }
        "indexer_logits_paged" => (sparse::indexer::paged, &[Normal, Flat, Tied, Close, Negative]),
        "topk" => (sparse::topk::inputs, &[Normal, Ladder, Edges, Tied, Close, Negative]),
        "turboquant_encode" => (turboquant::encode, &[Normal, Sunk, Ladder, Flat, Edges]),
        "turboquant_decode" => (turboquant::decode, &[Normal, Edges]),
        "turboquant_attention" => (turboquant::attention, &[Normal, Sunk, Ladder, Flat]),
        "index_to_slot" => (sparse::lists::positions, &[Normal]),
        "softmax_pool" => (sparse::pool::inputs, &[Normal, Sunk]),
        "kpool_expand" => (sparse::lists::pools, &[Normal]),
        "kpool_select" => (sparse::indexer::pooled, &[Normal, Tied, Negative]),
        "fp8_quantize" => (linear::quantize, &[Normal, Edges]),
        "fp8_block_gemm" => (linear::gemm, &[Normal, Flat]),
        "moe_route" => (moe::route, &[Normal, Tied, Edges, Negative]),
        "moe_align" => (moe::align, &[Normal]),
        "fused_moe" => (moe::fused, &[Normal, Spikes]),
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
    let mut whole = Instance { memory: Memory::default(), calls: Vec::new() };
    for settings in settings.runs()? {
        if Operation::named(op)?.is_plain() {
            whole.calls.push(plain(op, &settings)?);
            continue;
        }
        let random =
            if settings.draw == 0 { random } else { random.named("draw").at(settings.draw) };
        let first_buffer = whole.memory.buffers().len();
        let Instance { memory, calls } = one_run(op, &settings, random, whole.memory)?;
        whole = Instance { memory, calls: [whole.calls, calls].concat() };
        if settings.fenced {
            whole.memory.buffers_mut()[first_buffer..].iter_mut().for_each(Buffer::fence);
        }
    }
    Ok(whole)
}

fn one_run(op: &str, settings: &Settings, random: Random, mut memory: Memory) -> Result<Instance> {
    let attention =
        ops::attention::Settings::parse(&settings.params_of(Operation::named("attention")?))?;
    let (first_buffer, mut tensors, mut paging) = (memory.buffers().len(), Views::new(), None);
    let mut calls: Vec<Call> = Vec::new();
    for round in 0..=settings.decode_steps + settings.replays {
        let mut lengths = settings.lengths();
        if round > 0 && settings.decode_steps > 0 {
            lengths
                .iter_mut()
                .for_each(|lengths| *lengths = Lengths { q: 1, k: lengths.k + round });
        }
        let random = if round == 0 { random } else { random.at(round) };
        let mut scene = Scene {
            settings,
            attention: &attention,
            lengths: &lengths,
            live: &live_keys(settings, &lengths, round, random.named("live")),
            designer: &Designer::new(settings, &attention, &lengths, random),
            random,
            first_buffer: if settings.replays > 0 { memory.buffers().len() } else { first_buffer },
            memory,
            tensors,
            paging,
        };
        let mut fresh = scene.steps(op)?;
        Scene { memory, tensors, paging, .. } = scene;
        tensors.retain(|name, _| name.ends_with("_cache") && settings.replays == 0);
        if settings.replays > 0 {
            paging = None;
            mark_graphs(&mut fresh, &calls)?;
        }
        calls.extend(fresh);
    }
    Ok(Instance { memory, calls })
}

/// The one call of an operation without tensors.
fn plain(op: &str, settings: &Settings) -> Result<Call> {
    let (operation, memory) = (Operation::named(op)?, Memory::default());
    let call = Call::new(op, &settings.params_of(operation), Views::new(), &memory)?;
    match (operation.answer(&call.params), settings.refused) {
        (Err(cause), false) => bail!("{cause}; a case that expects this sets `refused`"),
        (Ok(_), true) => bail!("`refused` is set, but {op} accepts the parameters"),
        _ => Ok(call),
    }
}

/// How many of its keys each sequence has in a round. A server captures its graphs on the shortest
/// sequences, and later pads its batches with empty ones.
fn live_keys(settings: &Settings, lengths: &[Lengths], round: usize, random: Random) -> Vec<usize> {
    let live = |(sequence, &Lengths { q, k }): (usize, &Lengths)| match round {
        0 if settings.replays > 0 => q.min(k),
        2.. if settings.replays > 0 && (sequence + round).is_multiple_of(3) => 0,
        2.. if settings.replays > 0 => random.below(sequence, k + 1),
        _ => k,
    };
    lengths.iter().enumerate().map(live).collect()
}

/// The calls of the first round are captured, and those of later ones replay them.
fn mark_graphs(round: &mut [Call], earlier: &[Call]) -> Result<()> {
    let layout = |call: &Call| {
        let views = call.inputs.values().chain(call.outputs.values());
        (
            call.params.clone(),
            Vec::from_iter(
                views.map(|view| (view.offset, view.shape.clone(), view.strides.clone())),
            ),
        )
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

struct Scene<'a> {
    settings: &'a Settings,
    /// Designs and caches follow the scale, masks and layout that attention will use.
    attention: &'a ops::attention::Settings,
    lengths: &'a [Lengths],
    /// The keys of each sequence that exist in this round. Shapes follow `lengths`.
    live: &'a [usize],
    designer: &'a Designer<'a>,
    random: Random,
    /// Padding varies from buffer to buffer, counting from this one.
    first_buffer: usize,
    memory: Memory,
    tensors: Views,
    paging: Option<Paging>,
}

impl Scene<'_> {
    fn steps(&mut self, op: &str) -> Result<Vec<Call>> {
        let settings = self.settings;
        if settings.whole_layer {
            return sparse::layer(self);
        }
        if settings.hybrid {
            return hybrid::calls(self);
        }
        if let ("softmax_pool", Some(longest)) = (op, settings.stream) {
            return sparse::pool::streamed(self, longest);
        }
        let steps = settings.step_names(op).into_iter().enumerate();
        steps
            .map(|(at, op)| self.step(op, settings.steps.get(at).map(|step| &step.params)))
            .collect()
    }

    fn step(&mut self, op: &str, own_params: Option<&Params>) -> Result<Call> {
        let inputs = self.inputs(op)?;
        self.call(op, inputs, own_params)
    }

    fn inputs(&mut self, op: &str) -> Result<Views> {
        let (build, designs) = builder(op)?;
        let design = self.settings.design;
        ensure!(
            designs.contains(&design),
            "{op} has no `design` {}",
            format!("{design:?}").to_lowercase()
        );
        Ok(build(self)?
            .into_iter()
            .map(|name| (name.to_owned(), self.tensors[name].clone()))
            .collect())
    }

    /// An output goes to a new buffer, or to the tensor `out.NAME` if there is one.
    fn call(&mut self, op: &str, inputs: Views, own_params: Option<&Params>) -> Result<Call> {
        let mut params = self.settings.params_of(Operation::named(op)?);
        params.extend(own_params.cloned().unwrap_or_default());
        let mut call = Call::new(op, &params, inputs, &self.memory)?;
        for output in call.describe_outputs(&self.memory)?.iter().filter(|output| !output.in_place)
        {
            let given = self.tensors.remove(&format!("out.{}", output.name));
            let view = given.map_or_else(|| self.allocate(output.dtype, &output.shape), Ok)?;
            call.outputs.insert(output.name.to_owned(), view);
        }
        self.tensors.extend(call.outputs.clone());
        Ok(call)
    }

    fn plan(&self, dtype: DType, shape: &[usize], variety: usize) -> Result<Plan> {
        Plan::new(
            dtype,
            shape,
            self.settings.strides,
            self.memory.buffers().len() - self.first_buffer + variety,
        )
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
        let view = match self.settings.strides {
            Strides::Mixed => self.allocate(dtype, shape)?,
            _ => self.memory.add_poisoned(dtype, shape)?,
        };
        self.memory.write_rows(&view, view.rows(), |row, into: &mut [f64]| {
            into.copy_from_slice(&values[row * into.len()..][..into.len()]);
            row
        });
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
