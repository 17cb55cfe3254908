//! The segments of an id, and how their tables add up.

use anyhow::{Context, Result, ensure};
use kernproof_reference::Params;
use serde_json::Value;

use crate::description::Description;
use crate::pattern;
use crate::suite::to_json;

/// A named table of keys. An id's segments, merged in order, describe its case.
pub struct Segment {
    pub kind: &'static str,
    pub name: String,
    pub file: String,
    table: Value,
}

impl Segment {
    pub fn new(kind: &'static str, name: &str, file: &str, table: &toml::Table) -> Result<Self> {
        let example = pattern::example(name, 1);
        let allowed = !name.is_empty() && example.chars().all(is_name_character);
        ensure!(allowed, "a name has only letters, digits, `-`, `_`, `.` and `<placeholders>`");
        let table = to_json(name, &toml::Value::Table(table.clone()))?;
        let segment = Self { kind, name: name.to_owned(), file: file.to_owned(), table };
        let check = |number| {
            let table = segment.named(&pattern::example(name, number));
            Description::check_segment(
                &table.context("a digit or placeholder follows a placeholder")?,
            )
        };
        // A placeholder may stand for a key whose least value is above 1.
        check(1).or_else(|error| check(16).map_err(|_| error))?;
        Ok(segment)
    }

    /// The table, if this segment goes by `name`.
    pub fn named(&self, name: &str) -> Option<Params> {
        let captures = pattern::captures(&self.name, name)?;
        let mut table = self.table.clone();
        pattern::substitute(&mut table, &captures);
        match table {
            Value::Object(table) => Some(table),
            _ => unreachable!("a segment is a table"),
        }
    }
}

pub fn is_name_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || "-_.".contains(c)
}

/// Merges tables key by key. Any other value replaces the earlier one.
pub fn merge(into: &mut Value, from: Value) {
    match (into, from) {
        (Value::Object(into), Value::Object(from)) => merge_tables(into, from),
        (into, from) => *into = from,
    }
}

pub fn merge_tables(into: &mut Params, from: Params) {
    for (key, value) in from {
        merge(into.entry(key).or_insert(Value::Null), value);
    }
}

/// Whether `later` sets every key that `earlier` does.
pub fn hides(later: &Params, earlier: &Params) -> bool {
    earlier.iter().all(|(key, value)| match (later.get(key), value) {
        (Some(Value::Object(later)), Value::Object(earlier)) => hides(later, earlier),
        (later, Value::Object(earlier)) => later.is_some() && earlier.is_empty(),
        (later, _) => later.is_some(),
    })
}
