//! A JSONL file that grows as `NAME.partial`, keeps every whole line whatever ends the run, and
//! takes its real name at the end.

use std::fs::{File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde::Serialize;

use super::Record;
use super::stored::{self, Stored};
use crate::files;

/// A GPU fault can take the whole machine down, and the page cache with it.
const SYNC_INTERVAL: Duration = Duration::from_secs(1);

/// Without a file, lines are dropped.
pub struct JsonLines(Option<Journal>);

struct Journal {
    file: File,
    target: PathBuf,
    /// `None` for a pipe or device, which is written directly.
    partial: Option<PathBuf>,
    /// The bytes that belong to this run. Any others are cut off before the next write.
    length: u64,
    synced: Instant,
}

impl JsonLines {
    /// What an earlier run left stays as it is until the first line is added.
    pub fn create(path: Option<&Path>) -> Result<Self> {
        let open = |path| Journal::open(path).with_context(|| files::cannot_write(path));
        path.map(open).transpose().map(Self)
    }

    /// The name under which a report grows.
    pub fn partial_path(target: &Path) -> PathBuf {
        target.with_added_extension("partial")
    }

    /// Takes over the lines of an earlier run, finished or not, if `check` accepts them.
    pub fn resume(&mut self, check: impl Fn(&Stored) -> Result<()>) -> Result<Vec<Record>> {
        let Some(journal @ Journal { partial: Some(_), .. }) = &mut self.0 else {
            bail!("--resume needs a report in a regular file");
        };
        let partial = Self::partial_path(&journal.target);
        let was_killed = journal.file.metadata()?.len() > 0;
        let path = if was_killed { partial } else { journal.target.clone() };
        if !path.exists() {
            return Ok(Vec::new());
        }
        let mut bytes = stored::read_bytes(&path)?;
        if was_killed {
            bytes.truncate(bytes.iter().rposition(|byte| *byte == b'\n').map_or(0, |at| at + 1));
        }
        let length = bytes.len() as u64;
        let earlier = Stored::parse(&path, bytes)?;
        check(&earlier).with_context(|| format!("cannot resume {}", path.display()))?;
        if was_killed {
            journal.length = length;
        } else {
            journal.append(&stored::lines(&earlier.records)?)?;
        }
        Ok(earlier.records)
    }

    /// Where the lines end up, if that is a regular file.
    pub fn path(&self) -> Option<&Path> {
        self.0.as_ref().filter(|journal| journal.partial.is_some()).map(|journal| &*journal.target)
    }

    pub fn add(&mut self, line: &impl Serialize) -> Result<()> {
        let Some(journal) = &mut self.0 else { return Ok(()) };
        journal.append(&stored::lines([line])?)
    }

    /// Replaces the last lines, which are `old`, after the first of them turned out to be wrong.
    /// A pipe cannot take a line back, so it gets the corrected one as well.
    pub fn correct(&mut self, old: &[Record], corrected: &Record) -> Result<()> {
        let Some(journal) = &mut self.0 else { return Ok(()) };
        let mut text = stored::lines([corrected])?;
        if journal.partial.is_some() {
            journal.length -= stored::lines(old)?.len() as u64;
            text += &stored::lines(&old[1..])?;
        }
        journal.append(&text)
    }

    pub fn finish(self) -> Result<()> {
        let Some(Journal { file, target, partial: Some(partial), length, .. }) = &self.0 else {
            return Ok(());
        };
        let finish = || {
            file.set_len(*length)?;
            file.sync_data()?;
            std::fs::rename(partial, target)
        };
        finish().with_context(|| files::cannot_write(target))
    }
}

impl Journal {
    fn open(path: &Path) -> Result<Self> {
        let regular = files::regular_target(path)?;
        let partial = regular.as_deref().map(JsonLines::partial_path);
        let file =
            File::options().append(true).create(true).open(partial.as_deref().unwrap_or(path))?;
        // Some shared file systems have no locks, which is no reason to stop.
        if partial.is_some() && matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            bail!("another run is writing it");
        }
        let target = regular.unwrap_or(path.into());
        Ok(Self { file, target, partial, length: 0, synced: Instant::now() })
    }

    fn append(&mut self, text: &str) -> Result<()> {
        let written = match self.partial {
            Some(_) => self.extend(text),
            None => self.file.write_all(text.as_bytes()),
        };
        written.with_context(|| files::cannot_write(&self.target))
    }

    fn extend(&mut self, text: &str) -> std::io::Result<()> {
        self.file.set_len(self.length)?;
        if let Err(cause) = self.file.write_all(text.as_bytes()) {
            self.file.set_len(self.length)?;
            return Err(cause);
        }
        self.length += text.len() as u64;
        if self.synced.elapsed() > SYNC_INTERVAL {
            self.file.sync_data()?;
            self.synced = Instant::now();
        }
        Ok(())
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        let is_empty = |path: &&PathBuf| path.metadata().is_ok_and(|file| file.len() == 0);
        if let Some(partial) = self.partial.as_ref().filter(is_empty) {
            let _ = std::fs::remove_file(partial);
        }
    }
}
