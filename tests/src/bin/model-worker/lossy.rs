//! The model's quantizers and N:M, with their faults.

use kernproof_reference::nvfp4::Qdq;
use kernproof_reference::ops::attention::{PQdq, Problem};
use kernproof_reference::{DType, Format};

use super::Model;

/// One block by the `modelopt` recipe.
fn nvfp4(block: &mut [f32], amax: f64, dtype: DType) {
    let global = amax as f32 / 2688.0;
    let largest = block.iter().fold(0.0, |largest, x| x.abs().max(largest));
    let scale = DType::E4M3.round((largest / (6.0 * global)).min(448.0).into()) as f32 * global;
    for x in block {
        let code =
            Format::E2M1.encode((*x / scale).into()).map_or(0.0, |code| Format::E2M1.decode(code));
        *x = dtype.round((code as f32 * scale).into()) as f32;
    }
}

pub fn quantize_row(row: &mut [f32], qdq: Qdq, amax: f64, dtype: DType) {
    row.chunks_mut(16).filter(|_| qdq == Qdq::Nvfp4).for_each(|block| nvfp4(block, amax, dtype));
}

/// The values of one head, by key.
pub fn quantize_values(model: &Model, problem: &Problem, v: &mut [Vec<f32>]) {
    let (settings, dtype) = (&problem.settings, problem.v.dtype());
    if settings.v_qdq != Qdq::Nvfp4 {
        return;
    }
    if model.has("v-along-channels") {
        return v
            .iter_mut()
            .for_each(|row| quantize_row(row, settings.v_qdq, settings.v_amax, dtype));
    }
    for channel in 0..problem.v_head_size {
        let mut column: Vec<f32> = v.iter().map(|row| row[channel]).collect();
        quantize_row(&mut column, settings.v_qdq, settings.v_amax, dtype);
        v.iter_mut().zip(column).for_each(|(row, x)| row[channel] = x);
    }
}

/// `scores` are the visible keys of a row at `position`.
pub fn sparsify(
    model: &Model,
    problem: &Problem,
    queries: usize,
    position: i64,
    scores: &mut Vec<(usize, f32)>,
) {
    let settings = &problem.settings;
    if settings.sparsity_n == 0 || (queries == 1 && !model.has("sparse-decode")) {
        return;
    }
    let by_magnitude = model.has("sparse-by-magnitude");
    let rank = |score: f32| if by_magnitude { score.abs() } else { score };
    let groups = scores.chunk_by(|a, b| a.0 / settings.sparsity_m == b.0 / settings.sparsity_m);
    let kept = groups.flat_map(|group| {
        group.iter().copied().filter(move |&(key, score)| {
            let wins_ties = |other: usize| settings.sparsity_m == 4 && other < key;
            let beats = |other: &&(usize, f32)| {
                rank(other.1) > rank(score) || (other.1 == score && wins_ties(other.0))
            };
            key < settings.dense_sink_tokens
                || (0..settings.dense_recent_tokens as i64).contains(&(position - key as i64))
                || group.iter().filter(beats).count() < settings.sparsity_n
        })
    });
    *scores = kept.collect();
}

/// Each key's weight relative to exp(`top`), quantized against the running maximum of one split.
pub fn quantized_weights(
    model: &Model,
    problem: &Problem,
    scores: &[(usize, f32)],
    top: f32,
    total: f32,
) -> Vec<f32> {
    let (settings, mut running, mut weights) = (&problem.settings, f32::NEG_INFINITY, Vec::new());
    for tile in scores.chunk_by(|a, b| a.0 / settings.kv_tile == b.0 / settings.kv_tile) {
        running = tile.iter().fold(running, |top, score| top.max(score.1));
        let base = if model.has("p-after-normalising") { top + total.ln() } else { running };
        for block in tile.chunk_by(|a, b| a.0 / 16 == b.0 / 16) {
            let mut p: Vec<f32> = block.iter().map(|score| model.exp(score.1 - base)).collect();
            if settings.p_qdq == PQdq::Fp8 {
                let unit = settings.p_amax as f32 / 448.0;
                p.iter_mut().for_each(|p| {
                    *p = DType::E4M3.round((*p / unit).min(448.0).into()) as f32 * unit
                });
            } else {
                p.iter_mut().for_each(|p| *p = problem.v.dtype().round((*p).into()) as f32);
                nvfp4(&mut p, settings.p_amax, DType::F32);
            }
            weights.extend(p.into_iter().map(|p| p * model.exp(base - top)));
        }
    }
    weights
}
