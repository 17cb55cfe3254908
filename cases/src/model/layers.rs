//! What each layer of a model computes.

use anyhow::{Result, bail, ensure};
use serde::Serialize;

use super::config::Config;
use super::latent::{self, Latent};

const MAX_LAYERS: usize = 4096;

#[derive(Clone, Debug, PartialEq)]
pub enum Layer {
    Attention(Geometry),
    Latent(Latent),
    /// A kind of layer that kernproof has no operation for.
    Other(String),
}

/// Serializes as the keys of a geometry.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Geometry {
    pub q_heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub v_head_size: usize,
    pub rel_extent: usize,
    pub rel_rank: Option<usize>,
    pub conv_width: Option<usize>,
    pub sinks: Option<&'static str>,
    pub alibi: bool,
    pub params: Params,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Params {
    pub causal: bool,
    pub scale: Option<f64>,
    pub window_left: Option<usize>,
    pub softcap: Option<f64>,
    pub log_scaling_n_floor: Option<f64>,
    pub log_scaling_alpha: Option<f64>,
}

pub fn layers(config: &Config) -> Result<Vec<Layer>> {
    let count = config.required(&["num_hidden_layers", "n_layer", "num_layers", "n_layers"])?;
    ensure!(count <= MAX_LAYERS, "`num_hidden_layers` is {count}, past the limit of {MAX_LAYERS}");
    let types = listed_types(config)?;
    let sparse = latent::lower(config)?;
    let listed = types.as_ref().map_or(count, Vec::len);
    ensure!(listed >= count, "`layer_types` has {listed} entries for {count} layers");
    let is_latent = sparse.is_some() || config.has("kv_lora_rank");
    let layer = |at: usize| {
        let kind =
            types.as_ref().map_or_else(|| implied_type(config, at), |types| Ok(&types[at]))?;
        Ok(match kind {
            _ if is_latent && kind.contains("attention") && !kind.contains("linear") => {
                match latent::layer(config, sparse.as_ref(), at)? {
                    Some(latent) => Layer::Latent(latent),
                    None => Layer::Attention(geometry(config, true)?),
                }
            }
            "full_attention" | "attention" | "hybrid" => Layer::Attention(geometry(config, false)?),
            "sliding_attention" | "hybrid_sliding" => Layer::Attention(geometry(config, true)?),
            other => Layer::Other(other.replace('_', " ")),
        })
    };
    (0..count).map(layer).collect()
}

fn listed_types(config: &Config) -> Result<Option<Vec<String>>> {
    let Some(pattern) = config.typed::<String>(&["hybrid_override_pattern"])? else {
        return config.words(&["layer_types", "layers_block_type"]);
    };
    let kind = |letter| match letter {
        'M' => Ok("mamba".to_owned()),
        '*' => Ok("attention".to_owned()),
        '-' => Ok("mlp".to_owned()),
        'E' => Ok("moe".to_owned()),
        _ => bail!("`hybrid_override_pattern` holds {letter:?}; expected M, *, - or E"),
    };
    pattern.chars().map(kind).collect::<Result<_>>().map(Some)
}

/// The type of a layer in a config without `layer_types`.
fn implied_type(config: &Config, layer: usize) -> Result<&'static str> {
    let is_last_of = |period: usize| (layer + 1).is_multiple_of(period);
    let unplaced = ["linear_attn_config", "mamba_d_state", "ssm_state_size"]
        .into_iter()
        .find(|key| config.has(key));
    if let Some(key) = unplaced {
        bail!("`{key}` speaks of recurrent layers, but `layer_types` is missing");
    }
    if let Some(period) = config.size(&["full_attention_interval"])? {
        return Ok(if is_last_of(period) { "full_attention" } else { "linear_attention" });
    }
    let period = config.size(&["sliding_window_pattern"])?.or(match config.model_type.as_str() {
        "gemma2" | "gpt_oss" => Some(2),
        "gemma3" | "gemma4" => Some(6),
        inkling if inkling.starts_with("inkling") => Some(6),
        _ => None,
    });
    let slides = match (config.counts("local_layer_ids")?, config.flag("use_sliding_window")?) {
        (Some(local), _) => local.contains(&layer),
        (_, Some(false)) => false,
        _ if window(config)?.is_none() => false,
        (_, Some(true)) => layer >= config.size(&["max_window_layers"])?.unwrap_or(0),
        _ => !period.is_some_and(is_last_of),
    };
    Ok(if slides { "sliding_attention" } else { "full_attention" })
}

fn window(config: &Config) -> Result<Option<usize>> {
    config.size(&["sliding_window", "sliding_window_size"])
}

fn geometry(config: &Config, slides: bool) -> Result<Geometry> {
    // A kind of layer may have its own value under a key of its own.
    let own = |local: &str, global: &str, common: &[&str]| {
        config
            .size(&[if slides { local } else { global }])?
            .map_or_else(|| config.size(common), |size| Ok(Some(size)))
    };
    let common_heads =
        config.required(&["num_attention_heads", "n_head", "num_heads", "n_heads"])?;
    let q_heads =
        own("swa_num_attention_heads", "num_attention_heads", &[])?.unwrap_or(common_heads);
    let kv_heads =
        own("swa_num_key_value_heads", "num_global_key_value_heads", &["num_key_value_heads"])?;
    let kv_heads =
        kv_heads.unwrap_or(if config.flag("multi_query")? == Some(true) { 1 } else { q_heads });
    ensure!(
        q_heads % kv_heads == 0,
        "{q_heads} attention heads are no multiple of `num_key_value_heads` {kv_heads}"
    );
    let head_size = match own("swa_head_dim", "global_head_dim", &["head_dim"])? {
        Some(size) => size,
        None => {
            let hidden = config.required(&["hidden_size", "n_embd", "d_model"])?;
            ensure!(
                hidden % q_heads == 0,
                "`head_dim` is missing, and {q_heads} heads do not divide `hidden_size` {hidden}"
            );
            hidden / q_heads
        }
    };
    let window =
        slides.then(|| config.required(&["sliding_window", "sliding_window_size"])).transpose()?;

    let family = config.model_type.as_str();
    let is_inkling = config.has("d_rel");
    let scale =
        match (config.number("attention_multiplier")?, config.number("query_pre_attn_scalar")?) {
            _ if family == "gemma4" => Some(1.0),
            _ if is_inkling && !family.starts_with("inkling2") => Some(1.0 / head_size as f64),
            (Some(multiplier), _) => Some(multiplier),
            (_, scalar) => scalar.map(|scalar| scalar.sqrt().recip()),
        };
    let log_scaling = |key: &str| if slides { Ok(None) } else { config.number(key) };
    Ok(Geometry {
        q_heads,
        kv_heads,
        head_size,
        v_head_size: own("swa_v_head_dim", "v_head_dim", &["v_head_dim"])?.unwrap_or(head_size),
        rel_extent: if is_inkling {
            window.map_or_else(|| config.required(&["rel_extent"]), Ok)?
        } else {
            0
        },
        // Only the first Inkling has the preparation that `inkling_qkv_prep` describes.
        rel_rank: config.size(&["d_rel"])?.filter(|_| !family.starts_with("inkling2")),
        conv_width: config.size(&["sconv_kernel_size", "conv_kernel_size"])?.filter(|_| is_inkling),
        sinks: match family {
            _ if family.starts_with("inkling2") => Some("per_token"),
            _ if family == "gpt_oss" || config.has("compress_ratios") => Some("per_head"),
            _ => None,
        },
        alibi: family == "bloom" || config.flag("alibi")? == Some(true),
        params: Params {
            causal: true,
            scale,
            window_left: window.map(|tokens| tokens - 1),
            softcap: config.number("attn_logit_softcapping")?,
            log_scaling_n_floor: log_scaling("log_scaling_n_floor")?,
            log_scaling_alpha: log_scaling("log_scaling_alpha")?,
        },
    })
}
