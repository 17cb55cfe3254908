//! The kernels of an attention layer: those of its own geometry, and the modules around them.

use anyhow::{Result, bail};
use serde_json::json;

use super::NO_OPERATION;
use super::lister::{Cases, Entry, Lister};
use super::norms::Norm;
use super::products::Role;
use super::rotary::Rotation;
use crate::model::Kind;
use crate::model::layers::{Geometry, Layer};
use crate::model::placement::has_llama4_rope;

const GATED_OUTPUT: &str = "qwen3_5 qwen3_5_moe qwen3_next";
const HEAD_NORMS: &str = "gemma3 gemma4 qwen3 qwen3_5 qwen3_5_moe qwen3_moe qwen3_next";

impl Lister<'_> {
    /// Lists the operations that have cases on the geometry of the layer's kind.
    pub fn own_kernels(&mut self, kind: &Kind) {
        let geometry = match &kind.layer {
            Layer::Latent(latent) => return self.latent_kernels(kind, latent),
            Layer::Recurrent(layer) => return self.recurrent_kernels(kind, layer),
            Layer::Other(_) if kind.is_feed_forward() => return,
            Layer::Selective(what, _) | Layer::Other(what) => {
                return self.not_covered(Entry::new(what), NO_OPERATION);
            }
            Layer::Attention(geometry) => geometry,
        };
        let Geometry { q_heads, kv_heads, head_size, .. } = geometry;
        if let Some(rank) = geometry.rel_rank {
            let modules = ["q_norm", "k_norm", "k_sconv", "v_sconv", "rel_logits_proj"];
            let entry = Entry::new("preparation of Q, K and V");
            let entry = entry.of(&modules.map(|module| format!("self_attn.{module}")));
            let words =
                format!("{q_heads}Q/{kv_heads}KV x {head_size}, relative logits of rank {rank}");
            self.judged_on(entry.sized(words), "inkling_qkv_prep", &kind.name);
        }
        let write = Entry::new("cache write").sized(format!("{kv_heads} x {head_size}"));
        if !self.shares_cache().unwrap_or_default() {
            self.judged_on(write, "kv_cache_write", &kind.name);
        }
        self.judged_on(Entry::new("attention").sized(kind.describe()), "attention", &kind.name);
        self.quantized_cache(kind, geometry);
    }

    /// A checkpoint may have been calibrated for a cache in fewer bits.
    fn quantized_cache(&mut self, kind: &Kind, geometry: &Geometry) {
        let Some(cache) = self.quantization.cache.clone() else { return };
        let steps = [
            ("FP8 cache write", "kv_cache_write", "mixed-short/paged16/kv-e4m3/edges", ""),
            (
                "attention on an FP8 cache",
                "attention",
                "decode-1025/paged16/kv-e4m3/ladder",
                "mixed/paged16/kv-e4m3/{normal,sunk}",
            ),
        ];
        if let Err(why) = cache {
            return self.not_covered(Entry::new("attention on a quantized cache"), &why);
        }
        for (name, op, smoke, full) in steps {
            let cases = kind.keys().map(|keys| {
                let mut keys = json!(keys);
                keys["dtype"] = self.dtype.into();
                Cases::new(op, keys, smoke, full)
            });
            let words = format!("{} x {}, E4M3", geometry.kv_heads, geometry.head_size);
            self.judged(Entry::new(name).sized(words), cases);
        }
    }

    pub fn attention(&mut self, geometry: &Geometry) -> Result<()> {
        let config = self.config.clone();
        let Geometry { q_heads, kv_heads, head_size, v_head_size, .. } = *geometry;
        let (hidden, at) = (self.hidden()?, self.layer.unwrap_or_default());
        let is_local = geometry.params.window_left.is_some();
        let block = if config.is_of("nemotron_h") { "mixer" } else { "self_attn" };
        let [q, k, v, r, o] = ["q", "k", "v", "r", "o"].map(|one| format!("{block}.{one}_proj"));
        let [has_bias, has_output_bias] = self.attention_biases()?;

        let gates = if config.is_of(GATED_OUTPUT) { 2 } else { 1 };
        let mut parts = vec![(&*q, gates * q_heads * head_size)];
        let has_keys = !self.shares_cache()?;
        let has_values = has_keys && (is_local || !config.is("attention_k_eq_v", true));
        parts.extend(has_keys.then_some((&*k, kv_heads * head_size)));
        parts.extend(has_values.then_some((&*v, kv_heads * v_head_size)));
        parts.extend(geometry.rel_rank.map(|rank| (&*r, q_heads * rank)));
        self.product("QKV projection", &parts, hidden, Role::Input, has_bias);
        let depth = q_heads * v_head_size;
        self.product("output projection", &[(&o, hidden)], depth, Role::Output, has_output_bias);

        let is_llama4 = config.is_of("llama4");
        let has_rope =
            !config.is_of("inkling nemotron_h") && (!is_llama4 || has_llama4_rope(&config, at)?);
        let [of_queries, of_keys] =
            [q_heads, kv_heads].map(|heads| Norm::of_heads(heads, head_size));
        let asks_for_norms = config.is("use_qk_norm", true);
        if is_llama4 && has_rope && asks_for_norms {
            self.norm("Q norm", &["self_attn.qk_norm"], of_queries.without_weight())?;
            self.norm("K norm", &["self_attn.qk_norm"], of_keys.without_weight())?;
        } else if config.is_of(HEAD_NORMS) || (config.is_of("glm4_moe") && asks_for_norms) {
            self.norm("Q norm", &["self_attn.q_norm"], of_queries)?;
            if has_keys {
                self.norm("K norm", &["self_attn.k_norm"], of_keys)?;
            }
        }
        if has_keys && config.is_of("gemma4") {
            let norm = Norm::of_heads(kv_heads, head_size).without_weight();
            self.norm("V norm", &["self_attn.v_norm"], norm)?;
        }
        if has_rope {
            let kv_heads = if has_keys { kv_heads } else { 0 };
            let heads = Rotation { q_heads, kv_heads, head_size, is_local, ..Rotation::default() };
            self.rope("RoPE", Rotation { is_interleaved: is_llama4, ..heads });
        }
        if let Some(taps) = geometry.conv_width {
            self.short_convolution(hidden, taps);
        }
        Ok(())
    }

    /// Whether the projections before attention have a bias, and whether the one after it has.
    pub fn attention_biases(&self) -> Result<[bool; 2]> {
        let config = &self.config;
        let by_key = config.flag("attention_bias")? == Some(true);
        Ok(match config.model_type.as_str() {
            "qwen2" => [true, false],
            "qwen2_moe" => [config.flag("qkv_bias")?.unwrap_or(true), false],
            "glm4_moe" => [by_key, false],
            "inkling" => ["q_bias", "o_bias"].map(|key| config.is(key, true)),
            "ministral" | "mistral" | "mixtral" | "nemotron_h" => [false; 2],
            _ => [by_key; 2],
        })
    }

    /// The last layers of a small Gemma 4 read the keys and values of earlier ones.
    pub fn shares_cache(&self) -> Result<bool> {
        let Some(shared) = self.config.size(&["num_kv_shared_layers"])? else { return Ok(false) };
        if !self.config.is_of("gemma4") {
            bail!("`num_kv_shared_layers` is not understood in this type of model");
        }
        Ok(self.layer.unwrap_or_default() + shared
            >= self.config.required(&["num_hidden_layers"])?)
    }

    /// Inkling convolves what attention and the MLP return.
    fn short_convolution(&mut self, channels: usize, taps: usize) {
        let keys = json!({"dtype": self.dtype, "in_features": channels, "conv_width": taps});
        let full = "{decode-5x9/pooled,prefill-130}/normal";
        let cases = Cases::new("causal_conv1d", keys, "short-runs/pooled/nan/normal", full);
        let entry = Entry::new("short convolution").of(&["attn_sconv", "mlp_sconv"]);
        self.judged(entry.sized(format!("{channels} channels, {taps} taps")), Ok(cases));
    }
}
