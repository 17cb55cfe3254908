//! Sequences with few queries go to a split-KV decode launch, the others to a prefill launch.

use anyhow::Result;
use kernproof_reference::ops::attention::{Align, Problem, Sequence};
use kernproof_reference::{DType, View};

use super::tiling::{HEAD_SIZES, Phase, Tiling};
use super::{Launch, Planner, int, merge};
use crate::cuda::args::{Tensor, c_struct};
use crate::cuda::{Kernel, Target};
use crate::unsupported;

/// A sequence with at most this many rows for each KV head is decoded.
const DECODE_ROWS: usize = 32;
const NO_LIMIT: i32 = 1 << 30;

c_struct!(Args {
    q: Tensor,
    /// By page, token and head.
    k: Tensor,
    v: Tensor,
    /// By split, token and head.
    out: Tensor,
    lse: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    block_table: Tensor,
    seq_lens_k: Tensor,
    /// By token and head.
    sinks: Tensor,
    alibi_slopes: Tensor,
    rel_logits: Tensor,
    q_tokens: i32,
    k_tokens: i32,
    kv_heads: i32,
    group: i32,
    head_size: i32,
    v_head_size: i32,
    /// 0 for packed keys.
    page_size: i32,
    extent: i32,
    top_left: i32,
    window_left: i32,
    window_right: i32,
    /// The launch serves the sequences with so many queries.
    min_queries: i32,
    max_queries: i32,
    row_blocks: i32,
    splits: i32,
    scale: f32,
    softcap: f32,
    v_scale: f32,
    lse_from_log2: f32,
    padding: i32,
});

pub fn kernels(target: &Target) -> impl Iterator<Item = Kernel> {
    let phases =
        |sizes| [Phase::Prefill, Phase::Decode].map(|phase| Tiling::choose(sizes, phase, target));
    let tilings = HEAD_SIZES.into_iter().flat_map(phases).flatten();
    tilings.flat_map(|tiling| [DType::BF16, DType::F16].map(|dtype| kernel(dtype, &tiling)))
}

fn kernel(dtype: DType, tiling: &Tiling) -> Kernel {
    let defines = vec![
        ("IS_BF16", usize::from(dtype == DType::BF16)),
        ("DK", tiling.head_sizes.0),
        ("DV", tiling.head_sizes.1),
        ("WARPS_M", tiling.warps.0),
        ("WARPS_D", tiling.warps.1),
        ("M_TILES", tiling.m_tiles),
        ("BLOCK_KEYS", tiling.keys),
        ("SHARED_BYTES", tiling.shared_bytes()),
    ];
    Kernel { name: "attention", args: Args::declaration(), defines }
}

pub fn plan(planner: &mut Planner) -> Result<Vec<Launch>> {
    let problem = &Problem::bind(&planner.call.params, &planner.inputs)?;
    let head_sizes = supported_head_sizes(problem, planner.call.output("out")?)?;
    let common = arguments(planner, problem)?;
    let (target, group) = (planner.target, problem.group());
    let decode_queries = (DECODE_ROWS / group).max(1);

    let mut launches = Vec::new();
    let phases =
        [(Phase::Prefill, decode_queries + 1..=usize::MAX), (Phase::Decode, 1..=decode_queries)];
    for (phase, lengths) in phases {
        let served = || {
            problem.sequences.iter().filter(|sequence| lengths.contains(&sequence.queries.len()))
        };
        let Some(max_queries) = served().map(|sequence| sequence.queries.len()).max() else {
            continue;
        };
        let Some(tiling) = Tiling::choose(head_sizes, phase, target) else {
            unsupported!(
                "head size {} needs more shared memory than {} has",
                head_sizes.0,
                target.name()
            );
        };
        let row_blocks = (int(max_queries * group)? as usize).div_ceil(tiling.rows());
        let per_sequence = row_blocks * problem.kv_heads;
        let keys = served().map(|sequence| visible_keys(&common, sequence)).max().unwrap_or(0);
        let splits = match phase {
            Phase::Prefill => 1,
            Phase::Decode => tiling.splits(served().count() * per_sequence, keys, target),
        };
        let mut args = Args {
            min_queries: int(*lengths.start())?,
            max_queries: int(max_queries)?,
            row_blocks: int(row_blocks)?,
            splits: int(splits)?,
            ..common
        };
        let merge =
            (splits > 1).then(|| redirect_to_scratch(planner, problem, &mut args)).transpose()?;
        let blocks = problem.sequences.len() * per_sequence * splits;
        let launch =
            Launch::simple(kernel(problem.out_type(), &tiling), blocks, tiling.threads(), &args);
        launches.push(Launch { shared_bytes: tiling.shared_bytes(), ..launch });
        launches.extend(merge);
    }
    Ok(launches)
}

fn visible_keys(args: &Args, sequence: &Sequence) -> usize {
    sequence
        .keys
        .min(args.window_left as usize + args.window_right as usize + sequence.queries.len())
}

/// The compiled head sizes that serve the call, or the reason why none do.
fn supported_head_sizes(problem: &Problem, out: &View) -> Result<(usize, usize)> {
    let (dtype, dk, dv) = (problem.out_type(), problem.head_size, problem.v_head_size);
    if !matches!(dtype, DType::BF16 | DType::F16) {
        unsupported!("`q` is {dtype}; the tensor-core kernels take bf16, f16 and e4m3");
    }
    let Some(sizes) = HEAD_SIZES.into_iter().find(|sizes| dk <= sizes.0 && dv <= sizes.1) else {
        unsupported!("head size {} is past the largest, 512", dk.max(dv));
    };
    if dk % 8 != 0 || dv % 8 != 0 {
        unsupported!("head sizes {dk} and {dv} are not both multiples of 8");
    }
    for (name, view) in
        [("q", problem.q.view), ("k", problem.k.view), ("v", problem.v.view), ("out", out)]
    {
        if view.dtype != dtype && !view.dtype.is_fp8() {
            unsupported!(
                "`{name}` is {}; with {} `q` it must be {dtype} or FP8",
                view.dtype,
                problem.q.dtype()
            );
        }
        let aligned = view.offset % (8 * view.dtype.size()) == 0;
        if !matches!(&view.strides[..], [outer @ .., 1] if aligned && outer.iter().all(|s| s % 8 == 0))
        {
            unsupported!("the rows of `{name}` are not contiguous and aligned to 8 elements");
        }
    }
    if problem.rel_logits.is_some_and(|rel| rel.dtype() != dtype || rel.view.strides[2] != 1) {
        unsupported!("`rel_logits` must be {dtype}, with contiguous rows");
    }
    Ok(sizes)
}

fn arguments(planner: &Planner, problem: &Problem) -> Result<Args> {
    let settings = &problem.settings;
    let keys = |name: &str| match problem.pages {
        Some(pages) => planner.cache(&format!("{name}_cache"), pages.layout),
        None => planner.input(name).broadcast(),
    };
    let window = |size: i64| if size < 0 { NO_LIMIT } else { size.min(NO_LIMIT.into()) as i32 };
    let sinks_per_head = problem.sinks.is_some_and(|sinks| sinks.shape().len() == 1);
    Ok(Args {
        q: planner.input("q"),
        k: keys("k"),
        v: keys("v"),
        out: planner.output("out")?.broadcast(),
        lse: planner.output("lse")?.broadcast(),
        cu_seqlens_q: planner.input("cu_seqlens_q"),
        cu_seqlens_k: planner.input("cu_seqlens_k"),
        block_table: planner.input("block_table"),
        seq_lens_k: planner.input("seq_lens_k"),
        sinks: if sinks_per_head {
            planner.input("sinks").broadcast()
        } else {
            planner.input("sinks")
        },
        alibi_slopes: planner.input("alibi_slopes"),
        rel_logits: planner.input("rel_logits"),
        q_tokens: int(problem.tokens)?,
        k_tokens: int(problem.k.shape()[0])?,
        kv_heads: int(problem.kv_heads)?,
        group: int(problem.group())?,
        head_size: int(problem.head_size)?,
        v_head_size: int(problem.v_head_size)?,
        page_size: int(problem.pages.map_or(0, |pages| pages.size))?,
        extent: int(problem.rel_logits.map_or(0, |rel| rel.view.width()))?,
        top_left: (settings.causal_align == Align::TopLeft).into(),
        window_left: window(settings.window_left),
        window_right: if settings.causal { 0 } else { window(settings.window_right) },
        scale: (problem.scale * settings.q_scale * settings.k_scale) as f32,
        softcap: settings.softcap as f32,
        v_scale: settings.v_scale as f32,
        lse_from_log2: (std::f64::consts::LN_2 / settings.lse_base.ln()) as f32,
        ..Args::default()
    })
}

/// Points the splits at f32 scratch, and returns the launch that merges them into the outputs.
fn redirect_to_scratch(
    planner: &mut Planner,
    problem: &Problem,
    args: &mut Args,
) -> Result<Launch> {
    let tokens = problem.sequences.len() * args.max_queries as usize;
    let shape = [args.splits as usize, tokens, problem.q_heads, problem.v_head_size];
    let mut scratch = |shape: &[usize]| -> Result<Tensor> {
        let view = View::packed(0, 0, DType::F32, shape);
        Ok(Tensor::new((planner.scratch)(4 * view.count())?, view.dtype, &view.strides))
    };
    (args.out, args.lse) = (scratch(&shape)?, scratch(&shape[..3])?);
    let merge = merge::Args {
        outs: args.out,
        lses: args.lse,
        cu_seqlens_q: args.cu_seqlens_q,
        q_tokens: args.q_tokens,
        max_queries: args.max_queries,
        ..merge::Args::default()
    };
    merge::launch(planner, merge, shape, problem.settings.lse_base)
}
