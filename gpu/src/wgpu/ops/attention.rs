//! `attention`. Operands that are quantized or have descales are made first, as copies.

use std::ops::Range;

use anyhow::Result;
use kernproof_reference::nvfp4::{BLOCK, Qdq};
use kernproof_reference::ops::attention::{
    Align, Attention, MaskKeys, PQdq, Params, Problem, Sequence,
};
use kernproof_reference::ops::descales::{Descale, DescaleLayout};
use kernproof_reference::{DType, Op};

use super::cache_write::{self, KeySpan};
use super::flash::{self, Batch, Block, Flash};
use super::{ITEM_WORK, Implementation, Planner, quantize, shader_precision};
use crate::unsupported;
use crate::wgpu::args::{MAX_COUNT, Tensor, Value, args};

/// The loop turns that N:M and the schedule add to a tile.
const LOSSY_TURNS: usize = 1200;

pub const ATTENTION: Implementation =
    Implementation { op: Attention::NAME, plan, precision: shader_precision };

fn plan(planner: &mut Planner) -> Result<()> {
    let problem = &planner.problem::<Attention>()?;
    let settings = &problem.settings;
    let changes_weights = settings.follows_schedule() || settings.sparsity_n > 0;
    let other_turns = if changes_weights { LOSSY_TURNS } else { 0 };
    let flash = Flash {
        q: queries(planner, problem),
        p_type: match settings.p_qdq {
            PQdq::None => problem.out_type(),
            PQdq::Nvfp4 if !problem.v.dtype().is_fp8() => problem.v.dtype(),
            _ => DType::F32,
        },
        group: problem.group(),
        v_head_size: problem.v_head_size,
        split_keys: flash::split_keys(problem.head_size, problem.v_head_size, other_turns),
    };
    let k = keys(planner, problem);
    let v = values(planner, problem);
    let (left, right) = reach(settings);
    let dense = args! {
        k, v, left, right,
        alibi_slopes: planner.input("alibi_slopes"),
        rel_logits: planner.input("rel_logits"),
        rel_extent: problem.rel_logits.map(|logits| logits.view.width()),
        scale: problem.scale * settings.q_scale * settings.k_scale,
        softcap: settings.softcap,
        inverse_softcap: (settings.softcap > 0.0).then(|| settings.softcap.recip()),
        is_top_left: settings.causal_align == Align::TopLeft,
        mask: planner.input("mask").map(Tensor::repeating),
        mask_readers: problem.mask.map(|mask| mask.readers),
        mask_rows: settings.mask_block[0],
        mask_keys: settings.mask_block[1],
        mask_is_newest: settings.mask_keys == MaskKeys::Newest,
        spans: planner.input("spans"),
        span_count: planner.input("spans").map(|spans| spans.shape[1]),
        span_reach: limited(settings.window_right),
        chunk_size: settings.chunk_size.min(MAX_COUNT),
    };
    let by_token = |sinks: Tensor| if sinks.shape.len() == 1 { sinks.repeated(0) } else { sinks };
    let results = args! {
        sinks: planner.input("sinks").map(by_token),
        out: planner.output("out")?,
        lse: planner.output("lse")?,
        v_scale: settings.v_scale,
        lse_factor: settings.lse_base.ln().recip(),
        lse_includes_sink: true,
        empty_lse: f32::NEG_INFINITY,
    };
    if changes_weights {
        return attend_lossily(planner, problem, &flash, dense, results);
    }
    flash.attend(
        planner,
        "attention",
        &blocks(problem, 0..problem.tokens),
        args! { dense },
        results,
    );
    Ok(())
}

/// How many keys are visible before and after a row's position.
fn reach(settings: &Params) -> (usize, usize) {
    (
        limited(settings.window_left),
        if settings.causal { 0 } else { limited(settings.window_right) },
    )
}

fn limited(window: i64) -> usize {
    usize::try_from(window).map_or(MAX_COUNT, |size| size.min(MAX_COUNT))
}

/// The blocks of rows for the tokens in `slab`.
fn blocks(problem: &Problem, slab: Range<usize>) -> Vec<Block> {
    let (left, right) = reach(&problem.settings);
    let group = problem.group();
    let of_sequence = |(sequence, Sequence { queries, keys, spans, .. }): (usize, &Sequence)| {
        let longest_span = spans.iter().map(|span| span.end - span.start).max().unwrap_or(0);
        let ahead =
            (right as i64).max(longest_span.min(limited(problem.settings.window_right) as i64));
        let tokens = queries.clone();
        let keys = *keys;
        let shift = match problem.settings.causal_align {
            Align::BottomRight => keys as i64 - tokens.len() as i64,
            Align::TopLeft => 0,
        };
        let row = |token: usize| (token.clamp(tokens.start, tokens.end) - tokens.start) * group;
        flash::row_blocks(problem.kv_heads, row(slab.start)..row(slab.end)).map(
            move |(kv_head, rows)| {
                let key = |row: usize, offset: i64| {
                    ((row / group) as i64 + shift + offset).clamp(0, keys as i64) as usize
                };
                let seen = key(rows.start, -(left as i64))..key(rows.end - 1, ahead + 1);
                let visible = if seen.is_empty() { 0..0 } else { seen };
                Block { sequence, tokens: tokens.clone(), keys, kv_head, rows, visible }
            },
        )
    };
    problem.sequences.iter().enumerate().flat_map(of_sequence).collect()
}

fn queries(planner: &mut Planner, problem: &Problem) -> Tensor {
    let q = planner.tensor(problem.q);
    if let Some(descale) = problem.descales[0] {
        let starts = planner.input("cu_seqlens_q");
        let operand = [q, planner.tensor(descale.tensor)].map(|rows| packed(rows, starts.clone()));
        let shape = [problem.q_heads, problem.head_size];
        return dequantized(planner, problem, descale, operand, shape, |sequence| {
            sequence.queries.len()
        })
        .0;
    }
    if problem.settings.q_qdq == Qdq::None {
        return q;
    }
    let quantized = planner.temporary(DType::F32, &q.shape);
    let amax = quantize::global_amax(planner, &q, problem.settings.q_amax);
    let args = args! {
        amax,
        x: q.flat(),
        y: quantized.flat(),
        block_size: BLOCK,
        length: problem.head_size,
        inner: 1_u32,
    };
    planner.items("nvfp4_qdq", problem.q.view.rows() * problem.head_size.div_ceil(BLOCK), args);
    quantized
}

fn keys(planner: &mut Planner, problem: &Problem) -> Value {
    let k = planner.tensor(problem.k);
    let settings = &problem.settings;
    match settings.k_qdq {
        Qdq::None => descaled(planner, problem, k, problem.descales[1], problem.head_size),
        Qdq::Nvfp4 => quantized(planner, problem, k, settings.k_amax, false),
    }
}

fn values(planner: &mut Planner, problem: &Problem) -> Value {
    let v = planner.tensor(problem.v);
    let settings = &problem.settings;
    match settings.v_qdq {
        Qdq::None => descaled(planner, problem, v, problem.descales[2], problem.v_head_size),
        Qdq::Nvfp4 => quantized(planner, problem, v, settings.v_amax, true),
    }
}

/// K or V, or a copy of it if it has descales.
fn descaled(
    planner: &mut Planner,
    problem: &Problem,
    rows: Tensor,
    descale: Option<Descale>,
    width: usize,
) -> Value {
    let rows = stored(planner, problem, rows);
    let Some(descale) = descale else { return rows };
    let scales = descale.groups.map(|_| stored(planner, problem, planner.tensor(descale.tensor)));
    dequantized(
        planner,
        problem,
        descale,
        [rows, scales.into()],
        [problem.kv_heads, width],
        |sequence| sequence.keys,
    )
    .1
}

/// A packed copy in f32, as a tensor and as a `Cache`. `length` gives the tokens of a sequence.
fn dequantized(
    planner: &mut Planner,
    problem: &Problem,
    descale: Descale,
    [stored, scales]: [Value; 2],
    [heads, width]: [usize; 2],
    length: fn(&Sequence) -> usize,
) -> (Tensor, Value) {
    let (mut starts, mut runs, mut total) = (Vec::new(), Vec::new(), 0);
    for (number, tokens) in problem.sequences.iter().map(length).enumerate() {
        runs.extend(
            (0..tokens).step_by(BLOCK).map(|first| [number, first, BLOCK.min(tokens - first)]),
        );
        starts.push([total]);
        total += tokens;
    }
    let rows = planner.temporary(DType::F32, &[total, heads, width]);
    let copy = packed(rows.clone(), Some(planner.table(&starts)));
    let args = args! {
        stored, scales, copy, heads, width,
        head_scales: descale.groups.is_none().then(|| planner.tensor(descale.tensor).repeating()),
        runs: planner.table(&runs),
        readers: heads / problem.kv_heads,
        groups: descale.groups,
        is_nvfp4: descale.tensor.dtype() == DType::E4M3,
        is_interleaved: descale.layout == DescaleLayout::Trtllm,
    };
    planner.items("dequantize", runs.len() * BLOCK * heads * width.div_ceil(BLOCK), args);
    (rows, copy)
}

fn stored(planner: &Planner, problem: &Problem, rows: Tensor) -> Value {
    match problem.pages {
        Some(pages) => cache_write::paged(planner, rows, pages),
        None => packed(rows, planner.input("cu_seqlens_k")),
    }
}

fn packed(rows: Tensor, starts: Option<Tensor>) -> Value {
    args! { pages: rows.repeated(0), starts, page_size: MAX_COUNT }
}

/// A packed copy of K or V after NVFP4.
fn quantized(
    planner: &mut Planner,
    problem: &Problem,
    rows: Tensor,
    amax: f64,
    is_across_keys: bool,
) -> Value {
    let mut starts = Vec::new();
    let mut runs = Vec::new();
    let mut total = 0;
    for (number, sequence) in problem.sequences.iter().enumerate() {
        let finished = if is_across_keys { problem.first_raw_key(sequence) } else { 0 };
        runs.extend((0..sequence.keys).step_by(BLOCK).map(|first| KeySpan {
            sequence: number,
            keys: first..sequence.keys.min(first + BLOCK),
            is_copied: first < finished,
        }));
        starts.push([total]);
        total += sequence.keys;
    }
    let heads = problem.kv_heads;
    let width = rows.shape[rows.shape.len() - 1];
    let copy = planner.temporary(rows.dtype, &[total, heads, width]);
    let quantized = packed(copy, Some(planner.table(&starts)));
    let args = args! { stored: stored(planner, problem, rows), quantized, amax, is_across_keys };
    cache_write::quantize_spans(planner, &runs, [heads, width], args);
    quantized
}

fn attend_lossily(
    planner: &mut Planner,
    problem: &Problem,
    flash: &Flash,
    dense: Value,
    results: Value,
) -> Result<()> {
    let settings = &problem.settings;
    let Params { kv_tile, kv_splits, q_tile, sparsity_n, sparsity_m, p_amax, .. } = *settings;
    if settings.p_qdq == PQdq::Nvfp4 && !kv_tile.is_multiple_of(BLOCK) {
        unsupported!("`kv_tile` {kv_tile} is no multiple of {BLOCK}");
    }
    let most_keys = problem.sequences.iter().map(|sequence| sequence.keys).max().unwrap_or(0);
    let args = args! {
        dense, kv_tile, q_tile, sparsity_n, sparsity_m, p_amax,
        p_qdq: settings.p_qdq as u32,
        dense_sink_tokens: settings.dense_sink_tokens.min(MAX_COUNT),
        dense_recent_tokens: settings.dense_recent_tokens.min(MAX_COUNT),
    };
    if !settings.follows_schedule() {
        flash.attend(
            planner,
            "attention_lossy",
            &blocks(problem, 0..problem.tokens),
            args,
            results,
        );
        return Ok(());
    }

    let tiles = most_keys.div_ceil(kv_tile).max(1);
    let slabs = slabs(problem, planner.scratch_bytes / 4 / (problem.q_heads * tiles));
    let shape = [slabs.iter().map(Range::len).max().unwrap_or(0), problem.q_heads, tiles];
    let tops = planner.temporary(DType::I32, &shape);
    let votes = settings.skips().then(|| planner.temporary(DType::I32, &shape));
    let blocks = Vec::from_iter(slabs.iter().map(|slab| blocks(problem, slab.clone())));
    let scratch = flash.scratch(planner, blocks.iter().flatten());
    let walk = args! {
        kv_tile, q_tile, kv_splits,
        group: flash.group,
        log_threshold: settings.skips().then(|| settings.skip_softmax_threshold.ln()),
    };
    for (slab, blocks) in slabs.iter().zip(&blocks) {
        if slab.start > 0 {
            votes.iter().chain([&tops]).for_each(|used| planner.fill(used, 0));
        }
        let by_token = |tensor: &Tensor| tensor.clone().starting_at(slab.start);
        let schedule = args! { tops: by_token(&tops), votes: votes.as_ref().map(by_token) };
        let args = args.clone().and(schedule.clone());
        let walk = walk.clone().and(schedule);
        let batches = flash.batches(planner, &scratch, blocks);
        for batch @ Batch { blocks, .. } in &batches {
            flash.walk(
                planner,
                batch,
                "attention_lossy",
                &args! { is_survey: true }.and(args.clone()),
            );
            let walk = args! { blocks }.and(walk.clone());
            planner.groups("attention_schedule", blocks.shape[0], tiles * ITEM_WORK, walk);
        }
        for batch in &batches {
            flash.walk(planner, batch, "attention_lossy", &args);
            flash.finish(planner, batch, &results);
        }
    }
    Ok(())
}

/// Ranges of about `size` tokens, which keep the queries that vote together whole.
fn slabs(problem: &Problem, size: usize) -> Vec<Range<usize>> {
    let unit = if problem.settings.skips() { problem.settings.q_tile } else { 1 };
    let after = |start: usize| {
        let end = problem.tokens.min(start + size.max(unit));
        let cut = problem.sequences.iter().find(|sequence| sequence.queries.contains(&end));
        let end = end - cut.map_or(0, |sequence| (end - sequence.queries.start) % unit);
        (start < end).then_some(start..end)
    };
    std::iter::successors(after(0), |slab| after(slab.end)).collect()
}
