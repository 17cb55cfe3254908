//! What `export` notes in each file, so that `verify` can tell a missing file or a changed input.
//!
//! The note is metadata and no file of its own. It thus travels with results that are written to
//! another folder, and a program that opens every file in the folder finds only tensor files.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use kernproof_cases::{Catalog, GENERATOR_VERSION};
use kernproof_reference::call::Call;
use kernproof_reference::{Memory, Params, Tensor, typed};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use xxhash_rust::xxh3::Xxh3;

pub const KEY: &str = "export";
const FORMAT_VERSION: u64 = 1;
/// Each file names this many of the others. Naming all would make a large export quadratic.
const MAX_OTHERS: usize = 32;
const MAX_NAMED_IN_ERROR: usize = 20;
/// The generator that made the files of 0.1.0, which have no stamp.
const UNSTAMPED_GENERATOR: u32 = 1;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    version: u64,
    /// The file's name when it was written.
    name: String,
    /// A hash of the operation, its parameters, its inputs and the rest of the stamp.
    hash: String,
    /// How many tensor files the export wrote.
    files: usize,
    /// The files that follow this one. After the last comes the first.
    others: Vec<String>,
}

impl Stamp {
    /// The stamp of `names[at]`, which still has to be sealed.
    pub fn new(names: &[String], at: usize) -> Self {
        let others = names.iter().cycle().skip(at + 1).take(MAX_OTHERS.min(names.len() - 1));
        Self {
            version: FORMAT_VERSION,
            name: names[at].clone(),
            hash: String::new(),
            files: names.len(),
            others: others.cloned().collect(),
        }
    }

    pub fn parse(text: &str) -> Result<Self> {
        let json: Value = serde_json::from_str(text)?;
        let version = &json["version"];
        let is_known = *version == FORMAT_VERSION;
        ensure!(is_known, "`version` is {version}; this kernproof reads {FORMAT_VERSION}");
        Ok(typed::decode(json)?)
    }

    /// The stamp with the hash of this call. `params` are the parameters as the file states them.
    pub fn sealed(&self, params: &Params, call: &Call, memory: &Memory) -> Result<Self> {
        let mut hash = Xxh3::new();
        hash.update(&serde_json::to_vec(&(&self.name, self.files, &self.others, &call.op))?);
        hash.update(&serde_json::to_vec(&with_floats(params.clone().into()))?);
        for (name, view) in &call.inputs {
            hash.update(&serde_json::to_vec(&(name, view.dtype, &view.shape))?);
            hash.update(&memory.tensor(view)?.to_bytes());
        }
        Ok(Self { hash: format!("{:016x}", hash.digest()), ..self.clone() })
    }
}

/// A program that writes the JSON again may turn 1.0 into 1.
fn with_floats(value: Value) -> Value {
    match value {
        Value::Number(number) => number.as_f64().into(),
        Value::Array(items) => items.into_iter().map(with_floats).collect(),
        Value::Object(entries) => {
            entries.into_iter().map(|(key, item)| (key, with_floats(item))).collect()
        }
        other => other,
    }
}

/// Fails if these stamps name a file that is not there. `present` are the names of the files found.
pub fn check_none_missing(stamps: &[Stamp], present: &[String]) -> Result<()> {
    let present = BTreeSet::from_iter(present.iter().chain(stamps.iter().map(|stamp| &stamp.name)));
    let named = stamps.iter().flat_map(|stamp| &stamp.others);
    let missing = BTreeSet::from_iter(named.filter(|name| !present.contains(name)));
    let written = stamps.iter().map(|stamp| stamp.files).max().unwrap_or_default();
    let count = missing.len().max(written.saturating_sub(present.len()));
    let mut lines =
        Vec::from_iter(missing.iter().take(MAX_NAMED_IN_ERROR).map(|name| name.to_string()));
    if count > lines.len() {
        lines.push(format!("and {} more", count - lines.len()));
    }
    ensure!(
        missing.is_empty(),
        "of the {written} files that export wrote, {count} are missing; to verify only some, name the files and not their folder\n    {}",
        lines.join("\n    ")
    );
    Ok(())
}

/// The first input that is not what the file's `id` and `seed` stand for. This is for files without
/// a stamp. It finds nothing if the id is of a user's suite, or if the file is of a later step.
pub fn changed_input(
    catalog: &Catalog,
    id: &str,
    seed: u64,
    path: &Path,
    call: &Call,
    memory: &Memory,
) -> Result<Option<String>> {
    let case = catalog.unlisted(id).ok().filter(|_| GENERATOR_VERSION == UNSTAMPED_GENERATOR);
    let Some(built) = case.and_then(|case| case.build(seed).ok()) else { return Ok(None) };
    let first = built.calls.first().context("the case has no call")?;
    let is_first_step =
        built.calls.len() == 1 || path.to_string_lossy().ends_with("__step1.safetensors");
    let signature = |call: &Call| {
        let inputs =
            call.inputs.iter().map(|(name, view)| (name.clone(), view.dtype, view.shape.clone()));
        (call.op.clone(), Vec::from_iter(inputs))
    };
    if !is_first_step || signature(first) != signature(call) {
        return Ok(None);
    }
    for (name, view) in &call.inputs {
        if !has_same_values(built.memory.tensor(&first.inputs[name])?, memory.tensor(view)?) {
            return Ok(Some(name.clone()));
        }
    }
    Ok(None)
}

/// A NaN marks a place that the call must not read, so the file may hold anything there.
fn has_same_values(built: Tensor, stored: Tensor) -> bool {
    (0..built.view.rows()).all(|row| {
        let mut pairs = built.row(row).into_iter().zip(stored.row(row));
        pairs.all(|(built, stored)| built == stored || built.is_nan())
    })
}
