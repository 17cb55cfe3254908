//! The geometry of a paged KV cache.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::descales::KvFormat;
use crate::bind::{Binder, FLOAT_OR_FP8, INT};
use crate::error::{refuse, require};
use crate::{DType, Result, Tensor};

/// The most keys in one sequence.
pub(crate) const MAX_KEYS: usize = 1 << 24;

/// The order of the axes inside a page: token, head, dim or head, token, dim.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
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

/// One sequence's length, and the pages that hold its keys.
pub(crate) struct Table {
    pub keys: usize,
    pub pages: Vec<usize>,
}

impl Pages {
    /// Binds `k_cache` and `v_cache`. Their last axes are Dk and Dv, or half of those in NVFP4.
    pub(crate) fn bind<'a>(
        binder: &mut Binder<'a, '_>,
        layout: KvLayout,
        format: KvFormat,
    ) -> Result<(Self, Tensor<'a>, Tensor<'a>)> {
        let axes = |dim| match layout {
            KvLayout::Nhd => ["P", "S", "Hkv", dim],
            KvLayout::Hnd => ["P", "Hkv", "S", dim],
        };
        let mut cache = |name: &'static str, channels: &'static str, bytes: &'static str| {
            if format == KvFormat::Plain {
                return binder.required(name, FLOAT_OR_FP8, &axes(channels));
            }
            let cache = binder.required(name, &[DType::U8], &axes(bytes))?;
            binder.agree(channels, 2 * cache.view.width(), &format!("`{name}` in NVFP4"))?;
            Ok(cache)
        };
        let k = cache("k_cache", "Dk", "Dk/2")?;
        let v = cache("v_cache", "Dv", "Dv/2")?;
        let count = binder.size("P");
        let size = binder.size("S");
        let heads = binder.width("Hkv")?;
        require!(size > 0, "`k_cache` has pages of 0 tokens");
        Ok((Self { layout, count, size, heads }, k, v))
    }

    /// Binds `block_table` and `seq_lens_k`, for the sequences of `cu_seqlens_q`.
    pub(crate) fn tables(&self, binder: &mut Binder, sequences: usize) -> Result<Vec<Table>> {
        binder.define("B", sequences, "`cu_seqlens_q`");
        let table = binder.required("block_table", INT, &["B", "M"])?;
        let lengths = binder.required("seq_lens_k", INT, &["B"])?.to_vec();
        let columns = binder.size("M");
        let Self { size, count, .. } = *self;
        let sequence = |(b, keys): (usize, f64)| {
            let allowed = (0.0..=MAX_KEYS as f64).contains(&keys);
            require!(allowed, "`seq_lens_k`[{b}] is {keys}; the limits are 0 and {MAX_KEYS}");
            let needed = (keys as usize).div_ceil(size);
            require!(
                needed <= columns,
                "`seq_lens_k`[{b}] is {keys}, but `block_table` has only {columns} pages of {size}"
            );
            let mut pages = vec![0.0; needed];
            table.read(b * columns, &mut pages);
            if let Some(at) = pages.iter().position(|page| !(0.0..count as f64).contains(page)) {
                let page = pages[at];
                refuse!(
                    "`block_table`[{b}, {at}] is page {page}, out of range: the cache has {count} pages"
                );
            }
            Ok(Table {
                keys: keys as usize,
                pages: pages.into_iter().map(|page| page as usize).collect(),
            })
        };
        lengths.into_iter().enumerate().map(sequence).collect()
    }

    pub(crate) fn slot(&self, pages: &[usize], key: usize) -> usize {
        pages[key / self.size] * self.size + key % self.size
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
