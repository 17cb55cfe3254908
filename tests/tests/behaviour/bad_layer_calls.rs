//! A bad call of a mask, a descale, a norm or an activation is refused by the name of what is wrong.

use kernproof_reference::DType::{self, BF16, E4M3, F16, F32, I32, U8};
use kernproof_tests::File;
use rstest::rstest;
use serde_json::{Value, json};

use crate::bad_tensors::assert_refused;
use crate::commands::small_attention;

const NAN: f64 = f64::NAN;

fn call(file: File, op: &str, params: Value) -> File {
    file.meta("case", json!({"op": op, "params": params}))
}

/// It has two queries and three keys.
fn attention(params: Value) -> File {
    call(small_attention(), "attention", params)
}

fn masked(params: Value, dtype: DType, shape: &[usize], entry: f64) -> File {
    attention(params).with("in.mask", dtype, shape, &[entry])
}

fn spans(params: Value, ends: [f64; 2]) -> File {
    attention(params).with("in.spans", I32, &[1, 1, 2], &ends)
}

/// One page of `tokens` slots, with a head of 64 channels.
fn caches(op: &str, params: Value, tokens: usize, groups: usize) -> File {
    let is_packed = params["kv_format"] == "nvfp4";
    let (codes, width, scales) = if is_packed { (U8, 32, E4M3) } else { (E4M3, 64, F32) };
    let mut file = call(File::default(), op, params);
    for side in ["k", "v"] {
        file = file.with(&format!("in.{side}_cache"), codes, &[1, tokens, 1, width], &[1.0]);
        file = file.with(&format!("in.{side}_descale"), scales, &[1, tokens, 1, groups], &[1.0]);
    }
    file
}

fn read(params: Value, tokens: usize, groups: usize) -> File {
    (caches("attention", params, tokens, groups).with("in.q", BF16, &[1, 1, 64], &[1.0]))
        .with("in.block_table", I32, &[1, 1], &[0.0])
        .with("in.seq_lens_k", I32, &[1], &[2.0])
}

fn write(params: Value, groups: usize) -> File {
    (caches("kv_cache_write", params, 4, groups).with("in.slot_mapping", I32, &[1], &[0.0]))
        .with("in.k", BF16, &[1, 1, 64], &[1.0])
        .with("in.v", BF16, &[1, 1, 64], &[1.0])
}

fn frequencies(params: Value) -> File {
    let mut all = json!({"head_dim": 64});
    all.as_object_mut().unwrap().extend(params.as_object().unwrap().clone());
    call(File::default(), "rope_frequencies", all)
}

fn rows(op: &str, params: Value) -> File {
    call(File::default(), op, params).with("in.x", F16, &[2, 4], &[1.0])
}

#[rstest]
#[case(masked(json!({}), U8, &[1, 1, 2, 2], 1.0), "`mask` has 2 x 2 entries")]
#[case(masked(json!({}), U8, &[3, 1, 2, 3], 1.0), "`mask`")]
#[case(masked(json!({}), U8, &[1, 2, 2, 3], 1.0), "`mask`")]
#[case(masked(json!({}), F32, &[1, 1, 2, 3], NAN), "`mask`[0, 0, 0, 0] is NaN")]
#[case(masked(json!({}), F32, &[1, 1, 2, 3], f64::INFINITY), "`mask`[0, 0, 0, 0] is inf")]
#[case(masked(json!({"mask_block": [0, 1]}), U8, &[1, 1, 2, 3], 1.0), "`mask_block`")]
#[case(masked(json!({"mask_keys": "newest"}), U8, &[1, 1, 4, 4], 1.0).with("in.q", BF16, &[4, 1, 1], &[1.0]), "`mask_keys` is newest")]
#[case(masked(json!({"q_qdq": "nvfp4"}), U8, &[1, 1, 2, 3], 1.0), "`mask` cannot be used with")]
#[case(attention(json!({"chunk_size": 2, "sparsity_n": 2})), "`chunk_size` cannot be used with")]
#[case(attention(json!({"chunk_size": -1})), "`chunk_size`")]
#[case(spans(json!({"causal": false}), [0.0, 2.0]), "`spans` needs `causal`")]
#[case(spans(json!({"causal": true}), [-1.0, 2.0]), "`spans`[0, 0] is from -1 to 2")]
#[case(spans(json!({"causal": true}), [2.0, 1.0]), "`spans`[0, 0] is from 2 to 1")]
#[case(attention(json!({})).with("in.k_descale", F32, &[1, 1], &[NAN]), "`k_descale`[0, 0] is NaN")]
#[case(attention(json!({"kv_format": "nvfp4"})), "`kv_format`")]
#[case(read(json!({}), 4, 5), "`k_descale` has 5 scales")]
#[case(read(json!({"v_descale_layout": "trtllm"}), 4, 4), "`v_descale_layout`")]
#[case(read(json!({"kv_format": "nvfp4"}), 4, 2), "NVFP4 has one for every 16")]
#[case(read(json!({"kv_format": "nvfp4"}), 4, 4).without("in.v_descale"), "`v_descale`")]
#[case(read(json!({"kv_format": "nvfp4", "v_descale_layout": "trtllm"}), 6, 4), "`v_descale_layout`")]
#[case(write(json!({}), 1).with("in.k", BF16, &[1, 1, 64], &[NAN]), "`k`[0, 0, 0] is NaN")]
#[case(write(json!({}), 2), "`k_descale` has 2 scales")]
#[case(write(json!({}), 1).without("in.v_descale"), "`k_descale` and `v_descale` go together")]
#[case(write(json!({"k_scale": 2}), 1), "k_scale")]
#[case(write(json!({"k_qdq": "nvfp4"}), 1), "_qdq`")]
#[case(write(json!({"kv_format": "nvfp4", "v_scale": -1}), 4), "`v_scale`")]
#[case(frequencies(json!({"rope_type": "dynamic"})), "`rope_type`")]
#[case(frequencies(json!({"head_dim": 63})), "`head_dim`")]
#[case(frequencies(json!({"partial_rotary_factor": 0.001})), "`partial_rotary_factor`")]
#[case(frequencies(json!({"partial_rotary_factor": 2})), "`partial_rotary_factor`")]
#[case(frequencies(json!({"rope_theta": 1})), "`rope_theta` is 1")]
#[case(frequencies(json!({"factor": 0})), "`factor`")]
#[case(frequencies(json!({"rope_type": "yarn"})), "`original_max_position_embeddings`")]
#[case(frequencies(json!({"rope_type": "llama3", "original_max_position_embeddings": 64, "high_freq_factor": 0.5})), "`high_freq_factor`")]
#[case(rows("rms_norm", json!({"eps": 0})), "`eps`")]
#[case(rows("rms_norm", json!({})).with("in.weight", F16, &[3], &[1.0]), "`weight`")]
#[case(rows("rms_norm", json!({})).with("in.residual", F16, &[1, 4], &[1.0]), "`residual`")]
#[case(rows("rms_norm", json!({})).with("in.scale", F32, &[1], &[1.0]), "`scale` needs `quantize`")]
#[case(rows("rms_norm", json!({"quantize": {"granularity": "group", "group_size": 0}})), "`group_size`")]
#[case(rows("gated_activation", json!({})).with("in.x", F16, &[2, 3], &[1.0]), "`x` has 3 columns")]
#[case(rows("gated_activation", json!({"limit": 0})), "`limit`")]
#[case(rows("gated_activation", json!({"activation": "gelu", "alpha": 2})), "`alpha` is 2")]
fn a_bad_call_is_refused(#[case] file: File, #[case] phrase: &str) {
    assert_refused(&file, phrase);
}
