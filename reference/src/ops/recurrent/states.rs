//! Which state each sequence starts from, and where its states go.
//!
//! In the plain form, a call takes `initial_state` and gives `final_state`. In the pool form, it updates
//! slots of `state` in place.

use std::collections::HashMap;
use std::ops::Range;

use crate::bind::{Binder, FLOAT, INT};
use crate::error::{refuse, require};
use crate::{DType, Output, Result, Tensor};

const FLAGS: &[DType] = &[DType::U8, DType::I32, DType::I64];
const OF_A_POOL: [&str; 3] = ["state_indices", "has_initial_state", "num_accepted"];

#[derive(Clone)]
pub struct States<'a> {
    /// The pool, or `initial_state`.
    pub tensor: Option<Tensor<'a>>,
    pub is_pool: bool,
    /// The call has `num_accepted`.
    pub is_speculative: bool,
    pub sequences: Vec<Sequence>,
    /// The shape of one state.
    pub shape: Vec<usize>,
}

#[derive(Clone, Debug)]
pub struct Sequence {
    pub tokens: Range<usize>,
    /// It touches no state, and its outputs may hold anything.
    pub is_padding: bool,
    /// The entry of [`States::tensor`] that it starts from. Without one, it starts from 0.
    pub source: Option<usize>,
    /// Its `num_accepted`, or 1.
    pub accepted: usize,
    pub stores: Vec<Store>,
}

/// A state that the call writes.
#[derive(Clone, Copy, Debug)]
pub struct Store {
    /// The number of the sequence's tokens that the state has taken in.
    pub after: usize,
    /// The slot of the pool, or the entry of `final_state`.
    pub entry: usize,
}

/// How an operation keeps the states of draft tokens.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Drafts {
    InSlotsOfTheirOwn,
    InOneSlot,
}

impl<'a> States<'a> {
    /// `axes` are those of one state. The binder must know their sizes, unless the call has a state.
    pub(super) fn bind(
        binder: &mut Binder<'a, '_>,
        axes: &[&'static str],
        null_slot: Option<i64>,
        drafts: Drafts,
    ) -> Result<Self> {
        let tokens = binder.sequences("cu_seqlens_q", binder.size("T"))?;
        binder.define("B", tokens.len(), "`cu_seqlens_q`");
        let is_pool = binder.get("state").is_some();
        let (tensor, sequences) = if is_pool {
            let has_both = binder.get("initial_state").is_some();
            require!(!has_both, "`initial_state` and the pool `state` cannot be used together");
            let pool = binder.required("state", FLOAT, &[&["N"], axes].concat())?;
            (Some(pool), in_a_pool(binder, tokens, null_slot, drafts)?)
        } else {
            if let Some(name) = OF_A_POOL.iter().find(|name| binder.get(name).is_some()) {
                refuse!("`{name}` needs the pool `state`");
            }
            let initial = binder.optional("initial_state", FLOAT, &[&["B"], axes].concat())?;
            let sequence = |(entry, tokens): (usize, Range<usize>)| Sequence {
                stores: vec![Store { after: tokens.len(), entry }],
                tokens,
                is_padding: false,
                source: initial.map(|_| entry),
                accepted: 1,
            };
            (initial, tokens.into_iter().enumerate().map(sequence).collect())
        };
        let shape = axes.iter().map(|axis| binder.size(axis)).collect();
        let is_speculative = binder.get("num_accepted").is_some();
        Ok(Self { tensor, is_pool, is_speculative, sequences, shape })
    }

    pub fn input_name(&self) -> &'static str {
        if self.is_pool { "state" } else { "initial_state" }
    }

    pub fn output_name(&self) -> &'static str {
        if self.is_pool { "state" } else { "final_state" }
    }

    pub fn dtype(&self) -> DType {
        self.tensor.map_or(DType::F32, |tensor| tensor.dtype())
    }

    /// The sequences that are no padding.
    pub fn live(&self) -> impl Iterator<Item = &Sequence> + Clone {
        self.sequences.iter().filter(|sequence| !sequence.is_padding)
    }

    /// The sequence that has this token.
    pub(super) fn owner(&self, token: usize) -> Option<&Sequence> {
        self.sequences.get(self.sequences.partition_point(|one| one.tokens.end <= token))
    }

    /// `out`, which has the type and the shape of `like`, and then the states.
    pub(super) fn outputs(&self, like: Tensor, axes: &'static [&'static str]) -> Vec<Output> {
        let rows = self.sequences.iter().map(|sequence| sequence.tokens.clone());
        let out = Output {
            partly_free: self.sequences.iter().any(|sequence| sequence.is_padding),
            ..Output::float("out", like.dtype(), like.shape()).packing(rows)
        };
        let entries = match self.tensor {
            Some(tensor) => tensor.shape()[0],
            None => self.sequences.len(),
        };
        let shape = [&[entries], &self.shape[..]].concat();
        let states = Output {
            in_place: self.is_pool,
            optional: !self.is_pool,
            ..Output::float(self.output_name(), self.dtype(), &shape).along(axes)
        };
        vec![out, states]
    }

    /// The number of states that the call writes, and the number that its output has.
    pub(super) fn share_written(&self) -> (usize, usize) {
        let written = self.sequences.iter().map(|sequence| sequence.stores.len()).sum();
        (written, self.tensor.map_or(written, |tensor| tensor.shape()[0]))
    }
}

fn in_a_pool(
    binder: &mut Binder,
    tokens: Vec<Range<usize>>,
    null_slot: Option<i64>,
    drafts: Drafts,
) -> Result<Vec<Sequence>> {
    let accepted = binder.optional("num_accepted", INT, &["B"])?.map(|counts| counts.to_vec());
    let continues =
        binder.optional("has_initial_state", FLAGS, &["B"])?.map(|flags| flags.to_vec());
    require!(
        accepted.is_none() || continues.is_none(),
        "`has_initial_state` and `num_accepted` cannot be used together"
    );
    let has_columns = accepted.is_some() && drafts == Drafts::InSlotsOfTheirOwn;
    let axes: &[&str] = if has_columns { &["B", "M"] } else { &["B"] };
    let table = binder.required("state_indices", INT, axes)?;
    let columns = if has_columns { binder.width("M")? } else { 1 };
    let slots = live_slots(table, binder.size("N"), null_slot)?;

    let sequence = |(b, (tokens, slots)): (usize, (Range<usize>, &[Option<usize>]))| {
        let length = tokens.len();
        let idle = |is_padding| Sequence {
            tokens: tokens.clone(),
            is_padding,
            source: None,
            accepted: 1,
            stores: Vec::new(),
        };
        if length == 0 || slots.iter().all(Option::is_none) {
            return Ok(idle(length > 0));
        }
        let count = accepted.as_ref().map_or(1.0, |counts| counts[b]);
        require!(count >= 1.0, "`num_accepted`[{b}] is {count}; the least is 1");
        require!(
            !has_columns || count <= columns as f64,
            "`num_accepted`[{b}] is {count}, but `state_indices` has {columns} columns"
        );
        let Some(slot) = slots[if has_columns { count as usize - 1 } else { 0 }] else {
            return Ok(idle(true));
        };
        require!(
            !has_columns || length <= columns,
            "sequence {b} has {length} tokens, but `state_indices` has {columns} columns"
        );
        let after_token = |at: usize| Some(Store { after: at + 1, entry: slots[at]? });
        Ok(Sequence {
            source: continues.as_ref().is_none_or(|flags| flags[b] != 0.0).then_some(slot),
            accepted: count as usize,
            stores: match has_columns {
                true => (0..length).filter_map(after_token).collect(),
                false => vec![Store { after: length, entry: slot }],
            },
            ..idle(false)
        })
    };
    tokens.into_iter().zip(slots.chunks(columns)).enumerate().map(sequence).collect()
}

/// The entries of `state_indices`, with `None` for padding.
fn live_slots(table: Tensor, slots: usize, null_slot: Option<i64>) -> Result<Vec<Option<usize>>> {
    let mut seen = HashMap::new();
    let live = |(at, slot): (usize, f64)| {
        if slot < 0.0 || null_slot.is_some_and(|null| slot == null as f64) {
            return Ok(None);
        }
        let index = |at| table.view.index_of(at);
        require!(
            slot < slots as f64,
            "`state_indices`{:?} is {slot}, but `state` has {slots} slots",
            index(at)
        );
        if let Some(earlier) = seen.insert(slot as usize, at) {
            let (first, second) = (index(earlier), index(at));
            refuse!("`state_indices` names slot {slot} twice, at {first:?} and {second:?}");
        }
        Ok(Some(slot as usize))
    };
    table.to_vec().into_iter().enumerate().map(live).collect()
}
