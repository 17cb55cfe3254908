//! `turboquant_encode`: packs keys and values into slots.
//!
//! ```text
//! key codes   = fp8(key), or the nearest centroid to each channel of hadamard(key / |key|)
//! step        = (max value - min value) / (2^bits - 1)
//! value codes = round((value - min value) / step)
//! ```
//!
//! A code or a scale that lies within a kernel's own error of a boundary may fall to either side.
//! Every other bit is exact. A kernel may first clamp the values to f16's range, and must where
//! the minimum or the step would otherwise be infinite.

use std::collections::HashSet;
use std::sync::Arc;

use rayon::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Cache, confusions};
use crate::approx::{Approx, Budget};
use crate::bind::{Binder, FLOAT, INT, read_finite};
use crate::error::require;
use crate::expected::{first_error, require_room};
use crate::precision::U32;
use crate::probe::Probe;
use crate::turboquant::{Fields, KeyFormat, Preset, Slot};
use crate::{
    Approximation, Confusion, DType, Element, Expected, Fault, Op, Output, Result, Rule, Scope,
    Tensor, Work,
};

const F16_LARGEST: f64 = DType::F16.largest();

pub struct TurboquantEncode;

impl Op for TurboquantEncode {
    const NAME: &str = "turboquant_encode";
    const INPUTS: &[&str] = &["key", "value", "cache", "slot_mapping"];
    const OUTPUTS: &[&str] = &["slots", "centroids", "cache"];
    const CONFUSIONS: &[Confusion] = confusions::OF_ENCODE;
    const APPROXIMATIONS: &[Approximation] = &[];
    const PROBE: Option<Probe> = None;

    type Params = Params;
    type Problem<'a> = Problem<'a>;

    fn expect(problem: &Problem, _: &Scope) -> Result<Vec<Expected>> {
        let slot = &problem.slot;
        let rows = problem.tokens * problem.heads;
        require_room("slots", rows, slot.bytes())?;
        let allowed: Arc<[Vec<Allowed>]> = first_error((0..rows).into_par_iter().map(|row| {
            let mut key = vec![0.0; slot.width];
            let mut value = vec![0.0; slot.width];
            read_finite("key", problem.key, row * slot.width, &mut key)?;
            read_finite("value", problem.value, row * slot.width, &mut value)?;
            let clamped = Vec::from_iter(value.iter().map(|x| x.clamp(-F16_LARGEST, F16_LARGEST)));
            let mut choices = vec![value, clamped];
            choices.dedup();
            let fields =
                |value: &Vec<f64>| [0.0, -1.0, 1.0].map(|lean| slot.quantize(&key, value, lean));
            // An infinite field decodes to NaN, so it is never a right answer.
            let is_finite = |[exact, ..]: &Allowed| {
                [exact.norm, exact.minimum, exact.scale].iter().all(|field| field.is_finite())
            };
            let allowed = Vec::from_iter(choices.iter().map(fields).filter(is_finite));
            require!(
                !allowed.is_empty(),
                "`key` of token {} is too large for the f16 norm of a slot",
                row / problem.heads
            );
            Ok(allowed)
        }))?
        .into();

        let everything = Vec::from_iter((0..rows).map(|row| (row, row * slot.bytes())));
        let mut expected = vec![problem.written("slots", slot.bytes(), everything, &allowed)?];
        if slot.has_codebook() {
            let mut centroids =
                Expected::new("centroids", Rule::independent(1), (1, slot.centroids.len()), |_| 0)?;
            let near =
                |x: f64| Approx::new(x, Budget::systematic(2.0 * U32 * x.abs())).finish(DType::F32);
            centroids
                .flat_mut()
                .iter_mut()
                .zip(&slot.centroids)
                .for_each(|(element, x)| *element = near((*x).into()));
            expected.push(centroids);
        }
        if let Some(cache) = problem.cache {
            let of_token = |&(token, slot): &(usize, usize)| {
                (0..problem.heads)
                    .map(move |head| (token * problem.heads + head, cache.start(slot, head)))
            };
            expected.push(problem.written(
                "cache",
                slot.offsets().end,
                problem.writes.iter().flat_map(of_token).collect(),
                &allowed,
            )?);
        }
        Ok(expected)
    }

    fn outputs(problem: &Problem) -> Vec<Output> {
        let slots = Output::exact(
            "slots",
            DType::U8,
            &[problem.tokens, problem.heads, problem.slot.bytes()],
        );
        let centroids =
            Output::exact("centroids", DType::F32, &[problem.slot.centroids.len()]).optional();
        let cache = problem.cache.map(|cache| Output {
            in_place: true,
            ..Output::exact("cache", DType::U8, cache.pages.shape())
        });
        let slots = Output { optional: cache.is_some(), ..slots };
        [Some(slots), problem.slot.has_codebook().then_some(centroids), cache]
            .into_iter()
            .flatten()
            .collect()
    }

    fn work(problem: &Problem) -> Work {
        let Some(cache) = problem.cache else { return Work::MEMORY_ONLY };
        let written = problem.writes.len() * problem.heads * problem.slot.bytes();
        Work::MEMORY_ONLY.using(&["cache"], written, cache.pages.view.count())
    }

    fn bind<'a>(settings: Params, binder: &mut Binder<'a, '_>) -> Result<Problem<'a>> {
        let key = binder.required("key", FLOAT, &["T", "H", "D"])?;
        let value = binder.required("value", FLOAT, &["T", "H", "D"])?;
        let slot = Slot::new(settings.preset, settings.key_fp8_format, binder.width("D")?)?;
        let tokens = binder.size("T");
        let heads = binder.width("H")?;
        let mut writes = Vec::new();
        let has_cache = binder.get("cache").or(binder.get("slot_mapping")).is_some();
        let cache = has_cache
            .then(|| Cache::bind(binder, &slot, settings.block_size, heads))
            .transpose()?;
        if let Some(slots) = cache.map(|cache| cache.slots()) {
            let mapping = binder.required("slot_mapping", INT, &["T"])?.to_vec();
            let mut seen = HashSet::new();
            for (token, slot) in mapping.into_iter().enumerate().filter(|(_, slot)| *slot >= 0.0) {
                require!(
                    slot < slots as f64,
                    "`slot_mapping`[{token}] is {slot}, but the cache has {slots} slots"
                );
                require!(seen.insert(slot as usize), "`slot_mapping`[{token}] repeats slot {slot}");
                writes.push((token, slot as usize));
            }
        }
        Ok(Problem { settings, slot, key, value, cache, writes, tokens, heads })
    }

    fn params(problem: &Problem) -> Params {
        problem.settings.clone()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    /// Required. The bits of a key and of a value.
    pub preset: Option<Preset>,
    /// The flavour of FP8 keys. Ampere has `e4b15`, which clips at 1.75.
    pub key_fp8_format: KeyFormat,
    /// Tokens in a page of `cache`.
    pub block_size: usize,
}

impl Default for Params {
    fn default() -> Self {
        Self { preset: None, key_fp8_format: KeyFormat::E4m3, block_size: 16 }
    }
}

pub struct Problem<'a> {
    pub settings: Params,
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
    /// The first `bytes` of the slots in `places`, each of which is an input row and where it is
    /// written.
    fn written(
        &self,
        name: &'static str,
        bytes: usize,
        places: Vec<(usize, usize)>,
        allowed: &Arc<[Vec<Allowed>]>,
    ) -> Result<Expected> {
        let mut expected =
            Expected::new(name, Rule::Invariant, (places.len(), bytes), |span| places[span].1)?;
        expected.flat_mut().par_chunks_mut(bytes).zip(&places).for_each(|(elements, (row, _))| {
            let mut packed = vec![0; bytes];
            self.slot.pack(&allowed[*row][0][0], &mut packed);
            elements
                .iter_mut()
                .zip(packed)
                .for_each(|(element, byte)| *element = Element::exact(byte.into()));
        });
        let slot = self.slot.clone();
        let allowed = allowed.clone();
        let heads = self.heads;
        Ok(expected.judged_by(move |span, got, _| {
            let row = places[span].0;
            let bytes = Vec::from_iter(got.iter().map(|byte| *byte as u8));
            let strays = allowed[row].iter().map(|choice| stray_field(&slot, choice, &bytes));
            let (column, what) = strays.collect::<Option<Vec<_>>>()?.swap_remove(0);
            Some(Fault {
                column,
                what: format!("of token {} and head {} has {what}", row / heads, row % heads),
            })
        }))
    }
}

/// The byte and the description of the first field that is not allowed.
fn stray_field(slot: &Slot, [exact, low, high]: &Allowed, bytes: &[u8]) -> Option<(usize, String)> {
    let got = slot.unpack(bytes);
    let at = slot.offsets();
    let (key_bits, value_bits) = slot.preset.bits();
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
