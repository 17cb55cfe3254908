//! FP8 operands go to FP8 tensor cores where there are any, and are widened exactly otherwise.

use anyhow::Result;
use kernproof_reference::ops::sparse::indexer::{
    Indexer, KeySource, PagedSettings, Queries, Settings,
};
use kernproof_reference::{DType, typed};

use super::{Launch, Planner, int, require_aligned, require_operands};
use crate::cuda::args::{Packed, PageMap, Tensor, Window, c_struct};
use crate::cuda::{Kernel, Target};
use crate::unsupported;

const MAX_HEADS: usize = 64;
const MAX_WIDTH: usize = 128;
const BLOCK_COLUMNS: usize = 1024;

c_struct!(Args {
    q: Tensor,
    weights: Tensor,
    k: Packed,
    k_scale: Tensor,
    map: PageMap,
    window: Window,
    logits: Tensor,
    heads: i32,
    scale: f32,
});

/// The logits of a call, before they have a place.
#[derive(Clone, Copy)]
pub struct Logits {
    /// What the tensor cores multiply.
    dtype: DType,
    pub args: Args,
}

fn shared_bytes(dtype: DType) -> usize {
    3 * 64 * if dtype.is_fp8() { MAX_WIDTH } else { 2 * (MAX_WIDTH + 8) } + 3072
}

fn kernel(dtype: DType) -> Kernel {
    let defines = vec![
        ("IS_FP8", usize::from(dtype.is_fp8())),
        ("IS_BF16", usize::from(dtype == DType::BF16)),
        ("BLOCK_COLUMNS", BLOCK_COLUMNS),
        ("SHARED_BYTES", shared_bytes(dtype)),
    ];
    Kernel { name: "indexer", args: Args::declaration(), defines }
}

pub fn kernels(target: &Target) -> Vec<Kernel> {
    [DType::BF16, DType::F16]
        .into_iter()
        .chain(target.has_fp8().then_some(DType::E4M3))
        .map(kernel)
        .collect()
}

pub fn contiguous(planner: &Planner) -> Result<Vec<Launch>> {
    let settings: Settings = typed::decode(&planner.call.params)?;
    into_output(planner, &Indexer::contiguous(settings.scale, &planner.inputs)?)
}

pub fn paged(planner: &Planner) -> Result<Vec<Launch>> {
    let settings: PagedSettings = typed::decode(&planner.call.params)?;
    into_output(planner, &Indexer::paged(&settings, &planner.inputs)?)
}

fn into_output(planner: &Planner, indexer: &Indexer) -> Result<Vec<Launch>> {
    Ok(vec![
        Logits::of(planner, indexer)?.launch(0..indexer.queries.rows, planner.output("logits")?),
    ])
}

impl Planner<'_> {
    pub(super) fn window(&self, start: &str, end: &str, columns: usize) -> Result<Window> {
        Ok(Window {
            start: self.input(start),
            end: self.input(end),
            pool: 1,
            columns: int(columns)?,
        })
    }
}

impl Window {
    pub fn skip(self, rows: usize) -> Self {
        Self { start: self.start.skip(rows), end: self.end.skip(rows), ..self }
    }
}

impl Logits {
    /// Everything but the keys, which have this type.
    pub fn without_keys(planner: &Planner, queries: &Queries, key_type: DType) -> Result<Self> {
        let Queries { heads, width, q, .. } = *queries;
        if heads > MAX_HEADS || width > MAX_WIDTH || width % 16 != 0 {
            unsupported!(
                "{heads} heads of {width}: the indexer takes up to {MAX_HEADS}, of multiples of 16 up to {MAX_WIDTH}"
            );
        }
        let widened = [q.dtype(), key_type].into_iter().find(|dtype| !dtype.is_fp8());
        require_operands(widened.unwrap_or(DType::BF16), &[("q", q.view)])?;
        let dtype =
            widened.unwrap_or(if planner.target.has_fp8() { DType::E4M3 } else { DType::BF16 });
        if key_type != dtype && !key_type.is_fp8() {
            unsupported!("the keys are {key_type}; beside `q` they must be {dtype} or FP8");
        }
        require_aligned("q", q.view, 16 / dtype.size())?;
        let args = Args {
            q: planner.input("q"),
            weights: planner.input("weights"),
            heads: int(heads)?,
            scale: queries.scale as f32,
            ..Args::default()
        };
        Ok(Self { dtype, args })
    }

    pub fn of(planner: &Planner, indexer: &Indexer) -> Result<Self> {
        let Self { dtype, mut args } =
            Self::without_keys(planner, &indexer.queries, indexer.key_type())?;
        let (name, keys, page, end) = match indexer.keys {
            KeySource::Contiguous { k, .. } => ("k", k, None, "k_end"),
            KeySource::Paged { cache, page, table } => {
                args.map = planner.page_map(&table, page.size, cache.shape()[0]);
                ("cache", cache, Some(page), "lengths")
            }
        };
        require_aligned(name, keys.view, 16 / dtype.size())?;
        (args.k, args.k_scale) = (planner.packed(name, keys.view, page)?, planner.input("k_scale"));
        args.window = planner.window("k_start", end, indexer.window.columns)?;
        Ok(Self { dtype, args })
    }

    /// Writes these rows to the first ones of `logits`. Only contiguous keys may skip rows.
    pub fn launch(&self, rows: std::ops::Range<usize>, logits: Tensor) -> Launch {
        let Args { q, weights, window, .. } = self.args;
        let (q, weights, window) =
            (q.skip(rows.start), weights.skip(rows.start), window.skip(rows.start));
        let blocks = rows.len() * (window.columns as usize).div_ceil(BLOCK_COLUMNS);
        let launch = Launch::simple(
            kernel(self.dtype),
            blocks,
            128,
            &Args { q, weights, window, logits, ..self.args },
        );
        Launch { shared_bytes: shared_bytes(self.dtype), ..launch }
    }
}
