//! What a case costs, estimated from its settings alone, so that every machine shards a run alike.

use crate::Case;
use crate::settings::Settings;

/// Rough microseconds of one core: for any step, for an element that is generated, sent and
/// checked, and for a multiply-add. They are fitted to the `full` tier on the `cpu` back end.
const STEP: f64 = 2e4;
const ELEMENT: f64 = 0.012;
const PRODUCT: f64 = 7e-4;

impl Case {
    /// Only the ratios between cases mean anything.
    pub fn cost(&self) -> u64 {
        let of_run = |run: &Self| {
            let Settings { decode_steps, replays, .. } = run.settings;
            let of_step = |op| {
                let (elements, products) = size(op, &run.settings);
                STEP + ELEMENT * elements + PRODUCT * products
            };
            run.steps().into_iter().map(of_step).sum::<f64>() * (1 + decode_steps + replays) as f64
        };
        self.variants().iter().map(of_run).sum::<f64>() as u64
    }
}

/// The elements of a step's tensors, and its multiply-adds.
fn size(op: &str, settings: &Settings) -> (f64, f64) {
    let window = settings.params.get("window_left").and_then(serde_json::Value::as_u64);
    let window = window.map_or(f64::INFINITY, |left| left as f64 + 1.0);
    let (mut queries, mut keys, mut pairs, mut in_window) = (0.0, 0.0, 0.0, 0.0);
    for lengths in settings.lengths() {
        let (q, k) = (lengths.q as f64, lengths.k as f64);
        (queries, keys, pairs) = (queries + q, keys + k, pairs + q * k);
        in_window += q * k.min(window);
    }
    let count = |name| settings.count(name).ok().flatten().unwrap_or(1) as f64;
    let q_width = (settings.q_heads * settings.head_size) as f64;
    let kv_width = (settings.kv_heads * settings.head_size) as f64;
    let (columns, rows) = (settings.in_features as f64, settings.out_features as f64);
    match op {
        "attention" | "turboquant_attention" => {
            (2.0 * (queries * q_width + keys * kv_width), in_window * q_width)
        }
        "sparse_attention" => {
            let listed = pairs.min(queries * count("k").max(512.0));
            (2.0 * queries * q_width + keys * kv_width, listed * q_width)
        }
        "indexer_logits" | "indexer_logits_paged" | "indexer_topk" | "kpool_select" => {
            let (heads, width) = (settings.index_heads as f64, settings.index_head_size as f64);
            ((queries * heads + keys) * width + pairs, pairs * heads * width)
        }
        "topk" => (pairs, 0.0),
        "fp8_block_gemm" => (columns * rows + queries * (columns + rows), queries * columns * rows),
        "fused_moe" => {
            let (expert, choices) = (3.0 * columns * rows, queries * count("top_k"));
            (expert * choices.min(count("num_experts")), expert * choices)
        }
        "kv_cache_write" | "turboquant_encode" => (2.0 * (queries + keys) * kv_width, 0.0),
        "merge_attention_states" => (queries * q_width * (settings.parts + 1) as f64, 0.0),
        "fp8_quantize" => (2.0 * queries * columns, 0.0),
        "cast" | "moe_align" | "moe_route" | "index_to_slot" | "kpool_expand" => (0.0, 0.0),
        // The others touch only the new tokens, however far into their sequences those are.
        _ => (2.0 * queries * (q_width + kv_width), 0.0),
    }
}
