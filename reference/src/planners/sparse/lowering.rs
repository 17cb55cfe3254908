//! `lower_sparse_config`: from a model's config to the parameters of its sparse attention.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::config::Keys;
pub use super::csa2::Csa2;
use crate::error::{refuse, require};
use crate::params::required;
use crate::planners::Planner;
use crate::{Error, Params, Result};

/// Kernels take lists whose width is a multiple of this.
const LIST_ALIGNMENT: usize = 64;

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct LowerSparseConfig {
    /// Required. A Hugging Face config.json, composite or flattened.
    config: Option<Params>,
    /// `auto` goes by `model_type`.
    algorithm: Algorithm,
    /// The inference engine to plan for.
    engine: Engine,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Algorithm {
    #[default]
    Auto,
    GlmKpool,
    Dsa,
    DeepseekV4,
    Csa2,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Engine {
    #[default]
    Pytorch,
}

/// The sparse attention of a model.
#[derive(Serialize, JsonSchema)]
#[serde(tag = "algorithm", rename_all = "snake_case")]
pub enum SparseConfig {
    GlmKpool {
        /// The budget in tokens.
        index_topk: usize,
        index_kpool: usize,
        index_head_dim: usize,
        index_always_select_tail: bool,
        /// The budget in pools.
        select_k: usize,
        output_width: usize,
        kernel_output_width: usize,
        /// A key and its gate.
        packed_state_dim: usize,
        /// A key, its gate and the pooled key.
        cache_row_dim: usize,
        indices_block_size: usize,
    },
    Dsa {
        #[serde(flatten)]
        indexer: IndexerSizes,
        /// The other layers reuse the latest selection.
        full_indexer_layers: Vec<usize>,
    },
    DeepseekV4 {
        #[serde(flatten)]
        indexer: IndexerSizes,
        window_size: usize,
        /// For each layer: 0 for a window alone, 4 or 128.
        compress_ratios: Vec<usize>,
    },
    Csa2(Csa2),
}

#[derive(Serialize, JsonSchema)]
pub struct IndexerSizes {
    pub index_n_heads: usize,
    pub index_head_dim: usize,
    pub index_topk: usize,
}

impl Planner for LowerSparseConfig {
    const NAME: &str = "lower_sparse_config";

    type Answer = SparseConfig;

    fn answer(&self) -> Result<SparseConfig> {
        self.algorithm.lower(required("config", self.config.as_ref())?)
    }
}

impl Algorithm {
    pub fn of_model_type(model_type: &str) -> Option<Self> {
        match model_type {
            "deepseek_v32" | "glm_moe_dsa" => Some(Self::Dsa),
            "deepseek_v4" => Some(Self::DeepseekV4),
            "deepseek_v41" | "deepseek_v41_text" => Some(Self::Csa2),
            "glm5_next" | "glm5_next_text" => Some(Self::GlmKpool),
            _ => None,
        }
    }

    pub fn lower(self, config: &Params) -> Result<SparseConfig> {
        let keys = &Keys::of(config);
        match self {
            Self::Auto => {
                let model_type: String = keys.required("model_type")?;
                let Some(algorithm) = Self::of_model_type(&model_type) else {
                    refuse!(
                        "{} is {model_type:?}, which has no known sparse attention",
                        keys.name("model_type")
                    )
                };
                algorithm.lower(config)
            }
            Self::GlmKpool => glm_kpool(keys),
            Self::Dsa => Ok(SparseConfig::Dsa {
                indexer: indexer(keys)?,
                full_indexer_layers: full_layers(keys)?,
            }),
            Self::DeepseekV4 => Ok(SparseConfig::DeepseekV4 {
                indexer: indexer(keys)?,
                window_size: keys.positive("sliding_window")?,
                compress_ratios: v4_ratios(keys)?,
            }),
            Self::Csa2 => Csa2::read(keys).map(SparseConfig::Csa2),
        }
    }
}

fn indexer(keys: &Keys) -> Result<IndexerSizes> {
    Ok(IndexerSizes {
        index_n_heads: keys.positive("index_n_heads")?,
        index_head_dim: keys.positive("index_head_dim")?,
        index_topk: keys.positive("index_topk")?,
    })
}

fn glm_kpool(keys: &Keys) -> Result<SparseConfig> {
    const TAIL: &str = "index_kpool_always_select_tail";
    let topk = keys.positive("index_topk")?;
    let pool = keys.positive("index_kpool")?;
    let width = keys.positive("index_head_dim")?;
    require!(
        pool.is_power_of_two(),
        "{} is {pool}, which is no power of two",
        keys.name("index_kpool")
    );
    require!(
        topk.is_multiple_of(pool),
        "{} is {topk}, no multiple of the pool size {pool}",
        keys.name("index_topk")
    );
    require!(
        keys.required(TAIL)?,
        "{} is false; glm_kpool always selects the tail",
        keys.name(TAIL)
    );
    Ok(SparseConfig::GlmKpool {
        index_topk: topk,
        index_kpool: pool,
        index_head_dim: width,
        index_always_select_tail: true,
        select_k: topk / pool,
        output_width: topk + pool - 1,
        kernel_output_width: (topk + pool - 1).next_multiple_of(LIST_ALIGNMENT),
        packed_state_dim: 2 * width,
        cache_row_dim: 3 * width,
        indices_block_size: 1,
    })
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, or a list of strings")]
enum Pattern {
    Letters(String),
    Words(Vec<String>),
}

fn full_layers(keys: &Keys) -> Result<Vec<usize>> {
    let types = keys.per_layer::<String>("indexer_types")?;
    let pattern = keys.optional("index_topk_pattern")?.map(|pattern| match pattern {
        Pattern::Letters(letters) => letters.chars().map(String::from).collect(),
        Pattern::Words(words) => words,
    });
    let number = |key: &str, default: i32| {
        keys.optional(key).map(|value| i64::from(value.unwrap_or(default)))
    };
    let every = number("index_topk_freq", 1)?.max(1);
    let offset = number("index_skip_topk_offset", 2)?;
    let is_full = |layer: &usize| match (&types, &pattern) {
        _ if *layer == 0 => true,
        (Some(types), _) => types[*layer] == "full",
        (_, Some(pattern)) => pattern.get(*layer).is_none_or(|letter| letter != "S"),
        _ => (*layer as i64 - offset + 1).max(0) % every == 0,
    };
    Ok((0..keys.layers()?).filter(is_full).collect())
}

fn v4_ratios(keys: &Keys) -> Result<Vec<usize>> {
    if let Some(types) = keys.per_layer::<String>("layer_types")? {
        let ratio = |kind: String| match kind.as_str() {
            "sliding_attention" => Ok(0),
            "compressed_sparse_attention" => Ok(4),
            "heavily_compressed_attention" => Ok(128),
            _ => refuse!("{} holds {kind:?}, which deepseek_v4 lacks", keys.name("layer_types")),
        };
        return types.into_iter().map(ratio).collect();
    }
    let name = keys.name("compress_ratios");
    let ratios = keys
        .per_layer("compress_ratios")?
        .ok_or_else(|| Error::new(format!("{name} is missing")))?;
    if let Some(ratio) = ratios.iter().find(|ratio| ![0, 4, 128].contains(*ratio)) {
        refuse!("{name} holds {ratio}; the ratios are 0, 4 and 128");
    }
    Ok(ratios)
}
