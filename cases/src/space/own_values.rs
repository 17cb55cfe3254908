//! Adds the sizes that a kernel names, such as its one page size, to the levels of a space.

use std::ops::Range;

use kernproof_reference::Operation;

use super::{FREE, Space};
use crate::Catalog;

impl Space {
    /// Gives each factor that sets `key` a level for each of these values. A factor at most doubles.
    pub fn add_values(&mut self, catalog: &Catalog, key: &str, values: &[u64]) {
        for factor in 0..self.factors.len() {
            let Some((text, digits)) = self.number_that_sets(catalog, factor, key, values) else {
                continue;
            };
            let levels = &self.factors[factor];
            let known = Vec::from_iter(levels.iter().map(|at| self.texts[*at].replace(FREE, "")));
            let wanted = values.iter().map(|value| with_number(&text, &digits, *value));
            for new in wanted.filter(|text| !known.contains(text)).take(known.len()) {
                self.factors[factor].push(self.texts.len());
                self.texts.push(new);
            }
        }
    }

    /// A level of the factor, and the digits in it that are the value of `key`. They are found by
    /// trying, since only the suites know what a segment's numbers mean.
    fn number_that_sets(
        &self,
        catalog: &Catalog,
        factor: usize,
        key: &str,
        values: &[u64],
    ) -> Option<(String, Range<usize>)> {
        let op = Operation::named(self.op).ok()?;
        let row = self.simplest_row();
        let value_with = |text: &str| {
            let id = [&self.id(&row[..factor]), text, &self.id(&row[factor + 1..])].concat();
            catalog.swept(&id).ok()?.facts(op).get(key)?.as_u64()
        };
        self.factors[factor].iter().find_map(|level| {
            let text = self.texts[*level].replace(FREE, "");
            let now = value_with(&text)?;
            let other = *values.iter().find(|value| **value != now)?;
            let number = now.to_string();
            let places = text.match_indices(&number).map(|(at, _)| at..at + number.len());
            let digits = Vec::from_iter(places)
                .into_iter()
                .find(|digits| value_with(&with_number(&text, digits, other)) == Some(other))?;
            Some((text, digits))
        })
    }
}

fn with_number(text: &str, digits: &Range<usize>, number: u64) -> String {
    format!("{}{number}{}", &text[..digits.start], &text[digits.end..])
}
