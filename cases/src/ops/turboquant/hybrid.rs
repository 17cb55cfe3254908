//! Runs a plan: the attention layers and the recurrent states of a hybrid model share one pool.
//!
//! The pool is one buffer, so the verdict on each call covers every byte of it.

use anyhow::{Context, Result, ensure};
use kernproof_reference::call::Call;
use kernproof_reference::planners::kv_cache::layer::{Kind, Layer, State};
use kernproof_reference::planners::kv_cache::pool::{PlanKvCache, PoolPlan};
use kernproof_reference::{DType, GUARD_BYTES, Memory, POISON, View, typed};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::PackedCache;
use super::attention::Attention;
use crate::batch::Lengths;
use crate::builder::{InputBuilder, Tensors};
use crate::common::Common;
use crate::description::Description;
use crate::ops::page_pool::PageShape;
use crate::ops::recurrent::layer as recurrent;
use crate::paging::Paging;
use crate::recipe::Pipeline;
use crate::step::Step;

const STEPS: [&str; 2] = ["turboquant_encode", "turboquant_attention"];
const PLANNER: &str = "plan_kv_cache";
/// The model is cut down to this number of periods.
const PERIODS: u64 = 2;
/// A period has this number of recurrent layers, and one attention layer.
const STATES: usize = 3;

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Hybrid {
    /// The steps [run a plan](pages.md#plans-are-run): they write and read two attention layers, in a
    /// pool that those share with `states`.
    hybrid: bool,
    /// The states of a recurrent layer, each `{ shape, dtype }`.
    states: Vec<State>,
}

impl Pipeline for Hybrid {
    const SWITCH: &str = "hybrid";
    const READS_PARAMS_OF: &[&str] = &[PLANNER];

    fn operations(_: &Common) -> Vec<&'static str> {
        STEPS.into()
    }

    fn steps(&self, description: &Description) -> Result<Vec<Step>> {
        let request = self.request(description, &description.common().lengths())?;
        steps_on(description, planned_page(&request)?)
    }

    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>> {
        self.calls(builder, None)
    }
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct WholeHybrid {
    /// As `hybrid`, and the six recurrent layers run too: a convolution, and a gated delta rule on its output.
    whole_hybrid: bool,
    /// The states of a recurrent layer: the convolution's, and then the recurrence's.
    states: Vec<State>,
}

impl WholeHybrid {
    fn of_attention(&self) -> Hybrid {
        Hybrid { hybrid: true, states: self.states.clone() }
    }
}

impl Pipeline for WholeHybrid {
    const SWITCH: &str = "whole_hybrid";
    const READS_PARAMS_OF: &[&str] = &[PLANNER];

    fn operations(_: &Common) -> Vec<&'static str> {
        [recurrent::STEPS, STEPS].concat()
    }

    fn steps(&self, description: &Description) -> Result<Vec<Step>> {
        let own = recurrent::Layer::new(&self.states)?.steps(description)?;
        Ok([own, self.of_attention().steps(description)?].concat())
    }

    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>> {
        self.of_attention().calls(builder, Some(&recurrent::Layer::new(&self.states)?))
    }
}

impl Hybrid {
    /// Without a `recurrent` layer to run, the states hold random bytes.
    fn calls(
        &self,
        builder: &mut InputBuilder,
        recurrent: Option<&recurrent::Layer>,
    ) -> Result<Vec<Call>> {
        let InputBuilder { lengths, random, .. } = *builder;
        let description = builder.step.description.clone();
        let cache = cache_knobs(&description)?;
        let mut request = self.request(&description, lengths)?;
        let page = planned_page(&request)?;

        // The states of a sequence take block ids too, one for each of their groups.
        let states = std::iter::repeat_n(Lengths { q: 1, k: 1 }, STATES * lengths.len());
        let owners = Vec::from_iter(lengths.iter().copied().chain(states));
        let mut paging = cache.pool.deal(&owners, page, random.named("pool"));
        let state_blocks = paging.tables.split_off(lengths.len());
        paging.pages.retain(|page| page.owner.is_none_or(|(sequence, _)| sequence < lengths.len()));
        request.memory_bytes = Some((paging.pool_pages() * page.pitch) as u64 * PERIODS);
        let plan = request.plan()?;
        let layers = lay_out(builder.memory, &plan, &paging)?;

        let state_bytes = request.expanded()?[0].content()? as usize;
        let (attention_group, state_groups) =
            plan.groups.split_last().context("the plan has no groups")?;
        let mut calls = Vec::new();
        for (group, blocks) in state_groups.iter().zip(state_blocks.chunks(lengths.len())) {
            for layer in group {
                let random = random.named("states").at(*layer);
                builder.memory.write_rows(
                    &layers[*layer],
                    blocks.len(),
                    |sequence, bytes: &mut [u8]| {
                        bytes.fill(POISON);
                        for (at, byte) in bytes[..state_bytes].iter_mut().enumerate() {
                            *byte = random.at(sequence).below(at, 255) as u8;
                        }
                        blocks[sequence][0]
                    },
                );
                if let Some(recurrent) = recurrent {
                    let slots = Paging { tables: blocks.to_vec(), ..paging.clone() };
                    calls.extend(recurrent.build(builder, &layers[*layer], &slots, random)?);
                }
            }
        }

        for layer in attention_group {
            let tensors = Tensors::new([("cache", layers[*layer].clone())], Some(paging.clone()));
            let mut builder = builder.nested(random.at(*layer), tensors);
            builder.design_random = builder.random;
            let designer = cache.layer.designer(&builder)?;
            let cached = |lengths: &Lengths| lengths.k.saturating_sub(lengths.q);
            cache.fill(&mut builder, &designer, (&layers[*layer], &paging), &cached)?;
            for step in steps_on(&description, page)? {
                calls.extend(builder.add_step(step)?);
            }
        }
        Ok(calls)
    }

    /// The planner's parameters, but for its budget.
    fn request(&self, description: &Description, lengths: &[Lengths]) -> Result<PlanKvCache> {
        ensure!(!self.states.is_empty(), "`hybrid` needs a geometry with `states`");
        let state = Layer {
            states: Some(self.states.clone()),
            count: STATES as u64,
            ..Layer::new(Kind::Mamba)
        };
        let cache = cache_knobs(description)?;
        let slot = cache.slot()?;
        let attention = Layer {
            block_size: cache.block_size()? as u64,
            num_kv_heads: cache.layer.kv_heads as u64,
            head_size: Some(slot.width as u64),
            cache_dtype: typed::decode(serde_json::to_value(slot.preset)?)?,
            ..Layer::new(Kind::Full)
        };
        Ok(PlanKvCache {
            layers: Some(vec![state, attention]),
            repeat: PERIODS,
            max_model_len: lengths.iter().map(|lengths| lengths.k.max(1) as u64).max(),
            ..Step::new(PLANNER, description)?.params()?
        })
    }
}

fn cache_knobs(description: &Description) -> Result<PackedCache> {
    Ok(Step::new("turboquant_attention", description)?.knobs::<Attention>()?.cache)
}

/// The page that the planner gives the attention layers.
fn planned_page(request: &PlanKvCache) -> Result<PageShape> {
    let attention = request.settled()?.pop().context("the plan has no layers")?;
    Ok(PageShape { tokens: attention.block_size as usize, pitch: attention.page()? as usize })
}

/// The steps of one layer. The plan decides their pages, whatever the case says.
fn steps_on(description: &Description, page: PageShape) -> Result<Vec<Step>> {
    let planned = [("params.block_size", page.tokens.into()), ("page_padding", Value::Null)];
    let description = description.with(&planned)?;
    STEPS.into_iter().map(|op| Step::new(op, &description)).collect()
}

/// Adds one poisoned buffer, and returns each layer's pages in it. Only the blocks of `paging` exist.
fn lay_out(memory: &mut Memory, plan: &PoolPlan, paging: &Paging) -> Result<Vec<View>> {
    let layers = || {
        let layers = plan.layer_offsets.iter().zip(&plan.page_strides);
        layers.map(|(offset, stride)| (*offset as usize, *stride as usize))
    };
    let resident = |(offset, stride): (usize, usize)| {
        let ids = paging.resident.iter();
        ids.map(move |ids| offset + ids.start * stride..offset + ids.end * stride)
    };
    let mut used = Vec::from_iter(layers().flat_map(resident));
    used.sort_by_key(|range| range.start);
    let buffer = memory.add_guarded((plan.num_blocks * plan.bytes_per_block) as usize, used)?;
    let view = |(offset, stride)| {
        View::packed(buffer, GUARD_BYTES + offset, DType::U8, &[plan.num_blocks as usize, stride])
    };
    Ok(layers().map(view).collect())
}
