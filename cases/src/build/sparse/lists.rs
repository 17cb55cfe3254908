//! Lists of keys with dead entries among them, and the inputs of `index_to_slot` and `kpool_expand`.

use anyhow::Result;
use kernproof_reference::ops::sparse::slots;

use super::latent::sample;
use super::{DEFAULT_PAGE_SIZE, Row, Scene};
use crate::random::Random;
use crate::settings::Lists;

#[derive(Clone, Copy)]
pub(super) enum Entry {
    Key(usize),
    Negative(i32),
    /// So far past the last valid entry.
    Past(usize),
    /// Valid, and not to be used: the first slot belongs to no sequence.
    Unused,
}

impl Entry {
    pub fn key(&self) -> Option<usize> {
        if let Self::Key(key) = self { Some(*key) } else { None }
    }

    /// Valid entries are below `limit`.
    pub fn value(&self, limit: usize, of_key: impl Fn(usize) -> usize) -> f64 {
        match *self {
            Self::Key(key) => of_key(key) as f64,
            Self::Negative(value) => value.into(),
            Self::Past(beyond) => (limit + beyond).min(i32::MAX as usize) as f64,
            Self::Unused => 0.0,
        }
    }
}

/// A row of `width` entries, and its length. `keys` gives at most so many live ones.
pub(super) fn arrange(
    style: Lists,
    row: usize,
    width: usize,
    random: Random,
    keys: impl Fn(usize) -> Vec<usize>,
) -> (Vec<Entry>, f64) {
    let count = match (style, row % 5) {
        (Lists::Packed, _) | (Lists::Counted, 1) => width,
        (_, 4) => 0,
        (_, 3) => 1,
        _ => (width / 4 + random.below(0, width / 2 + 1)).max(1),
    };
    let keys = keys(count);
    let (live, dead) = (keys.len(), width - keys.len());
    let places: Vec<usize> = match (style, row % 5) {
        (Lists::Packed | Lists::Counted, _) => (0..live).collect(),
        // Whole tiles are dead: the first ones, or some in the middle.
        (Lists::Gaps, 0 | 3) => (dead..width).collect(),
        (Lists::Gaps, 2) => (0..live / 2).chain(live / 2 + dead..width).collect(),
        _ => {
            let mut places = sample(random.named("places"), width, live);
            places.sort_unstable();
            places
        }
    };
    let filler = |at: usize| match (style, random.named("dead").below(at, 6)) {
        (Lists::Counted, _) => Entry::Unused,
        (Lists::Wild, 0) => Entry::Negative([-2, i32::MIN][at % 2]),
        (Lists::Wild, 1) => Entry::Past([0, 5, 1 << 31][at % 3]),
        (Lists::Wild, 2) if live > 0 && at.is_multiple_of(16) => Entry::Key(keys[at % live]),
        _ => Entry::Negative(-1),
    };
    let mut entries: Vec<Entry> = (0..width).map(filler).collect();
    places.into_iter().zip(&keys).for_each(|(place, key)| entries[place] = Entry::Key(*key));
    let length = match (style, row % 3) {
        (Lists::Wild, 0 | 1) => (width + 9 * (1 - row % 3)) as f64,
        (Lists::Wild, _) => -3.0,
        _ => live as f64,
    };
    (entries, length)
}

pub fn positions(scene: &mut Scene) -> Result<Vec<&'static str>> {
    let (settings, rows) = (scene.settings, scene.rows()?);
    let (ratio, width) = (settings.ratio()?, settings.required("k")?);
    let mut names = tables(scene, &rows, ratio)?;
    let limit =
        scene.tensors["page_table"].width() * settings.page_size.unwrap_or(DEFAULT_PAGE_SIZE);
    names.push(scene.generate(
        "indices",
        settings.index_dtype,
        &[rows.len(), width],
        |random, at, values| {
            let keys = |count| sample(random.named("keys"), rows[at].length / ratio, count);
            let entries = arrange(settings.lists, at, width, random, keys).0;
            values
                .iter_mut()
                .zip(entries)
                .for_each(|(x, entry)| *x = entry.value(limit, |key| key));
        },
    )?);
    Ok(names)
}

pub fn pools(scene: &mut Scene) -> Result<Vec<&'static str>> {
    let (settings, rows) = (scene.settings, scene.rows()?);
    let pool = settings.required("pool")?;
    let width = settings.required("topk")? / pool;
    let mut names =
        if settings.page_size.is_some() { tables(scene, &rows, 1)? } else { Vec::new() };
    names.push(scene.per_row("seq_lens", &rows, |row| row.length as f64)?);
    names.push(scene.generate(
        "pool_ids",
        settings.index_dtype,
        &[rows.len(), width],
        |random, at, values| {
            let finished = rows[at].length / pool;
            // Counted ids fill their share of the row, since the sequence's length counts them.
            let count = |count| if settings.lists == Lists::Counted { width } else { count };
            let entries = arrange(settings.lists, at, width, random, |most| {
                sample(random.named("ids"), finished, count(most))
            })
            .0;
            values
                .iter_mut()
                .zip(entries)
                .for_each(|(x, entry)| *x = entry.value(finished, |id| id));
        },
    )?);
    Ok(names)
}

fn tables(scene: &mut Scene, rows: &[Row], ratio: usize) -> Result<Vec<&'static str>> {
    let mapping: slots::Settings = scene.settings.of("index_to_slot")?;
    let size = mapping.page_size.unwrap_or(DEFAULT_PAGE_SIZE);
    let fresh = || {
        scene.shuffled_pages(
            "page_table",
            &scene.pooled_lengths(ratio),
            size,
            mapping.page_stride.unwrap_or(size),
        )
    };
    let paging = scene.paging.clone().unwrap_or_else(fresh);
    scene.request_tables(&paging, rows, mapping.num_pages)
}
