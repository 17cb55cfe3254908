//! The kernels of a layer with latent attention, dense or sparse, and of its indexer.

use anyhow::{Result, ensure};
use serde_json::json;

use super::NO_OPERATION;
use super::lister::{Cases, Entry, Lister};
use super::norms::Norm;
use super::products::Role;
use super::rotary::Rotation;
use crate::model::Kind;
use crate::model::latent::{Latent, V4_ROPE_PAIRS};
use crate::model::layers::Layer;

const NO_BATCHED_PRODUCT: &str = "no operation describes a batch of products";
/// The channels of a key in the packed cache of an indexer.
const PACKED_INDEX_WIDTH: usize = 128;

impl Lister<'_> {
    pub fn latent_kernels(&mut self, kind: &Kind, latent: &Latent) {
        let has_indexer = self.has_indexer(latent);
        let [heads, width] = latent.indexer().unwrap_or_default();
        let [k, ratio] = ["k", "ratio"].map(|key| latent.count(key).unwrap_or(1));
        let indexer = format!("{heads} x {width}");
        for op in kind.operations() {
            let (name, words) = match op.as_str() {
                "attention" => ("latent attention", kind.describe()),
                "sparse_attention" => ("sparse attention", kind.describe()),
                "softmax_pool" => ("pooling", format!("pools of {ratio}")),
                _ if !has_indexer => continue,
                "indexer_logits" => ("indexer in prefill", indexer.clone()),
                "indexer_logits_paged" => ("indexer in decode", indexer.clone()),
                "topk" => ("top-k", format!("top {k}")),
                "kpool_select" => ("selection of pools", format!("{indexer}, top {k}")),
                "kpool_expand" => ("expansion of pools", format!("{k} pools of {ratio}")),
                other => (other, String::new()),
            };
            self.judged_on(Entry::new(name).sized(words), &op, &kind.name);
        }

        if latent.kind == "mla" {
            let width = latent.keys["head_size"].clone();
            let entry = Entry::new("latent cache write").sized(format!("rows of {width}"));
            self.not_covered(entry, NO_OPERATION);
            self.part("attention in prefill", |lister| lister.expanded_attention(latent));
        } else {
            self.packed_write("latent cache write", latent.packed);
        }
        if latent.kind == "mla" && self.quantization.cache.is_some() {
            let why = "no cases are derived for it";
            self.not_covered(Entry::new("latent attention on a quantized cache"), why);
        }
        if has_indexer {
            let format = if width == PACKED_INDEX_WIDTH { "index-fp8" } else { "" };
            self.packed_write("indexer cache write", format);
            let params = json!({"granularity": "group", "group_size": width, "eps": 1e-10, "pow2_scale": true});
            let cases =
                self.quantizer_cases("fp8_quantize", heads * width, json!({"params": params}));
            self.judged(Entry::new("indexer Q quantizer").sized(indexer), Ok(cases));
        }
        if latent.count("k").is_some() && latent.count("pool").is_none() {
            let keys = json!({"params": {"k": k, "ratio": ratio}});
            let smoke =
                format!("decode-3from{}/paged64/gaps/normal", (k * ratio * 5 / 4).min(1 << 17));
            let cases = Cases::new("index_to_slot", keys, &smoke, "");
            self.judged(Entry::new("lookup of slots").sized(format!("lists of {k}")), Ok(cases));
        }
    }

    /// Some layers reuse the selection of an earlier one.
    fn has_indexer(&self, latent: &Latent) -> bool {
        let at = self.layer.unwrap_or_default();
        latent.indexer().is_some()
            && self.indexer_layers.as_ref().is_none_or(|own| own.contains(&at))
    }

    /// `variant` names a packed format. It is empty if the rows have a width that none of them has.
    fn packed_write(&mut self, name: &str, variant: &str) {
        let format = variant.replace('-', "_");
        if format.is_empty() {
            return self.not_covered(Entry::new(name), "no packed format has rows of its width");
        }
        let keys = json!({"dtype": self.dtype, "params": {"format": format}});
        let cases = Cases::new(
            "mla_cache_encode",
            keys,
            "prefill-21/paged64/edges",
            "prefill-130/paged64/normal",
        );
        self.judged(Entry::new(name).sized(format), Ok(cases));
    }

    /// In a prefill, engines expand the latent rows into keys and values for each head.
    fn expanded_attention(&mut self, latent: &Latent) -> Result<()> {
        let rotary = self.config.size(&["qk_rope_head_dim"])?.unwrap_or(0);
        let size = self.config.required(&["qk_nope_head_dim"])? + rotary;
        let (heads, v_size) = (latent.q_heads, self.config.required(&["v_head_dim"])?);
        let keys = json!({
            "dtype": self.dtype, "q_heads": heads, "kv_heads": heads, "head_size": size, "v_head_size": v_size,
            "params": {"causal": true, "scale": latent.keys["params"]["scale"]},
        });
        let cases = Cases::new("attention", keys, "prefill-130/ladder", "varlen/{sunk,tight}");
        let words = format!("{heads}Q/{heads}KV, head size {size}/{v_size}");
        self.judged(Entry::new("attention in prefill").sized(words), Ok(cases));
        Ok(())
    }

    pub fn latent_attention(&mut self, latent: &Latent) -> Result<()> {
        let config = self.config.clone();
        let size = |key| config.required(&[key]);
        let (hidden, heads, rank) = (self.hidden()?, latent.q_heads, size("kv_lora_rank")?);
        let (plain, v_size) = (size("qk_nope_head_dim")?, size("v_head_dim")?);
        let rotary = config.size(&["qk_rope_head_dim"])?.unwrap_or(0);
        let [has_bias, _] = self.attention_biases()?;
        let q_rank = config.size(&["q_lora_rank"])?;

        let mut parts = Vec::from_iter(q_rank.map(|rank| ("self_attn.q_a_proj", rank)));
        parts.push(("self_attn.kv_a_proj_with_mqa", rank + rotary));
        self.product("latent projection", &parts, hidden, Role::Input, has_bias);
        self.norm("latent norm", &["self_attn.kv_a_layernorm"], Norm::of_rows(rank))?;
        if let Some(rank) = q_rank {
            self.norm("Q latent norm", &["self_attn.q_a_layernorm"], Norm::of_rows(rank))?;
        }
        let queries = if q_rank.is_some() { "self_attn.q_b_proj" } else { "self_attn.q_proj" };
        let queries = [(queries, heads * (plain + rotary))];
        self.product("Q projection", &queries, q_rank.unwrap_or(hidden), Role::Input, false);
        let expanded = [("self_attn.kv_b_proj", heads * (plain + v_size))];
        self.product("KV projection", &expanded, rank, Role::Input, false);
        let words = format!("{heads} of {rank} x {plain}, and of {v_size} x {rank}");
        self.not_covered(Entry::new("absorbed projections").sized(words), NO_BATCHED_PRODUCT);
        let output = [("self_attn.o_proj", hidden)];
        self.product("output projection", &output, heads * v_size, Role::Output, has_bias);

        let rotation = Rotation {
            q_heads: heads,
            kv_heads: 1,
            head_size: rotary,
            channels: Some([0, rotary]),
            is_interleaved: config.flag("rope_interleave")?.unwrap_or(true),
            ..Rotation::default()
        };
        if rotary > 0 {
            self.rope("RoPE", rotation);
        }
        let Some([heads, width]) = latent.indexer().filter(|_| self.has_indexer(latent)) else {
            return Ok(());
        };
        let queries = [("self_attn.indexer.wq_b", heads * width)];
        self.product("indexer Q projection", &queries, size("q_lora_rank")?, Role::Input, false);
        let keys = [("self_attn.indexer.wk", width)];
        self.product("indexer K projection", &keys, hidden, Role::Input, false);
        let weights = [("self_attn.indexer.weights_proj", heads)];
        self.product("indexer weights", &weights, hidden, Role::Float, false);
        if latent.count("pool").is_some() {
            let gates = [("self_attn.indexer.index_kpool_compress_gate", width)];
            self.product("pooling gates", &gates, hidden, Role::Float, false);
        }
        let norm = Entry::new("indexer K norm").of(&["self_attn.indexer.k_norm"]);
        self.not_covered(norm.sized(width.to_string()), "no cases are derived for a layer norm");
        if rotary > 0 {
            ensure!(rotary <= width, "`qk_rope_head_dim` is above `index_head_dim`");
            let is_interleaved =
                config.flag("indexer_rope_interleave")?.unwrap_or(config.is_of("glm_moe_dsa"));
            self.rope(
                "indexer RoPE",
                Rotation { q_heads: heads, head_size: width, is_interleaved, ..rotation },
            );
        }
        Ok(())
    }

    /// A layer of DeepSeek V4. Without a compressor it has only a window, and is no `Latent`.
    pub fn compressed_attention(&mut self, layer: &Layer) -> Result<()> {
        let config = self.config.clone();
        let size = |key| config.required(&[key]);
        let latent = if let Layer::Latent(latent) = layer { Some(latent) } else { None };
        let (hidden, width, q_rank) = (self.hidden()?, size("head_dim")?, size("q_lora_rank")?);
        let heads = self.share(size("num_attention_heads")?, "attention heads")?;
        let parts = [("self_attn.q_a_proj", q_rank), ("self_attn.kv_proj", width)];
        self.product("latent projection", &parts, hidden, Role::Input, false);
        self.norm("latent norm", &["self_attn.kv_norm"], Norm::of_rows(width))?;
        self.norm("Q latent norm", &["self_attn.q_a_norm"], Norm::of_rows(q_rank))?;
        self.product(
            "Q projection",
            &[("self_attn.q_b_proj", heads * width)],
            q_rank,
            Role::Input,
            false,
        );
        self.norm(
            "Q norm",
            &["self_attn.q_b_norm"],
            Norm::of_heads(heads, width).without_weight(),
        )?;

        let rotary = config.size(&["qk_rope_head_dim"])?.unwrap_or(2 * V4_ROPE_PAIRS);
        let last_channels = |q_heads, head_size: usize| Rotation {
            q_heads,
            head_size,
            channels: Some([head_size.saturating_sub(rotary), rotary.min(head_size)]),
            is_interleaved: true,
            is_local: latent.is_none(),
            ..Rotation::default()
        };
        self.rope("RoPE", Rotation { kv_heads: 1, ..last_channels(heads, width) });
        self.rope("inverse RoPE", Rotation { is_inverse: true, ..last_channels(heads, width) });

        if let Some(latent) = latent {
            // With overlap, a token has values and gates for two pools.
            let pools = if latent.keys["params"]["overlap"] == true { 2 } else { 1 };
            self.compressor("compressor", "self_attn.compressor", pools * width)?;
            if let Some([heads, width]) = latent.indexer() {
                let block = "self_attn.compressor.indexer";
                self.compressor("indexer compressor", block, pools * width)?;
                let [queries, weights] =
                    ["q_b_proj", "scorer.weights_proj"].map(|one| format!("{block}.{one}"));
                self.product(
                    "indexer Q projection",
                    &[(&queries, heads * width)],
                    q_rank,
                    Role::Input,
                    false,
                );
                self.product("indexer weights", &[(&weights, heads)], hidden, Role::Float, false);
                self.rope("indexer RoPE", last_channels(heads, width));
                self.index_pooling(latent, width);
            }
        }

        let (groups, rank) = (self.share(size("o_groups")?, "`o_groups`")?, size("o_lora_rank")?);
        let (name, module, depth) =
            ("grouped output projection", "self_attn.o_a_proj", heads * width / groups);
        if groups == 1 {
            self.product(name, &[(module, rank)], depth, Role::Input, false);
        } else {
            let entry =
                Entry::new(name).of(&[module]).sized(format!("{groups} of {rank} x {depth}"));
            self.not_covered(entry, NO_BATCHED_PRODUCT);
        }
        self.product(
            "output projection",
            &[("self_attn.o_b_proj", hidden)],
            groups * rank,
            Role::Output,
            false,
        );
        Ok(())
    }

    fn compressor(&mut self, name: &str, block: &str, rows: usize) -> Result<()> {
        let [values, gates] = ["kv_proj", "gate_proj"].map(|one| format!("{block}.{one}"));
        let parts = [(&*values, rows), (&*gates, rows)];
        self.product(&format!("{name} projection"), &parts, self.hidden()?, Role::Wide, false);
        Ok(())
    }

    /// The indexer's keys are pooled like the latent rows, at their own width.
    fn index_pooling(&mut self, latent: &Latent, width: usize) {
        let mut keys = latent.keys.clone();
        keys["head_size"] = width.into();
        let ratio = latent.count("ratio").unwrap_or(1);
        let smoke = format!("prefill-{}/{}{{,/stream{ratio}}}/normal", 3 * ratio + 1, self.dtype);
        let entry = Entry::new("indexer pooling").sized(format!("pools of {ratio} x {width}"));
        self.judged(entry, Ok(Cases::new("softmax_pool", keys, &smoke, "")));
    }
}
