//! Weights that do not fit their format, and routers whose features exclude each other, are refused by name.

use kernproof_reference::DType::{BF16, E4M3, F16, F32, I32, U8};
use kernproof_tests::File;
use rstest::rstest;
use serde_json::{Value, json};

use crate::bad_tensors::assert_refused;

fn call(op: &str, params: Value) -> File {
    File::default().meta("case", json!({"op": op, "params": params}))
}

/// One token, and two rows of 64 codes of four bits.
fn nibbles(params: Value) -> File {
    call("linear", params).with("in.a", BF16, &[1, 64], &[1.0]).with("in.w", U8, &[2, 32], &[0.0])
}

fn int4(group_size: i64, groups: usize) -> File {
    nibbles(json!({"format": "int4", "group_size": group_size})).with(
        "in.w_scale",
        BF16,
        &[2, groups],
        &[1.0],
    )
}

fn nvfp4(scale: f64) -> File {
    (nibbles(json!({"format": "nvfp4"})).with("in.w_scale", E4M3, &[2, 4], &[scale])).with(
        "in.w_global",
        F32,
        &[1],
        &[1.0],
    )
}

fn floats(params: Value) -> File {
    call("linear", params).with("in.a", BF16, &[1, 4], &[1.0]).with("in.w", BF16, &[2, 4], &[1.0])
}

fn packed(packing: &str, format: &str) -> File {
    (call("weight_dequantize", json!({"format": format, "packing": packing})).with(
        "in.w",
        I32,
        &[8, 8],
        &[0.0],
    ))
    .with("in.w_scale", F16, &[1, 8], &[1.0])
}

fn quantize(params: Value, width: usize) -> File {
    call("block_quantize", params).with("in.x", BF16, &[1, width], &[1.0])
}

/// One expert of width 32, in MXFP4 unless the parameters say otherwise.
fn experts(mut params: Value) -> File {
    params.as_object_mut().unwrap().entry("quant").or_insert("mxfp4".into());
    (call("fused_moe", params).with("in.x", BF16, &[1, 32], &[1.0]))
        .with("in.w1", U8, &[1, 64, 16], &[0.0])
        .with("in.w1_scale", U8, &[1, 64, 1], &[127.0])
        .with("in.w2", U8, &[1, 32, 16], &[0.0])
        .with("in.w2_scale", U8, &[1, 32, 1], &[127.0])
        .with("in.topk_ids", I32, &[1, 1], &[0.0])
        .with("in.topk_weights", F32, &[1, 1], &[1.0])
}

fn route(mut params: Value) -> File {
    params["top_k"] = 1.into();
    call("moe_route", params).with("in.logits", F32, &[1, 4], &[0.0])
}

fn hashed(params: Value, word: f64, expert: f64) -> File {
    route(params).with("in.hash_table", I32, &[3, 1], &[expert]).with(
        "in.token_ids",
        I32,
        &[1],
        &[word],
    )
}

fn shared() -> Value {
    json!({"num_shared": 1, "scoring": "sigmoid", "renormalize": true})
}

#[rstest]
#[case(
    int4(32, 1),
    "`w_scale` has shape [2, 1]; 2 x 64 values of int4 in groups of 32 (`group_size`) need [2, 2]"
)]
#[case(int4(0, 1), "`group_size` is 0")]
#[case(int4(-2, 1), "`group_size` is -2")]
#[case(int4(32, 2).without("in.w_scale"), "`w_scale` is missing")]
#[case(int4(32, 2).with("in.w_zero", U8, &[2, 2], &[16.0]), "`w_zero` is 16")]
#[case(int4(32, 2).with("in.w_group", I32, &[64], &[2.0]), "`w_group`[0] is 2; there are 2 groups")]
#[case(int4(32, 2).with("in.w_global", F32, &[1], &[1.0]), "int4 has no `w_global`")]
#[case(int4(32, 2).with("in.a", BF16, &[1, 32], &[1.0]), "a row of `a` has 32 values, and one of `w` 64")]
#[case(int4(32, 2).with("in.a_scale", F32, &[1, 1], &[1.0]), "float has no `a_scale`")]
#[case(int4(32, 2).with("in.bias", BF16, &[3], &[1.0]), "`bias` has shape [3]")]
#[case(nibbles(json!({"format": "int4", "a_format": "mxfp8"})), "`a_format` mxfp8 needs the `format` mxfp8 or mxfp4")]
#[case(nibbles(json!({"format": "q4_0"})), "a block of q4_0 takes 18")]
#[case(nibbles(json!({"format": "int3"})), "int3")]
#[case(nibbles(json!({"format": "mxfp4"})).with("in.w_scale", U8, &[2, 2], &[255.0]), "`w_scale` makes value [0, 0] NaN")]
#[case(nibbles(json!({"format": "mxfp4"})).with("in.w_scale", F32, &[2, 2], &[1.0]), "`w_scale` has type f32")]
#[case(nvfp4(-1.0), "nvfp4 has no negative scales")]
#[case(nvfp4(1.0).without("in.w_global"), "`w_global` is missing")]
#[case(nvfp4(1.0).with("in.w_global", F32, &[3], &[1.0]), "expected [1] or [2]")]
#[case(floats(json!({"format": "sparse24"})), "sparse24 forbids")]
#[case(floats(json!({})).with("in.w", F16, &[2, 4], &[1.0]), "`a` has type bf16 and `w` f16")]
#[case(floats(json!({})).with("in.w", BF16, &[0, 4], &[1.0]), "`w` has 0 rows")]
#[case(floats(json!({"out_dtype": "e4m3"})), "`out_dtype` is e4m3")]
#[case(packed("awq", "int8"), "the `packing` awq cannot be used with the `format` int8")]
#[case(packed("gptq", "int4"), "`w_zero` is missing")]
#[case(packed("awq", "int4").with("in.w_group", I32, &[8], &[0.0]), "awq has no `w_group`")]
#[case(call("weight_dequantize", json!({})), "`format` is missing")]
#[case(quantize(json!({"format": "mxfp4"}), 48), "`x`: a row of 48 values does not fill whole blocks")]
#[case(quantize(json!({"format": "nvfp4"}), 16), "`global_inv` is missing")]
#[case(quantize(json!({"format": "nvfp4"}), 16).with("in.global_inv", F32, &[1], &[0.0]), "`global_inv` is 0")]
#[case(quantize(json!({"format": "mxfp8"}), 32).with("in.global_inv", F32, &[1], &[1.0]), "only nvfp4 uses it")]
#[case(experts(json!({"a_format": "nvfp4"})), "`a_format` nvfp4 needs the `quant` nvfp4")]
#[case(experts(json!({"activation": "relu2"})), "N is 64 from `w1`, but 32 from `w2`")]
#[case(experts(json!({"activation": "relu2", "limit": 7})), "`limit` is set, but the `activation` relu2")]
#[case(experts(json!({"activation": "gelu", "alpha": 2})), "`alpha` is 2")]
#[case(experts(json!({"limit": 0})), "`limit` is 0")]
#[case(experts(json!({})).with("in.w2_scale", U8, &[1, 32, 2], &[127.0]), "`w2_scale` has shape [1, 32, 2]")]
#[case(hashed(json!({}), 3.0, 0.0), "`token_ids`[0] is 3")]
#[case(hashed(json!({}), 2.0, 4.0), "`hash_table`[2, 0] is 4")]
#[case(hashed(json!({}), 0.0, 0.0).without("in.token_ids"), "`token_ids` is missing")]
#[case(hashed(json!({}), 0.0, 0.0).with("in.bias", F32, &[4], &[0.0]), "`hash_table` cannot be used with `bias`")]
#[case(hashed(json!({"num_groups": 2}), 0.0, 0.0), "`hash_table` cannot be used with `num_groups`")]
#[case(hashed(shared(), 0.0, 0.0), "`num_shared` cannot be used with `hash_table`")]
#[case(route(json!({"num_shared": 1, "renormalize": true})), "`num_shared` needs the `scoring` sigmoid")]
#[case(route(json!({"num_shared": 4})), "`num_shared` is 4")]
#[case(route(shared()).with("in.bias", F32, &[4], &[0.0]), "`bias` has shape [4]")]
fn a_bad_call_is_refused(#[case] file: File, #[case] phrase: &str) {
    assert_refused(&file, phrase);
}
