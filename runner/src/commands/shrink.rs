use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use kernproof_cases::Case;
use kernproof_reference::Operation;

use super::{BackendArgs, Sources, own_command, seconds};
use crate::cli::Exit;
use crate::files::AtomicFile;
use crate::report::{Record, say};
use crate::reproducer;
use crate::trial::Trial;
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
    /// Settle for the smallest case found by then
    #[arg(long, value_name = "SECONDS", default_value = "300", value_parser = seconds)]
    max_time: Duration,
}

pub fn execute(args: &Args) -> Result<Exit> {
    let case = &args.sources.one_case(&args.id)?;
    ensure!(
        !Operation::named(case.op)?.is_plain(),
        "{} has no tensors to shrink; `explain` shows the call",
        case.op
    );
    let mut trial = Trial::new(args.backend.start()?, args.seed)?;
    let original = trial.run(case)?;
    ensure!(original.status.is_failure(), "nothing to shrink: {}", original.describe());

    let Some(smallest) = search(&mut trial, case, &original, args.max_time)? else {
        return Ok(Exit::Interrupted);
    };
    let (record, instance) = trial.attempt(&smallest, false)?;
    ensure!(record.status.is_failure(), "the failure does not repeat; it may be a race");
    let script = reproducer::script(
        &trial.worker,
        &smallest,
        &record,
        &instance.context("it was refused")?,
    )?;

    let (suite, script_path) = (args.output.join("case.toml"), args.output.join("repro.py"));
    std::fs::create_dir_all(&args.output)
        .with_context(|| format!("cannot create {}", args.output.display()))?;
    AtomicFile::write_whole(&script_path, script.as_bytes())?;
    let mut rerun = args.sources.rerun(&smallest, &trial);
    if smallest.id != case.id {
        AtomicFile::write_whole(&suite, smallest.to_suite()?.as_bytes())?;
        let (backend, seed) = (trial.worker.name.to_string(), args.seed.to_string());
        let words = [
            "run",
            &smallest.id,
            "--cases",
            &suite.display().to_string(),
            "--backend",
            &backend,
            "--seed",
            &seed,
        ];
        rerun = own_command(words.map(str::to_owned));
    }
    say("the smallest failing case found:");
    smallest.settings_table()?.iter().for_each(|(key, value)| say(&format!("    {key} = {value}")));
    say(&Record { rerun: Some(rerun), ..record }.describe());
    say(&format!("stand-alone script: {} ({} bytes)", script_path.display(), script.len()));
    Ok(Exit::Success)
}

/// Takes simpler cases that fail in the same way until none does. `None` if interrupted.
fn search(
    trial: &mut Trial,
    case: &Case,
    original: &Record,
    max_time: Duration,
) -> Result<Option<Case>> {
    let same_failure = |record: &Record| {
        let (wanted, found) = (&original.diagnosis.causes, &record.diagnosis.causes);
        let same_cause =
            wanted.first().is_none_or(|wanted| found.iter().any(|cause| cause.name == wanted.name));
        record.status == original.status && same_cause
    };
    let (start, progress) = (Instant::now(), ProgressBar::new_spinner());
    let (mut smallest, mut tried, mut resume_at) = (case.clone(), 0, 0);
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
            let fails = trial.run(candidate).is_ok_and(|record| same_failure(&record));
            if interrupted() {
                return Ok(None);
            }
            if fails {
                (smallest, resume_at) = (candidate.clone(), at.saturating_sub(4));
                continue 'search;
            }
        }
        progress.finish_and_clear();
        return Ok(Some(smallest));
    }
}
