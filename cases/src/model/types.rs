//! The model types whose reading was compared with transformers, and those that are refused.

use std::sync::LazyLock;

use anyhow::{Result, bail};
use kernproof_reference::Params;
use kernproof_reference::planners::sparse::lowering::Algorithm;
use serde::Deserialize;

use super::config::Config;

const ENCODERS: &str = "bert bert-generation big_bird camembert data2vec-text distilbert electra ernie \
    megatron-bert modernbert rembert roberta roberta-prelayernorm roc_bert roformer xlm xlm-roberta \
    xlm-roberta-xl xlnet xmod";
const ENCODER_DECODERS: &str = "bart bigbird_pegasus blenderbot blenderbot-small marian mbart musicgen \
    musicgen_melody mvp pegasus plbart prophetnet t5 trocr whisper";
const OWN_ATTENTION: &str =
    "blt cpmant doge gemma4_assistant gemma4_unified_assistant git reformer";
pub const WITHOUT_ATTENTION: &str = "falcon_mamba mamba mamba2 rwkv xlstm";
/// A key with one of these in its name says nothing about any kernel.
const HOUSEKEEPING: &str = "architectures auto_map dropout dtype initializer model_type name_or_path \
    tie_word token_id transformers_version use_cache vocab_size";
const MOST_NAMED_KEYS: usize = 80;

/// A line of `types.jsonl`, which `peers/configs.py` writes.
#[derive(Deserialize)]
pub struct KnownType {
    #[serde(rename = "type")]
    name: String,
    /// Whether transformers derives a list of the layers' kinds if a config has none.
    pub lists_layers: bool,
    pub defaults: Params,
}

impl KnownType {
    pub fn named(name: &str) -> Option<&'static Self> {
        static ALL: LazyLock<Vec<KnownType>> = LazyLock::new(|| {
            let parse = |line| serde_json::from_str(line).expect("a line that the tests read");
            include_str!("types.jsonl").lines().map(parse).collect()
        });
        ALL.iter().find(|known| family(&known.name) == name)
    }
}

/// A composite model and its text model count as one type.
pub fn family(model_type: &str) -> &str {
    model_type.trim_end_matches("_text")
}

/// Whether a list of names, which spaces divide, has this one.
pub fn is_among(name: &str, names: &str) -> bool {
    names.split_whitespace().any(|one| one == name)
}

/// Refuses a model whose cases would not be those of its kernels.
pub fn require_readable(config: &Config) -> Result<()> {
    let outer = config.root.get("model_type").and_then(|name| name.as_str()).unwrap_or_default();
    let name = if is_among(outer, OWN_ATTENTION) { outer } else { &config.model_type };
    let is_bidirectional = config.is("use_bidirectional_attention", true)
        || config.is("use_bidirectional_attention", "all")
        || config.is("is_causal", false);
    let reason = if is_among(name, ENCODERS) || is_bidirectional {
        "is an encoder"
    } else if is_among(name, ENCODER_DECODERS) || config.is("is_encoder_decoder", true) {
        "has an encoder and a decoder"
    } else if is_among(name, OWN_ATTENTION) {
        "has a kind of attention of its own"
    } else {
        return Ok(());
    };
    bail!("this model of the type {name:?} {reason}, and no cases are derived for it")
}

/// What to tell of a type whose reading nothing has confirmed. Call it once the config is read.
pub fn warning(config: &Config) -> Option<String> {
    let name = config.model_type.as_str();
    let is_specified = Algorithm::of_model_type(name).is_some() || name.starts_with("inkling");
    if KnownType::named(name).is_some() || is_specified || is_among(name, WITHOUT_ATTENTION) {
        return None;
    }
    let mut unread = config.unread();
    unread.retain(|key| !HOUSEKEEPING.split_whitespace().any(|word| key.contains(word)));
    let mut named = Vec::from_iter(unread.iter().map(|key| key.escape_debug().to_string()));
    if named.len() > MOST_NAMED_KEYS {
        named.truncate(MOST_NAMED_KEYS);
        named.push(format!("and {} more", unread.len() - MOST_NAMED_KEYS));
    }
    let named = if named.is_empty() { "none".to_owned() } else { named.join(", ") };
    Some(format!(
        "warning: the model type {name:?} is not known, so a scale, window or sinks may be missed; \
         the keys that were not read: {named}"
    ))
}
