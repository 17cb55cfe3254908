//! The knobs that all operations on an attention layer's queries, keys and values share.

use anyhow::{Result, ensure};
use kernproof_reference::ops::attention::{Align, Params};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::designer::Designer;
use crate::batch::{MAX_TOKENS, Sequences};
use crate::builder::InputBuilder;
use crate::common::Common;
use crate::cost::Cost;
use crate::knobs::MAX_WIDTH;
use crate::shrink::{Change, below, fewer};

/// The knobs of an attention layer that the designs follow. Every operation that writes or reads such
/// a layer's keys has them, so that its steps agree on the values.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct AttentionLayer {
    /// The number of query heads.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    pub q_heads: usize,
    /// The number of KV heads, which divides `q_heads`.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    pub kv_heads: usize,
    /// The channels of a query or a key.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    pub head_size: usize,
    /// The number of relative logits of each query, Inkling's E. A ladder has rungs at their end.
    #[schemars(range(max = MAX_WIDTH))]
    pub rel_extent: usize,
    /// The tokens in a page. Pages are shuffled, and a ladder has rungs at their edges. TurboQuant's
    /// pages have the parameter `block_size` instead.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    pub page_size: Option<usize>,
    /// How far below zero the design `sunk` puts every score.
    pub depth: f64,
    /// Multiplies V.
    pub magnitude: f64,
    /// Multiplies V from key 32 on.
    pub falloff: f64,
    /// Adds the input `spans`, with spans of about this number of tokens. A ladder has rungs at their ends.
    #[schemars(range(max = MAX_TOKENS))]
    pub spans: usize,
    #[serde(rename = "params.chunk_size")]
    pub chunk_size: usize,
    #[serde(rename = "params.scale")]
    pub scale: Option<f64>,
    #[serde(rename = "params.causal")]
    pub causal: bool,
    #[serde(rename = "params.causal_align")]
    pub causal_align: Align,
    #[serde(rename = "params.window_left")]
    pub window_left: i64,
    #[serde(rename = "params.window_right")]
    pub window_right: i64,
}

impl Default for AttentionLayer {
    fn default() -> Self {
        let Params { scale, causal, causal_align, window_left, window_right, .. } =
            Params::default();
        Self {
            q_heads: 1,
            kv_heads: 1,
            head_size: 128,
            rel_extent: 0,
            page_size: None,
            depth: 24.0,
            magnitude: 1.0,
            falloff: 1.0,
            spans: 0,
            chunk_size: 0,
            scale,
            causal,
            causal_align,
            window_left,
            window_right,
        }
    }
}

impl AttentionLayer {
    pub fn check(&self, common: &Common) -> Result<()> {
        check_groups(self.q_heads, self.kv_heads)?;
        let sequences: usize = common.batch.iter().map(Sequences::count).sum();
        ensure!(
            sequences * self.kv_heads <= MAX_TOKENS,
            "{sequences} sequences times `kv_heads` are past the limit of {MAX_TOKENS}"
        );
        Ok(())
    }

    /// The designer of the values that the steps of this round share.
    pub fn designer<'a>(&'a self, builder: &InputBuilder<'a>) -> Result<Designer<'a>> {
        for (side, window) in [("left", self.window_left), ("right", self.window_right)] {
            ensure!(window >= -1, "`window_{side}` is {window}; the least is -1, for no limit");
        }
        Ok(Designer::new(self, builder.common, builder.lengths, builder.design_random))
    }

    /// The same heads, with the default scale and no mask.
    pub fn unmasked(&self) -> Self {
        let Self { scale, causal, causal_align, window_left, window_right, .. } = Self::default();
        let unbounded = Self { spans: 0, chunk_size: 0, ..self.clone() };
        Self { scale, causal, causal_align, window_left, window_right, ..unbounded }
    }

    /// The number of keys in the window, the query's own included.
    pub fn window(&self) -> Option<usize> {
        usize::try_from(self.window_left).ok().map(|left| left.saturating_add(1))
    }

    /// The cost of attending to every key in the window.
    pub fn cost_of_attention(&self, common: &Common) -> Cost {
        let window = self.window().unwrap_or(usize::MAX);
        let pairs = common.sum_over_sequences(|lengths| lengths.q * lengths.k.min(window)) as f64;
        let elements =
            common.queries() as f64 * self.q_width() + common.keys() as f64 * self.kv_width();
        Cost { elements: 2.0 * elements, products: pairs * self.q_width() }
    }

    /// The cost of writing the new tokens to a cache that holds the others.
    pub fn cost_of_writing(&self, common: &Common) -> Cost {
        Cost::of_elements(2.0 * (common.queries() + common.keys()) as f64 * self.kv_width())
    }

    /// The channels of all query heads of a token.
    pub fn q_width(&self) -> f64 {
        (self.q_heads * self.head_size) as f64
    }

    pub fn kv_width(&self) -> f64 {
        (self.kv_heads * self.head_size) as f64
    }

    /// Makes each size but the head size smaller.
    pub fn smaller(&self) -> Vec<Change> {
        let window = |size: i64| usize::try_from(size).ok();
        [
            fewer_heads(self.q_heads, self.kv_heads),
            fewer("rel_extent", self.rel_extent, 1),
            fewer("params.window_left", window(self.window_left), 1),
            fewer("params.window_right", window(self.window_right), 1),
            fewer("spans", self.spans, 1),
            fewer("params.chunk_size", self.chunk_size, 1),
            fewer("page_size", self.page_size, 1),
        ]
        .concat()
    }
}

pub fn check_groups(q_heads: usize, kv_heads: usize) -> Result<()> {
    ensure!(
        q_heads.is_multiple_of(kv_heads),
        "`q_heads` is {q_heads}, not a multiple of `kv_heads` {kv_heads}"
    );
    Ok(())
}

/// Fewer KV heads, or fewer query heads for each.
pub fn fewer_heads(q_heads: usize, kv_heads: usize) -> Vec<Change> {
    let group = q_heads / kv_heads;
    let fewer_groups = below(kv_heads, 1)
        .map(|fewer| vec![("kv_heads", fewer.into()), ("q_heads", (fewer * group).into())]);
    let smaller_groups = below(group, 1).map(|fewer| vec![("q_heads", (kv_heads * fewer).into())]);
    fewer_groups.chain(smaller_groups).collect()
}
