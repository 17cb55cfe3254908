//! What the layers of DeepSeek V4 keep for a request, as vLLM 0.36 lays it out.
//!
//! One row of these caches may stand for many tokens, which the layers of the page planner cannot say.

use anyhow::{Result, bail, ensure};
use kernproof_reference::mla::CacheFormat;
use kernproof_reference::planners::kv_cache::layer::CacheType;
use serde_json::json;

use super::config::Config;
use super::layers::Layer;

pub const USUAL_BLOCK_SIZE: u64 = 256;
const WINDOW_BLOCK_SIZE: u64 = 64;
/// Pages are padded to a multiple of the first if the rows are packed, and otherwise of the second.
const ALIGNMENTS: [u64; 2] = [576, 512];
/// 448 FP8 codes, 64 channels in bf16, and 8 bytes of scales.
const PACKED_ROW_BYTES: u64 = 584;

/// One kind of cache, on every rank alike.
#[derive(Clone, PartialEq)]
pub struct CompressedCache {
    pub name: String,
    pub layers: u64,
    pub row_bytes: u64,
    /// The tokens that a page stands for.
    pub block_size: u64,
    pub page_bytes: u64,
    /// Only this number of newest tokens is kept. Without it, all are.
    pub window: Option<u64>,
}

pub fn read(
    config: &Config,
    layers: &[(usize, Layer)],
    dtype: CacheType,
    block_size: u64,
) -> Result<Vec<CompressedCache>> {
    let width = config.required(&["head_dim"])? as u64;
    let window = config.required(&["sliding_window"])? as u64;
    let row_bytes = match dtype {
        CacheType::Bfloat16 => 2 * width,
        CacheType::Fp8 => width,
        CacheType::Fp8DsMla if width == CacheFormat::V4Fp8.layout().width as u64 => {
            PACKED_ROW_BYTES
        }
        _ => bail!(
            "compressed attention with rows of {width} has no cache in {}; it takes bfloat16, fp8, \
             or with rows of 512 fp8_ds_mla",
            json!(dtype)
        ),
    };
    ensure!(block_size <= 1 << 24, "--block-size {block_size} is past the limit of 2^24");
    let alignment = ALIGNMENTS[usize::from(dtype != CacheType::Fp8DsMla)];
    let mut caches: Vec<CompressedCache> = Vec::new();
    let mut add = |name: String, row_bytes: u64, [rows, block_size]: [u64; 2], window| match caches
        .iter_mut()
        .find(|known| known.name == name)
    {
        Some(known) => known.layers += 1,
        None => {
            let page_bytes = (rows * row_bytes).next_multiple_of(alignment);
            caches.push(CompressedCache {
                name,
                layers: 1,
                row_bytes,
                block_size,
                page_bytes,
                window,
            });
        }
    };
    for (_, layer) in layers {
        add(format!("window of {window}"), row_bytes, [WINDOW_BLOCK_SIZE; 2], Some(window));
        let Layer::Latent(latent) = layer else { continue };
        let ratio = latent.count("ratio").unwrap_or(1);
        ensure!(
            block_size > 0 && block_size.is_multiple_of(ratio),
            "--block-size {block_size} is no multiple of the {ratio} tokens that one row stands for"
        );
        // A compressor keeps the values and the gates of the unfinished pools, in f32.
        let (pools, state_block) =
            if latent.keys["params"]["overlap"] == true { (2, 4) } else { (1, 8) };
        let mut rows = vec![("rows", width, row_bytes)];
        // An indexer's key is FP8, with a scale in f32 for every 128 channels.
        let keys = latent.indexer().map(|[_, width]| width as u64);
        rows.extend(keys.map(|width| ("indexer keys", width, width + 4 * width.div_ceil(128))));
        for (what, width, bytes) in rows {
            add(
                format!("{what}, 1 for {ratio} tokens"),
                bytes,
                [block_size / ratio, block_size],
                None,
            );
            let name = format!("state of {what}, 1 for {ratio}");
            add(name, 8 * pools * width, [state_block; 2], Some(pools * ratio));
        }
    }
    Ok(caches)
}
