//! Compares our reading of a config with what the model of transformers computes.

use std::collections::BTreeSet;

use rstest::rstest;
use serde::Deserialize;
use serde_json::{Value, json};

use super::types::is_among;
use super::*;
use crate::Catalog;

/// These share, repeat or number their layers otherwise than their configs do.
const RENUMBERED: &str = "diffllama dory hrm_text inkling2_loop_text longcat_flash zamba zamba2";
/// The families that must never be refused.
const READ: [&str; 9] =
    ["gemma", "llama", "mamba", "moe", "nemotron", "qwen", "amba", "falcon", "deepseek"];

/// A line of the record that `peers/configs.py` writes.
#[derive(Deserialize)]
struct Recorded {
    #[serde(rename = "type")]
    model_type: String,
    config: Option<Value>,
    #[serde(default)]
    is_default: bool,
    #[serde(default)]
    list_is_implied: bool,
    attention: Option<Vec<Observed>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Observed {
    layers: Vec<i64>,
    q_heads: usize,
    kv_heads: Option<usize>,
    head_size: usize,
    v_head_size: usize,
    scale: f64,
    softcap: Option<f64>,
    window: Option<usize>,
    chunk: Option<usize>,
    latent: Option<u64>,
    sinks: bool,
    bias: bool,
    own_mask: bool,
    bidirectional: bool,
    sizes_only: bool,
}

impl Observed {
    fn is_like(&self, layer: &Layer) -> bool {
        let has_scale = |scale: f64| (scale / self.scale - 1.0).abs() < 1e-9;
        match layer {
            _ if self.bidirectional => false,
            Layer::Attention(ours) => {
                let Geometry { q_heads, kv_heads, head_size, params, .. } = ours;
                let has_sizes = (*q_heads, *head_size) == (self.q_heads, self.head_size)
                    && self.kv_heads.unwrap_or(self.q_heads) == *kv_heads;
                let has_rest = ours.v_head_size == self.v_head_size
                    && has_scale(params.scale.unwrap_or((*head_size as f64).sqrt().recip()))
                    && params.window_left.map(|left| left + 1) == self.window
                    && (params.chunk_size, params.softcap) == (self.chunk, self.softcap)
                    && (ours.sinks.is_some(), ours.rel_extent > 0) == (self.sinks, self.bias)
                    && !self.own_mask;
                has_sizes && (self.sizes_only || has_rest)
            }
            Layer::Latent(ours) => {
                ours.q_heads == self.q_heads
                    && has_scale(ours.keys["params"]["scale"].as_f64().unwrap())
                    && ours.keys["v_head_size"] == self.latent.unwrap_or(self.head_size as u64)
                    && ours.keys["sinks"].is_string() == self.sinks
                    && (ours.kind != "mla") == self.own_mask
                    && self.window.is_none()
            }
            Layer::Recurrent(_) => false,
            Layer::Selective(..) => self.own_mask,
            Layer::Other(kind) if kind == layers::OVER_LAYERS => self.head_size > 1024,
            Layer::Other(kind) => kind.contains("latent") && self.latent.and(self.window).is_some(),
        }
    }
}

fn read(config: &Value) -> Result<Model> {
    Model::new("config.json".into(), &Config::new(config.clone())?, 1)
}

fn agrees(model: &Model, line: &Recorded, observed: &[Observed]) -> bool {
    let is_observed = |kind: &Kind| observed.iter().any(|one| one.is_like(&kind.layer));
    let is_read = |one: &Observed| {
        let alike = model.kinds.iter().filter(|kind| one.is_like(&kind.layer));
        let ours = BTreeSet::from_iter(alike.flat_map(|kind| &kind.numbers).map(|at| *at as i64));
        let has_any_numbers = is_among(&line.model_type, RENUMBERED) || one.head_size > 1024;
        !ours.is_empty() && (has_any_numbers || ours.iter().eq(&one.layers))
    };
    let attends =
        |kind: &&Kind| !kind.name.is_empty() && !matches!(kind.layer, Layer::Recurrent(_));
    model.kinds.iter().filter(attends).all(is_observed) && observed.iter().all(is_read)
}

/// The config as it was saved, then as an older release or a composite model would save it.
fn forms(line: &Recorded, config: &Value) -> Vec<Value> {
    let mut forms = vec![config.clone()];
    let text = config.get("text_config").unwrap_or(config);
    if line.list_is_implied && line.attention.is_some() {
        let mut keys = text.as_object().unwrap().clone();
        keys.retain(|key, _| key != "layer_types" && key != "layers_block_type");
        forms.push(keys.into());
    }
    if line.is_default && text == config {
        forms.push(json!({"text_config": {"model_type": text["model_type"]}}));
    }
    forms
}

#[test]
fn each_model_of_transformers_is_read_rightly_or_not_silently() {
    let record = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/data/transformers-configs.jsonl");
    let record = std::fs::read_to_string(record).unwrap();
    let [mut right, mut refused, mut warned]: [BTreeSet<String>; 3] = Default::default();
    let mut differences = Vec::new();
    for line in record.lines().skip(1).map(|line| serde_json::from_str::<Recorded>(line).unwrap()) {
        let (name, Some(config)) = (&line.model_type, &line.config) else { continue };
        for (form, config) in forms(&line, config).iter().enumerate() {
            match (read(config), &line.attention) {
                (Err(error), _) if form == 0 => {
                    refused.insert(name.clone());
                    let must_be_read = READ.iter().any(|family| name.contains(family));
                    let is_by_name = error.to_string().contains("no cases are derived");
                    if !is_by_name || (must_be_read && !name.ends_with("assistant")) {
                        differences.push(format!("{name}: {error}"));
                    }
                }
                (Err(_), _) => {}
                (Ok(model), _) if model.warning.is_some() => drop(warned.insert(name.clone())),
                (Ok(model), Some(observed)) if agrees(&model, &line, observed) => {
                    right.insert(name.clone());
                    model.suite().unwrap();
                }
                (Ok(model), observed) => differences
                    .push(format!("{name}, form {form}: {:?}\n  {observed:?}", model.summary())),
            }
        }
    }
    println!("{} right; refused: {refused:?}; with a warning: {warned:?}", right.len());
    assert!(differences.is_empty(), "{}", differences.join("\n"));
    assert!(right.len() > 150 && warned.len() < 10);
}

#[rstest]
#[case::gemma3_without_its_defaults(
    json!({"model_type": "gemma3", "text_config": {"model_type": "gemma3_text", "hidden_size": 3840,
        "num_attention_heads": 16, "num_key_value_heads": 8, "num_hidden_layers": 6, "sliding_window": 1024}}),
    "local: 16Q/8KV, head size 256, scale 0.0625, window 1024",
)]
#[case::a_null_is_no_default(json!({"model_type": "mistral", "sliding_window": null}), "4 layers (0, 1, 2, ...): model-mistral-global")]
#[case::a_gate_that_is_bounded_by_default(
    json!({"model_type": "bailing_hybrid", "layer_types": ["linear_attention", "linear_attention", "linear_attention", "linear_attention"],
        "linear_num_heads": 8, "linear_head_dim": 64, "linear_conv_kernel_dim": 4}),
    "kda: 8K/8V heads of 64 x 64, bounded gate",
)]
#[case::falcon(json!({"model_type": "falcon", "new_decoder_architecture": true, "num_kv_heads": 2}), "8Q/2KV")]
#[case::mpt(json!({"model_type": "mpt", "attn_config": {"softmax_scale": 0.5}}), "scale 0.5, ALiBi")]
#[case::gpt_neo(
    json!({"model_type": "gpt_neo", "attention_layers": ["global", "local", "global", "local"]}),
    "(1, 3): model-gpt_neo-local: 8Q/8KV, head size 64, scale 1, window 256",
)]
#[case::gpt2(
    json!({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": true}),
    "(3): model-gpt2-global-4: 8Q/8KV, head size 64, scale 0.03125",
)]
#[case::heads_by_layer(json!({"model_type": "llama", "num_attention_heads_per_layer": [8, 4, 8, 4]}), "(1, 3): model-llama-global-2: 4Q/4KV")]
#[case::chunks(json!({"model_type": "llama4_text", "no_rope_layers": []}), "(0, 1, 2): model-llama4-chunked: 8Q/8KV, head size 128, chunks of 8192")]
#[case::unknown(json!({"model_type": "new", "odd\nscale": 2, "eos_token_id": 1}), "the keys that were not read: odd\\nscale")]
fn a_config_gives_legal_cases_of_its_own_layers(#[case] mut config: Value, #[case] phrase: &str) {
    let sizes = json!({"num_hidden_layers": 4, "num_attention_heads": 8, "hidden_size": 512});
    crate::segment::merge(&mut config, sizes);
    let model = read(&config).unwrap();
    let summary = model.summary().join("\n");
    assert!(summary.contains(phrase), "{summary}");
    let cases = Catalog::load_with(&[], Some(&model)).unwrap().select(&[], crate::Tier::Smoke);
    assert!(!cases.unwrap().is_empty());
}

#[rstest]
#[case(json!({"model_type": "bert"}), "\"bert\" is an encoder")]
#[case(json!({"model_type": "gemma3_text", "use_bidirectional_attention": true}), "is an encoder")]
#[case(json!({"model_type": "cwm"}), "save it again")]
#[case(json!({"hybrid_layer_pattern": [0]}), "no entry for layer 1")]
#[case(json!({"block_configs": [{"attention": {}}]}), "`block_configs.1.attention` is missing")]
fn what_cannot_be_read_is_refused(#[case] mut config: Value, #[case] phrase: &str) {
    config["num_hidden_layers"] = 2.into();
    let error = read(&config).err().unwrap().to_string();
    assert!(error.contains(phrase), "{error}");
}
