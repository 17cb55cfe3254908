//! Inputs of `inkling_qkv_prep`: each sequence continues from position `k - q`.

use anyhow::{Result, ensure};

use super::{Scene, unused_values};
use crate::settings::Settings;

pub fn inputs(scene: &mut Scene) -> Result<Vec<&'static str>> {
    let Settings {
        q_heads,
        kv_heads,
        head_size,
        rel_rank,
        rel_extent,
        conv_width,
        dtype,
        unused,
        ..
    } = *scene.settings;
    ensure!(rel_extent > 0, "inkling_qkv_prep needs a `rel_extent`");
    let queries = scene.packing(|lengths| lengths.q)?;
    let (tokens, channels, history) = (queries.tokens(), kv_heads * head_size, conv_width - 1);
    let starts: Vec<f64> = scene.lengths.iter().map(|l| l.k.saturating_sub(l.q) as f64).collect();

    let spread = scene.settings.spread;
    let mut names = vec![
        scene.noise("q", &[tokens, q_heads, head_size], spread)?,
        scene.noise("k", &[tokens, kv_heads, head_size], spread)?,
        scene.noise("v", &[tokens, kv_heads, head_size], spread)?,
        scene.noise("r", &[tokens, q_heads, rel_rank], 1.0)?,
        scene.noise("k_conv_weight", &[channels, conv_width], 0.4)?,
        scene.noise("v_conv_weight", &[channels, conv_width], 0.4)?,
        scene.noise("rel_proj", &[rel_rank, rel_extent], (rel_rank as f64).sqrt().recip())?,
        scene.offsets("cu_seqlens_q", &queries)?,
        scene.indices("start_pos", &[starts.len()], &starts)?,
    ];
    // Weights this large give scores of order 1 under Inkling's scale of 1 / head size.
    let gain = (head_size as f64).sqrt().sqrt();
    for name in ["q_norm_weight", "k_norm_weight"] {
        names.push(scene.generate(name, dtype, &[head_size], |random, _, weights| {
            random.fill(gain / 4.0, weights);
            weights.iter_mut().for_each(|weight| *weight += gain);
        })?);
    }
    for name in ["k_conv_state", "v_conv_state"] {
        names.push(scene.generate(
            name,
            dtype,
            &[starts.len(), history, channels],
            |random, row, state| {
                let before_position_0 = starts[row / history] < (history - row % history) as f64;
                if before_position_0 {
                    unused_values(unused, random, state)
                } else {
                    random.fill(spread, state)
                }
            },
        )?);
    }
    Ok(names)
}
