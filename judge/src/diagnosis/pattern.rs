//! Describes which indices of an output are outside their bounds.

use std::ops::Range;

use kernproof_reference::{Expected, Output, Rule, Tensor};

use crate::rule::bound_used;

const TILES: [usize; 4] = [128, 64, 32, 16];
const MOST_LISTED: usize = 6;
const MOST_SEQUENCES: usize = 3;

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Mark {
    NotJudged,
    Right,
    Off,
}

/// A line for each axis. Empty if no single element is outside its bound.
pub fn describe(output: &Output, expected: &Expected, got: Tensor) -> Vec<String> {
    let last = output.axes.len().checked_sub(1).filter(|_| expected.rule != Rule::Invariant);
    let Some(last) = last else { return Vec::new() };
    let mut marks: Vec<Vec<Mark>> =
        output.shape.iter().map(|size| vec![Mark::NotJudged; *size]).collect();
    let raise = |mark: &mut Mark, to: Mark| *mark = if to > *mark { to } else { *mark };
    let mut values = vec![0.0; expected.elements.ncols()];
    for (&start, elements) in expected.starts.iter().zip(expected.elements.rows()) {
        got.read(start, &mut values);
        let (index, mut of_span) = (got.view.index_of(start), Mark::Right);
        for ((mark, value), element) in
            marks[last][index[last]..].iter_mut().zip(&values).zip(elements)
        {
            let own = if bound_used(expected.rule, output.dtype, *value, element) > 1.0 {
                Mark::Off
            } else {
                Mark::Right
            };
            raise(mark, own);
            raise(&mut of_span, own);
        }
        (0..last).for_each(|axis| raise(&mut marks[axis][index[axis]], of_span));
    }
    if !marks[0].contains(&Mark::Off) {
        return Vec::new();
    }

    let mut lines = Vec::new();
    for (axis, (name, marks)) in output.axes.iter().zip(&marks).enumerate() {
        match axis == 0 && !output.sequences.is_empty() {
            true => lines.extend(by_sequence(&output.sequences, marks)),
            false => lines.push(indices(name, marks)),
        }
    }
    lines
}

fn by_sequence(sequences: &[Range<usize>], tokens: &[Mark]) -> Vec<String> {
    let worst = |rows: &Range<usize>| {
        tokens[rows.clone()].iter().fold(Mark::NotJudged, |a, &b| if b > a { b } else { a })
    };
    let marks: Vec<Mark> = sequences.iter().map(worst).collect();
    if let [only] = sequences {
        return vec![indices("row", &tokens[only.clone()])];
    }
    let off =
        sequences.iter().enumerate().filter(|(at, rows)| marks[*at] == Mark::Off && rows.len() > 1);
    let rows: Vec<(usize, String)> =
        off.map(|(at, rows)| (at, indices("row", &tokens[rows.clone()]))).collect();
    let mut lines = vec![indices("sequence", &marks)];
    match &rows[..] {
        [(_, first), rest @ ..] if rest.iter().all(|(_, pattern)| pattern == first) => {
            lines.push(first.clone())
        }
        _ => lines.extend(
            rows.iter()
                .take(MOST_SEQUENCES)
                .map(|(at, pattern)| format!("in sequence {at}, {pattern}")),
        ),
    }
    lines
}

/// Names the pattern of the indices that are off. There is at least one.
fn indices(name: &str, marks: &[Mark]) -> String {
    let with = |wanted: fn(Mark) -> bool| {
        (0..marks.len()).filter(|at| wanted(marks[*at])).collect::<Vec<_>>()
    };
    let (off, judged) = (with(|mark| mark == Mark::Off), with(|mark| mark != Mark::NotJudged));
    let (size, count, first, last) = (marks.len(), off.len(), off[0], off[off.len() - 1]);
    let between = judged.iter().filter(|at| (first..=last).contains(at)).count();
    // A weak fault spares some indices by chance.
    let share =
        if count < between { format!(" ({count} of those {between})") } else { String::new() };
    let period = off.get(1).map(|second| second - first).filter(|step| {
        *step > 1
            && count > 2
            && first < *step
            && off.iter().copied().eq((first..size).step_by(*step))
    });
    let partial_tile =
        TILES.into_iter().find(|tile| first > 0 && first % tile == 0 && size - first < *tile);

    match period {
        _ if count == judged.len() && size > 1 => format!("every {name}"),
        Some(2) => format!("every second {name}, from {first}"),
        Some(step) => format!("one {name} in every {step}, from {first}"),
        None if 2 * count <= between
            || (count <= MOST_LISTED && count < between)
            || (count <= 2 && partial_tile.is_none()) =>
        {
            let listed: Vec<String> = off.iter().take(MOST_LISTED).map(usize::to_string).collect();
            let (plural, more) =
                (if count > 1 { "s" } else { "" }, if count > MOST_LISTED { ", ..." } else { "" });
            format!("{name}{plural} {}{more} ({count} of {size})", listed.join(", "))
        }
        None if last < judged[judged.len() - 1] => {
            format!("{name}s {first} to {last} of {size}{share}")
        }
        None if first == judged[0] => format!("most {name}s ({count} of {between})"),
        None => match partial_tile {
            Some(tile) => format!("from {name} {first} on{share}: the last partial tile of {tile}"),
            None => format!("from {name} {first} on{share}"),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_are_named() {
        let named = |size: usize, is_off: fn(usize) -> bool| {
            let marks: Vec<Mark> =
                (0..size).map(|at| if is_off(at) { Mark::Off } else { Mark::Right }).collect();
            indices("row", &marks)
        };
        assert_eq!(named(704, |_| true), "every row");
        assert_eq!(named(704, |at| at >= 543), "from row 543 on");
        assert_eq!(named(704, |at| at >= 543 && at != 600), "from row 543 on (160 of those 161)");
        assert_eq!(named(70, |at| at >= 64), "from row 64 on: the last partial tile of 64");
        assert_eq!(named(64, |at| at % 2 == 1), "every second row, from 1");
        assert_eq!(named(64, |at| at % 8 == 3), "one row in every 8, from 3");
        assert_eq!(named(64, |at| (8..16).contains(&at)), "rows 8 to 15 of 64");
        assert_eq!(named(64, |at| at == 5), "row 5 (1 of 64)");
        assert_eq!(named(64, |at| [1, 9, 40].contains(&at)), "rows 1, 9, 40 (3 of 64)");
    }
}
