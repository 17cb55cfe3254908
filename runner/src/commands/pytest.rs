//! Runs the cases named on stdin, one name a line, on one worker. The pytest plug-in uses it.

use std::collections::HashMap;

use anyhow::{Context, Result};
use serde_json::json;

use super::execution::{Options, RunSetup, Work};
use super::{BackendArgs, Selection, Sweep, count};
use crate::cli::Exit;
use crate::python::interpreter;
use crate::report::{Record, say_json};
use crate::sequence::Sequence;
use crate::worker::{BackendName, interrupted};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    backend: BackendArgs,
    #[arg(long, default_value_t = 1, value_parser = count())]
    repeat: u16,
    #[command(flatten)]
    options: Options,
}

/// The first line of output lists the tests' names, and each later one answers a line of input.
/// An empty line ends the worker, which starts with the first case, or earlier if a sweep must be fitted to it.
pub fn execute(args: &Args) -> Result<Exit> {
    args.options.check_fits_pytest()?;
    let sources = &args.selection.sources;
    let catalog = sources.catalog()?;
    let with_sweep = args.options.sweep.is_wanted();
    let listed = args.selection.listed_cases(&catalog, with_sweep)?;
    let mut setup = RunSetup::new(&args.options, sources, &catalog, &listed, args.repeat)?;
    args.backend.backend.iter().try_for_each(|name| setup.expect_failures_of(name))?;
    let sweep = Sweep::new(&args.selection, &catalog, with_sweep)?;
    let mut worker = (!sweep.is_empty()).then(|| args.backend.start_quietly()).transpose()?;
    let Work { cases, items: work } = setup.work(sweep.cases(worker.as_mut())?)?;
    let name = |&(seed, at): &(u64, usize)| match args.options.seeds {
        1 => cases[at].id.clone(),
        _ => format!("{}[seed{seed}]", cases[at].id),
    };
    say_json(&Vec::from_iter(work.iter().map(name)))?;
    let work: HashMap<_, _> = work.iter().map(|item| (name(item), *item)).collect();

    let mut started: Option<Sequence> = worker.map(|worker| setup.sequence(worker));
    for line in std::io::stdin().lines() {
        let line = line?;
        if line.is_empty() {
            let correction = started.as_mut().and_then(|sequence| setup.finish(sequence));
            let correction = correction.map(|record| answer(args, record));
            say_json(&json!({"correction": correction}))?;
            continue;
        }
        let &(seed, at) = work.get(&line).with_context(|| format!("no case {line}"))?;
        let start = || args.backend.start_quietly().map(|worker| setup.sequence(worker));
        let sequence = started.take().map_or_else(start, Ok)?;
        let sequence = started.insert(sequence);
        sequence.runner.seed = seed;
        let (record, correction) = setup.judge(sequence, &cases[at], None)?;
        if interrupted() {
            return Ok(Exit::Interrupted);
        }
        let mut result = answer(args, record);
        result["correction"] = correction.map(|record| answer(args, record)).into();
        say_json(&result)?;
    }
    Ok(Exit::Success)
}

fn answer(args: &Args, mut record: Record) -> serde_json::Value {
    // The plug-in runs adapters under pytest's own interpreter, which need not be the one on PATH.
    if let Some(BackendName::Python(_)) = args.backend.backend {
        let setting = format!("KERNPROOF_PYTHON={}", interpreter().to_string_lossy());
        let prefix = shell_words::join(["env", &setting]);
        record.rerun = record.rerun.map(|command| format!("{prefix} {command}"));
    }
    json!({
        "status": record.status,
        "fails": args.options.fails(&record),
        "reason": record.known.as_ref().or(record.reason.as_ref()),
        "text": record.describe(),
    })
}
