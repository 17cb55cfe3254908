//! Inputs of `sparse_attention`. With a window, the first list is that window and the second one
//! holds pooled rows. Otherwise the one list is a sample of the earlier tokens.

use anyhow::{Result, ensure};
use kernproof_reference::DType;
use kernproof_reference::mla::Page;
use kernproof_reference::ops::sparse::attention::Settings;
use rayon::prelude::*;

use super::latent::sample;
use super::lists::{Entry, arrange};
use super::{Row, Scene};
use crate::design::{Designer, Place};
use crate::random::Random;
use crate::settings::{Lengths, Lists, Sinks};

const MAX_ENTRIES: usize = 1 << 26;

/// One cache, and what each row takes from it.
struct Source<'a> {
    /// The cache, the indices and the lengths.
    names: [&'static str; 3],
    page: Option<Page>,
    lengths: &'a [Lengths],
    designer: &'a Designer<'a>,
    ratio: usize,
    width: usize,
    /// The newest keys in order, not a sample.
    is_window: bool,
}

pub fn inputs(scene: &mut Scene) -> Result<Vec<&'static str>> {
    let (settings, designer, rows) = (scene.settings, scene.designer, scene.rows()?);
    let (heads, [page, extra_page]) =
        (settings.q_heads, settings.of::<Settings>("sparse_attention")?.pages()?);
    for format in [page, extra_page].into_iter().flatten().map(|page| page.format) {
        let (width, given) = (format.layout().width, settings.head_size);
        ensure!(
            width == given,
            "rows of {format} have {width} channels, but `head_size` is {given}"
        );
    }
    let shape = [rows.len(), heads, settings.head_size];
    let mut names = vec![scene.generate(
        "q",
        settings.q_dtype.unwrap_or(settings.dtype),
        &shape,
        |_, at, values| {
            let Row { sequence, token, .. } = rows[at / heads];
            designer.query(Place { sequence, token, head: at % heads }, values);
        },
    )?];

    let window =
        usize::try_from(scene.attention.window_left).ok().map(|left| left.saturating_add(1));
    let width = match (window, settings.count("pool")?) {
        (Some(window), _) => window,
        (None, Some(pool)) => settings.required("topk")? + pool - 1,
        (None, None) => settings.required("k")?,
    };
    let (lengths, is_window) = (scene.lengths, window.is_some());
    let tokens = Source {
        names: ["kv", "indices", "lengths"],
        page,
        lengths,
        designer,
        ratio: 1,
        width,
        is_window,
    };
    names.extend(tokens.add(scene, &rows)?);

    if let (Some(_), Some(ratio)) = (window, settings.count("ratio")?) {
        let (lengths, unmasked) = (&scene.pooled_lengths(ratio), &Default::default());
        let designer = &Designer::new(settings, unmasked, lengths, scene.random.named("pooled"));
        let (chosen, all) =
            (settings.count("k")?, lengths.iter().map(|lengths| lengths.k).max().unwrap_or(0));
        let (width, is_window) =
            (chosen.unwrap_or(all.max(1).next_multiple_of(64)), chosen.is_none());
        let own = ["extra_kv", "extra_indices", "extra_lengths"];
        names.extend(
            Source { names: own, page: extra_page, lengths, designer, ratio, width, is_window }
                .add(scene, &rows)?,
        );
    }

    if settings.sinks != Sinks::None {
        let level = designer.sink_level();
        names.push(scene.generate("sink", DType::F32, &[heads], |random, _, sinks| {
            for (head, sink) in sinks.iter_mut().enumerate() {
                *sink = match (settings.lists, head) {
                    (Lists::Wild, 1) => f64::INFINITY,
                    (Lists::Wild, 2) => f64::NEG_INFINITY,
                    _ => level + random.normal(head),
                };
            }
        })?);
    }
    Ok(names)
}

impl Source<'_> {
    /// Generates what a layer's earlier steps have not left.
    fn add(&self, scene: &mut Scene, rows: &[Row]) -> Result<Vec<&'static str>> {
        let ([cache, indices, lengths], style) = (self.names, scene.settings.lists);
        if !scene.tensors.contains_key(indices) {
            ensure!(
                rows.len().saturating_mul(self.width) <= MAX_ENTRIES,
                "`{indices}` is past the limit of 2^26 entries"
            );
            let is_given = scene.tensors.contains_key(cache);
            let given = scene.paging.clone().filter(|_| is_given);
            let paging =
                given.unwrap_or_else(|| scene.latent_pages(cache, self.lengths, self.page));
            let random = scene.random.named(indices);
            let list = |(at, row): (usize, &Row)| {
                arrange(style, at, self.width, random.at(at), |count| {
                    self.keys(row, count, random.at(at).named("keys"))
                })
            };
            let lists: Vec<(Vec<Entry>, f64)> = rows.par_iter().enumerate().map(list).collect();

            if !is_given {
                let mut named = Vec::from_iter(self.lengths.iter().map(|of| vec![false; of.k]));
                for (row, list) in rows.iter().zip(&lists) {
                    let keys = list.0.iter().filter_map(Entry::key);
                    keys.for_each(|key| named[row.sequence][key] = true);
                }
                let is_named = |place: Place| named[place.sequence].get(place.token) == Some(&true);
                scene.latent_cache(cache, (&paging, self.page), self.designer, is_named)?;
            }
            let slots = paging.pool_pages() * paging.page_size;
            scene.generate(
                indices,
                scene.settings.index_dtype,
                &[rows.len(), self.width],
                |_, at, values| {
                    let entries = values.iter_mut().zip(&lists[at].0);
                    entries.for_each(|(x, entry)| {
                        *x = entry.value(slots, |key| paging.slot(rows[at].sequence, key))
                    });
                },
            )?;
            if matches!(style, Lists::Counted | Lists::Wild) {
                scene.indices(
                    lengths,
                    &[rows.len()],
                    &Vec::from_iter(lists.iter().map(|list| list.1)),
                )?;
            }
        }
        Ok(self.names.into_iter().filter(|name| scene.tensors.contains_key(*name)).collect())
    }

    /// At most `count` keys. A sample has the rungs of a ladder at its ends and at the edges of tiles.
    fn keys(&self, row: &Row, count: usize, random: Random) -> Vec<usize> {
        let visible = row.length / self.ratio;
        if self.is_window {
            return Vec::from_iter(visible.saturating_sub(count)..visible);
        }
        let mut keys = sample(random, visible, count);
        let (last, rungs) = (keys.len().saturating_sub(1), self.designer.rungs(row.sequence));
        for (place, rung) in
            [last, 0, 63, 64, last / 64 * 64, 31, 1024, last / 2].into_iter().zip(rungs)
        {
            match keys.iter().position(|key| key == rung) {
                Some(at) if place < keys.len() => keys.swap(at, place),
                None if place < keys.len() && *rung < visible => keys[place] = *rung,
                _ => {}
            }
        }
        keys
    }
}
