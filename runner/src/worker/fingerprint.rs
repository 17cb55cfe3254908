//! Tells whether a back end is still what it was, so that results of an edited kernel are never
//! mixed with earlier ones.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::declared::Declarations;

/// Only the start of a larger file is hashed, with its length.
const MAX_HASHED_BYTES: u64 = 256 << 20;
/// An argument with one of these endings is taken for a file that the worker writes.
const OUTPUT_EXTENSIONS: [&str; 6] = ["csv", "jsonl", "log", "pid", "tmp", "txt"];

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Fingerprint {
    /// The fingerprint in the worker's greeting, or else a hash of the files of an `exec:` command.
    #[serde(skip_serializing_if = "Option::is_none")]
    code: Option<String>,
    /// A hash of the declarations in the worker's greeting.
    #[serde(skip_serializing_if = "Option::is_none")]
    declarations: Option<String>,
}

impl Fingerprint {
    pub fn new(
        greeted: Option<String>,
        files: &[PathBuf],
        declarations: &Declarations,
    ) -> Result<Self> {
        let code = match greeted {
            None if !files.is_empty() => Some(hash_files(files)?),
            greeted => greeted,
        };
        Ok(Self { code, declarations: hash_declarations(declarations)? })
    }

    /// Says what differs, if anything does.
    pub fn difference(&self, other: &Self) -> Option<&'static str> {
        if self.declarations != other.declarations {
            Some("its declarations have changed")
        } else {
            (self.code != other.code).then_some("its code has changed")
        }
    }
}

/// The program of an `exec:` command, and those of its arguments that are files of code or settings.
pub fn files_of_command(words: &[String]) -> Vec<PathBuf> {
    let Some((program, arguments)) = words.split_first() else { return Vec::new() };
    let values = arguments.iter().map(|word| match word.split_once('=') {
        Some((_, value)) if !Path::new(word).exists() => PathBuf::from(value),
        _ => PathBuf::from(word),
    });
    find_program(Path::new(program))
        .into_iter()
        .chain(values.filter(|path| is_source(path)))
        .collect()
}

fn find_program(name: &Path) -> Option<PathBuf> {
    let folders = match name.components().count() {
        1 => Vec::from_iter(std::env::split_paths(&std::env::var_os("PATH")?)),
        _ => vec![PathBuf::new()],
    };
    let with_extension = name.with_added_extension(std::env::consts::EXE_EXTENSION);
    let candidates =
        folders.iter().flat_map(|folder| [name, &with_extension].map(|name| folder.join(name)));
    candidates.into_iter().find(|path| is_readable_file(path))
}

/// A log or a marker that the worker writes changes from run to run, and must not count.
fn is_source(path: &Path) -> bool {
    if !is_readable_file(path) {
        return false;
    }
    if let Some(extension) = path.extension() {
        return !OUTPUT_EXTENSIONS.iter().any(|output| extension == *output);
    }
    let mut start = [0; 2];
    let is_script = File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok();
    (is_script && start == *b"#!") || is_executable(path)
}

fn is_readable_file(path: &Path) -> bool {
    path.is_file() && File::open(path).is_ok()
}

#[cfg(unix)]
fn is_executable(path: &Path) -> bool {
    use std::os::unix::fs::PermissionsExt;
    path.metadata().is_ok_and(|file| file.permissions().mode() & 0o111 != 0)
}

#[cfg(not(unix))]
fn is_executable(_: &Path) -> bool {
    false
}

fn hash_files(paths: &[PathBuf]) -> Result<String> {
    let mut hash = Xxh3::new();
    let mut piece = vec![0; 1 << 16];
    for path in paths {
        let mut add = || -> std::io::Result<()> {
            let file = File::open(path)?;
            hash.update(&file.metadata()?.len().to_le_bytes());
            let mut start = file.take(MAX_HASHED_BYTES);
            while let count @ 1.. = start.read(&mut piece)? {
                hash.update(&piece[..count]);
            }
            Ok(())
        };
        add().with_context(|| format!("cannot read {}", path.display()))?;
    }
    Ok(format!("{:016x}", hash.digest()))
}

fn hash_declarations(declarations: &Declarations) -> Result<Option<String>> {
    let Value::Object(mut operations) = serde_json::to_value(declarations)? else {
        return Ok(None);
    };
    for declared in operations.values_mut() {
        // Where an adapter's file lies differs from machine to machine.
        declared["source"] = Value::Null;
        sort_lists(&mut declared["supports"]);
    }
    Ok(Some(format!("{:016x}", xxh3_64(&serde_json::to_vec(&operations)?))))
}

/// A list that was made from a Python set has another order in each process.
fn sort_lists(value: &mut Value) {
    match value {
        Value::Object(entries) => entries.values_mut().for_each(sort_lists),
        Value::Array(items) => {
            items.iter_mut().for_each(sort_lists);
            items.sort_by_cached_key(Value::to_string);
        }
        _ => {}
    }
}
