use std::path::PathBuf;

use anyhow::{Result, ensure};
use kernproof_cases::Case;

use super::moe_config::Entries;
use super::{BackendArgs, Selection};
use crate::cli::Exit;
use crate::report::{JsonLines, Record, Report, Status};
use crate::trial::Trial;
use crate::worker::interrupted;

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
    /// Stop at the first failure
    #[arg(long)]
    fail_fast: bool,
    /// Count an unsupported case as a failure
    #[arg(long)]
    deny_unsupported: bool,
    /// Draw other inputs for the same cases
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Run the cases on so many seeds, from --seed on
    #[arg(long, value_name = "COUNT", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    seeds: u16,
    /// Print every case, not only the failures
    #[arg(long, short)]
    verbose: bool,
}

pub fn execute(args: &Args) -> Result<Exit> {
    let entries = args.moe_config.as_deref().map(Entries::read).transpose()?;
    let cases = entries
        .as_ref()
        .map_or_else(|| args.selection.cases(), |entries| Ok(entries.cases.clone()))?;
    ensure!(!cases.is_empty(), "no case is left to judge");
    let jsonl = JsonLines::create(args.jsonl.as_deref())?;
    let mut trial = Trial::new(args.backend.start()?, args.seed)?;
    let illegal =
        entries.map(|entries| entries.illegalities(trial.worker.capability)).unwrap_or_default();
    let mut report = Report::new(cases.len() * usize::from(args.seeds), jsonl, args.verbose);

    // Whatever stops the run, the results so far are kept.
    let outcome = run_all(args, &cases, &illegal, &mut trial, &mut report);
    let exit = report.finish(args.deny_unsupported)?;
    if interrupted() {
        eprintln!("interrupted");
        return Ok(Exit::Interrupted);
    }
    outcome.map(|()| exit)
}

/// A case with a reason in `illegal` fails without being run.
fn run_all(
    args: &Args,
    cases: &[Case],
    illegal: &[Option<String>],
    trial: &mut Trial,
    report: &mut Report,
) -> Result<()> {
    let seeds = (0..args.seeds).map(|later| args.seed.wrapping_add(later.into()));
    for (seed, (at, case)) in
        seeds.flat_map(|seed| std::iter::repeat(seed).zip(cases.iter().enumerate()))
    {
        trial.seed = seed;
        report.begin(&case.id);
        let reason = illegal.get(at).cloned().flatten();
        let mut record = match reason {
            Some(_) => Record {
                status: Status::Wrong,
                reason: reason.clone(),
                ..Record::new(&case.id, case.op)
            },
            None => trial.run(case)?,
        };
        // The interrupt killed the worker, so this case's status would be a false accusation.
        if interrupted() {
            break;
        }
        let failed = record.status.is_failure()
            || (args.deny_unsupported && record.status == Status::Unsupported);
        record.rerun =
            (failed && reason.is_none()).then(|| args.selection.sources.rerun(case, trial));
        report.add(&record)?;
        if failed && args.fail_fast {
            break;
        }
    }
    Ok(())
}
