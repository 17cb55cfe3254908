//! Reads a report back: a JSONL file, or the folder of a qualification.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use kernproof_reference::typed;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{FORMAT_VERSION, Folder, JsonLines, Record, RunPlan, Summary};
use crate::files;
use kernproof_judge::Diagnosis;

const MAX_FILE_MIB: u64 = 1024;

pub struct Stored {
    pub path: PathBuf,
    pub records: Vec<Record>,
    /// The summary, if the report is the folder of a qualification.
    pub qualification: Option<Summary>,
    /// The number of the last line, if it stops in the middle.
    torn_line: Option<usize>,
}

impl Stored {
    pub fn read(path: &Path) -> Result<Self> {
        let folder = path.is_dir().then(|| Folder::at(path));
        let qualification = folder.as_ref().map(|folder| read_summary(&folder.summary()));
        let qualification = qualification.transpose()?;
        let file = folder.map_or(path.into(), |folder| folder.results());
        let partial = JsonLines::partial_path(&file);
        let file = if !file.exists() && partial.exists() { partial } else { file };
        let stored = Self::parse(&file, read_bytes(&file)?)?;
        if stored.records.is_empty() {
            stored.check_whole()?;
            bail!("{}: the report has no results", file.display());
        }
        Ok(Self { qualification, ..stored })
    }

    pub(super) fn parse(path: &Path, bytes: Vec<u8>) -> Result<Self> {
        let text = files::lines_as_text(bytes).with_context(|| path.display().to_string())?;
        let mut lines = (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty());
        let mut records = Vec::new();
        let mut torn_line = None;
        while let Some((number, line)) = lines.next() {
            let place = || format!("{}:{number}", path.display());
            match serde_json::from_str(line) {
                Err(cause) if cause.is_eof() && lines.clone().next().is_none() => {
                    torn_line = Some(number)
                }
                json => {
                    let json = json.context("not JSON; a report has one object a line");
                    records.push(json.and_then(|json| record(&json)).with_context(place)?)
                }
            }
        }
        Ok(Self { path: path.into(), records, qualification: None, torn_line })
    }

    /// The run that every line is part of.
    pub fn plan(&self) -> Result<&RunPlan> {
        let plan = self.records.first().and_then(|record| record.run.as_ref());
        let plan =
            plan.context("its lines have no key `run`, so they do not say which suite ran")?;
        let is_one_run = self.records.iter().all(|record| record.run.as_ref() == Some(plan));
        ensure!(is_one_run, "its lines are from several runs or shards");
        Ok(plan)
    }

    /// Fails if the file was cut short, or its run was.
    pub fn check_whole(&self) -> Result<()> {
        let path = self.path.display();
        let lines = self.records.len();
        if let Some(number) = self.torn_line {
            bail!("{path}:{number}: the report is cut off in this line, after {lines} results");
        }
        match self.plan() {
            Ok(RunPlan { lines: planned, .. }) if lines < *planned => bail!(
                "{path}: the report has only {lines} of its run's {planned} results; --resume finishes the run"
            ),
            _ => Ok(()),
        }
    }
}

pub(super) fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    files::read(path, MAX_FILE_MIB).with_context(|| path.display().to_string())
}

pub(super) fn lines(values: impl IntoIterator<Item = impl Serialize>) -> Result<String> {
    values.into_iter().map(|value| Ok(serde_json::to_string(&value)? + "\n")).collect()
}

fn read_summary(path: &Path) -> Result<Summary> {
    let bytes = read_bytes(path)?;
    let json = || serde_json::from_str(&kernproof_cases::decode_text(bytes)?).context("not JSON");
    json().and_then(|json| versioned(&json)).with_context(|| path.display().to_string())
}

/// An error in a flattened part would not name its key, so that part is then decoded alone.
fn record(json: &Value) -> Result<Record> {
    versioned(json).or_else(|cause| {
        versioned::<Diagnosis>(json)?;
        Err(cause)
    })
}

/// The version comes first: a newer file may fail to parse for no fault of its own.
fn versioned<T: DeserializeOwned>(json: &Value) -> Result<T> {
    ensure!(json.is_object(), "expected a JSON object");
    if let Some(version) = json["version"].as_u64().filter(|v| *v != u64::from(FORMAT_VERSION)) {
        bail!("`version` is {version}; this kernproof reads {FORMAT_VERSION}");
    }
    Ok(typed::decode(json)?)
}
