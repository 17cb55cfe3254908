//! What each layer of a model computes.

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use super::config::Config;
use super::latent::{self, Latent};
use super::placement::{self, BLOCK_SPARSE, CHUNKED, FULL, INDEXED, MAMBA, SLIDING, WINDOW};
use super::recurrent::Recurrent;
use super::types::{self, is_among};

const GEMMA4_GLOBAL_HEAD_SIZE: usize = 512;

#[derive(Clone, Debug, PartialEq)]
pub enum Layer {
    Attention(Geometry),
    Latent(Latent),
    Recurrent(Recurrent),
    /// Attention on selected keys that no operation describes. Its cache is an ordinary one.
    Selective(String, Geometry),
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
    pub chunk_size: Option<usize>,
    pub softcap: Option<f64>,
    pub log_scaling_n_floor: Option<f64>,
    pub log_scaling_alpha: Option<f64>,
}

/// Each layer with its number. One that does two things comes twice.
pub fn layers(config: &Config) -> Result<Vec<(usize, Layer)>> {
    types::require_readable(config)?;
    let kinds = placement::kinds(config)?;
    let sparse = latent::lower(config)?;
    let is_latent = sparse.is_some() || config.has("kv_lora_rank");
    let mut layers = Vec::new();
    for (at, kind) in kinds.iter().enumerate() {
        let config = &config.of_layer(at);
        let attention = |kind| geometry(config, kind, at).map(Layer::Attention);
        let in_words = kind.replace('_', " ");
        let layer = match kind.as_str() {
            SLIDING if config.has("kv_lora_rank") => Layer::Other(format!("latent {in_words}")),
            _ if is_latent && kind.contains("attention") && !kind.contains("linear") => {
                match latent::layer(config, sparse.as_ref(), at)? {
                    Some(latent) => Layer::Latent(latent),
                    None => attention(SLIDING)?,
                }
            }
            FULL | "attention" | "hybrid" => attention(FULL)?,
            SLIDING | "hybrid_sliding" => attention(SLIDING)?,
            CHUNKED => attention(CHUNKED)?,
            INDEXED | BLOCK_SPARSE => Layer::Selective(in_words, geometry(config, FULL, at)?),
            _ => Layer::Other(in_words),
        };
        layers.push((at, layer));
        if kind == "hybrid" && config.has("mamba_d_state") {
            layers.push((at, Layer::Other(MAMBA.to_owned())));
        }
        if config.has("n_layers_per_attn_res_block") || config.has("attn_res_block_size") {
            layers.push((at, Layer::Other(OVER_LAYERS.to_owned())));
        }
    }
    Ok(layers)
}

/// Some models mix their residual streams by attention. That keeps no cache.
pub const OVER_LAYERS: &str = "attention over the outputs of earlier layers";

fn geometry(config: &Config, kind: &str, layer: usize) -> Result<Geometry> {
    let (family, slides) = (config.model_type.as_str(), kind == SLIDING);
    let (q_heads, kv_heads) = heads(config, slides, layer)?;
    let head_size = head_size(config, slides, q_heads)?;
    let window = slides.then(|| window(config, layer)).transpose()?;
    let is_inkling = config.has("d_rel");
    let log_scaling = |key: &str| if slides { Ok(None) } else { config.number(key) };
    Ok(Geometry {
        q_heads,
        kv_heads,
        head_size,
        v_head_size: own(config, slides, "swa_v_head_dim", &["v_head_dim"])?.unwrap_or(head_size),
        rel_extent: if is_inkling {
            window.map_or_else(|| config.required(&["rel_extent"]), Ok)?
        } else {
            0
        },
        // Only the first Inkling has the preparation that `inkling_qkv_prep` describes.
        rel_rank: config.size(&["d_rel"])?.filter(|_| !family.starts_with("inkling2")),
        conv_width: config.size(&["sconv_kernel_size", "conv_kernel_size"])?.filter(|_| is_inkling),
        sinks: sinks(config, slides)?,
        alibi: family == "bloom"
            || config.flag("alibi")? == Some(true)
            || config.flag("attn_config.alibi")?.unwrap_or(family == "mpt"),
        params: Params {
            causal: true,
            scale: scale(config, head_size as f64, layer)?,
            window_left: window.map(|tokens| tokens - 1),
            chunk_size: (kind == CHUNKED)
                .then(|| config.required(&["attention_chunk_size"]))
                .transpose()?,
            // Gemma 3 has inherited the key, but caps nothing.
            softcap: config.number("attn_logit_softcapping")?.filter(|_| family != "gemma3"),
            log_scaling_n_floor: log_scaling("log_scaling_n_floor")?,
            log_scaling_alpha: log_scaling("log_scaling_alpha")?,
        },
    })
}

/// Layers with a window may have a size under a key of their own.
fn own(config: &Config, slides: bool, local: &str, common: &[&str]) -> Result<Option<usize>> {
    Ok(config.size(&[local])?.filter(|_| slides).or(config.size(common)?))
}

/// The numbers of query heads and of KV heads.
fn heads(config: &Config, slides: bool, layer: usize) -> Result<(usize, usize)> {
    let of_layer = format!("num_attention_heads_per_layer.{layer}");
    let common = ["num_attention_heads", "n_head", "num_heads", "n_heads", "attention_heads"];
    let q_heads = own(config, slides, "swa_num_attention_heads", &[&of_layer])?
        .map_or_else(|| config.required(&common), Ok)?;

    let group = config.size(&[&format!("block_configs.{layer}.attention.n_heads_in_group")])?;
    let special = if slides { "swa_num_key_value_heads" } else { "num_global_key_value_heads" };
    let has_one = config.flag("multi_query")? == Some(true)
        && !config.is("new_decoder_architecture", true)
        || config.is("attn_config.attn_type", "multiquery_attention");
    let grouped = config.size(&["multi_query_group_num"])?;
    let others = ["num_kv_heads", "n_head_kv", "attn_config.kv_n_heads", "num_query_groups"];
    let kv_heads = if let Some(group) = group {
        ensure!(q_heads % group == 0, "`n_heads_in_group` {group} does not divide {q_heads} heads");
        q_heads / group
    } else if let Some(heads) = config.size(&[special])? {
        heads
    } else if let Some(heads) = config.size(&["num_key_value_heads"])? {
        if slides && config.model_type == "mimo_v2_flash" { 2 * heads } else { heads }
    } else if has_one {
        1
    } else {
        let grouped = grouped.filter(|_| config.is("multi_query_attention", true));
        grouped.or(config.size(&others)?).unwrap_or(q_heads)
    };
    ensure!(
        q_heads % kv_heads == 0,
        "{q_heads} attention heads are not a multiple of `num_key_value_heads` {kv_heads}"
    );
    Ok((q_heads, kv_heads))
}

fn head_size(config: &Config, slides: bool, q_heads: usize) -> Result<usize> {
    let special = config.size(&[if slides { "swa_head_dim" } else { "global_head_dim" }])?;
    let is_wide =
        config.model_type.starts_with("gemma4") && !slides && !config.has("per_layer_config");
    let special = special.or(is_wide.then_some(GEMMA4_GLOBAL_HEAD_SIZE));
    if let Some(size) =
        special.or(config.size(&["head_dim", "attention_head_dim", "kv_channels"])?)
    {
        return Ok(size);
    }
    // Zamba's attention reads the hidden state and the embedding side by side.
    let inputs = if config.model_type.starts_with("zamba") { 2 } else { 1 };
    let hidden = inputs * config.required(&["hidden_size", "n_embd", "d_model", "n_embed"])?;
    let rounds_down = config.model_type == "glm4_moe" && hidden > q_heads;
    ensure!(
        hidden % q_heads == 0 || rounds_down,
        "`head_dim` is missing, and {q_heads} heads do not divide `hidden_size` {hidden}"
    );
    Ok(hidden / q_heads)
}

/// How many tokens a query sees, itself included.
fn window(config: &Config, layer: usize) -> Result<usize> {
    // In MiMo this key leaves the query out.
    let earlier =
        config.size(&["sliding_window_size"])?.filter(|_| config.model_type == "mimo_v2_flash");
    let of_layer = config.size(&[&format!("block_configs.{layer}.attention.window_length")])?;
    // ModernBERT's key counts both sides.
    let halved =
        config.size(&["local_attention"])?.filter(|_| config.model_type == "modernbert-decoder");
    let window = earlier.map(|tokens| tokens + 1).or(of_layer).or(config.size(&WINDOW)?);
    window.or(halved.map(|both| both.div_ceil(2))).context("`sliding_window` is missing or 0")
}

/// `None` stands for the usual scale.
fn scale(config: &Config, head_size: f64, layer: usize) -> Result<Option<f64>> {
    let family = config.model_type.as_str();
    let is_unscaled = family.starts_with("gemma4")
        || is_among(family, "gemma3n gpt_neo")
        || config.flag("scale_attn_weights")? == Some(false);
    let scale = if is_unscaled {
        Some(1.0)
    } else if config.has("d_rel") && !family.starts_with("inkling2") {
        Some(head_size.recip())
    } else if family.starts_with("zamba") {
        Some((head_size / 2.0).sqrt().recip())
    } else {
        let scalar = config.number("query_pre_attn_scalar")?.map(|scalar| scalar.sqrt().recip());
        config
            .number("attention_multiplier")?
            .or(config.number("attn_config.softmax_scale")?)
            .or(scalar)
    };
    if config.flag("scale_attn_by_inverse_layer_idx")? == Some(true) {
        return Ok(Some(scale.unwrap_or(head_size.sqrt().recip()) / (layer + 1) as f64));
    }
    Ok(scale)
}

fn sinks(config: &Config, slides: bool) -> Result<Option<&'static str>> {
    let family = config.model_type.as_str();
    if family.starts_with("inkling2") {
        return Ok(Some("per_token"));
    }
    let always = is_among(family, "deepseek_v4 flint gpt_oss granite_swa granitemoe_swa")
        || config.has("compress_ratios");
    let key = if slides { "add_swa_attention_sink_bias" } else { "add_full_attention_sink_bias" };
    let has_sinks = config.flag(key)?.unwrap_or(always || (slides && family == "mimo_v2_flash"));
    Ok(has_sinks.then_some("per_head"))
}
