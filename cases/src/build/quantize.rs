//! Inputs of `nvfp4_qdq` and `nm_sparsify`: one tensor of [tokens, heads, head size].

use anyhow::Result;
use kernproof_reference::Format;
use kernproof_reference::nvfp4::{BLOCK, UNIT_AMAX};

use super::Scene;
use crate::design::rounding_edges;
use crate::settings::Design;

fn shape(scene: &Scene) -> Result<[usize; 3]> {
    Ok([
        scene.packing(|lengths| lengths.q)?.tokens(),
        scene.settings.kv_heads,
        scene.settings.head_size,
    ])
}

/// With `edges`, each block's scale and codes lie on or beside a rounding boundary, and there are
/// zero, tiny and saturating blocks.
pub fn nvfp4_inputs(scene: &mut Scene) -> Result<Vec<&'static str>> {
    let (shape, settings) = (shape(scene)?, scene.settings);
    if settings.design == Design::Normal {
        return Ok(vec![scene.noise("x", &shape, settings.spread)?]);
    }
    let amax = settings.params.get("global_amax").and_then(|amax| amax.as_f64());
    let global = f64::from(amax.map_or(1.0, |amax| amax as f32 / UNIT_AMAX));
    let below = |format: Format, limit: f32| -> Vec<f64> {
        rounding_edges(format).into_iter().filter(|x| x.abs() <= limit).map(f64::from).collect()
    };
    let (scales, codes) = (
        below(Format::E4M3Fn, if amax.is_some() { 896.0 } else { 448.0 }),
        below(Format::E2M1, 6.0),
    );
    Ok(vec![scene.generate("x", settings.dtype, &shape, |random, _, row| {
        for (at, block) in row.chunks_mut(BLOCK).enumerate() {
            let random = random.at(at);
            let choices = [0.0, 2_f64.powi(-10), 2_f64.powi(-12), 448.0];
            let scale = *choices
                .get(random.below(BLOCK, 32))
                .unwrap_or(&scales[random.below(BLOCK + 1, scales.len())]);
            for (index, x) in block.iter_mut().enumerate() {
                *x = codes[random.below(index, codes.len())] * scale * global;
            }
            block[random.below(BLOCK + 2, block.len())] = 6.0 * scale * global;
        }
    })?])
}

/// With `edges`, a few values recur, so that most groups have ties.
pub fn nm_inputs(scene: &mut Scene) -> Result<Vec<&'static str>> {
    const FEW: [f64; 8] = [f64::NEG_INFINITY, -2.0, -1.0, -0.0, 0.0, 1.0, 2.0, f64::INFINITY];
    let (shape, settings) = (shape(scene)?, scene.settings);
    Ok(vec![scene.generate(
        "x",
        settings.dtype,
        &shape,
        |random, _, row| match settings.design {
            Design::Edges => {
                row.iter_mut().enumerate().for_each(|(at, x)| *x = FEW[random.below(at, FEW.len())])
            }
            _ => random.fill(settings.spread, row),
        },
    )?])
}
