//! What a recipe builds its inputs with.
//!
//! Steps are joined by name: an operation takes a tensor that an earlier step left under the name
//! of one of its inputs, and the rest are generated.

use std::collections::BTreeSet;
use std::ops::{Index, Range};

use anyhow::{Result, ensure};
use kernproof_reference::call::{Call, Views};
use kernproof_reference::{DType, Memory, Params, View};

use crate::batch::{Lengths, Packing, Row};
use crate::common::{Common, Strides, Unused};
use crate::layout::Layout;
use crate::paging::Paging;
use crate::random::Random;
use crate::step::Step;
use crate::values::fill_with;

/// The name of a tensor, as its operation knows it.
pub type Name = &'static str;

/// Builds the calls of one round.
pub struct InputBuilder<'a> {
    /// The step that is being built.
    pub step: Step,
    pub common: &'a Common,
    /// The batch of this round.
    pub lengths: &'a [Lengths],
    /// How many keys of each sequence exist in this round. Shapes follow `lengths`.
    pub live: &'a [usize],
    pub random: Random,
    /// The stream for designed values, on which the steps of a pipeline must agree.
    pub design_random: Random,
    /// Padding varies from buffer to buffer, counting from this one.
    pub first_buffer: usize,
    pub memory: &'a mut Memory,
    pub tensors: Tensors,
}

/// What the steps so far have left.
#[derive(Default)]
pub struct Tensors {
    views: Views,
    /// The tensors that a decode step takes over from the round before it.
    lasting: BTreeSet<String>,
    /// The pages of the cache that the steps share.
    pub paging: Option<Paging>,
}

impl Tensors {
    pub fn new(given: impl IntoIterator<Item = (Name, View)>, paging: Option<Paging>) -> Self {
        let views = given.into_iter().map(|(name, view)| (name.to_owned(), view)).collect();
        Self { views, lasting: BTreeSet::new(), paging }
    }

    pub fn has(&self, name: &str) -> bool {
        self.views.contains_key(name)
    }

    pub fn insert(&mut self, name: &str, view: View) {
        self.views.insert(name.to_owned(), view);
    }

    pub fn remove(&mut self, name: &str) -> Option<View> {
        self.views.remove(name)
    }

    /// Keeps a cache or a state for the rounds that `decode_steps` adds.
    pub fn keep_between_rounds(&mut self, name: &str) {
        self.lasting.insert(name.to_owned());
    }

    pub fn for_next_round(mut self) -> Self {
        self.views.retain(|name, _| self.lasting.contains(name));
        self
    }

    pub fn views(&self, names: &[Name]) -> Views {
        names.iter().map(|name| ((*name).to_owned(), self[name].clone())).collect()
    }
}

impl Index<&str> for Tensors {
    type Output = View;

    fn index(&self, name: &str) -> &View {
        &self.views[name]
    }
}

impl InputBuilder<'_> {
    /// A builder on the same memory in which only these tensors exist.
    pub fn nested(&mut self, random: Random, tensors: Tensors) -> InputBuilder<'_> {
        InputBuilder { step: self.step.clone(), random, memory: self.memory, tensors, ..*self }
    }

    /// Has a step's recipe build its calls.
    pub fn add_step(&mut self, step: Step) -> Result<Vec<Call>> {
        let recipe = step.recipe;
        let design = self.common.design;
        ensure!(
            recipe.designs.contains(&design),
            "{} has no `design` {}",
            recipe.name(),
            format!("{design:?}").to_lowercase()
        );
        self.step = step;
        (recipe.build)(self)
    }

    /// Makes the step's one call, on the tensors of these names.
    pub fn call(&mut self, inputs: &[Name]) -> Result<Vec<Call>> {
        Ok(vec![self.call_on(self.tensors.views(inputs), Params::new())?])
    }

    /// Makes a call with further parameters. An output goes to a new buffer, or to the tensor
    /// `out.NAME` if there is one.
    pub fn call_on(&mut self, inputs: Views, further: Params) -> Result<Call> {
        let mut params = self.step.call_params();
        params.extend(further);
        let mut call = Call::new(self.step.recipe.name(), &params, inputs, self.memory)?;
        for output in call.describe_outputs(self.memory)?.iter().filter(|output| !output.in_place) {
            let view = match self.tensors.remove(&format!("out.{}", output.name)) {
                Some(given) => given,
                None => self.allocate(output.name, output.dtype, &output.shape, None)?,
            };
            call.outputs.insert(output.name.to_owned(), view);
        }
        self.tensors.views.extend(call.outputs.clone());
        Ok(call)
    }

    /// The strides of the tensor that is allocated `ahead` places after the next one.
    pub fn layout(&self, dtype: DType, shape: &[usize], ahead: usize) -> Result<Layout> {
        let variety = self.memory.buffers().len() - self.first_buffer + ahead;
        Layout::new(dtype, shape, self.common.strides, variety)
    }

    /// Adds a poisoned tensor. If `used` is given, only those entries of its first axis exist.
    pub fn allocate(
        &mut self,
        name: Name,
        dtype: DType,
        shape: &[usize],
        used: Option<&[Range<usize>]>,
    ) -> Result<View> {
        let view = self.layout(dtype, shape, 0)?.place(self.memory, used)?;
        self.tensors.insert(name, view.clone());
        Ok(view)
    }

    /// Generates a tensor row by row, unless an earlier step left one of this name. `fill` gets a
    /// stream for the row and the row's number.
    pub fn generate(
        &mut self,
        name: Name,
        dtype: DType,
        shape: &[usize],
        fill: impl Fn(Random, usize, &mut [f64]) + Sync,
    ) -> Result<Name> {
        if !self.tensors.has(name) {
            let view = self.allocate(name, dtype, shape, None)?;
            let random = self.random.named(name);
            self.memory.write_rows(&view, view.rows(), |row, values| {
                fill(random.at(row), row, values);
                row
            });
        }
        Ok(name)
    }

    /// Generates normal values in the case's type.
    pub fn noise(&mut self, name: Name, shape: &[usize], deviation: f64) -> Result<Name> {
        self.generate(name, self.common.dtype, shape, |random, _, row| random.fill(deviation, row))
    }

    /// Generates an index for each row.
    pub fn per_row(
        &mut self,
        name: Name,
        rows: &[Row],
        value: impl Fn(&Row) -> f64 + Sync,
    ) -> Result<Name> {
        self.generate(name, self.common.index_dtype, &[rows.len()], |_, _, values| {
            fill_with(values, |at| value(&rows[at]));
        })
    }

    /// Adds a tensor of indices, also if an earlier step left one of this name.
    pub fn indices(&mut self, name: Name, shape: &[usize], values: &[f64]) -> Result<Name> {
        self.integers(name, self.common.index_dtype, shape, values)
    }

    /// Adds `slot_mapping`. Serving stacks keep slots in 64 bits, whatever the other indices are.
    pub fn slot_mapping(&mut self, slots: &[f64]) -> Result<Name> {
        self.integers("slot_mapping", DType::I64, &[slots.len()], slots)
    }

    /// Adds the offsets of packed sequences, such as `cu_seqlens_q`.
    pub fn offsets(&mut self, name: Name, packing: &Packing) -> Result<Name> {
        let offsets: Vec<f64> = packing.offsets.iter().map(|offset| *offset as f64).collect();
        self.indices(name, &[offsets.len()], &offsets)
    }

    fn integers(
        &mut self,
        name: Name,
        dtype: DType,
        shape: &[usize],
        values: &[f64],
    ) -> Result<Name> {
        let view = match self.common.strides {
            Strides::Mixed => self.allocate(name, dtype, shape, None)?,
            _ => self.memory.add_poisoned(dtype, shape)?,
        };
        self.memory.write_rows(&view, view.rows(), |row, into: &mut [f64]| {
            into.copy_from_slice(&values[row * into.len()..][..into.len()]);
            row
        });
        self.tensors.insert(name, view);
        Ok(name)
    }

    /// Packs the sequences, with this number of rows for each.
    pub fn packing(&self, length: impl Fn(&Lengths) -> usize) -> Result<Packing> {
        let has_tokens = self.lengths.iter().any(|lengths| lengths.q > 0);
        ensure!(has_tokens || self.common.no_tokens, "`batch` has no query tokens");
        Ok(Packing::new(self.lengths.iter().map(length)))
    }

    pub fn queries(&self) -> Result<Packing> {
        self.packing(|lengths| lengths.q)
    }

    /// The number of query tokens.
    pub fn tokens(&self) -> Result<usize> {
        Ok(self.queries()?.tokens())
    }

    /// Each query as a row of its own.
    pub fn rows(&self) -> Result<Vec<Row>> {
        let packing = self.queries()?;
        let row = |at: usize| {
            let place = packing.place(at, 1);
            let length = (self.live[place.sequence] + place.token + 1)
                .saturating_sub(self.lengths[place.sequence].q);
            Row { sequence: place.sequence, token: place.token, length }
        };
        Ok((0..packing.tokens()).map(row).collect())
    }

    /// Fails unless the queries of each sequence can be written to a cache as its last keys.
    pub fn require_queries_among_keys(&self) -> Result<()> {
        let fits = self.lengths.iter().all(|lengths| lengths.q <= lengths.k);
        ensure!(fits, "`batch` has a sequence with more new tokens (`q`) than keys (`k`)");
        Ok(())
    }

    /// What a page table holds past the end of a sequence.
    pub fn unused_entry(&self) -> f64 {
        if self.common.unused == Unused::Nan { -1.0 } else { 0.0 }
    }
}
