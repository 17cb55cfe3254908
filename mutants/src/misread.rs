//! Mutants that take a call for another one, which the kernel without edits then computes.

use std::collections::BTreeMap;
use std::sync::Mutex;

use anyhow::{Result, ensure};
use kernproof_reference::call::Call;
use kernproof_reference::{DType, Memory, Operation, View};
use serde_json::Value;

use crate::catalog::{self, How};
use crate::catalog_file::Misreadings;
use crate::toolbox::in_32_bits;
use crate::{Kind, Mutant};

/// The rows of the query tile that F17 reads.
const QUERY_TILE: usize = 128;

/// The calls that stateful mutants have seen first, by what they take for the key of their cache.
static REMEMBERED: Mutex<BTreeMap<String, Call>> = Mutex::new(BTreeMap::new());

/// As if the process had just started.
pub fn forget() {
    REMEMBERED.lock().unwrap_or_else(|poisoned| poisoned.into_inner()).clear();
}

type Path = (&'static str, fn(&Call, &Memory) -> bool);

/// Where attention kernels take another code path.
const PATHS: [Path; 8] = [
    ("with 5 heads in a group", |call, _| group(call) == 5),
    ("with 7 heads in a group", |call, _| group(call) == 7),
    ("at head size 512", |call, _| call.inputs["q"].width() == 512),
    ("in decode", |call, memory| longest(call, memory, "cu_seqlens_q") == 1.0),
    ("past 64 queries", |call, memory| longest(call, memory, "cu_seqlens_q") > 64.0),
    ("past 32 sequences", |call, _| call.inputs["cu_seqlens_q"].count() > 33),
    ("past 8,192 keys", |call, memory| most_keys(call, memory) > 8192.0),
    ("past 65,536 keys", |call, memory| most_keys(call, memory) > 65536.0),
];
const FEATURES: [&str; 7] =
    ["window_left", "softcap", "sinks", "alibi_slopes", "rel_logits", "k_scale", "lse_base"];

pub fn mutants() -> Result<Vec<Mutant>> {
    let mut all = reported();
    let mut add =
        |words: [&str; 3], how| all.push(Mutant::new(Kind::Misread, words, How::Misread(how)));
    for (op, own) in catalog::files()? {
        let Misreadings { ignored, strides, swapped_strides, kept, .. } = own.misread;
        let described = Operation::named(&op)?;
        let names = [described.input_names(), described.output_names()].concat();
        for name in [&ignored, &strides, &swapped_strides.concat(), &kept].into_iter().flatten() {
            ensure!(
                names.contains(&&**name) || described.defaults().contains_key(name),
                "catalog/: {op} has no `{name}`"
            );
        }
        for name in ignored {
            add(
                [&op, "ignored", &format!("ignores `{name}`")],
                Box::new(move |call, _| ignore(call, &name)),
            );
        }
        for name in strides {
            add(
                [&op, "stride", &format!("takes `{name}` for packed")],
                Box::new(move |call, _| pack(call, &name)),
            );
        }
        for [name, other] in swapped_strides {
            let what = format!("gives `{name}` the strides of `{other}`");
            let swap = move |call: &mut Call, _: &mut Memory| {
                let strides = call.inputs.get(&other)?.strides.clone();
                restride(call, &name, |_| strides.clone())
            };
            add([&op, "stride", &what], Box::new(swap));
        }
        for name in kept {
            let what = format!("keeps the first `{name}` of a shape");
            add([&op, "state", &what], Box::new(move |call, _| keep(call, &name)));
        }
    }
    for (feature, (path, is_taken)) in
        FEATURES.into_iter().flat_map(|feature| PATHS.map(|path| (feature, path)))
    {
        let forget = move |call: &mut Call, memory: &mut Memory| {
            is_taken(call, memory).then(|| ignore(call, feature))?
        };
        add(["attention", "path", &format!("ignores `{feature}` {path}")], Box::new(forget));
    }
    Ok(all)
}

fn reported() -> Vec<Mutant> {
    let fault = |words, misread: fn(&mut Call, &mut Memory) -> Option<()>| {
        Mutant::new(Kind::Reported, words, How::Misread(Box::new(misread)))
    };
    vec![
        fault(
            ["attention", "strides", "F12 takes Q, K and V for packed at head size 256"],
            |call, _| {
                (call.inputs.get("k")?.width() == 256)
                    .then(|| ["q", "k", "v"].map(|name| pack(call, name)))
                    .map(drop)
            },
        ),
        fault(
            ["attention", "strides", "F13 rebuilds the page stride from the page size"],
            |call, _| {
                let rebuilt =
                    |view: &View| [&[view.shape[1] * view.strides[1]], &view.strides[1..]].concat();
                let is_token_major = call.params["kv_layout"] == "NHD"
                    && call.inputs.get("k_cache")?.strides.is_sorted_by(|a, b| a >= b);
                is_token_major
                    .then(|| ["k_cache", "v_cache"].map(|name| restride(call, name, rebuilt)))
                    .map(drop)
            },
        ),
        fault(["topk", "strides", "F14 takes the row width for the row stride"], |call, _| {
            pack(call, "logits")
        }),
        fault(
            [
                "attention",
                "stale-memory",
                "F17 reads relative logits for the padding rows of a tile",
            ],
            |call, memory| {
                let view = call.inputs.get("rel_logits")?;
                let starts = memory.tensor(&call.inputs["cu_seqlens_q"]).ok()?.to_vec();
                let ends = starts.windows(2).map(|rows| {
                    rows[0] as usize + ((rows[1] - rows[0]) as usize).next_multiple_of(QUERY_TILE)
                });
                let last = view.offset
                    + ends.max()?.saturating_sub(1) * view.strides[0] * view.dtype.size();
                // Past an ordinary buffer lies other memory, and the values read are thrown away.
                let buffer = &memory.buffers()[view.buffer];
                assert!(!buffer.is_fenced || last < buffer.bytes().len(), "illegal address");
                Some(())
            },
        ),
        fault(
            ["attention", "scales", "F20 ignores the FP8 scales of unpaged K and V"],
            |call, _| {
                call.inputs
                    .get("k")?
                    .dtype
                    .is_fp8()
                    .then(|| ["k_scale", "v_scale"].map(|name| ignore(call, name)))
                    .map(drop)
            },
        ),
        fault(["sparse_attention", "rounding", "F26 reads an FNUZ cache as FN"], |call, _| {
            call.inputs
                .get_mut("kv")
                .filter(|kv| kv.dtype == DType::E4M3Fnuz)
                .map(|kv| kv.dtype = DType::E4M3)
        }),
        fault(["attention", "state", "F35 keeps the first scale of a shape"], |call, _| {
            keep(call, "scale").or(Some(()))
        }),
        fault(
            ["attention", "pages", "F40 decodes one page too many at a page boundary"],
            |call, memory| {
                let page = call.inputs.get("k_cache")?.shape
                    [if call.params["kv_layout"] == "NHD" { 1 } else { 2 }]
                    as f64;
                let [mut lengths, starts] =
                    ["seq_lens_k", "cu_seqlens_q"].map(|name| values(call, memory, name));
                for (keys, rows) in lengths.iter_mut().zip(starts.windows(2)) {
                    *keys += if rows[1] - rows[0] == 1.0 && *keys > 0.0 && *keys % page == 0.0 {
                        page
                    } else {
                        0.0
                    };
                }
                call.inputs
                    .insert(
                        "seq_lens_k".into(),
                        memory.add_values(DType::I32, &[lengths.len()], &lengths).ok()?,
                    )
                    .map(drop)
            },
        ),
        fault(
            [
                "merge_attention_states",
                "strides",
                "F47 gives the second part the first one's strides",
            ],
            |call, _| {
                let strides = call.inputs["outs"].strides[1..].to_vec();
                restride(call, "last_out", |_| strides.clone())
            },
        ),
        fault(
            [
                "kv_cache_write",
                "alignment",
                "F48 picks 16-byte stores by the source's alignment alone",
            ],
            |call, memory| {
                let [k, cache] = ["k", "k_cache"].map(|name| &call.inputs[name]);
                let is_plain_copy = k.dtype == cache.dtype && k.dtype.size() == 2;
                (is_plain_copy && call.params["kv_layout"] == "NHD" && k.width() >= 8)
                    .then_some(())?;
                let is_aligned =
                    |view: &View, element: usize| (view.offset + 2 * element).is_multiple_of(16);
                for (token, slot) in values(call, memory, "slot_mapping").into_iter().enumerate() {
                    let (page, row) =
                        (slot as usize / cache.shape[1], slot as usize % cache.shape[1]);
                    let target = page * cache.strides[0] + row * cache.strides[1];
                    let is_wide = slot >= 0.0 && is_aligned(k, token * k.strides[0]);
                    assert!(!is_wide || is_aligned(cache, target), "misaligned address");
                }
                Some(())
            },
        ),
        fault(
            [
                "indexer_logits_paged",
                "overflow",
                "F49 keeps the byte offset of an output row in 32 bits",
            ],
            |call, _| {
                let logits = &call.outputs["logits"];
                in_32_bits(logits.shape[0] - 1, 4 * logits.strides[0]);
                Some(())
            },
        ),
        fault(
            ["fp8_quantize", "unseen", "U8 takes 224 for the largest E4M3 of a group"],
            |call, _| {
                let is_default =
                    call.params["fp8_max"].is_null() && call.params["format"] == "e4m3fn";
                (is_default && has_groups(call)).then(|| call.params["fp8_max"] = 224.0.into())
            },
        ),
        fault(
            [
                "fp8_quantize",
                "unseen",
                "U11 drops the floor of power-of-two scales if `x` is strided",
            ],
            |call, _| {
                let x = &call.inputs["x"];
                let is_strided = x.strides != View::packed(0, 0, x.dtype, &x.shape).strides;
                (is_strided && has_groups(call) && call.params["pow2_scale"] == true)
                    .then(|| ignore(call, "min_scale"))?
            },
        ),
        fault(
            ["attention", "unseen", "U16 drops the scales of a paged cache if Q is FP8"],
            |call, _| {
                (call.inputs["q"].dtype.is_fp8() && call.inputs.contains_key("k_cache"))
                    .then(|| ["k_scale", "v_scale"].map(|name| ignore(call, name)))
                    .map(drop)
            },
        ),
        fault(["rope", "unseen", "U20 steps through `k` by the token stride of `q`"], |call, _| {
            let stride = call.inputs["q"].strides[0];
            call.inputs.get_mut("k").map(|k| k.strides[0] = stride)
        }),
    ]
}

fn has_groups(call: &Call) -> bool {
    call.params["granularity"] == "group"
}

/// Sets a parameter to its default, or drops an input.
fn ignore(call: &mut Call, name: &str) -> Option<()> {
    match call.operation().ok()?.defaults().remove(name) {
        Some(default) if !call.inputs.contains_key(name) => {
            (call.params.insert(name.into(), default.clone())? != default).then_some(())
        }
        _ => call.inputs.remove(name).map(drop),
    }
}

fn pack(call: &mut Call, name: &str) -> Option<()> {
    restride(call, name, |view| View::packed(0, 0, view.dtype, &view.shape).strides)
}

/// Of the input and the output of that name.
fn restride(call: &mut Call, name: &str, strides: impl Fn(&View) -> Vec<usize>) -> Option<()> {
    let views = [call.inputs.get_mut(name), call.outputs.get_mut(name)].into_iter().flatten();
    (views.map(|view| view.strides = strides(view)).count() > 0).then_some(())
}

/// A kept input is the earlier call's tensor, as with a cached address or a prepared copy.
fn keep(call: &mut Call, name: &str) -> Option<()> {
    let shapes = Vec::from_iter(call.inputs.values().map(|view| (view.dtype, &view.shape)));
    let key = format!("{} {name} {shapes:?}", call.op);
    let first = REMEMBERED.lock().ok()?.entry(key).or_insert(call.clone()).clone();
    match first.inputs.get(name) {
        Some(view) => (call.inputs.insert(name.into(), view.clone())? != *view).then_some(()),
        None => {
            let value: &Value = first.params.get(name)?;
            (call.params.insert(name.into(), value.clone())? != *value).then_some(())
        }
    }
}

fn values(call: &Call, memory: &Memory, name: &str) -> Vec<f64> {
    call.inputs
        .get(name)
        .and_then(|view| memory.tensor(view).ok())
        .map_or(Vec::new(), |tensor| tensor.to_vec())
}

fn longest(call: &Call, memory: &Memory, offsets: &str) -> f64 {
    values(call, memory, offsets).windows(2).map(|pair| pair[1] - pair[0]).fold(0.0, f64::max)
}

fn most_keys(call: &Call, memory: &Memory) -> f64 {
    values(call, memory, "seq_lens_k")
        .into_iter()
        .fold(longest(call, memory, "cu_seqlens_k"), f64::max)
}

fn group(call: &Call) -> usize {
    let kv_heads = match call.inputs.get("k_cache") {
        Some(cache) => cache.shape[if call.params["kv_layout"] == "NHD" { 2 } else { 1 }],
        None => call.inputs["k"].shape[1],
    };
    call.inputs["q"].shape[1] / kv_heads
}
