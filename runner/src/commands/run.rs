use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::execution::{Options, RunSetup};
use super::moe_config::Entries;
use super::{BackendArgs, Selection, count};
use crate::cli::Exit;
use crate::report::{Documents, JsonLines, Summary};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    backend: BackendArgs,
    /// Check each entry of a tuned MoE config for legality and right results, in place of the suites
    #[arg(long, value_name = "FILE", conflicts_with_all = ["filters", "tier", "overrides", "suites", "model"])]
    moe_config: Option<PathBuf>,
    /// Write one line of JSON per case
    #[arg(long, value_name = "FILE")]
    jsonl: Option<PathBuf>,
    #[command(flatten)]
    documents: Documents,
    /// Make each call so many times, to expose races
    #[arg(long, value_name = "COUNT", default_value_t = 1, value_parser = count())]
    repeat: u16,
    #[command(flatten)]
    options: Options,
}

pub fn execute(args: &Args) -> Result<Exit> {
    ensure!(args.jsonl.is_some() || !args.options.resume, "--resume needs the run's --jsonl FILE");
    let (sources, entries) =
        (&args.selection.sources, args.moe_config.as_deref().map(Entries::read).transpose()?);
    let catalog = sources.catalog()?;
    let cases = match &entries {
        Some(entries) => entries.cases.clone(),
        None => args.selection.cases_of(&catalog)?,
    };
    let setup = RunSetup::new(&args.options, sources, &catalog, &cases, args.repeat)?;
    args.documents.check()?;
    let jsonl = JsonLines::create(args.jsonl.as_deref())?;

    let worker = args.backend.start()?;
    let illegal =
        entries.map(|entries| entries.illegalities(worker.capability)).unwrap_or_default();
    let mut run = setup.begin(std::slice::from_ref(&worker), jsonl)?;
    let (outcome, plan) = (run.run(worker, &illegal), run.plan.clone());
    run.finish(outcome, |records| {
        args.documents.write(&Summary::of_run(Some(plan), records), records)
    })
}
