//! Inputs of `attention`.

use anyhow::Result;
use kernproof_reference::DType;

use super::cache::Side;
use super::{Scene, descale, unused_values};

use crate::settings::Sinks;

pub fn inputs(scene: &mut Scene) -> Result<Vec<&'static str>> {
    let (settings, designer) = (scene.settings, scene.designer);
    let queries = scene.packing(|lengths| lengths.q)?;
    let (tokens, heads) = (queries.tokens(), settings.q_heads);

    let (q_type, q_scale) = (settings.q_dtype.unwrap_or(settings.dtype), scene.attention.q_scale);
    let q =
        scene.generate("q", q_type, &[tokens, heads, settings.head_size], |_, row, values| {
            designer.query(queries.place(row, heads), values);
            descale(values, q_scale, q_type);
        })?;
    let mut names = vec![q, scene.offsets("cu_seqlens_q", &queries)?];
    names.extend(if settings.page_size.is_some() { paged(scene)? } else { packed(scene)? });

    if settings.sinks != Sinks::None {
        let shape = if settings.sinks == Sinks::PerHead { &[heads][..] } else { &[tokens, heads] };
        let level = designer.sink_level();
        names.push(scene.generate("sinks", DType::F32, shape, |random, _, row| {
            random.fill(1.0, row);
            row.iter_mut().for_each(|sink| *sink += level);
        })?);
    }
    if settings.alibi {
        names.push(scene.generate("alibi_slopes", DType::F32, &[heads], |_, _, slopes| {
            for (head, slope) in slopes.iter_mut().enumerate() {
                *slope = libm::exp2(-8.0 * (head + 1) as f64 / heads as f64);
            }
        })?);
    }
    if settings.rel_extent > 0 {
        let shape = [tokens, heads, settings.rel_extent];
        names.push(scene.generate(
            "rel_logits",
            settings.dtype,
            &shape,
            |random, row, logits| {
                random.fill(1.0, logits);
                if settings.evicted {
                    // No key is farther back than position 0.
                    let reach = (designer.position(queries.place(row, heads)) + 1)
                        .clamp(0, logits.len() as i64);
                    unused_values(settings.unused, random, &mut logits[reach as usize..]);
                }
            },
        )?);
    }
    Ok(names)
}

fn packed(scene: &mut Scene) -> Result<Vec<&'static str>> {
    let (settings, keys) = (scene.settings, scene.packing(|lengths| lengths.k)?);
    if !scene.tensors.contains_key("k") {
        let [k, v] = Side::both(scene);
        let plan = |side: &Side, variety| {
            scene.plan(side.dtype, &[keys.tokens(), settings.kv_heads, side.width], variety)
        };
        let plans = [plan(&k, 0)?, plan(&v, 1)?];
        let views = scene.place_sides("", plans, None)?;
        for (side, view) in [k, v].iter().zip(views) {
            scene.memory.write_rows(&view, view.rows(), |row, values| {
                side.stored(keys.place(row, settings.kv_heads), values);
                row
            });
        }
    }
    Ok(vec!["k", "v", scene.offsets("cu_seqlens_k", &keys)?])
}

fn paged(scene: &mut Scene) -> Result<Vec<&'static str>> {
    scene.cache(|lengths| lengths.k)?;
    Ok([["k_cache", "v_cache"], scene.page_tables()?].concat())
}
