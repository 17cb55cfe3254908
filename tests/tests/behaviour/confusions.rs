//! Every known misreading of an operation is diagnosed by its name.

use std::collections::HashSet;

use kernproof_reference::Operation;

use crate::run_model;

pub const SHAPE: &str = "attention/8q2kv-d64/chunk-24of300/bf16";
pub const BATCH: &str = "attention/8q2kv-d64/decode-4x70/bf16/paged16/normal";
const DELTA: &str = "gated_delta_rule/1k1v-d16x16/prefill-20/f32/normal";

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
    (
        "mask-ignored",
        "cpu,only-with:mask,-mask",
        "attention/4q2kv-d64/prefill-40/bf16/masked/normal",
    ),
    ("mask-inverted", "cpu,mask-inverted", "attention/4q2kv-d64/prefill-40/bf16/masked/normal"),
    (
        "mask-added-as-0-and-1",
        "cpu,mask-as-numbers",
        "attention/4q2kv-d64/prefill-40/bf16/masked/normal",
    ),
    (
        "mask-scaled",
        "cpu,mask-scaled",
        "attention/4q2kv-d64/prefill-40/bf16/masked/biased/mask-f32/normal",
    ),
    (
        "mask-before-softcap",
        "cpu,mask-capped",
        "attention/1q1kv-d64/prefill-40/bf16/masked/biased/softcap3/normal",
    ),
    (
        "mask-of-head-0",
        "cpu,mask-head:first",
        "attention/4q2kv-d64/mixed-short/bf16/masked/by-head/normal",
    ),
    (
        "mask-of-sequence-0",
        "cpu,mask-sequence:first",
        "attention/4q2kv-d64/equal-2x5of70/bf16/masked/normal",
    ),
    ("tree-from-key-0", "cpu,tree-from-key-0", "attention/4q2kv-d64/chunk-7of61/bf16/tree/normal"),
    (
        "chunks-ignored",
        "cpu,only-with:chunk_size,chunk_size=0",
        "attention/4q2kv-d64/prefill-40/bf16/chunks16/normal",
    ),
    (
        "chunk-as-window",
        "cpu,only-with:chunk_size,chunk_size=0,window_left=15",
        "attention/4q2kv-d64/prefill-40/bf16/chunks16/normal",
    ),
    (
        "spans-ignored",
        "cpu,only-with:spans,-spans",
        "attention/4q2kv-d64/prefill-40/bf16/spans9/normal",
    ),
    ("spans-merged", "cpu,spans-merged", "attention/4q2kv-d64/prefill-40/bf16/spans9/normal"),
    ("spans-one-too-long", "cpu,spans-longer", "attention/4q2kv-d64/prefill-40/bf16/spans9/normal"),
    (
        "spans-lift-window",
        "cpu,spans-lift-window",
        "attention/4q2kv-d64/prefill-40/bf16/spans12/left4/normal",
    ),
    (
        "descales-ignored",
        "cpu,only-with:k_descale,-k_descale,-v_descale",
        "attention/4q2kv-d64/mixed-short/bf16/sequence-descales/normal",
    ),
    (
        "k-descale-ignored",
        "cpu,-k_descale",
        "attention/4q2kv-d64/mixed-short/bf16/sequence-descales/normal",
    ),
    (
        "v-descale-ignored",
        "cpu,-v_descale",
        "attention/4q2kv-d64/mixed-short/bf16/sequence-descales/normal",
    ),
    (
        "descales-divided",
        "cpu,descales-divided",
        "attention/4q2kv-d64/mixed-short/bf16/sequence-descales/normal",
    ),
    (
        "descales-swapped",
        "cpu,descales-swapped",
        "attention/4q2kv-d64/mixed-short/bf16/sequence-descales/normal",
    ),
    (
        "nibbles-swapped",
        "cpu,nibbles-read-swapped",
        "attention/4q2kv-d64/mixed-short/bf16/paged16/kv-nvfp4/normal",
    ),
    (
        "nibbles-swapped",
        "nibbles-written-swapped",
        "kv_cache_write/2q2kv-d64/mixed-short/bf16/paged8/kv-nvfp4/normal",
    ),
    (
        "other-descale-layout",
        r#"cpu,v_descale_layout="trtllm""#,
        "attention/4q2kv-d64/mixed-short/bf16/paged16/kv-nvfp4/normal",
    ),
    (
        "gate-and-up-swapped",
        "gate-and-up-swapped",
        "gated_activation/width128/tokens-9/bf16/normal",
    ),
    (
        "layout-halves",
        r#"layout="halves""#,
        "gated_activation/width128/tokens-9/bf16/gates-interleaved/normal",
    ),
    (
        "layout-interleaved",
        r#"layout="interleaved""#,
        "gated_activation/width128/tokens-9/bf16/normal",
    ),
    (
        "activation-silu",
        r#"activation="silu""#,
        "gated_activation/width128/tokens-9/bf16/gelu/edges",
    ),
    ("activation-gelu", r#"activation="gelu""#, "gated_activation/width128/tokens-9/bf16/edges"),
    (
        "activation-gelu-tanh",
        r#"activation="gelu_tanh""#,
        "gated_activation/width128/tokens-9/f32/gelu/edges",
    ),
    ("limit-ignored", "limit=null", "gated_activation/width128/tokens-9/bf16/clamp3/edges"),
    ("alpha-ignored", "alpha=1", "gated_activation/width128/tokens-9/bf16/gpt-oss-swiglu/edges"),
    (
        "up-offset-ignored",
        "up_offset=0",
        "gated_activation/width128/tokens-9/bf16/gpt-oss-swiglu/edges",
    ),
    (
        "gate-clamped-below",
        "gate-clamped-below",
        "gated_activation/width128/tokens-9/bf16/clamp3/edges",
    ),
    (
        "gate-clamped-late",
        "gate-clamped-late",
        "gated_activation/width128/tokens-9/bf16/clamp3/edges",
    ),
    (
        "weight-offset-ignored",
        "weight_offset=0",
        "rms_norm/3heads-width64/tokens-9/bf16/one-plus/normal",
    ),
    ("weight-offset-added", "weight_offset=1", "rms_norm/3heads-width64/tokens-9/bf16/normal"),
    ("weight-ignored", "-weight", "rms_norm/3heads-width64/tokens-9/bf16/normal"),
    ("gate-ignored", "-gate", "rms_norm/3heads-width64/tokens-9/bf16/gated/normal"),
    (
        "gate-before-norm",
        r#"gate_order="before""#,
        "rms_norm/3heads-width64/tokens-9/bf16/gated/normal",
    ),
    (
        "gate-after-norm",
        r#"gate_order="after""#,
        "rms_norm/3heads-width64/tokens-9/bf16/gated/gate-first/normal",
    ),
    (
        "gate-silu",
        r#"gate_activation="silu""#,
        "rms_norm/3heads-width64/tokens-9/bf16/gated/sigmoid-gate/normal",
    ),
    (
        "gate-sigmoid",
        r#"gate_activation="sigmoid""#,
        "rms_norm/3heads-width64/tokens-9/bf16/gated/normal",
    ),
    (
        "mean-not-subtracted",
        "only-with:center,center=false",
        "rms_norm/3heads-width64/tokens-9/bf16/center=true/normal",
    ),
    ("mean-subtracted", "center=true", "rms_norm/3heads-width64/tokens-9/bf16/normal"),
    ("eps-1e-5", "eps=1e-5", "rms_norm/3heads-width64/tokens-9/bf16/edges"),
    ("eps-1e-6", "eps=1e-6", "rms_norm/3heads-width64/tokens-9/bf16/eps=1e-05/edges"),
    (
        "eps-outside-root",
        "eps-outside-root",
        "rms_norm/3heads-width64/tokens-9/bf16/no-weight/edges",
    ),
    (
        "one-mean-for-all-heads",
        "one-mean",
        "rms_norm/3heads-width64/tokens-9/bf16/no-weight/normal",
    ),
    (
        "residual-not-stored",
        "residual-not-stored",
        "rms_norm/3heads-width64/tokens-9/bf16/residual/normal",
    ),
    ("scaling-ignored", "factor=1", "rope_frequencies/llama3-rope/head128/normal"),
    ("scaled-linearly", r#"rope_type="linear""#, "rope_frequencies/llama3-rope/head128/normal"),
    ("theta-ignored", "rope_theta=10000", "rope_frequencies/llama3-rope/head128/normal"),
    ("truncate-flipped", "truncate=true", "rope_frequencies/gpt-oss-rope/head64/normal"),
    (
        "proportional-as-partial",
        "proportional-as-partial",
        "rope_frequencies/gemma4-global-rope/head512/normal",
    ),
    ("nibbles-swapped", "high-nibble-first", "linear/n128-k128/tokens-5/bf16/w-mxfp4/normal"),
    ("codes-signed", "signed-nibbles", "linear/n128-k128/tokens-5/bf16/w-int4/normal"),
    ("zeros-ignored", "-w_zero", "linear/n128-k128/tokens-5/bf16/w-int4/zero-points/normal"),
    (
        "zeros-one-too-high",
        r#"packing="gptq""#,
        "weight_dequantize/k128/rows-16/f16/w-int4/gptq-v2/zero-points/normal",
    ),
    (
        "zeros-one-too-low",
        r#"packing="gptq_v2""#,
        "weight_dequantize/k128/rows-16/f16/w-int4/gptq/zero-points/normal",
    ),
    (
        "act-order-ignored",
        "-w_group",
        "linear/n128-k128/tokens-5/bf16/w-int4/groups-of32/act-order/normal",
    ),
    ("q4-0-as-nibbles", "q4-0-neighbours", "linear/n128-k128/tokens-5/bf16/w-q4_0/normal"),
    ("minimum-ignored", "no-minimum", "linear/n16-k256/tokens-5/f32/w-q4_k/normal"),
    ("global-scale-ignored", "w-global-one", "linear/n128-k128/tokens-5/bf16/w-nvfp4/normal"),
    ("global-scale-inverted", "w-global-inverted", "linear/n128-k128/tokens-5/bf16/w-nvfp4/normal"),
    (
        "global-scale-of-first-row",
        "first-global",
        "fused_moe/e4-top2-h128-n64/tokens-5/bf16/w-nvfp4/row-globals/normal",
    ),
    ("e8m0-one-too-high", "e8m0-up", "linear/n128-k128/tokens-5/bf16/w-mxfp8/normal"),
    ("e8m0-one-too-low", "e8m0-down", "linear/n128-k128/tokens-5/bf16/w-mxfp4/normal"),
    ("scales-read-as-tiled", "scales-as-tiled", "linear/n128-k128/tokens-5/bf16/w-mxfp4/normal"),
    (
        "activation-zeros-ignored",
        "-a_zero",
        "linear/n128-k128/tokens-5/bf16/w-int8/a-int8/a-zero-points/normal",
    ),
    (
        "activation-global-scale-ignored",
        "a-global-one",
        "linear/n128-k128/tokens-5/bf16/w-nvfp4/a-nvfp4/normal",
    ),
    (
        "awq-order-ignored",
        "awq-in-order",
        "weight_dequantize/k128/rows-16/f16/w-int4/awq/zero-points/normal",
    ),
    (
        "scale-rounding-floor",
        r#"scale_rounding="floor""#,
        "block_quantize/k128/tokens-128/bf16/as-mxfp4/edges",
    ),
    (
        "scale-rounding-even",
        r#"scale_rounding="even""#,
        "block_quantize/k128/tokens-128/bf16/as-mxfp4/edges",
    ),
    (
        "scale-rounding-ceil",
        r#"scale_rounding="ceil""#,
        "block_quantize/k128/tokens-128/bf16/as-mxfp4/edges",
    ),
    (
        "scale-rounding-rceil",
        r#"scale_rounding="rceil""#,
        "block_quantize/k128/tokens-128/bf16/as-mxfp8/scales-floor/edges",
    ),
    (
        "scales-linear",
        r#"scale_layout="linear""#,
        "block_quantize/k128/tokens-128/bf16/as-mxfp8/tiled-scales/normal",
    ),
    (
        "scales-tiled",
        r#"scale_layout="128x4""#,
        "block_quantize/k128/tokens-128/bf16/as-mxfp8/normal",
    ),
    (
        "ties-away-from-zero",
        "a-little-larger",
        "block_quantize/k128/tokens-128/bf16/as-mxfp4/scales-floor/edges",
    ),
    (
        "global-inv-inverted",
        "global-inv-inverted",
        "block_quantize/k128/tokens-128/bf16/as-nvfp4/edges",
    ),
    (
        "layout-halves",
        r#"only-with:layout,layout="halves""#,
        "fused_moe/e4-top2-h128-n64/tokens-5/bf16/w-mxfp4/gates-interleaved/normal",
    ),
    (
        "limit-ignored",
        "only-with:limit,limit=null",
        "fused_moe/e4-top2-h128-n64/tokens-5/bf16/w-mxfp4/clamp10/wide",
    ),
    (
        "activation-gelu-tanh",
        r#"activation="gelu_tanh",only-with:activation"#,
        "fused_moe/e4-top2-h128-n64/tokens-5/f32/w-int8/gelu/normal",
    ),
    (
        "relu-not-squared",
        "only-with:activation,relu-once",
        "fused_moe/e1-top1-h64-n32/tokens-5/f32/unquantized/relu2/normal",
    ),
    (
        "bias-not-weighted",
        "bias-after-weight",
        "fused_moe/e4-top1-h128-n64/tokens-1/bf16/unquantized/bias/normal",
    ),
    (
        "h-not-quantized",
        r#"only-with:a_format,a_format="float""#,
        "fused_moe/e4-top2-h128-n64/tokens-5/bf16/w-mxfp4/a-mxfp4/tight",
    ),
    (
        "activations-not-quantized",
        r#"only-with:a_format,a_format="float""#,
        "fused_moe/e4-top2-h128-n64/tokens-5/f32/w-mxfp4/a-mxfp4/normal",
    ),
    ("scoring-softmax", r#"scoring="softmax""#, "moe_route/e24-top4/tokens-9/f32/sigmoid/normal"),
    ("scoring-sigmoid", r#"scoring="sigmoid""#, "moe_route/e24-top4/tokens-9/f32/normal"),
    (
        "softplus-without-root",
        "softplus-unrooted",
        "moe_route/e24-top4/tokens-9/f32/sqrtsoftplus/normal",
    ),
    (
        "expert-scale-ignored",
        "only-with:expert_scale,-expert_scale",
        "moe_route/e24-top4/tokens-9/f32/expert-scale/normal",
    ),
    (
        "expert-scale-too-early",
        "renormalize-last",
        "moe_route/e24-top4/tokens-9/f32/renormalize/expert-scale/normal",
    ),
    (
        "hash-table-ignored",
        "only-with:hash_table,-hash_table,-token_ids",
        "moe_route/e24-top4/tokens-9/f32/hashed/normal",
    ),
    (
        "shared-experts-not-summed",
        "renormalize-last",
        "moe_route/e24-top4/tokens-9/f32/shared-experts2/normal",
    ),
    (
        "other-state-layout",
        r#"state_layout="VK""#,
        "gated_delta_rule/1k1v-d16x16/chunk-9of20/f32/normal",
    ),
    ("gate-as-decay", "g-is-decay", "gated_delta_rule/1k1v-d16x16/prefill-20/f32/normal"),
    (
        "key-heads-interleaved",
        "key-head-modulo",
        "gated_delta_rule/2k4v-d16x16/prefill-20/f32/normal",
    ),
    ("prediction-before-decay", "predict-first", DELTA),
    ("decay-after-update", "decay-last", DELTA),
    ("output-before-update", "read-first", DELTA),
    ("gate-along-values", "decay-values", "gated_delta_rule/1k1v-d16x16/prefill-20/f32/kda/normal"),
    ("gate-one-token-late", "gate-late", DELTA),
    ("gate-one-token-early", "gate-early", DELTA),
    (
        "other-gate-formula",
        r#"gate="bounded""#,
        "gated_delta_rule/1k1v-d16x16/prefill-20/f32/raw-gates/normal",
    ),
    ("beta-sigmoid-twice", "sigmoid-twice", DELTA),
    (
        "beta-sigmoid-ignored",
        "beta_sigmoid=false",
        "gated_delta_rule/1k1v-d16x16/prefill-20/f32/raw-gates/values=beta.positive/normal",
    ),
    (
        "beta-scale-ignored",
        "beta_scale=1",
        "gated_delta_rule/1k1v-d16x16/prefill-20/f32/double-beta/normal",
    ),
    ("scale-ignored", "scale=1", DELTA),
    (
        "eps-outside-the-root",
        "eps=1e-12",
        "gated_delta_rule/1k1v-d16x16/prefill-20/f32/l2norm/faint",
    ),
    (
        "initial-state-ignored",
        "-initial_state",
        "gated_delta_rule/1k1v-d16x16/chunk-9of20/f32/normal",
    ),
    (
        "accepted-one-too-many",
        "accepted-next",
        "gated_delta_rule/1k1v-d16x16/decode-9/f32/speculative/normal",
    ),
    (
        "accepted-ignored",
        "accepted-one",
        "gated_delta_rule/1k1v-d16x16/equal-4x3of9/f32/speculative/normal",
    ),
    ("groups-interleaved", "group-modulo", "selective_scan/2k4v-d16x16/prefill-20/f32/normal"),
    ("a-as-logarithm", "a-is-logarithm", "selective_scan/1k1v-d16x16/prefill-20/f32/normal"),
    (
        "bias-after-softplus",
        "bias-after-softplus",
        "selective_scan/1k1v-d16x16/prefill-20/f32/raw-steps/normal",
    ),
    ("skip-times-step", "skip-stepped", "selective_scan/1k1v-d16x16/decode-9/f32/head-skip/normal"),
    ("b-and-c-swapped", "b-for-c", "selective_scan/1k1v-d16x16/prefill-20/f32/normal"),
    (
        "step-limits-ignored",
        "dt_min=0,dt_max=null",
        "selective_scan/1k1v-d16x16/prefill-20/f32/clamped-steps/normal",
    ),
    ("dt-bias-ignored", "-dt_bias", "selective_scan/1k1v-d16x16/prefill-20/f32/raw-steps/normal"),
    ("skip-ignored", "-d", "selective_scan/1k1v-d16x16/prefill-20/f32/head-skip/normal"),
    ("taps-reversed", "taps-reversed", "causal_conv1d/c16-w4/prefill-9/f32/normal"),
    ("input-added", "input-added", "causal_conv1d/c16-w4/prefill-9/f32/normal"),
    ("other-conv-layout", "state-transposed", "causal_conv1d/c16-w4/chunk-9of20/f32/normal"),
    (
        "end-of-state-read",
        "state-from-its-end",
        "causal_conv1d/c16-w4/chunk-9of20/f32/pooled/spare2/normal",
    ),
    ("history-of-another-sequence", "one-sequence", "causal_conv1d/c16-w4/equal-2x9of9/f32/normal"),
    ("outputs-stored", "store-outputs", "causal_conv1d/c16-w4/prefill-9/f32/normal"),
    (
        "bias-after-activation",
        "bias-last",
        "causal_conv1d/c16-w4/prefill-9/f32/bias/with-silu/normal",
    ),
    (
        "activation-ignored",
        r#"activation="none""#,
        "causal_conv1d/c16-w4/prefill-9/f32/with-silu/normal",
    ),
];

#[test]
fn each_confusion_is_diagnosed_by_name() {
    let is_missed = |(name, quirks, case): &&(&str, &str, &str)| {
        let is_whole = Operation::named(case.split('/').next().unwrap()).is_ok();
        let id = if is_whole { (*case).to_owned() } else { format!("{SHAPE}/{case}") };
        let run = run_model(&id, quirks, "{}");
        let is_named = run.code == 1 && run.stdout.contains(&format!("why: {name}: "));
        if !is_named {
            println!("{name}:\n{}{}", run.stdout, run.stderr);
        }
        !is_named
    };
    assert_eq!(Vec::from_iter(CONFUSED.iter().filter(is_missed)), Vec::<&(_, _, _)>::new());
    let tested: HashSet<&str> = CONFUSED.iter().map(|confused| confused.0).collect();
    for confusion in Operation::all().iter().flat_map(Operation::confusions) {
        assert!(tested.contains(confusion.name), "{} has no test", confusion.name);
    }
}
