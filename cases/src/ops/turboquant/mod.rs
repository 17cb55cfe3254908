//! The cases of the TurboQuant operations, and the packed cache that they share.

pub mod attention;
pub mod codec;
pub mod hybrid;
mod presets;

use anyhow::{Result, ensure};
use kernproof_reference::ops::turboquant::encode::Params;
use kernproof_reference::turboquant::{KeyFormat, Preset, Slot};
use kernproof_reference::{DType, POISON, View};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::attention_layer::AttentionLayer;
use super::designer::Designer;
use super::page_pool::{PagePool, PageShape};
use crate::batch::{Lengths, Place};
use crate::builder::InputBuilder;
use crate::common::{Common, Unused};
use crate::footprint::Footprint;
use crate::knobs::count;
use crate::paging::Paging;
use crate::shrink::{Change, fewer, narrower};
use crate::values::STALE_SPREAD;

/// A page may hold a megabyte of padding, so this number of unused slots take turns.
const STALE_SLOTS: usize = 61;

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PackedCache {
    #[serde(flatten)]
    layer: AttentionLayer,
    #[serde(flatten)]
    pool: PagePool,
    /// The bytes after the content of each page.
    #[schemars(range(max = 1_usize << 30))]
    page_padding: usize,
    #[serde(rename = "params.preset")]
    preset: Option<Preset>,
    #[serde(rename = "params.key_fp8_format")]
    key_format: KeyFormat,
    #[serde(rename = "params.block_size")]
    block_size: Option<usize>,
}

impl Default for PackedCache {
    fn default() -> Self {
        Self {
            layer: AttentionLayer::default(),
            pool: PagePool::default(),
            page_padding: 0,
            preset: None,
            key_format: Params::default().key_fp8_format,
            block_size: None,
        }
    }
}

impl PackedCache {
    fn slot(&self) -> Result<Slot> {
        Ok(Slot::new(self.preset, self.key_format, self.layer.head_size)?)
    }

    /// The tokens in a page.
    fn block_size(&self) -> Result<usize> {
        Ok(count("block_size", self.block_size)?.unwrap_or(Params::default().block_size))
    }

    fn page(&self) -> Result<PageShape> {
        let tokens = self.block_size()?;
        let content = tokens * self.layer.kv_heads * self.slot()?.bytes();
        Ok(PageShape { tokens, pitch: content + self.page_padding })
    }

    /// Adds `cache` with the first `cached` keys of each sequence, unless it exists.
    fn add<'b>(
        &self,
        builder: &'b mut InputBuilder,
        designer: &Designer,
        cached: &(dyn Fn(&Lengths) -> usize + Sync),
    ) -> Result<&'b Paging> {
        let paging = match builder.tensors.paging.take() {
            Some(paging) if builder.tensors.has("cache") => paging,
            _ => {
                ensure!(
                    builder.common.decode_steps == 0,
                    "a TurboQuant cache has no `decode_steps`"
                );
                let page = self.page()?;
                let at_least_one_key =
                    |lengths: &Lengths| Lengths { k: lengths.k.max(1), ..*lengths };
                let lengths = Vec::from_iter(builder.lengths.iter().map(at_least_one_key));
                let paging = self.pool.deal(&lengths, page, builder.random.named("cache"));
                let shape = [paging.pool_pages(), page.pitch];
                let view = builder.allocate("cache", DType::U8, &shape, Some(&paging.resident))?;
                self.fill(builder, designer, (&view, &paging), cached)?;
                paging
            }
        };
        Ok(builder.tensors.paging.insert(paging))
    }

    /// Fills the pages of a cache. Padding holds what unused slots do: other slots, or NaN.
    fn fill(
        &self,
        builder: &mut InputBuilder,
        designer: &Designer,
        (cache, paging): (&View, &Paging),
        cached: &(dyn Fn(&Lengths) -> usize + Sync),
    ) -> Result<()> {
        let InputBuilder { common, lengths, random, .. } = *builder;
        let slot = self.slot()?;
        let heads = self.layer.kv_heads;
        let stale_slot = |number: usize| {
            let mut bytes = vec![POISON; slot.bytes()];
            if common.unused == Unused::Stale {
                let stale = random.named("stale").at(number);
                let mut key = vec![0.0; slot.width];
                let mut value = vec![0.0; slot.width];
                designer.stale_key(stale, &mut key);
                stale.named("value").fill(STALE_SPREAD, &mut value);
                slot.encode(&key, &value, &mut bytes);
            }
            bytes
        };
        let stale_slots = Vec::from_iter((0..STALE_SLOTS).map(stale_slot));
        builder.memory.write_rows(cache, paging.pages.len(), |at, bytes: &mut [u8]| {
            let page = paging.pages[at];
            for (number, bytes) in bytes.chunks_mut(slot.bytes()).enumerate() {
                bytes.copy_from_slice(&stale_slots[(at + number) % STALE_SLOTS][..bytes.len()]);
                if let Some((sequence, first)) = page.owner
                    && number < paging.page_size * heads
                    && first + number / heads < cached(&lengths[sequence])
                {
                    let place =
                        Place { sequence, token: first + number / heads, head: number % heads };
                    let [key, value] = key_and_value(designer, place, slot.width);
                    slot.encode(&key, &value, bytes);
                }
            }
            page.id
        });
        Ok(())
    }

    fn count_cache(&self, footprint: Footprint, common: &Common) -> Result<Footprint> {
        let page = self.page()?;
        let pages = Paging::least_pages(&common.lengths(), page.tokens, 0);
        Ok(footprint.input("cache", DType::U8, &[pages, page.pitch]))
    }

    fn smaller(&self) -> Vec<Change> {
        [
            self.layer.smaller(),
            narrower("head_size", self.layer.head_size),
            fewer("params.block_size", self.block_size, 1),
            fewer("page_padding", self.page_padding, 1),
        ]
        .concat()
    }
}

/// The key and the value of one head of a token, before they are rounded to any type.
fn key_and_value(designer: &Designer, place: Place, width: usize) -> [Vec<f64>; 2] {
    let mut key = vec![0.0; width];
    let mut value = vec![0.0; width];
    designer.key(place, &mut key);
    designer.value(place, &mut value);
    [key, value]
}
