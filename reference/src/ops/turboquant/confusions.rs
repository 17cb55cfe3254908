//! Known misreadings of the TurboQuant operations.

use super::Cache;
use super::attention::TurboquantAttention;
use super::decode::TurboquantDecode;
use super::encode::TurboquantEncode;
use crate::confusion::Compute;
use crate::{Confusion, Op};

pub(super) const OF_ENCODE: &[Confusion] = &[
    stride_from_content(|call, scope| {
        let mut problem = call.problem::<TurboquantEncode>()?;
        problem.cache = Some(without_padding(problem.cache?)?);
        TurboquantEncode::expect(&problem, scope).ok()
    }),
    KEYS_AS_E4M3,
    KEYS_AS_E4B15,
];

pub(super) const OF_DECODE: &[Confusion] = &[
    KEYS_AS_E4M3,
    KEYS_AS_E4B15,
    norm_not_corrected(|call, scope| {
        let mut problem = call.problem::<TurboquantDecode>()?;
        problem.slot.norm_correction = false;
        TurboquantDecode::expect(&problem, scope).ok()
    }),
];

pub(super) const OF_ATTENTION: &[Confusion] = &[
    stride_from_content(|call, scope| {
        let mut problem = call.problem::<TurboquantAttention>()?;
        problem.cache = without_padding(problem.cache)?;
        TurboquantAttention::expect(&problem, scope).ok()
    }),
    KEYS_AS_E4M3,
    KEYS_AS_E4B15,
    norm_not_corrected(|call, scope| {
        let mut problem = call.problem::<TurboquantAttention>()?;
        problem.slot.norm_correction = false;
        TurboquantAttention::expect(&problem, scope).ok()
    }),
    Confusion::new("scale-ignored", "ignores the scale, and uses 1/sqrt(D)", |call| {
        call.set("scale", serde_json::Value::Null)
    }),
];

const KEYS_AS_E4M3: Confusion = Confusion::new(
    "keys-as-e4m3",
    "has e4m3 keys, as on SM 8.9 and up (if it always does, declare fixed key_fp8_format \"e4m3\")",
    |call| call.set("key_fp8_format", "e4m3"),
);

const KEYS_AS_E4B15: Confusion = Confusion::new(
    "keys-as-e4b15",
    "has e4b15 keys, as on Ampere (if it always does, declare fixed key_fp8_format \"e4b15\")",
    |call| call.set("key_fp8_format", "e4b15"),
);

const fn stride_from_content(compute: Compute) -> Confusion {
    Confusion::computed(
        "page-stride-from-content",
        "takes the page stride from the size of a page's content, and so ignores its padding",
        compute,
    )
}

const fn norm_not_corrected(compute: Compute) -> Confusion {
    Confusion::computed(
        "norm-not-corrected",
        "does not give a decoded key its stored length",
        compute,
    )
}

/// `None` unless the pages lie side by side, so that the misread slots lie inside the tensor.
fn without_padding(cache: Cache) -> Option<Cache> {
    let is_contiguous = cache.pages.view.strides[0] == cache.pages.view.width();
    is_contiguous.then(|| Cache { page_stride: cache.content(), ..cache })
}
