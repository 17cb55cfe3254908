//! The keys that all cases share. Every other key is a knob of some operation's recipe.

use anyhow::{Result, bail, ensure};
use kernproof_reference::{DType, Operation, Params, typed};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::batch::{self, Lengths, MAX_TOKENS, Sequences};
use crate::special::{Place, Special, Values};

const MAX_VARIANTS: usize = 16;
const MAX_STEPS: usize = 64;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Common {
    /// Parameters. Each step takes those that its operation has.
    pub params: Params,
    /// Up to 64 of `{ op, params }`, in place of the id's operation alone. A step takes the tensors
    /// that earlier steps left under its input names, and is judged on those.
    pub steps: Vec<ListedStep>,
    /// Up to 16 tables of keys. The case runs again in the same process for each, and the changes add up.
    pub then: Vec<Params>,
    /// The number of further rounds, in each of which every sequence gets one new token and the steps
    /// run again on the same cache.
    #[schemars(range(max = 256))]
    pub decode_steps: usize,
    /// The steps are captured in CUDA graphs, and replayed this number of times with other lengths.
    #[schemars(range(max = 16))]
    pub replays: usize,
    /// Set another number to get other random values for the same case.
    #[schemars(range(max = MAX_TOKENS))]
    pub draw: usize,
    /// A list of `{ q, k, count, k_step }`: `count` sequences of `q` queries, with `k`, `k + k_step`, ...
    /// keys. The queries are the newest tokens.
    pub batch: Vec<Sequences>,
    /// The batch is meant to have no queries, as on an idle rank. Without this key, such a batch is refused as a mistake.
    pub no_tokens: bool,
    /// Only this number of tokens is judged, spread over the call. Without it, all are.
    #[schemars(range(min = 1, max = MAX_TOKENS))]
    pub judged_tokens: Option<usize>,
    /// The type of the main tensors.
    pub dtype: DType,
    /// The type of indices and lengths: `"i32"` or `"i64"`. Slots are always i64.
    pub index_dtype: DType,
    /// How tensors lie in memory.
    pub strides: Strides,
    /// What lies in memory that a call must not use.
    pub unused: Unused,
    /// Each tensor ends at an unmapped page, in place of its last guard zone.
    pub fenced: bool,
    /// The pattern of the values. Each operation has some of the designs.
    pub design: Design,
    /// The standard deviation of the scores, or of the main input.
    pub spread: f64,
    /// Gives some inputs [special values](#special-values-and-layouts), such as `"k.zeros"`.
    pub values: Option<Special<Values>>,
    /// Gives some tensors [a layout of their own](#special-values-and-layouts), such as `"out.far-bytes"`.
    pub place: Option<Special<Place>>,
}

/// An entry of `steps`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ListedStep {
    pub op: String,
    /// Parameters for this step alone.
    #[serde(default, skip_serializing_if = "Params::is_empty")]
    pub params: Params,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Strides {
    Packed,
    /// A gap follows every axis of a tensor with three axes or more.
    Padded,
    /// Matrices have those gaps too.
    PaddedRows,
    /// The token axis and the head axis trade places.
    Transposed,
    /// K and V share each page or token.
    Fused,
    /// Each tensor has a padding of its own, and every other one is transposed.
    Mixed,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Unused {
    /// Large finite values.
    Stale,
    /// NaN, and -1 in a page table.
    Nan,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Design {
    Normal,
    Sunk,
    Ladder,
    Flat,
    Terraced,
    Edges,
    Tied,
    Close,
    Negative,
    Spikes,
    /// No rounding that a kernel may declare changes the result, so no declaration hides a fault.
    Tight,
}

impl Default for Common {
    fn default() -> Self {
        Self {
            params: Params::new(),
            steps: Vec::new(),
            then: Vec::new(),
            decode_steps: 0,
            replays: 0,
            draw: 0,
            batch: Vec::new(),
            no_tokens: false,
            judged_tokens: None,
            dtype: DType::BF16,
            index_dtype: DType::I32,
            strides: Strides::Packed,
            unused: Unused::Stale,
            fenced: false,
            design: Design::Normal,
            spread: 1.0,
            values: None,
            place: None,
        }
    }
}

impl Common {
    /// Checks what the types and the limits of single numbers do not.
    pub fn check(&self) -> Result<()> {
        for step in &self.steps {
            let known = Operation::named(&step.op)?.defaults();
            if let Some(key) = step.params.keys().find(|key| !known.contains_key(*key)) {
                bail!(typed::unknown("parameter", key, known.keys().map(String::as_str)));
            }
        }
        let lists =
            [("then", self.then.len(), MAX_VARIANTS), ("steps", self.steps.len(), MAX_STEPS)];
        for (key, count, most) in lists {
            ensure!(count <= most, "`{key}` has {count} entries, past the limit of {most}");
        }
        let is_index = matches!(self.index_dtype, DType::I32 | DType::I64);
        ensure!(is_index, "`index_dtype` is {}; expected i32 or i64", self.index_dtype);
        batch::check(&self.batch)
    }

    pub fn lengths(&self) -> Vec<Lengths> {
        self.batch.iter().flat_map(|entry| entry.lengths()).collect()
    }

    /// The number of query tokens in the batch.
    pub fn queries(&self) -> usize {
        self.sum_over_sequences(|lengths| lengths.q)
    }

    /// The number of keys in the batch.
    pub fn keys(&self) -> usize {
        self.sum_over_sequences(|lengths| lengths.k)
    }

    /// The number of pairs of a query and a key of the same sequence.
    pub fn pairs(&self) -> usize {
        self.sum_over_sequences(|lengths| lengths.q * lengths.k)
    }

    pub fn sum_over_sequences(&self, term: impl Fn(Lengths) -> usize) -> usize {
        self.batch.iter().flat_map(|entry| entry.lengths()).map(term).sum()
    }

    /// The number of keys in the longest sequence.
    pub fn longest(&self) -> usize {
        self.lengths().iter().map(|lengths| lengths.k).max().unwrap_or(0)
    }
}
