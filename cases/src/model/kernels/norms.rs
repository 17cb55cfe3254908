//! The RMS norms of a model.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::lister::{Cases, Entry, Lister};
use crate::model::config::Config;
use crate::segment::merge;

/// These types multiply by one plus the weight, except in their gated norms.
const OFFSET_WEIGHTS: &str = "gemma gemma2 gemma3 qwen3_5 qwen3_5_moe qwen3_next";

pub struct Norm {
    keys: Value,
    words: String,
    adds_residual: bool,
}

impl Norm {
    pub fn of_rows(width: usize) -> Self {
        Self { keys: json!({"in_features": width}), words: width.to_string(), adds_residual: false }
    }

    pub fn of_heads(heads: usize, width: usize) -> Self {
        let keys = json!({"in_features": width, "norm_heads": heads});
        Self { keys, words: format!("{heads} x {width}"), adds_residual: false }
    }

    pub fn with(mut self, words: &str, keys: Value) -> Self {
        merge(&mut self.keys, keys);
        Self { words: format!("{}, {words}", self.words), ..self }
    }

    pub fn without_weight(self) -> Self {
        self.with("no weight", json!({"norm_weight": "none"}))
    }

    /// Engines fuse the sum with the residual into the next norm. Hyper-connections replace that sum.
    pub fn after_residual(self, config: &Config) -> Self {
        Self { adds_residual: !config.has("hc_mult"), ..self }
    }
}

impl Lister<'_> {
    pub fn norm(&mut self, name: &str, modules: &[&str], mut norm: Norm) -> Result<()> {
        let config = &self.config;
        let key = if config.is_of("nemotron_h") { "layer_norm_epsilon" } else { "rms_norm_eps" };
        let eps = config.number(key)?.with_context(|| format!("`{key}` is missing"))?;
        if config.is_of(OFFSET_WEIGHTS) && norm.keys["gated"].is_null() {
            norm = norm.with("1 + weight", json!({"params": {"weight_offset": 1}}));
        }
        let keys = json!({"dtype": self.dtype, "params": {"eps": eps}});
        let Norm { keys, mut words, adds_residual } = norm.with(&format!("eps {eps:e}"), keys);
        let mut variants = "";
        if adds_residual {
            variants = "{,/residual}";
            words += ", with and without a residual";
        }
        let smoke = format!("tokens-14{variants}/edges");
        let full = format!("tokens-{{1,130}}{variants}/normal");
        let cases = Cases::new("rms_norm", keys, &smoke, &full);
        self.judged(Entry::new(name).of(modules).sized(words), Ok(cases));
        Ok(())
    }

    pub fn hidden_norms(&mut self) -> Result<()> {
        let config = &self.config;
        let mut modules = vec!["input_layernorm", "post_attention_layernorm"];
        if config.is_of("nemotron_h") {
            modules = vec!["norm"];
        }
        if config.is_of("gemma2 gemma3 gemma4") {
            modules.extend(["pre_feedforward_layernorm", "post_feedforward_layernorm"]);
        }
        if config.is_of("gemma4") && config.is("enable_moe_block", true) {
            modules.push("pre_feedforward_layernorm_2");
            modules.extend(["post_feedforward_layernorm_1", "post_feedforward_layernorm_2"]);
        }
        let norm = Norm::of_rows(self.hidden()?).after_residual(config);
        self.norm("hidden norms", &modules, norm)
    }
}
