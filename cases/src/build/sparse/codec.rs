//! Inputs of `mla_cache_encode` and `mla_cache_decode`.

use anyhow::{Context, Result};
use kernproof_reference::mla::{Page, RowLayout};
use kernproof_reference::ops::sparse::cache::DecodeSettings;
use kernproof_reference::{DType, Format};

use super::Scene;
use crate::design::rounding_edges;
use crate::random::Random;
use crate::settings::Design;

fn page(scene: &Scene) -> Result<Page> {
    let settings: DecodeSettings = scene.settings.of("mla_cache_decode")?;
    Ok(Page::new(
        settings.format.context("parameter `format` is missing")?,
        "page_size",
        settings.page_size,
    )?)
}

pub fn rows(scene: &mut Scene) -> Result<Vec<&'static str>> {
    let (settings, layout) = (scene.settings, page(scene)?.format.layout());
    let (tokens, mut edges) =
        (scene.packing(|lengths| lengths.q)?.tokens(), rounding_edges(layout.code));
    edges.retain(|x| f64::from(x.abs()) <= layout.code.largest());
    let largest = settings.dtype.largest();
    Ok(vec![scene.generate(
        "rows",
        settings.dtype,
        &[tokens, layout.width],
        |random, _, row| {
            magnitudes(&layout, random, row);
            if settings.design == Design::Edges {
                for (at, group) in row[..layout.coded].chunks_mut(layout.group).enumerate() {
                    on_edges(layout.code, &edges, random.named("edges").at(at), group);
                }
            }
            row.iter_mut().for_each(|x| *x = (*x * settings.magnitude).clamp(-largest, largest));
        },
    )?])
}

pub fn cache(scene: &mut Scene) -> Result<Vec<&'static str>> {
    let (settings, page) = (scene.settings, page(scene)?);
    let (layout, rule, [codes, ..]) =
        (page.format.layout(), page.format.scale_rule(None)?, page.planes());
    let padded = settings.params.get("pad_page") != Some(&false.into());
    let shape =
        [scene.packing(|lengths| lengths.q)?.tokens().div_ceil(page.size), page.bytes(padded)];
    Ok(vec![scene.generate("cache", DType::U8, &shape, |random, _, values| {
        let (mut bytes, mut x) = (vec![0xA5; values.len()], vec![0.0; layout.width]);
        for row in 0..page.size {
            magnitudes(&layout, random.at(row), &mut x);
            page.encode(rule, &x, (&mut bytes, row));
            if settings.design == Design::Edges {
                // Every byte, NaN included.
                let codes =
                    bytes[codes.start + row * codes.pitch..][..layout.code_bytes()].iter_mut();
                codes.enumerate().for_each(|(at, code)| *code = (at + 131 * row) as u8);
            }
        }
        DType::U8.decode(&bytes, values, |byte| byte);
    })?])
}

/// Normal values, whose size differs by up to eight decades from group to group.
fn magnitudes(layout: &RowLayout, random: Random, row: &mut [f64]) {
    for (at, group) in row.chunks_mut(layout.group).enumerate() {
        random.at(at).fill(libm::exp10(8.0 * random.uniform(at) - 5.5), group);
    }
}

/// A group of zeros, or one whose scale is a power of two and whose values lie on and beside ties.
fn on_edges(code: Format, edges: &[f32], random: Random, group: &mut [f64]) {
    let scale = libm::exp2(random.named("scale").below(0, 28) as f64 - 22.0);
    match random.named("kind").below(0, 6) {
        0 => group
            .iter_mut()
            .enumerate()
            .for_each(|(at, x)| *x = if at % 3 == 0 { -0.0 } else { 0.0 }),
        // The largest value lies just past a power of two's reach.
        1 => group[0] = code.largest() * scale * (1.0 + 1.0 / 128.0),
        _ => {
            group
                .iter_mut()
                .enumerate()
                .for_each(|(at, x)| *x = f64::from(edges[random.below(at, edges.len())]) * scale);
            group[random.named("largest").below(0, group.len())] = code.largest() * scale;
        }
    }
}
