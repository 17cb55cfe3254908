use anyhow::Result;

use super::Selection;
use super::sweep::SweepArgs;
use crate::cli::Exit;
use crate::report::say;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    sweep: SweepArgs,
}

pub fn execute(args: &Args) -> Result<Exit> {
    args.selection.cases(args.sweep.is_wanted())?.iter().for_each(|case| say(&case.id));
    Ok(Exit::Success)
}
