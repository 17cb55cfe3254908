//! Inputs of `topk`. Unpaged sequences lie side by side in each row; paged ones all start at column 0.

use anyhow::Result;
use kernproof_reference::DType;

use super::{Row, Scene};
use crate::random::Random;
use crate::settings::{Design, Settings, Unused};

pub fn inputs(scene: &mut Scene) -> Result<Vec<&'static str>> {
    let (settings, rows) = (scene.settings, scene.rows()?);
    let (ratio, k) = (settings.ratio()?, settings.required("k")?);
    let packing = scene.packing(|lengths| lengths.k / ratio)?;
    let side_by_side = settings.page_size.is_none() && scene.lengths.len() > 1;
    let longest = scene.lengths.iter().map(|lengths| lengths.k / ratio).max().unwrap_or(0);
    let columns = if side_by_side { packing.tokens() } else { longest };
    let start = |row: &Row| if side_by_side { packing.offsets[row.sequence] } else { 0 };

    let dtype = settings.q_dtype.unwrap_or(DType::F32);
    let mut names =
        vec![scene.generate("logits", dtype, &[rows.len(), columns], |random, at, logits| {
            // Outside its range, a row holds what would win.
            logits.fill(if settings.unused == Unused::Nan { f64::NAN } else { dtype.largest() });
            let scores = &mut logits[start(&rows[at])..][..rows[at].length / ratio];
            design(settings, k, random, scores);
            scores.iter_mut().for_each(|x| *x = x.max(-dtype.largest()).min(dtype.largest()));
            let holes = scores
                .iter_mut()
                .enumerate()
                .filter(|(at, _)| settings.holes && random.named("holes").below(*at, 3) == 0);
            holes.for_each(|(_, x)| *x = f64::NEG_INFINITY);
        })?];
    if side_by_side {
        names.push(scene.per_row("k_start", &rows, |row| start(row) as f64)?);
    }
    names.push(scene.per_row("k_end", &rows, |row| (start(row) + row.length / ratio) as f64)?);
    Ok(names)
}

fn design(settings: &Settings, k: usize, random: Random, scores: &mut [f64]) {
    let (count, draw) = (scores.len(), random.named("draw"));
    random.fill(settings.spread, scores);
    for (at, x) in scores.iter_mut().enumerate() {
        *x = match settings.design {
            Design::Negative => -1.0 - x.abs(),
            // Fewer than k lie above a crowd of zeros of both signs.
            Design::Tied if draw.below(at, count) < k / 2 => x.abs().ceil(),
            Design::Tied => [0.0, -0.0, 0.0, -1.0][draw.below(at, 64) % 4],
            // They differ in their last bits, and the best come last.
            Design::Close => 1.0 + at as f64 * f64::from(f32::EPSILON),
            Design::Edges => *x * libm::exp2(draw.below(at, 250) as f64 - 125.0),
            // The best lie at the ends of the range, and on both sides of each edge of a tile.
            Design::Ladder if at + 1 == count || (at + 1) % 1024 < 2 => {
                8.0 * settings.spread + x.abs()
            }
            _ => *x,
        };
    }
}
