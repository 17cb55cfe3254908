//! Which layers have an MLP and which have experts, and the kernels of an MLP.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::NO_OPERATION;
use super::lister::{Cases, Entry, Lister};
use super::products::Role;
use crate::model::Kind;
use crate::model::config::Config;
use crate::model::layers::Layer;

const WITHOUT_EXPERTS: &str = "gemma gemma2 gemma3 llama ministral mistral qwen2 qwen3 qwen3_5";
/// The other types ignore `mlp_bias`.
const MAY_HAVE_BIAS: &str = "deepseek_v4 llama nemotron_h";
/// DeepSeek V4 hashes, and GLM-5 has an MLP, in this number of first layers unless the config differs.
const USUAL_FIRST_LAYERS: usize = 3;
const GPT_OSS_ALPHA: f64 = 1.702;

#[derive(Clone, Copy, PartialEq)]
pub enum FeedForward {
    Dense,
    Routed,
    /// A token's id chooses its experts.
    Hashed,
}

/// What lies between the two products of an MLP or an expert.
pub struct Activation {
    /// The parameters of `gated_activation`, which `fused_moe` shares.
    pub params: Value,
    pub words: String,
    pub is_gated: bool,
}

impl Lister<'_> {
    pub fn feed_forward(&mut self, kind: &Kind) -> Result<()> {
        let config = self.config.clone();
        let placed = match &kind.layer {
            Layer::Other(word) if word == "moe" => FeedForward::Routed,
            Layer::Other(word) if word == "mlp" => FeedForward::Dense,
            _ => placement(&config, self.layer.unwrap_or_default())?,
        };
        // Gemma 4 runs its experts beside the MLP.
        if placed == FeedForward::Dense || config.is_of("gemma4") {
            let key = match config.model_type.as_str() {
                "llama4" => "intermediate_size_mlp",
                "inkling" if config.has("dense_intermediate_size") => "dense_intermediate_size",
                _ => "intermediate_size",
            };
            let is_doubled = config.is("use_double_wide_mlp", true) && self.shares_cache()?;
            let width = config.required(&[key])? * if is_doubled { 2 } else { 1 };
            self.part("MLP", |lister| lister.mlp("MLP", block(&config), width));
        }
        if config.size(&["hidden_size_per_layer_input"])?.is_some() {
            let modules =
                ["per_layer_input_gate", "per_layer_projection", "post_per_layer_input_norm"];
            let entry = Entry::new("per-layer embeddings").of(&modules);
            self.not_covered(entry, "no cases are derived for it");
        }
        if placed != FeedForward::Dense {
            self.mixture(placed)?;
        }
        Ok(())
    }

    /// `block` holds its modules, and `width` is that of all ranks together.
    pub fn mlp(&mut self, name: &str, block: &str, width: usize) -> Result<()> {
        let (hidden, width) = (self.hidden()?, self.share(width, "channels")?);
        let has_bias = self.config.is_of(MAY_HAVE_BIAS) && self.config.is("mlp_bias", true);
        let [gate, up, down] = ["gate", "up", "down"].map(|one| format!("{block}.{one}_proj"));
        let parts = [(&*gate, width), (&*up, width)];
        let parts = &parts[usize::from(self.config.is_of("nemotron_h"))..];
        self.product(&format!("{name} up projection"), parts, hidden, Role::Input, has_bias);

        let entry = Entry::new(&format!("{name} activation"));
        match activation(&self.config) {
            Ok(Activation { params, words, is_gated }) => {
                let entry = entry.sized(format!("{width}, {words}"));
                let keys = json!({"dtype": self.dtype, "in_features": width, "params": params});
                let cases =
                    Cases::new("gated_activation", keys, "tokens-9/edges", "tokens-{1,33}/normal");
                self.judged(entry, is_gated.then_some(cases).context(NO_OPERATION));
            }
            Err(why) => self.not_covered(entry, &format!("{why:#}")),
        }
        self.product(
            &format!("{name} down projection"),
            &[(&down, hidden)],
            width,
            Role::Output,
            has_bias,
        );
        Ok(())
    }
}

/// The module that holds a layer's MLP or its experts.
pub fn block(config: &Config) -> &'static str {
    match config.model_type.as_str() {
        "llama4" => "feed_forward",
        "nemotron_h" => "mixer",
        _ => "mlp",
    }
}

pub fn activation(config: &Config) -> Result<Activation> {
    let (key, usual) = match config.model_type.as_str() {
        "gemma" | "gemma2" | "gemma3" | "gemma4" => ("hidden_activation", "gelu_pytorch_tanh"),
        "nemotron_h" => ("mlp_hidden_act", "relu2"),
        _ => ("hidden_act", "silu"),
    };
    let written = config.typed::<String>(&[key])?.unwrap_or(usual.to_owned());
    let is_gated = !config.is_of("nemotron_h");
    let name = match (written.as_str(), is_gated) {
        ("silu" | "swish", true) => "silu",
        ("gelu", true) => "gelu",
        ("gelu_pytorch_tanh" | "gelu_new", true) => "gelu_tanh",
        ("relu2", false) => "relu2",
        _ => bail!("no operation describes the `{key}` {written:?}"),
    };
    let (mut params, mut words) = (json!({"activation": name}), name.to_owned());
    if let Some(limit) = config.number("swiglu_limit")?.filter(|limit| *limit > 0.0) {
        params["limit"] = limit.into();
        words += &format!(", limit {limit}");
    }
    if config.is_of("gpt_oss") {
        let alpha = config.number("swiglu_alpha")?.unwrap_or(GPT_OSS_ALPHA);
        (params["alpha"], params["up_offset"]) = (alpha.into(), 1.into());
        words += &format!(", alpha {alpha}, up + 1");
    }
    Ok(Activation { params, words, is_gated })
}

fn placement(config: &Config, layer: usize) -> Result<FeedForward> {
    use FeedForward::{Dense, Hashed, Routed};
    let either = |is_routed| Ok(if is_routed { Routed } else { Dense });
    // Here 0 is a number of layers, and does not stand for "absent".
    let first = |keys: &[&str], usual| match keys.iter().any(|key| config.has(key)) {
        true => config.size(keys).map(Option::unwrap_or_default),
        false => Ok(usual),
    };
    let ends_period =
        |key| Ok::<_, anyhow::Error>((layer + 1).is_multiple_of(config.size(&[key])?.unwrap_or(1)));
    if config.is_of(WITHOUT_EXPERTS) {
        return Ok(Dense);
    }
    if config.has("mlp_layer_types") {
        let key = format!("mlp_layer_types.{layer}");
        return match config.typed::<String>(&[&key])?.as_deref() {
            Some("dense") => Ok(Dense),
            Some("sparse" | "moe") => Ok(Routed),
            Some("hash_moe") => Ok(Hashed),
            _ => bail!("`mlp_layer_types` has an entry that is missing or not understood"),
        };
    }
    let is_regular = !config.has("moe_layer_freq") || config.is("moe_layer_freq", 1);
    ensure!(is_regular, "`moe_layer_freq` is understood only if it is 1");
    match config.model_type.as_str() {
        "gemma4" => either(config.is("enable_moe_block", true)),
        "deepseek_v4" if layer < first(&["num_hash_layers"], USUAL_FIRST_LAYERS)? => Ok(Hashed),
        "glm5_next" | "glm_moe_dsa" => {
            either(layer >= first(&["first_k_dense_replace"], USUAL_FIRST_LAYERS)?)
        }
        "llama4" => match config.counts("moe_layers")? {
            Some(layers) => either(layers.contains(&layer)),
            None => either(ends_period("interleave_moe_layer_step")?),
        },
        _ => {
            let is_listed = config.counts("mlp_only_layers")?.unwrap_or_default().contains(&layer);
            let is_early = layer < first(&["first_k_dense_replace", "dense_mlp_idx"], 0)?;
            either(!is_listed && !is_early && ends_period("decoder_sparse_step")?)
        }
    }
}
