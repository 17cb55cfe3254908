//! The cases of `moe_route` and `moe_align`, and the choices of experts that `fused_moe` shares with them.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use kernproof_reference::call::Call;
use kernproof_reference::ops::moe::{align, route};
use kernproof_reference::{DType, element_count};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::weights::add_scales;
use crate::Tag;
use crate::builder::InputBuilder;
use crate::common::{Common, Design};
use crate::cost::Cost;
use crate::footprint::Footprint;
use crate::knobs::required;
use crate::recipe::{Link, Recipe};
use crate::shrink::{Change, fewer, set_if};
use crate::step::Step;
use crate::values::{NEGLIGIBLE_LOGIT, fill_with};

/// The words of a hash table.
const VOCABULARY: usize = 300;
const MAX_CHOICES: usize = 1 << 26;
/// With `Routing::Ends`, this number of tokens at each end have experts.
const END_TOKENS: usize = 8;

/// The two sizes that all three operations follow, although each has at most one as a parameter.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Experts {
    #[serde(rename = "params.num_experts")]
    count: Option<usize>,
    #[serde(rename = "params.top_k")]
    pub top_k: Option<usize>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Routing {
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
    pub fn count(&self) -> Result<usize> {
        required("num_experts", self.count)
    }

    pub fn top_k(&self) -> Result<usize> {
        required("top_k", self.top_k)
    }

    /// Draws `topk_ids`, unless an earlier step chooses them. Returns the experts that may be in use.
    pub fn add_choices(&self, builder: &mut InputBuilder, routing: Routing) -> Result<Vec<usize>> {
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
    pub fn surely_used(&self, tokens: usize, routing: Routing) -> Result<usize> {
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

    pub fn smaller(&self) -> Vec<Change> {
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
    /// Adds the input `expert_scale`.
    expert_scale: bool,
    /// Adds the inputs `hash_table` and `token_ids`.
    hashed: bool,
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
        let route::Params { scoring, num_shared, .. } = builder.step.params()?;
        let shape = [builder.tokens()?, experts.saturating_add(num_shared)];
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
                    (Design::Edges, 1) if scoring == route::Scoring::Sqrtsoftplus => {}
                    (Design::Edges, 0) => row[somewhere] = f64::NAN,
                    (Design::Edges, 1) => row[somewhere] = f64::INFINITY,
                    (Design::Edges, 2) => row.fill(f64::NEG_INFINITY),
                    (Design::Edges, 3) => row[..somewhere].fill(f64::NEG_INFINITY),
                    // exp overflows unless the maximum is subtracted, and a sigmoid is exactly 1.
                    (Design::Edges, 4) => row.iter_mut().for_each(|x| *x += 100.0),
                    // Every sigmoid is 0 in f32, and the weights are not.
                    (Design::Edges, 5) if num_shared > 0 => {
                        row.iter_mut().for_each(|x| *x -= 120.0)
                    }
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
        if self.expert_scale {
            inputs.push(add_scales(builder, "expert_scale", &[experts], 1.0)?);
        }
        if self.hashed {
            let index_dtype = builder.common.index_dtype;
            inputs.push(builder.generate(
                "hash_table",
                index_dtype,
                &[VOCABULARY, top_k],
                |random, _, row| {
                    let mut order = Vec::from_iter(0..experts);
                    random.shuffle(&mut order);
                    fill_with(row, |at| order[at % experts] as f64);
                },
            )?);
            inputs.push(builder.generate(
                "token_ids",
                index_dtype,
                &shape[..1],
                |random, _, row| {
                    fill_with(
                    row,
                    |at| if at == 1 { VOCABULARY - 1 } else { random.below(at, VOCABULARY) } as f64,
                );
                },
            )?);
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
        Ok(!self.bias && !self.hashed && step.params::<route::Params>()?.num_groups <= 1)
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
