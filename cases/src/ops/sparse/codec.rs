//! The cases of `mla_cache_encode` and `mla_cache_decode`.

use anyhow::{Context, Result};
use kernproof_reference::call::Call;
use kernproof_reference::mla::{CacheFormat, Page, RowLayout};
use kernproof_reference::ops::sparse::cache;
use kernproof_reference::{DType, Format};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Tag;
use crate::builder::InputBuilder;
use crate::common::{Common, Design};
use crate::cost::Cost;
use crate::footprint::Footprint;
use crate::knobs::MAX_WIDTH;
use crate::ops::page_pool::PAGE_SIZE;
use crate::random::Random;
use crate::recipe::{Link, Recipe};
use crate::released::elements_of_new_tokens;
use crate::shrink::{Change, fewer};
use crate::step::Step;
use crate::values::{fill_with, rounding_edges};

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
struct PackedPages {
    /// The rows in a page, and the parameter of this name.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    page_size: Option<usize>,
    #[serde(rename = "params.format")]
    format: Option<CacheFormat>,
    #[serde(rename = "params.pad_page")]
    pad_page: Option<bool>,
}

impl PackedPages {
    fn page(&self) -> Result<Page> {
        let format = self.format.context("parameter `format` is missing")?;
        Ok(Page::new(format, "page_size", self.page_size.unwrap_or(1))?)
    }

    /// The shape of the cache that holds this number of rows.
    fn shape(&self, rows: usize) -> Result<[usize; 2]> {
        let page = self.page()?;
        Ok([rows.div_ceil(page.size), page.bytes(self.pad_page != Some(false))])
    }
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Encode {
    #[serde(flatten)]
    pages: PackedPages,
    /// Multiplies the rows.
    magnitude: f64,
}

impl Default for Encode {
    fn default() -> Self {
        Self { pages: PackedPages::default(), magnitude: 1.0 }
    }
}

impl Recipe for Encode {
    type Op = cache::MlaCacheEncode;
    const DESIGNS: &[Design] = &[Design::Normal, Design::Edges];
    const LINKS: &[Link] = &[PAGE_SIZE];
    const TAGS: &[(Tag, &str)] = &[];

    fn check(&self, _: &Common) -> Result<()> {
        Ok(())
    }

    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>> {
        let Common { dtype, design, .. } = *builder.common;
        let layout = self.pages.page()?.format.layout();
        let mut edges = rounding_edges(layout.code);
        edges.retain(|x| f64::from(x.abs()) <= layout.code.largest());
        let largest = dtype.largest();
        builder.generate("rows", dtype, &[builder.tokens()?, layout.width], |random, _, row| {
            magnitudes(&layout, random, row);
            if design == Design::Edges {
                for (at, group) in row[..layout.coded].chunks_mut(layout.group).enumerate() {
                    on_edges(layout.code, &edges, random.named("edges").at(at), group);
                }
            }
            row.iter_mut().for_each(|x| *x = (*x * self.magnitude).clamp(-largest, largest));
        })?;
        builder.call(&["rows"])
    }

    fn cost(&self, step: &Step) -> Cost {
        Cost::of_elements(elements_of_new_tokens(step))
    }

    fn footprint(&self, step: &Step) -> Result<Footprint> {
        let rows = step.common().queries();
        let width = self.pages.page()?.format.layout().width;
        Ok(Footprint::new(step).input("rows", step.common().dtype, &[rows, width]).output(
            "cache",
            DType::U8,
            &self.pages.shape(rows)?,
        ))
    }

    fn smaller(&self) -> Vec<Change> {
        fewer("page_size", self.pages.page_size, 1)
    }
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Decode {
    #[serde(flatten)]
    pages: PackedPages,
}

impl Recipe for Decode {
    type Op = cache::MlaCacheDecode;
    const DESIGNS: &[Design] = &[Design::Normal, Design::Edges];
    const LINKS: &[Link] = &[PAGE_SIZE];
    const TAGS: &[(Tag, &str)] = &[];

    fn check(&self, _: &Common) -> Result<()> {
        Ok(())
    }

    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>> {
        let design = builder.common.design;
        let page = self.pages.page()?;
        let layout = page.format.layout();
        let rule = page.format.scale_rule(None)?;
        let [codes, ..] = page.planes();
        let shape = self.pages.shape(builder.tokens()?)?;
        builder.generate("cache", DType::U8, &shape, |random, _, values| {
            let mut bytes = vec![0xA5; values.len()];
            let mut x = vec![0.0; layout.width];
            for row in 0..page.size {
                magnitudes(&layout, random.at(row), &mut x);
                page.encode(rule, &x, (&mut bytes, row));
                if design == Design::Edges {
                    // Every byte occurs, NaN included.
                    let codes =
                        &mut bytes[codes.start + row * codes.pitch..][..layout.code_bytes()];
                    codes
                        .iter_mut()
                        .enumerate()
                        .for_each(|(at, code)| *code = (at + 131 * row) as u8);
                }
            }
            DType::U8.decode(&bytes, values, |byte| byte);
        })?;
        builder.call(&["cache"])
    }

    fn cost(&self, step: &Step) -> Cost {
        Cost::of_elements(elements_of_new_tokens(step))
    }

    fn footprint(&self, step: &Step) -> Result<Footprint> {
        let page = self.pages.page()?;
        let shape @ [pages, _] = self.pages.shape(step.common().queries())?;
        Ok(Footprint::new(step).input("cache", DType::U8, &shape).output(
            "rows",
            DType::BF16,
            &[pages * page.size, page.format.layout().width],
        ))
    }

    fn smaller(&self) -> Vec<Change> {
        fewer("page_size", self.pages.page_size, 1)
    }
}

/// Makes normal values, whose size differs by up to eight decades from group to group.
fn magnitudes(layout: &RowLayout, random: Random, row: &mut [f64]) {
    for (at, group) in row.chunks_mut(layout.group).enumerate() {
        random.at(at).fill(libm::exp10(8.0 * random.uniform(at) - 5.5), group);
    }
}

/// Makes a group of zeros, or one whose scale is a power of two and whose values lie on and beside ties.
fn on_edges(code: Format, edges: &[f32], random: Random, group: &mut [f64]) {
    let scale = libm::exp2(random.named("scale").below(0, 28) as f64 - 22.0);
    match random.named("kind").below(0, 6) {
        0 => fill_with(group, |at| if at % 3 == 0 { -0.0 } else { 0.0 }),
        // The largest value lies just past a power of two's reach.
        1 => group[0] = code.largest() * scale * (1.0 + 1.0 / 128.0),
        _ => {
            fill_with(group, |at| f64::from(edges[random.below(at, edges.len())]) * scale);
            group[random.named("largest").below(0, group.len())] = code.largest() * scale;
        }
    }
}
