//! Sequences with few queries go to a split-KV decode launch, the others to a prefill launch.

mod hopper_decode;
mod hopper_prefill;
mod lossy;
mod tiling;

use std::ops::RangeInclusive;

use anyhow::Result;
use kernproof_reference::call::Call;
use kernproof_reference::ops::attention::{Align, Attention, MaskKeys, Problem, Sequence};
use kernproof_reference::{DType, Op, Precision, View};

use self::tiling::{EXTENDED_HEAD_SIZES, HEAD_SIZES, Phase, Tiling};
use super::{Implementation, Launch, Planner, int, merge, require_operands};
use crate::cuda::args::{Descale, Tensor, c_struct};
use crate::cuda::{Kernel, Target};
use crate::{strict_precision, unsupported};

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
    /// The launch serves the sequences whose number of queries lies within these limits.
    min_queries: i32,
    max_queries: i32,
    row_blocks: i32,
    splits: i32,
    scale: f32,
    softcap: f32,
    v_scale: f32,
    lse_from_log2: f32,
    /// The rest is read only by the lossy build. A global scale of 0 turns its quantizer off.
    q_global: f32,
    k_global: f32,
    v_global: f32,
    p_global: f32,
    p_is_fp8: i32,
    /// Where the amax of Q is, if a launch has to find it.
    q_amax: u64,
    v_cache_quantized: i32,
    sparsity_n: i32,
    sparsity_m: i32,
    dense_sink_tokens: i32,
    dense_recent_tokens: i32,
    log2_skip_threshold: f32,
    /// With skip-softmax, heads are not folded: `group` is 1, and this many "KV heads" read each real one.
    kv_repeat: i32,
    block_rows: i32,
    /// These are read only by Hopper's prefill: its tasks, and the keys that one copy brings.
    tasks: i32,
    box_keys: i32,
    /// `q` as the one page of a cache.
    q_by_page: Tensor,
    /// Where `lossy_keys.cu` puts K and V.
    k_copy: Tensor,
    v_copy: Tensor,
    /// The rest is read only by the extended build.
    q_descale: Descale,
    k_descale: Descale,
    v_descale: Descale,
    mask: Tensor,
    spans: Tensor,
    /// The query heads, queries and keys that share an entry of the mask.
    mask_readers: i32,
    mask_rows: i32,
    mask_keys: i32,
    mask_is_newest: i32,
    span_count: i32,
    /// How far a query may see ahead within a span.
    span_reach: i32,
    chunk_size: i32,
    padding: i32,
});

/// The sequences that one launch serves.
struct Served {
    args: Args,
    count: usize,
    /// The most that one of them sees.
    keys: usize,
}

impl Args {
    fn tasks(&self, problem: &Problem) -> usize {
        let counts = [self.row_blocks, self.kv_heads, self.splits];
        counts
            .iter()
            .fold(problem.sequences.len(), |tasks, count| tasks.saturating_mul(*count as usize))
    }
}

impl Served {
    /// `None` if no sequence has a number of queries within the limits.
    fn new(
        problem: &Problem,
        common: Args,
        lengths: RangeInclusive<usize>,
    ) -> Result<Option<Self>> {
        let served = || {
            problem.sequences.iter().filter(|sequence| lengths.contains(&sequence.queries.len()))
        };
        let Some(longest) = served().map(|sequence| sequence.queries.len()).max() else {
            return Ok(None);
        };
        Ok(Some(Self {
            args: Args {
                min_queries: int(*lengths.start())?,
                max_queries: int(longest)?,
                splits: 1,
                ..common
            },
            count: served().count(),
            keys: served().map(|sequence| visible_keys(&common, sequence)).max().unwrap_or(0),
        }))
    }

    fn in_blocks_of(&self, rows: usize) -> Result<Args> {
        let most_rows = int(self.args.max_queries as usize * self.args.group as usize)?;
        Ok(Args { row_blocks: int((most_rows as usize).div_ceil(rows))?, ..self.args })
    }
}

pub fn kernels(target: &Target) -> impl Iterator<Item = Kernel> {
    let phases = |is_extended| [Phase::Prefill { is_extended }, Phase::Decode { is_extended }];
    let plain = [phases(false), [Phase::Lossy(32), Phase::Lossy(128)]].concat();
    let builds = HEAD_SIZES
        .into_iter()
        .flat_map(move |sizes| plain.clone().into_iter().map(move |phase| (sizes, phase)));
    let extended = EXTENDED_HEAD_SIZES
        .into_iter()
        .flat_map(move |sizes| phases(true).map(|phase| (sizes, phase)));
    let tilings =
        builds.chain(extended).flat_map(|(sizes, phase)| Tiling::choose(sizes, phase, target));
    let dtypes = [DType::BF16, DType::F16];
    let hopper = dtypes
        .into_iter()
        .filter(|_| target.is_hopper())
        .flat_map(|dtype| hopper_prefill::kernels(dtype).chain(hopper_decode::kernels(dtype)));
    tilings.flat_map(move |tiling| dtypes.map(|dtype| kernel(dtype, &tiling))).chain(hopper)
}

fn kernel(dtype: DType, tiling: &Tiling) -> Kernel {
    let defines = vec![
        ("IS_BF16", usize::from(dtype == DType::BF16)),
        ("LOSSY", usize::from(tiling.lossy)),
        ("EXTENDED", usize::from(tiling.is_extended)),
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

pub const ATTENTION: Implementation = Implementation {
    op: Attention::NAME,
    plan,
    precision,
    kernels: |target| kernels(target).collect(),
};

/// A tile with descales in f32 is rounded once it is scaled. One in NVFP4 is exact.
fn precision(call: &Call) -> Precision {
    let mut precision = strict_precision(call);
    let is_rounded =
        |(name, view): (&String, &View)| name.ends_with("_descale") && view.dtype == DType::F32;
    if call.inputs.iter().any(is_rounded) {
        precision.dequantized = None;
    }
    precision
}

fn plan(planner: &mut Planner) -> Result<Vec<Launch>> {
    let problem = &planner.problem::<Attention>()?;
    let head_sizes = supported_head_sizes(problem, planner.call.output("out")?)?;
    let common = arguments(planner, problem)?;
    if problem.settings.is_lossy() {
        return lossy::plan(planner, problem, head_sizes, common);
    }
    let decode_queries = (DECODE_ROWS / problem.group()).max(1);

    let mut launches = Vec::new();
    let is_extended = problem.has_additions();
    let phases = [
        (Phase::Prefill { is_extended }, decode_queries + 1..=usize::MAX),
        (Phase::Decode { is_extended }, 1..=decode_queries),
    ];
    for (phase, lengths) in phases {
        let Some(served) = Served::new(problem, common, lengths)? else { continue };
        let fast = match phase {
            Phase::Decode { .. } => hopper_decode::plan(planner, problem, &served)?,
            _ => hopper_prefill::plan(planner, problem, head_sizes, &served)?,
        };
        if let Some(fast) = fast {
            launches.extend(fast);
            continue;
        }
        let tiling = Tiling::select(head_sizes, phase, planner)?;
        let mut args = served.in_blocks_of(tiling.rows())?;
        if matches!(phase, Phase::Decode { .. }) {
            let blocks = served.count * args.row_blocks as usize * problem.kv_heads;
            args.splits = int(tiling.splits(blocks, served.keys, planner.target))?;
        }
        launches.extend(launch(planner, problem, &tiling, args)?);
    }
    Ok(launches)
}

fn launch(
    planner: &mut Planner,
    problem: &Problem,
    tiling: &Tiling,
    args: Args,
) -> Result<Vec<Launch>> {
    with_merge(planner, problem, args, |args| Launch {
        shared_bytes: tiling.shared_bytes(),
        ..Launch::simple(
            kernel(problem.out_type(), tiling),
            args.tasks(problem),
            tiling.threads(),
            args,
        )
    })
}

/// The kernel, and the merge of its splits if it has any.
fn with_merge(
    planner: &mut Planner,
    problem: &Problem,
    mut args: Args,
    attend: impl FnOnce(&Args) -> Launch,
) -> Result<Vec<Launch>> {
    let merge =
        (args.splits > 1).then(|| redirect_to_scratch(planner, problem, &mut args)).transpose()?;
    Ok(std::iter::once(attend(&args)).chain(merge).collect())
}

/// The sizes of the first two axes of K and V. A packed tensor is a single page.
fn pages_and_tokens(problem: &Problem) -> (usize, usize) {
    let outer = problem.k.shape()[0];
    problem.pages.map_or((1, outer), |pages| (outer, pages.size))
}

fn needs_16_bits(problem: &Problem) -> (bool, &'static str) {
    let operands = [problem.q, problem.k, problem.v];
    (operands.iter().all(|operand| !operand.dtype().is_fp8()), "16-bit operands")
}

fn needs_no_additions(problem: &Problem) -> (bool, &'static str) {
    (!problem.has_additions(), "no mask, spans, chunks or descales")
}

fn needs_no_bias(problem: &Problem, args: &Args) -> (bool, &'static str) {
    let is_unbiased = args.softcap == 0.0 && problem.alibi_slopes.is_none() && args.scale > 0.0;
    (is_unbiased, "a positive scale, and neither a soft cap nor ALiBi")
}

fn visible_keys(args: &Args, sequence: &Sequence) -> usize {
    sequence
        .keys
        .min(args.window_left as usize + args.window_right as usize + sequence.queries.len())
}

/// The compiled head sizes that serve the call, or the reason why none do.
fn supported_head_sizes(problem: &Problem, out: &View) -> Result<(usize, usize)> {
    let dtype = problem.out_type();
    let dk = problem.head_size;
    let dv = problem.v_head_size;
    let compiled = if problem.has_additions() { &EXTENDED_HEAD_SIZES[..] } else { &HEAD_SIZES };
    let Some(&sizes) = compiled.iter().find(|sizes| dk <= sizes.0 && dv <= sizes.1) else {
        unsupported!("head size {} is past the largest: 576 for K and 512 for V", dk.max(dv));
    };
    if !dk.is_multiple_of(8) || !dv.is_multiple_of(8) {
        unsupported!("head sizes {dk} and {dv} are not both multiples of 8");
    }
    require_operands(
        dtype,
        &[("q", problem.q.view), ("k", problem.k.view), ("v", problem.v.view), ("out", out)],
    )?;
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
    let layout = problem.pages.map(|pages| pages.layout);
    let [q_descale, k_descale, v_descale] = problem.descales;
    Ok(Args {
        q: planner.input("q"),
        q_by_page: planner.input("q").broadcast(),
        q_descale: planner.descale(q_descale, problem.head_size, None)?,
        k_descale: planner.descale(k_descale, problem.head_size, layout)?,
        v_descale: planner.descale(v_descale, problem.v_head_size, layout)?,
        mask: problem.mask.map(|mask| planner.repeating(mask.tensor.view)).unwrap_or_default(),
        spans: planner.input("spans"),
        mask_readers: int(problem.mask.map_or(1, |mask| mask.readers))?,
        mask_rows: int(settings.mask_block[0])?,
        mask_keys: int(settings.mask_block[1])?,
        mask_is_newest: (settings.mask_keys == MaskKeys::Newest).into(),
        span_count: int(planner.call.inputs.get("spans").map_or(0, |spans| spans.shape[1]))?,
        span_reach: window(settings.window_right),
        chunk_size: window(settings.chunk_size as i64),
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
    (args.out, args.lse) =
        (planner.temporary(DType::F32, &shape)?, planner.temporary(DType::F32, &shape[..3])?);
    let merge = merge::Args {
        outs: args.out,
        lses: args.lse,
        out: planner.output("out")?,
        cu_seqlens_q: args.cu_seqlens_q,
        q_tokens: args.q_tokens,
        max_queries: args.max_queries,
        ..merge::Args::default()
    };
    merge::launch(planner, merge, shape, problem.settings.lse_base)
}
