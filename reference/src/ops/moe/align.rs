//! `moe_align`: sorts the tokens' choices by expert, into whole blocks.
//!
//! A slot is a place in the flattened `topk_ids`. `sorted_ids` lists each expert's slots, padded to a
//! multiple of `block_size`, and `expert_ids` names the expert of each block.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::bind::{Binder, INT, MAX_WIDTH};
use crate::error::refuse;
use crate::expected::require_room;
use crate::params::{required, within};
use crate::{
    Approximation, Confusion, Expected, Fault, Op, Output, Result, Rule, Scope, Tensor, Work,
};

pub struct MoeAlign;

impl Op for MoeAlign {
    const NAME: &str = "moe_align";
    const INPUTS: &[&str] = &["topk_ids", "expert_map"];
    const OUTPUTS: &[&str] = &["sorted_ids", "expert_ids", "num_padded"];
    const CONFUSIONS: &[Confusion] = CONFUSIONS;
    const APPROXIMATIONS: &[Approximation] = &[];

    type Params = Params;
    type Problem<'a> = Problem<'a>;

    fn expect(problem: &Problem, _: &Scope) -> Result<Vec<Expected>> {
        let ids = problem.topk_ids.to_vec();
        let [sorted_ids, expert_ids, num_padded] = problem.outputs();
        let filler = ids.len() as f64;
        let mut slots = vec![Vec::new(); problem.experts];
        for (slot, expert) in
            ids.iter().enumerate().filter(|(_, id)| (0.0..problem.experts as f64).contains(*id))
        {
            slots[*expert as usize].push(slot as f64);
        }
        let mut sorted = Vec::new();
        let mut owners = Vec::new();
        let mut spans = Vec::new();
        for (expert, slots) in slots.iter().enumerate() {
            let local = problem.expert_map.map_or(expert as f64, |map| map.get(expert));
            if local >= 0.0 {
                spans.push(sorted.len()..sorted.len() + slots.len());
                sorted.extend(slots);
                sorted.resize(sorted.len().next_multiple_of(problem.block_size), filler);
                owners.resize(sorted.len() / problem.block_size, local);
            }
        }
        let used = sorted.len() as f64;
        sorted.resize(problem.room, filler);
        owners.resize(expert_ids.shape[0], -1.0);

        // The slots of one expert may stand in any order.
        let sorted = Expected::whole(&sorted_ids, Rule::Values, sorted.clone())?.judged_by(
            move |_, got, _| {
                let mut got = got.to_vec();
                spans.iter().for_each(|span| got[span.clone()].sort_by(f64::total_cmp));
                let column = (0..got.len()).find(|at| got[*at] != sorted[*at])?;
                Some(Fault {
                    column,
                    what: format!(
                        "holds {} where {} is due, once each expert's slots are in order",
                        got[column], sorted[column]
                    ),
                })
            },
        );
        Ok(vec![
            sorted,
            Expected::whole(&expert_ids, Rule::Values, owners)?,
            Expected::whole(&num_padded, Rule::Values, [used])?,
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

const CONFUSIONS: &[Confusion] =
    &[Confusion::new("expert-map-ignored", "keeps every expert under its own number", |call| {
        call.ignore("expert_map")
    })];

pub type Settings = Params; // TEMPORARY
