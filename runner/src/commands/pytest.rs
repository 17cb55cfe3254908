//! Runs the cases named on stdin, one id a line, on one worker. The pytest plug-in uses it.

use std::collections::HashMap;

use anyhow::{Context, Result};
use serde_json::json;

use super::{BackendArgs, Selection};
use crate::case_runner::CaseRunner;
use crate::cli::Exit;
use crate::report::say_json;
use crate::worker::interrupted;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    backend: BackendArgs,
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

/// The first line of output is the list of ids. The worker starts with the first case.
pub fn execute(args: &Args) -> Result<Exit> {
    let cases = args.selection.cases()?;
    say_json(&Vec::from_iter(cases.iter().map(|case| &case.id)))?;
    let cases: HashMap<_, _> = cases.iter().map(|case| (case.id.as_str(), case)).collect();

    let mut started = None;
    for id in std::io::stdin().lines() {
        let id = id?;
        let case = cases.get(id.as_str()).with_context(|| format!("no case {id}"))?;
        let start =
            || args.backend.start_quietly().map(|worker| CaseRunner::new(worker, args.seed));
        let runner = started.take().map_or_else(start, Ok)?;
        let runner = started.insert(runner);
        let mut record = runner.run(case)?;
        if interrupted() {
            return Ok(Exit::Interrupted);
        }
        record.rerun = Some(args.selection.sources.rerun(case, runner));
        say_json(
            &json!({"status": record.status, "reason": record.reason, "text": record.describe()}),
        )?;
    }
    Ok(Exit::Success)
}
