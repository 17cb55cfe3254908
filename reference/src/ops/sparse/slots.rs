//! `index_to_slot`: from positions in a request to rows of a paged cache.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::indexer::PageTable;
use crate::bind::{Binder, INT};
use crate::confusion::Confusion;
use crate::error::require;
use crate::operation::{parse_params, required, to_params, within};
use crate::{Element, Expected, Inputs, Operation, Output, Params, Result, Rule, Tensor};

const LARGEST: usize = i32::MAX as usize;

pub(super) const STRIDE_IGNORED: Confusion =
    Confusion::new("page-stride-ignored", "takes the page size for the page stride", |call| {
        call.set("page_stride", call.params["page_size"].clone())
    });
pub(super) const BASE_IGNORED: Confusion =
    Confusion::new("base-ignored", "ignores `base`", |call| call.set("base", 0));

pub(crate) const OPERATION: Operation = Operation {
    name: "index_to_slot",
    inputs: &["indices", "page_table", "row_request"],
    outputs: &["slots"],
    signature: |params, inputs| {
        let problem = Problem::bind(params, inputs)?;
        Ok((to_params(&problem.mapping.settings()), vec![problem.output()]))
    },
    expect: |params, inputs, _| Ok(vec![Problem::bind(params, inputs)?.expect()?]),
    confusions: &[
        STRIDE_IGNORED,
        BASE_IGNORED,
        Confusion::new("num-pages-ignored", "maps pages that lie past the cache", |call| {
            call.set("num_pages", serde_json::Value::Null)
        }),
    ],
    ..Operation::with_settings::<Settings>()
};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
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
    pub(super) fn bind(settings: &Settings, binder: &mut Binder<'a, '_>) -> Result<Self> {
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

    fn settings(&self) -> Settings {
        let Self { page_size, page_stride, base, num_pages, .. } = *self;
        Settings { page_size: Some(page_size), page_stride: Some(page_stride), base, num_pages }
    }

    pub(super) fn slot(&self, row: usize, position: f64) -> Result<f64> {
        let (column, offset) =
            (position as usize / self.page_size, position as usize % self.page_size);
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
    pub fn bind(params: &Params, inputs: &Inputs<'a>) -> Result<Self> {
        let mut binder = Binder::new(inputs, OPERATION.inputs)?;
        let indices = binder.required("indices", INT, &["R", "W"])?;
        Ok(Self { indices, mapping: Mapping::bind(&parse_params(params)?, &mut binder)? })
    }

    fn output(&self) -> Output {
        Output::indices("slots", self.indices.shape())
    }

    fn expect(&self) -> Result<Expected> {
        Expected::all_rows(&self.output(), Rule::Exact, |row, slots| {
            for (slot, position) in slots.iter_mut().zip(self.indices.row(row)) {
                *slot = Element::exact(self.mapping.slot(row, position)?);
            }
            Ok(())
        })
    }
}
