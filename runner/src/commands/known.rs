//! The flags that choose the known failures of a run.

use std::path::PathBuf;

use anyhow::Result;

use crate::report::{KnownFailures, Status};
use crate::worker::BackendName;

#[derive(clap::Args)]
pub struct KnownArgs {
    /// A TOML file of the cases that are expected to fail, where, and why; it replaces a ready adapter's own
    #[arg(long, value_name = "FILE")]
    pub known_failures: Option<PathBuf>,
    /// Report a library's known faults as failures, with their diagnosis
    #[arg(long, conflicts_with = "known_failures")]
    no_known_failures: bool,
}

impl KnownArgs {
    /// The user's own file, if there is one.
    pub fn read(&self) -> Result<KnownFailures> {
        Ok(self.known_failures.as_deref().map(KnownFailures::read).transpose()?.unwrap_or_default())
    }

    /// Adds the known failures that ship with this back end, unless the user decided otherwise.
    pub fn add_shipped(&self, known: &mut KnownFailures, backend: &BackendName) -> Result<()> {
        if self.known_failures.is_some() || self.no_known_failures {
            return Ok(());
        }
        known.add_shipped(backend)
    }

    /// What `run` needs to end with this status again.
    pub fn flags_to_repeat(&self, status: Status) -> Vec<String> {
        match (status, &self.known_failures) {
            (Status::Unsupported, _) => vec!["--deny-unsupported".into()],
            (Status::UnexpectedPass, Some(path)) => {
                vec!["--known-failures".into(), path.display().to_string()]
            }
            _ => Vec::from_iter(self.no_known_failures.then(|| "--no-known-failures".into())),
        }
    }
}
