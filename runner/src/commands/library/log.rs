//! The reports of `watch`, and the tensor files of its wrong calls.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kernproof_reference::Memory;
use kernproof_reference::call::{Call, Views};
use serde_json::json;

use super::messages::{Question, Sent};
use crate::commands::own_command;
use crate::files::{self, AtomicFile};
use crate::report::{JsonLines, Record, Reports, Status};
use crate::tensor_file;

/// A server may be watched for days, so later passes are left out of the reports.
const MOST_PASSES: usize = 100_000;
/// A fault repeats at every step, and must not fill the disk.
const MOST_SAVED_BYTES: usize = 4 << 30;

pub struct Log<'a> {
    reports: &'a Reports,
    jsonl: JsonLines,
    records: Vec<Record>,
    folder: Option<&'a Path>,
    saved_bytes: usize,
    /// The last wrong call. The library may yet find that it misread the module.
    suspect: Option<(Record, Question)>,
}

impl<'a> Log<'a> {
    pub fn begin(reports: &'a Reports, folder: Option<&'a Path>) -> Result<Self> {
        let jsonl = reports.begin()?;
        Ok(Self { reports, jsonl, records: Vec::new(), folder, saved_bytes: 0, suspect: None })
    }

    pub fn note(&mut self, record: Record, question: Question) -> Result<()> {
        if record.status != Status::Pass {
            self.suspect = Some((record, question));
        } else if self.records.len() < MOST_PASSES {
            self.add(record)?;
        }
        Ok(())
    }

    pub fn add(&mut self, mut record: Record) -> Result<()> {
        if self.reports.paths().next().is_some() {
            record.backend = Some("watch".into());
            self.jsonl.add(&record)?;
            self.records.push(record);
        }
        Ok(())
    }

    /// Reports the last wrong call, even if it cannot be saved. Returns its file.
    pub fn accuse(&mut self) -> Result<Option<PathBuf>> {
        let (mut record, question) = self.suspect.take().context("no call was wrong")?;
        self.saved_bytes += question.size();
        let folder = self.folder.filter(|_| self.saved_bytes <= MOST_SAVED_BYTES);
        let saved = folder.map(|folder| save(folder, &record, &question)).transpose();
        if let Ok(Some(file)) = &saved {
            let arguments = ["verify".into(), file.to_string_lossy().into_owned()];
            record.rerun = Some(own_command(arguments));
        }
        self.add(record).and(saved)
    }

    pub fn finish(self) -> Result<()> {
        self.reports.finish(self.jsonl, &self.records)
    }
}

fn save(folder: &Path, record: &Record, question: &Question) -> Result<PathBuf> {
    let mut memory = Memory::default();
    let mut views = |tensors: &[Sent]| {
        let add = |sent: &Sent| {
            Ok((sent.name.clone(), memory.add_bytes(sent.dtype, &sent.shape, &sent.packed()?)?))
        };
        tensors.iter().map(add).collect::<Result<Views>>()
    };
    let (inputs, outputs) = (views(&question.inputs)?, views(&question.outputs)?);
    let call = Call::new(&question.op, &question.params, inputs, &memory)?;
    let mut entries = tensor_file::entries("in", &call.inputs, &memory)?;
    entries.extend(tensor_file::entries("out", &outputs, &memory)?);
    let focus = question.watched.as_ref().and_then(|watched| watched.focus);
    let notes = [
        ("watched", json!({"id": record.id, "focus": focus}).to_string()),
        ("declare", json!({"precision": record.precision}).to_string()),
    ];

    std::fs::create_dir_all(folder).with_context(|| files::cannot_write(folder))?;
    let is_plain = |c: char| c.is_alphanumeric() || "._-".contains(c);
    let name = record.id.replace('/', "__").replace(|c| !is_plain(c), "_");
    let path = folder.join(format!("{name}.safetensors"));
    tensor_file::write(AtomicFile::create(&path)?, &call, &entries, &notes)?;
    Ok(path)
}
