//! Reads vLLM's files of tuned tiles. This is the only module of the crate that touches files.
//!
//! It is here because `moe_config` has the parameter `config_dir`, which [`Operation::answer`] must
//! follow. Nothing else in the crate calls it. The `cuda` back end and the command line read their
//! tuned files through it too.
//!
//! [`Operation::answer`]: crate::Operation::answer

use std::path::Path;

use crate::error::require;
use crate::planners::Planner;
use crate::planners::moe::config::{MoeConfig, MoeConfigAnswer};
use crate::planners::moe::tuned::{FileName, TunedFile};
use crate::{Error, Result};

const MAX_FILE_BYTES: u64 = 1 << 20;

pub fn read(path: &Path) -> Result<TunedFile> {
    let read = || {
        let io = |cause: std::io::Error| Error::new(cause.to_string());
        let facts = path.metadata().map_err(io)?;
        require!(facts.is_file() && facts.len() <= MAX_FILE_BYTES, "not a file of at most 1 MiB");
        TunedFile::parse(&std::fs::read_to_string(path).map_err(io)?)
    };
    read().map_err(|cause| Error::new(format!("{}: {cause}", path.display())))
}

/// `None` if the folder has no file of this name.
pub fn find(folder: &Path, name: &FileName) -> Result<Option<TunedFile>> {
    require!(folder.is_dir(), "{} is not a folder of tuned configs", folder.display());
    let path = folder.join(name.to_string());
    path.exists().then(|| read(&path)).transpose()
}

impl Planner for MoeConfig {
    const NAME: &str = "moe_config";

    type Answer = MoeConfigAnswer;

    fn answer(&self) -> Result<MoeConfigAnswer> {
        self.answer_with(|folder, name| find(folder.as_ref(), name))
    }
}
