//! `mla_page_bytes`: the size of one page of a packed cache.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::mla::{CacheFormat, Page};
use crate::params::required;
use crate::planners::Planner;

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct PageBytes {
    /// Required. The layout of a packed row.
    format: Option<CacheFormat>,
    /// The rows in a page.
    page_size: usize,
    /// Pads a page of `v4_fp8` to a multiple of 576 bytes.
    pad_page: bool,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Size {
    bytes: usize,
}

impl Default for PageBytes {
    fn default() -> Self {
        Self { format: None, page_size: 1, pad_page: true }
    }
}

impl Planner for PageBytes {
    const NAME: &str = "mla_page_bytes";

    type Answer = Size;

    fn answer(&self) -> Result<Size> {
        let page = Page::new(required("format", self.format)?, "page_size", self.page_size)?;
        Ok(Size { bytes: page.bytes(self.pad_page) })
    }
}
