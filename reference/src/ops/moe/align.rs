//! `moe_align`: sorts the tokens' choices by expert, into whole blocks.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::bind::{Binder, INT, MAX_WIDTH};
use crate::confusion::Confusion;
use crate::error::refuse;
use crate::expected::require_room;
use crate::operation::{parse_params, required, to_params, within};
use crate::{Expected, Fault, Inputs, Operation, Output, Params, Result, Rule, Tensor};

pub(crate) const OPERATION: Operation = Operation {
    name: "moe_align",
    inputs: &["topk_ids", "expert_map"],
    outputs: &["sorted_ids", "expert_ids", "num_padded"],
    signature: |params, inputs| {
        let problem = Problem::bind(params, inputs)?;
        Ok((to_params(&problem.settings), problem.outputs().into()))
    },
    expect: |params, inputs, _| Problem::bind(params, inputs)?.expect(),
    confusions: &[Confusion::new(
        "expert-map-ignored",
        "keeps every expert under its own number",
        |call| call.ignore("expert_map"),
    )],
    ..Operation::with_settings::<Settings>()
};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Required.
    pub num_experts: Option<usize>,
    /// Each expert's slots are padded to a multiple of this. Required.
    pub block_size: Option<usize>,
    /// The length of `sorted_ids` is rounded up to whole blocks.
    pub pad_sorted_ids: bool,
}

pub struct Problem<'a> {
    pub settings: Settings,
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
    pub fn bind(params: &Params, inputs: &Inputs<'a>) -> Result<Self> {
        let settings: Settings = parse_params(params)?;
        let size = |name, value| within(name, required(name, value)?, 1..=MAX_WIDTH);
        let (experts, block_size) =
            (size("num_experts", settings.num_experts)?, size("block_size", settings.block_size)?);
        let mut binder = Binder::new(inputs, OPERATION.inputs)?;
        binder.define("E", experts, "`num_experts`");
        let (topk_ids, expert_map) = (
            binder.required("topk_ids", INT, &["M", "top_k"])?,
            binder.optional("expert_map", INT, &["E"])?,
        );
        binder.width("top_k")?;
        let map = expert_map.map(|map| map.to_vec()).unwrap_or_default();
        if let Some(at) = map.iter().position(|local| !(-1.0..experts as f64).contains(local)) {
            refuse!("`expert_map`[{at}] is {}; expected -1 to {}", map[at], experts - 1);
        }
        let room = room_for(topk_ids.view.count(), experts, block_size, settings.pad_sorted_ids);
        require_room("sorted_ids", 1, room)?;
        Ok(Self { settings, topk_ids, expert_map, experts, block_size, room })
    }

    fn outputs(&self) -> [Output; 3] {
        [
            ("sorted_ids", self.room),
            ("expert_ids", self.room.div_ceil(self.block_size)),
            ("num_padded", 1),
        ]
        .map(|(name, length)| Output::indices(name, &[length]))
    }

    fn expect(&self) -> Result<Vec<Expected>> {
        let (ids, [sorted_ids, expert_ids, num_padded]) = (self.topk_ids.to_vec(), self.outputs());
        let (filler, mut slots) = (ids.len() as f64, vec![Vec::new(); self.experts]);
        for (slot, expert) in
            ids.iter().enumerate().filter(|(_, id)| (0.0..self.experts as f64).contains(*id))
        {
            slots[*expert as usize].push(slot as f64);
        }
        let (mut sorted, mut owners, mut runs) = (Vec::new(), Vec::new(), Vec::new());
        for (expert, slots) in slots.iter().enumerate() {
            let local = self.expert_map.map_or(expert as f64, |map| map.get(expert));
            if local >= 0.0 {
                runs.push(sorted.len()..sorted.len() + slots.len());
                sorted.extend(slots);
                sorted.resize(sorted.len().next_multiple_of(self.block_size), filler);
                owners.resize(sorted.len() / self.block_size, local);
            }
        }
        let used = sorted.len() as f64;
        sorted.resize(self.room, filler);
        owners.resize(expert_ids.shape[0], -1.0);

        // The slots of one expert may stand in any order.
        let sorted = Expected::whole(&sorted_ids, Rule::Values, sorted.clone())?.judged_by(
            move |_, got, _| {
                let mut got = got.to_vec();
                runs.iter().for_each(|run| got[run.clone()].sort_by(f64::total_cmp));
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
}
