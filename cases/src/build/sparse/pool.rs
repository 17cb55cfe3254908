//! Inputs of `softmax_pool`: all the query tokens of the batch, as one sequence.

use anyhow::{Result, ensure};
use kernproof_reference::call::Call;
use kernproof_reference::ops::sparse::pool::Settings;
use kernproof_reference::{DType, Params, View};

use super::Scene;
use crate::build::unused_values;
use crate::settings::Design;

const ROPE_THETA: f64 = 160_000.0;
const MAX_PIECES: usize = 4096;

pub fn inputs(scene: &mut Scene) -> Result<Vec<&'static str>> {
    let (settings, pooling) = (scene.settings, scene.settings.of::<Settings>("softmax_pool")?);
    let (tokens, ratio, width) =
        (scene.packing(|lengths| lengths.q)?.tokens(), pooling.ratio()?, settings.head_size);
    let shape = [tokens, width * pooling.span()];
    let mut names = vec![scene.noise("values", &shape, settings.spread.min(1.0))?];
    // A group of one token has nothing to weigh.
    if ratio * pooling.span() > 1 {
        let level = if settings.design == Design::Sunk { -settings.depth } else { 0.0 };
        names.push(scene.generate("gates", settings.dtype, &shape, |random, _, gates| {
            random.fill(2.0 * settings.spread, gates);
            gates.iter_mut().for_each(|gate| *gate += level);
        })?);
    }
    if settings.pool_bias {
        names.push(scene.noise("bias", &[ratio, shape[1]], 1.0)?);
    }
    if settings.pool_norm {
        names.push(scene.generate(
            "norm_weight",
            settings.dtype,
            &[width],
            |random, _, weights| {
                weights
                    .iter_mut()
                    .enumerate()
                    .for_each(|(at, weight)| *weight = 1.0 + 0.2 * random.normal(at));
            },
        )?);
    }
    let pairs = settings.rope_pairs.min(width / 2);
    for (name, function) in [("rope_cos", libm::cos as fn(f64) -> f64), ("rope_sin", libm::sin)] {
        let angles = |_, group: usize, row: &mut [f64]| {
            let frequency = |pair: usize| libm::pow(ROPE_THETA, -(pair as f64) / pairs as f64);
            row.iter_mut()
                .enumerate()
                .for_each(|(pair, x)| *x = function((group * ratio) as f64 * frequency(pair)));
        };
        names.extend(
            (pairs > 0)
                .then(|| scene.generate(name, DType::F32, &[tokens / ratio, pairs], angles))
                .transpose()?,
        );
    }
    Ok(names)
}

/// The same tokens in pieces of 1 to `longest`, with the state that the kernel itself carries.
pub fn streamed(scene: &mut Scene, longest: usize) -> Result<Vec<Call>> {
    let (settings, mut whole) = (scene.settings, scene.inputs("softmax_pool")?);
    let pooling: Settings = settings.of("softmax_pool")?;
    let (ratio, tokens, channels) =
        (pooling.ratio()?, whole["values"].shape[0], whole["values"].width());
    for (stream, state) in [("values", "state_values"), ("gates", "state_gates")] {
        if whole.contains_key(stream) {
            let stale = |random, _, row: &mut [f64]| unused_values(settings.unused, random, row);
            scene.generate(state, settings.dtype, &[ratio * pooling.span(), channels], stale)?;
            whole.insert(state.to_owned(), scene.tensors[state].clone());
        }
    }

    let (mut calls, mut start) = (Vec::new(), 0);
    while start < tokens {
        ensure!(calls.len() < MAX_PIECES, "`stream` makes more than {MAX_PIECES} pieces");
        let end = tokens.min(start + 1 + scene.random.named("cuts").below(start, longest));
        let mut piece = whole.clone();
        for (name, view) in &mut piece {
            match name.as_str() {
                "values" | "gates" => *view = rows_of(view, start..end),
                "rope_cos" | "rope_sin" => *view = rows_of(view, start / ratio..end / ratio),
                _ => {}
            }
        }
        calls.push(scene.call(
            "softmax_pool",
            piece,
            Some(&Params::from_iter([("start_pos".into(), start.into())])),
        )?);
        start = end;
    }
    Ok(calls)
}

pub(super) fn rows_of(matrix: &View, rows: std::ops::Range<usize>) -> View {
    let mut view = matrix.clone();
    view.offset += rows.start * view.strides[0] * view.dtype.size();
    view.shape[0] = rows.len();
    view
}
