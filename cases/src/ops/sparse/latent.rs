//! Fills a cache of latent rows or indexer keys, unquantized or packed.

use anyhow::Result;
use kernproof_reference::mla::Page;
use kernproof_reference::{DType, POISON};

use crate::batch::Place;
use crate::builder::{InputBuilder, Name};
use crate::ops::page_pool::PageShape;
use crate::paging::Paging;

/// Gets a slot and its owner, and fills the row. It returns false to leave NaN there.
pub type Fill<'a> = dyn Fn(usize, Option<Place>, &mut [f64]) -> bool + Sync + 'a;

pub fn shape_of(page: Page) -> PageShape {
    PageShape { tokens: page.size, pitch: page.bytes(true) }
}

pub fn add_packed(
    builder: &mut InputBuilder,
    name: Name,
    paging: &Paging,
    (page, is_padded): (Page, bool),
    fill: &Fill,
) -> Result<()> {
    let shape = [paging.pool_pages(), page.bytes(is_padded)];
    let view = builder.allocate(name, DType::U8, &shape, Some(&paging.resident))?;
    let rule = page.format.scale_rule(None)?;
    builder.memory.write_rows(&view, paging.pages.len(), |at, bytes: &mut [u8]| {
        bytes.fill(POISON);
        let mut values = vec![0.0; page.format.layout().width];
        for row in 0..page.size {
            let (slot, place) = owner(paging, at * page.size + row);
            if fill(slot, place, &mut values) {
                page.encode(rule, &values, (bytes, row));
            }
        }
        paging.pages[at].id
    });
    Ok(())
}

pub fn add_unquantized(
    builder: &mut InputBuilder,
    name: Name,
    paging: &Paging,
    (dtype, width): (DType, usize),
    fill: &Fill,
) -> Result<()> {
    let size = paging.page_size;
    let resident = paging.resident.iter().map(|pages| pages.start * size..pages.end * size);
    let shape = [paging.pool_pages() * size, width];
    let view = builder.allocate(name, dtype, &shape, Some(&Vec::from_iter(resident)))?;
    builder.memory.write_rows(&view, paging.pages.len() * size, |at, values| {
        let (slot, place) = owner(paging, at);
        if !fill(slot, place, values) {
            values.fill(f64::NAN);
        }
        slot
    });
    Ok(())
}

/// The slot and the token of a row, counting through the pages that exist.
fn owner(paging: &Paging, at: usize) -> (usize, Option<Place>) {
    let page = paging.pages[at / paging.page_size];
    let row = at % paging.page_size;
    let place = page.owner.map(|(sequence, first)| Place { sequence, token: first + row, head: 0 });
    (page.id * paging.page_size + row, place)
}
