//! The indexer's logits, and the selection of the best.

use std::ops::Range;

use anyhow::Result;
use kernproof_reference::ops::sparse::indexer::{
    Indexer, IndexerLogits, IndexerLogitsPaged, KeySource, Queries,
};
use kernproof_reference::ops::sparse::topk::{IndexerTopk, IndexerTopkProblem, Topk, TopkProblem};
use kernproof_reference::{DType, Op};

use super::{Implementation, Planner, lists, shader_precision};
use crate::wgpu::args::{Tensor, Value, args};
use crate::wgpu::shader::LANES;

/// The columns that each row sees.
pub struct Window {
    pub starts: Option<Tensor>,
    pub ends: Option<Tensor>,
    /// The tokens that one column stands for. `ends` counts tokens.
    pub column_tokens: usize,
    pub columns: usize,
}

/// The logits of a call, before they have a place.
pub struct Logits<'a> {
    pub queries: &'a Queries<'a>,
    /// The arguments that describe the keys.
    pub keys: Value,
    pub window: Window,
}

pub const INDEXER_LOGITS: Implementation =
    Implementation { op: IndexerLogits::NAME, plan: contiguous, precision: shader_precision };

fn contiguous(planner: &mut Planner) -> Result<()> {
    let indexer = planner.problem::<IndexerLogits>()?.indexer;
    into_output(planner, &indexer)
}

pub const INDEXER_LOGITS_PAGED: Implementation =
    Implementation { op: IndexerLogitsPaged::NAME, plan: paged, precision: shader_precision };

fn paged(planner: &mut Planner) -> Result<()> {
    let indexer = planner.problem::<IndexerLogitsPaged>()?.indexer;
    into_output(planner, &indexer)
}

fn into_output(planner: &mut Planner, indexer: &Indexer) -> Result<()> {
    let logits = planner.output("logits")?;
    Logits::of(planner, indexer).write(planner, 0..indexer.queries.rows, &logits);
    Ok(())
}

pub const TOPK: Implementation =
    Implementation { op: Topk::NAME, plan: topk_of_logits, precision: shader_precision };

fn topk_of_logits(planner: &mut Planner) -> Result<()> {
    let TopkProblem { logits, window, choice, .. } = planner.problem::<Topk>()?;
    let logits = planner.tensor(logits);
    let window = Window::of(planner, &window);
    let indices = planner.output("indices")?;
    let values = planner.output("values")?;
    select(planner, &logits, window.rows(0..choice.rows), &indices, Some(values));
    Ok(())
}

pub const INDEXER_TOPK: Implementation =
    Implementation { op: IndexerTopk::NAME, plan: topk_of_keys, precision: shader_precision };

fn topk_of_keys(planner: &mut Planner) -> Result<()> {
    let IndexerTopkProblem { indexer, .. } = planner.problem::<IndexerTopk>()?;
    let indices = planner.output("indices")?;
    let values = planner.output("values")?;
    Logits::of(planner, &indexer).select(planner, &indices, Some(values));
    Ok(())
}

/// Fills each row of `indices` with the best columns of that row of `logits`.
pub fn select(
    planner: &mut Planner,
    logits: &Tensor,
    window: Value,
    indices: &Tensor,
    values: Option<Tensor>,
) {
    let args = args! { logits, window, indices, values, k: indices.shape[1] };
    planner.groups("topk", indices.shape[0], 256 * logits.shape[1], args);
}

impl Window {
    fn of(planner: &Planner, window: &kernproof_reference::ops::sparse::indexer::Window) -> Self {
        let [starts, ends] = [window.start, window.end].map(|ends| Some(planner.tensor(ends?)));
        Self { starts, ends, column_tokens: 1, columns: window.columns }
    }

    fn rows(&self, rows: Range<usize>) -> Value {
        let [starts, ends] = [&self.starts, &self.ends]
            .map(|ends| ends.clone().map(|ends| ends.rows(rows.start, rows.len())));
        args! { starts, ends, column_tokens: self.column_tokens, columns: self.columns }
    }
}

impl<'a> Logits<'a> {
    fn of(planner: &Planner, indexer: &'a Indexer<'a>) -> Self {
        let keys = match &indexer.keys {
            KeySource::Contiguous { k, scales } => args! {
                keys: planner.tensor(*k).repeated(0),
                key_scales: scales.map(|scales| planner.tensor(scales).repeated(0)),
            },
            KeySource::Paged { cache, page, table } => {
                let bytes = planner.tensor(*cache);
                let [codes, scales, _] = page.planes();
                let plane = |start: usize, pitch: usize| Tensor {
                    address: bytes.address + start,
                    format: DType::E4M3.format(),
                    strides: vec![bytes.strides[0], pitch, 1],
                    ..bytes.clone()
                };
                args! {
                    keys: plane(codes.start, codes.pitch),
                    key_scales: plane(scales.start, scales.pitch),
                    table: lists::page_table(planner, table, page.size, Some(bytes.shape[0])),
                }
            }
        };
        Self { queries: &indexer.queries, keys, window: Window::of(planner, &indexer.window) }
    }

    /// Writes these rows to the first ones of `logits`. Only contiguous keys may skip rows.
    fn write(&self, planner: &mut Planner, rows: Range<usize>, logits: &Tensor) {
        let Queries { scale, q, weights, heads, width, .. } = *self.queries;
        let [q, weights] = [q, weights].map(|all| planner.tensor(all).rows(rows.start, rows.len()));
        let groups = rows.len() * self.window.columns.div_ceil(LANES);
        let args =
            args! { q, weights, logits, heads, width, scale, window: self.window.rows(rows) };
        let work = LANES * heads.next_multiple_of(LANES) * width;
        planner.groups("indexer", groups, work, args.and(self.keys.clone()));
    }

    pub fn select(&self, planner: &mut Planner, indices: &Tensor, values: Option<Tensor>) {
        let rows = self.queries.rows;
        let columns = self.window.columns;
        let batch = (planner.scratch_bytes / 4 / columns.max(1)).clamp(1, rows.max(1));
        let logits = planner.temporary(DType::F32, &[batch, columns]);
        for first in (0..rows).step_by(batch) {
            let count = batch.min(rows - first);
            self.write(planner, first..first + count, &logits);
            let part = |all: Tensor| all.rows(first, count);
            let window = self.window.rows(first..first + count);
            select(planner, &logits, window, &part(indices.clone()), values.clone().map(part));
        }
    }
}
