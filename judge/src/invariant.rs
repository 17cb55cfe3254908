//! The pass rule for an output with several right answers, such as a selection.

use kernproof_reference::{Expected, Fault, Returned, Tensor};
use rayon::prelude::*;

use crate::measure::{Broken, Measure, Worst};

/// Its `elements` and `outside` count rows.
pub fn measure(expected: &Expected, got: Tensor, returned: &Returned) -> Measure {
    let read = |span: usize| {
        let mut row = vec![0.0; expected.elements.ncols()];
        got.read(expected.starts[span], &mut row);
        row
    };
    let name = expected.name;
    let rows = expected.starts.len();
    let faults = (0..rows)
        .into_par_iter()
        .filter_map(|span| Some((span, expected.fault(span, &read(span), returned)?)));
    let faults: Vec<(usize, Fault)> = faults.collect();
    let measure = Measure {
        name: name.to_owned(),
        elements: rows,
        outside: faults.len(),
        widened: expected.widened,
        ..Measure::default()
    };
    let Some((span, Fault { column, what })) = faults.first() else { return measure };

    let start = expected.starts[*span];
    let row = read(*span);
    let element = expected.elements[[*span, *column]];
    let index = got.view.index_of(start + column);
    let finding = format!(
        "`{name}`: {} of {rows} rows are wrong\nfirst: at {name}{index:?}, the row {what}",
        faults.len()
    );
    let are_omissions = faults.iter().all(|(_, fault)| fault.is_omission());
    let omission = are_omissions.then(|| format!("the first such row {what}"));
    let faults = faults.iter().map(|(span, fault)| expected.starts[*span] + fault.column).collect();
    Measure {
        bound_used: f64::INFINITY,
        worst: Some(Worst {
            index,
            got: row[*column],
            expected: element.value,
            bound: element.bound,
        }),
        broken: Some(Broken { start, row, finding, faults, omission }),
        ..measure
    }
}
