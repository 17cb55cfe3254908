//! `unify_page_sizes`: one page size for all layers, by growing blocks and by padding.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::layer::{Kind, Layer, pages};
use super::{audit, lcm, product, round_up, tight};
use crate::error::refuse;
use crate::params::required;
use crate::planners::{FollowUp, Planner};
use crate::{Params, Result};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Unify {
    /// How pages of different sizes are made equal.
    pub policy: Policy,
    /// Required. The layers whose pages are to be made equal.
    pub layers: Option<Vec<Layer>>,
    /// For `tight`: no block has more tokens. Null is 8,192.
    pub max_block_size: Option<u64>,
    /// For `tight`: every block is a multiple of this. Null is 16.
    pub kernel_block_size: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Policy {
    Strict,
    Lcm,
    #[default]
    Pad,
    Tight,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Unified {
    pub input_page_bytes: Vec<u64>,
    pub page_bytes: u64,
    pub block_sizes: Vec<u64>,
    pub padding_bytes: Vec<u64>,
}

impl Unify {
    /// Required. The layers whose pages are to be made equal.
    pub(super) fn layers(&self) -> Result<&[Layer]> {
        required("layers", self.layers.as_deref())
    }

    pub fn plan(&self) -> Result<Unified> {
        let layers = self.layers()?;
        let input = pages(self.layers()?)?;
        let (page, block_sizes) = match self.policy {
            Policy::Tight => tight::search(layers, &input, self.limits()?)?,
            _ => self.by_rule(layers, &input)?,
        };
        let padding = |(layer, block): (&Layer, &u64)| {
            Ok(page - Layer { block_size: *block, ..layer.clone() }.content()?)
        };
        let padding_bytes = layers.iter().zip(&block_sizes).map(padding).collect::<Result<_>>()?;
        Ok(Unified { input_page_bytes: input, page_bytes: page, block_sizes, padding_bytes })
    }

    pub(super) fn limits(&self) -> Result<tight::Limits> {
        tight::Limits::new(self.max_block_size, self.kernel_block_size)
    }

    /// The page and the block sizes under one of the three published policies.
    fn by_rule(&self, layers: &[Layer], input: &[u64]) -> Result<(u64, Vec<u64>)> {
        let largest = input.iter().copied().max().unwrap_or(1);
        let mut smaller =
            input.iter().filter(|page| self.policy == Policy::Lcm && **page < largest);
        let common = smaller.try_fold(1, |common, page| {
            lcm("the least common multiple of the pages", common, *page)
        })?;
        let target = round_up("the common page", largest, common)?;

        let block = |(at, (layer, &page)): (usize, (&Layer, &u64))| {
            let divides = target.is_multiple_of(page);
            let block = layer.block_size;
            let why = match (layer.kind, divides, self.policy) {
                _ if page == target => return Ok(block),
                (Kind::Mamba, _, Policy::Pad) | (Kind::Mamba, false, Policy::Lcm) => {
                    return Ok(block);
                }
                (Kind::Mamba, ..) => "is a state, which cannot grow to",
                (_, true, _) if layer.page_size_padded.is_some() => {
                    "was padded earlier, and cannot grow to"
                }
                (_, true, _) => return product("a block", &[block, target / page]),
                (_, false, Policy::Strict) | (Kind::Mla, false, Policy::Pad) => "does not divide",
                _ => return Ok(block),
            };
            refuse!("layer {at}'s page of {page} bytes {why} the common page of {target}")
        };
        Ok((target, layers.iter().zip(input).enumerate().map(block).collect::<Result<_>>()?))
    }
}

impl Unified {
    /// The layers as they are under this plan.
    pub fn applied(&self, layers: &[Layer]) -> Result<Vec<Layer>> {
        layers
            .iter()
            .zip(&self.block_sizes)
            .map(|(layer, block)| layer.in_page(*block, self.page_bytes))
            .collect()
    }

    /// The share of all pages that is padding.
    pub fn waste(&self) -> f64 {
        let padding: f64 = self.padding_bytes.iter().map(|bytes| *bytes as f64).sum();
        padding / self.page_bytes as f64 / self.padding_bytes.len() as f64
    }

    /// The share by which the page exceeds the largest one that was given.
    pub fn overhead(&self) -> f64 {
        self.page_bytes as f64 / self.input_page_bytes.iter().copied().max().unwrap_or(1) as f64
            - 1.0
    }
}

impl Planner for Unify {
    const NAME: &str = "unify_page_sizes";

    type Answer = Unified;

    fn answer(&self) -> Result<Unified> {
        self.plan()
    }

    fn faults(&self, theirs: &Params) -> Vec<String> {
        let is_valid = self.layers().and_then(pages).is_ok();
        self.faults_by_rules(is_valid, theirs, |theirs| audit::unified(self, theirs))
    }

    fn follow_ups(&self, theirs: &Params) -> Vec<FollowUp> {
        audit::unify_follow_ups(self, theirs).unwrap_or_default()
    }
}
