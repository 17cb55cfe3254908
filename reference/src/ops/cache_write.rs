//! `kv_cache_write`: stores new tokens in the slots of a paged cache.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::pages::{KvLayout, Pages};
use crate::bind::{Binder, FLOAT, INT, require_finite};
use crate::confusion::Confusion;
use crate::error::{refuse, require};
use crate::operation::{parse_params, to_params};
use crate::{Element, Expected, Inputs, Operation, Output, Params, Result, Rule, Tensor};

const INPUTS: &[&str] = &["k", "v", "slot_mapping", "k_cache", "v_cache"];

pub(crate) const OPERATION: Operation = Operation {
    name: "kv_cache_write",
    inputs: INPUTS,
    defaults: || to_params(&Settings::default()),
    signature: |params, inputs| {
        let problem = Problem::bind(params, inputs)?;
        let outputs = problem.sides.iter().map(|side| side.output(problem.pages.layout));
        Ok((to_params(&problem.settings), outputs.collect()))
    },
    expect: |params, inputs, _| {
        let problem = Problem::bind(params, inputs)?;
        problem.sides.iter().map(|side| problem.expect(side)).collect()
    },
    confusions: &[Confusion {
        name: "fp8-scales-ignored",
        explanation: "does not divide by k_scale and v_scale",
        misread: |call| call.ignore_scales(&["k_scale", "v_scale"]),
    }],
};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub kv_layout: KvLayout,
    pub k_scale: f64,
    pub v_scale: f64,
}

impl Default for Settings {
    fn default() -> Self {
        Self { kv_layout: KvLayout::Nhd, k_scale: 1.0, v_scale: 1.0 }
    }
}

pub struct Problem<'a> {
    pub settings: Settings,
    pub pages: Pages,
    pub slot_mapping: Tensor<'a>,
    /// Each token that is written, and its slot.
    pub writes: Vec<(usize, usize)>,
    /// K, then V.
    pub sides: [Side<'a>; 2],
}

pub struct Side<'a> {
    pub cache_name: &'static str,
    pub new: Tensor<'a>,
    pub cache: Tensor<'a>,
    /// The divisor, if the cache is FP8.
    pub scale: Option<f32>,
}

impl Side<'_> {
    fn output(&self, layout: KvLayout) -> Output {
        let output = Output::exact(self.cache_name, self.cache.dtype(), self.cache.shape());
        let axes: &[&str] = match layout {
            KvLayout::Nhd => &["page", "offset", "head", "channel"],
            KvLayout::Hnd => &["page", "head", "offset", "channel"],
        };
        Output { in_place: true, axes, ..output }
    }
}

impl<'a> Problem<'a> {
    pub fn bind(params: &Params, inputs: &Inputs<'a>) -> Result<Self> {
        let settings: Settings = parse_params(params)?;
        let mut binder = Binder::new(inputs, INPUTS)?;
        let k = binder.required("k", FLOAT, &["T", "Hkv", "Dk"])?;
        let v = binder.required("v", FLOAT, &["T", "Hkv", "Dv"])?;
        let slot_mapping = binder.required("slot_mapping", INT, &["T"])?;
        let (pages, k_cache, v_cache) = Pages::bind(&mut binder, settings.kv_layout)?;
        binder.width("Dk").and(binder.width("Dv"))?;

        let side = |cache_name, new, cache: Tensor<'a>, scale_name, scale: f64| {
            require_finite(scale_name, scale)?;
            let scale = cache.dtype().is_fp8().then_some(scale as f32);
            require!(
                scale != Some(0.0),
                "`{scale_name}` is 0 in f32, and values are divided by it"
            );
            Ok(Side { cache_name, new, cache, scale })
        };
        let sides = [
            side("k_cache", k, k_cache, "k_scale", settings.k_scale)?,
            side("v_cache", v, v_cache, "v_scale", settings.v_scale)?,
        ];
        Ok(Self { settings, pages, slot_mapping, writes: writes(slot_mapping, pages)?, sides })
    }

    fn expect(&self, side: &Side) -> Result<Expected> {
        let (heads, width, dtype) = (self.pages.heads, side.new.view.width(), side.cache.dtype());
        let size = (self.writes.len() * heads, width);
        let start = |row: usize| self.pages.row(self.writes[row / heads].1, row % heads) * width;
        let mut expected = Expected::new(side.cache_name, Rule::Exact, size, start)?;
        let largest = dtype.largest();
        for (row, elements) in expected.flat_mut().chunks_mut(width).enumerate() {
            let source = self.writes[row / heads].0 * heads + row % heads;
            side.new.read_with(source * width, elements, |x| {
                Element::exact(dtype.round(match side.scale {
                    Some(scale) => f64::from(x as f32 / scale).clamp(-largest, largest),
                    None => x,
                }))
            });
        }
        Ok(expected)
    }
}

fn writes(slot_mapping: Tensor, pages: Pages) -> Result<Vec<(usize, usize)>> {
    let slots = pages.count * pages.size;
    let (mut writes, mut writers) = (Vec::new(), HashMap::new());
    for (token, slot) in slot_mapping.to_vec().into_iter().enumerate().filter(|(_, s)| *s >= 0.0) {
        let inside = slot < slots as f64;
        require!(inside, "`slot_mapping`[{token}] is {slot}, but the cache has {slots} slots");
        if let Some(earlier) = writers.insert(slot as usize, token) {
            refuse!("`slot_mapping` names slot {slot} twice, at [{earlier}] and [{token}]");
        }
        writes.push((token, slot as usize));
    }
    Ok(writes)
}
