//! Pinned inputs and results of the reference, so that neither moves unseen.
//!
//! A golden file holds one operation: a header that says what made it, then one line per case.
//!
//! Internal to the `kernproof` binary: this API may change in any release.

mod pin;

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use include_dir::{Dir, File, include_dir};
use kernproof_cases::{Case, Catalog, GENERATOR_VERSION, Tier, is_released_operation};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

pub use pin::{Golden, SEED};

const FORMAT_VERSION: u32 = 1;
/// One in this number of the sweep's cases has a golden.
const SWEEP_STEP: usize = 50;

static FILES: Dir = include_dir!("$CARGO_MANIFEST_DIR/data");

#[derive(Serialize, Deserialize)]
struct Header {
    version: u32,
    made_by: String,
    generator: u32,
    seed: u64,
}

/// The cases that have goldens: all that are listed, and a sample of the sweep. The rest of the sweep
/// comes from the same generator and the same reference.
pub fn pinned_cases(catalog: &Catalog) -> Result<Vec<Case>> {
    Ok([catalog.select(&[], Tier::Stress)?, catalog.sample_of_sweep(&[], SWEEP_STEP)?].concat())
}

/// The goldens that this binary was built with, by case id.
pub fn embedded() -> Result<HashMap<String, Golden>> {
    let mut goldens = HashMap::new();
    for op in FILES.files().filter_map(operation_of) {
        goldens.extend(embedded_of(op)?);
    }
    Ok(goldens)
}

/// The embedded goldens of one operation, by case id.
pub fn embedded_of(op: &str) -> Result<HashMap<String, Golden>> {
    let Some(file) = FILES.get_file(format!("{op}.jsonl")) else { return Ok(HashMap::new()) };
    let parsed = parse(&String::from_utf8_lossy(file.contents()));
    let parsed = parsed.with_context(|| format!("golden file {}", file.path().display()))?;
    Ok(parsed.into_iter().map(|golden| (golden.id.clone(), golden)).collect())
}

/// A hash that changes with any of the cases, but not with their order, and with any pinned input, value
/// or budget. The goldens of an operation that version 0.1.0 lacked count only if it is among the cases,
/// so that a new operation does not stop a stored report of other ones from being resumed.
pub fn suite_hash(cases: &[Case]) -> Result<String> {
    let mut parts = cases.iter().map(Case::hash).collect::<Result<Vec<_>>>()?;
    let counts = |op: &str| is_released_operation(op) || cases.iter().any(|case| case.op == op);
    let files = FILES.files().filter(|file| operation_of(file).is_some_and(counts));
    // Each line is hashed alone, since a checkout on Windows may end lines otherwise.
    let pins = files.filter_map(File::contents_utf8).flat_map(str::lines);
    parts.extend(pins.map(|line| xxh3_64(line.as_bytes())));
    parts.sort_unstable();
    let bytes = Vec::from_iter(parts.into_iter().flat_map(u64::to_le_bytes));
    Ok(format!("{:016x}", xxh3_64(&bytes)))
}

fn operation_of<'a>(file: &File<'a>) -> Option<&'a str> {
    file.path().file_stem()?.to_str()
}

pub fn parse(text: &str) -> Result<Vec<Golden>> {
    let mut lines = (1..).zip(text.lines());
    let header: Header =
        serde_json::from_str(lines.next().unwrap_or_default().1).context("line 1")?;
    let version = header.version;
    ensure!(
        version == FORMAT_VERSION,
        "`version` is {version}; this kernproof reads {FORMAT_VERSION}"
    );
    lines
        .map(|(at, line)| serde_json::from_str(line).with_context(|| format!("line {at}")))
        .collect()
}

pub fn render(goldens: &[Golden]) -> Result<String> {
    let made_by =
        format!("cargo xtask golden, kernproof {}, default precision", env!("CARGO_PKG_VERSION"));
    let header =
        Header { version: FORMAT_VERSION, made_by, generator: GENERATOR_VERSION, seed: SEED };
    let mut text = serde_json::to_string(&header)? + "\n";
    for golden in goldens {
        text += &(serde_json::to_string(golden)? + "\n");
    }
    Ok(text)
}
