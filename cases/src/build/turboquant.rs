//! Inputs of the TurboQuant operations.

use anyhow::{Result, ensure};
use kernproof_reference::ops::turboquant::encode;
use kernproof_reference::turboquant::{KeyFormat, Slot};
use kernproof_reference::{DType, Format, POISON, View};

use super::Scene;
use crate::design::{Designer, Place, STALE_SPREAD, rounding_edges};
use crate::paging::Paging;
use crate::random::Random;
use crate::settings::{Design, Lengths, Settings, Unused};

impl Settings {
    /// The slots of the case, and the tokens in a page.
    pub(crate) fn turboquant(&self) -> Result<(Slot, usize)> {
        let settings: encode::Settings = self.of("turboquant_encode")?;
        Ok((
            Slot::new(settings.preset, settings.key_fp8_format, self.head_size)?,
            self.count("block_size")?.unwrap_or(settings.block_size),
        ))
    }
}

/// The key and the value of one head of a token, before they are rounded to any type.
pub(crate) fn key_and_value(designer: &Designer, place: Place, width: usize) -> [Vec<f64>; 2] {
    let (mut key, mut value) = (vec![0.0; width], vec![0.0; width]);
    designer.key(place, &mut key);
    designer.value(place, &mut value);
    [key, value]
}

/// Zero, constant and one-hot rows, ties of both kinds of code, and sizes at the ends of f16.
fn on_edges(random: Random, edges: &[f32], is_key: bool, top: usize, row: &mut [f64]) {
    let (width, draw) = (row.len(), random.named("draw"));
    match random.named("kind").below(0, 8) {
        0 => row.fill(0.0),
        1 => row.fill(draw.normal(0)),
        2 => row
            .iter_mut()
            .enumerate()
            .for_each(|(at, x)| *x = if at == draw.below(0, width) { -3.0 } else { 0.0 }),
        3 => random.fill(2e-5, row),
        4 => random.fill(300.0, row),
        _ if is_key => row
            .iter_mut()
            .enumerate()
            .for_each(|(at, x)| *x = edges[draw.below(at, edges.len())].into()),
        _ => {
            // The step is a power of two, and half of the values lie between two codes.
            let step = libm::exp2(draw.below(width, 8) as f64 - 5.0);
            row.iter_mut()
                .enumerate()
                .for_each(|(at, x)| *x = (draw.below(at, 2 * top + 1) as f64 / 2.0 - 4.0) * step);
            (row[0], row[width - 1]) = (-4.0 * step, (top as f64 - 4.0) * step);
        }
    }
}

pub fn encode(scene: &mut Scene) -> Result<Vec<&'static str>> {
    let (settings, lengths, designer) = (scene.settings, scene.lengths, scene.designer);
    let fits = lengths.iter().all(|lengths| lengths.q <= lengths.k);
    ensure!(fits, "`batch` has a sequence with more new tokens (`q`) than keys (`k`)");
    let ((slot, _), new, heads) =
        (settings.turboquant()?, scene.packing(|lengths| lengths.q)?, settings.kv_heads);
    let place = |row: usize, heads: usize| {
        let place = new.place(row, heads);
        Place {
            token: place.token + lengths[place.sequence].k - lengths[place.sequence].q,
            ..place
        }
    };
    let unit = if slot.key_format == KeyFormat::E4b15 { 1.0 / 256.0 } else { 1.0 };
    let edges = Vec::from_iter(
        rounding_edges(Format::E4M3Fn).into_iter().filter(|x| x.abs() < 1e4).map(|x| x * unit),
    );
    let mut names = Vec::new();
    for (side, name) in ["key", "value"].into_iter().enumerate() {
        names.push(scene.generate(
            name,
            settings.dtype,
            &[new.tokens(), heads, slot.width],
            |random, row, values| match settings.design {
                Design::Edges => {
                    on_edges(random, &edges, side == 0, (1 << slot.preset.bits().1) - 1, values)
                }
                _ => {
                    values.copy_from_slice(
                        &key_and_value(designer, place(row, heads), slot.width)[side],
                    )
                }
            },
        )?);
    }
    // A case that names no block size has no cache.
    if settings.count("block_size")?.is_some() {
        let holes = scene.random.named("holes");
        let paging = scene.turboquant_cache(|lengths| lengths.k - lengths.q)?;
        let slot =
            |token: usize| match (settings.holes && holes.below(token, 4) == 0, place(token, 1)) {
                (true, _) => -1.0,
                (false, place) => paging.slot(place.sequence, place.token) as f64,
            };
        let slots: Vec<f64> = (0..new.tokens()).map(slot).collect();
        names.extend(["cache", scene.indices("slot_mapping", &[slots.len()], &slots)?]);
    }
    Ok(names)
}

pub fn decode(scene: &mut Scene) -> Result<Vec<&'static str>> {
    let (settings, (slot, _)) = (scene.settings, scene.settings.turboquant()?);
    let (shape, at) = (
        [scene.packing(|lengths| lengths.q)?.tokens(), settings.kv_heads, slot.bytes()],
        slot.offsets(),
    );
    Ok(vec![scene.generate("slots", DType::U8, &shape, |random, row, values| {
        let (mut bytes, mut x) = (vec![0; values.len()], vec![0.0; 2 * slot.width]);
        random.fill(libm::exp10(4.0 * random.named("size").uniform(0) - 3.0), &mut x);
        slot.encode(&x[..slot.width], &x[slot.width..], &mut bytes);
        if settings.design == Design::Edges {
            // Every byte in every place, but for the NaNs of E4M3.
            for byte in (0..at.norm).chain(at.values..at.scale) {
                let code = (byte + 37 * row) as u8;
                bytes[byte] = if code & 0x7F == 0x7F && byte < at.norm { code - 1 } else { code };
            }
        }
        DType::U8.decode(&bytes, values, |byte| byte);
    })?])
}

/// Each query token is a request of its own.
pub fn attention(scene: &mut Scene) -> Result<Vec<&'static str>> {
    let (settings, designer, rows) = (scene.settings, scene.designer, scene.rows()?);
    let (heads, unused_entry) = (settings.q_heads, scene.unused_entry());
    let (table, columns) =
        scene.turboquant_cache(|lengths| lengths.k.max(1))?.table(unused_entry)?;
    Ok(vec![
        "cache",
        scene.generate(
            "query",
            settings.dtype,
            &[rows.len(), heads, settings.head_size],
            |_, at, values| {
                let row = rows[at / heads];
                designer.query(
                    Place { sequence: row.sequence, token: row.token, head: at % heads },
                    values,
                );
            },
        )?,
        scene.generate(
            "block_table",
            settings.index_dtype,
            &[rows.len(), columns],
            |_, at, blocks| {
                blocks.copy_from_slice(&table[rows[at].sequence * columns..][..columns]);
            },
        )?,
        // The operation has no empty requests, so a padding row has one key.
        scene.per_row("seq_lens", &rows, |row| row.length.max(1) as f64)?,
    ])
}

impl Scene<'_> {
    /// Adds `cache` with the first `cached` keys of each sequence, unless it exists.
    fn turboquant_cache(&mut self, cached: impl Fn(&Lengths) -> usize + Sync) -> Result<&Paging> {
        let paging = match self.paging.take() {
            Some(paging) if self.tensors.contains_key("cache") => paging,
            _ => {
                ensure!(
                    self.settings.decode_steps == 0,
                    "a TurboQuant cache has no `decode_steps`"
                );
                let (slot, block_size) = self.settings.turboquant()?;
                let stride =
                    block_size * self.settings.kv_heads * slot.bytes() + self.settings.page_padding;
                let lengths = Vec::from_iter(
                    self.lengths.iter().map(|lengths| Lengths { k: lengths.k.max(1), ..*lengths }),
                );
                let paging = self.shuffled_pages("cache", &lengths, block_size, stride);
                let view = self
                    .plan(DType::U8, &[paging.pool_pages(), stride], 0)?
                    .place(&mut self.memory, Some(&paging.resident))?;
                self.fill_turboquant(&view, &paging, cached)?;
                self.tensors.insert("cache".to_owned(), view);
                paging
            }
        };
        Ok(self.paging.insert(paging))
    }

    /// Fills the pages of `paging`. Padding holds what unused slots do: other slots, or NaN.
    pub(super) fn fill_turboquant(
        &mut self,
        cache: &View,
        paging: &Paging,
        cached: impl Fn(&Lengths) -> usize + Sync,
    ) -> Result<()> {
        let (settings, lengths, designer, stale) =
            (self.settings, self.lengths, self.designer, self.random.named("stale"));
        let (slot, heads) = (settings.turboquant()?.0, settings.kv_heads);
        let stale_slot = |number: usize| {
            let (mut bytes, mut key, mut value) =
                (vec![POISON; slot.bytes()], vec![0.0; slot.width], vec![0.0; slot.width]);
            if settings.unused == Unused::Stale {
                designer.stale_key(stale.at(number), &mut key);
                stale.at(number).named("value").fill(STALE_SPREAD, &mut value);
                slot.encode(&key, &value, &mut bytes);
            }
            bytes
        };
        // A page may be a megabyte of padding, so a few unused slots take turns.
        let stale_slots = Vec::from_iter((0..61).map(stale_slot));
        self.memory.write_rows(cache, paging.pages.len(), |at, bytes: &mut [u8]| {
            let page = paging.pages[at];
            for (number, bytes) in bytes.chunks_mut(slot.bytes()).enumerate() {
                bytes.copy_from_slice(
                    &stale_slots[(at + number) % stale_slots.len()][..bytes.len()],
                );
                let owner = page.owner.filter(|_| number < paging.page_size * heads);
                let place = owner.map(|(sequence, first)| Place {
                    sequence,
                    token: first + number / heads,
                    head: number % heads,
                });
                if let Some(place) =
                    place.filter(|place| place.token < cached(&lengths[place.sequence]))
                {
                    let [key, value] = key_and_value(designer, place, slot.width);
                    slot.encode(&key, &value, bytes);
                }
            }
            page.id
        });
        Ok(())
    }
}
