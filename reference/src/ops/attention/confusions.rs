//! Known misreadings of `attention`.

use super::wrong_keys::{self, Change};
use super::{Attention, mask_confusions as masks};
use crate::confusion::{LSE_BASE_2, LSE_BASE_E, Misread, Substitute};
use crate::ops::descales::{KvFormat, OTHER_DESCALE_LAYOUT};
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
    Confusion::computed(
        "kv-head-0-for-all",
        "reads KV head 0 for every query head",
        |call, scope| with_kv_heads(call, scope, |_, _| 0),
    ),
    Confusion::computed("next-kv-head", "reads the KV head after the right one", |call, scope| {
        with_kv_heads(call, scope, |right, heads| (right + 1) % heads)
    }),
    Confusion::computed(
        "keys-of-first-sequence",
        "reads the keys of sequence 0 for every sequence",
        |call, scope| with_keys_of(call, scope, |_, _| 0),
    ),
    Confusion::computed(
        "keys-of-previous-sequence",
        "reads the keys of the sequence before the right one",
        |call, scope| with_keys_of(call, scope, |right, count| (right + count - 1) % count),
    ),
    Confusion::computed(
        "keys-of-next-sequence",
        "reads the keys of the sequence after the right one",
        |call, scope| with_keys_of(call, scope, |right, count| (right + 1) % count),
    ),
    Confusion::new("mask-ignored", "ignores the mask", |call| call.ignore("mask")),
    Confusion::computed(
        "mask-inverted",
        "hides the keys that a boolean mask shows",
        masks::inverted,
    ),
    Confusion::computed("mask-added-as-0-and-1", "adds a boolean mask to the scores", masks::added),
    Confusion::computed("mask-scaled", "adds the mask before it scales the scores", masks::scaled),
    Confusion::computed("mask-before-softcap", "adds the mask before the soft cap", masks::capped),
    Confusion::computed(
        "mask-of-head-0",
        "reads head 0 of the mask for every head",
        masks::of_head_0,
    ),
    Confusion::computed(
        "mask-of-sequence-0",
        "reads the mask of sequence 0 for every sequence",
        masks::of_sequence_0,
    ),
    Confusion::computed(
        "tree-from-key-0",
        "lays the mask over the first keys, not the newest",
        masks::from_key_0,
    ),
    Confusion::new("chunks-ignored", "ignores `chunk_size`", |call| call.set("chunk_size", 0)),
    Confusion::new("chunk-as-window", "takes `chunk_size` for a sliding window", |call| {
        let left = call.params["chunk_size"].as_i64().filter(|size| *size > 0)? - 1;
        call.set("window_left", window(call).map_or(left, |own| own.min(left)));
        call.set("chunk_size", 0)
    }),
    Confusion::new("spans-ignored", "ignores the spans", |call| call.ignore("spans")),
    Confusion::computed("spans-merged", "joins spans that touch", masks::spans_merged),
    Confusion::computed(
        "spans-one-too-long",
        "takes the end of a span to be inside it",
        masks::spans_longer,
    ),
    Confusion::computed(
        "spans-lift-window",
        "lets the keys of a span pass the window too",
        masks::spans_lift_window,
    ),
    Confusion::computed("descales-ignored", "ignores the descales", |call, scope| {
        with_descales(call, scope, [true; 3], |_| 1.0)
    }),
    Confusion::computed("k-descale-ignored", "ignores `k_descale`", |call, scope| {
        with_descales(call, scope, [false, true, false], |_| 1.0)
    }),
    Confusion::computed("v-descale-ignored", "ignores `v_descale`", |call, scope| {
        with_descales(call, scope, [false, false, true], |_| 1.0)
    }),
    Confusion::computed("descales-divided", "divides by the descales", |call, scope| {
        with_descales(call, scope, [true; 3], f64::recip)
    }),
    Confusion::new("descales-swapped", "takes K's descales for V, and V's for K", |call| {
        call.inputs.swap("k_descale", "v_descale")
    }),
    Confusion::computed(
        "nibbles-swapped",
        "takes the high four bits of a byte for the first channel",
        nibbles_swapped,
    ),
    OTHER_DESCALE_LAYOUT,
    Confusion::fitted("keys-dropped", "leaves out keys that it should see", |call, rows| {
        wrong_keys::of_attention(call, rows, Change::Dropped)
    }),
    Confusion::fitted("keys-added", "gives weight to keys that it should not see", |call, rows| {
        wrong_keys::of_attention(call, rows, Change::Added)
    }),
];

fn window(call: &Misread) -> Option<i64> {
    call.params["window_left"].as_i64().filter(|left| (0..i64::MAX).contains(left))
}

fn head_mapped_modulo(call: &Misread, scope: &Scope) -> Option<Vec<Expected>> {
    let mut problem = call.problem::<Attention>()?;
    problem.kv_head_of = (0..problem.q_heads).map(|head| head % problem.kv_heads).collect();
    Attention::expect(&problem, scope).ok()
}

/// `pick` gets the right KV head and the number of KV heads.
fn with_kv_heads(
    call: &Misread,
    scope: &Scope,
    pick: fn(usize, usize) -> usize,
) -> Option<Vec<Expected>> {
    let mut problem = call.problem::<Attention>().filter(|problem| problem.kv_heads > 1)?;
    let heads = problem.kv_heads;
    problem.kv_head_of.iter_mut().for_each(|head| *head = pick(*head, heads));
    Attention::expect(&problem, scope).ok()
}

/// Each sequence keeps its length, and finds its keys where those of the one that `pick` names start.
fn with_keys_of(
    call: &Misread,
    scope: &Scope,
    pick: fn(usize, usize) -> usize,
) -> Option<Vec<Expected>> {
    let mut problem = call.problem::<Attention>().filter(|problem| problem.sequences.len() > 1)?;
    let places =
        Vec::from_iter(problem.sequences.iter().map(|one| (one.first_key, one.pages.clone())));
    for (number, sequence) in problem.sequences.iter_mut().enumerate() {
        let (first_key, pages) = places[pick(number, places.len())].clone();
        let fits = match problem.pages {
            Some(_) => pages.len() >= sequence.pages.len(),
            None => first_key + sequence.keys <= problem.k.shape()[0],
        };
        fits.then_some(())?;
        sequence.first_key = first_key;
        sequence.pages = pages;
    }
    Attention::expect(&problem, scope).ok()
}

fn sink_counted_twice(call: &Misread, scope: &Scope) -> Option<Vec<Expected>> {
    let sinks = Substitute::new(call.inputs.get("sinks")?, |sink| sink + std::f64::consts::LN_2);
    let mut problem = call.problem::<Attention>()?;
    problem.sinks = Some(sinks.tensor());
    Attention::expect(&problem, scope).ok()
}

/// Changes each descale of the chosen ones of Q, K and V.
fn with_descales(
    call: &Misread,
    scope: &Scope,
    chosen: [bool; 3],
    change: fn(f64) -> f64,
) -> Option<Vec<Expected>> {
    let mut problem = call.problem::<Attention>()?;
    let mut changed = Vec::new();
    for (at, descale) in problem.descales.iter().enumerate().filter(|(at, _)| chosen[*at]) {
        if let Some(descale) = descale {
            changed.push((at, Substitute::if_small(descale.tensor, change)?));
        }
    }
    for (at, substitute) in &changed {
        problem.descales[*at].as_mut()?.tensor = substitute.tensor();
    }
    changed.first().and_then(|_| Attention::expect(&problem, scope).ok())
}

fn nibbles_swapped(call: &Misread, scope: &Scope) -> Option<Vec<Expected>> {
    let mut problem = call.problem::<Attention>()?;
    (problem.settings.kv_format == KvFormat::Nvfp4).then_some(())?;
    let swapped = |cache| Substitute::if_small(cache, |byte| (byte as u8).rotate_left(4).into());
    let (k, v) = (swapped(problem.k)?, swapped(problem.v)?);
    (problem.k, problem.v) = (k.tensor(), v.tensor());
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
