//! The cases of `moe_route`, `moe_align` and `fused_moe`.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use kernproof_reference::call::Call;
use kernproof_reference::ops::moe::fused::{self, Quant};
use kernproof_reference::ops::moe::{align, route};
use kernproof_reference::{DType, element_count};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::weights::{Weights, operand_values};
use crate::Tag;
use crate::builder::InputBuilder;
use crate::common::{Common, Design};
use crate::cost::Cost;
use crate::footprint::{Footprint, product};
use crate::knobs::{MAX_WIDTH, required};
use crate::random::Random;
use crate::recipe::{Link, Recipe};
use crate::shrink::{Change, any_or_aligned, fewer, set_if};
use crate::step::Step;
use crate::values::{EXACT, NEGLIGIBLE_LOGIT, fill_with, one_or_two};

const MAX_CHOICES: usize = 1 << 26;
/// With `Routing::Ends`, this number of tokens at each end have experts.
const END_TOKENS: usize = 8;
/// The weights of a tight case. Every gate is then at least 14, where its sigmoid is 1, and every h is
/// a power of two times the same number, so that its FP8 code is exact.
const TIGHT_W1: f64 = 8.0;
const TIGHT_W2: f64 = 1.0 / 1024.0;

/// The two sizes that all three operations follow, although each has at most one as a parameter.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
struct Experts {
    #[serde(rename = "params.num_experts")]
    count: Option<usize>,
    #[serde(rename = "params.top_k")]
    top_k: Option<usize>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Routing {
    #[default]
    Random,
    /// Every token takes the last ones.
    Same,
    /// Some ids are -1, and all those of some tokens.
    Dropped,
    /// Only the first and the last eight tokens have experts.
    Ends,
}

impl Experts {
    fn count(&self) -> Result<usize> {
        required("num_experts", self.count)
    }

    fn top_k(&self) -> Result<usize> {
        required("top_k", self.top_k)
    }

    /// Draws `topk_ids`, unless an earlier step chooses them. Returns the experts that may be in use.
    fn add_choices(&self, builder: &mut InputBuilder, routing: Routing) -> Result<Vec<usize>> {
        let experts = self.count()?;
        if builder.tensors.has("topk_ids") {
            return Ok((0..experts).collect());
        }
        let shape @ [tokens, top_k] = [builder.tokens()?, self.top_k()?];
        ensure!(top_k <= experts, "`top_k` is {top_k}, past `num_experts` {experts}");
        ensure!(
            element_count(&shape)? <= MAX_CHOICES,
            "{tokens} tokens times `top_k` are past the limit of {MAX_CHOICES}"
        );
        let mut order = Vec::from_iter(0..experts);
        let mut ids = Vec::new();
        for token in 0..tokens {
            let random = builder.random.named("topk_ids").at(token);
            for choice in 0..top_k {
                order.swap(choice, choice + random.below(choice, experts - choice));
                let is_dropped = || token % 5 == 3 || random.named("dropped").below(choice, 4) == 0;
                ids.push(match routing {
                    Routing::Same => (experts - 1 - choice) as f64,
                    Routing::Dropped if is_dropped() => -1.0,
                    Routing::Ends if token >= END_TOKENS && token + END_TOKENS < tokens => -1.0,
                    _ => order[choice] as f64,
                });
            }
        }
        builder.indices("topk_ids", &shape, &ids)?;
        let used = BTreeSet::from_iter(ids.iter().filter(|id| **id >= 0.0).map(|id| *id as usize));
        Ok(used.into_iter().collect())
    }

    /// A number of experts that random choices are all but certain to reach: the mean, less six
    /// standard deviations and a few more.
    fn surely_used(&self, tokens: usize, routing: Routing) -> Result<usize> {
        if tokens == 0 {
            return Ok(0);
        }
        let experts = self.count()? as f64;
        let top_k = self.top_k()? as f64;
        let (choosers, per_token, certain) = match routing {
            Routing::Random => (tokens, top_k, top_k),
            Routing::Same => (1, top_k, top_k),
            Routing::Dropped => (tokens * 4 / 5, 0.75 * top_k, 0.0),
            Routing::Ends => (tokens.min(2 * END_TOKENS), top_k, top_k),
        };
        let mean = experts * (1.0 - libm::pow(1.0 - per_token / experts, choosers as f64));
        // Both the experts that are missed and the choices that reach no new one bound the variance.
        let variance = (experts - mean).min(choosers as f64 * top_k - mean).max(0.0);
        Ok((mean - 6.0 * variance.sqrt() - 4.0).max(certain).min(experts) as usize)
    }

    fn smaller(&self) -> Vec<Change> {
        let fewer_experts = fewer("params.num_experts", self.count, self.top_k.unwrap_or(1));
        [fewer("params.top_k", self.top_k, 1), fewer_experts].concat()
    }
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Route {
    #[serde(flatten)]
    experts: Experts,
    /// Adds the input `bias`.
    bias: bool,
    /// The type of `bias`, if it is not f32.
    side_dtype: Option<DType>,
    /// The design `edges` has no logit that is NaN or +inf.
    without_nan: bool,
}

impl Recipe for Route {
    type Op = route::MoeRoute;
    const DESIGNS: &[Design] =
        &[Design::Normal, Design::Tied, Design::Edges, Design::Negative, Design::Tight];
    const LINKS: &[Link] = &[];
    const TAGS: &[(Tag, &str)] = &[];

    fn check(&self, _: &Common) -> Result<()> {
        Ok(())
    }

    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>> {
        let Common { dtype, design, spread, .. } = *builder.common;
        let experts = self.experts.count()?;
        let top_k = self.experts.top_k.unwrap_or(1);
        let shape = [builder.tokens()?, experts];
        let mut inputs =
            vec![builder.generate("logits", dtype, &shape, |random, token, row| {
                random.fill(2.0 * spread, row);
                let somewhere = random.named("place").below(0, experts);
                match (design, token % 8) {
                    (Design::Tied, _) => row.iter_mut().for_each(|x| *x = x.round()),
                    // The chosen experts share the weight equally, and their sigmoid is 1.
                    (Design::Tight, _) => {
                        fill_with(row, |at| NEGLIGIBLE_LOGIT * if at < top_k { -1.0 } else { 1.0 });
                        random.named("order").shuffle(row);
                    }
                    (Design::Edges, 0 | 1) if self.without_nan => {}
                    (Design::Edges, 0) => row[somewhere] = f64::NAN,
                    (Design::Edges, 1) => row[somewhere] = f64::INFINITY,
                    (Design::Edges, 2) => row.fill(f64::NEG_INFINITY),
                    (Design::Edges, 3) => row[..somewhere].fill(f64::NEG_INFINITY),
                    // exp overflows unless the maximum is subtracted, and a sigmoid is exactly 1.
                    (Design::Edges, 4) => row.iter_mut().for_each(|x| *x += 100.0),
                    (Design::Edges, 5) => row.iter_mut().for_each(|x| *x -= 40.0),
                    (Design::Edges, 6) => row.fill(0.0),
                    (Design::Edges, _) => row[experts - 1] = 9.0,
                    _ => {}
                }
            })?];
        if self.bias {
            let dtype = self.side_dtype.unwrap_or(DType::F32);
            inputs.push(builder.generate("bias", dtype, &[experts], |random, _, row| {
                random.fill(0.2, row);
                if design == Design::Negative {
                    row.iter_mut().for_each(|bias| *bias -= 2.0);
                }
            })?);
        }
        builder.call(&inputs)
    }

    fn cost(&self, _: &Step) -> Cost {
        Cost::default()
    }

    fn footprint(&self, step: &Step) -> Result<Footprint> {
        let tokens = step.common().queries();
        let logits = [tokens, self.experts.count()?];
        let chosen = [tokens, self.experts.top_k()?];
        Ok(Footprint::new(step)
            .input("logits", step.common().dtype, &logits)
            .reference_holds("logits", &logits)
            .output("topk_ids", DType::I32, &chosen)
            .output("topk_weights", DType::F32, &chosen))
    }

    fn smaller(&self) -> Vec<Change> {
        self.experts.smaller()
    }

    fn can_be_tight(&self, step: &Step) -> Result<bool> {
        Ok(!self.bias && step.params::<route::Params>()?.num_groups <= 1)
    }

    fn lift(&self, tag: Tag, step: &Step) -> Result<Change> {
        let has_nan = step.common().design == Design::Edges;
        Ok(set_if(tag == Tag::NanLogits && has_nan, "without_nan", true))
    }
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Align {
    #[serde(flatten)]
    experts: Experts,
    /// Which experts the tokens choose.
    routing: Routing,
    /// Adds the input `expert_map`, by which this rank has half of the experts, in another order.
    expert_map: bool,
    #[serde(rename = "params.block_size")]
    block_size: Option<usize>,
}

impl Recipe for Align {
    type Op = align::MoeAlign;
    const DESIGNS: &[Design] = &[Design::Normal];
    const LINKS: &[Link] = &[];
    const TAGS: &[(Tag, &str)] = &[];

    fn check(&self, _: &Common) -> Result<()> {
        Ok(())
    }

    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>> {
        self.experts.add_choices(builder, self.routing)?;
        let mut inputs = vec!["topk_ids"];
        if self.expert_map {
            let local =
                |expert: usize| if expert.is_multiple_of(2) { (expert / 2) as f64 } else { -1.0 };
            let mut map = Vec::from_iter((0..self.experts.count()?).map(local));
            builder.random.named("expert_map").shuffle(&mut map);
            inputs.push(builder.indices("expert_map", &[map.len()], &map)?);
        }
        builder.call(&inputs)
    }

    fn cost(&self, _: &Step) -> Cost {
        Cost::default()
    }

    fn footprint(&self, step: &Step) -> Result<Footprint> {
        let choices = step.common().queries() * self.experts.top_k()?;
        let block_size = required("block_size", self.block_size)?;
        let room = align::room_for(choices, self.experts.count()?, block_size, false);
        Ok(Footprint::new(step).input("topk_ids", step.common().index_dtype, &[choices]).output(
            "sorted_ids",
            DType::I32,
            &[room],
        ))
    }

    fn smaller(&self) -> Vec<Change> {
        [self.experts.smaller(), fewer("params.block_size", self.block_size, 1)].concat()
    }
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Fused {
    #[serde(flatten)]
    experts: Experts,
    /// The hidden size.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    in_features: usize,
    /// The width of an expert.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    out_features: usize,
    /// Which experts the tokens choose.
    routing: Routing,
    /// Adds the inputs `w1_bias` and `w2_bias`.
    bias: bool,
    /// The type of `topk_weights`, if it is not f32.
    side_dtype: Option<DType>,
}

impl Default for Fused {
    fn default() -> Self {
        Self {
            experts: Experts::default(),
            in_features: 128,
            out_features: 128,
            routing: Routing::Random,
            bias: false,
            side_dtype: None,
        }
    }
}

impl Recipe for Fused {
    type Op = fused::FusedMoe;
    const DESIGNS: &[Design] = &[Design::Normal, Design::Flat, Design::Spikes, Design::Tight];
    const LINKS: &[Link] = &[];
    const TAGS: &[(Tag, &str)] = &[];

    fn check(&self, _: &Common) -> Result<()> {
        Ok(())
    }

    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>> {
        let Common { dtype, design, spread, .. } = *builder.common;
        let Self { in_features: hidden, out_features: width, .. } = *self;
        let fused::Params { quant, block_shape, .. } = builder.step.params()?;
        let tokens = builder.tokens()?;
        let experts = self.experts.count()?;
        let used = self.experts.add_choices(builder, self.routing)?;
        let choices = [tokens, self.experts.top_k()?];
        let weights_type = self.side_dtype.unwrap_or(DType::F32);
        let mut inputs = vec![
            "topk_ids",
            builder.generate("topk_weights", weights_type, &choices, |random, token, row| {
                // In a tight case one expert of each token counts, so that their sum is exact.
                fill_with(row, |at| match design {
                    Design::Tight => f64::from(at == token % choices[1]),
                    _ => 0.1 + random.uniform(at),
                })
            })?,
            builder.generate("x", dtype, &[tokens, hidden], |random, _, row| {
                operand_values(design, random, spread, row);
                match design {
                    Design::Spikes => {
                        keep_one_in_each_group(row, block_shape[1].max(1), random.named("spike"))
                    }
                    Design::Tight => fill_with(row, |at| EXACT * one_or_two(random, at)),
                    _ => {}
                }
            })?,
        ];
        let block = (quant != Quant::None).then_some(block_shape);
        for (names, shape, tight_size) in [
            (["w1", "w1_scale"], &[experts, 2 * width, hidden], TIGHT_W1),
            (["w2", "w2_scale"], &[experts, hidden, width], TIGHT_W2),
        ] {
            let weights = Weights { names, shape, block, used: Some(&used) };
            inputs.extend(match design {
                Design::Tight => weights.add_single_terms(builder, tight_size)?,
                _ => weights.add(builder)?,
            });
        }
        if self.bias {
            inputs.push(builder.noise("w1_bias", &[experts, 2 * width], spread)?);
            inputs.push(builder.noise("w2_bias", &[experts, hidden], spread)?);
        }
        builder.call(&inputs)
    }

    fn cost(&self, step: &Step) -> Cost {
        let expert = product(&[3, self.in_features, self.out_features]);
        let choices = product(&[step.common().queries(), self.experts.top_k().unwrap_or(1)]);
        let experts = self.experts.count().unwrap_or(1) as f64;
        Cost { elements: expert * choices.min(experts), products: expert * choices }
    }

    fn footprint(&self, step: &Step) -> Result<Footprint> {
        let Self { in_features: hidden, out_features: width, .. } = *self;
        let dtype = step.common().dtype;
        let quant = step.params::<fused::Params>()?.quant;
        let stored = if quant == Quant::None { dtype } else { DType::E4M3 };
        let tokens = step.common().queries();
        let top_k = self.experts.top_k()?;
        let used = self.experts.surely_used(tokens, self.routing)?;
        let footprint = Footprint::new(step);
        let judged = footprint.judged(tokens);
        Ok(footprint
            .input("x", dtype, &[tokens, hidden])
            .input("w1", stored, &[used, 2 * width, hidden])
            .input("w2", stored, &[used, hidden, width])
            .sampled_output("y", dtype, &[tokens, hidden])
            .reference_holds("y", &[judged, top_k, hidden.max(2 * width)])
            .multiply_adds(tokens, product(&[top_k, 3, hidden, width])))
    }

    fn smaller(&self) -> Vec<Change> {
        [
            self.experts.smaller(),
            any_or_aligned("in_features", self.in_features),
            any_or_aligned("out_features", self.out_features),
        ]
        .concat()
    }

    fn can_be_tight(&self, _: &Step) -> Result<bool> {
        Ok(!self.bias)
    }
}

/// Leaves one term in each group. Its FP8 code is then exact, and so is the first product.
fn keep_one_in_each_group(row: &mut [f64], group_size: usize, random: Random) {
    for (number, group) in row.chunks_mut(group_size).enumerate() {
        let kept = random.below(number, group.len());
        let spike = group[kept] * (group.len() as f64).sqrt();
        group.fill(0.0);
        group[kept] = spike;
    }
}
