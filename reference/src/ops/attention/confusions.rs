//! Known misreadings of `attention`.

use crate::confusion::{Confusion, LSE_BASE_2, LSE_BASE_E, Misread};

// No parameter expresses these three, so the maths asks for them by name.
pub(super) const HEAD_MODULO: &str = "head-mapped-modulo";
pub(super) const SINK_TWICE: &str = "sink-counted-twice";
pub(super) const EMPTY_LSE_POSITIVE: &str = "empty-lse-positive";

const fn confusion(
    name: &'static str,
    explanation: &'static str,
    misread: fn(&mut Misread) -> Option<()>,
) -> Confusion {
    Confusion { name, explanation, misread }
}

pub(super) const ALL: &[Confusion] = &[
    LSE_BASE_2,
    LSE_BASE_E,
    confusion("window-one-too-wide", "sees a window one too wide", |call| {
        call.set("window_left", window(call)? + 1)
    }),
    confusion("window-one-too-narrow", "sees a window one too narrow", |call| {
        call.set("window_left", window(call).filter(|left| *left > 0)? - 1)
    }),
    confusion("window-ignored", "ignores the sliding window", |call| {
        call.set("window_left", -1).or(call.set("window_right", -1))
    }),
    confusion(
        "top-left-causal",
        "aligns the causal mask top-left, ignoring the cached prefix",
        |call| call.set("causal_align", "top_left"),
    ),
    confusion("bottom-right-causal", "aligns the causal mask bottom-right, not top-left", |call| {
        call.set("causal_align", "bottom_right")
    }),
    confusion("causal-ignored", "applies no causal mask", |call| call.set("causal", false)),
    confusion("always-causal", "applies a causal mask that was not asked for", |call| {
        call.set("causal", true)
    }),
    confusion("causal-one-ahead", "lets each query see one key in its future", |call| {
        call.set("causal", false).and(call.set("window_right", 1))
    }),
    confusion("scale-ignored", "ignores the scale, and uses 1/sqrt(head size)", |call| {
        let head_size = call.inputs.get("q")?.view.width();
        call.set("scale", 1.0 / (head_size as f64).sqrt())
    }),
    confusion("scale-missing", "ignores the scale, and applies none", |call| {
        call.set("scale", 1.0)
    }),
    confusion("fp8-scales-ignored", "ignores q_scale, k_scale and v_scale", |call| {
        call.ignore_scales(&["q_scale", "k_scale", "v_scale"])
    }),
    confusion("k-scale-ignored", "ignores k_scale", |call| call.ignore_scales(&["k_scale"])),
    confusion("v-scale-ignored", "ignores v_scale", |call| call.ignore_scales(&["v_scale"])),
    confusion(HEAD_MODULO, "maps query head h to KV head h modulo Hkv, not h / (Hq / Hkv)", |_| {
        Some(())
    }),
    confusion(SINK_TWICE, "counts the sink twice, as if once per KV split", |call| {
        call.inputs.get("sinks").map(drop)
    }),
    confusion("sink-ignored", "ignores the sinks", |call| call.ignore("sinks")),
    confusion("softcap-ignored", "ignores the soft cap", |call| call.set("softcap", 0.0)),
    confusion("alibi-ignored", "ignores the ALiBi slopes", |call| call.ignore("alibi_slopes")),
    confusion("rel-logits-ignored", "ignores the relative logits", |call| {
        call.ignore("rel_logits")
    }),
    confusion("q-not-quantized", "ignores q_qdq", |call| call.set("q_qdq", "none")),
    confusion("k-not-quantized", "ignores k_qdq", |call| call.set("k_qdq", "none")),
    confusion("p-not-quantized", "ignores p_qdq", |call| call.set("p_qdq", "none")),
    confusion("v-not-quantized", "ignores v_qdq", |call| call.set("v_qdq", "none")),
    confusion("sparsity-ignored", "ignores N:M sparsity", |call| call.set("sparsity_n", 0)),
    confusion("skip-ignored", "skips no tile", |call| call.set("skip_softmax_threshold", 0.0)),
    confusion(
        EMPTY_LSE_POSITIVE,
        "gives a row without keys an LSE of +inf, not -inf",
        |_| Some(()),
    ),
];

fn window(call: &Misread) -> Option<i64> {
    call.params["window_left"].as_i64().filter(|left| (0..i64::MAX).contains(left))
}
