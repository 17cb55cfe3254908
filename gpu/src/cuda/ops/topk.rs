//! A block selects from one row. Where rows are long and few, blocks first select from its tiles.

use anyhow::Result;
use kernproof_reference::DType;
use kernproof_reference::ops::sparse::topk::{IndexerTopk, Topk};

use super::indexer::Logits;
use super::{Launch, Planner, int};
use crate::cuda::Kernel;
use crate::cuda::args::{Tensor, Window, c_struct};

/// A tile has at least so many columns, and so many for each one that it keeps.
const LEAST_TILE: usize = 8192;
const LEAST_REDUCTION: usize = 8;
/// Logits that are only selected from are computed for so many rows at a time as fit in this.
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

pub fn kernel() -> Kernel {
    Kernel::plain("topk", Args::declaration())
}

pub fn of_logits(planner: &mut Planner) -> Result<Vec<Launch>> {
    let Topk { choice, .. } = Topk::bind(&planner.call.params, &planner.inputs)?;
    let window = planner.window("k_start", "k_end", choice.columns)?;
    let args = Args { logits: planner.input("logits"), window, ..outputs(planner, choice.k)? };
    select(planner, choice.rows, args)
}

pub fn of_indexer(planner: &mut Planner) -> Result<Vec<Launch>> {
    let IndexerTopk { indexer, choice, .. } =
        IndexerTopk::bind(&planner.call.params, &planner.inputs)?;
    let (logits, outputs) = (Logits::of(planner, &indexer)?, outputs(planner, choice.k)?);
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
    let mut launches = Vec::new();
    for first in (0..rows).step_by(batch) {
        let count = batch.min(rows - first);
        launches.push(logits.launch(first..first + count, scratch));
        let (indices, values) = (outputs.indices.skip(first), outputs.values.skip(first));
        let args = Args { logits: scratch, window: window.skip(first), indices, values, ..outputs };
        launches.extend(select(planner, count, args)?);
    }
    Ok(launches)
}

fn select(planner: &mut Planner, rows: usize, args: Args) -> Result<Vec<Launch>> {
    let (columns, k) = (args.window.columns as usize, args.k as usize);
    let launch = |tiles: usize, args: Args| -> Result<Launch> {
        let tile_columns = int((args.window.columns as usize).div_ceil(tiles))?;
        Ok(Launch::simple(
            kernel(),
            rows * tiles,
            1024,
            &Args { tiles: int(tiles)?, tile_columns, ..args },
        ))
    };
    let room = 2 * planner.target.multiprocessors / rows.max(1);
    let tiles = room.min(columns / LEAST_TILE.max(LEAST_REDUCTION * k));
    if tiles <= 1 {
        return Ok(vec![launch(1, args)?]);
    }
    let shape = [rows, tiles * k];
    let (indices, values) =
        (planner.temporary(DType::I32, &shape)?, planner.temporary(DType::F32, &shape)?);
    let survivors = Window { pool: 1, columns: int(shape[1])?, ..Window::default() };
    Ok(vec![
        launch(tiles, Args { indices, values, ..args })?,
        launch(1, Args { logits: values, columns: indices, window: survivors, ..args })?,
    ])
}
