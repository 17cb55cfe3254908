//! The sequences of a case, and how their tokens are laid out as rows.

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const MAX_SEQUENCES: usize = 1 << 16;
pub const MAX_TOKENS: usize = 1 << 24;

/// `count` sequences of `q` queries. The first has `k` keys, and each later one `k_step` more.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Sequences {
    q: usize,
    k: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    count: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    k_step: Option<usize>,
}

/// The queries and the keys of one sequence. The queries are its newest tokens.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Lengths {
    pub q: usize,
    pub k: usize,
}

/// One head of one token.
#[derive(Clone, Copy)]
pub struct Place {
    pub sequence: usize,
    /// The index among the sequence's queries or keys.
    pub token: usize,
    pub head: usize,
}

/// One query, for operations that take each query as a row with a length of its own.
#[derive(Clone, Copy)]
pub struct Row {
    pub sequence: usize,
    /// The index among the sequence's queries.
    pub token: usize,
    /// The number of tokens that it sees, its own included. A padding row has 0.
    pub length: usize,
}

/// Sequences that follow one another along one axis.
pub struct Packing {
    /// Where each sequence starts, and then where the last one ends.
    pub offsets: Vec<usize>,
}

pub fn check(batch: &[Sequences]) -> Result<()> {
    let mut sequences = 0.0;
    let mut tokens = 0.0;
    for entry in batch {
        let count = entry.count.unwrap_or(1) as f64;
        let mean_keys = entry.k as f64 + entry.k_step.unwrap_or(0) as f64 * (count - 1.0) / 2.0;
        sequences += count;
        tokens += count * mean_keys.max(entry.q as f64);
    }
    ensure!(
        sequences <= MAX_SEQUENCES as f64 && tokens <= MAX_TOKENS as f64,
        "`batch` has {tokens} tokens in {sequences} sequences, \
         past the limit of {MAX_TOKENS} tokens or {MAX_SEQUENCES} sequences"
    );
    Ok(())
}

impl Sequences {
    pub fn count(&self) -> usize {
        self.count.unwrap_or(1)
    }

    pub fn lengths(self) -> impl Iterator<Item = Lengths> {
        let step = self.k_step.unwrap_or(0);
        (0..self.count()).map(move |at| Lengths { q: self.q, k: self.k + at * step })
    }
}

impl Place {
    /// Turns the place of a query into that of the same token among the keys.
    pub fn among_keys(self, lengths: &[Lengths]) -> Self {
        let Lengths { q, k } = lengths[self.sequence];
        Self { token: self.token + k - q, ..self }
    }
}

impl Packing {
    pub fn new(lengths: impl Iterator<Item = usize>) -> Self {
        let mut offsets = vec![0];
        for length in lengths {
            offsets.push(offsets[offsets.len() - 1] + length);
        }
        Self { offsets }
    }

    pub fn tokens(&self) -> usize {
        self.offsets[self.offsets.len() - 1]
    }

    /// What a row of a [tokens, heads, width] tensor holds.
    pub fn place(&self, row: usize, heads: usize) -> Place {
        let sequence = self.offsets.partition_point(|offset| *offset <= row / heads) - 1;
        Place { sequence, token: row / heads - self.offsets[sequence], head: row % heads }
    }
}
