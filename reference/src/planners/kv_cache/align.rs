//! `align_hybrid_block_size`: grows the attention block until its page covers a state.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::layer::{Kind, Layer};
use super::{lcm, positive, product, round_up};
use crate::error::require;
use crate::params::required;
use crate::planners::Planner;
use crate::{Error, Params, Result};

/// MLA kernels take no smaller block.
const MLA_BLOCK: u64 = 128;

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Align {
    /// Required. A `full` or `mla` layer, with the block size that is asked for.
    pub attention: Option<Layer>,
    /// Required. A `mamba` layer.
    pub mamba: Option<Layer>,
    /// The smallest block that the attention kernel takes.
    pub kernel_block_size: u64,
    /// Some attention layers of a TurboQuant model keep a 16-bit cache.
    pub skip_layers: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Aligned {
    pub block_size: u64,
    pub page_bytes: u64,
    pub mamba_padding_bytes: u64,
}

impl Default for Align {
    fn default() -> Self {
        Self { attention: None, mamba: None, kernel_block_size: 16, skip_layers: false }
    }
}

impl Align {
    /// The bytes of a token, and those of the state.
    fn sizes(&self) -> Result<(u64, u64)> {
        let attention = required("attention", self.attention.as_ref())?;
        let mamba = required("mamba", self.mamba.as_ref())?;
        require!(
            matches!(attention.kind, Kind::Full | Kind::Mla),
            "`attention` must be of kind full or mla"
        );
        require!(mamba.kind == Kind::Mamba, "`mamba` must be of kind mamba");
        for (name, layer) in [("attention", attention), ("mamba", mamba)] {
            layer.page().map_err(|cause| Error::new(format!("`{name}`: {cause}")))?;
        }
        let mut token = Layer { head_size_v: None, ..attention.clone() }.token_bytes()?;
        if self.skip_layers && attention.cache_dtype.preset().is_some() {
            token = lcm(
                "a token",
                token,
                product("a token", &[4, attention.num_kv_heads, attention.head_size()?])?,
            )?;
        }
        Ok((token, mamba.content()?))
    }

    pub fn plan(&self) -> Result<Aligned> {
        let (token, state) = self.sizes()?;
        let attention = required("attention", self.attention.as_ref())?;
        let kernel = positive("kernel_block_size", self.kernel_block_size)?;
        let unit = kernel.max(attention.block_size).max(if attention.kind == Kind::Mla {
            MLA_BLOCK
        } else {
            1
        });
        let block_size =
            round_up("a block", round_up("a block", state.div_ceil(token), unit)?, kernel)?;
        let page_bytes = product("a page", &[block_size, token])?;
        Ok(Aligned { block_size, page_bytes, mamba_padding_bytes: page_bytes - state })
    }

    fn audit(&self, theirs: &Aligned) -> Result<()> {
        let (token, state) = self.sizes()?;
        let Aligned { block_size, page_bytes, mamba_padding_bytes } = theirs;
        let asked = required("attention", self.attention.as_ref())?.block_size;
        let kernel = self.kernel_block_size;
        let is_usable = *block_size >= asked && block_size.is_multiple_of(kernel);
        require!(
            is_usable,
            "`block_size` is {block_size}; it must be at least {asked} and a multiple of {kernel}"
        );
        let page = product("a page", &[*block_size, token])?;
        require!(
            *page_bytes == page,
            "`page_bytes` is {page_bytes}, but {block_size} tokens take {page}"
        );
        require!(page >= state, "the page of {page} bytes does not hold the state of {state}");
        require!(
            *mamba_padding_bytes == page - state,
            "`mamba_padding_bytes` is {mamba_padding_bytes}, not {}",
            page - state
        );
        Ok(())
    }
}

impl Planner for Align {
    const NAME: &str = "align_hybrid_block_size";

    type Answer = Aligned;

    fn answer(&self) -> Result<Aligned> {
        self.plan()
    }

    fn faults(&self, theirs: &Params) -> Vec<String> {
        self.faults_by_rules(self.plan().is_ok(), theirs, |theirs| self.audit(theirs))
    }
}
