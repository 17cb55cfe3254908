//! Inputs of `kv_cache_write`: the last `q` keys of each sequence are new.

use anyhow::{Result, ensure};
use kernproof_reference::Format;
use kernproof_reference::nvfp4::Qdq;

use super::Scene;
use super::cache::Side;
use crate::design::rounding_edges;
use crate::settings::Design;

pub fn inputs(scene: &mut Scene) -> Result<Vec<&'static str>> {
    let (settings, lengths) = (scene.settings, scene.lengths);
    ensure!(!settings.v_in_k, "kv_cache_write cannot write a V that is a view of K");
    let fits = lengths.iter().all(|lengths| lengths.q <= lengths.k);
    ensure!(fits, "`batch` has a sequence with more new tokens (`q`) than keys (`k`)");
    let (new, heads) = (scene.packing(|lengths| lengths.q)?, settings.kv_heads);
    let first_new = |sequence: usize| lengths[sequence].k - lengths[sequence].q;

    for side in Side::both(scene) {
        let edges = (settings.design == Design::Edges)
            .then(|| rounding_edges(side.dtype.format().unwrap_or(Format::BF16)));
        scene.generate(
            side.name,
            settings.dtype,
            &[new.tokens(), heads, side.width],
            |random, row, values| {
                let mut place = new.place(row, heads);
                place.token += first_new(place.sequence);
                match &edges {
                    None => side.real(place, values),
                    Some(edges) => values.iter_mut().enumerate().for_each(|(at, x)| {
                        *x = f64::from(edges[random.below(at, edges.len())]) * side.scale;
                    }),
                }
            },
        )?;
    }

    let holes = scene.random.named("holes");
    let paging = scene.cache(|lengths| lengths.k - lengths.q)?;
    let slot = |token: usize| {
        let place = new.place(token, 1);
        match settings.holes && holes.below(token, 4) == 0 {
            true => -1.0,
            false => paging.slot(place.sequence, first_new(place.sequence) + place.token) as f64,
        }
    };
    let slots: Vec<f64> = (0..new.tokens()).map(slot).collect();
    let mut names = vec![
        "k",
        "v",
        "k_cache",
        "v_cache",
        scene.indices("slot_mapping", &[slots.len()], &slots)?,
    ];
    if scene.attention.v_qdq == Qdq::Nvfp4 {
        names.extend(scene.page_tables()?);
        names.push(scene.offsets("cu_seqlens_q", &new)?);
    }
    Ok(names)
}
