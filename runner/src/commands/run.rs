use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::execution::{Options, RunSetup};
use super::moe_config::Entries;
use super::{BackendArgs, Selection, Sweep, count};
use crate::cli::Exit;
use crate::files;
use crate::report::{Documents, JsonLines, Summary, counts, say};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    backend: BackendArgs,
    /// Check that each entry of a tuned MoE config can launch and gives right results, in place of the usual cases
    #[arg(long, value_name = "FILE", conflicts_with_all = ["filters", "tier", "overrides", "suites", "model"])]
    moe_config: Option<PathBuf>,
    /// Write one line of JSON per case
    #[arg(long, value_name = "FILE")]
    jsonl: Option<PathBuf>,
    #[command(flatten)]
    documents: Documents,
    /// Make each call this number of times, to expose races
    #[arg(long, value_name = "COUNT", default_value_t = 1, value_parser = count())]
    repeat: u16,
    #[command(flatten)]
    options: Options,
}

pub fn execute(args: &Args) -> Result<Exit> {
    ensure!(args.jsonl.is_some() || !args.options.resume, "--resume needs the run's --jsonl FILE");
    let jsonl = args.jsonl.as_deref();
    let growing = jsonl.map(JsonLines::partial_path);
    let written = jsonl.into_iter().chain(growing.as_deref()).map(|path| ("--jsonl", path));
    let read = args.moe_config.as_deref().map(|path| ("--moe-config", path));
    let read = read
        .into_iter()
        .chain(args.options.known.known_failures.as_deref().map(|path| ("--known-failures", path)));
    files::check_different(read.chain(written).chain(args.documents.paths()))?;

    let sources = &args.selection.sources;
    let entries = args.moe_config.as_deref().map(Entries::read).transpose()?;
    let catalog = sources.catalog()?;
    let with_sweep = args.options.sweep.is_wanted();
    let cases = match &entries {
        Some(entries) => entries.cases.clone(),
        None => args.selection.listed_cases(&catalog, with_sweep)?,
    };
    let sweep = Sweep::new(&args.selection, &catalog, with_sweep)?;
    let setup = RunSetup::new(&args.options, sources, &catalog, &cases, args.repeat)?;
    args.documents.check()?;
    let jsonl = JsonLines::create(jsonl)?;

    let mut worker = args.backend.start()?;
    let swept = sweep.cases(Some(&mut worker))?;
    let illegal =
        entries.map(|entries| entries.illegalities(worker.capability)).unwrap_or_default();
    let mut run = setup.begin(std::slice::from_ref(&worker), vec![swept], jsonl)?;
    let outcome = run.run(worker, &illegal);
    let plan = run.plan.clone();
    run.finish(outcome, |records| {
        let summary = Summary::of_run(Some(plan), records).with_model(catalog.kernels.clone());
        // The last line stays the count of the cases.
        if summary.model.is_some() && args.selection.filters.is_empty() {
            say("");
            summary.say_kernels();
            say(&counts(records));
        }
        args.documents.write(&summary, records)
    })
}
