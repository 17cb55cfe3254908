//! Commands that read reports.

mod diff;
mod merge;

use anyhow::Result;

use crate::cli::Exit;

#[derive(clap::Subcommand)]
pub enum Action {
    /// Show which cases broke, were fixed or became less accurate from A to B
    Diff(diff::Args),
    /// Join the shards of a run, or write one whole report in other formats
    Merge(merge::Args),
}

pub fn execute(action: &Action) -> Result<Exit> {
    match action {
        Action::Diff(args) => diff::execute(args),
        Action::Merge(args) => merge::execute(args),
    }
}
