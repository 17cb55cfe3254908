//! `attention`: parameters, tensors and validation.

mod blocked;
mod budget;
mod chunks;
mod confusions;
mod decisions;
pub(crate) mod listed;
mod lossy;
#[cfg(test)]
mod plain;
mod room;
mod score;
mod sums;
#[cfg(test)]
mod tests;
mod weights;

use std::ops::Range;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub(crate) use budget::{Arithmetic, Operand};
pub use lossy::PQdq;

use super::LseBase;
use super::pages::{KvLayout, MAX_KEYS, Pages, Table};
use crate::bind::{Binder, FLOAT, FLOAT_OR_E4M3, FLOAT_OR_FP8, require_finite};
use crate::error::{refuse, require};
use crate::nvfp4::{Qdq, UNIT_AMAX};
use crate::operation::{parse_params, to_params};
use crate::{DType, Inputs, Operation, Output, Params, Result, Tensor};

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
];

pub(crate) const OPERATION: Operation = Operation {
    name: "attention",
    inputs: INPUTS,
    outputs: &["out", "lse"],
    signature: |params, inputs| {
        let problem = Problem::bind(params, inputs)?;
        let shape = [problem.tokens, problem.q_heads, problem.v_head_size];
        let out = Output::float("out", problem.out_type(), &shape);
        let rows = || problem.sequences.iter().map(|sequence| sequence.queries.clone());
        let outputs = [out, Output::lse(&shape[..2])].map(|output| output.packing(rows()));
        let settings = Settings { scale: Some(problem.scale), ..problem.settings };
        Ok((to_params(&settings), outputs.into()))
    },
    expect: |params, inputs, scope| blocked::expect(&Problem::bind(params, inputs)?, scope),
    confusions: confusions::ALL,
    approximations: lossy::APPROXIMATIONS,
    ..Operation::with_settings::<Settings>()
};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Multiplies q·k only. Null is 1/sqrt(Dk).
    pub scale: Option<f64>,
    /// Hides the keys after the query's position.
    pub causal: bool,
    /// Query i is at i + Lk - Lq, or with `top_left` at i. Windows and biases follow it too.
    pub causal_align: Align,
    /// Keys visible before the position; -1 is no limit. A model's window of W tokens is W - 1.
    pub window_left: i64,
    /// Keys visible after the position; -1 is no limit.
    pub window_right: i64,
    /// c > 0 turns a score x into c·tanh(x/c).
    pub softcap: f64,
    /// The axes inside a page: token, head, dim or head, token, dim.
    pub kv_layout: KvLayout,
    /// The real value of Q is the stored one times this.
    pub q_scale: f64,
    /// The real value of K is the stored one times this.
    pub k_scale: f64,
    /// The real value of V is the stored one times this.
    pub v_scale: f64,
    /// The base of the logarithm in `lse`.
    pub lse_base: LseBase,
    /// Quantizes and dequantizes Q. Not for an operand that is FP8 or has a scale.
    pub q_qdq: Qdq,
    /// The same for K.
    pub k_qdq: Qdq,
    /// The same for V.
    pub v_qdq: Qdq,
    /// The same for the weights.
    pub p_qdq: PQdq,
    /// The magnitude that sets the global scale of Q. Null is the largest in all of `q`.
    pub q_amax: Option<f64>,
    /// The same for K.
    pub k_amax: f64,
    /// The same for V.
    pub v_amax: f64,
    /// The same for the weights.
    pub p_amax: f64,
    /// Whole blocks of V were quantized when they were written.
    pub v_cache_quantized: bool,
    /// Keys in a tile of the schedule. A kernel with another schedule declares it as `fixed`.
    pub kv_tile: usize,
    /// Runs of tiles, each with its own running maximum.
    pub kv_splits: usize,
    /// Queries that decide together to skip a tile.
    pub q_tile: usize,
    /// Keeps n of every m scores; 0 is off.
    pub sparsity_n: usize,
    /// 4 or 8.
    pub sparsity_m: usize,
    /// So many first keys are never dropped.
    pub dense_sink_tokens: usize,
    /// So many most recent keys are never dropped.
    pub dense_recent_tokens: usize,
    /// λ; 0 is off.
    pub skip_softmax_threshold: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Align {
    BottomRight,
    TopLeft,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            scale: None,
            causal: false,
            causal_align: Align::BottomRight,
            window_left: -1,
            window_right: -1,
            softcap: 0.0,
            kv_layout: KvLayout::Nhd,
            q_scale: 1.0,
            k_scale: 1.0,
            v_scale: 1.0,
            lse_base: LseBase::E,
            q_qdq: Qdq::None,
            k_qdq: Qdq::None,
            v_qdq: Qdq::None,
            p_qdq: PQdq::None,
            q_amax: None,
            k_amax: UNIT_AMAX.into(),
            v_amax: UNIT_AMAX.into(),
            p_amax: 1.0,
            v_cache_quantized: false,
            kv_tile: 32,
            kv_splits: 1,
            q_tile: 128,
            sparsity_n: 0,
            sparsity_m: 4,
            dense_sink_tokens: 0,
            dense_recent_tokens: 64,
            skip_softmax_threshold: 0.0,
        }
    }
}

impl Settings {
    pub fn parse(params: &Params) -> Result<Self> {
        let settings: Self = parse_params(params)?;
        for (name, value) in [
            ("scale", settings.scale.unwrap_or(1.0)),
            ("softcap", settings.softcap),
            ("q_scale", settings.q_scale),
            ("k_scale", settings.k_scale),
            ("v_scale", settings.v_scale),
        ] {
            require_finite(name, value)?;
        }
        require!(
            settings.softcap >= 0.0,
            "`softcap` is {}; it cannot be negative",
            settings.softcap
        );
        for (side, window) in [("left", settings.window_left), ("right", settings.window_right)] {
            require!(window >= -1, "`window_{side}` is {window}; the least is -1, for no limit");
        }
        settings.validate_lossy()?;
        Ok(settings)
    }

    pub fn scale_for(&self, head_size: usize) -> f64 {
        self.scale.unwrap_or(1.0 / (head_size as f64).sqrt())
    }
}

pub struct Problem<'a> {
    pub settings: Settings,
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
    pub tokens: usize,
    pub q_heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub v_head_size: usize,
}

pub struct Sequence {
    /// Its rows of `q`.
    pub queries: Range<usize>,
    pub keys: usize,
    /// Packed form: its first row of `k`.
    first_key: usize,
    /// Paged form: the pages that hold its keys.
    pages: Vec<usize>,
}

impl<'a> Problem<'a> {
    pub fn bind(params: &Params, inputs: &Inputs<'a>) -> Result<Self> {
        let settings = Settings::parse(params)?;
        let mut binder = Binder::new(inputs, INPUTS)?;

        let q = binder.required("q", FLOAT_OR_E4M3, &["Tq", "Hq", "Dk"])?;
        let queries = binder.sequences("cu_seqlens_q", binder.size("Tq"))?;

        let given =
            |names: &[&'static str]| names.iter().copied().find(|n| inputs.get(n).is_some());
        let packed = given(&["k", "v", "cu_seqlens_k"]);
        let paged = given(&["k_cache", "v_cache", "block_table", "seq_lens_k"]);
        let (k, v, pages, sequences) = match (packed, paged) {
            (Some(_), None) => {
                let k = binder.required("k", FLOAT_OR_FP8, &["Tk", "Hkv", "Dk"])?;
                let v = binder.required("v", FLOAT_OR_FP8, &["Tk", "Hkv", "Dv"])?;
                (k, v, None, packed_sequences(&mut binder, queries)?)
            }
            (None, Some(_)) => {
                let (pages, k, v) = Pages::bind(&mut binder, settings.kv_layout)?;
                (k, v, Some(pages), paged_sequences(&mut binder, queries, pages)?)
            }
            (Some(a), Some(b)) => {
                refuse!("`{a}` is of the packed form and `{b}` of the paged; give one")
            }
            (None, None) => refuse!("inputs `k` and `v`, or `k_cache` and `v_cache`, are missing"),
        };
        let (q_heads, kv_heads) = (binder.width("Hq")?, binder.width("Hkv")?);
        let grouped = q_heads % kv_heads == 0;
        require!(
            grouped,
            "`q` has {q_heads} heads, which is no multiple of the {kv_heads} KV heads"
        );

        let per_token = inputs.get("sinks").is_some_and(|sinks| sinks.shape().len() == 2);
        let sinks =
            binder.optional("sinks", FLOAT, if per_token { &["Tq", "Hq"] } else { &["Hq"] })?;
        let alibi_slopes = binder.optional("alibi_slopes", &[DType::F32], &["Hq"])?;
        let rel_logits = binder.optional("rel_logits", FLOAT, &["Tq", "Hq", "E"])?;
        if rel_logits.is_some() {
            require!(binder.size("E") > 0, "`rel_logits` has an extent of 0");
        }
        let head_size = binder.width("Dk")?;
        let problem = Self {
            scale: settings.scale_for(head_size),
            tokens: binder.size("Tq"),
            v_head_size: binder.width("Dv")?,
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
        Ok(problem)
    }

    pub fn out_type(&self) -> DType {
        if self.q.dtype().is_fp8() { DType::BF16 } else { self.q.dtype() }
    }

    /// Query heads per KV head.
    pub fn group(&self) -> usize {
        self.q_heads / self.kv_heads
    }

    /// The row of the K or V tensor that holds one head of a key.
    pub fn kv_row(&self, sequence: &Sequence, key: usize, kv_head: usize) -> usize {
        match self.pages {
            Some(pages) => pages.row(pages.slot(&sequence.pages, key), kv_head),
            None => (sequence.first_key + key) * self.kv_heads + kv_head,
        }
    }
}

fn packed_sequences(binder: &mut Binder, queries: Vec<Range<usize>>) -> Result<Vec<Sequence>> {
    let keys = binder.sequences("cu_seqlens_k", binder.size("Tk"))?;
    let (of_q, of_k) = (queries.len(), keys.len());
    require!(
        of_q == of_k,
        "`cu_seqlens_q` gives {of_q} sequences, but `cu_seqlens_k` gives {of_k}"
    );
    let sequence = |(queries, keys): (Range<usize>, Range<usize>)| {
        require!(keys.len() <= MAX_KEYS, "a sequence of `k` is past the limit of {MAX_KEYS} keys");
        Ok(Sequence { queries, keys: keys.len(), first_key: keys.start, pages: Vec::new() })
    };
    queries.into_iter().zip(keys).map(sequence).collect()
}

fn paged_sequences(
    binder: &mut Binder,
    queries: Vec<Range<usize>>,
    pool: Pages,
) -> Result<Vec<Sequence>> {
    let tables = pool.tables(binder, queries.len())?;
    let sequence =
        |(queries, Table { keys, pages })| Sequence { queries, keys, first_key: 0, pages };
    Ok(queries.into_iter().zip(tables).map(sequence).collect())
}
