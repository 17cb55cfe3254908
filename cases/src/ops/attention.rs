//! The cases of `attention`.

use std::collections::HashSet;

use anyhow::Result;
use kernproof_reference::call::Call;
use kernproof_reference::ops::attention::{self, Align, Params};
use kernproof_reference::{DType, Memory, Op};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::descales::Descales;
use super::kv_cache::{KvCache, add_page_tables};
use super::masks::{Masks, Pattern, add_spans};
use super::one_hot::OneHot;
use super::page_pool::HUGE_OFFSETS;
use crate::Tag;
use crate::batch::{Lengths, Place};
use crate::builder::InputBuilder;
use crate::common::{Common, Design};
use crate::cost::Cost;
use crate::footprint::{Footprint, output_type};
use crate::random::Random;
use crate::recipe::{Link, Recipe};
use crate::shrink::{Change, set_if};
use crate::special::Request;
use crate::step::Step;
use crate::values::{fill_with, is_power_of_two, unused_values};

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Attention {
    #[serde(flatten)]
    cache: KvCache,
    #[serde(flatten)]
    pub masks: Masks,
    /// The type of Q, if it is not `dtype`.
    q_dtype: Option<DType>,
    /// `"per_head"` or `"per_token"` adds the input `sinks`.
    sinks: Sinks,
    /// The type of `sinks`, if it is not f32.
    side_dtype: Option<DType>,
    /// Adds the input `alibi_slopes`.
    alibi: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Sinks {
    #[default]
    None,
    PerHead,
    PerToken,
}

impl Recipe for Attention {
    type Op = attention::Attention;
    const DESIGNS: &[Design] = &[
        Design::Normal,
        Design::Sunk,
        Design::Ladder,
        Design::Flat,
        Design::Terraced,
        Design::Tight,
    ];
    const LINKS: &[Link] = &[];
    const TAGS: &[(Tag, &str)] = &[HUGE_OFFSETS, (Tag::EmptyRows, "masked_rows")];

    fn check(&self, common: &Common) -> Result<()> {
        self.cache.check(common)
    }

    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>> {
        // Bad parameters are refused before the inputs are built.
        Params::parse(&builder.step.call_params())?;
        let common = builder.common;
        let layer = &self.cache.layer;
        let designer = layer.designer(builder)?;
        let queries = builder.queries()?;
        let tokens = queries.tokens();
        let heads = layer.q_heads;

        let q_type = self.q_dtype.unwrap_or(common.dtype);
        let q_scale = builder.step.params::<Params>()?.q_scale;
        let mut scaling = self.cache.scaling(builder, "q", layer.head_size, q_type, q_scale);
        if !q_type.is_fp8() {
            scaling.kind = Descales::None;
        }
        let sharing_heads =
            if scaling.kind == Descales::PerToken { 1 } else { heads / layer.kv_heads };
        let q = builder.generate(
            "q",
            q_type,
            &[tokens, heads, layer.head_size],
            |_, row, values| {
                let place = queries.place(row, heads);
                designer.query(place, values);
                scaling.store(Place { head: place.head / sharing_heads, ..place }, values);
            },
        )?;
        let mut inputs = vec![q, builder.offsets("cu_seqlens_q", &queries)?];
        if layer.page_size.is_some() {
            self.cache.add_paged(builder, &designer, |lengths| lengths.k)?;
            inputs.extend(["k_cache", "v_cache"]);
            inputs.extend(add_page_tables(builder)?);
        } else {
            inputs.extend(self.cache.add_packed(builder, &designer)?);
        }

        if self.sinks != Sinks::None {
            let shape = if self.sinks == Sinks::PerHead { &[heads][..] } else { &[tokens, heads] };
            let level = designer.sink_level();
            let dtype = self.side_dtype.unwrap_or(DType::F32);
            inputs.push(builder.generate("sinks", dtype, shape, |random, _, row| {
                random.fill(1.0, row);
                row.iter_mut().for_each(|sink| *sink += level);
            })?);
        }
        if self.alibi {
            inputs.push(builder.generate(
                "alibi_slopes",
                DType::F32,
                &[heads],
                |_, _, slopes| {
                    fill_with(slopes, |head| libm::exp2(-8.0 * (head + 1) as f64 / heads as f64));
                },
            )?);
        }
        if layer.rel_extent > 0 {
            let fill = |random: Random, row: usize, logits: &mut [f64]| {
                random.fill(if designer.is_tight() { 0.0 } else { 1.0 }, logits);
                if self.cache.evicted {
                    // No key is farther back than position 0.
                    let position = designer.position(queries.place(row, heads));
                    let reach = (position + 1).clamp(0, logits.len() as i64);
                    unused_values(common.unused, random, &mut logits[reach as usize..]);
                }
            };
            let shape = [tokens, heads, layer.rel_extent];
            inputs.push(builder.generate("rel_logits", common.dtype, &shape, fill)?);
        }
        inputs.extend(self.cache.add_descales(builder, &designer)?);
        if scaling.kind != Descales::None {
            inputs.push(self.cache.add_descale(
                builder,
                ("q_descale", scaling),
                (&queries, heads),
            )?);
        }
        inputs.extend(self.masks.add(builder, layer, &designer)?);
        if layer.spans > 0 {
            inputs.push(add_spans(builder, layer.spans)?);
        }
        builder.call(&inputs)
    }

    fn cost(&self, step: &Step) -> Cost {
        self.cache.layer.cost_of_attention(step.common())
    }

    fn footprint(&self, step: &Step) -> Result<Footprint> {
        let common = step.common();
        let layer = &self.cache.layer;
        let params = Params::parse(&step.call_params())?;
        let tokens = common.queries();
        let q_type = self.q_dtype.unwrap_or(common.dtype);
        let v_head_size = self.cache.v_head_size();

        let per_key = (layer.q_heads * (layer.head_size + v_head_size)) as f64;
        let seen = common.lengths().into_iter().flat_map(|lengths| keys_seen(&params, lengths));
        let mut footprint = Footprint::new(step)
            .input("q", q_type, &[tokens, layer.q_heads, layer.head_size])
            .sampled_output("out", output_type(q_type), &[tokens, layer.q_heads, v_head_size])
            .uneven_multiply_adds(tokens, seen.map(|keys| keys as f64 * per_key));
        if layer.rel_extent > 0 {
            let shape = [tokens, layer.q_heads, layer.rel_extent];
            footprint = footprint.input("rel_logits", common.dtype, &shape);
        }
        Ok(self.cache.count_stored(self.masks.count(footprint, layer, &params, common), common))
    }

    fn smaller(&self) -> Vec<Change> {
        self.cache.smaller()
    }

    fn can_be_tight(&self, step: &Step) -> Result<bool> {
        let params: Params = step.params()?;
        let one_hot = OneHot::new(step.common().longest());
        Ok(one_hot.works(self.cache.layer.head_size, params.softcap)
            && params.scale != Some(0.0)
            && self.cache.descales == Descales::None
            && self.masks.mask == Pattern::None
            && [params.k_scale, params.v_scale].into_iter().all(is_power_of_two))
    }

    /// Under any mask, a query sees a key if its sequence has as many keys as queries.
    fn lift(&self, tag: Tag, step: &Step) -> Result<Change> {
        if tag != Tag::EmptyRows {
            return Ok(Change::new());
        }
        let params = Params::parse(&step.call_params())?;
        let mut batch = step.common().lengths();
        let has_empty_row = |lengths: &Lengths| keys_seen(&params, *lengths).any(|keys| keys == 0);
        let is_demanded = batch.iter().any(has_empty_row);
        batch.iter_mut().for_each(|lengths| lengths.k = lengths.k.max(lengths.q));
        Ok(set_if(is_demanded, "batch", serde_json::to_value(batch)?))
    }

    /// The keys of a shared prefix belong to no one request.
    fn rows_of_request(
        request: &Request,
        name: &str,
        call: &Call,
        memory: &Memory,
    ) -> Result<Vec<usize>> {
        if !["k", "v", "k_cache", "v_cache"].contains(&name) {
            return request.rows(&call.inputs[name], 0);
        }
        let inputs = call.inputs(memory)?;
        let problem = &attention::Attention::problem(&call.params, &inputs)?;
        let rows = |at: usize| {
            let sequence = &problem.sequences[at];
            let heads = problem.q_heads / problem.group();
            (0..sequence.keys * heads)
                .map(move |row| problem.kv_row(sequence, row / heads, row % heads))
        };
        let others = (0..problem.sequences.len()).filter(|at| *at != request.sequence);
        let shared = HashSet::<_>::from_iter(others.flat_map(rows));
        Ok(rows(request.sequence).filter(|row| !shared.contains(row)).collect())
    }
}

/// The number of keys that `causal`, the windows and the chunks leave to each query of a sequence.
fn keys_seen(params: &Params, lengths: Lengths) -> impl Iterator<Item = i64> {
    let keys = lengths.k as i64;
    let first = if params.causal_align == Align::TopLeft { 0 } else { keys - lengths.q as i64 };
    let reach = |window: i64| if window < 0 { i64::MAX / 2 } else { window.min(i64::MAX / 2) };
    let behind = reach(params.window_left);
    let ahead = if params.causal { 0 } else { reach(params.window_right) };
    let size = params.chunk_size as i64;
    (first..first + lengths.q as i64).map(move |position| {
        let chunk =
            position.checked_div_euclid(size).map_or(0..keys, |at| at * size..(at + 1) * size);
        let start = (position - behind).max(chunk.start).clamp(0, keys);
        (position + ahead + 1).min(chunk.end).clamp(start, keys) - start
    })
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;
    use crate::Catalog;

    #[rstest]
    fn the_keys_seen_are_those_of_the_reference(
        #[values("mixed-short", "empty-rows")] shape: &str,
        #[values(
            "bf16",
            "left9",
            "non-causal",
            "top-left/left3",
            "non-causal/left5/right2",
            "non-causal/chunks7"
        )]
        mask: &str,
    ) {
        let id = format!("attention/1q1kv-d8/{shape}/{mask}/normal");
        let case = Catalog::load(&[]).unwrap().unlisted(&id).unwrap();
        let built = case.build(0).unwrap();
        let call = &built.calls[0];
        let inputs = call.inputs(&built.memory).unwrap();
        let problem = attention::Attention::problem(&call.params, &inputs).unwrap();
        let params = Params::parse(&call.params).unwrap();
        let sequences = case.description.common().lengths().into_iter();
        let pairs: i64 = sequences.flat_map(|lengths| keys_seen(&params, lengths)).sum();
        assert_eq!(attention::Attention::work(&problem).flop, (2 * 16 * pairs) as f64);
    }
}
