//! `attention`: each query's softmax over the keys that it sees, times their values.
//!
//! ```text
//! x[j]     = scale · (q · k[j])
//! score[j] = softcap · tanh(x[j] / softcap) - slope · |pos - j| + rel_logits[pos - j] + mask[i, j]
//! Z        = exp(sink) + Σ_j exp(score[j])
//! out      = Σ_j exp(score[j]) / Z · v[j]
//! lse      = ln Z
//! ```
//!
//! Read [`definition`] first: it is this formula as code. `blocked` computes the same values through
//! matrix products, and is tested against it. `budget` has the error terms, for which `sizes`, `weights`
//! and `sums` gather the sums. `mask` and `operands` read the inputs, and `lossy` and `decisions` have
//! quantized and sparse attention.

mod blocked;
mod budget;
mod chunks;
mod confusions;
mod decisions;
pub mod definition;
pub(crate) mod listed;
mod lossy;
mod mask;
mod mask_confusions;
mod operands;
mod params;
pub(crate) mod probes;
mod score;
mod scratch;
#[cfg(test)]
mod shortcut_tests;
mod sizes;
mod sums;
#[cfg(test)]
mod tests;
mod weights;
pub(crate) mod wrong_keys;

use std::ops::Range;

pub(crate) use budget::{Arithmetic, Operand};
pub use lossy::PQdq;
pub use mask::Mask;
pub use params::{Align, MaskKeys, Params};

use super::descales::{DESCALES, Descale, KV_FORMAT, KvFormat};
use super::pages::{MAX_KEYS, Pages, Table};
use crate::bind::{Binder, FLOAT, FLOAT_OR_E4M3, FLOAT_OR_FP8};
use crate::error::{refuse, require};
use crate::probe::Probe;
use crate::{
    Addition, Approximation, Confusion, DType, Expected, Op, Output, Result, Scope, Tensor, Work,
};

pub struct Attention;

impl Op for Attention {
    const NAME: &str = "attention";
    const INPUTS: &[&str] = &[
        "q",
        "cu_seqlens_q",
        "k",
        "v",
        "cu_seqlens_k",
        "k_cache",
        "v_cache",
        "block_table",
        "seq_lens_k",
        "sinks",
        "alibi_slopes",
        "rel_logits",
        "mask",
        "spans",
        "q_descale",
        "k_descale",
        "v_descale",
    ];
    const OUTPUTS: &[&str] = &["out", "lse"];
    const CONFUSIONS: &[Confusion] = confusions::ALL;
    const APPROXIMATIONS: &[Approximation] = lossy::APPROXIMATIONS;
    const ADDITIONS: &[Addition] = &[
        Addition::of_inputs("mask", &["mask"]),
        Addition::of_inputs("spans", &["spans"]),
        Addition::of_params(&["chunk_size"]),
        DESCALES,
        KV_FORMAT,
    ];
    const PROBE: Option<Probe> = Some(probes::probe);

    type Params = Params;
    type Problem<'a> = Problem<'a>;

    fn expect(problem: &Problem, scope: &Scope) -> Result<Vec<Expected>> {
        blocked::expect(problem, scope)
    }

    fn outputs(problem: &Problem) -> Vec<Output> {
        let shape = [problem.tokens, problem.q_heads, problem.v_head_size];
        let out = Output::float("out", problem.out_type(), &shape);
        let rows = || problem.sequences.iter().map(|sequence| sequence.queries.clone());
        [out, Output::lse(&shape[..2])].map(|output| output.packing(rows())).into()
    }

    fn work(problem: &Problem) -> Work {
        let per_pair = problem.q_heads * (problem.head_size + problem.v_head_size);
        let work =
            Work::products(problem.visible_pairs() * per_pair as f64, problem.q.dtype().is_fp8());
        let Some(pages) = problem.pages else { return work };
        let keys = problem.sequences.iter().map(|sequence| sequence.keys).sum();
        work.using(
            &["k_cache", "v_cache", "k_descale", "v_descale"],
            keys,
            pages.count * pages.size,
        )
    }

    fn bind<'a>(settings: Params, binder: &mut Binder<'a, '_>) -> Result<Problem<'a>> {
        settings.validate()?;

        let q = binder.required("q", FLOAT_OR_E4M3, &["Tq", "Hq", "Dk"])?;
        let queries = binder.sequences("cu_seqlens_q", binder.size("Tq"))?;

        let packed = given_input(binder, &["k", "v", "cu_seqlens_k"]);
        let paged = given_input(binder, &["k_cache", "v_cache", "block_table", "seq_lens_k"]);
        let (k, v, pages, mut sequences) = match (packed, paged) {
            (Some(_), None) => {
                require!(
                    settings.kv_format == KvFormat::Plain,
                    "`kv_format` nvfp4 needs a paged cache"
                );
                let k = binder.required("k", FLOAT_OR_FP8, &["Tk", "Hkv", "Dk"])?;
                let v = binder.required("v", FLOAT_OR_FP8, &["Tk", "Hkv", "Dv"])?;
                (k, v, None, packed_sequences(binder, queries)?)
            }
            (None, Some(_)) => {
                let (pages, k, v) = Pages::bind(binder, settings.kv_layout, settings.kv_format)?;
                (k, v, Some(pages), paged_sequences(binder, queries, pages)?)
            }
            (Some(a), Some(b)) => {
                refuse!("`{a}` is of the packed form and `{b}` of the paged; give one")
            }
            (None, None) => refuse!("inputs `k` and `v`, or `k_cache` and `v_cache`, are missing"),
        };
        let q_heads = binder.width("Hq")?;
        let kv_heads = binder.width("Hkv")?;
        let grouped = q_heads % kv_heads == 0;
        require!(
            grouped,
            "`q` has {q_heads} heads, which is not a multiple of the {kv_heads} KV heads"
        );

        let per_token = binder.get("sinks").is_some_and(|sinks| sinks.shape().len() == 2);
        let sinks =
            binder.optional("sinks", FLOAT, if per_token { &["Tq", "Hq"] } else { &["Hq"] })?;
        let alibi_slopes = binder.optional("alibi_slopes", FLOAT, &["Hq"])?;
        let rel_logits = binder.optional("rel_logits", FLOAT, &["Tq", "Hq", "E"])?;
        if rel_logits.is_some() {
            require!(binder.size("E") > 0, "`rel_logits` has an extent of 0");
        }
        let head_size = binder.width("Dk")?;
        let v_head_size = binder.width("Dv")?;
        let mask = Mask::bind(binder, &settings, &sequences, [q_heads, kv_heads])?;
        mask::bind_spans(binder, &settings, &mut sequences)?;
        let by_head = Some([sequences.len(), kv_heads]);
        let mut descales = [
            Descale::bind(binder, "q_descale", (q, head_size), by_head)?,
            Descale::bind(binder, "k_descale", (k, head_size), by_head)?,
            Descale::bind(binder, "v_descale", (v, v_head_size), by_head)?,
        ];
        Descale::lay_out(&mut descales[2], settings.v_descale_layout, settings.kv_format, pages)?;
        let problem = Problem {
            scale: settings.scale_for(head_size),
            tokens: binder.size("Tq"),
            v_head_size,
            mask,
            descales,
            spans_lift_window: false,
            kv_head_of: (0..q_heads).map(|head| head / (q_heads / kv_heads)).collect(),
            settings,
            q,
            k,
            v,
            pages,
            sequences,
            sinks,
            alibi_slopes,
            rel_logits,
            q_heads,
            kv_heads,
            head_size,
        };
        problem.validate_operands()?;
        let added = given_input(binder, &["mask", "spans", "q_descale", "k_descale", "v_descale"]);
        if let Some(name) = added.or((problem.settings.chunk_size > 0).then_some("chunk_size")) {
            let is_lossy = problem.settings.is_lossy();
            require!(
                !is_lossy,
                "`{name}` cannot be used with a `*_qdq`, N:M sparsity or skip-softmax"
            );
        }
        Ok(problem)
    }

    fn params(problem: &Problem) -> Params {
        Params { scale: Some(problem.scale), ..problem.settings }
    }
}

pub struct Problem<'a> {
    pub settings: Params,
    pub scale: f64,
    pub q: Tensor<'a>,
    /// `k` or `k_cache`.
    pub k: Tensor<'a>,
    /// `v` or `v_cache`.
    pub v: Tensor<'a>,
    pub pages: Option<Pages>,
    pub sequences: Vec<Sequence>,
    pub sinks: Option<Tensor<'a>>,
    pub alibi_slopes: Option<Tensor<'a>>,
    pub rel_logits: Option<Tensor<'a>>,
    pub mask: Option<Mask<'a>>,
    /// Those of Q, K and V.
    pub descales: [Option<Descale<'a>>; 3],
    pub tokens: usize,
    pub q_heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub v_head_size: usize,
    /// The KV head that each query head reads.
    kv_head_of: Vec<usize>,
    /// Only a confusion sets this.
    spans_lift_window: bool,
}

#[derive(Default)]
pub struct Sequence {
    /// Its place in the batch.
    pub number: usize,
    /// Its rows of `q`.
    pub queries: Range<usize>,
    pub keys: usize,
    /// The stretches of positions that see each other in both directions.
    pub spans: Vec<Range<i64>>,
    /// Packed form: its first row of `k`.
    first_key: usize,
    /// Paged form: the pages that hold its keys.
    pages: Vec<usize>,
}

impl<'a> Problem<'a> {
    pub fn out_type(&self) -> DType {
        if self.q.dtype().is_fp8() { DType::BF16 } else { self.q.dtype() }
    }

    /// Query heads per KV head.
    pub fn group(&self) -> usize {
        self.q_heads / self.kv_heads
    }

    /// Whether the call has a mask, spans, chunks or descales.
    pub fn has_additions(&self) -> bool {
        self.mask.is_some()
            || self.settings.chunk_size > 0
            || self.sequences.iter().any(|sequence| !sequence.spans.is_empty())
            || self.descales.iter().any(Option::is_some)
    }

    /// The row of the K or V tensor that holds one head of a key.
    pub fn kv_row(&self, sequence: &Sequence, key: usize, kv_head: usize) -> usize {
        match self.pages {
            Some(pages) => pages.row(pages.slot(&sequence.pages, key), kv_head),
            None => (sequence.first_key + key) * self.kv_heads + kv_head,
        }
    }
}

/// The first of these inputs that the call has.
fn given_input(binder: &Binder, names: &[&'static str]) -> Option<&'static str> {
    names.iter().copied().find(|name| binder.get(name).is_some())
}

fn packed_sequences(binder: &mut Binder, queries: Vec<Range<usize>>) -> Result<Vec<Sequence>> {
    let keys = binder.sequences("cu_seqlens_k", binder.size("Tk"))?;
    let of_q = queries.len();
    let of_k = keys.len();
    require!(
        of_q == of_k,
        "`cu_seqlens_q` gives {of_q} sequences, but `cu_seqlens_k` gives {of_k}"
    );
    let sequence = |(number, (queries, keys)): (usize, (Range<usize>, Range<usize>))| {
        require!(keys.len() <= MAX_KEYS, "a sequence of `k` is past the limit of {MAX_KEYS} keys");
        Ok(Sequence {
            number,
            queries,
            keys: keys.len(),
            first_key: keys.start,
            ..Sequence::default()
        })
    };
    queries.into_iter().zip(keys).enumerate().map(sequence).collect()
}

fn paged_sequences(
    binder: &mut Binder,
    queries: Vec<Range<usize>>,
    pool: Pages,
) -> Result<Vec<Sequence>> {
    let tables = pool.tables(binder, queries.len())?;
    let sequence = |(number, (queries, Table { keys, pages }))| Sequence {
        number,
        queries,
        keys,
        pages,
        ..Sequence::default()
    };
    Ok(queries.into_iter().zip(tables).enumerate().map(sequence).collect())
}
