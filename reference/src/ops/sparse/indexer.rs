//! `indexer_logits` and `indexer_logits_paged`: how much each key matters to each query.
//!
//! ```text
//! logits[r, j] = scale · k_scale[j] · Σ_h weights[r, h] · relu(q[r, h] · k[j])
//! ```
//!
//! `logits` has that sum with its budget.

use std::collections::HashSet;
use std::ops::Range;

use ndarray::Array2;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::indexer_confusions;
use super::logits::{HeadTerms, Keys, Scorer, weighted_relu};
use crate::bind::{Binder, FLOAT_OR_E4M3, INT, gather};
use crate::error::require;
use crate::mla::{CacheFormat, Page};
use crate::ops::pages::MAX_KEYS;
use crate::params::require_positive;
use crate::probe::Probe;
use crate::scope::require_affordable;
use crate::{
    Approximation, Confusion, DType, Element, Expected, Op, Output, Result, Rule, Scope, Tensor,
    Work,
};

pub(super) const INPUTS: &[&str] = &["q", "weights", "k", "k_scale", "k_start", "k_end"];
const KEY_CHUNK: usize = 512;

pub struct IndexerLogits;

impl Op for IndexerLogits {
    const NAME: &str = "indexer_logits";
    const INPUTS: &[&str] = INPUTS;
    const OUTPUTS: &[&str] = &["logits"];
    const CONFUSIONS: &[Confusion] = &indexer_confusions::of::<Self>();
    const APPROXIMATIONS: &[Approximation] = &[];
    const PROBE: Option<Probe> = Some(super::probes::indexer::probe_logits);

    type Params = Params;
    type Problem<'a> = Problem<'a>;

    fn expect(problem: &Problem, scope: &Scope) -> Result<Vec<Expected>> {
        problem.indexer.expect(problem.settings.clean_logits, scope)
    }

    fn outputs(problem: &Problem) -> Vec<Output> {
        vec![problem.indexer.output(problem.settings.clean_logits)]
    }

    fn work(problem: &Problem) -> Work {
        problem.indexer.work()
    }

    fn bind<'a>(settings: Params, binder: &mut Binder<'a, '_>) -> Result<Problem<'a>> {
        Ok(Problem { indexer: Indexer::contiguous(settings.scale, binder)?, settings })
    }

    fn params(problem: &Problem) -> Params {
        problem.settings.clone()
    }
}

pub struct IndexerLogitsPaged;

impl Op for IndexerLogitsPaged {
    const NAME: &str = "indexer_logits_paged";
    const INPUTS: &[&str] = &["q", "weights", "cache", "page_table", "row_request", "lengths"];
    const OUTPUTS: &[&str] = &["logits"];
    const CONFUSIONS: &[Confusion] = &indexer_confusions::of::<Self>();
    const APPROXIMATIONS: &[Approximation] = &[];
    const PROBE: Option<Probe> = Some(super::probes::indexer::probe_paged_logits);

    type Params = PagedParams;
    type Problem<'a> = PagedProblem<'a>;

    fn expect(problem: &PagedProblem, scope: &Scope) -> Result<Vec<Expected>> {
        problem.indexer.expect(problem.settings.clean_logits, scope)
    }

    fn outputs(problem: &PagedProblem) -> Vec<Output> {
        vec![problem.indexer.output(problem.settings.clean_logits)]
    }

    fn work(problem: &PagedProblem) -> Work {
        problem.indexer.work()
    }

    fn bind<'a>(settings: PagedParams, binder: &mut Binder<'a, '_>) -> Result<PagedProblem<'a>> {
        let page = Page::new(CacheFormat::IndexFp8, "page_size", settings.page_size)?;
        binder.define("D", page.format.layout().width, "the format index_fp8");
        let queries = Queries::bind(settings.scale, binder)?;
        let cache = page.bind(binder, "cache")?;
        let table = PageTable::bind(binder)?;
        let lengths = binder.required("lengths", INT, &["R"])?;
        let window = Window::new(None, Some(lengths), binder.size("M") * page.size)?;
        let indexer = Indexer { queries, keys: KeySource::Paged { cache, page, table }, window };
        Ok(PagedProblem { settings, indexer })
    }

    fn params(problem: &PagedProblem) -> PagedParams {
        problem.settings.clone()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    /// Multiplies every logit. It is positive.
    pub scale: f64,
    /// Invisible columns hold -inf. Otherwise they may hold anything.
    pub clean_logits: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PagedParams {
    /// Multiplies every logit. It is positive.
    pub scale: f64,
    /// Keys in a page.
    pub page_size: usize,
    /// Invisible columns hold -inf. Otherwise they may hold anything.
    pub clean_logits: bool,
}

impl Default for Params {
    fn default() -> Self {
        Self { scale: 1.0, clean_logits: true }
    }
}

impl Default for PagedParams {
    fn default() -> Self {
        Self { scale: 1.0, page_size: 64, clean_logits: true }
    }
}

pub struct Problem<'a> {
    pub settings: Params,
    pub indexer: Indexer<'a>,
}

pub struct PagedProblem<'a> {
    pub settings: PagedParams,
    pub indexer: Indexer<'a>,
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
    pub(super) head_terms: HeadTerms,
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
            head_terms: weighted_relu,
        })
    }

    pub(super) fn require_affordable(&self, rows: usize, keys: usize) -> Result<()> {
        require_affordable(rows as f64 * keys as f64 * (self.heads * self.width) as f64)
    }
}

impl<'a> Window<'a> {
    pub(super) fn bind(binder: &mut Binder<'a, '_>) -> Result<Self> {
        let start = binder.optional("k_start", INT, &["R"])?;
        let end = binder.optional("k_end", INT, &["R"])?;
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
    pub(super) fn contiguous(scale: f64, binder: &mut Binder<'a, '_>) -> Result<Self> {
        let queries = Queries::bind(scale, binder)?;
        let k = binder.required("k", FLOAT_OR_E4M3, &["N", "D"])?;
        let scales = binder.optional("k_scale", &[DType::F32], &["N"])?;
        Ok(Self {
            queries,
            keys: KeySource::Contiguous { k, scales },
            window: Window::bind(binder)?,
        })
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

    pub(super) fn work(&self) -> Work {
        let Queries { q, rows, heads, width, .. } = self.queries;
        let pairs: f64 = (0..rows).map(|row| self.window.of(row).len() as f64).sum();
        let is_fp8 = q.dtype().is_fp8() && self.key_type().is_fp8();
        let work = Work::products(pairs * (heads * width) as f64, is_fp8);
        let KeySource::Paged { cache, page, table } = &self.keys else { return work };
        let pages_of = |row: usize| {
            let columns = 0..self.window.of(row).end.div_ceil(page.size);
            columns.filter_map(move |column| table.page(row, column))
        };
        let pages = cache.shape()[0];
        let used: HashSet<usize> = (0..rows).flat_map(pages_of).filter(|id| *id < pages).collect();
        work.using(&["cache"], used.len(), pages)
    }

    fn output(&self, clean: bool) -> Output {
        let logits = Output::float("logits", DType::F32, &[self.queries.rows, self.window.columns]);
        Output { partly_free: !clean, ..logits.along(&["row", "key"]) }
    }

    fn expect(&self, clean: bool, scope: &Scope) -> Result<Vec<Expected>> {
        let rows = scope.tokens(self.queries.rows);
        self.queries.require_affordable(rows.len(), self.window.columns)?;
        let rule = Rule::independent(rows.len() * self.window.columns);
        let logits = Expected::by_rows(&self.output(clean), rule, &rows, |span, logits| {
            logits.fill(Element::exact(if clean { f64::NEG_INFINITY } else { f64::NAN }));
            self.score(rows[span], scope, logits)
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
        // A selection is judged on these logits too.
        if scope.is_tight {
            crate::tight::limit_row(logits);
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
