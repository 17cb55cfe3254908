//! Inputs of `indexer_logits`, `indexer_logits_paged`, `indexer_topk` and `kpool_select`.

use anyhow::Result;
use kernproof_reference::DType;
use kernproof_reference::mla::{CacheFormat, Page};

use super::{DEFAULT_PAGE_SIZE, Row, Scene};
use crate::build::unused_values;
use crate::design::Place;
use crate::random::Random;
use crate::settings::{Design, Unused};

/// FP8 operands are stored times this, and so use the upper part of their range.
const FP8_GAIN: f64 = 48.0;
/// With tied scores, there are only so many different keys.
const PROTOTYPES: usize = 5;

/// The keys of a design. Each is a direction and a length.
#[derive(Clone, Copy)]
struct Keys {
    design: Design,
    random: Random,
}

impl Keys {
    fn new(scene: &Scene) -> Self {
        Self { design: scene.settings.design, random: scene.random.named("keys") }
    }

    /// Fills in a key's direction times `gain`, and returns its length.
    fn key(&self, place: Place, gain: f64, row: &mut [f64]) -> f64 {
        let own = self.random.at(place.sequence).at(place.token);
        let (random, length) = match self.design {
            Design::Tied => (self.random.at(own.below(0, PROTOTYPES)), 1.0),
            Design::Close => (self.random, 1.0 + own.below(0, 1 << 14) as f64 / (1 << 18) as f64),
            _ => (own, libm::exp(0.3 * own.named("length").normal(0))),
        };
        direction(self.design, random, gain, row);
        length
    }
}

fn direction(design: Design, random: Random, gain: f64, row: &mut [f64]) {
    random.fill(gain, row);
    if design == Design::Flat {
        // Products of one sign show an accumulator that truncates.
        row.iter_mut().for_each(|x| *x = x.abs());
    }
}

fn gain(dtype: DType) -> f64 {
    if dtype.is_fp8() { FP8_GAIN } else { 1.0 }
}

/// Adds `q` and `weights`. The weights have both signs, or are all negative.
fn queries(scene: &mut Scene, rows: &[Row], dtype: DType) -> Result<Vec<&'static str>> {
    let (design, heads, width) =
        (scene.settings.design, scene.settings.index_heads, scene.settings.index_head_size);
    let q = scene.generate("q", dtype, &[rows.len(), heads, width], |random, _, row| {
        direction(design, random, gain(dtype), row)
    })?;
    let weights =
        scene.generate("weights", DType::F32, &[rows.len(), heads], |random, _, row| {
            random.fill(1.0 / gain(dtype) / libm::sqrt((heads * width) as f64), row);
            match design {
                Design::Negative => row.iter_mut().for_each(|weight| *weight = -weight.abs()),
                Design::Flat | Design::Close => {
                    row.iter_mut().for_each(|weight| *weight = weight.abs())
                }
                _ => {}
            }
        })?;
    Ok(vec![q, weights])
}

pub fn contiguous(scene: &mut Scene) -> Result<Vec<&'static str>> {
    let (settings, rows, keys) = (scene.settings, scene.rows()?, Keys::new(scene));
    let (dtype, width, ratio) =
        (settings.indexer_dtype, settings.index_head_size, settings.ratio()?);
    let mut names = queries(scene, &rows, dtype)?;
    let packing = scene.packing(|lengths| lengths.k / ratio)?;
    let is_unused = |place: Place| place.token >= scene.live[place.sequence] / ratio;
    let places = Vec::from_iter(
        (0..packing.tokens())
            .map(|key| packing.place(key, 1))
            .map(|place| (place, is_unused(place))),
    );
    names.push(scene.generate(
        "k",
        dtype,
        &[places.len(), width],
        |random, key, row| match places[key] {
            (_, true) => unused_values(settings.unused, random, row),
            (place, false) if dtype.is_fp8() => _ = keys.key(place, FP8_GAIN, row),
            (place, false) => {
                let length = keys.key(place, 1.0, row);
                row.iter_mut().for_each(|x| *x *= length);
            }
        },
    )?);
    if dtype.is_fp8() {
        names.push(scene.generate("k_scale", DType::F32, &[places.len()], |_, _, scales| {
            scales
                .iter_mut()
                .zip(&places)
                .for_each(|(scale, key)| *scale = keys.key(key.0, 1.0, &mut []) / FP8_GAIN);
        })?);
    }
    if scene.lengths.len() > 1 {
        names.push(scene.per_row("k_start", &rows, |row| packing.offsets[row.sequence] as f64)?);
    }
    names.push(scene.per_row("k_end", &rows, |row| {
        (packing.offsets[row.sequence] + row.length / ratio) as f64
    })?);
    Ok(names)
}

pub fn paged(scene: &mut Scene) -> Result<Vec<&'static str>> {
    let (settings, rows, keys, live) =
        (scene.settings, scene.rows()?, Keys::new(scene), scene.live);
    let page = Page::new(
        CacheFormat::IndexFp8,
        "page_size",
        settings.page_size.unwrap_or(DEFAULT_PAGE_SIZE),
    )?;
    let ratio = settings.ratio()?;
    let mut names = queries(scene, &rows, settings.indexer_dtype)?;
    let paging = scene
        .paging
        .clone()
        .unwrap_or_else(|| scene.latent_pages("cache", &scene.pooled_lengths(ratio), Some(page)));
    if !scene.tensors.contains_key("cache") {
        let stale = scene.random.named("cache");
        let cache = scene.packed_cache(&paging, page, |slot, place, row| {
            match place.filter(|place| place.token < live[place.sequence] / ratio) {
                Some(place) => {
                    let length = keys.key(place, 1.0, row);
                    row.iter_mut().for_each(|x| *x *= length);
                }
                None if settings.unused == Unused::Nan => return false,
                None => unused_values(Unused::Stale, stale.at(slot), row),
            }
            true
        })?;
        scene.tensors.insert("cache".to_owned(), cache);
    }
    names.extend(scene.request_tables(&paging, &rows, Some(paging.pool_pages()))?);
    names.extend(["cache", scene.per_row("lengths", &rows, |row| (row.length / ratio) as f64)?]);
    Ok(names)
}

/// All rows are queries of one sequence.
pub fn pooled(scene: &mut Scene) -> Result<Vec<&'static str>> {
    let (settings, rows, keys) = (scene.settings, scene.rows()?, Keys::new(scene));
    let (pool, width) = (settings.required("pool")?, settings.index_head_size);
    let shape = [scene.lengths.iter().map(|lengths| lengths.k).max().unwrap_or(0), width];
    let mut names = queries(scene, &rows, settings.dtype)?;
    // Tied pools have equal tokens.
    let place = |token: usize| Place {
        sequence: 0,
        token: if keys.design == Design::Tied { token / pool } else { token },
        head: 0,
    };
    names.extend([
        scene.generate("k", settings.dtype, &shape, |_, token, row| {
            _ = keys.key(place(token), 1.0, row)
        })?,
        scene.noise("gates", &shape, 2.0 * settings.spread)?,
        scene.noise("bias", &[pool, width], 1.0)?,
        scene.per_row("seq_lens", &rows, |row| row.length as f64)?,
    ]);
    Ok(names)
}
