//! The geometry of a paged KV cache.

use serde::{Deserialize, Serialize};

use crate::bind::{Binder, FLOAT_OR_FP8};
use crate::error::require;
use crate::{Result, Tensor};

/// The order of the axes inside a page: token, head, dim or head, token, dim.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum KvLayout {
    #[default]
    Nhd,
    Hnd,
}

#[derive(Clone, Copy, Debug)]
pub struct Pages {
    pub layout: KvLayout,
    pub count: usize,
    pub size: usize,
    pub heads: usize,
}

impl Pages {
    /// Binds `k_cache` and `v_cache`.
    pub(crate) fn bind<'a>(
        binder: &mut Binder<'a, '_>,
        layout: KvLayout,
    ) -> Result<(Self, Tensor<'a>, Tensor<'a>)> {
        let axes = |dim| match layout {
            KvLayout::Nhd => ["P", "S", "Hkv", dim],
            KvLayout::Hnd => ["P", "Hkv", "S", dim],
        };
        let k = binder.required("k_cache", FLOAT_OR_FP8, &axes("Dk"))?;
        let v = binder.required("v_cache", FLOAT_OR_FP8, &axes("Dv"))?;
        let (count, size, heads) = (binder.size("P"), binder.size("S"), binder.width("Hkv")?);
        require!(size > 0, "`k_cache` has pages of 0 tokens");
        Ok((Self { layout, count, size, heads }, k, v))
    }

    pub fn shape(&self, head_size: usize) -> [usize; 4] {
        match self.layout {
            KvLayout::Nhd => [self.count, self.size, self.heads, head_size],
            KvLayout::Hnd => [self.count, self.heads, self.size, head_size],
        }
    }

    /// The row of a cache tensor that holds one head of a slot.
    pub fn row(&self, slot: usize, head: usize) -> usize {
        match self.layout {
            KvLayout::Nhd => slot * self.heads + head,
            KvLayout::Hnd => (slot / self.size * self.heads + head) * self.size + slot % self.size,
        }
    }
}
