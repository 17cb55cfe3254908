//! The states of a case: plain ones, or a pool with shuffled slots.

use anyhow::{Result, ensure};
use kernproof_reference::DType;
use kernproof_reference::call::Call;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::batch::Lengths;
use crate::builder::{InputBuilder, Name, Tensors};
use crate::common::Common;
use crate::footprint::Footprint;
use crate::ops::page_pool::{PagePool, PageShape};
use crate::paging::Paging;
use crate::random::Random;
use crate::values::unused_values;

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct States {
    /// The states lie in the pool `state`. Otherwise the call has the plain form.
    pooled: bool,
    /// Adds the input `num_accepted`, to a pool.
    speculative: bool,
    /// The type of the states: by default f32, and `dtype` for the convolution.
    state_dtype: Option<DType>,
    /// Every third sequence of a pool is padding.
    holes: bool,
    /// The tokens come in this number of calls on one pool, cut anywhere. With `speculative`, each call
    /// has the whole batch, and accepts some drafts of the call before.
    #[schemars(range(min = 1, max = 16))]
    pieces: usize,
    #[serde(flatten)]
    pub pool: PagePool,
}

impl Default for States {
    fn default() -> Self {
        Self {
            pooled: false,
            speculative: false,
            state_dtype: None,
            holes: false,
            pieces: 1,
            pool: PagePool::default(),
        }
    }
}

/// The states of one operation.
pub struct Kept<'a> {
    pub shape: Vec<usize>,
    pub dtype: DType,
    /// Each draft token has a slot of its own.
    pub has_columns: bool,
    /// Fills one row of a live state.
    pub fill: &'a (dyn Fn(Random, &mut [f64]) + Sync),
}

impl States {
    pub fn check(&self, common: &Common) -> Result<()> {
        let needs_a_pool = [
            ("speculative", self.speculative),
            ("holes", self.holes),
            ("pieces", self.pieces > 1),
            ("decode_steps", common.decode_steps > 0),
        ];
        for (key, is_set) in needs_a_pool {
            ensure!(self.pooled || !is_set, "`{key}` needs `pooled`");
        }
        let has_rounds = common.decode_steps + common.replays > 0;
        ensure!(
            self.pieces == 1 || !has_rounds,
            "`pieces` cannot be used with `decode_steps` or `replays`"
        );
        ensure!(
            !self.speculative || common.decode_steps == 0,
            "`speculative` cannot be used with `decode_steps`"
        );
        Ok(())
    }

    pub fn dtype_or(&self, usual: DType) -> DType {
        self.state_dtype.unwrap_or(usual)
    }

    pub fn is_pooled(&self) -> bool {
        self.pooled
    }

    /// M. One more than any sequence drafts, since the call before may have drafted more.
    pub fn most_drafts(&self, common: &Common) -> usize {
        let longest = common.lengths().iter().map(|lengths| lengths.q).max().unwrap_or(0);
        if self.speculative { longest + 1 } else { 1 }
    }

    /// The states that the case has at least.
    pub fn count(&self, footprint: Footprint, common: &Common, kept: &Kept) -> Footprint {
        let sequences = common.lengths().len();
        let shape = |count: usize| [&[count], &kept.shape[..]].concat();
        match self.pooled {
            true => {
                footprint.input("state", kept.dtype, &shape(sequences * self.columns(common, kept)))
            }
            false if common.lengths().iter().any(|lengths| lengths.k > lengths.q) => footprint
                .input("initial_state", kept.dtype, &shape(sequences))
                .output("final_state", kept.dtype, &shape(sequences)),
            false => footprint.output("final_state", DType::F32, &shape(sequences)),
        }
    }

    fn columns(&self, common: &Common, kept: &Kept) -> usize {
        if kept.has_columns { self.most_drafts(common) } else { 1 }
    }

    /// Makes the call or calls. `add_tokens` adds every input but the offsets and those of the states.
    pub fn calls(
        &self,
        builder: &mut InputBuilder,
        kept: &Kept,
        add_tokens: impl Fn(&mut InputBuilder) -> Result<Vec<Name>>,
    ) -> Result<Vec<Call>> {
        let most = vec![self.most_drafts(builder.common); builder.lengths.len()];
        let call = |builder: &mut InputBuilder, drafted: &[usize]| {
            let mut inputs = add_tokens(builder)?;
            inputs.push(builder.offsets("cu_seqlens_q", &builder.queries()?)?);
            inputs.extend(match self.pooled {
                true => self.add_pool(builder, kept, drafted)?,
                false => Vec::from_iter(add_plain(builder, kept)?),
            });
            builder.call(&inputs)
        };
        if self.pieces == 1 {
            return call(builder, &most);
        }
        let (mut calls, mut drafted) = (Vec::new(), most);
        let mut tensors = std::mem::take(&mut builder.tensors);
        for piece in 0..self.pieces {
            let lengths = self.piece(builder.lengths, piece, builder.random.named("cuts"));
            let live = Vec::from_iter(lengths.iter().map(|lengths| lengths.k));
            let nested = builder.nested(builder.random.at(piece), tensors);
            let mut own = InputBuilder { lengths: &lengths, live: &live, ..nested };
            calls.extend(call(&mut own, &drafted)?);
            tensors = own.tensors.for_next_round();
            let written = drafted.iter_mut().zip(&lengths).filter(|(_, lengths)| lengths.q > 0);
            written.for_each(|(drafted, lengths)| *drafted = lengths.q);
        }
        Ok(calls)
    }

    /// The batch of one of the `pieces`.
    fn piece(&self, whole: &[Lengths], piece: usize, random: Random) -> Vec<Lengths> {
        if self.speculative {
            return whole.to_vec();
        }
        let of_sequence = |(sequence, &Lengths { q, k }): (usize, &Lengths)| {
            let cut = |number: usize| match number {
                0 => 0,
                _ => q.min((number * q + random.at(sequence).below(number, q)) / self.pieces),
            };
            Lengths { q: cut(piece + 1) - cut(piece), k: k.saturating_sub(q) + cut(piece + 1) }
        };
        whole.iter().enumerate().map(of_sequence).collect()
    }

    /// `drafted` is how many drafts each sequence can accept.
    fn add_pool(
        &self,
        builder: &mut InputBuilder,
        kept: &Kept,
        drafted: &[usize],
    ) -> Result<Vec<Name>> {
        let InputBuilder { common, lengths, live, .. } = *builder;
        let columns = self.columns(common, kept);
        // Neighbouring sequences accept neighbouring counts, so that a small batch meets most of them.
        let shift = builder.random.named("accepted").below(0, drafted.len() + columns);
        let accepted = Vec::from_iter((0..lengths.len()).map(|b| 1 + (b + shift) % drafted[b]));
        let continues = |b: usize| self.speculative || live[b] > lengths[b].q;
        let paging = self.slots(builder, kept, columns)?;
        if !builder.tensors.has("state") {
            let shape = [&[paging.pool_pages()], &kept.shape[..]].concat();
            builder.allocate("state", kept.dtype, &shape, Some(&paging.resident))?;
            let source = |b: usize| if kept.has_columns { accepted[b] - 1 } else { 0 };
            fill_pool(builder, kept, &paging, |b, column| continues(b) && column == source(b));
        }
        builder.tensors.keep_between_rounds("state");

        let null_slot = builder.step.call_params().get("null_slot").and_then(Value::as_f64);
        let slot = |at: usize| {
            let (b, column) = (at / columns, at % columns);
            // A later piece could start from a slot that such a gap left unwritten.
            let is_gap = self.pieces == 1 && (b, column) == (0, 1);
            let is_hole = self.holes && (b % 3 == 1 || is_gap);
            let is_idle = common.replays > 0 && live[b] == 0;
            let padding = null_slot.filter(|_| b % 6 != 4).unwrap_or(-1.0);
            if is_hole || is_idle { padding } else { paging.tables[b][column] as f64 }
        };
        let slots = Vec::from_iter((0..lengths.len() * columns).map(slot));
        let shape = [lengths.len(), columns];
        let axes = if self.speculative && kept.has_columns { 2 } else { 1 };
        let mut inputs = vec!["state", builder.indices("state_indices", &shape[..axes], &slots)?];
        if self.speculative {
            let counts = Vec::from_iter(accepted.iter().map(|count| *count as f64));
            inputs.push(builder.indices("num_accepted", &shape[..1], &counts)?);
        } else if common.replays > 0 || !(0..lengths.len()).all(continues) {
            inputs.push(builder.generate(
                "has_initial_state",
                DType::U8,
                &shape[..1],
                |_, _, flags| {
                    flags
                        .iter_mut()
                        .enumerate()
                        .for_each(|(b, flag)| *flag = u8::from(continues(b)).into());
                },
            )?);
        }
        Ok(inputs)
    }

    /// The slots that an earlier call dealt, or new ones.
    fn slots(&self, builder: &mut InputBuilder, kept: &Kept, columns: usize) -> Result<Paging> {
        let pitch = builder.layout(kept.dtype, &[&[1], &kept.shape[..]].concat(), 0)?.pitch();
        let owners = vec![Lengths { q: 0, k: columns }; builder.lengths.len()];
        let random = builder.random.named("slots");
        let deal = || self.pool.deal(&owners, PageShape { tokens: 1, pitch }, random);
        Ok(builder.tensors.paging.get_or_insert_with(deal).clone())
    }
}

/// The tensors of a step whose pool is given, with these slots for its sequences.
pub fn in_given_pool(pool: kernproof_reference::View, slots: Paging) -> Tensors {
    Tensors::new([("state", pool)], Some(slots))
}

/// `is_live` says whether a sequence starts from the slot in this column.
fn fill_pool(
    builder: &mut InputBuilder,
    kept: &Kept,
    paging: &Paging,
    is_live: impl Fn(usize, usize) -> bool + Sync,
) {
    let view = builder.tensors["state"].clone();
    let rows = view.rows() / view.shape[0];
    let (random, unused) = (builder.random.named("state"), builder.common.unused);
    builder.memory.write_rows(&view, paging.pages.len() * rows, |at, values| {
        let page = paging.pages[at / rows];
        match page.owner.filter(|(b, column)| is_live(*b, *column)) {
            Some(_) => (kept.fill)(random.at(at), values),
            None => unused_values(unused, random.at(at), values),
        }
        page.id * rows + at % rows
    });
}

fn add_plain(builder: &mut InputBuilder, kept: &Kept) -> Result<Option<Name>> {
    let lengths = builder.lengths;
    if lengths.iter().all(|lengths| lengths.k <= lengths.q) {
        return Ok(None);
    }
    let rows: usize = kept.shape.iter().rev().skip(1).product();
    let shape = [&[lengths.len()], &kept.shape[..]].concat();
    let fill = |random: Random, row: usize, values: &mut [f64]| match lengths[row / rows] {
        Lengths { q, k } if k > q => (kept.fill)(random, values),
        _ => values.fill(0.0),
    };
    builder.generate("initial_state", kept.dtype, &shape, fill).map(Some)
}
