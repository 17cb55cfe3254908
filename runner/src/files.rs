//! Reading within a limit, and writing that never leaves half a file.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use encoding_rs::{DecoderResult, UTF_8};
use tempfile::TempPath;

pub fn read(path: &Path, limit_mib: u64) -> Result<Vec<u8>> {
    let file = File::open(path)?;
    let limit = limit_mib << 20;
    let size = file.metadata()?.len();
    ensure!(size <= limit, "the file has {size} bytes, past the limit of {limit_mib} MiB");
    let mut bytes = Vec::with_capacity(size as usize);
    // A pipe reports no size.
    file.take(limit + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= limit, "the file is past the limit of {limit_mib} MiB");
    Ok(bytes)
}

/// Decodes a JSONL file, and ends each of its lines with a line feed.
///
/// The file may have been cut off within a character. It is therefore decoded as the start of a
/// stream, in which an unfinished last character is no error.
pub fn lines_as_text(bytes: Vec<u8>) -> Result<String> {
    let mut decoder = UTF_8.new_decoder();
    let room = decoder.max_utf8_buffer_length_without_replacement(bytes.len());
    let mut text = String::with_capacity(room.context("the file is too large")?);
    let (result, _) = decoder.decode_to_string_without_replacement(&bytes, &mut text, false);
    let is_text = result == DecoderResult::InputEmpty && !text.contains('\0');
    ensure!(is_text, "not UTF-8 text; save it as UTF-8");
    let lines = text.trim_start_matches('\u{feff}').lines().flat_map(|line| line.split('\r'));
    Ok(lines.flat_map(|line| [line, "\n"]).collect())
}

pub fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

/// The file that writing to `path` replaces. `None` for a pipe or device, which is written directly.
pub fn regular_target(path: &Path) -> Result<Option<PathBuf>> {
    let is_device = path.starts_with("/dev") && !path.starts_with("/dev/shm");
    if is_device || path.metadata().is_ok_and(|existing| !existing.is_file()) {
        return Ok(None);
    }
    let target = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    ensure!(target.parent().is_some_and(Path::is_dir), "the folder does not exist");
    Ok(Some(target))
}

/// Fails if two of these files are one, since one would overwrite the other. Each comes with the
/// flag or the role that names it.
pub fn check_different<'a>(
    files: impl IntoIterator<Item = (&'static str, &'a Path)>,
) -> Result<()> {
    let mut seen = HashMap::new();
    for (role, path) in files {
        // A path that cannot be written gets its own error when it is opened.
        let Ok(Some(target)) = regular_target(path) else { continue };
        if let Some(other) = seen.insert(target, role) {
            bail!("{other} and {role} are both {}; give each its own file", path.display());
        }
    }
    Ok(())
}

/// A file that grows under a temporary name beside its target, and replaces the target on `finish`.
pub struct AtomicFile {
    file: File,
    target: PathBuf,
    /// `None` for a pipe or device, which is written directly.
    temporary: Option<TempPath>,
}

impl AtomicFile {
    pub fn create(path: &Path) -> Result<Self> {
        let open = || -> Result<Self> {
            let Some(target) = regular_target(path)? else {
                let file = File::options().append(true).create(true).open(path)?;
                return Ok(Self { file, target: path.into(), temporary: None });
            };
            let (folder, name) =
                target.parent().zip(target.file_name()).context("not a file name")?;
            let mut builder = tempfile::Builder::new();
            let created =
                builder.prefix(name).suffix(".partial").make_in(folder, |at| File::create_new(at));
            let (file, temporary) = created?.into_parts();
            Ok(Self { file, target, temporary: Some(temporary) })
        };
        open().with_context(|| cannot_write(path))
    }

    /// Fails if the file could not be written. Opening a pipe to try would end its reader.
    pub fn check(path: &Path) -> Result<()> {
        let is_regular = regular_target(path).with_context(|| cannot_write(path))?.is_some();
        if is_regular || path.is_dir() { Self::create(path).map(drop) } else { Ok(()) }
    }

    pub fn write_whole(path: &Path, bytes: &[u8]) -> Result<()> {
        let mut file = Self::create(path)?;
        file.write(bytes)?;
        file.finish()
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).with_context(|| cannot_write(&self.target))
    }

    pub fn finish(self) -> Result<()> {
        let Some(temporary) = self.temporary else { return Ok(()) };
        temporary.persist(&self.target).with_context(|| cannot_write(&self.target))
    }
}
