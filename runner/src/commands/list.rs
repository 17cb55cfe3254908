use anyhow::Result;

use super::Selection;
use crate::cli::Exit;
use crate::report::say;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
}

pub fn execute(args: &Args) -> Result<Exit> {
    args.selection.cases()?.iter().for_each(|case| say(&case.id));
    Ok(Exit::Success)
}
