//! The lowering of DeepSeek V4.1, whose layers share caches and selections.

use schemars::JsonSchema;
use serde::Serialize;

use super::config::Keys;
use crate::Result;
use crate::error::{refuse, require};

#[derive(Serialize, JsonSchema)]
pub struct Csa2 {
    /// For each layer, draft layers included: 0 for a window alone, 1 or 2.
    pub compress_ratios: Vec<usize>,
    kv_source_layer_ids: Vec<usize>,
    index_source_layer_ids: Vec<usize>,
    candidate_source_layer_id: Option<usize>,
    candidate_topk_blocks: usize,
    candidate_block_size: usize,
    pub index_topk: usize,
    pub window_size: usize,
    /// For each layer, the layer whose cache it reads.
    kv_source: Vec<Option<usize>>,
    /// For each layer, the layer whose selection it uses.
    index_source: Vec<Option<usize>>,
    candidate_source: Vec<Option<usize>>,
    modes: Vec<Mode>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Mode {
    Swa,
    Full,
    Reindex,
    Reuse,
}

impl Csa2 {
    pub(super) fn read(keys: &Keys) -> Result<Self> {
        let ratios: Vec<usize> = keys.required("compress_ratios")?;
        let allowed = !ratios.is_empty() && ratios.iter().all(|ratio| *ratio <= 2);
        require!(
            allowed,
            "{} must list a ratio of 0, 1 or 2 for each layer",
            keys.name("compress_ratios")
        );
        let kv = sources(keys, "kv_source_layer_ids", &ratios)?;
        let index = sources(keys, "index_source_layer_ids", &ratios)?;
        if let Some(layer) = kv.iter().find(|layer| index.binary_search(layer).is_err()) {
            refuse!(
                "layer {layer} is a KV source, but is not in {}",
                keys.name("index_source_layer_ids")
            );
        }
        let candidate: Option<usize> = keys.optional("candidate_source_layer_id")?;
        require!(
            candidate.is_none_or(|layer| kv.last() == Some(&layer) && ratios[layer] == 1),
            "{} must be the last KV source, and have ratio 1",
            keys.name("candidate_source_layer_id")
        );

        let mut has_source = false;
        for (layer, &ratio) in ratios.iter().enumerate() {
            has_source = ratio > 0
                && (kv.binary_search(&layer).is_ok() || (has_source && ratios[layer - 1] == ratio));
            require!(
                has_source || ratio == 0,
                "layer {layer} has ratio {ratio}, but {} has no source of that ratio since the ratio last changed",
                keys.name("kv_source_layer_ids")
            );
        }
        let latest = |sources: &[usize]| -> Vec<Option<usize>> {
            let of_layer = |layer: usize| {
                sources[..sources.partition_point(|source| *source <= layer)].last().copied()
            };
            (0..ratios.len()).map(|layer| of_layer(layer).filter(|_| ratios[layer] > 0)).collect()
        };
        let kv_source = latest(&kv);
        let index_source = latest(&index);
        let mode = |layer: usize| match Some(layer) {
            _ if ratios[layer] == 0 => Mode::Swa,
            own if kv_source[layer] == own => Mode::Full,
            own if index_source[layer] == own => Mode::Reindex,
            _ => Mode::Reuse,
        };
        Ok(Self {
            modes: (0..ratios.len()).map(mode).collect(),
            candidate_source: latest(candidate.as_slice()),
            kv_source,
            index_source,
            compress_ratios: ratios,
            kv_source_layer_ids: kv,
            index_source_layer_ids: index,
            candidate_source_layer_id: candidate,
            candidate_topk_blocks: keys.positive("candidate_topk_blocks")?,
            candidate_block_size: keys.positive("candidate_block_size")?,
            index_topk: keys.positive("index_topk")?,
            window_size: keys.positive("sliding_window")?,
        })
    }
}

fn sources(keys: &Keys, key: &str, ratios: &[usize]) -> Result<Vec<usize>> {
    let layers: Vec<usize> = keys.required(key)?;
    require!(layers.is_sorted_by(|a, b| a < b), "{} does not rise strictly", keys.name(key));
    if let Some(layer) =
        layers.iter().find(|layer| ratios.get(**layer).is_none_or(|ratio| *ratio == 0))
    {
        refuse!("{} names layer {layer}, which has no ratio above 0", keys.name(key));
    }
    Ok(layers)
}
