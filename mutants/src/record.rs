//! The measured results, in `record/`. The tests replay them, and the manual's tables are made of them.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use kernproof::AtomicFile;
use kernproof_cases::Tier;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Kind, root};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Row {
    pub mutant: String,
    pub kind: Kind,
    pub class: String,
    pub caught: Option<Catch>,
    /// By peer, where the peer's tests run the code that holds the fault.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub peers: BTreeMap<String, Score>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Catch {
    pub tier: Tier,
    pub case: String,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub crashes: bool,
}

/// Whether a mutant is caught.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Score {
    pub their_rule: bool,
    pub their_rule_our_inputs: bool,
    pub our_rule_their_inputs: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HonestRow {
    pub variant: String,
    pub seeds: u64,
    /// The calls in which the variant's code ran, and those whose result it changed.
    pub calls: usize,
    pub changed: usize,
    pub accusations: Vec<String>,
}

impl Row {
    pub fn new(name: &str, kind: Kind, class: &str) -> Self {
        Self {
            mutant: name.into(),
            kind,
            class: class.into(),
            caught: None,
            peers: BTreeMap::new(),
        }
    }

    /// The number of the report that the mutant models, such as `F7`.
    pub fn fault(&self) -> Option<&str> {
        self.mutant.split(' ').nth(1).filter(|_| self.kind == Kind::Reported)
    }

    pub fn tier(&self) -> Option<Tier> {
        self.caught.as_ref().map(|catch| catch.tier)
    }
}

/// `name` is `cpu`, `cuda`, `honest`, `honest-sweep` or `unseen`. The last is never written again.
pub fn read<T: DeserializeOwned>(name: &str) -> Result<Vec<T>> {
    let path = root().join(format!("mutants/record/{name}.jsonl"));
    let text = std::fs::read_to_string(&path).with_context(|| path.display().to_string())?;
    let row =
        |(at, line)| serde_json::from_str(line).with_context(|| format!("{}:{at}", path.display()));
    (1..).zip(text.lines()).map(row).collect()
}

pub fn write<T: Serialize>(path: &Path, rows: &[T]) -> Result<()> {
    let lines = rows.iter().map(|row| Ok(serde_json::to_string(row)? + "\n"));
    AtomicFile::write_whole(path, lines.collect::<Result<String>>()?.as_bytes())
}
