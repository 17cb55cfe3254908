//! The invariants of a plan, whatever made it. Each function refuses with the first that is broken.

use serde_json::Value;

use super::layer::{Kind, Layer, pages};
use super::pool::{PlanKvCache, PoolPlan};
use super::unify::{Policy, Unified, Unify};
use super::{positive, product, sum};
use crate::error::{refuse, require};
use crate::params::{parse_params, to_params};
use crate::planners::FollowUp;
use crate::{Params, Result};

pub(super) fn unified(call: &Unify, plan: &Unified) -> Result<()> {
    let layers = call.layers()?;
    let Unified { input_page_bytes, page_bytes: page, block_sizes, padding_bytes } = plan;
    let input = pages(layers)?;
    require!(
        *input_page_bytes == input,
        "`input_page_bytes` is {input_page_bytes:?}; expected {input:?}"
    );
    require_lengths(
        layers.len(),
        [("block_sizes", block_sizes), ("padding_bytes", padding_bytes)],
    )?;
    for (at, layer) in layers.iter().enumerate() {
        let block = block_sizes[at];
        let padding = padding_bytes[at];
        let old = layer.block_size;
        require!(
            positive("page_bytes", *page)? >= input[at],
            "the page of {page} bytes is below layer {at}'s own of {}",
            input[at]
        );
        require!(
            block > 0 && block.is_multiple_of(old),
            "layer {at}'s block of {block} is no multiple of its old one of {old}"
        );
        let content = Layer { block_size: block, ..layer.clone() }.content()?;
        require!(
            page.checked_sub(content) == Some(padding),
            "layer {at} has {content} bytes of content and {padding} of padding, which is not the page of {page}"
        );
        if call.policy == Policy::Tight && layer.kind != Kind::Mamba {
            let limits = call.limits()?;
            let obeys = block <= limits.cap && block.is_multiple_of(limits.alignment);
            require!(
                obeys,
                "layer {at}'s block of {block} is no multiple of {} up to {}",
                limits.alignment,
                limits.cap
            );
        }
    }
    if call.policy == Policy::Tight {
        let waste = plan.waste();
        let least = call.plan()?.waste();
        require!(
            waste <= least * (1.0 + 1e-12),
            "the plan wastes a share of {waste}, and {least} is possible"
        );
    }
    Ok(())
}

/// The invariants that tie one plan to others of the same planner.
pub(super) fn unify_follow_ups(call: &Unify, theirs: &Params) -> Result<Vec<FollowUp>> {
    let (layers, plan): (_, Unified) = (call.layers()?, parse_params(theirs)?);
    let ask = |rule, call: Unify, plan: &Unified| FollowUp {
        rule,
        params: to_params(&call),
        answer: to_params(plan),
        may_refuse: false,
    };
    let with = |layers: Vec<Layer>| Unify { layers: Some(layers), ..call.clone() };

    let settled = Unified { input_page_bytes: vec![plan.page_bytes; layers.len()], ..plan.clone() };
    let mut reversed = ask(
        "the layers in reverse give the plan in reverse",
        with(layers.iter().rev().cloned().collect()),
        &plan,
    );
    reversed.answer.values_mut().filter_map(Value::as_array_mut).for_each(|list| list.reverse());
    let mut follow_ups = vec![
        ask("a plan that is fed back stays as it is", with(plan.applied(layers)?), &settled),
        reversed,
    ];
    if matches!(call.policy, Policy::Lcm | Policy::Pad) {
        let strict = ask(
            "where strict has a plan, it is the same",
            Unify { policy: Policy::Strict, ..call.clone() },
            &plan,
        );
        follow_ups.push(FollowUp { may_refuse: true, ..strict });
    }
    Ok(follow_ups)
}

pub(super) fn pool(call: &PlanKvCache, plan: &PoolPlan) -> Result<()> {
    let layers = call.expanded()?;
    let PoolPlan { groups, num_blocks, blocks_per_request: per_request, .. } = plan;
    require_lengths(
        layers.len(),
        [("layer_offsets", &plan.layer_offsets), ("page_strides", &plan.page_strides)],
    )?;
    require_lengths(groups.len(), [("group_block_sizes", &plan.group_block_sizes)])?;
    let mut members = groups.concat();
    members.sort_unstable();
    let is_partition =
        members.into_iter().eq(0..layers.len()) && groups.iter().all(|group| !group.is_empty());
    require!(is_partition, "`groups` does not hold each of the {} layers once", layers.len());
    let bytes = product("the pool", &[*num_blocks, plan.bytes_per_block])?;
    let budget = call.memory_bytes.unwrap_or(0);
    require!(bytes <= budget, "the pool takes {bytes} bytes, past the budget of {budget}");

    let mut needs = Vec::new();
    for (group, &block) in groups.iter().zip(&plan.group_block_sizes) {
        let states = group.iter().filter(|layer| layers[**layer].kind == Kind::Mamba).count();
        require!(
            states == 0 || states == group.len(),
            "the group of layer {} mixes states and attention",
            group[0]
        );
        let members = group
            .iter()
            .map(|at| in_group(*at, &layers[*at], block, plan))
            .collect::<Result<Vec<_>>>()?;
        // A window may also keep all its tokens, like a full layer.
        let least = |layer: &Layer| match layer.kind {
            Kind::SlidingWindow => Ok(call.blocks(layer)?.min(call.longest()?.div_ceil(block))),
            _ => call.blocks(layer),
        };
        needs.extend(members.iter().map(least).collect::<Result<Vec<_>>>()?.into_iter().max());
    }
    regions(plan, bytes)?;
    let needed = sum("a request's blocks", needs)?;
    require!(
        *per_request >= needed,
        "`blocks_per_request` is {per_request}, but the longest request needs {needed}"
    );
    require!(
        per_request < num_blocks,
        "a request needs {per_request} of the {num_blocks} blocks, and one is reserved"
    );
    let claimed = plan.capacity_tokens;
    let capacity = call.capacity(*num_blocks, *per_request)?;
    require!(claimed <= capacity, "`capacity_tokens` is {claimed}, but the blocks hold {capacity}");
    Ok(())
}

/// A layer with its group's block size, which must fit its pages.
fn in_group(at: usize, layer: &Layer, block: u64, plan: &PoolPlan) -> Result<Layer> {
    // A window that joins full layers takes their block, whatever its own was.
    let old = if layer.kind == Kind::SlidingWindow { 1 } else { layer.block_size };
    require!(
        block > 0 && block.is_multiple_of(old),
        "layer {at}'s block of {block} is no multiple of its old one of {old}"
    );
    let grown = Layer { block_size: block, ..layer.clone() };
    let content = grown.content()?;
    let stride = plan.page_strides[at];
    require!(
        content <= stride,
        "layer {at} has {content} bytes in each page, but its stride is {stride}"
    );
    Ok(grown)
}

/// Two pages may overlap only if they have one block id, in different groups.
fn regions(plan: &PoolPlan, pool_bytes: u64) -> Result<()> {
    let mut regions = Vec::new();
    for (number, group) in plan.groups.iter().enumerate() {
        for &layer in group {
            let start = plan.layer_offsets[layer];
            let stride = plan.page_strides[layer];
            let end = sum(
                "a layer's end",
                [start, product("a layer's pages", &[plan.num_blocks, stride])?],
            )?;
            require!(
                end <= pool_bytes,
                "layer {layer}'s pages end at byte {end}, past the pool of {pool_bytes}"
            );
            regions.push((start, end, number, layer));
        }
    }
    regions.sort_unstable();
    for (&(start, end, group, layer), &next) in regions.iter().zip(&regions[1..]) {
        let shares_ids = (next.0, next.1) == (start, end) && next.2 != group;
        if next.0 < end && !shares_ids {
            refuse!("the pages of layers {layer} and {} overlap from byte {} on", next.3, next.0);
        }
    }
    Ok(())
}

fn require_lengths<const N: usize>(expected: usize, lists: [(&str, &Vec<u64>); N]) -> Result<()> {
    for (name, list) in lists {
        require!(
            list.len() == expected,
            "`{name}` has {} entries; expected {expected}",
            list.len()
        );
    }
    Ok(())
}
