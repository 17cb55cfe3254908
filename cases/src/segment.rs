//! The segments of an id, and how they add up to settings.

use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use kernproof_reference::{Operation, typed};
use serde_json::{Value, json};

use crate::pattern;
use crate::settings::{Settings, all_params};
use crate::suite::to_json;

/// A named set of settings. An id's segments, merged in order, are its case.
pub struct Segment {
    pub kind: &'static str,
    pub name: String,
    pub file: String,
    settings: Value,
}

impl Segment {
    pub fn new(kind: &'static str, name: &str, file: &str, table: &toml::Table) -> Result<Self> {
        let example = pattern::example(name, 1);
        let allowed = !name.is_empty() && example.chars().all(is_plain);
        ensure!(allowed, "a name has only letters, digits, `-`, `_`, `.` and `<placeholders>`");
        let settings = to_json(name, &toml::Value::Table(table.clone()))?;
        let segment = Self { kind, name: name.to_owned(), file: file.to_owned(), settings };
        Settings::parse(
            segment.named(&example).context("a digit or placeholder follows a placeholder")?,
        )?;
        Ok(segment)
    }

    /// The settings, if this segment goes by `name`.
    pub fn named(&self, name: &str) -> Option<Value> {
        let captures = pattern::captures(&self.name, name)?;
        let mut settings = self.settings.clone();
        pattern::substitute(&mut settings, &captures);
        Some(settings)
    }
}

pub fn is_plain(c: char) -> bool {
    c.is_ascii_alphanumeric() || "-_.".contains(c)
}

/// `key=value`: one setting or parameter, on the command line or as a variant in an id.
#[derive(Clone, Debug, PartialEq)]
pub struct Override {
    pub(crate) key: String,
    pub(crate) value: Value,
}

/// `dtype` is also a parameter of two planners, but as a key it is the type of the tensors.
fn is_param(key: &str) -> bool {
    key != "dtype" && all_params().contains_key(key)
}

impl Override {
    pub(crate) fn settings(&self) -> Value {
        match self.key.as_str() {
            key if is_param(key) => json!({"params": {key: self.value}}),
            "head_size" => json!({"head_size": self.value, "v_head_size": null}),
            key => json!({key: self.value}),
        }
    }

    pub(crate) fn concerns(&self, op: &Operation) -> bool {
        let takes = |input: &str| op.input_names().contains(&input);
        match self.key.as_str() {
            key if is_param(key) => op.defaults().contains_key(key),
            _ if op.is_plain() => false,
            "page_size" => takes("k_cache") || op.defaults().contains_key("page_size"),
            "kv_dtype" | "shared_prefix" | "pool_elements_log2" => takes("k_cache"),
            // A packed format fixes the width of its rows.
            "head_size" | "v_head_size" if takes("kv") => false,
            "head_size" if op.defaults().contains_key("preset") => {
                self.value.as_u64().is_some_and(|size| size >= 8 && size.is_power_of_two())
            }
            _ => !takes("codes"),
        }
    }
}

impl FromStr for Override {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (key, value) =
            text.split_once('=').context("expected KEY=VALUE, such as page_size=64")?;
        let (key, value) = (key.trim(), value.trim());
        let known = Settings::default().facts().into_iter().chain(all_params().clone());
        let known: Vec<(String, Value)> = known.collect();
        let Some((_, default)) = known.iter().find(|(name, _)| name == key) else {
            return Err(
                typed::unknown("key", key, known.iter().map(|(name, _)| name.as_str())).into()
            );
        };
        ensure!(
            value.chars().all(|c| is_plain(c) || c == '+'),
            "`{value}` is not a plain word or number"
        );
        let value = match serde_json::from_str(value) {
            Ok(parsed) if !default.is_string() => parsed,
            _ => Value::from(value),
        };
        let set = Self { key: key.to_owned(), value };
        Settings::parse(set.settings())?;
        Ok(set)
    }
}

impl std::fmt::Display for Override {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.value.as_str() {
            Some(word) => write!(f, "{}={word}", self.key),
            None => write!(f, "{}={}", self.key, self.value),
        }
    }
}

pub fn merge(into: &mut Value, from: Value) {
    match (into, from) {
        (Value::Object(into), Value::Object(from)) => {
            for (key, value) in from {
                merge(into.entry(key).or_insert(Value::Null), value);
            }
        }
        (into, from) => *into = from,
    }
}

/// Whether `later` sets every key that `earlier` does.
pub fn hides(later: &Value, earlier: &Value) -> bool {
    earlier.as_object().is_none_or(|keys| {
        keys.iter().all(|(key, value)| later.get(key).is_some_and(|later| hides(later, value)))
    })
}
