//! A layer of a model, as far as its cache goes, and the bytes of its page.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{positive, product, sum};
use crate::error::{refuse, require};
use crate::params::within;
use crate::turboquant::Preset;
use crate::{Error, Result};

pub(super) const MAX_LAYERS: usize = 1 << 14;
const MAX_HEAD_SIZE: u64 = 1 << 32;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Layer {
    pub kind: Kind,
    /// Tokens in a block. It affects no size of a state.
    #[serde(default = "sixteen")]
    pub block_size: u64,
    #[serde(default = "one")]
    pub num_kv_heads: u64,
    /// For `mla`, the latent and the rotary key together.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub head_size: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub head_size_v: Option<u64>,
    #[serde(default)]
    pub cache_dtype: CacheType,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sliding_window: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub states: Option<Vec<State>>,
    /// A page size that was imposed earlier.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub page_size_padded: Option<u64>,
    /// The number of consecutive copies of this layer, for `plan_kv_cache`.
    #[serde(default = "one")]
    pub count: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Full,
    SlidingWindow,
    Mla,
    Mamba,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum CacheType {
    Float32,
    #[default]
    Bfloat16,
    Float16,
    Fp8,
    Fp8PerTokenHead,
    Int8PerTokenHead,
    Nvfp4,
    TurboquantK8v4,
    #[serde(rename = "turboquant_4bit_nc")]
    Turboquant4bitNc,
    TurboquantK3v4Nc,
    #[serde(rename = "turboquant_3bit_nc")]
    Turboquant3bitNc,
    Fp8DsMla,
    Nvfp4DsMla,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct State {
    pub shape: Vec<u64>,
    pub dtype: StateType,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum StateType {
    Float32,
    Bfloat16,
    Float16,
}

fn sixteen() -> u64 {
    16
}

fn one() -> u64 {
    1
}

impl CacheType {
    pub(super) fn preset(self) -> Option<Preset> {
        Preset::deserialize(json!(self)).ok()
    }
}

impl Layer {
    /// A layer with every optional field at its default.
    pub fn new(kind: Kind) -> Self {
        Self {
            kind,
            block_size: sixteen(),
            num_kv_heads: one(),
            head_size: None,
            head_size_v: None,
            cache_dtype: CacheType::default(),
            sliding_window: None,
            states: None,
            page_size_padded: None,
            count: one(),
        }
    }

    pub(super) fn head_size(&self) -> Result<u64> {
        let size = self.head_size.ok_or_else(|| Error::new("`head_size` is missing"))?;
        within("head_size", size, 1..=MAX_HEAD_SIZE)
    }

    /// The bytes of one token in all heads of an attention layer.
    pub(super) fn token_bytes(&self) -> Result<u64> {
        use CacheType::*;
        let key = self.head_size()?;
        let dtype = self.cache_dtype;
        let is_mla = self.kind == Kind::Mla;
        let value = within("head_size_v", self.head_size_v.unwrap_or(key), 1..=MAX_HEAD_SIZE)?;
        let elements = if is_mla { key } else { key + value };
        let slot = match (dtype, is_mla, dtype.preset()) {
            (Float32, ..) => 4 * elements,
            (Bfloat16 | Float16, ..) => 2 * elements,
            (Fp8, ..) => elements,
            (Fp8PerTokenHead | Int8PerTokenHead, false, _) => elements + 8,
            (Nvfp4, false, _) if key != value => {
                refuse!("nvfp4 needs equal head sizes, not {key} and {value}")
            }
            (Nvfp4, false, _) => 2 * (key / 2 + key / 16),
            (_, false, Some(preset)) => preset.slot_bytes(key as usize) as u64,
            (Fp8DsMla, true, _) => 656,
            (Nvfp4DsMla, true, _) => 352,
            _ => refuse!(
                "a layer of kind {} has no `cache_dtype` {}",
                json!(self.kind),
                json!(dtype)
            ),
        };
        let heads = positive("num_kv_heads", self.num_kv_heads)?;
        require!(heads == 1 || !is_mla, "`num_kv_heads` is {heads}; an mla layer has 1");
        product("a token", &[heads, positive("a slot", slot)?])
    }

    /// The bytes of a page that are no padding.
    pub fn content(&self) -> Result<u64> {
        let block = positive("block_size", self.block_size)?;
        if self.kind != Kind::Mamba {
            return product("a page", &[block, self.token_bytes()?]);
        }
        let states = self.states.as_deref().unwrap_or_default();
        require!(!states.is_empty(), "`states` is missing or empty");
        let bytes = |state: &State| {
            require!(!state.shape.contains(&0), "a state has the shape {:?}", state.shape);
            let element = if state.dtype == StateType::Float32 { 4 } else { 2 };
            product("a state", &[&state.shape[..], &[element]].concat())
        };
        sum("a page", states.iter().map(bytes).collect::<Result<Vec<_>>>()?)
    }

    pub fn page(&self) -> Result<u64> {
        if self.kind == Kind::SlidingWindow {
            positive(
                "sliding_window",
                self.sliding_window.ok_or_else(|| Error::new("`sliding_window` is missing"))?,
            )?;
        }
        let content = self.content()?;
        let padded = self.page_size_padded;
        let page = padded.unwrap_or(content);
        require!(
            page >= content,
            "`page_size_padded` is {page}, below the content of {content} bytes"
        );
        positive("page_size_padded", page)
    }

    /// The same layer with this block size, in a page of `page` bytes.
    pub(super) fn in_page(&self, block_size: u64, page: u64) -> Result<Self> {
        let layer = Self { block_size, page_size_padded: None, ..self.clone() };
        let is_padded = layer.content()? != page || self.page_size_padded == Some(page);
        Ok(Self { page_size_padded: is_padded.then_some(page), ..layer })
    }
}

/// The page of each layer of a list, which this validates.
pub(super) fn pages(layers: &[Layer]) -> Result<Vec<u64>> {
    let count = layers.len();
    require!(
        (1..=MAX_LAYERS).contains(&count),
        "`layers` has {count} entries; the limits are 1 and {MAX_LAYERS}"
    );
    let page = |(at, layer): (usize, &Layer)| {
        layer.page().map_err(|cause| Error::new(format!("layer {at}: {cause}")))
    };
    layers.iter().enumerate().map(page).collect()
}
