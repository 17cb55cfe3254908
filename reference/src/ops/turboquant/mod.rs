//! The TurboQuant cache: keys as FP8 or as rotated codebook indices, and values on a uniform grid.

pub mod attention;
pub mod codec;
mod confusions;
pub mod decode;
pub mod encode;
#[cfg(test)]
mod tests;

use crate::bind::Binder;
use crate::error::require;
use crate::params::within;
use crate::turboquant::Slot;
use crate::{DType, Result, Tensor};

/// A cache of token-major pages.
#[derive(Clone, Copy)]
pub struct Cache<'a> {
    pub pages: Tensor<'a>,
    pub block_size: usize,
    pub heads: usize,
    pub slot_bytes: usize,
    /// The bytes from one page to the next, padding included.
    page_stride: usize,
}

impl<'a> Cache<'a> {
    fn bind(
        binder: &mut Binder<'a, '_>,
        slot: &Slot,
        block_size: usize,
        heads: usize,
    ) -> Result<Self> {
        let pages = binder.required("cache", &[DType::U8], &["blocks", "P"])?;
        let cache = Self {
            pages,
            block_size: within("block_size", block_size, 1..=1 << 24)?,
            heads,
            slot_bytes: slot.bytes(),
            page_stride: pages.view.width(),
        };
        let stride = cache.page_stride;
        let content = cache.content();
        let bytes = cache.slot_bytes;
        require!(
            stride >= content,
            "`cache` has pages of {stride} bytes; {block_size} tokens of {heads} heads of {bytes} take {content}"
        );
        require!(pages.view.strides[1] == 1, "the bytes of a page of `cache` are not contiguous");
        Ok(cache)
    }

    fn content(&self) -> usize {
        self.block_size * self.heads * self.slot_bytes
    }

    pub fn slots(&self) -> usize {
        self.pages.shape()[0] * self.block_size
    }

    /// The element of `cache` at which one head of a slot starts.
    pub fn start(&self, slot: usize, head: usize) -> usize {
        slot / self.block_size * self.page_stride
            + (slot % self.block_size * self.heads + head) * self.slot_bytes
    }
}
