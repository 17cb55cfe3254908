//! The pass rule for an output with several right answers, such as a selection.

use kernproof_reference::{Expected, Fault, Returned, Tensor};
use rayon::prelude::*;

use super::values::{Broken, Measure, Worst};

/// Its `elements` and `outside` count rows.
pub fn measure(expected: &Expected, got: Tensor, returned: &Returned) -> Measure {
    let read = |run: usize| {
        let mut row = vec![0.0; expected.elements.ncols()];
        got.read(expected.starts[run], &mut row);
        row
    };
    let (name, rows) = (expected.name, expected.starts.len());
    let faults = (0..rows)
        .into_par_iter()
        .filter_map(|run| Some((run, expected.fault(run, &read(run), returned)?)));
    let faults: Vec<(usize, Fault)> = faults.collect();
    let measure = Measure {
        name: name.to_owned(),
        elements: rows,
        outside: faults.len(),
        widened: expected.widened,
        ..Measure::default()
    };
    let Some((run, Fault { column, what })) = faults.first() else { return measure };

    let (start, row, element) =
        (expected.starts[*run], read(*run), expected.elements[[*run, *column]]);
    let index = got.view.index_of(start + column);
    let finding = format!(
        "`{name}`: {} of {rows} rows are wrong\nfirst: at {name}{index:?}, the row {what}",
        faults.len()
    );
    let faults = faults.iter().map(|(run, fault)| expected.starts[*run] + fault.column).collect();
    Measure {
        bound_used: f64::INFINITY,
        worst: Some(Worst {
            index,
            got: row[*column],
            expected: element.value,
            bound: element.bound,
        }),
        broken: Some(Broken { start, row, finding, faults }),
        ..measure
    }
}
