//! Known misreadings of `attention`.

use super::Attention;
use crate::confusion::{LSE_BASE_2, LSE_BASE_E, Misread, Substitute};
use crate::{Confusion, Expected, Op, Scope};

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
    Confusion::computed(
        "head-mapped-modulo",
        "maps query head h to KV head h modulo Hkv, not h / (Hq / Hkv)",
        head_mapped_modulo,
    ),
    Confusion::computed(
        "sink-counted-twice",
        "counts the sink twice, as if once per KV split",
        sink_counted_twice,
    ),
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
    Confusion::computed(
        "empty-lse-positive",
        "gives a row without keys an LSE of +inf, not -inf",
        empty_lse_positive,
    ),
];

fn window(call: &Misread) -> Option<i64> {
    call.params["window_left"].as_i64().filter(|left| (0..i64::MAX).contains(left))
}

fn head_mapped_modulo(call: &Misread, scope: &Scope) -> Option<Vec<Expected>> {
    let mut problem = call.problem::<Attention>()?;
    problem.kv_head_of = (0..problem.q_heads).map(|head| head % problem.kv_heads).collect();
    Attention::expect(&problem, scope).ok()
}

fn sink_counted_twice(call: &Misread, scope: &Scope) -> Option<Vec<Expected>> {
    let sinks = Substitute::new(call.inputs.get("sinks")?, |sink| sink + std::f64::consts::LN_2);
    let mut problem = call.problem::<Attention>()?;
    problem.sinks = Some(sinks.tensor());
    Attention::expect(&problem, scope).ok()
}

fn empty_lse_positive(call: &Misread, scope: &Scope) -> Option<Vec<Expected>> {
    let mut outputs = Attention::expect(&call.problem::<Attention>()?, scope).ok()?;
    let lse = outputs.iter_mut().find(|output| output.name == "lse")?;
    lse.flat_mut()
        .iter_mut()
        .filter(|lse| lse.value.is_infinite())
        .for_each(|lse| lse.value = f64::INFINITY);
    Some(outputs)
}
