//! The operations without tensors. A case of one is just its parameters.

use anyhow::{Result, bail};
use kernproof_reference::call::{Call, Views};
use kernproof_reference::{Memory, Operation};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::page_pool::PAGE_SIZE;
use crate::builder::InputBuilder;
use crate::cost::Cost;
use crate::footprint::Footprint;
use crate::knobs::{KnobSet, MAX_WIDTH};
use crate::recipe::{AnyRecipe, Link};
use crate::shrink::Change;

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
struct Planner {
    /// The parameters are meant to be refused.
    refused: bool,
    /// The parameters may be accepted or refused, and the reference says which.
    may_be_refused: bool,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
struct WithPageSize {
    #[serde(flatten)]
    planner: Planner,
    /// The parameter of this name.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    page_size: Option<usize>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
struct WithHeadSize {
    #[serde(flatten)]
    planner: Planner,
    /// The parameter of this name.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    head_size: usize,
}

impl Default for WithHeadSize {
    fn default() -> Self {
        Self { planner: Planner::default(), head_size: 128 }
    }
}

/// The recipe of a planner whose parameters are all set under `params`.
pub fn of_params(op: &str) -> AnyRecipe {
    recipe(op, KnobSet::of::<Planner>(), &[])
}

/// The recipe of a planner that shares `page_size` with the operations on tensors.
pub fn with_page_size(op: &str) -> AnyRecipe {
    recipe(op, KnobSet::of::<WithPageSize>(), &[PAGE_SIZE])
}

/// The recipe of a planner that shares `head_size` with the operations on tensors.
pub fn with_head_size(op: &str) -> AnyRecipe {
    recipe(
        op,
        KnobSet::of::<WithHeadSize>(),
        &[Link::Size { param: "head_size", knob: "head_size" }],
    )
}

fn recipe(op: &str, knobs: KnobSet, links: &'static [Link]) -> AnyRecipe {
    let operation = Operation::named(op).expect("the planner is registered");
    AnyRecipe {
        operation,
        param_defaults: operation.defaults(),
        knobs,
        designs: &[],
        links,
        tags: &[],
        check: |_| Ok(()),
        build,
        cost: |_| Ok(Cost::default()),
        footprint: |step| Ok(Footprint::new(step)),
        smaller: |_| Ok(Vec::new()),
        can_be_tight: |_| Ok(false),
        lift: |_, _| Ok(Change::new()),
        rows_of_request: |_, _, _, _| Ok(Vec::new()),
    }
}

fn build(builder: &mut InputBuilder) -> Result<Vec<Call>> {
    let step = &builder.step;
    let op = step.recipe.name();
    let call = Call::new(op, &step.call_params(), Views::new(), &Memory::default())?;
    let Planner { refused, may_be_refused } = step.knobs()?;
    match (step.recipe.operation.answer(&call.params), refused) {
        _ if may_be_refused => Ok(vec![call]),
        (Err(cause), false) => bail!("{cause}; a case that expects this sets `refused`"),
        (Ok(_), true) => bail!("`refused` is set, but {op} accepts the parameters"),
        _ => Ok(vec![call]),
    }
}
