//! Quantized and sparse attention.

use anyhow::Result;
use kernproof_reference::nvfp4::{Qdq, UNIT_AMAX};
use kernproof_reference::ops::attention::{PQdq, Problem};

use super::tiling::{Phase, Tiling};
use super::{Args, NO_LIMIT, hopper_prefill, launch};
use crate::cuda::ops::{Launch, Planner, amax, int};
use crate::unsupported;

/// One launch for every sequence, on the schedule of the call if the result depends on it.
pub fn plan(
    planner: &mut Planner,
    problem: &Problem,
    head_sizes: (usize, usize),
    common: Args,
) -> Result<Vec<Launch>> {
    let settings = &problem.settings;
    let target = planner.target;
    let (keys, splits) =
        if settings.follows_schedule() { (settings.kv_tile, settings.kv_splits) } else { (32, 1) };
    let Some(tiling) = Tiling::choose(head_sizes, Phase::Lossy(keys), target) else {
        unsupported!(
            "`kv_tile` {keys}: the lossy kernels have 32 up to head size 512, and 128 up to 128"
        );
    };
    let (group, block_rows) =
        if settings.skips() { (1, settings.q_tile) } else { (problem.group(), tiling.rows()) };
    if block_rows > tiling.rows() {
        unsupported!("`q_tile` {block_rows} needs more shared memory than {} has", target.name());
    }
    let finds_amax = settings.q_qdq == Qdq::Nvfp4 && settings.q_amax.is_none();
    let q_shape = [problem.tokens, problem.q_heads, problem.head_size];
    let search = finds_amax.then(|| amax::launch(planner, common.q, q_shape)).transpose()?;

    let global =
        |qdq: Qdq, amax: f64| if qdq == Qdq::Nvfp4 { amax as f32 / UNIT_AMAX } else { 0.0 };
    let p_global = match settings.p_qdq {
        PQdq::None => 0.0,
        PQdq::Nvfp4 => global(Qdq::Nvfp4, settings.p_amax),
        PQdq::Fp8 => settings.p_amax as f32 / 448.0,
    };
    let max_queries =
        problem.sequences.iter().map(|sequence| sequence.queries.len()).max().unwrap_or(0);
    let args = Args {
        kv_heads: int(problem.q_heads / group)?,
        group: int(group)?,
        kv_repeat: int(problem.group() / group)?,
        block_rows: int(block_rows)?,
        min_queries: 1,
        max_queries: int(max_queries)?,
        row_blocks: int((int(max_queries * group)? as usize).div_ceil(block_rows))?,
        splits: int(splits)?,
        v_scale: common.v_scale * if p_global > 0.0 { p_global } else { 1.0 },
        q_global: global(settings.q_qdq, settings.q_amax.unwrap_or(0.0)),
        k_global: global(settings.k_qdq, settings.k_amax),
        v_global: global(settings.v_qdq, settings.v_amax),
        p_global,
        p_is_fp8: (settings.p_qdq == PQdq::Fp8).into(),
        q_amax: search.as_ref().map_or(0, |search| search.1),
        v_cache_quantized: settings.v_cache_quantized.into(),
        sparsity_n: int(settings.sparsity_n)?,
        sparsity_m: int(settings.sparsity_m)?,
        dense_sink_tokens: settings.dense_sink_tokens.min(NO_LIMIT as usize) as i32,
        dense_recent_tokens: settings.dense_recent_tokens.min(NO_LIMIT as usize) as i32,
        log2_skip_threshold: settings.skip_softmax_threshold.log2() as f32,
        ..common
    };
    if let Some(launches) = hopper_prefill::plan_lossy(planner, problem, head_sizes, args)? {
        return Ok(launches);
    }
    Ok(search
        .map(|search| search.0)
        .into_iter()
        .chain(launch(planner, problem, &tiling, args)?)
        .collect())
}
