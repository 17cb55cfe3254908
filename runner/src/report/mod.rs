//! The results of cases, and where they go.

pub mod arithmetic;
mod conditions;
mod formats;
mod groups;
mod harm;
mod journal;
mod kernels;
mod known;
mod plan;
mod print;
mod record;
mod refusals;
mod stored;
mod summary;
mod table;
mod terminal;

use std::collections::HashSet;

use anyhow::{Result, bail};

use crate::cli::Exit;
pub use formats::{Documents, Folder, Reports};
pub use groups::Groups;
pub use journal::JsonLines;
pub use known::KnownFailures;
pub use plan::{RunPlan, Shard};
pub use print::{aligned, check_printed, note, printable, say, say_json, warn};
pub use record::{Key, Loose, Record, Status};
pub use stored::Stored;
pub use summary::{BackEnd, Summary};
pub use terminal::{Terminal, counts, progress_bar};

/// The version of the lines of `--jsonl`, and of `qualification.json`.
pub const FORMAT_VERSION: u32 = 1;

/// The exit code that these results call for.
pub fn exit(records: &[Record], deny_unsupported: bool) -> Exit {
    let statuses = || records.iter().map(|record| record.status);
    if statuses().any(|status| status.fails(deny_unsupported)) {
        Exit::Failed
    } else if statuses().all(|status| status == Status::Unsupported) {
        Exit::BadInput
    } else {
        Exit::Success
    }
}

/// Fails if a case has two results, one of which could stand in for a case that has none.
pub fn check_distinct(records: &[Record]) -> Result<()> {
    let mut seen = HashSet::new();
    match records.iter().find(|record| !seen.insert(record.key())) {
        Some(twice) => bail!("{} has two results on {}", twice.title(), twice.backend_name()),
        None => Ok(()),
    }
}
