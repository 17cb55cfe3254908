//! The knobs of every operation whose cache is a pool of pages.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Tag;
use crate::batch::Lengths;
use crate::paging::Paging;
use crate::random::Random;
use crate::recipe::Link;

/// For the `TAGS` of a recipe that has a [`PagePool`].
pub const HUGE_OFFSETS: (Tag, &str) = (Tag::HugeOffsets, "pool_elements_log2");
/// For the `LINKS` of a recipe whose operation has the parameter `page_size`.
pub const PAGE_SIZE: Link = Link::Size { param: "page_size", knob: "page_size" };

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PagePool {
    /// The first page in use is page 0. Otherwise that page is unused.
    page_zero: bool,
    /// Puts live pages on both sides of the element whose offset is this power of two, in a sparse pool.
    #[schemars(range(max = 33))]
    pool_elements_log2: Option<u32>,
}

/// The size of a page, in tokens and in elements from one page to the next.
#[derive(Clone, Copy)]
pub struct PageShape {
    pub tokens: usize,
    pub pitch: usize,
}

impl PagePool {
    /// Deals shuffled pages to the sequences. Later ones share the first one's leading tokens.
    pub fn deal_with_prefix(
        &self,
        lengths: &[Lengths],
        page: PageShape,
        shared_prefix: usize,
        random: Random,
    ) -> Paging {
        let far_page = self.pool_elements_log2.map(|bits| (1 << bits) / page.pitch.max(1));
        Paging::new(lengths, page.tokens, shared_prefix, far_page, random.named("pages"))
            .with_page_zero(self.page_zero)
    }

    /// Deals shuffled pages to the sequences.
    pub fn deal(&self, lengths: &[Lengths], page: PageShape, random: Random) -> Paging {
        self.deal_with_prefix(lengths, page, 0, random)
    }
}
