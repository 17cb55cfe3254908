//! Runs a plan: the attention layers and the recurrent states of a hybrid model share one pool.
//!
//! The pool is one buffer, so the verdict on each call covers every byte of it.

use anyhow::{Context, Result, ensure};
use kernproof_reference::call::Call;
use kernproof_reference::ops::kv_plan::layer::{Kind, Layer};
use kernproof_reference::ops::kv_plan::plan::{Plan, Request};
use kernproof_reference::{DType, GUARD_BYTES, POISON, Params, View, typed};

use super::Scene;
use crate::design::Designer;
use crate::paging::Paging;
use crate::settings::Lengths;

pub const STEPS: [&str; 2] = ["turboquant_encode", "turboquant_attention"];
/// The model is cut down to this many periods, each of so many states and one attention layer.
const PERIODS: u64 = 2;
const STATES: usize = 3;

pub(super) fn calls(scene: &mut Scene) -> Result<Vec<Call>> {
    let (settings, lengths) = (scene.settings, scene.lengths);
    let mut request = request(scene)?;
    let attention = request.settled()?.pop().context("the plan has no layers")?;
    let (block_size, page) = (attention.block_size as usize, attention.page()? as usize);

    // The states of a sequence take block ids too, one for each of their groups.
    let states = std::iter::repeat_n(Lengths { q: 1, k: 1 }, STATES * lengths.len());
    let mut paging = scene.shuffled_pages(
        "pool",
        &Vec::from_iter(lengths.iter().copied().chain(states)),
        block_size,
        page,
    );
    let state_blocks = paging.tables.split_off(lengths.len());
    paging.pages.retain(|page| page.owner.is_none_or(|(sequence, _)| sequence < lengths.len()));
    request.memory_bytes = Some((paging.pool_pages() * page) as u64 * PERIODS);
    let plan = request.plan()?;
    let layers = lay_out(scene, &plan, &paging)?;

    let state_bytes = request.expanded()?[0].content()? as usize;
    let (attention_group, state_groups) =
        plan.groups.split_last().context("the plan has no groups")?;
    for (group, blocks) in state_groups.iter().zip(state_blocks.chunks(lengths.len())) {
        for layer in group {
            let random = scene.random.named("states").at(*layer);
            scene.memory.write_rows(&layers[*layer], blocks.len(), |sequence, bytes: &mut [u8]| {
                bytes.fill(POISON);
                let random = random.at(sequence);
                bytes[..state_bytes]
                    .iter_mut()
                    .enumerate()
                    .for_each(|(at, byte)| *byte = random.below(at, 255) as u8);
                blocks[sequence][0]
            });
        }
    }

    let mut calls = Vec::new();
    let params = Params::from_iter([("block_size".to_owned(), block_size.into())]);
    for layer in attention_group {
        let random = scene.random.at(*layer);
        let mut own = settings.clone();
        own.params.extend(params.clone());
        let mut stage = Scene {
            settings: &own,
            designer: &Designer::new(settings, scene.attention, lengths, random),
            random,
            memory: std::mem::take(&mut scene.memory),
            tensors: [("cache".to_owned(), layers[*layer].clone())].into(),
            paging: Some(paging.clone()),
            ..*scene
        };
        stage.fill_turboquant(&layers[*layer], &paging, |lengths| {
            lengths.k.saturating_sub(lengths.q)
        })?;
        for op in STEPS {
            calls.push(stage.step(op, None)?);
        }
        scene.memory = stage.memory;
    }
    Ok(calls)
}

/// The plan's parameters, but for its budget.
fn request(scene: &Scene) -> Result<Request> {
    let settings = scene.settings;
    ensure!(!settings.states.is_empty(), "`hybrid` needs a geometry with `states`");
    let state = Layer {
        states: Some(settings.states.clone()),
        count: STATES as u64,
        ..Layer::new(Kind::Mamba)
    };
    let (slot, block_size) = settings.turboquant()?;
    let attention = Layer {
        block_size: block_size as u64,
        num_kv_heads: settings.kv_heads as u64,
        head_size: Some(slot.width as u64),
        cache_dtype: typed::decode(serde_json::to_value(slot.preset)?)?,
        ..Layer::new(Kind::Full)
    };
    Ok(Request {
        layers: Some(vec![state, attention]),
        repeat: PERIODS,
        max_model_len: scene.lengths.iter().map(|lengths| lengths.k.max(1) as u64).max(),
        ..settings.of("plan_kv_cache")?
    })
}

/// One poisoned buffer, and each layer's pages in it. Only the blocks that `paging` has exist.
fn lay_out(scene: &mut Scene, plan: &Plan, paging: &Paging) -> Result<Vec<View>> {
    let layers = || {
        plan.layer_offsets
            .iter()
            .zip(&plan.page_strides)
            .map(|(offset, stride)| (*offset as usize, *stride as usize))
    };
    let resident = |(offset, stride): (usize, usize)| {
        paging
            .resident
            .iter()
            .map(move |ids| offset + ids.start * stride..offset + ids.end * stride)
    };
    let mut used = Vec::from_iter(layers().flat_map(resident));
    used.sort_by_key(|range| range.start);
    let buffer =
        scene.memory.add_guarded((plan.num_blocks * plan.bytes_per_block) as usize, used)?;
    Ok(layers()
        .map(|(offset, stride)| {
            View::packed(
                buffer,
                GUARD_BYTES + offset,
                DType::U8,
                &[plan.num_blocks as usize, stride],
            )
        })
        .collect())
}
