//! A wrong result is located, named where that can be shown, and grouped with its like.

use std::collections::HashSet;

use kernproof_reference::Operation;
use kernproof_tests::{Run, kernproof};
use rstest::rstest;

use crate::{model, run_model};

const SHAPE: &str = "attention/8q2kv-d64/chunk-24of300/bf16";
const BATCH: &str = "attention/8q2kv-d64/decode-4x70/bf16/paged16/normal";

/// A confusion, the quirks of a model kernel that has it, and a case that shows it. A quirk
/// `key=value` makes the kernel use that parameter, and `-name` makes it ignore an input.
const CONFUSED: &[(&str, &str, &str)] = &[
    ("window-one-too-wide", "window-wide", "left99/ladder"),
    ("window-one-too-narrow", "window-narrow", "left99/ladder"),
    ("window-ignored", "window_left=-1", "left99/normal"),
    ("top-left-causal", "top-left", "normal"),
    ("bottom-right-causal", r#"causal_align="bottom_right""#, "top-left/normal"),
    ("causal-ignored", "causal=false", "normal"),
    ("always-causal", "causal=true", "non-causal/normal"),
    ("causal-one-ahead", "causal=false,window_right=1", "ladder"),
    ("lse-base-2", "lse-base-2", "normal"),
    ("lse-base-e", r#"lse_base="e""#, "lse2/normal"),
    ("scale-ignored", "default-scale", "scale=0.02/normal"),
    ("scale-missing", "no-scale", "normal"),
    ("fp8-scales-ignored", "k_scale=1,v_scale=1", "kv-e4m3/normal"),
    ("k-scale-ignored", "k_scale=1", "kv-e4m3/normal"),
    ("v-scale-ignored", "v_scale=1", "kv-e4m3/normal"),
    ("head-mapped-modulo", "head-modulo", "normal"),
    ("kv-head-0-for-all", "kv-head:first", "attention/8q4kv-d64/chunk-24of300/bf16/normal"),
    ("next-kv-head", "kv-head:next", "attention/8q4kv-d64/chunk-24of300/bf16/normal"),
    ("keys-of-first-sequence", "pages:first", BATCH),
    ("keys-of-previous-sequence", "pages:previous", BATCH),
    ("keys-of-next-sequence", "pages:next", BATCH),
    ("keys-dropped", "drop-last-key", "ladder"),
    ("keys-added", "phantom-key", "sunk"),
    ("sink-counted-twice", "split,sink-twice", "sinks/normal"),
    ("sink-ignored", "-sinks", "sinks/normal"),
    ("softcap-ignored", "softcap=0", "softcap5/normal"),
    ("alibi-ignored", "-alibi_slopes", "alibi/normal"),
    ("rel-logits-ignored", "-rel_logits", "extent40/normal"),
    ("q-not-quantized", r#"q_qdq="none""#, "q-fp4/normal"),
    ("k-not-quantized", r#"k_qdq="none""#, "k-fp4/normal"),
    ("p-not-quantized", r#"p_qdq="none""#, "p-fp4/normal"),
    ("v-not-quantized", r#"v_qdq="none""#, "v-fp4/normal"),
    ("sparsity-ignored", "sparsity_n=0", "2of4/normal"),
    ("skip-ignored", "skip_softmax_threshold=0", "skip/terraced"),
    ("amax-ignored", "global_amax=null", "nvfp4_qdq/2q2kv-d64/prefill-9/amax23/normal"),
    ("recipe-ignored", r#"recipe="modelopt""#, "nvfp4_qdq/2q2kv-d64/prefill-99/torchao/edges"),
    ("ties-all-kept", r#"ties="keep_all""#, "nm_sparsify/2q2kv-d64/prefill-9/edges"),
    ("empty-lse-positive", "empty-lse-positive", "attention/8q2kv-d64/empty-rows/bf16/normal"),
    ("lse-base-2", r#"lse_base="2""#, "merge_attention_states/8q2kv-d64/prefill-9/bf16/normal"),
    (
        "fp8-scales-ignored",
        "k_scale=1,v_scale=1",
        "kv_cache_write/8q2kv-d64/prefill-9/paged16/kv-e4m3/normal",
    ),
    (
        "approximate-division",
        "k_scale=0.75000006",
        "kv_cache_write/8q2kv-d64/prefill-9/paged16/kv-e4m3/k_scale=0.75/normal",
    ),
    (
        "log-scaling-ignored",
        "log_scaling_n_floor=null",
        "inkling_qkv_prep/inkling-global/decode-900000/bf16/normal",
    ),
    (
        "conv-state-ignored",
        "-k_conv_state,-v_conv_state",
        "inkling_qkv_prep/inkling-local/decode-9/bf16/normal",
    ),
    ("eps-ignored", "eps=0", "inkling_qkv_prep/inkling-local/decode-9/bf16/faint"),
    ("always-saturates", "saturate=true", "cast/e5m2/encode/edges"),
    ("never-saturates", "saturate=false", "cast/e5m2/encode/saturate/edges"),
    (
        "negative-index-is-slot-0",
        "clamp-indices",
        "sparse_attention/latent-4h/around-100/bf16/normal",
    ),
    (
        "stops-at-negative-index",
        r#"negative_index="stop""#,
        "sparse_attention/latent-4h/around-100/bf16/gaps/normal",
    ),
    (
        "reads-past-negative-index",
        r#"negative_index="skip""#,
        "sparse_attention/latent-4h/around-100/bf16/gaps/stop/normal",
    ),
    ("lengths-ignored", "-lengths", "sparse_attention/latent-4h/around-100/bf16/counted/normal"),
    (
        "extra-list-ignored",
        "-extra_kv,-extra_indices",
        "sparse_attention/deepseek-v4-flash-csa/decode-300/bf16/normal",
    ),
    ("sink-ignored", "-sink", "sparse_attention/latent-4h/around-100/bf16/sinks/normal"),
    (
        "sink-in-lse",
        "lse_includes_sink=true",
        "sparse_attention/latent-4h/around-100/bf16/sinks/normal",
    ),
    (
        "sink-not-in-lse",
        "lse_includes_sink=false",
        "sparse_attention/latent-4h/around-100/bf16/sinks/b12x/normal",
    ),
    (
        "empty-lse-negative",
        r#"empty_lse="-inf""#,
        "sparse_attention/latent-4h/empty-rows/bf16/flashmla/normal",
    ),
    ("scale-rule-amax", r#"scale_rule="amax""#, "mla_cache_encode/v32-fp8/prefill-9/pow2/normal"),
    ("scale-rule-pow2", r#"scale_rule="pow2""#, "mla_cache_encode/v32-fp8/prefill-9/normal"),
    (
        "scale-rule-pow2-min-scale",
        r#"scale_rule="pow2_min_scale""#,
        "mla_cache_encode/v4-fp8/prefill-9/normal",
    ),
    (
        "scale-rule-pow2-min-amax",
        r#"scale_rule="pow2_min_amax""#,
        "mla_cache_encode/v4-fp8/prefill-9/normal",
    ),
    ("relu-missing", "no-relu", "indexer_logits/latent-4h/around-100/normal"),
    ("relu-after-weight", "late-relu", "indexer_logits/latent-4h/around-100/normal"),
    ("logits-not-cleaned", "unclean", "indexer_logits/latent-4h/around-100/normal"),
    ("k-scale-ignored", "-k_scale", "indexer_topk/latent-4h/around-100/normal"),
    ("k-start-ignored", "-k_start", "indexer_logits/latent-4h/around-100/normal"),
    ("k-end-ignored", "-k_end", "topk/latent-4h/around-100/normal"),
    (
        "page-stride-ignored",
        "page_stride=16",
        "index_to_slot/latent-4h/around-100/paged16/stride48/normal",
    ),
    ("base-ignored", "base=0", "kpool_expand/glm-53-flash/around-100/paged16/base32/normal"),
    (
        "num-pages-ignored",
        "num_pages=null",
        "index_to_slot/latent-4h/around-100/paged16/pages9/normal",
    ),
    ("bias-ignored", "-bias", "softmax_pool/deepseek-v4-flash-csa/prefill-9/normal"),
    ("norm-ignored", "-norm_weight", "softmax_pool/deepseek-v4-flash-csa/prefill-9/normal"),
    ("rope-ignored", "-rope_cos,-rope_sin", "softmax_pool/deepseek-v4-flash-csa/prefill-9/normal"),
    (
        "overlap-halves-swapped",
        "swap-halves",
        "softmax_pool/deepseek-v4-flash-csa/prefill-9/normal",
    ),
    (
        "terms-not-rounded",
        r#"rounding="bf16_pooled""#,
        "softmax_pool/glm-53-flash/prefill-9/normal",
    ),
    (
        "terms-rounded",
        r#"rounding="bf16_terms""#,
        "softmax_pool/glm-53-flash/prefill-9/bf16-pooled/normal",
    ),
    ("tail-fixed", r#"tail="fixed""#, "kpool_expand/glm-53-flash/around-100/compact/normal"),
    ("tail-compact", r#"tail="compact""#, "kpool_select/glm-53-flash/around-100/normal"),
    (
        "page-stride-from-content",
        "content-stride",
        "turboquant_encode/2q2kv-d64/mixed-short/4bit/block16/padding64/normal",
    ),
    (
        "keys-as-e4m3",
        r#"key_fp8_format="e4m3""#,
        "turboquant_attention/2q2kv-d64/decode-40/k8v4-ampere/normal",
    ),
    (
        "keys-as-e4b15",
        r#"key_fp8_format="e4b15""#,
        "turboquant_encode/2q2kv-d64/prefill-9/k8v4/normal",
    ),
    ("norm-not-corrected", "uncorrected", "turboquant_decode/2q2kv-d64/prefill-9/4bit/normal"),
    ("tail-dropped", r#"tail="none""#, "kpool_expand/glm-53-flash/around-100/normal"),
    ("pow2-ignored", "pow2_scale=false", "fp8_quantize/k256/tokens-4/per-token/ue8m0/normal"),
    ("static-scale-ignored", "-scale", "fp8_quantize/k256/tokens-4/per-token/static/normal"),
    ("fp8-max-ignored", "fp8_max=null", "fp8_quantize/k256/tokens-4/per-token/as-e4m3fnuz/normal"),
    ("bias-ignored", "-bias", "fp8_block_gemm/n64-k256/tokens-4/bias/normal"),
    ("renormalize-ignored", "renormalize=false", "moe_route/e16-top2/tokens-9/renormalize/normal"),
    ("routed-scale-ignored", "routed_scale=1", "moe_route/e16-top2/tokens-9/scaled/normal"),
    ("expert-bias-ignored", "-bias", "moe_route/e16-top2/tokens-9/bias/normal"),
    ("groups-ignored", "num_groups=1,topk_groups=1", "moe_route/e16-top2/tokens-9/best1of4/normal"),
    ("bias-ignored", "-w1_bias,-w2_bias", "fused_moe/e4-top2-h64-n32/tokens-9/bias/normal"),
    ("expert-map-ignored", "-expert_map", "moe_align/e8-top2/tokens-9/block4/mapped/normal"),
    ("gate-and-up-swapped", "up-first", "fused_moe/e4-top2-h64-n32/tokens-9/normal"),
    ("routing-weights-ignored", "unweighted", "fused_moe/e4-top2-h64-n32/tokens-9/normal"),
    ("style-neox", r#"style="neox""#, "rope/4q2kv-d64/prefill-9/interleaved/normal"),
    ("style-interleaved", r#"style="interleaved""#, "rope/4q2kv-d64/prefill-9/normal"),
    ("angle-exact", r#"angle="exact""#, "rope/4q2kv-d64/chunk-9of16777216/f32/frequencies/normal"),
    (
        "angle-f32",
        r#"angle="f32""#,
        "rope/4q2kv-d64/chunk-9of16777216/f32/frequencies/exact-angle/normal",
    ),
    (
        "sections-interleaved",
        "mrope_interleaved=true",
        "rope/4q2kv-d64/mixed-short/f32/mrope12-10-10/normal",
    ),
    (
        "sections-in-blocks",
        "mrope_interleaved=false",
        "rope/4q2kv-d64/mixed-short/f32/mrope12-10-10/sections-in-turn/normal",
    ),
    ("rotary-offset-ignored", "rotary_offset=0", "rope/4q2kv-d64/prefill-9/rotary32from32/normal"),
    (
        "attention-factor-ignored",
        "attention_factor=1",
        "rope/4q2kv-d64/prefill-9/yarn-factor/normal",
    ),
    ("sin-negated", "inverse=true", "rope/4q2kv-d64/prefill-9/normal"),
    ("pairs-written-as-halves", "pairs-as-halves", "rope/4q2kv-d64/prefill-9/interleaved/normal"),
];

#[test]
fn each_confusion_is_diagnosed_by_name() {
    for (name, quirks, case) in CONFUSED {
        let is_whole = Operation::named(case.split('/').next().unwrap()).is_ok();
        let id = if is_whole { (*case).to_owned() } else { format!("{SHAPE}/{case}") };
        run_model(&id, quirks, "{}").expect(1, &[&format!("why: {name}: ")]);
    }
    let tested: HashSet<&str> = CONFUSED.iter().map(|confused| confused.0).collect();
    for confusion in Operation::all().iter().flat_map(Operation::confusions) {
        assert!(tested.contains(confusion.name), "{} has no test", confusion.name);
    }
}

/// A cause that any operation can have, a quirk, a case, and a phrase of the explanation.
const GENERAL: &[(&str, &str, &str, &str)] = &[
    ("constant-factor", "three-percent", PREFILL, "3.0% too large"),
    ("constant-factor", "three-percent", PRODUCT, "3.0% too large"),
    ("never-written", "late-rows-unwritten", PRODUCT, "4 of the 12 rows"),
    ("rows-are-zero", "late-rows-zero", PREFILL, "first out[2, 0]"),
    ("nan-on-empty-rows", "empty-rows-nan", EMPTY_ROWS, "are NaN"),
    ("empty-rows-wrong", "empty-rows-one", EMPTY_ROWS, "nothing to sum"),
    ("rows-of-another-head", "heads-swapped", PREFILL, "out[0, 0] holds the result of out[0, 1]"),
    ("rows-of-another-sequence", "tokens-rotated", BATCH, "holds the result of out[1, 0]"),
    ("rows-misplaced", "tokens-rotated", PRODUCT, "y[0] holds the result of y[1]"),
    ("sum-stalls", "narrow-accumulator", "attention/2q1kv-d64/decode-65000/bf16/flat", "too small"),
    ("sum-overflows", "narrow-accumulator", LARGE_VALUES, "running sum in f16"),
    (
        "better-candidates-left-out",
        "miss-best",
        "topk/latent-4h/decode-100/top16/normal",
        "leaves out key",
    ),
];
const PREFILL: &str = "attention/4q2kv-d64/chunk-9of40/f16/normal";
const EMPTY_ROWS: &str = "attention/8q2kv-d64/empty-rows/bf16/normal";
const LARGE_VALUES: &str = "attention/2q1kv-d64/decode-600/f16/magnitude=1000/flat";
const PRODUCT: &str = "fp8_block_gemm/n64-k256/tokens-12/normal";

#[test]
fn each_general_cause_is_diagnosed_and_explained() {
    for (name, quirk, id, phrase) in GENERAL {
        run_model(id, quirk, "{}").expect(1, &[&format!(": {name}: "), phrase]);
        kernproof!("explain", name).finish().expect(0, &["A fault: "]);
    }
    for cause in kernproof_judge::GENERAL_CAUSES {
        assert!(GENERAL.iter().any(|tested| tested.0 == cause.name), "{} has no test", cause.name);
    }
}

#[test]
fn a_dropped_key_is_named() {
    let id = "attention/4q2kv-d64/decode-70/bf16/ladder";
    run_model(id, "drop-last-key", "{}").expect(1, &["lacks the last 1 key: key 69"]);
}

#[rstest]
fn an_unknown_fault_gets_no_name(
    #[values("zeros", "one-nan", "window-wide,head-modulo")] quirks: &str,
) {
    let run = run_model(&format!("{SHAPE}/left99/ladder"), quirks, "{}").expect(1, &["where: "]);
    assert!(!run.stdout.contains("why:"), "{}", run.stdout);
}

#[rstest]
#[case("8q2kv-d64/prefill-300/bf16/left99/flat", "window_left=-1", "from row 10")]
#[case("8q2kv-d64/mixed-short/bf16/normal", "top-left", "sequences 0, 2, 3 (3 of 4)")]
#[case(
    "4q2kv-d64/prefill-9/bf16/normal",
    "head-modulo",
    "every row; heads 1, 2 (2 of 4); every channel"
)]
#[case(
    "4q2kv-d64/prefill-9/bf16/normal",
    "one-nan",
    "row 4 (1 of 9); head 2 (1 of 4); channel 3 (1 of 64)"
)]
fn the_place_is_described(#[case] case: &str, #[case] quirk: &str, #[case] phrase: &str) {
    run_model(&format!("attention/{case}"), quirk, "{}").expect(1, &[phrase]);
}

#[test]
fn a_hundred_failures_with_one_cause_are_one_group() {
    let ids: Vec<String> = (20..120)
        .map(|keys| format!("attention/2q1kv-d64/chunk-3of{keys}/bf16/left9/ladder"))
        .collect();
    let ids: Vec<&str> = ids.iter().map(String::as_str).collect();
    let run = crate::run(&ids, &model("window-wide", "{}")).finish();
    let run =
        run.expect(1, &["100 x window-one-too-wide", "all have: 2q1kv-d64, bf16, left9, ladder"]);
    assert!(run.stdout.lines().count() < 24, "{}", run.stdout);
}

/// No declaration admits a sum that has stalled, so that one is reported as a fault.
#[test]
fn an_accumulator_in_16_bits_is_diagnosed_by_name() {
    let ids = ["chunk-24of1500/bf16/normal", "decode-16000/bf16/flat", "decode-65000/bf16/normal"];
    let ids = ids.map(|rest| format!("attention/8q2kv-d64/{rest}"));
    let mut command =
        crate::run(&ids.each_ref().map(String::as_str), &model("narrow-accumulator", "{}"));
    command.finish().expect(1, &["2 x accumulator-in-16-bits: ", "why: sum-stalls: "]);
}

#[rstest]
#[case("keep-scale", true)]
#[case("default-scale", false)]
fn state_is_blamed_only_if_each_call_is_right_alone(#[case] quirk: &str, #[case] is_state: bool) {
    let run = run_model(&format!("{SHAPE}/then/scale=0.3/normal"), quirk, "{}").expect(1, &[]);
    assert_eq!(run.stdout.contains("why: state-between-calls"), is_state, "{}", run.stdout);
}

#[test]
fn crashes_with_one_message_are_one_group() {
    let backend = model("fail-f16", "{}");
    kernproof!("run", "attention/llama3-8b/mixed-short/f16", "--backend", backend)
        .finish()
        .expect(1, &[" x attention: illegal address"]);
}
