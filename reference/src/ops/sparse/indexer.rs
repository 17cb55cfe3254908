//! `indexer_logits` and `indexer_logits_paged`: parameters, tensors and validation.

use std::ops::Range;

use ndarray::Array2;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::logits::{Keys, Scorer};
use crate::bind::{Binder, FLOAT_OR_E4M3, INT, gather, require_positive};
use crate::confusion::Confusion;
use crate::error::require;
use crate::mla::{CacheFormat, Page};
use crate::operation::{parse_params, require_affordable, to_params};
use crate::ops::pages::MAX_KEYS;
use crate::{DType, Element, Expected, Inputs, Operation, Output, Result, Rule, Scope, Tensor};

pub(super) const INPUTS: &[&str] = &["q", "weights", "k", "k_scale", "k_start", "k_end"];
pub(super) const RELU_MISSING: &str = "relu-missing";
pub(super) const RELU_AFTER_WEIGHT: &str = "relu-after-weight";
const KEY_CHUNK: usize = 512;

pub(super) const CONFUSIONS: &[Confusion] = &[
    Confusion::new(RELU_MISSING, "sums the heads without a ReLU", |_| Some(())),
    Confusion::new(
        RELU_AFTER_WEIGHT,
        "applies the ReLU after the weight, not before",
        |_| Some(()),
    ),
    Confusion::new("k-scale-ignored", "ignores k_scale", |call| call.ignore("k_scale")),
    Confusion::new("k-start-ignored", "ignores k_start", |call| call.ignore("k_start")),
    Confusion::new("scale-missing", "ignores the scale", |call| call.set("scale", 1.0)),
    Confusion::new(
        "logits-not-cleaned",
        "leaves invisible columns unwritten (if it always does, declare fixed clean_logits false)",
        |call| call.set("clean_logits", false),
    ),
];

pub(crate) const LOGITS: Operation = Operation {
    name: "indexer_logits",
    inputs: INPUTS,
    outputs: &["logits"],
    signature: |params, inputs| {
        let settings: Settings = parse_params(params)?;
        let indexer = Indexer::contiguous(settings.scale, inputs)?;
        Ok((to_params(&settings), vec![indexer.output(settings.clean_logits)]))
    },
    expect: |params, inputs, scope| {
        let settings: Settings = parse_params(params)?;
        Indexer::contiguous(settings.scale, inputs)?.expect(settings.clean_logits, scope)
    },
    confusions: CONFUSIONS,
    ..Operation::with_settings::<Settings>()
};

pub(crate) const LOGITS_PAGED: Operation = Operation {
    name: "indexer_logits_paged",
    inputs: &["q", "weights", "cache", "page_table", "row_request", "lengths"],
    outputs: &["logits"],
    signature: |params, inputs| {
        let settings: PagedSettings = parse_params(params)?;
        let indexer = Indexer::paged(&settings, inputs)?;
        Ok((to_params(&settings), vec![indexer.output(settings.clean_logits)]))
    },
    expect: |params, inputs, scope| {
        let settings: PagedSettings = parse_params(params)?;
        Indexer::paged(&settings, inputs)?.expect(settings.clean_logits, scope)
    },
    confusions: CONFUSIONS,
    ..Operation::with_settings::<PagedSettings>()
};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Multiplies every logit. It is positive.
    pub scale: f64,
    /// Invisible columns hold -inf. Otherwise they may hold anything.
    pub clean_logits: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PagedSettings {
    /// Multiplies every logit. It is positive.
    pub scale: f64,
    /// Keys in a page.
    pub page_size: usize,
    /// Invisible columns hold -inf. Otherwise they may hold anything.
    pub clean_logits: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self { scale: 1.0, clean_logits: true }
    }
}

impl Default for PagedSettings {
    fn default() -> Self {
        Self { scale: 1.0, page_size: 64, clean_logits: true }
    }
}

/// The queries of an indexer.
#[derive(Clone, Copy)]
pub struct Queries<'a> {
    pub scale: f64,
    pub q: Tensor<'a>,
    pub weights: Tensor<'a>,
    pub rows: usize,
    pub heads: usize,
    pub width: usize,
}

/// The columns that each row may use.
#[derive(Clone, Copy)]
pub struct Window<'a> {
    pub start: Option<Tensor<'a>>,
    pub end: Option<Tensor<'a>>,
    pub columns: usize,
}

pub struct Indexer<'a> {
    pub queries: Queries<'a>,
    pub keys: KeySource<'a>,
    pub window: Window<'a>,
}

pub enum KeySource<'a> {
    Contiguous { k: Tensor<'a>, scales: Option<Tensor<'a>> },
    Paged { cache: Tensor<'a>, page: Page, table: PageTable<'a> },
}

/// The pages of each request, and the request of each row.
#[derive(Clone, Copy)]
pub struct PageTable<'a> {
    pub pages: Tensor<'a>,
    pub requests: Option<Tensor<'a>>,
}

impl<'a> Queries<'a> {
    pub(super) fn bind(scale: f64, binder: &mut Binder<'a, '_>) -> Result<Self> {
        require_positive("scale", scale)?;
        Ok(Self {
            scale,
            q: binder.required("q", FLOAT_OR_E4M3, &["R", "H", "D"])?,
            weights: binder.required("weights", FLOAT_OR_E4M3, &["R", "H"])?,
            rows: binder.size("R"),
            heads: binder.width("H")?,
            width: binder.width("D")?,
        })
    }

    pub(super) fn require_affordable(&self, rows: usize, keys: usize) -> Result<()> {
        require_affordable(rows as f64 * keys as f64 * (self.heads * self.width) as f64)
    }
}

impl<'a> Window<'a> {
    pub(super) fn bind(binder: &mut Binder<'a, '_>) -> Result<Self> {
        let (start, end) =
            (binder.optional("k_start", INT, &["R"])?, binder.optional("k_end", INT, &["R"])?);
        Self::new(start, end, binder.size("N"))
    }

    fn new(start: Option<Tensor<'a>>, end: Option<Tensor<'a>>, columns: usize) -> Result<Self> {
        require!(columns <= MAX_KEYS, "a row has {columns} columns, past the limit of {MAX_KEYS}");
        Ok(Self { start, end, columns })
    }

    pub fn of(&self, row: usize) -> Range<usize> {
        let end = self.end.map_or(self.columns, |end| self.columns.min(end.get(row) as usize));
        self.start.map_or(0, |start| end.min(start.get(row) as usize))..end
    }
}

impl<'a> PageTable<'a> {
    pub(super) fn bind(binder: &mut Binder<'a, '_>) -> Result<Self> {
        let pages = binder.required("page_table", INT, &["B", "M"])?;
        Ok(Self { pages, requests: binder.optional("row_request", INT, &["R"])? })
    }

    /// `None` where the row's request or the column is outside the table, or the entry is negative.
    pub fn page(&self, row: usize, column: usize) -> Option<usize> {
        let request = self.requests.map_or(row as f64, |requests| requests.get(row));
        let [requests, columns] = [0, 1].map(|axis| self.pages.shape()[axis]);
        let exists = (0.0..requests as f64).contains(&request) && column < columns;
        let page = exists.then(|| self.pages.get(request as usize * columns + column))?;
        (page >= 0.0).then_some(page as usize)
    }
}

impl<'a> Indexer<'a> {
    pub fn contiguous(scale: f64, inputs: &Inputs<'a>) -> Result<Self> {
        let mut binder = Binder::new(inputs, INPUTS)?;
        let queries = Queries::bind(scale, &mut binder)?;
        let k = binder.required("k", FLOAT_OR_E4M3, &["N", "D"])?;
        let scales = binder.optional("k_scale", &[DType::F32], &["N"])?;
        Ok(Self {
            queries,
            keys: KeySource::Contiguous { k, scales },
            window: Window::bind(&mut binder)?,
        })
    }

    pub fn paged(settings: &PagedSettings, inputs: &Inputs<'a>) -> Result<Self> {
        let page = Page::new(CacheFormat::IndexFp8, "page_size", settings.page_size)?;
        let mut binder = Binder::new(inputs, LOGITS_PAGED.inputs)?;
        binder.define("D", page.format.layout().width, "the format index_fp8");
        let queries = Queries::bind(settings.scale, &mut binder)?;
        let (cache, table) = (page.bind(&binder, "cache")?, PageTable::bind(&mut binder)?);
        let lengths = binder.required("lengths", INT, &["R"])?;
        let window = Window::new(None, Some(lengths), binder.size("M") * page.size)?;
        Ok(Self { queries, keys: KeySource::Paged { cache, page, table }, window })
    }

    pub fn key_type(&self) -> DType {
        match self.keys {
            KeySource::Contiguous { k, .. } => k.dtype(),
            KeySource::Paged { .. } => DType::E4M3,
        }
    }

    /// Where a column of the row's window lies among the keys. `None` if it has no page.
    pub fn slot(&self, row: usize, column: usize) -> Option<usize> {
        let KeySource::Paged { cache, page, table } = &self.keys else { return Some(column) };
        let id = table.page(row, column / page.size).filter(|id| *id < cache.shape()[0])?;
        Some(id * page.size + column % page.size)
    }

    fn output(&self, clean: bool) -> Output {
        let logits = Output::float("logits", DType::F32, &[self.queries.rows, self.window.columns]);
        Output { partly_free: !clean, ..logits.along(&["row", "key"]) }
    }

    fn expect(&self, clean: bool, scope: &Scope) -> Result<Vec<Expected>> {
        let rows = scope.tokens(self.queries.rows);
        self.queries.require_affordable(rows.len(), self.window.columns)?;
        let rule = Rule::independent(rows.len() * self.window.columns);
        let logits = Expected::by_rows(&self.output(clean), rule, &rows, |run, logits| {
            logits.fill(Element::exact(if clean { f64::NEG_INFINITY } else { f64::NAN }));
            self.score(rows[run], scope, logits)
        });
        Ok(vec![logits?])
    }

    /// Writes the visible columns of one row.
    pub(super) fn score(&self, row: usize, scope: &Scope, logits: &mut [Element]) -> Result<()> {
        let visible =
            self.window.of(row).filter_map(|column| Some((column, self.slot(row, column)?)));
        let (columns, slots): (Vec<usize>, Vec<usize>) = visible.unzip();
        if columns.is_empty() {
            return Ok(());
        }
        let scorer = Scorer::new(&self.queries, row, self.key_type(), scope)?;
        for (columns, slots) in columns.chunks(KEY_CHUNK).zip(slots.chunks(KEY_CHUNK)) {
            let (values, scales) = self.read_keys(slots)?;
            let keys = Keys { values: values.view(), errors: None };
            columns
                .iter()
                .zip(scorer.logits(&keys, &scales))
                .for_each(|(column, x)| logits[*column] = x);
        }
        Ok(())
    }

    /// Their stored values, and their scales.
    fn read_keys(&self, slots: &[usize]) -> Result<(Array2<f64>, Vec<f64>)> {
        let (name, values, scales): (_, _, Vec<f64>) = match &self.keys {
            KeySource::Contiguous { k, scales } => {
                let scales =
                    slots.iter().map(|slot| scales.map_or(1.0, |scales| scales.get(*slot)));
                ("k_scale", gather("k", *k, slots.iter().copied())?, scales.collect())
            }
            KeySource::Paged { cache, page, .. } => {
                let mut values = Array2::zeros((slots.len(), self.queries.width));
                let mut scales = Vec::new();
                for (slot, row) in slots.iter().zip(values.rows_mut()) {
                    let row = row.into_slice().expect("rows are contiguous");
                    scales.extend(page.unpack(page.locate(*cache, *slot), row));
                    let finite = row.iter().all(|x| x.is_finite());
                    require!(finite, "slot {slot} of `cache` holds NaN, and the call uses it");
                }
                ("cache", values, scales)
            }
        };
        for (slot, scale) in slots.iter().zip(&scales) {
            let usable = *scale > 0.0 && scale.is_finite();
            require!(
                usable,
                "`{name}` gives key {slot} the scale {scale}; it must be positive and finite"
            );
        }
        Ok((values, scales))
    }
}
