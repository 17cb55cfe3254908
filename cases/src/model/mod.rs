//! Derives a suite from a Hugging Face config: cases for each kind of layer.

mod caches;
mod config;
mod json;
mod latent;
mod layers;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::segment::is_name_character;
use crate::suite::Source;
pub use caches::Caches;
use config::Config;
use layers::{Geometry, Layer};

pub struct Model {
    file: String,
    name: String,
    /// Each kind of layer on one rank, and the layers of that kind.
    kinds: Vec<(Layer, Vec<usize>)>,
}

impl Model {
    /// `path` is a config, or the folder that holds `config.json`. `ranks` is the tensor parallelism.
    pub fn read(path: &Path, ranks: usize) -> Result<Self> {
        let path = &config_path(path);
        let file = path.display().to_string();
        let read = || -> Result<_> {
            let config = Config::read(path)?;
            let mut kinds: Vec<(Layer, Vec<usize>)> = Vec::new();
            for (at, layer) in layers::layers(&config)?.into_iter().enumerate() {
                let layer = match layer {
                    Layer::Attention(geometry) => Layer::Attention(shard(geometry, ranks)?),
                    Layer::Latent(latent) => Layer::Latent(latent.shard(ranks)?),
                    other => other,
                };
                match kinds.iter_mut().find(|kind| kind.0 == layer) {
                    Some(kind) => kind.1.push(at),
                    None => kinds.push((layer, vec![at])),
                }
            }
            Ok((
                config
                    .model_type
                    .chars()
                    .filter(|c| is_name_character(*c))
                    .take(40)
                    .collect::<String>(),
                kinds,
            ))
        };
        let (model_type, kinds) = read().with_context(|| file.clone())?;
        let suffix = if ranks > 1 { format!("-tp{ranks}") } else { String::new() };
        Ok(Self { file, name: format!("model-{model_type}{suffix}"), kinds })
    }

    /// A line for each kind of layer, covered or not.
    pub fn summary(&self) -> Vec<String> {
        let line = |(layer, numbers): &(Layer, Vec<usize>)| {
            let first: Vec<String> = numbers.iter().take(3).map(usize::to_string).collect();
            let more = if numbers.len() > 3 { ", ..." } else { "" };
            let what = match layer {
                Layer::Attention(geometry) => {
                    format!("{}: {}", self.name_of(geometry), describe(geometry))
                }
                Layer::Latent(latent) => format!(
                    "{}-{}: {} heads on {}",
                    self.name, latent.kind, latent.q_heads, latent.description
                ),
                Layer::Other(kind) => format!("no operation for {kind}"),
            };
            format!("{} layers ({}{more}): {what}", numbers.len(), first.join(", "))
        };
        self.kinds.iter().map(line).collect()
    }

    fn name_of(&self, geometry: &Geometry) -> String {
        format!(
            "{}-{}",
            self.name,
            if geometry.params.window_left.is_some() { "local" } else { "global" }
        )
    }

    pub(crate) fn suite(&self) -> Result<Source> {
        let mut text = "version = 1\n".to_owned();
        for (layer, _) in &self.kinds {
            let (name, keys, ids) = match layer {
                Layer::Attention(geometry) => {
                    (self.name_of(geometry), toml::Table::try_from(geometry)?, ids(geometry))
                }
                Layer::Latent(latent) => {
                    let mut keys = toml::Table::try_from(&latent.keys)?;
                    keys.insert("q_heads".into(), (latent.q_heads as i64).into());
                    (format!("{}-{}", self.name, latent.kind), keys, latent.ids())
                }
                Layer::Other(_) => continue,
            };
            text += &format!("[geometry.\"{name}\"]\n");
            keys.iter().for_each(|(key, value)| text += &format!("{key} = {value}\n"));
            for (tier, id) in ids {
                let (op, rest) = id.split_once(' ').unwrap_or(("attention", &id));
                text += &format!("[[cases]]\ntier = \"{tier}\"\nids = [\"{op}/{name}/{rest}\"]\n");
            }
        }
        Ok(Source { name: format!("the cases derived from {}", self.file), text })
    }
}

fn config_path(path: &Path) -> PathBuf {
    if path.is_dir() { path.join("config.json") } else { path.into() }
}

/// KV heads are replicated once there are more ranks than heads.
fn shard(geometry: Geometry, ranks: usize) -> Result<Geometry> {
    let Geometry { q_heads, kv_heads, .. } = geometry;
    ensure!(
        ranks > 0 && q_heads % ranks == 0,
        "--tp {ranks} does not divide the {q_heads} attention heads"
    );
    let fits = kv_heads % ranks == 0 || ranks.is_multiple_of(kv_heads);
    ensure!(fits, "--tp {ranks} and the {kv_heads} KV heads do not divide one another");
    Ok(Geometry { q_heads: q_heads / ranks, kv_heads: (kv_heads / ranks).max(1), ..geometry })
}

fn describe(geometry: &Geometry) -> String {
    let Geometry { q_heads, kv_heads, head_size, rel_extent, params, .. } = geometry;
    let parts = [
        Some(format!("{q_heads}Q/{kv_heads}KV, head size {head_size}")),
        params.scale.map(|scale| format!("scale {scale}")),
        params.window_left.map(|left| format!("window {}", left + 1)),
        params.softcap.map(|cap| format!("soft cap {cap}")),
        (*rel_extent > 0).then(|| format!("relative logits of extent {rel_extent}")),
        geometry.sinks.map(|_| "sinks".to_owned()),
        geometry.alibi.then(|| "ALiBi".to_owned()),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

/// Tiers and ids without their geometry. An operation other than attention stands in front.
fn ids(geometry: &Geometry) -> Vec<(&'static str, String)> {
    let mut ids: Vec<(&str, String)> = [
        ("smoke", "{prefill-130/bf16/normal,varlen/f16/sunk,mixed/bf16/paged16/ladder,decode-1025/bf16/paged16/nan/sunk}"),
        ("smoke", "{prefill-130/bf16,decode-1025/bf16/paged16}/tight"),
        ("smoke", "kv_cache_write mixed-short/bf16/paged16/holes/normal"),
        ("full", "{varlen,chunk-33of1060,decode-1025,mixed}/{bf16,f16}/paged16/{normal,sunk,ladder}"),
        ("full", "mixed/bf16/paged16/{kv-e4m3,hnd,fused,write}/ladder"),
        ("full", "{empty-rows/f16/sunk,decode-34from1/bf16/paged16/nan/ladder}"),
        ("stress", "{decode-131072/bf16/paged16,mixed/bf16/paged16/past2e31}/ladder"),
    ]
    .map(|(tier, id)| (tier, id.to_owned()))
    .into();
    let window = geometry.params.window_left.map_or(0, |left| left + 1);
    for edge in [window, geometry.rel_extent].into_iter().filter(|edge| *edge > 1) {
        let (tier, next) = if edge <= 8192 { ("smoke", "full") } else { ("stress", "stress") };
        ids.push((tier, format!("decode-3from{}/bf16/paged16/ladder", edge - 1)));
        ids.push((next, format!("chunk-40of{}/f16/paged16/ladder", edge + 20)));
    }
    if geometry.rel_rank.is_some() {
        ids.push(("smoke", "inkling_qkv_prep mixed/bf16/normal".to_owned()));
        ids.push(("smoke", "mixed/bf16/paged16/layer/normal".to_owned()));
    }
    ids
}
