//! The TurboQuant cache: keys as FP8 or as rotated codebook indices, and values on a uniform grid.

pub mod attention;
pub mod codec;
pub mod decode;
pub mod encode;
#[cfg(test)]
mod tests;

use crate::bind::Binder;
use crate::confusion::Confusion;
use crate::error::require;
use crate::operation::within;
use crate::turboquant::Slot;
use crate::{DType, Result, Scope, Tensor};

const STRIDE_FROM_CONTENT: Confusion = Confusion::new(
    "page-stride-from-content",
    "takes the page stride from the size of a page's content, and so ignores its padding",
    |call| {
        call.inputs
            .get("cache")
            .filter(|cache| cache.view.strides[0] == cache.view.width())
            .map(drop)
    },
);
const KEYS_AS_E4M3: Confusion = Confusion::new(
    "keys-as-e4m3",
    "has e4m3 keys, as on SM 8.9 and up (if it always does, declare fixed key_fp8_format \"e4m3\")",
    |call| call.set("key_fp8_format", "e4m3"),
);
const KEYS_AS_E4B15: Confusion = Confusion::new(
    "keys-as-e4b15",
    "has e4b15 keys, as on Ampere (if it always does, declare fixed key_fp8_format \"e4b15\")",
    |call| call.set("key_fp8_format", "e4b15"),
);
const NORM_UNCORRECTED: Confusion =
    Confusion::new("norm-not-corrected", "does not give a decoded key its stored length", |_| {
        Some(())
    });

/// A cache of token-major pages.
#[derive(Clone, Copy)]
pub struct Cache<'a> {
    pub pages: Tensor<'a>,
    pub block_size: usize,
    pub heads: usize,
    pub slot_bytes: usize,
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
        };
        let (stride, content, bytes) = (pages.view.width(), cache.content(), cache.slot_bytes);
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
        slot / self.block_size * self.pages.view.width()
            + (slot % self.block_size * self.heads + head) * self.slot_bytes
    }

    fn start_in(&self, scope: &Scope, slot: usize, head: usize) -> usize {
        match scope.confusion == Some(STRIDE_FROM_CONTENT.name) {
            true => (slot * self.heads + head) * self.slot_bytes,
            false => self.start(slot, head),
        }
    }
}
