//! Inputs of `merge_attention_states`.

use anyhow::Result;
use kernproof_reference::DType;

use super::{Scene, unused_values};
use crate::settings::Design;

pub fn inputs(scene: &mut Scene) -> Result<Vec<&'static str>> {
    let settings = scene.settings;
    let (tokens, heads) = (scene.packing(|lengths| lengths.q)?.tokens(), settings.q_heads);
    let holes = scene.random.named("holes");
    // A third of the parts, and every part of each eleventh row.
    let is_empty = |at: usize| {
        settings.holes && (holes.below(at, 3) == 0 || (at % (tokens * heads)).is_multiple_of(11))
    };
    let level = if settings.design == Design::Sunk { -settings.depth } else { 0.0 };

    let shape = [settings.parts, tokens, heads, settings.v_head_size()];
    let outs =
        scene.generate("outs", settings.dtype, &shape, |random, row, values| {
            match is_empty(row) {
                true => unused_values(settings.unused, random, values),
                false => random.fill(1.0, values),
            }
        })?;
    let lses = scene.generate("lses", DType::F32, &shape[..3], |random, row, lses| {
        for (head, lse) in lses.iter_mut().enumerate() {
            let noise = 2.0 * settings.spread * random.normal(head);
            *lse = if is_empty(row * heads + head) {
                f64::INFINITY.copysign(noise)
            } else {
                level + noise
            };
        }
    })?;
    Ok(vec![outs, lses])
}
