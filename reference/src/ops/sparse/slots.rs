//! `index_to_slot`: from positions in a request to rows of a paged cache.
//!
//! ```text
//! slot = base + page_table[request, position / page_size] · page_stride + position % page_size
//! ```
//!
//! A negative position, or one without a page, gives -1.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::indexer::PageTable;
use crate::bind::{Binder, INT};
use crate::error::require;
use crate::params::{required, within};
use crate::probe::Probe;
use crate::{
    Approximation, Confusion, Element, Expected, Op, Output, Result, Rule, Scope, Tensor, Work,
};

const LARGEST: usize = i32::MAX as usize;

pub(super) const STRIDE_IGNORED: Confusion =
    Confusion::new("page-stride-ignored", "takes the page size for the page stride", |call| {
        call.set("page_stride", call.params["page_size"].clone())
    });
pub(super) const BASE_IGNORED: Confusion =
    Confusion::new("base-ignored", "ignores `base`", |call| call.set("base", 0));

pub struct IndexToSlot;

impl Op for IndexToSlot {
    const NAME: &str = "index_to_slot";
    const INPUTS: &[&str] = &["indices", "page_table", "row_request"];
    const OUTPUTS: &[&str] = &["slots"];
    const CONFUSIONS: &[Confusion] = CONFUSIONS;
    const APPROXIMATIONS: &[Approximation] = &[];
    const PROBE: Option<Probe> = None;

    type Params = Params;
    type Problem<'a> = Problem<'a>;

    fn expect(problem: &Problem, _: &Scope) -> Result<Vec<Expected>> {
        let slots = Expected::all_rows(&problem.output(), Rule::Exact, |row, slots| {
            for (slot, position) in slots.iter_mut().zip(problem.indices.row(row)) {
                *slot = Element::exact(problem.mapping.slot(row, position)?);
            }
            Ok(())
        })?;
        Ok(vec![slots])
    }

    fn outputs(problem: &Problem) -> Vec<Output> {
        vec![problem.output()]
    }

    fn work(_: &Problem) -> Work {
        Work::MEMORY_ONLY
    }

    fn bind<'a>(settings: Params, binder: &mut Binder<'a, '_>) -> Result<Problem<'a>> {
        let indices = binder.required("indices", INT, &["R", "W"])?;
        Ok(Problem { indices, mapping: Mapping::bind(&settings, binder)? })
    }

    fn params(problem: &Problem) -> Params {
        problem.mapping.settings()
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    /// Required. Positions in a page.
    pub page_size: Option<usize>,
    /// Slots from one page to the next. Null is `page_size`.
    pub page_stride: Option<usize>,
    /// The slot at which page 0 starts.
    pub base: usize,
    /// Pages from this one on give -1. Null is no limit.
    pub num_pages: Option<usize>,
}

#[derive(Clone, Copy)]
pub struct Mapping<'a> {
    pub table: PageTable<'a>,
    pub page_size: usize,
    pub page_stride: usize,
    pub base: usize,
    pub num_pages: Option<usize>,
}

pub struct Problem<'a> {
    pub indices: Tensor<'a>,
    pub mapping: Mapping<'a>,
}

impl<'a> Mapping<'a> {
    pub(super) fn bind(settings: &Params, binder: &mut Binder<'a, '_>) -> Result<Self> {
        let page_size =
            within("page_size", required("page_size", settings.page_size)?, 1..=LARGEST)?;
        Ok(Self {
            table: PageTable::bind(binder)?,
            page_size,
            page_stride: within(
                "page_stride",
                settings.page_stride.unwrap_or(page_size),
                0..=LARGEST,
            )?,
            base: within("base", settings.base, 0..=LARGEST)?,
            num_pages: settings.num_pages,
        })
    }

    fn settings(&self) -> Params {
        let Self { page_size, page_stride, base, num_pages, .. } = *self;
        Params { page_size: Some(page_size), page_stride: Some(page_stride), base, num_pages }
    }

    pub(super) fn slot(&self, row: usize, position: f64) -> Result<f64> {
        let column = position as usize / self.page_size;
        let offset = position as usize % self.page_size;
        let exists =
            |page: &usize| position >= 0.0 && self.num_pages.is_none_or(|pages| *page < pages);
        let Some(page) = self.table.page(row, column).filter(exists) else { return Ok(-1.0) };
        let slot = page as u128 * self.page_stride as u128 + (self.base + offset) as u128;
        let fits = slot <= LARGEST as u128;
        require!(
            fits,
            "`page_table` maps position {position} of row {row} to slot {slot}, past the range of i32"
        );
        Ok(slot as f64)
    }
}

impl<'a> Problem<'a> {
    fn output(&self) -> Output {
        Output::indices("slots", self.indices.shape())
    }
}

const CONFUSIONS: &[Confusion] = &[
    STRIDE_IGNORED,
    BASE_IGNORED,
    Confusion::new("num-pages-ignored", "maps pages that lie past the cache", |call| {
        call.set("num_pages", serde_json::Value::Null)
    }),
];
