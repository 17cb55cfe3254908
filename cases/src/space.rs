//! The legal calls of each operation, as factors with levels. A suite's `[space]` lists them.
//!
//! A space is an id without its first segment, in which each `{a,b}` is a factor. A factor's first level
//! is its simplest. `{@name}` is a parameter with every value that the operation describes, and the
//! fuzzer may replace a number that is marked with `~`.

use anyhow::{Context, Result};
use kernproof_reference::Operation;
use schemars::generate::SchemaSettings;
use serde_json::Value;

use crate::catalog::built_in_sources;
use crate::pattern;
use crate::random::Random;

/// Marks a number in whose place the fuzzer may draw another.
const FREE: char = '~';

/// An id is one level of each factor, joined.
pub struct Space {
    pub op: &'static str,
    /// The suite file of the operation's family, such as `moe.toml`.
    pub file: String,
    factors: Vec<Vec<String>>,
}

impl Space {
    /// The spaces of all operations, in the order of the operations' names.
    pub fn all() -> Result<Vec<Self>> {
        let mut spaces = Vec::new();
        for source in built_in_sources() {
            for (op, patterns) in source.parse()?.space {
                for pattern in patterns {
                    let space = Self::new(&source.name, &op, &pattern);
                    spaces.push(space.with_context(|| format!("{}: space.{op}", source.name))?);
                }
            }
        }
        spaces.sort_by_key(|space| space.op);
        Ok(spaces)
    }

    fn new(file: &str, op: &str, pattern: &str) -> Result<Self> {
        let op = Operation::named(op)?;
        let factor = |levels: Vec<&str>| match levels[0].strip_prefix('@') {
            Some(param) => values_of(op, param),
            None => Ok(levels.into_iter().map(str::to_owned).collect()),
        };
        let pattern = format!("{}/{pattern}", op.name());
        Ok(Self {
            op: op.name(),
            file: file.to_owned(),
            factors: pattern::choices(&pattern)?.into_iter().map(factor).collect::<Result<_>>()?,
        })
    }

    /// The levels of each factor, with every number as it is written.
    pub fn factors(&self) -> Vec<Vec<String>> {
        self.factors
            .iter()
            .map(|levels| levels.iter().map(|level| level.replace(FREE, "")).collect())
            .collect()
    }

    /// An id that follows from the seed. It need not be legal.
    pub fn draw(&self, seed: u64) -> String {
        let random = Random::new(seed).named("space");
        let levels = self
            .factors
            .iter()
            .enumerate()
            .map(|(at, levels)| levels[random.below(at, levels.len())].as_str());
        let id = String::from_iter(levels);
        let mut pieces = id.split(FREE);
        let first = pieces.next().unwrap_or_default().to_owned();
        pieces.enumerate().fold(first, |id, (at, piece)| {
            let (digits, rest) =
                piece.split_at(piece.bytes().take_while(u8::is_ascii_digit).count());
            format!(
                "{id}{}{rest}",
                near(digits.parse().unwrap_or(1), random.named("number").at(at))
            )
        })
    }
}

/// Draws a number from 1 to about twice `typical`, often at the edge of a tile.
fn near(typical: usize, random: Random) -> usize {
    let number = 1 + random.below(0, 2 * typical);
    let tile = 1 << random.below(1, 9);
    match random.below(2, 2) {
        0 if number >= tile => (number / tile * tile + random.below(3, 3) - 1).max(1),
        _ => number,
    }
}

/// The default of a flag or a word, and then each other value that the operation describes.
fn values_of(op: &Operation, param: &str) -> Result<Vec<String>> {
    let mut generator = SchemaSettings::default()
        .with(|settings| settings.inline_subschemas = true)
        .into_generator();
    let schema = op.params_schema(&mut generator).to_value();
    let described = &schema["properties"][param];
    let default = op.defaults().remove(param);
    let values = match &described["enum"] {
        Value::Array(words) => Some(words.clone()),
        _ => (described["type"] == "boolean").then(|| vec![false.into(), true.into()]),
    };
    let values = values.with_context(|| format!("`{param}` is no flag or word"))?.into_iter();
    let others = values.filter(|value| Some(value) != default.as_ref());
    let variants = others.map(|value| format!("/{param}={value}").replace('"', ""));
    Ok(std::iter::once(String::new()).chain(variants).collect())
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::Catalog;

    #[test]
    fn every_operation_has_a_space_whose_draws_are_ids() {
        let catalog = Catalog::load(&[]).unwrap();
        let spaces = Space::all().unwrap();
        let named: HashSet<_> = spaces.iter().map(|space| space.op).collect();
        assert_eq!(named, Operation::all().iter().map(Operation::name).collect());
        let ids = spaces.iter().flat_map(|space| (0..40).map(|seed| space.draw(seed)));
        let case =
            |id: String| catalog.unlisted(&id).unwrap_or_else(|cause| panic!("{id}: {cause:#}"));
        assert_eq!(catalog.unread_keys(&Vec::from_iter(ids.map(case))), []);
    }

    #[test]
    fn a_draw_follows_from_its_seed_and_moves_only_marked_numbers() {
        let space =
            Space::new("cast.toml", "cast", "e5m2/page~64/block7{@saturate}/edges").unwrap();
        let ids: HashSet<String> = (0..400).map(|seed| space.draw(seed)).collect();
        assert_eq!(space.draw(5), space.draw(5));
        assert!(ids.len() > 100 && ids.iter().all(|id| id.contains("/block7/")));
        assert!(ids.contains("cast/e5m2/page65/block7/saturate=true/edges"));
    }
}
