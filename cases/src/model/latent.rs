//! The layers of models with latent attention, dense or sparse.

use anyhow::{Context, Result, ensure};
use kernproof_reference::planners::sparse::lowering::{Algorithm, SparseConfig};
use serde_json::{Value, json};

use super::config::Config;
use crate::segment::merge;

pub const V4_ROPE_PAIRS: usize = 32;

#[derive(Clone, Debug, PartialEq)]
pub struct Latent {
    /// The last part of the geometry's name.
    pub kind: String,
    pub description: String,
    pub q_heads: usize,
    /// The other keys of the geometry.
    pub keys: Value,
    /// The variant of the packed caches that such a model is served with.
    pub packed: &'static str,
}

/// The sparse attention of a model, if its type has one or its config speaks of an indexer.
pub fn lower(config: &Config) -> Result<Option<SparseConfig>> {
    let guess = if config.has("index_kpool") { Algorithm::GlmKpool } else { Algorithm::Dsa };
    let guess = (config.has("index_topk") && config.has("kv_lora_rank")).then_some(guess);
    let guess = guess.filter(|_| !config.is("use_dsa", false));
    let algorithm = Algorithm::of_model_type(&config.model_type).or(guess);
    Ok(algorithm.map(|algorithm| algorithm.lower(&config.root)).transpose()?)
}

/// The layers that run an indexer, if the others reuse their selection.
pub fn indexer_layers(config: &Config) -> Result<Option<Vec<usize>>> {
    if let Some(SparseConfig::Dsa { full_indexer_layers, .. }) = lower(config)? {
        return Ok(Some(full_indexer_layers));
    }
    let Some(words) = config.words(&["indexer_types"])? else {
        return config.counts("index_source_layer_ids");
    };
    Ok(Some((0..words.len()).filter(|at| words[*at] != "shared").collect()))
}

/// `None` for a layer that has only a window of dense attention.
pub fn layer(config: &Config, sparse: Option<&SparseConfig>, at: usize) -> Result<Option<Latent>> {
    let indexer = || -> Result<Value> {
        Ok(
            json!({"index_heads": config.required(&["index_n_heads"])?, "index_head_size": config.required(&["index_head_dim"])?}),
        )
    };
    let mut latent = match sparse {
        None => return absorbed(config, "mla", "", json!({})).map(Some),
        Some(SparseConfig::Dsa { indexer, .. }) => {
            absorbed(config, "dsa", "v32-fp8", json!({"params": {"k": indexer.index_topk}}))?
        }
        Some(SparseConfig::GlmKpool { index_topk, index_kpool: pool, select_k, .. }) => {
            let params = json!({"k": select_k, "topk": index_topk, "pool": pool, "ratio": pool, "rounding": "bf16_terms"});
            absorbed(config, "kpool", "glm-fp8", json!({"pool_bias": true, "params": params}))?
        }
        Some(SparseConfig::DeepseekV4 { indexer, window_size, compress_ratios }) => {
            let (kind, params) = match compress_ratios[at] {
                0 => return Ok(None),
                4 => ("csa", json!({"ratio": 4, "overlap": true, "k": indexer.index_topk})),
                ratio => ("hca", json!({"ratio": ratio})),
            };
            let pairs =
                config.size(&["qk_rope_head_dim"])?.map_or(V4_ROPE_PAIRS, |width| width / 2);
            compressed(
                config,
                kind,
                "v4-fp8",
                *window_size,
                json!({"pool_bias": true, "rope_pairs": pairs, "params": params}),
            )?
        }
        Some(SparseConfig::Csa2(csa2)) => {
            let ratio = *csa2
                .compress_ratios
                .get(at)
                .context("`compress_ratios` is shorter than the model")?;
            if ratio == 0 {
                return Ok(None);
            }
            let params = json!({"ratio": ratio, "k": csa2.index_topk, "rounding": "bf16_pooled"});
            compressed(
                config,
                &format!("ratio{ratio}"),
                "v41-fp8",
                csa2.window_size,
                json!({"params": params}),
            )?
        }
    };
    if config.model_type == "hy_v4" {
        latent.description += ", sinks";
        merge(&mut latent.keys, json!({"sinks": "per_head"}));
    }
    if let Some(k) = latent.count("k") {
        let indexer = indexer()?;
        latent.description += &format!(
            ", top {k} by an indexer of {} x {}",
            indexer["index_heads"], indexer["index_head_size"]
        );
        merge(&mut latent.keys, indexer);
    }
    Ok(Some(latent))
}

/// A row is the latent and the rotary key. The scale stays that of the head before absorption.
fn absorbed(config: &Config, kind: &str, packed: &'static str, own: Value) -> Result<Latent> {
    let rank = config.required(&["kv_lora_rank"])?;
    let rope = config.size(&["qk_rope_head_dim"])?.unwrap_or(0);
    let scale = config.yarn_gain().powi(2)
        / ((config.required(&["qk_nope_head_dim"])? + rope) as f64).sqrt();
    Latent::new(config, kind, packed, (rank + rope, rank), scale, own)
}

fn compressed(
    config: &Config,
    kind: &str,
    packed: &'static str,
    window: usize,
    mut own: Value,
) -> Result<Latent> {
    let width = config.required(&["head_dim"])?;
    let eps = config.number("rms_norm_eps")?.unwrap_or(1e-6);
    let params = json!({"window_left": window - 1, "norm_eps": eps});
    merge(&mut own, json!({"sinks": "per_head", "pool_norm": true, "params": params}));
    let mut latent =
        Latent::new(config, kind, packed, (width, width), (width as f64).sqrt().recip(), own)?;
    latent.description += &format!(", window {window}, sinks");
    Ok(latent)
}

impl Latent {
    fn new(
        config: &Config,
        kind: &str,
        packed: &'static str,
        (width, v_dim): (usize, usize),
        scale: f64,
        own: Value,
    ) -> Result<Self> {
        let params = json!({"causal": true, "scale": scale, "v_dim": v_dim});
        let mut keys =
            json!({"head_size": width, "v_head_size": v_dim, "v_in_k": true, "params": params});
        merge(&mut keys, own);
        let pools = keys["params"]["ratio"].as_u64().map(|ratio| format!(", pools of {ratio}"));
        Ok(Self {
            kind: kind.to_owned(),
            description: format!(
                "latent rows of {width}/{v_dim}, scale {scale:.6}{}",
                pools.unwrap_or_default()
            ),
            q_heads: config.required(&["num_attention_heads"])?,
            packed: if width == if packed == "v32-fp8" { 576 } else { 512 } { packed } else { "" },
            keys,
        })
    }

    pub fn shard(self, ranks: usize) -> Result<Self> {
        let heads = self.q_heads;
        ensure!(
            ranks > 0 && heads.is_multiple_of(ranks),
            "--tp {ranks} does not divide the {heads} attention heads"
        );
        Ok(Self { q_heads: heads / ranks, ..self })
    }

    /// The number of the indexer's heads, and their size.
    pub fn indexer(&self) -> Option<[usize; 2]> {
        let size = |key: &str| self.keys[key].as_u64().map(|size| size as usize);
        Some([size("index_heads")?, size("index_head_size")?])
    }

    pub fn count(&self, param: &str) -> Option<u64> {
        self.keys["params"][param].as_u64()
    }

    /// Tiers and ids without their geometry, each after its operation.
    pub fn ids(&self) -> Vec<(&'static str, String)> {
        let ratio = self.count("ratio");
        let k = self.count("k");
        if ratio.or(k).is_none() {
            let dense = [
                ("smoke", "decode-2from1024/bf16/paged64/{ladder,tight}"),
                ("full", "draft-2of300/{bf16,f16}/paged64/nan/sunk"),
            ];
            return dense.map(|(tier, id)| (tier, id.to_owned())).into();
        }
        // The context is long enough that the selection matters.
        let long = (k.unwrap_or(16) * ratio.unwrap_or(1) * 5 / 4).min(1 << 17);
        let mut ids = vec![
            ("smoke", format!("sparse_attention decode-2from{long}/bf16/{{ladder,tight}}")),
            (
                "full",
                format!(
                    "sparse_attention {{draft-2of{long},prefill-140/judge12}}/bf16/{{gaps/nan/sunk,counted/normal}}"
                ),
            ),
        ];
        let has_index_format =
            self.keys["index_head_size"].as_u64().is_none_or(|width| width == 128);
        if !self.packed.is_empty() && has_index_format {
            let served = format!("bf16/{}", self.packed);
            ids.extend([
                ("smoke", format!("sparse_attention decode-{long}/{served}/{{sunk,whole/normal}}")),
                (
                    "full",
                    format!("sparse_attention decode-3from{long}/{served}/whole/replay2/normal"),
                ),
                (
                    "stress",
                    format!("sparse_attention chunk-2of131072/{served}/judge64/whole/normal"),
                ),
            ]);
        }
        if k.is_some() {
            ids.push(("smoke", format!("indexer_logits chunk-5of{long}/negative")));
            ids.push(("smoke", format!("topk chunk-5of{long}/{{tied,close}}")));
            ids.extend(
                has_index_format
                    .then(|| ("smoke", format!("indexer_logits_paged draft-2of{long}/nan/normal"))),
            );
        }
        ids.extend(ratio.map(|ratio| {
            (
                "smoke",
                format!("softmax_pool prefill-{}/bf16{{,/stream{ratio}}}/normal", 3 * ratio + 1),
            )
        }));
        if self.count("pool").is_some() {
            ids.extend(
                ["kpool_expand", "kpool_select"]
                    .map(|op| ("smoke", format!("{op} chunk-5of{long}/bf16{{,/compact}}/normal"))),
            );
        }
        ids
    }
}
