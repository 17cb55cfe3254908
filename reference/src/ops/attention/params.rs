//! The parameters of `attention`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::PQdq;
use crate::Result;
use crate::error::require;
use crate::nvfp4::{Qdq, UNIT_AMAX};
use crate::ops::LseBase;
use crate::ops::descales::{DescaleLayout, KvFormat};
use crate::ops::pages::{KvLayout, MAX_KEYS};
use crate::params::{parse_params, require_finite, within};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    /// Multiplies q·k, but no bias or mask. Null is 1/sqrt(Dk).
    pub scale: Option<f64>,
    /// Hides the keys after the query's position.
    pub causal: bool,
    /// Puts query i at position i + Lk - Lq, or with `top_left` at i. Windows and biases use that position too.
    pub causal_align: Align,
    /// Keys visible before the position; -1 is no limit. A model's window of W tokens is W - 1.
    pub window_left: i64,
    /// Keys visible after the position; -1 is no limit.
    pub window_right: i64,
    /// c > 0 turns a score x into c·tanh(x/c).
    pub softcap: f64,
    /// The queries and the keys that one entry of `mask` covers.
    pub mask_block: [usize; 2],
    /// The keys that `mask` covers: all, or as many of the last as there are queries, as in a draft tree.
    pub mask_keys: MaskKeys,
    /// Above 0, a query sees only the keys in its own chunk of this number of positions.
    pub chunk_size: usize,
    /// With `nvfp4`, each byte of the caches holds two E2M1 codes, and the descales are their block scales.
    pub kv_format: KvFormat,
    /// The order of V's block scales within a page.
    pub v_descale_layout: DescaleLayout,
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
    /// Quantizes and dequantizes K. Not for an operand that is FP8 or has a scale.
    pub k_qdq: Qdq,
    /// Quantizes and dequantizes V. Not for an operand that is FP8 or has a scale.
    pub v_qdq: Qdq,
    /// Quantizes and dequantizes the softmax weights, before they multiply V.
    pub p_qdq: PQdq,
    /// The magnitude that sets the global scale of Q. Null is the largest in all of `q`.
    pub q_amax: Option<f64>,
    /// The magnitude that sets the global scale of K, when `k_qdq` is on.
    pub k_amax: f64,
    /// The magnitude that sets the global scale of V, when `v_qdq` is on.
    pub v_amax: f64,
    /// The magnitude that sets the global scale of the softmax weights, when `p_qdq` is on.
    pub p_amax: f64,
    /// Whole blocks of V were quantized when they were written.
    pub v_cache_quantized: bool,
    /// Keys in a tile of the schedule. A kernel with another schedule declares it as `fixed`.
    pub kv_tile: usize,
    /// The number of parts that the tiles are split into. Each has its own running maximum.
    pub kv_splits: usize,
    /// Queries that decide together to skip a tile.
    pub q_tile: usize,
    /// Keeps this number of every `sparsity_m` scores; 0 is off.
    pub sparsity_n: usize,
    /// The size of a group of scores under N:M sparsity: 4 or 8.
    pub sparsity_m: usize,
    /// The number of first keys that N:M sparsity never drops.
    pub dense_sink_tokens: usize,
    /// The number of most recent keys that N:M sparsity never drops.
    pub dense_recent_tokens: usize,
    /// A tile is skipped if all its weights are below this share of the largest so far; 0 is off.
    pub skip_softmax_threshold: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Align {
    BottomRight,
    TopLeft,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum MaskKeys {
    All,
    Newest,
}

impl Default for Params {
    fn default() -> Self {
        Self {
            scale: None,
            causal: false,
            causal_align: Align::BottomRight,
            window_left: -1,
            window_right: -1,
            softcap: 0.0,
            mask_block: [1, 1],
            mask_keys: MaskKeys::All,
            chunk_size: 0,
            kv_format: KvFormat::Plain,
            v_descale_layout: DescaleLayout::Linear,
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

impl Params {
    /// Parses and validates the parameters of a call.
    pub fn parse(params: &crate::Params) -> Result<Self> {
        let parsed: Self = parse_params(params)?;
        parsed.validate().map(|()| parsed)
    }

    pub(super) fn validate(&self) -> Result<()> {
        for (name, value) in [
            ("scale", self.scale.unwrap_or(1.0)),
            ("softcap", self.softcap),
            ("q_scale", self.q_scale),
            ("k_scale", self.k_scale),
            ("v_scale", self.v_scale),
        ] {
            require_finite(name, value)?;
        }
        require!(self.softcap >= 0.0, "`softcap` is {}; it cannot be negative", self.softcap);
        for (side, window) in [("left", self.window_left), ("right", self.window_right)] {
            require!(window >= -1, "`window_{side}` is {window}; the least is -1, for no limit");
        }
        for size in self.mask_block {
            within("mask_block", size, 1..=MAX_KEYS)?;
        }
        within("chunk_size", self.chunk_size, 0..=i32::MAX as usize)?;
        self.validate_lossy()
    }

    pub fn scale_for(&self, head_size: usize) -> f64 {
        self.scale.unwrap_or(1.0 / (head_size as f64).sqrt())
    }
}
