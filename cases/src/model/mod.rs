//! Derives a suite from a Hugging Face config: cases for each kernel of the model.

mod caches;
mod compressed_caches;
mod config;
mod json;
mod kernels;
mod latent;
mod layers;
mod placement;
mod quantization;
mod recurrent;
#[cfg(test)]
mod tests;
mod types;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::segment::is_name_character;
use crate::suite::Source;
pub use caches::Caches;
pub use compressed_caches::CompressedCache;
use config::Config;
use kernels::Derived;
pub use kernels::{Kernel, KernelList};
use layers::{Geometry, Layer};
use recurrent::{Recurrent, is_recurrent};

pub struct Model {
    file: String,
    kinds: Vec<Kind>,
    warning: Option<String>,
    pub kernels: KernelList,
    /// The geometries of the kernels that are not those of a kind of layer.
    derived: Vec<Derived>,
}

/// A kind of layer, on one rank.
struct Kind {
    /// That of its geometry. It is empty if the kind has no cases.
    name: String,
    layer: Layer,
    /// The layers of this kind.
    numbers: Vec<usize>,
}

impl Model {
    /// `path` is a config, or the folder that holds `config.json`. `ranks` is the tensor parallelism.
    pub fn read(path: &Path, ranks: usize) -> Result<Self> {
        let path = &config_path(path);
        let file = path.display().to_string();
        let read = || {
            let config = quantization::with_side_file(Config::read(path)?, path)?;
            Self::new(file.clone(), &config, ranks)
        };
        read().with_context(|| file.clone())
    }

    fn new(file: String, config: &Config, ranks: usize) -> Result<Self> {
        ensure!(ranks > 0, "--tp 0 is no number of ranks; there is at least one");
        let letters = config.model_type.chars().filter(|c| is_name_character(*c));
        let suffix = if ranks > 1 { format!("-tp{ranks}") } else { String::new() };
        let model = format!("model-{}{suffix}", String::from_iter(letters.take(40)));
        let mut kinds: Vec<Kind> = Vec::new();
        for (at, layer) in layers::layers(config)? {
            let layer = match layer {
                Layer::Attention(geometry) => Layer::Attention(shard(geometry, ranks)?),
                Layer::Latent(latent) => Layer::Latent(latent.shard(ranks)?),
                // Other recurrences, such as Mamba-1, lack these sizes, and are named as not covered.
                Layer::Other(kind) if is_recurrent(&kind) => Recurrent::read(config)
                    .and_then(|layer| layer.shard(ranks))
                    .map_or_else(|why| Layer::Other(format!("{kind} ({why})")), Layer::Recurrent),
                other => other,
            };
            if let Some(kind) = kinds.iter_mut().find(|kind| kind.layer == layer) {
                kind.numbers.push(at);
                continue;
            }
            // Layers may differ in their sizes alone, and then need names that differ.
            let alike = kinds.iter().filter(|kind| label(&kind.layer) == label(&layer)).count();
            let name = match (label(&layer), alike) {
                (None, _) => String::new(),
                (Some(label), 0) => format!("{model}-{label}"),
                (Some(label), _) => format!("{model}-{label}-{}", alike + 1),
            };
            kinds.push(Kind { name, layer, numbers: vec![at] });
        }
        let warning = types::warning(config);
        let (kernels, derived) = kernels::derive(config, &model, &kinds, ranks);
        Ok(Self { file, kinds, warning, kernels, derived })
    }

    /// A line for each kind of layer, covered or not, and a warning if the model's type is not known.
    pub fn summary(&self) -> Vec<String> {
        let line = |kind: &Kind| {
            let Kind { name, numbers, .. } = kind;
            let first: Vec<String> = numbers.iter().take(3).map(usize::to_string).collect();
            let more = if numbers.len() > 3 { ", ..." } else { "" };
            let name = if name.is_empty() { String::new() } else { format!("{name}: ") };
            let count = numbers.len();
            format!("{count} layers ({}{more}): {name}{}", first.join(", "), kind.describe())
        };
        self.kinds.iter().map(line).chain(self.warning.clone()).collect()
    }

    /// It is present if the model's type is not known.
    pub fn warning(&self) -> Option<&str> {
        self.warning.as_deref()
    }

    pub(crate) fn suite(&self) -> Result<Source> {
        let mut text = "version = 1\n".to_owned();
        let mut add = |name: &str, keys: toml::Table, ids: Vec<(&str, String)>| {
            text += &format!("[geometry.\"{name}\"]\n");
            keys.iter().for_each(|(key, value)| text += &format!("{key} = {value}\n"));
            for (tier, id) in ids {
                let (op, rest) = split_id(&id);
                text += &format!("[[cases]]\ntier = \"{tier}\"\nids = [\"{op}/{name}/{rest}\"]\n");
            }
        };
        for kind in self.kinds.iter().filter(|kind| !kind.name.is_empty()) {
            add(&kind.name, kind.keys()?, kind.ids());
        }
        for Derived { name, cases, .. } in &self.derived {
            let ids =
                ["smoke", "full"].into_iter().zip(&cases.ids).filter(|(_, id)| !id.is_empty());
            let ids = ids.map(|(tier, id)| (tier, format!("{} {id}", cases.op)));
            add(name, toml::Table::try_from(&cases.keys)?, ids.collect());
        }
        Ok(Source { name: format!("the cases derived from {}", self.file), text })
    }
}

impl Kind {
    fn describe(&self) -> String {
        match &self.layer {
            Layer::Attention(geometry) => describe(geometry),
            Layer::Latent(latent) => format!("{} heads on {}", latent.q_heads, latent.description),
            Layer::Recurrent(layer) => layer.describe(),
            Layer::Other(kind) if self.is_feed_forward() => format!("{kind} without attention"),
            Layer::Selective(kind, _) | Layer::Other(kind) => format!("no operation for {kind}"),
        }
    }

    /// Whether the layer is only an MLP, or only experts.
    fn is_feed_forward(&self) -> bool {
        matches!(&self.layer, Layer::Other(kind) if kind == "mlp" || kind == "moe")
    }

    fn keys(&self) -> Result<toml::Table> {
        Ok(match &self.layer {
            Layer::Attention(geometry) => toml::Table::try_from(geometry)?,
            Layer::Latent(latent) => {
                let mut keys = toml::Table::try_from(&latent.keys)?;
                keys.insert("q_heads".into(), (latent.q_heads as i64).into());
                keys
            }
            Layer::Recurrent(layer) => layer.keys()?,
            Layer::Selective(..) | Layer::Other(_) => toml::Table::new(),
        })
    }

    /// Tiers and ids without their geometry.
    fn ids(&self) -> Vec<(&'static str, String)> {
        match &self.layer {
            Layer::Attention(geometry) => ids(geometry),
            Layer::Latent(latent) => latent.ids(),
            Layer::Recurrent(layer) => layer.ids(),
            Layer::Selective(..) | Layer::Other(_) => Vec::new(),
        }
    }

    /// The operations that have cases on its geometry.
    fn operations(&self) -> BTreeSet<String> {
        self.ids().iter().map(|(_, id)| split_id(id).0.to_owned()).collect()
    }
}

/// The operation of an id that lacks its geometry, and the rest.
fn split_id(id: &str) -> (&str, &str) {
    id.split_once(' ').unwrap_or(("attention", id))
}

/// The last part of a geometry's name.
fn label(layer: &Layer) -> Option<&str> {
    match layer {
        Layer::Attention(geometry) if geometry.params.window_left.is_some() => Some("local"),
        Layer::Attention(geometry) if geometry.params.chunk_size.is_some() => Some("chunked"),
        Layer::Attention(_) => Some("global"),
        Layer::Latent(latent) => Some(&latent.kind),
        Layer::Recurrent(layer) => Some(layer.label()),
        Layer::Selective(..) | Layer::Other(_) => None,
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
        params.chunk_size.map(|size| format!("chunks of {size}")),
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
    let chunk = geometry.params.chunk_size.unwrap_or(0);
    for edge in [window, chunk, geometry.rel_extent].into_iter().filter(|edge| *edge > 1) {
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
