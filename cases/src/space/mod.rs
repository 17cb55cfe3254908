//! The legal calls of each operation, as factors with levels. A suite's `[space]` lists them, and
//! both the sweep and the fuzzer take their cases from there.
//!
//! A space is an id without its first segment, in which each `{a,b}` is a factor. A factor's first
//! level is its simplest, and `(a|b)` within a level stands for several levels. `{@name}` is a
//! parameter with every value that the operation describes. The fuzzer may replace a number that is
//! marked with `~`. White space is left out.

mod covering;
mod exclusions;
mod own_values;
mod refusals;

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use kernproof_reference::Operation;
use schemars::generate::SchemaSettings;
use serde_json::Value;

use self::covering::Covering;
use self::exclusions::Exclusions;
pub use self::refusals::Ask;
use crate::catalog::built_in_sources;
use crate::filter::{Filter, head_of};
use crate::pattern;
use crate::random::Random;

/// Marks a number in whose place the fuzzer may draw another.
const FREE: char = '~';

/// A position in `Space::texts`.
type Level = usize;
/// One level of each factor, which together make an id.
type Row = Vec<Level>;

#[derive(Clone)]
pub struct Space {
    pub op: &'static str,
    /// The piece of an id that each level stands for.
    texts: Vec<String>,
    factors: Vec<Vec<Level>>,
    /// What a kernel has been found not to serve.
    excluded: Exclusions,
    /// Each space has its own stream, so that editing one leaves the cases of the others alone.
    random: Random,
}

impl Space {
    /// The spaces of all operations, in the order of the operations' names.
    pub fn all() -> Result<Vec<Self>> {
        let mut spaces = Vec::new();
        for source in built_in_sources() {
            for (op, patterns) in source.parse()?.space {
                for pattern in patterns {
                    let space = Self::new(&op, &pattern);
                    spaces.push(space.with_context(|| format!("{}: space.{op}", source.name))?);
                }
            }
        }
        spaces.sort_by_key(|space| space.op);
        Ok(spaces)
    }

    fn new(op: &str, pattern: &str) -> Result<Self> {
        let op = Operation::named(op)?;
        let pattern = format!("{}/{}", op.name(), String::from_iter(pattern.split_whitespace()));
        let mut texts = Vec::new();
        let mut factors = Vec::new();
        for written in pattern::choices(&pattern)? {
            let first = texts.len();
            for level in written {
                texts.extend(match level.strip_prefix('@') {
                    Some(param) => values_of(op, param)?,
                    None => pattern::expand(
                        &level.replace('(', "{").replace('|', ",").replace(')', "}"),
                    )?,
                });
            }
            factors.push(Vec::from_iter(first..texts.len()));
        }
        let random = Random::new(0).named(&pattern);
        Ok(Self { op: op.name(), texts, factors, excluded: Exclusions::default(), random })
    }

    /// Ids in which every three levels meet, unless they are excluded. They are sorted, so that
    /// neighbours need the same compiled kernels.
    pub fn sweep(&self) -> Vec<String> {
        let mut covering = Covering::new(self);
        let mut ids = Vec::new();
        while let Some(row) = covering.next_row(&self.excluded) {
            covering.add(&row);
            ids.push(self.id(&row));
        }
        ids.sort_unstable();
        ids
    }

    /// The ids of the sweep that match any filter, or all if there is none.
    pub fn sweep_within(&self, filters: &[Filter]) -> Vec<String> {
        if filters.is_empty() {
            return self.sweep();
        }
        // Making a sweep takes a while, and most filters rule one out by their geometry.
        let may_match = |head: &String| filters.iter().any(|filter| filter.may_match_under(head));
        let mut ids = if self.heads().iter().any(may_match) { self.sweep() } else { Vec::new() };
        ids.retain(|id| filters.iter().any(|filter| filter.matches(id)));
        ids
    }

    /// Each `operation/geometry` that an id may start with.
    fn heads(&self) -> BTreeSet<String> {
        let (mut open, mut heads) = (vec![String::new()], BTreeSet::new());
        for factor in &self.factors {
            for start in std::mem::take(&mut open) {
                for level in factor {
                    let longer = start.clone() + &self.id(&[*level]);
                    match head_of(&longer) {
                        head if head == longer => open.push(longer),
                        head => _ = heads.insert(head.to_owned()),
                    }
                }
            }
        }
        heads.extend(open);
        heads
    }

    /// An id that follows from the seed. Its free numbers may make it illegal.
    pub fn draw(&self, seed: u64) -> String {
        let random = Random::new(seed).named("space");
        let mut row = Row::new();
        for (at, factor) in self.factors.iter().enumerate() {
            let allowed = self.excluded.allowed(factor, &row);
            let is_left_off = self.is_feature(factor) && random.named("off").below(at, 3) == 0;
            let place = if is_left_off { 0 } else { random.below(at, allowed.len()) };
            row.push(allowed.get(place).copied().unwrap_or(factor[0]));
        }
        let marked = String::from_iter(row.iter().map(|level| self.texts[*level].as_str()));
        let mut pieces = marked.split(FREE);
        let first = pieces.next().unwrap_or_default().to_owned();
        pieces.enumerate().fold(first, |id, (at, piece)| {
            let (digits, rest) =
                piece.split_at(piece.bytes().take_while(u8::is_ascii_digit).count());
            let number = near(digits.parse().unwrap_or(1), random.named("number").at(at));
            format!("{id}{number}{rest}")
        })
    }

    /// The id of a row, with every number as it is written.
    fn id(&self, row: &[Level]) -> String {
        String::from_iter(row.iter().map(|level| self.texts[*level].as_str())).replace(FREE, "")
    }

    /// The first level of each factor that is not excluded.
    fn simplest_row(&self) -> Row {
        let mut row = Row::new();
        for factor in &self.factors {
            row.push(self.excluded.allowed(factor, &row).first().copied().unwrap_or(factor[0]));
        }
        row
    }

    /// Whether the factor's first level adds nothing to the id.
    fn is_feature(&self, factor: &[Level]) -> bool {
        self.texts[factor[0]].is_empty()
    }
}

/// Keeps `typical`, or draws a number from 1 to about twice as much, often at the edge of a tile.
fn near(typical: usize, random: Random) -> usize {
    let number = 1 + random.below(0, 2 * typical);
    let tile = 1 << random.below(1, 9);
    match random.below(2, 3) {
        0 => typical,
        1 if number >= tile => (number / tile * tile + random.below(3, 3) - 1).max(1),
        _ => number,
    }
}

/// The default of a flag or a word, and then each other value that the operation describes. Values that
/// came with a later release are left out, so that the ids of a released sweep stay.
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
    let values = values
        .with_context(|| format!("`{param}` is neither a boolean nor a choice of names"))?
        .into_iter();
    let older =
        op.additions().iter().find(|addition| addition.name == param).map(|own| own.older_values);
    let is_old = |value: &Value| {
        older.is_none_or(|older| older.is_empty() || older.iter().any(|own| value == own))
    };
    let others = values.filter(|value| Some(value) != default.as_ref() && is_old(value));
    let variants = others.map(|value| format!("/{param}={value}").replace('"', ""));
    Ok(std::iter::once(String::new()).chain(variants).collect())
}

#[cfg(test)]
mod tests;
