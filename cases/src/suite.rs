//! The format of a suite file.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use kernproof_reference::typed;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use toml::Spanned;

use crate::schema::SegmentSchema;
use crate::text::read_text;

const MAX_FILE_MIB: u64 = 1;

const FORMAT_VERSION: i64 = 1;

/// Each tier includes the ones before it.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Tier {
    #[default]
    Smoke,
    Full,
    Stress,
}

pub type Segments = BTreeMap<Spanned<String>, toml::Table>;

/// A kernproof suite file.
#[derive(Default, Deserialize, JsonSchema)]
#[schemars(extend("required" = ["version"]))]
#[serde(default, deny_unknown_fields)]
pub struct Suite {
    #[schemars(extend("const" = FORMAT_VERSION))]
    #[serde(rename = "version")]
    _version: i64,
    #[schemars(with = "BTreeMap<String, SegmentSchema>")]
    pub geometry: Segments,
    #[schemars(with = "BTreeMap<String, SegmentSchema>")]
    pub shape: Segments,
    #[schemars(with = "BTreeMap<String, SegmentSchema>")]
    pub variant: Segments,
    #[schemars(with = "BTreeMap<String, SegmentSchema>")]
    pub input: Segments,
    pub cases: Vec<Group>,
    pub bench: Vec<Bench>,
    /// The legal calls of each operation of the family. Only a built-in suite has this.
    pub space: BTreeMap<String, Vec<String>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Group {
    #[serde(default)]
    pub tier: Tier,
    /// What these cases are designed to catch.
    #[serde(default)]
    pub purpose: String,
    #[schemars(with = "Vec<String>")]
    pub ids: Vec<Spanned<String>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Bench {
    pub id: String,
    #[schemars(with = "String")]
    pub case: Spanned<String>,
    pub peer: String,
    /// If the peer is a library: its ready adapters that serve the case. The fastest counts.
    #[serde(default)]
    pub adapters: Vec<String>,
    /// The least that the peer's time over ours should be.
    pub target: Option<f64>,
    /// The reference is timed, on the CPU, in place of a kernel.
    #[serde(default)]
    pub times_reference: bool,
    /// Each gets a line of its own, before that of `peer`.
    #[serde(default)]
    pub more_peers: Vec<Peer>,
    /// A small and a large shape, each of which `bench --sizes` puts in place of the case's own.
    pub sizes: Option<[String; 2]>,
}

/// A further peer of a workload.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Peer {
    pub peer: String,
    /// If the peer is a library: its ready adapters that serve the case. The fastest counts.
    #[serde(default)]
    pub adapters: Vec<String>,
    /// The least that the peer's time over ours should be.
    pub target: Option<f64>,
}

/// A TOML file's text, and what to call it in errors.
pub struct Source {
    pub name: String,
    pub text: String,
}

impl Source {
    pub fn read(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        Ok(Self { text: read_text(path, MAX_FILE_MIB).with_context(|| name.clone())?, name })
    }

    pub fn line(&self, offset: usize) -> usize {
        1 + self.text.bytes().take(offset).filter(|byte| *byte == b'\n').count()
    }

    /// Gives `file:line` for a byte offset.
    pub fn place(&self, offset: usize) -> String {
        format!("{}:{}", self.name, self.line(offset))
    }

    pub(crate) fn parse(&self) -> Result<Suite> {
        self.parse_versioned(FORMAT_VERSION)
    }

    /// The file must say `version = known`.
    pub fn parse_versioned<T: DeserializeOwned>(&self, known: i64) -> Result<T> {
        let located = |error: toml::de::Error| {
            let start = error.span().map_or(0, |span| span.start);
            let line_start = self.text[..self.text.floor_char_boundary(start)].rfind('\n');
            let line = self.text[line_start.map_or(0, |at| at + 1)..].lines().next();
            let line: String = line.unwrap_or_default().trim().chars().take(120).collect();
            anyhow!("{}: {}\n    {line}", self.place(start), error.message())
        };
        // The version comes first: a newer file may fail to parse for no fault of its own.
        let table: toml::Table = toml::from_str(&self.text).map_err(located)?;
        let version = table.get("version").and_then(toml::Value::as_integer);
        if let Some(version) = version.filter(|version| *version > known) {
            bail!("{}: `version` is {version}; this kernproof reads {known}", self.name);
        }
        let parsed = toml::Deserializer::parse(&self.text).and_then(typed::deserialize);
        let parsed = parsed.map_err(located)?;
        ensure!(version == Some(known), "{}: start the file with `version = {known}`", self.name);
        Ok(parsed)
    }
}

/// Converts a TOML value. NaN is refused, since JSON would turn it into null, which means the default.
pub fn to_json(key: &str, value: &toml::Value) -> Result<Value> {
    Ok(match value {
        toml::Value::Float(x) if !x.is_finite() => bail!("`{key}` is {x}; it must be finite"),
        toml::Value::Datetime(date) => bail!("`{key}` is the date {date}"),
        toml::Value::Array(items) => {
            items.iter().map(|item| to_json(key, item)).collect::<Result<_>>()?
        }
        toml::Value::Table(table) => {
            let entries = table.iter().map(|(key, item)| Ok((key.clone(), to_json(key, item)?)));
            Value::Object(entries.collect::<Result<_>>()?)
        }
        scalar => serde_json::to_value(scalar)?,
    })
}

impl FromStr for Tier {
    type Err = kernproof_reference::Error;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        typed::decode(Value::from(name))
    }
}

impl fmt::Display for Tier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
