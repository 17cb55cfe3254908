//! A coarse picture of how far each part of an output is from its bounds.

use kernproof_reference::{Expected, Output, Tensor};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Measure;
use crate::rule::bound_used;

const MAX_ROWS: usize = 24;
const MAX_COLUMNS: usize = 64;
const NOT_JUDGED: u8 = b'.';

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct HeatMap {
    pub output: String,
    /// What the first axis counts, and the index there at which each row of cells starts.
    /// Indices that were not judged are left out.
    pub down: String,
    pub row_starts: Vec<usize>,
    /// The other axes, flattened, and the number of their elements.
    pub across: String,
    pub width: usize,
    /// A digit for the worst error / bound in each cell: 0 to 5 for up to 1/4, 1, 2, 10, 100 and
    /// more, 6 for NaN, infinity or a broken exact rule. A dot if none of it was judged.
    pub cells: Vec<String>,
}

impl HeatMap {
    /// The largest error / bound of each level, and its name.
    pub const LEVELS: [(f64, &str); 7] = [
        (0.25, "≤ ¼"),
        (1.0, "≤ 1"),
        (2.0, "≤ 2"),
        (10.0, "≤ 10"),
        (100.0, "≤ 100"),
        (f64::MAX, "> 100"),
        (f64::INFINITY, "NaN, ∞, or not exact"),
    ];

    pub fn new(output: &Output, expected: &Expected, got: Tensor, measure: &Measure) -> Self {
        let first_across = usize::from(output.shape.len() > 1);
        let width = output.shape[first_across..].iter().product::<usize>().max(1);
        let span = expected.elements.ncols();
        let mut judged = Vec::from_iter(
            expected.starts.iter().flat_map(|start| start / width..(start + span).div_ceil(width)),
        );
        judged.sort_unstable();
        judged.dedup();
        let (per_row, per_column) =
            (judged.len().div_ceil(MAX_ROWS).max(1), width.div_ceil(MAX_COLUMNS));
        let row_starts = Vec::from_iter(judged.into_iter().step_by(per_row));

        let mut cells = vec![vec![NOT_JUDGED; width.div_ceil(per_column)]; row_starts.len()];
        let mut raise = |at: usize, used: f64| {
            let row = row_starts.partition_point(|start| *start <= at / width) - 1;
            let level = Self::LEVELS.iter().take_while(|(most, _)| used > *most).count();
            let cell = &mut cells[row][at % width / per_column];
            *cell = (b'0' + level as u8).max(*cell);
        };
        let mut values = vec![0.0; span];
        for (&start, elements) in expected.starts.iter().zip(expected.elements.rows()) {
            got.read(start, &mut values);
            for (at, (value, element)) in (start..).zip(values.iter().zip(elements)) {
                // Under an invariant, a value that differs from the reference's may be right.
                let used = || bound_used(expected.rule, output.dtype, *value, element);
                raise(at, if measure.broken.is_some() { 0.0 } else { used() });
            }
        }
        let faults = measure.broken.iter().flat_map(|broken| &broken.faults);
        faults.for_each(|at| raise(*at, f64::INFINITY));

        let named = |axis: usize| output.axes.get(axis).copied().unwrap_or("index");
        Self {
            output: output.name.to_owned(),
            down: if first_across == 0 { "one row" } else { named(0) }.to_owned(),
            row_starts,
            across: Vec::from_iter((first_across..output.shape.len()).map(named)).join(" × "),
            width,
            cells: cells.iter().map(|row| row.iter().copied().map(char::from).collect()).collect(),
        }
    }
}
