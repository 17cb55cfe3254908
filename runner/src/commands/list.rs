use anyhow::Result;
use kernproof_cases::Catalog;

use super::Selection;
use crate::cli::Exit;
use crate::report::say;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
}

pub fn execute(args: &Args) -> Result<Exit> {
    let Selection { filters, tier, suites } = &args.selection;
    Catalog::load(suites)?.select(filters, *tier)?.iter().for_each(|case| say(&case.id));
    Ok(Exit::Success)
}
