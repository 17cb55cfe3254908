//! Pinned inputs and results of the reference, so that neither moves unseen.
//!
//! A golden file holds one operation: a header that says what made it, then one line per case.
//!
//! Internal to the `kernproof` binary: this API may change in any release.

mod pin;

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use include_dir::{Dir, include_dir};
use kernproof_cases::GENERATOR_VERSION;
use serde::{Deserialize, Serialize};

pub use pin::{Golden, SEED};

const FORMAT_VERSION: u32 = 1;

static FILES: Dir = include_dir!("$CARGO_MANIFEST_DIR/data");

#[derive(Serialize, Deserialize)]
struct Header {
    version: u32,
    made_by: String,
    generator: u32,
    seed: u64,
}

/// The goldens that this binary was built with, by case id.
pub fn embedded() -> Result<HashMap<String, Golden>> {
    let mut goldens = HashMap::new();
    for file in FILES.files() {
        let parsed = parse(&String::from_utf8_lossy(file.contents()));
        let parsed = parsed.with_context(|| format!("golden file {}", file.path().display()))?;
        goldens.extend(parsed.into_iter().map(|golden| (golden.id.clone(), golden)));
    }
    Ok(goldens)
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
