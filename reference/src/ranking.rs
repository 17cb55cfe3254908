//! Judges a choice of the k best by value: any order and any tie-break is right.

use std::collections::HashMap;

use crate::{Element, Fault};

const LEAVES_OUT: &str = "leaves out";

impl Fault {
    /// Whether a selection is well formed, but lacks a candidate that beats one of its entries.
    pub fn is_omission(&self) -> bool {
        self.what.starts_with(LEAVES_OUT)
    }
}

/// The scores of one row, each with its error bound. A column that scores -inf is no candidate.
pub(crate) struct Ranking(pub Vec<Element>);

impl Ranking {
    fn candidates(&self) -> impl Iterator<Item = usize> {
        (0..self.0.len()).filter(|column| self.0[*column].value > f64::NEG_INFINITY)
    }

    /// By falling score; equal scores, -0 and +0 among them, by rising column.
    pub fn best(&self, k: usize) -> Vec<usize> {
        let score = |column: &usize| self.0[*column].value + 0.0;
        let order = |a: &usize, b: &usize| score(b).total_cmp(&score(a)).then(a.cmp(b));
        let mut columns: Vec<usize> = self.candidates().collect();
        if k < columns.len() {
            columns.select_nth_unstable_by(k, order);
            columns.truncate(k);
        }
        columns.sort_unstable_by(order);
        columns
    }

    /// The score of the candidate that an entry names.
    pub fn score(&self, entry: f64) -> Option<&Element> {
        self.0.get(entry as usize).filter(|score| entry >= 0.0 && score.value > f64::NEG_INFINITY)
    }

    /// `row` holds the chosen columns, and -1 in its other places. `noun` is what a column stands for.
    pub fn fault(&self, row: &[f64], noun: &str) -> Option<Fault> {
        let fault = |column: usize, what: String| Some(Fault { column, what });
        let mut places = HashMap::new();
        for (place, &entry) in row.iter().enumerate().filter(|(_, entry)| **entry != -1.0) {
            if self.score(entry).is_none() {
                return fault(place, format!("holds {noun} {entry}, which is no candidate"));
            }
            if places.insert(entry as usize, place).is_some() {
                return fault(place, format!("holds {noun} {entry} twice"));
            }
        }
        let held = places.len();
        let due = self.candidates().count().min(row.len());
        if held != due {
            let place = row.iter().position(|entry| *entry == -1.0).unwrap_or(0);
            return fault(place, format!("holds {held} entries; it should hold {due}"));
        }

        let end = |column: usize, side: f64| {
            self.0[column].value + side * f64::from(self.0[column].bound)
        };
        let (chosen, others): (Vec<usize>, Vec<usize>) =
            self.candidates().partition(|column| places.contains_key(column));
        let weakest = chosen.into_iter().min_by(|a, b| end(*a, 1.0).total_cmp(&end(*b, 1.0)))?;
        let missed: Vec<usize> =
            others.into_iter().filter(|column| end(*column, -1.0) > end(weakest, 1.0)).collect();
        let value = |column: usize| self.0[column].value;
        let best = *missed.iter().min_by(|a, b| value(**b).total_cmp(&value(**a)))?;
        let rank = 1 + self.0.iter().filter(|score| score.value > value(best)).count();
        let more = if missed.len() > 1 {
            format!(", and {} more", missed.len() - 1)
        } else {
            String::new()
        };
        fault(
            places[&weakest],
            format!(
                "{LEAVES_OUT} {noun} {best}, which ranks number {rank} with {:?}{more}; it keeps {weakest} with {:?}, which is {:.2e} less",
                value(best) as f32,
                value(weakest) as f32,
                value(best) - value(weakest),
            ),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rstest::rstest;

    const NONE: f64 = f64::NEG_INFINITY;

    fn ranking(bound: f32) -> Ranking {
        let scores = [1.0, 5.0, NONE, -0.0, 0.0, 0.9];
        Ranking(scores.map(|value| Element { value, bound, sigma: 0.0 }).into())
    }

    #[test]
    fn the_canonical_order_breaks_ties_by_column() {
        assert_eq!(ranking(0.0).best(4), [1, 0, 5, 3]);
        assert_eq!(ranking(0.0).best(9), [1, 0, 5, 3, 4]);
    }

    #[rstest]
    #[case(0.0, &[0., 1.], "")]
    #[case(0.0, &[4., 5., 0., 1.], "")]
    #[case(0.0, &[-1., 3., 4., 5., 0., 1.], "")]
    #[case(0.06, &[5., 1.], "")]
    #[case(0.04, &[5., 1.], "leaves out key 0, which ranks number 2")]
    #[case(0.5, &[0., 5.], "leaves out key 1, which ranks number 1")]
    #[case(0.0, &[1., 1.], "holds key 1 twice")]
    #[case(0.0, &[1., 2.], "holds key 2, which is no candidate")]
    #[case(0.0, &[1., 6.], "holds key 6, which is no candidate")]
    #[case(0.0, &[1., -2.], "holds key -2, which is no candidate")]
    #[case(0.0, &[1., -1.], "holds 1 entries; it should hold 2")]
    fn a_row_is_judged_by_value(#[case] bound: f32, #[case] row: &[f64], #[case] start: &str) {
        let what = ranking(bound).fault(row, "key").map_or(String::new(), |fault| fault.what);
        assert!(what.starts_with(start) && what.is_empty() == start.is_empty(), "{what}");
    }
}
