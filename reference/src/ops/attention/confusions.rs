//! Known misreadings of `attention`.

use crate::confusion::{Confusion, LSE_BASE_2, LSE_BASE_E, Misread};

// No parameter expresses these three, so the maths asks for them by name.
pub(super) const HEAD_MODULO: &str = "head-mapped-modulo";
pub(super) const SINK_TWICE: &str = "sink-counted-twice";
pub(super) const EMPTY_LSE_POSITIVE: &str = "empty-lse-positive";

pub(super) const ALL: &[Confusion] = &[
    LSE_BASE_2,
    LSE_BASE_E,
    Confusion::new("window-one-too-wide", "sees a window one too wide", |call| {
        call.set("window_left", window(call)? + 1)
    }),
    Confusion::new("window-one-too-narrow", "sees a window one too narrow", |call| {
        call.set("window_left", window(call).filter(|left| *left > 0)? - 1)
    }),
    Confusion::new("window-ignored", "ignores the sliding window", |call| {
        call.set("window_left", -1).or(call.set("window_right", -1))
    }),
    Confusion::new(
        "top-left-causal",
        "aligns the causal mask top-left, ignoring the cached prefix",
        |call| call.set("causal_align", "top_left"),
    ),
    Confusion::new(
        "bottom-right-causal",
        "aligns the causal mask bottom-right, not top-left",
        |call| call.set("causal_align", "bottom_right"),
    ),
    Confusion::new("causal-ignored", "applies no causal mask", |call| call.set("causal", false)),
    Confusion::new("always-causal", "applies a causal mask that was not asked for", |call| {
        call.set("causal", true)
    }),
    Confusion::new("causal-one-ahead", "lets each query see one key in its future", |call| {
        call.set("causal", false).and(call.set("window_right", 1))
    }),
    Confusion::new("scale-ignored", "ignores the scale, and uses 1/sqrt(head size)", |call| {
        let head_size = call.inputs.get("q")?.view.width();
        call.set("scale", 1.0 / (head_size as f64).sqrt())
    }),
    Confusion::new("scale-missing", "ignores the scale, and applies none", |call| {
        call.set("scale", 1.0)
    }),
    Confusion::new("fp8-scales-ignored", "ignores q_scale, k_scale and v_scale", |call| {
        call.ignore_scales(&["q_scale", "k_scale", "v_scale"])
    }),
    Confusion::new("k-scale-ignored", "ignores k_scale", |call| call.ignore_scales(&["k_scale"])),
    Confusion::new("v-scale-ignored", "ignores v_scale", |call| call.ignore_scales(&["v_scale"])),
    Confusion::new(
        HEAD_MODULO,
        "maps query head h to KV head h modulo Hkv, not h / (Hq / Hkv)",
        |_| Some(()),
    ),
    Confusion::new(SINK_TWICE, "counts the sink twice, as if once per KV split", |call| {
        call.inputs.get("sinks").map(drop)
    }),
    Confusion::new("sink-ignored", "ignores the sinks", |call| call.ignore("sinks")),
    Confusion::new("softcap-ignored", "ignores the soft cap", |call| call.set("softcap", 0.0)),
    Confusion::new("alibi-ignored", "ignores the ALiBi slopes", |call| call.ignore("alibi_slopes")),
    Confusion::new("rel-logits-ignored", "ignores the relative logits", |call| {
        call.ignore("rel_logits")
    }),
    Confusion::new("q-not-quantized", "ignores q_qdq", |call| call.set("q_qdq", "none")),
    Confusion::new("k-not-quantized", "ignores k_qdq", |call| call.set("k_qdq", "none")),
    Confusion::new("p-not-quantized", "ignores p_qdq", |call| call.set("p_qdq", "none")),
    Confusion::new("v-not-quantized", "ignores v_qdq", |call| call.set("v_qdq", "none")),
    Confusion::new("sparsity-ignored", "ignores N:M sparsity", |call| call.set("sparsity_n", 0)),
    Confusion::new("skip-ignored", "skips no tile", |call| call.set("skip_softmax_threshold", 0.0)),
    Confusion::new(EMPTY_LSE_POSITIVE, "gives a row without keys an LSE of +inf, not -inf", |_| {
        Some(())
    }),
];

fn window(call: &Misread) -> Option<i64> {
    call.params["window_left"].as_i64().filter(|left| (0..i64::MAX).contains(left))
}
