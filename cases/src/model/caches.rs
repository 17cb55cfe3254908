//! What each layer of a model keeps for a request, as the page planner takes it.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use kernproof_reference::planners::kv_cache::layer::{
    CacheType, Kind, Layer as Cache, State, StateType,
};

use super::compressed_caches::{self, CompressedCache};
use super::config::Config;
use super::layers::{Layer, OVER_LAYERS, layers};
use super::recurrent::{Recurrent, is_recurrent};
use super::{config_path, shard, types};

const USUAL_BLOCK_SIZE: u64 = 16;

pub struct Caches {
    pub model_type: String,
    /// The layers on one rank, without the layers that keep nothing.
    pub layers: Vec<Cache>,
    /// The caches of a model with compressed attention, which then has no `layers`.
    pub compressed: Vec<CompressedCache>,
    /// The longest context, from `max_position_embeddings`.
    pub longest: Option<usize>,
    /// The model has an indexer, whose keys are not among the layers.
    pub has_indexer: bool,
    /// It is present if the model's type is not known.
    pub warning: Option<String>,
}

impl Caches {
    pub fn read(
        path: &Path,
        ranks: usize,
        cache_dtype: CacheType,
        block_size: Option<u64>,
    ) -> Result<Self> {
        let path = config_path(path);
        let read = || -> Result<Self> {
            ensure!(ranks > 0, "--tp is 0; there is at least one rank");
            let config = Config::read(&path)?;
            let mut layers = layers(&config)?;
            let selects = layers.iter().any(|(_, layer)| matches!(layer, Layer::Selective(..)));
            let mut compressed = Vec::new();
            if config.is_of("deepseek_v4") {
                let heads = config.required(&["num_attention_heads"])?;
                ensure!(
                    heads.is_multiple_of(ranks),
                    "--tp {ranks} does not divide the {heads} attention heads"
                );
                let block_size = block_size.unwrap_or(compressed_caches::USUAL_BLOCK_SIZE);
                compressed = compressed_caches::read(&config, &layers, cache_dtype, block_size)?;
                layers.clear();
            }
            let block_size = block_size.unwrap_or(USUAL_BLOCK_SIZE);
            let attention = Cache { cache_dtype, block_size, ..Cache::new(Kind::Full) };
            let layers =
                layers.into_iter().map(|(_, layer)| cache(&config, layer, ranks, &attention));
            Ok(Self {
                layers: layers.filter_map(Result::transpose).collect::<Result<_>>()?,
                compressed,
                longest: config.size(&["max_position_embeddings"])?,
                has_indexer: selects || config.has("index_topk"),
                warning: types::warning(&config),
                model_type: config.model_type,
            })
        };
        read().with_context(|| path.display().to_string())
    }
}

fn cache(config: &Config, layer: Layer, ranks: usize, attention: &Cache) -> Result<Option<Cache>> {
    Ok(Some(match layer {
        Layer::Attention(geometry) | Layer::Selective(_, geometry) => {
            let geometry = shard(geometry, ranks)?;
            // A chunked layer keeps no more than a window of one chunk would.
            let window = geometry.params.window_left.map(|left| left + 1);
            let sliding_window = window.or(geometry.params.chunk_size).map(|tokens| tokens as u64);
            Cache {
                kind: if sliding_window.is_some() { Kind::SlidingWindow } else { Kind::Full },
                num_kv_heads: geometry.kv_heads as u64,
                head_size: Some(geometry.head_size as u64),
                head_size_v: Some(geometry.v_head_size as u64),
                sliding_window,
                ..attention.clone()
            }
        }
        Layer::Latent(latent) => {
            ensure!(
                config.has("kv_lora_rank"),
                "the pages of compressed attention ({}) are not planned",
                latent.kind
            );
            Cache {
                kind: Kind::Mla,
                head_size: latent.shard(ranks)?.keys["head_size"].as_u64(),
                ..attention.clone()
            }
        }
        Layer::Other(kind) if ["mlp", "moe", OVER_LAYERS].contains(&kind.as_str()) => {
            return Ok(None);
        }
        Layer::Other(kind) if !is_recurrent(&kind) => {
            bail!("the cache of a layer of the kind `{kind}` is not known")
        }
        Layer::Other(_) | Layer::Recurrent(_) => {
            Cache { states: Some(states(config, ranks)?), ..Cache::new(Kind::Mamba) }
        }
    }))
}

/// The convolution state and the recurrent one.
fn states(config: &Config, ranks: usize) -> Result<Vec<State>> {
    let layer = Recurrent::read(config)?;
    // Unlike a kernel, a page of the delta rule needs no whole key heads on each rank.
    let (groups, heads, channels) = (layer.key_heads, layer.value_heads, layer.channels());
    ensure!(
        !layer.is_scan() || groups.is_multiple_of(ranks),
        "--tp {ranks} does not divide the {groups} groups of the state"
    );
    ensure!(
        heads.is_multiple_of(ranks) && channels.is_multiple_of(ranks),
        "--tp {ranks} does not divide the state's {heads} heads and {channels} channels"
    );
    let state = |shape: &[usize], dtype| State {
        shape: shape.iter().map(|size| *size as u64).collect(),
        dtype,
    };
    let recurrent =
        config.typed(&["mamba_ssm_dtype", "mamba_ssm_cache_dtype"])?.unwrap_or(StateType::Float32);
    Ok(vec![
        state(&[layer.conv_width - 1, channels / ranks], StateType::Bfloat16),
        state(&[heads / ranks, layer.value_size, layer.key_size], recurrent),
    ])
}

#[cfg(test)]
mod tests {
    use super::{Config, states};

    #[test]
    fn states_are_split_over_more_ranks_than_key_heads() {
        let config = serde_json::json!({
            "model_type": "qwen3_next", "num_hidden_layers": 4, "num_attention_heads": 32,
            "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128,
            "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4,
        });
        let states = states(&Config::new(config).unwrap(), 32).unwrap();
        assert_eq!([&states[0].shape[..], &states[1].shape[..]], [&[3, 256][..], &[1, 128, 128]]);
    }
}
