use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use kernproof_cases::{Case, Tag};
use kernproof_reference::Operation;

use super::{BackendArgs, Sources, seconds};
use crate::case_runner::CaseRunner;
use crate::cli::Exit;
use crate::files::AtomicFile;
use crate::report::{Record, say};
use crate::reproducer;
use crate::worker::interrupted;

#[derive(clap::Args)]
pub struct Args {
    /// The id of a case that fails
    id: String,
    #[command(flatten)]
    backend: BackendArgs,
    #[command(flatten)]
    sources: Sources,
    /// The folder for case.toml and repro.py
    #[arg(long, short, value_name = "DIR", default_value = "shrunk")]
    output: PathBuf,
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Stop after this time, with the smallest case found so far
    #[arg(long, value_name = "SECONDS", default_value = "300", value_parser = seconds)]
    max_time: Duration,
}

pub fn execute(args: &Args) -> Result<Exit> {
    let case = &args.sources.one_case(&args.id)?;
    ensure!(
        Operation::named(case.op)?.has_tensors(),
        "{} has no tensors to shrink; `explain` shows the call",
        case.op
    );
    let mut runner = CaseRunner::new(args.backend.start()?, args.seed);
    let original = runner.run(case)?;
    ensure!(original.status.is_failure(), "nothing to shrink: {}", original.describe());

    let Some(smallest) = search(&mut runner, case, &original, args.max_time)? else {
        return Ok(Exit::Interrupted);
    };
    save(&mut runner, &smallest, &args.sources, &args.output).map(|()| Exit::Success)
}

/// Writes `repro.py` and `case.toml`, and says how to run them.
pub(super) fn save(
    runner: &mut CaseRunner,
    smallest: &Case,
    sources: &Sources,
    folder: &Path,
) -> Result<()> {
    let (record, instance) = runner.attempt(smallest, false)?;
    ensure!(
        record.status.is_failure(),
        "the failure does not repeat; it may be a race, which `run --repeat 20` can show"
    );
    let suite = folder.join("case.toml");
    let script_path = folder.join("repro.py");
    std::fs::create_dir_all(folder)
        .with_context(|| format!("cannot create {}", folder.display()))?;
    let rerun = match smallest.to_suite()? {
        Some(text) => {
            AtomicFile::write_whole(&suite, text.as_bytes())?;
            Sources { suites: vec![suite], ..Sources::default() }.rerun(smallest, runner)
        }
        None => sources.rerun(smallest, runner),
    };

    say("the smallest failing case found:");
    smallest.settings_table()?.iter().for_each(|(key, value)| say(&format!("    {key} = {value}")));
    let instance = instance.context("it was refused")?;
    // A script makes one call, with torch tensors in ordinary memory.
    let mut files = runner.worker.adapter.iter().flat_map(|adapter| &adapter.package);
    let has_script = Operation::named(smallest.op)?.has_tensors()
        && files.all(|file| file != "_numpy_call.py")
        && smallest.variants().len() == 1
        && !smallest.has_tag(Tag::Fenced)
        && !smallest.has_tag(Tag::NanRequest);
    let script =
        has_script.then(|| reproducer::script(&runner.worker, smallest, &record, &instance));
    say(&Record { rerun: Some(rerun), ..record }.describe());
    if let Some(script) = script.transpose()? {
        AtomicFile::write_whole(&script_path, script.as_bytes())?;
        say(&format!("stand-alone script: {} ({} bytes)", script_path.display(), script.len()));
    }
    Ok(())
}

/// Takes simpler cases that fail in the same way until none does. `None` if interrupted.
pub(super) fn search(
    runner: &mut CaseRunner,
    case: &Case,
    original: &Record,
    max_time: Duration,
) -> Result<Option<Case>> {
    let same_failure = |record: &Record| {
        let wanted = &original.diagnosis.causes;
        let found = &record.diagnosis.causes;
        let same_cause =
            wanted.first().is_none_or(|wanted| found.iter().any(|cause| cause.name == wanted.name));
        record.status == original.status && same_cause
    };
    let start = Instant::now();
    let progress = ProgressBar::new_spinner();
    let mut smallest = case.clone();
    let mut tried = 0;
    let mut resume_at = 0;
    'search: loop {
        // Starting near the last success saves retrying what has just failed.
        let mut candidates: Vec<_> =
            smallest.renamed_for_shrinking().simpler().into_iter().enumerate().collect();
        let skipped = resume_at.min(candidates.len());
        candidates.rotate_left(skipped);
        for (at, candidate) in candidates.iter().take_while(|_| start.elapsed() < max_time) {
            tried += 1;
            progress.set_message(format!("{tried} cases tried"));
            // A candidate may be illegal, such as a cache write without pages.
            let fails = runner.run(candidate).is_ok_and(|record| same_failure(&record));
            if interrupted() {
                return Ok(None);
            }
            if fails {
                smallest = candidate.clone();
                resume_at = at.saturating_sub(4);
                continue 'search;
            }
        }
        progress.finish_and_clear();
        return Ok(Some(smallest));
    }
}
