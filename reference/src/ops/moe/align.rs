//! `moe_align`: sorts the tokens' choices by expert, into whole blocks.
//!
//! A slot is a place in the flattened `topk_ids`. `sorted_ids` lists each expert's slots, padded to a
//! multiple of `block_size`, and `expert_ids` names the expert of each block.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::bind::{Binder, INT, MAX_WIDTH};
use crate::error::refuse;
use crate::expected::require_room;
use crate::params::{required, within};
use crate::probe::Probe;
use crate::{
    Approximation, Confusion, Expected, Fault, Op, Output, Result, Returned, Rule, Scope, Tensor,
    Work,
};

pub struct MoeAlign;

impl Op for MoeAlign {
    const NAME: &str = "moe_align";
    const INPUTS: &[&str] = &["topk_ids", "expert_map"];
    const OUTPUTS: &[&str] = &["sorted_ids", "expert_ids", "num_padded"];
    const CONFUSIONS: &[Confusion] = CONFUSIONS;
    const APPROXIMATIONS: &[Approximation] = &[];
    const PROBE: Option<Probe> = None;

    type Params = Params;
    type Problem<'a> = Problem<'a>;

    fn expect(problem: &Problem, _: &Scope) -> Result<Vec<Expected>> {
        let blocks = Arc::new(Blocks::new(problem));
        let [sorted_ids, expert_ids, num_padded] = problem.outputs();
        let by_global_id = Vec::from_iter(0..blocks.experts.len());
        let [sorted, owners] = blocks.laid_out(&by_global_id);
        let used = owners.iter().filter(|owner| **owner >= 0.0).count() * problem.block_size;

        let judged = |output: &Output, part: usize, values: Vec<f64>| {
            let blocks = blocks.clone();
            Expected::whole(output, Rule::Values, values).map(|expected| {
                expected.judged_by(move |_, got, returned| blocks.fault(part, got, returned))
            })
        };
        Ok(vec![
            judged(&sorted_ids, 0, sorted)?,
            judged(&expert_ids, 1, owners)?,
            Expected::whole(&num_padded, Rule::Values, [used as f64])?,
        ])
    }

    fn outputs(problem: &Problem) -> Vec<Output> {
        problem.outputs().into()
    }

    fn work(_: &Problem) -> Work {
        Work::MEMORY_ONLY
    }

    fn bind<'a>(settings: Params, binder: &mut Binder<'a, '_>) -> Result<Problem<'a>> {
        let size = |name, value| within(name, required(name, value)?, 1..=MAX_WIDTH);
        let experts = size("num_experts", settings.num_experts)?;
        let block_size = size("block_size", settings.block_size)?;
        binder.define("E", experts, "`num_experts`");
        let topk_ids = binder.required("topk_ids", INT, &["M", "top_k"])?;
        let expert_map = binder.optional("expert_map", INT, &["E"])?;
        binder.width("top_k")?;
        let map = expert_map.map(|map| map.to_vec()).unwrap_or_default();
        if let Some(at) = map.iter().position(|local| !(-1.0..experts as f64).contains(local)) {
            refuse!("`expert_map`[{at}] is {}; expected -1 to {}", map[at], experts - 1);
        }
        let room = room_for(topk_ids.view.count(), experts, block_size, settings.pad_sorted_ids);
        require_room("sorted_ids", 1, room)?;
        Ok(Problem { settings, topk_ids, expert_map, experts, block_size, room })
    }

    fn params(problem: &Problem) -> Params {
        problem.settings.clone()
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    /// Required. The number of experts.
    pub num_experts: Option<usize>,
    /// Each expert's slots are padded to a multiple of this. Required.
    pub block_size: Option<usize>,
    /// The length of `sorted_ids` is rounded up to whole blocks.
    pub pad_sorted_ids: bool,
}

pub struct Problem<'a> {
    pub settings: Params,
    pub topk_ids: Tensor<'a>,
    pub expert_map: Option<Tensor<'a>>,
    pub experts: usize,
    pub block_size: usize,
    /// The length of `sorted_ids`.
    pub room: usize,
}

/// Enough places for any routing.
pub fn room_for(slots: usize, experts: usize, block_size: usize, is_padded: bool) -> usize {
    match slots < experts {
        true => slots * block_size,
        false => (slots + experts * (block_size - 1)).next_multiple_of(if is_padded {
            block_size
        } else {
            1
        }),
    }
}

impl<'a> Problem<'a> {
    fn outputs(&self) -> [Output; 3] {
        [
            ("sorted_ids", self.room),
            ("expert_ids", self.room.div_ceil(self.block_size)),
            ("num_padded", 1),
        ]
        .map(|(name, length)| Output::indices(name, &[length]))
    }
}

/// What the blocks must hold, in whichever order the experts stand.
struct Blocks {
    /// The local id and the slots of each expert that has any, by global id.
    experts: Vec<(f64, Vec<f64>)>,
    size: usize,
    room: usize,
    filler: f64,
}

impl Blocks {
    fn new(problem: &Problem) -> Self {
        let ids = problem.topk_ids.to_vec();
        let local = |expert: usize| problem.expert_map.map_or(expert as f64, |map| map.get(expert));
        let mut experts = Vec::from_iter((0..problem.experts).map(|at| (local(at), Vec::new())));
        let is_expert = |id: &f64| (0.0..problem.experts as f64).contains(id);
        for (slot, expert) in ids.iter().enumerate().filter(|(_, id)| is_expert(id)) {
            experts[*expert as usize].1.push(slot as f64);
        }
        experts.retain(|(local, slots)| *local >= 0.0 && !slots.is_empty());
        Self { experts, size: problem.block_size, room: problem.room, filler: ids.len() as f64 }
    }

    /// `sorted_ids` and `expert_ids`, with the experts in this order.
    fn laid_out(&self, order: &[usize]) -> [Vec<f64>; 2] {
        let mut sorted = Vec::new();
        let mut owners = Vec::new();
        for (local, slots) in order.iter().map(|at| &self.experts[*at]) {
            sorted.extend(slots);
            sorted.resize(sorted.len().next_multiple_of(self.size), self.filler);
            owners.resize(sorted.len() / self.size, *local);
        }
        sorted.resize(self.room, self.filler);
        owners.resize(self.room.div_ceil(self.size), -1.0);
        [sorted, owners]
    }

    /// The order in which the kernel's `expert_ids` first names the experts. Any order serves.
    fn order_of(&self, returned: &Returned) -> Vec<usize> {
        let owners = returned.get("expert_ids").map(Tensor::to_vec).unwrap_or_default();
        let mut first_blocks = HashMap::new();
        for (block, owner) in owners.iter().enumerate() {
            first_blocks.entry(*owner as i64).or_insert(block);
        }
        let mut order = Vec::from_iter(0..self.experts.len());
        // Two experts with one local id cannot be told apart, so they keep the order of global ids.
        let locals = HashSet::<i64>::from_iter(self.experts.iter().map(|expert| expert.0 as i64));
        if locals.len() == order.len() {
            order.sort_by_key(|at| {
                first_blocks.get(&(self.experts[*at].0 as i64)).unwrap_or(&usize::MAX)
            });
        }
        order
    }

    /// What is wrong with the output of this number. An expert's slots may stand in any order.
    fn fault(&self, output: usize, got: &[f64], returned: &Returned) -> Option<Fault> {
        let order = self.order_of(returned);
        let due = &self.laid_out(&order)[output];
        let mut got = got.to_vec();
        let mut start = 0;
        for count in order.iter().map(|at| self.experts[*at].1.len()).filter(|_| output == 0) {
            got[start..][..count].sort_by(f64::total_cmp);
            start += count.next_multiple_of(self.size);
        }
        let column = (0..got.len()).find(|at| got[*at] != due[*at])?;
        let aside = if output == 0 { ", once each expert's slots are in order" } else { "" };
        Some(Fault {
            column,
            what: format!("holds {} where {} is due{aside}", got[column], due[column]),
        })
    }
}

const CONFUSIONS: &[Confusion] =
    &[Confusion::new("expert-map-ignored", "keeps every expert under its own number", |call| {
        call.ignore("expert_map")
    })];
