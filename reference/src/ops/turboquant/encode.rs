//! `turboquant_encode`. A code or a scale that lies within a kernel's own error of a boundary may
//! fall to either side; every other bit is exact.

use std::collections::HashSet;
use std::sync::Arc;

use rayon::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Cache, KEYS_AS_E4B15, KEYS_AS_E4M3, STRIDE_FROM_CONTENT};
use crate::bind::{Binder, FLOAT, INT, read_finite};
use crate::error::require;
use crate::expected::{Budget, first_error, require_room};
use crate::operation::{parse_params, to_params};
use crate::precision::U32;
use crate::turboquant::{Fields, KeyFormat, Preset, Slot};
use crate::{
    DType, Element, Expected, Fault, Inputs, Operation, Output, Params, Result, Rule, Scope, Tensor,
};

pub(crate) const OPERATION: Operation = Operation {
    name: "turboquant_encode",
    inputs: &["key", "value", "cache", "slot_mapping"],
    outputs: &["slots", "centroids", "cache"],
    signature: |params, inputs| {
        let problem = Problem::bind(params, inputs)?;
        Ok((to_params(&problem.settings), problem.outputs()))
    },
    expect: |params, inputs, scope| Problem::bind(params, inputs)?.expect(scope),
    confusions: &[STRIDE_FROM_CONTENT, KEYS_AS_E4M3, KEYS_AS_E4B15],
    ..Operation::with_settings::<Settings>()
};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Required.
    pub preset: Option<Preset>,
    /// The flavour of FP8 keys. Ampere has `e4b15`, which clips at 1.75.
    pub key_fp8_format: KeyFormat,
    /// Tokens in a page of `cache`.
    pub block_size: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self { preset: None, key_fp8_format: KeyFormat::E4m3, block_size: 16 }
    }
}

pub struct Problem<'a> {
    pub settings: Settings,
    pub slot: Slot,
    pub key: Tensor<'a>,
    pub value: Tensor<'a>,
    pub cache: Option<Cache<'a>>,
    /// The tokens that go into the cache, and their slots.
    pub writes: Vec<(usize, usize)>,
    pub tokens: usize,
    pub heads: usize,
}

/// The fields of a slot: exactly, and at both ends of a kernel's error.
type Allowed = [Fields; 3];

impl<'a> Problem<'a> {
    pub fn bind(params: &Params, inputs: &Inputs<'a>) -> Result<Self> {
        let settings: Settings = parse_params(params)?;
        let mut binder = Binder::new(inputs, OPERATION.inputs)?;
        let key = binder.required("key", FLOAT, &["T", "H", "D"])?;
        let value = binder.required("value", FLOAT, &["T", "H", "D"])?;
        let slot = Slot::new(settings.preset, settings.key_fp8_format, binder.width("D")?)?;
        let (tokens, heads, mut writes) = (binder.size("T"), binder.width("H")?, Vec::new());
        let has_cache = inputs.get("cache").or(inputs.get("slot_mapping")).is_some();
        let cache = has_cache
            .then(|| Cache::bind(&mut binder, &slot, settings.block_size, heads))
            .transpose()?;
        if let Some(slots) = cache.map(|cache| cache.slots()) {
            let (mapping, mut seen) =
                (binder.required("slot_mapping", INT, &["T"])?.to_vec(), HashSet::new());
            for (token, slot) in mapping.into_iter().enumerate().filter(|(_, slot)| *slot >= 0.0) {
                require!(
                    slot < slots as f64,
                    "`slot_mapping`[{token}] is {slot}, but the cache has {slots} slots"
                );
                require!(seen.insert(slot as usize), "`slot_mapping`[{token}] repeats slot {slot}");
                writes.push((token, slot as usize));
            }
        }
        Ok(Self { settings, slot, key, value, cache, writes, tokens, heads })
    }

    fn outputs(&self) -> Vec<Output> {
        let slots =
            Output::exact("slots", DType::U8, &[self.tokens, self.heads, self.slot.bytes()]);
        let centroids =
            Output::exact("centroids", DType::F32, &[self.slot.centroids.len()]).optional();
        let cache = self.cache.map(|cache| Output {
            in_place: true,
            ..Output::exact("cache", DType::U8, cache.pages.shape())
        });
        let slots = Output { optional: cache.is_some(), ..slots };
        [Some(slots), self.slot.has_codebook().then_some(centroids), cache]
            .into_iter()
            .flatten()
            .collect()
    }

    fn expect(&self, scope: &Scope) -> Result<Vec<Expected>> {
        let (slot, rows) = (&self.slot, self.tokens * self.heads);
        require_room("slots", rows, slot.bytes())?;
        let allowed: Arc<[Allowed]> = first_error((0..rows).into_par_iter().map(|row| {
            let (mut key, mut value) = (vec![0.0; slot.width], vec![0.0; slot.width]);
            read_finite("key", self.key, row * slot.width, &mut key)?;
            read_finite("value", self.value, row * slot.width, &mut value)?;
            Ok([0.0, -1.0, 1.0].map(|lean| slot.quantize(&key, &value, lean)))
        }))?
        .into();

        let everything = Vec::from_iter((0..rows).map(|row| (row, row * slot.bytes())));
        let mut expected = vec![self.written("slots", slot.bytes(), everything, &allowed)?];
        if slot.has_codebook() {
            let mut centroids =
                Expected::new("centroids", Rule::independent(1), (1, slot.centroids.len()), |_| 0)?;
            let near = |x: f64| Budget::systematic(2.0 * U32 * x.abs()).finish(x, DType::F32);
            centroids
                .flat_mut()
                .iter_mut()
                .zip(&slot.centroids)
                .for_each(|(element, x)| *element = near((*x).into()));
            expected.push(centroids);
        }
        if let Some(cache) = self.cache {
            let of_token = |&(token, slot): &(usize, usize)| {
                (0..self.heads)
                    .map(move |head| (token * self.heads + head, cache.start_in(scope, slot, head)))
            };
            expected.push(self.written(
                "cache",
                slot.offsets().end,
                self.writes.iter().flat_map(of_token).collect(),
                &allowed,
            )?);
        }
        Ok(expected)
    }

    /// So many bytes of each listed row, at the element that is listed with it.
    fn written(
        &self,
        name: &'static str,
        bytes: usize,
        places: Vec<(usize, usize)>,
        allowed: &Arc<[Allowed]>,
    ) -> Result<Expected> {
        let mut expected =
            Expected::new(name, Rule::Invariant, (places.len(), bytes), |run| places[run].1)?;
        expected.flat_mut().par_chunks_mut(bytes).zip(&places).for_each(|(elements, (row, _))| {
            let mut packed = vec![0; bytes];
            self.slot.pack(&allowed[*row][0], &mut packed);
            elements
                .iter_mut()
                .zip(packed)
                .for_each(|(element, byte)| *element = Element::exact(byte.into()));
        });
        let (slot, allowed, heads) = (self.slot.clone(), allowed.clone(), self.heads);
        Ok(expected.judged_by(move |run, got, _| {
            let (row, bytes) = (places[run].0, Vec::from_iter(got.iter().map(|byte| *byte as u8)));
            let (column, what) = stray_field(&slot, &allowed[row], &bytes)?;
            Some(Fault {
                column,
                what: format!("of token {} and head {} has {what}", row / heads, row % heads),
            })
        }))
    }
}

/// The byte and the description of the first field that is not allowed.
fn stray_field(slot: &Slot, [exact, low, high]: &Allowed, bytes: &[u8]) -> Option<(usize, String)> {
    let (got, at, (key_bits, value_bits)) =
        (slot.unpack(bytes), slot.offsets(), slot.preset.bits());
    let number = |name: &str, byte: usize, field: &dyn Fn(&Fields) -> f64| {
        let is_allowed = (field(low)..=field(high)).contains(&field(&got));
        (!is_allowed)
            .then(|| (byte, format!("{} as {name}; expected {}", field(&got), field(exact))))
    };
    let codes = |name: &str, start: usize, bits: usize, codes: fn(&Fields) -> &[u8]| {
        let at = (0..slot.width)
            .find(|at| !(codes(low)[*at]..=codes(high)[*at]).contains(&codes(&got)[*at]))?;
        number(&format!("{name} code {at}"), start + at * bits / 8, &|fields| {
            codes(fields)[at].into()
        })
    };
    codes("key", 0, key_bits, |fields| &fields.keys)
        .or_else(|| number("its norm", at.norm, &|fields| fields.norm))
        .or_else(|| number("its minimum", at.minimum, &|fields| fields.minimum))
        .or_else(|| number("its scale", at.scale, &|fields| fields.scale))
        .or_else(|| codes("value", at.values, value_bits, |fields| &fields.values))
        .or_else(|| {
            bytes
                .get(at.end)
                .filter(|spare| **spare != 0)
                .map(|spare| (at.end, format!("{spare} in its spare byte")))
        })
}
