//! Reading within a limit, and writing that never leaves half a file.

use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::TempPath;

pub fn read(path: &Path, limit_mib: u64) -> Result<Vec<u8>> {
    let (file, limit) = (File::open(path)?, limit_mib << 20);
    let size = file.metadata()?.len();
    ensure!(size <= limit, "the file has {size} bytes, past the limit of {limit_mib} MiB");
    let mut bytes = Vec::with_capacity(size as usize);
    // A pipe reports no size.
    file.take(limit + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= limit, "the file is past the limit of {limit_mib} MiB");
    Ok(bytes)
}

/// Grows under a temporary name beside its target, and replaces the target on `finish`.
pub struct AtomicFile {
    file: File,
    target: PathBuf,
    /// `None` for a pipe or device, which is written directly.
    temporary: Option<TempPath>,
}

impl AtomicFile {
    pub fn create(path: &Path) -> Result<Self> {
        let open = || -> Result<Self> {
            if path.starts_with("/dev") || path.metadata().is_ok_and(|existing| !existing.is_file())
            {
                let file = File::options().append(true).create(true).open(path)?;
                return Ok(Self { file, target: path.into(), temporary: None });
            }
            let target = path.canonicalize().or_else(|_| std::path::absolute(path))?;
            let (folder, name) =
                target.parent().zip(target.file_name()).context("not a file name")?;
            ensure!(folder.is_dir(), "the folder does not exist");
            let mut builder = tempfile::Builder::new();
            let created =
                builder.prefix(name).suffix(".partial").make_in(folder, |at| File::create_new(at));
            let (file, temporary) = created?.into_parts();
            Ok(Self { file, target, temporary: Some(temporary) })
        };
        open().with_context(|| format!("cannot write {}", path.display()))
    }

    pub fn write_whole(path: &Path, bytes: &[u8]) -> Result<()> {
        let mut file = Self::create(path)?;
        file.write(bytes)?;
        file.finish()
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.file
            .write_all(bytes)
            .with_context(|| format!("cannot write {}", self.target.display()))
    }

    pub fn finish(self) -> Result<()> {
        let Some(temporary) = self.temporary else { return Ok(()) };
        temporary
            .persist(&self.target)
            .with_context(|| format!("cannot write {}", self.target.display()))
    }
}
