//! `kv_cache_write`: stores new tokens in the slots of a paged cache.
//!
//! ```text
//! cache[slot_mapping[t]] = round(x[t])                  a float cache
//! cache[slot_mapping[t]] = round(clamp(x[t] / scale))   an FP8 cache
//! ```
//!
//! A token with a negative slot is padding, and is not written. `descaled` has the caches whose scales
//! are computed and stored with each token.

mod descaled;

use std::collections::{BTreeMap, HashMap};

pub use descaled::LEAST_SCALE;
use ndarray::Array2;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::descales::{
    DESCALES, Descale, DescaleLayout, KV_FORMAT, KvFormat, OTHER_DESCALE_LAYOUT,
};
use super::fp8::quantize::DIVISION_ERROR;
use super::pages::{KvLayout, Pages};
use crate::bind::{Binder, FLOAT, INT, read_finite};
use crate::error::{refuse, require};
use crate::format::power_of_two_from;
use crate::nvfp4::{BLOCK, Qdq, Quantizer, UNIT_AMAX, require_amax};
use crate::params::require_finite;
use crate::probe::Probe;
use crate::{
    Addition, Approximation, Confusion, DType, Element, Expected, Fault, Op, Output, Result, Rule,
    Scope, Tensor, Work,
};

pub struct KvCacheWrite;

impl Op for KvCacheWrite {
    const NAME: &str = "kv_cache_write";
    const INPUTS: &[&str] = &[
        "k",
        "v",
        "slot_mapping",
        "k_cache",
        "v_cache",
        "block_table",
        "seq_lens_k",
        "cu_seqlens_q",
        "k_descale",
        "v_descale",
    ];
    const OUTPUTS: &[&str] = &["k_cache", "v_cache", "k_descale", "v_descale"];
    const ADDITIONS: &[Addition] = &[DESCALES, KV_FORMAT];
    const CONFUSIONS: &[Confusion] = CONFUSIONS;
    const APPROXIMATIONS: &[Approximation] = &[];
    const PROBE: Option<Probe> = None;

    type Params = Params;
    type Problem<'a> = Problem<'a>;

    fn expect(problem: &Problem, _: &Scope) -> Result<Vec<Expected>> {
        match problem.sides.each_ref().map(|side| side.descale) {
            [Some(k), Some(v)] => descaled::expect(problem, [k, v]),
            _ => problem.sides.iter().map(|side| problem.written(side)).collect(),
        }
    }

    fn outputs(problem: &Problem) -> Vec<Output> {
        let caches = problem.sides.iter().map(|side| (side.cache_name, side.cache));
        let descales =
            problem.sides.iter().flat_map(|side| side.descale).map(|own| (own.name, own.tensor));
        let axes: &[&str] = match problem.pages.layout {
            KvLayout::Nhd => &["page", "offset", "head", "channel"],
            KvLayout::Hnd => &["page", "head", "offset", "channel"],
        };
        let output = |(name, tensor): (&'static str, Tensor)| Output {
            in_place: true,
            axes,
            ..Output::exact(name, tensor.dtype(), tensor.shape())
        };
        caches.chain(descales).map(output).collect()
    }

    fn work(problem: &Problem) -> Work {
        let slots = problem.pages.count * problem.pages.size;
        Work::MEMORY_ONLY.using(Self::OUTPUTS, problem.writes.len(), slots)
    }

    fn bind<'a>(settings: Params, binder: &mut Binder<'a, '_>) -> Result<Problem<'a>> {
        let k = binder.required("k", FLOAT, &["T", "Hkv", "Dk"])?;
        let v = binder.required("v", FLOAT, &["T", "Hkv", "Dv"])?;
        let slot_mapping = binder.required("slot_mapping", INT, &["T"])?;
        let (pages, k_cache, v_cache) =
            Pages::bind(binder, settings.kv_layout, settings.kv_format)?;
        binder.width("Dk").and(binder.width("Dv"))?;

        let side =
            |name: &str, cache_name, new, cache: Tensor<'a>, scale: f64, qdq: Qdq, amax: f64| {
                require_finite(&format!("{name}_scale"), scale)?;
                require_amax(&format!("{name}_amax"), amax)?;
                let scale = (cache.dtype().size() == 1).then_some(scale as f32);
                require!(
                    scale != Some(0.0),
                    "`{name}_scale` is 0 in f32, and values are divided by it"
                );
                require!(
                    qdq == Qdq::None || scale.is_none(),
                    "`{name}_qdq` needs a float cache, not {}",
                    cache.dtype()
                );
                let amax = (qdq == Qdq::Nvfp4).then_some(amax);
                Ok(Side { cache_name, new, cache, scale, amax, descale: None })
            };
        let mut sides = [
            side("k", "k_cache", k, k_cache, settings.k_scale, settings.k_qdq, settings.k_amax)?,
            side("v", "v_cache", v, v_cache, settings.v_scale, settings.v_qdq, settings.v_amax)?,
        ];
        descaled::bind(binder, &mut sides)?;
        Descale::lay_out(
            &mut sides[1].descale,
            settings.v_descale_layout,
            settings.kv_format,
            Some(pages),
        )?;
        let finished_blocks = match settings.v_qdq {
            Qdq::Nvfp4 => finished_blocks(binder, pages)?,
            Qdq::None => Vec::new(),
        };
        Ok(Problem {
            settings,
            pages,
            slot_mapping,
            writes: writes(slot_mapping, pages)?,
            finished_blocks,
            sides,
        })
    }

    fn params(problem: &Problem) -> Params {
        problem.settings.clone()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    /// The axes inside a page: token, head, dim or head, token, dim.
    pub kv_layout: KvLayout,
    /// With `nvfp4`, each byte of the caches holds two E2M1 codes, and the descales are their block scales.
    pub kv_format: KvFormat,
    /// The order of V's block scales within a page.
    pub v_descale_layout: DescaleLayout,
    /// An FP8 or NVFP4 cache stores K divided by this.
    pub k_scale: f64,
    /// An FP8 or NVFP4 cache stores V divided by this.
    pub v_scale: f64,
    /// Quantizes and dequantizes the new K in the cache.
    pub k_qdq: Qdq,
    /// Quantizes and dequantizes each block of V that the write completes.
    pub v_qdq: Qdq,
    /// The magnitude that sets the global scale of K.
    pub k_amax: f64,
    /// The magnitude that sets the global scale of V.
    pub v_amax: f64,
    /// The kernel's division by a scale is approximate, so a near tie may round to either FP8 code.
    pub approximate_division: bool,
}

impl Default for Params {
    fn default() -> Self {
        Self {
            kv_layout: KvLayout::Nhd,
            kv_format: KvFormat::Plain,
            v_descale_layout: DescaleLayout::Linear,
            k_scale: 1.0,
            v_scale: 1.0,
            k_qdq: Qdq::None,
            v_qdq: Qdq::None,
            k_amax: UNIT_AMAX.into(),
            v_amax: UNIT_AMAX.into(),
            approximate_division: false,
        }
    }
}

pub struct Problem<'a> {
    pub settings: Params,
    pub pages: Pages,
    pub slot_mapping: Tensor<'a>,
    /// Each token that is written, and its slot.
    pub writes: Vec<(usize, usize)>,
    /// With `v_qdq`: the slots of each V block that this write completes.
    pub finished_blocks: Vec<Vec<usize>>,
    /// K, then V.
    pub sides: [Side<'a>; 2],
}

pub struct Side<'a> {
    pub cache_name: &'static str,
    pub new: Tensor<'a>,
    pub cache: Tensor<'a>,
    /// The divisor, if the cache is FP8 or NVFP4.
    pub scale: Option<f32>,
    /// The amax, if it is quantized on writing.
    pub amax: Option<f64>,
    /// The scales that are written with each token. K and V both have them, or neither.
    pub descale: Option<Descale<'a>>,
}

impl<'a> Problem<'a> {
    /// The slots of one cache that the call changes.
    fn written(&self, side: &Side) -> Result<Expected> {
        let heads = self.pages.heads;
        let width = side.new.view.width();
        let dtype = side.cache.dtype();
        let mut slots: BTreeMap<usize, Array2<f64>> = BTreeMap::new();
        // Every way to divide by a power of two is exact.
        let inexact_scale = side.scale.filter(|scale| {
            self.settings.approximate_division && power_of_two_from(scale.abs()) != scale.abs()
        });
        let mut quotients = BTreeMap::new();
        for &(token, slot) in &self.writes {
            let mut written = Array2::zeros((heads, width));
            for (head, row) in
                written.rows_mut().into_iter().flat_map(|row| row.into_slice()).enumerate()
            {
                let start = (token * heads + head) * width;
                match side.amax {
                    Some(_) => read_finite(&side.cache_name[..1], side.new, start, row)?,
                    None => side.new.read(start, row),
                }
            }
            if let Some(scale) = inexact_scale {
                quotients.insert(slot, &written / f64::from(scale));
            }
            let largest = dtype.largest();
            let scaled = |x: f64| {
                side.scale.map_or(x, |scale| f64::from(x as f32 / scale).clamp(-largest, largest))
            };
            slots.insert(slot, written.mapv_into(|x| dtype.round(scaled(x))));
        }
        match (side.amax.map(Quantizer::modelopt), side.cache_name) {
            (None, _) => {}
            (Some(quantizer), "k_cache") => {
                slots.values_mut().for_each(|k| quantizer.apply_along(1, k, dtype))
            }
            (Some(quantizer), _) => self.quantize_values(side, quantizer, &mut slots)?,
        }

        let order: Vec<usize> = slots.keys().copied().collect();
        let start = |row: usize| self.pages.row(order[row / heads], row % heads) * width;
        let rule = if side.amax.is_some() { Rule::Values } else { Rule::Exact };
        let mut expected =
            Expected::new(side.cache_name, rule, (order.len() * heads, width), start)?;
        expected
            .flat_mut()
            .iter_mut()
            .zip(slots.values().flatten())
            .for_each(|(e, x)| *e = Element::exact(*x));
        Ok(match inexact_scale {
            Some(_) => with_free_ties(expected, quotients.into_values().flatten().collect(), dtype),
            None => expected,
        })
    }

    /// A finished block may take in older keys, which then change too.
    fn quantize_values(
        &self,
        side: &Side,
        quantizer: Quantizer,
        slots: &mut BTreeMap<usize, Array2<f64>>,
    ) -> Result<()> {
        let heads = self.pages.heads;
        let width = side.new.view.width();
        for block in &self.finished_blocks {
            let mut values = Array2::zeros((BLOCK, heads * width));
            for (slot, row) in
                block.iter().zip(values.rows_mut().into_iter().flat_map(|row| row.into_slice()))
            {
                match slots.get(slot) {
                    Some(written) => {
                        row.iter_mut().zip(written).for_each(|(x, written)| *x = *written)
                    }
                    None => row.chunks_mut(width).enumerate().try_for_each(|(head, older)| {
                        read_finite(
                            "v_cache",
                            side.cache,
                            self.pages.row(*slot, head) * width,
                            older,
                        )
                    })?,
                }
            }
            quantizer.apply_along(0, &mut values, side.cache.dtype());
            for (slot, row) in block.iter().zip(values.rows()) {
                slots.insert(
                    *slot,
                    Array2::from_shape_fn((heads, width), |(head, dim)| row[head * width + dim]),
                );
            }
        }
        Ok(())
    }
}

/// Accepts each code that an approximate division could give. `quotients` are the exact ones.
fn with_free_ties(expected: Expected, quotients: Vec<f64>, dtype: DType) -> Expected {
    let largest = dtype.largest();
    let code = move |quotient: f64| dtype.round(quotient.clamp(-largest, largest));
    expected.judged_by(move |row, got, _| {
        let due = &quotients[row * got.len()..];
        let is_near = |at: &usize| {
            [1.0 - DIVISION_ERROR, 1.0 + DIVISION_ERROR].into_iter().any(|factor| {
                let near = Element::exact(code(due[*at] * factor));
                Rule::Exact.error(dtype, got[*at], &near) == 0.0
            })
        };
        let column = (0..got.len()).find(|at| !is_near(at))?;
        let what = format!("holds {}; expected {}", got[column], code(due[column]));
        Some(Fault { column, what })
    })
}

fn finished_blocks(binder: &mut Binder, pool: Pages) -> Result<Vec<Vec<usize>>> {
    // Rows past the last offset are padding.
    let offsets = binder.required("cu_seqlens_q", INT, &["B+1"])?.to_vec();
    let live = offsets.last().map_or(0, |end| *end as usize).min(binder.size("T"));
    let new = binder.sequences("cu_seqlens_q", live)?;
    let mut blocks = Vec::new();
    for (b, (new, table)) in new.iter().zip(pool.tables(binder, new.len())?).enumerate() {
        let keys = table.keys;
        let added = new.len();
        require!(
            added <= keys,
            "`seq_lens_k`[{b}] is {keys}, but the sequence gets {added} new tokens"
        );
        let slots = |block: usize| {
            (block * BLOCK..(block + 1) * BLOCK).map(|key| pool.slot(&table.pages, key)).collect()
        };
        blocks.extend(((keys - added) / BLOCK..keys / BLOCK).map(slots));
    }
    Ok(blocks)
}

fn writes(slot_mapping: Tensor, pages: Pages) -> Result<Vec<(usize, usize)>> {
    let slots = pages.count * pages.size;
    let mut writes = Vec::new();
    let mut writers = HashMap::new();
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

const CONFUSIONS: &[Confusion] = &[
    Confusion::new("fp8-scales-ignored", "does not divide by k_scale and v_scale", |call| {
        call.ignore_scales(&["k_scale", "v_scale"])
    }),
    Confusion::new(
        "approximate-division",
        "divides approximately, which moves ties (if it may, fix `approximate_division` to true)",
        |call| call.set("approximate_division", true),
    ),
    OTHER_DESCALE_LAYOUT,
    Confusion::computed(
        "nibbles-swapped",
        "puts the first channel in the high four bits of a byte",
        descaled::nibbles_swapped,
    ),
];
