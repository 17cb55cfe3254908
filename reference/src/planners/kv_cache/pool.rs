//! `plan_kv_cache`: groups of layers that share a block table, the budget, and each layer's place.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::layer::{Kind, Layer, MAX_LAYERS, pages};
use super::unify::{Policy, Unify};
use super::{audit, positive, product, sum};
use crate::error::require;
use crate::params::required;
use crate::planners::Planner;
use crate::{Params, Result};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PlanKvCache {
    /// Required. The model's layers. An entry stands for `count` consecutive layers.
    pub layers: Option<Vec<Layer>>,
    /// The number of times that the whole list of layers occurs in the model.
    pub repeat: u64,
    /// How pages of different sizes are made equal.
    pub policy: Policy,
    /// For `tight`: no block has more tokens. Null is 8,192.
    pub max_block_size: Option<u64>,
    /// For `tight`: every block is a multiple of this. Null is 16.
    pub kernel_block_size: Option<u64>,
    /// Required. The memory that the pool may take.
    pub memory_bytes: Option<u64>,
    /// Required. The tokens of the longest request.
    pub max_model_len: Option<u64>,
    /// Tokens that are scheduled and not yet settled. A sliding window keeps them too.
    pub max_in_flight_tokens: u64,
    /// With prefix caching, each recurrent state keeps a second block.
    pub prefix_caching: bool,
    /// The number of further blocks that a state keeps for speculative decoding.
    pub num_speculative_blocks: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct PoolPlan {
    /// The numbers of the layers that share each block table.
    pub groups: Vec<Vec<usize>>,
    pub group_block_sizes: Vec<u64>,
    pub bytes_per_block: u64,
    pub num_blocks: u64,
    pub blocks_per_request: u64,
    pub capacity_tokens: u64,
    /// By layer: where its pages start in the pool.
    pub layer_offsets: Vec<u64>,
    pub page_strides: Vec<u64>,
}

impl Default for PlanKvCache {
    fn default() -> Self {
        Self {
            layers: None,
            repeat: 1,
            policy: Policy::Pad,
            max_block_size: None,
            kernel_block_size: None,
            memory_bytes: None,
            max_model_len: None,
            max_in_flight_tokens: 2048,
            prefix_caching: false,
            num_speculative_blocks: 0,
        }
    }
}

/// The numbers of the items with equal keys, in order of first appearance.
fn gather<K: PartialEq>(items: impl Iterator<Item = (usize, K)>) -> Vec<Vec<usize>> {
    let mut sets: Vec<(K, Vec<usize>)> = Vec::new();
    for (number, key) in items {
        match sets.iter_mut().find(|set| set.0 == key) {
            Some(set) => set.1.push(number),
            None => sets.push((key, vec![number])),
        }
    }
    sets.into_iter().map(|set| set.1).collect()
}

/// The layers that may share a block table.
fn buckets(layers: &[Layer]) -> Result<Vec<Vec<usize>>> {
    let class = |(layer, page): (&Layer, u64)| match layer.kind {
        Kind::Full | Kind::Mla => (layer.block_size, Kind::Full, None),
        Kind::SlidingWindow => (layer.block_size, layer.kind, layer.sliding_window),
        Kind::Mamba => (layer.block_size, layer.kind, Some(page)),
    };
    Ok(gather(layers.iter().zip(pages(layers)?).map(class).enumerate()))
}

impl PlanKvCache {
    /// One entry for each layer of the model.
    pub fn expanded(&self) -> Result<Vec<Layer>> {
        let listed = required("layers", self.layers.as_deref())?;
        pages(listed)?;
        let counts = listed
            .iter()
            .map(|layer| positive("count", layer.count))
            .collect::<Result<Vec<_>>>()?;
        let total = product(
            "the number of layers",
            &[sum("the number of layers", counts)?, positive("repeat", self.repeat)?],
        )?;
        require!(
            total <= MAX_LAYERS as u64,
            "there are {total} layers, past the limit of {MAX_LAYERS}"
        );
        let copies = |layer: &Layer| {
            std::iter::repeat_n(Layer { count: 1, ..layer.clone() }, layer.count as usize)
        };
        Ok(listed.iter().flat_map(copies).cycle().take(total as usize).collect())
    }

    pub fn unify(&self) -> Result<Unify> {
        let Self { policy, max_block_size, kernel_block_size, .. } = *self;
        Ok(Unify { policy, layers: Some(self.expanded()?), max_block_size, kernel_block_size })
    }

    /// The layers with their final blocks and pages.
    pub fn settled(&self) -> Result<Vec<Layer>> {
        let layers = self.expanded()?;
        if buckets(&layers)?.len() == 1 {
            return Ok(layers);
        }
        match self.unify()?.plan() {
            Ok(unified) => unified.applied(&layers),
            Err(refusal) => self.without_windows(&layers)?.ok_or(refusal),
        }
    }

    /// Where `pad` cannot pad an MLA page, sliding windows may join the other layers as full ones.
    fn without_windows(&self, layers: &[Layer]) -> Result<Option<Vec<Layer>>> {
        let pages = pages(layers)?;
        let has = |kind: Kind| layers.iter().any(|layer| layer.kind == kind);
        let largest = pages.iter().copied().max().unwrap_or(1);
        let stuck = layers
            .iter()
            .zip(pages)
            .find(|(layer, page)| layer.kind == Kind::Mla && !largest.is_multiple_of(*page));
        let Some(block_size) = stuck.map(|(layer, _)| layer.block_size) else { return Ok(None) };
        let agree = layers
            .iter()
            .all(|layer| layer.kind == Kind::SlidingWindow || layer.block_size == block_size);
        if self.policy != Policy::Pad || has(Kind::Mamba) || !has(Kind::SlidingWindow) || !agree {
            return Ok(None);
        }
        let joined = |layer: &Layer| {
            let kind = if layer.kind == Kind::SlidingWindow { Kind::Full } else { layer.kind };
            let layer = Layer { kind, block_size, ..layer.clone() };
            let content = layer.content()?;
            Ok(Layer {
                page_size_padded: layer.page_size_padded.map(|page| page.max(content)),
                ..layer
            })
        };
        layers.iter().map(joined).collect::<Result<_>>().map(Some)
    }

    pub(super) fn longest(&self) -> Result<u64> {
        positive("max_model_len", required("max_model_len", self.max_model_len)?)
    }

    /// What the longest request takes of a layer's group.
    pub(super) fn blocks(&self, layer: &Layer) -> Result<u64> {
        let longest = self.longest()?;
        let block = layer.block_size;
        Ok(match (layer.kind, layer.sliding_window) {
            (Kind::SlidingWindow, Some(window)) => {
                (window - 1).saturating_add(self.max_in_flight_tokens).min(longest).div_ceil(block)
                    + 1
            }
            (Kind::Mamba, _) => {
                self.num_speculative_blocks.saturating_add(1 + u64::from(self.prefix_caching))
            }
            _ => longest.div_ceil(block),
        })
    }

    pub(super) fn capacity(&self, num_blocks: u64, per_request: u64) -> Result<u64> {
        let tokens = num_blocks as f64 / per_request as f64 * self.longest()? as f64;
        sum("`capacity_tokens`", [tokens as u64])
    }

    pub fn plan(&self) -> Result<PoolPlan> {
        let layers = self.settled()?;
        let memory = required("memory_bytes", self.memory_bytes)?;
        let pages = pages(&layers)?;
        let groups = deal(buckets(&layers)?);
        let totals =
            groups.iter().map(|group| sum("a block", group.iter().map(|layer| pages[*layer])));
        let bytes_per_block = totals.collect::<Result<Vec<_>>>()?.into_iter().max().unwrap_or(1);
        let needs = groups
            .iter()
            .map(|group| self.blocks(&layers[group[0]]))
            .collect::<Result<Vec<_>>>()?;
        let num_blocks = positive("memory_bytes", memory)? / bytes_per_block;
        let needed = sum("a request's blocks", needs)?;
        require!(
            needed < num_blocks,
            "{memory} bytes hold {num_blocks} blocks of {bytes_per_block}; one request of {} tokens needs {needed}, and one is reserved",
            self.longest()?
        );

        let mut layer_offsets = vec![0; layers.len()];
        for group in &groups {
            let description = |number: &usize| {
                let layer = &layers[*number];
                let kind = if layer.kind == Kind::SlidingWindow { Kind::Full } else { layer.kind };
                (
                    *number,
                    Layer {
                        kind,
                        head_size_v: layer.head_size_v.or(layer.head_size),
                        ..layer.clone()
                    },
                )
            };
            let mut offset = 0;
            for layer in gather(group.iter().map(description)).concat() {
                (layer_offsets[layer], offset) = (offset, offset + num_blocks * pages[layer]);
            }
        }
        Ok(PoolPlan {
            group_block_sizes: groups.iter().map(|group| layers[group[0]].block_size).collect(),
            groups,
            bytes_per_block,
            num_blocks,
            blocks_per_request: needed,
            capacity_tokens: self.capacity(num_blocks, needed)?,
            layer_offsets,
            page_strides: pages,
        })
    }
}

/// Cuts the buckets into groups of about one size.
fn deal(buckets: Vec<Vec<usize>>) -> Vec<Vec<usize>> {
    let lengths = || buckets.iter().map(Vec::len);
    let least = lengths().min().unwrap_or(1);
    let most = lengths().max().unwrap_or(1);
    let size = if 2 * most < 3 * least { most } else { least };
    let groups = |bucket: &Vec<usize>| {
        let count = bucket.len().div_ceil(size);
        Vec::from_iter(
            (0..count).map(|first| bucket[first..].iter().copied().step_by(count).collect()),
        )
    };
    buckets.iter().flat_map(groups).collect()
}

impl Planner for PlanKvCache {
    const NAME: &str = "plan_kv_cache";

    type Answer = PoolPlan;

    fn answer(&self) -> Result<PoolPlan> {
        self.plan()
    }

    fn faults(&self, theirs: &Params) -> Vec<String> {
        let is_valid =
            self.expanded().is_ok() && self.longest().is_ok() && self.memory_bytes.is_some();
        self.faults_by_rules(is_valid, theirs, |theirs| audit::pool(self, theirs))
    }
}
