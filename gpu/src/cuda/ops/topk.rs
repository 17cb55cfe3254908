//! A block selects from one row. A long row is first narrowed down to its best groups of columns.
//! Past the limits of that, where rows are few, blocks first select from its tiles.

use anyhow::Result;
use kernproof_reference::ops::sparse::topk::{IndexerTopk, IndexerTopkProblem, Topk, TopkProblem};
use kernproof_reference::{DType, Op};

use super::indexer::Logits;
use super::{Implementation, Launch, Planner, int};
use crate::cuda::Kernel;
use crate::cuda::args::{Tensor, Window, c_struct};
use crate::strict_precision;

/// The least number of columns in a tile.
const LEAST_TILE: usize = 8192;
/// A tile has at least this many columns for each one that it keeps.
const LEAST_REDUCTION: usize = 8;
const THREADS: usize = 1024;
/// The columns of a group, the most groups that are kept, and the maxima that a thread can hold.
const GROUP: usize = 8;
const MAX_GROUPED_K: usize = 2048;
const OWN_MAXIMA: [usize; 2] = [16, 32];
/// Logits that are only selected from are computed in batches of rows that fit in these bytes.
const LOGITS_BYTES: usize = 128 << 20;

c_struct!(Args {
    logits: Tensor,
    /// What each column stands for, if not for itself.
    columns: Tensor,
    window: Window,
    /// Each tile fills `k` columns. `values` may be absent.
    indices: Tensor,
    values: Tensor,
    k: i32,
    tiles: i32,
    tile_columns: i32,
    padding: i32,
});

/// How the rows are narrowed down, with the scratch that every batch of them uses.
enum Narrowing {
    None,
    Groups { own_maxima: usize },
    Tiles { tiles: usize, indices: Tensor, values: Tensor },
}

fn kernel() -> Kernel {
    Kernel::new("topk", Args::declaration())
}

fn groups_kernel(own_maxima: usize) -> Kernel {
    let defines = vec![("GROUP", GROUP), ("MAX_K", MAX_GROUPED_K), ("OWN_MAXIMA", own_maxima)];
    Kernel { name: "topk_groups", args: Args::declaration(), defines }
}

pub fn kernels() -> Vec<Kernel> {
    [kernel()].into_iter().chain(OWN_MAXIMA.map(groups_kernel)).collect()
}

pub const TOPK: Implementation = Implementation {
    op: Topk::NAME,
    plan: of_logits,
    precision: strict_precision,
    kernels: |_| kernels(),
};

fn of_logits(planner: &mut Planner) -> Result<Vec<Launch>> {
    let TopkProblem { choice, .. } = planner.problem::<Topk>()?;
    let window = planner.window("k_start", "k_end", choice.columns)?;
    let args = Args { logits: planner.input("logits"), window, ..outputs(planner, choice.k)? };
    Narrowing::new(planner, choice.rows, choice.columns, choice.k)?.select(choice.rows, args)
}

pub const INDEXER_TOPK: Implementation = Implementation {
    op: IndexerTopk::NAME,
    plan: of_indexer,
    precision: strict_precision,
    kernels: |_| kernels(),
};

fn of_indexer(planner: &mut Planner) -> Result<Vec<Launch>> {
    let IndexerTopkProblem { indexer, choice, .. } = planner.problem::<IndexerTopk>()?;
    let logits = Logits::of(planner, &indexer)?;
    let outputs = outputs(planner, choice.k)?;
    score_and_select(planner, &logits, choice.rows, outputs)
}

fn outputs(planner: &Planner, k: usize) -> Result<Args> {
    Ok(Args {
        indices: planner.output("indices")?,
        values: planner.output("values")?,
        k: int(k)?,
        ..Args::default()
    })
}

/// `outputs` has `indices`, `values` and `k`.
pub fn score_and_select(
    planner: &mut Planner,
    logits: &Logits,
    rows: usize,
    outputs: Args,
) -> Result<Vec<Launch>> {
    let window = logits.args.window;
    let batch = (LOGITS_BYTES / 4 / window.columns.max(1) as usize).clamp(1, rows.max(1));
    let scratch = planner.temporary(DType::F32, &[batch, window.columns as usize])?;
    let narrowing = Narrowing::new(planner, batch, window.columns as usize, outputs.k as usize)?;
    let mut launches = Vec::new();
    for first in (0..rows).step_by(batch) {
        let count = batch.min(rows - first);
        launches.push(logits.launch(first..first + count, scratch, planner.target)?);
        let indices = outputs.indices.skip(first);
        let values = outputs.values.skip(first);
        let args = Args { logits: scratch, window: window.skip(first), indices, values, ..outputs };
        launches.extend(narrowing.select(count, args)?);
    }
    Ok(launches)
}

impl Narrowing {
    fn new(planner: &mut Planner, rows: usize, columns: usize, k: usize) -> Result<Self> {
        let holds_row = |own_maxima: &usize| columns <= own_maxima * THREADS * GROUP;
        let pays = k <= MAX_GROUPED_K && columns > MAX_GROUPED_K * GROUP;
        if let Some(own_maxima) = OWN_MAXIMA.into_iter().find(holds_row).filter(|_| pays) {
            return Ok(Self::Groups { own_maxima });
        }
        let room = 2 * planner.target.multiprocessors / rows.max(1);
        let tiles = room.min(columns / LEAST_TILE.max(LEAST_REDUCTION * k));
        if tiles <= 1 {
            return Ok(Self::None);
        }
        let mut survivors = |dtype| planner.temporary(dtype, &[rows, tiles * k]);
        Ok(Self::Tiles { tiles, indices: survivors(DType::I32)?, values: survivors(DType::F32)? })
    }

    fn select(&self, rows: usize, args: Args) -> Result<Vec<Launch>> {
        let by_tiles = |tiles: usize, args: Args| -> Result<Launch> {
            let tile_columns = int((args.window.columns as usize).div_ceil(tiles))?;
            let args = Args { tiles: int(tiles)?, tile_columns, ..args };
            Ok(Launch::simple(kernel(), rows * tiles, THREADS, &args))
        };
        Ok(match *self {
            Self::None => vec![by_tiles(1, args)?],
            Self::Groups { own_maxima } => {
                vec![Launch::simple(groups_kernel(own_maxima), rows, THREADS, &args)]
            }
            Self::Tiles { tiles, indices, values } => {
                let window =
                    Window { pool: 1, columns: int(tiles * args.k as usize)?, ..Window::default() };
                vec![
                    by_tiles(tiles, Args { indices, values, ..args })?,
                    by_tiles(1, Args { logits: values, columns: indices, window, ..args })?,
                ]
            }
        })
    }
}
