use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use kernproof_cases::{Case, Catalog, Space};
use kernproof_reference::Operation;

use super::{BackendArgs, Changes, Sources, seconds, shrink};
use crate::case_runner::CaseRunner;
use crate::cli::Exit;
use crate::report::{Record, Status, say};
use crate::worker::interrupted;

/// After so many draws without one legal call, the arguments are at fault.
const MAX_FRUITLESS_DRAWS: u64 = 500;

#[derive(clap::Args)]
pub struct Args {
    /// The operations, which take turns; by default all that have tensors
    #[arg(value_name = "OP")]
    operations: Vec<String>,
    #[command(flatten)]
    backend: BackendArgs,
    #[command(flatten)]
    changes: Changes,
    /// How long to draw cases
    #[arg(long, value_name = "N", default_value = "1", value_parser = minutes)]
    minutes: Duration,
    /// Stop after so many draws, if there is time left
    #[arg(long, value_name = "COUNT")]
    draws: Option<u64>,
    /// The seed of the first draw; each later one has the next
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// The folder for a failure's case.toml and repro.py
    #[arg(long, short, value_name = "DIR", default_value = "fuzzed")]
    output: PathBuf,
    /// How long a failure may be shrunk
    #[arg(long, value_name = "SECONDS", default_value = "120", value_parser = seconds)]
    shrink_time: Duration,
}

#[derive(Default)]
struct Tally {
    passed: u64,
    unsupported: u64,
    left_out: u64,
}

pub fn execute(args: &Args) -> Result<Exit> {
    let (catalog, spaces) = (Catalog::load(&[])?, spaces_of(&args.operations)?);
    let mut runner = CaseRunner::new(args.backend.start()?, args.seed);
    let (start, progress, mut tally) =
        (Instant::now(), ProgressBar::new_spinner(), Tally::default());
    let mut failure = None;
    for draw in (0..args.draws.unwrap_or(u64::MAX)).take_while(|_| start.elapsed() < args.minutes) {
        runner.seed = args.seed.wrapping_add(draw);
        let id = spaces[(runner.seed % spaces.len() as u64) as usize].draw(runner.seed);
        progress.set_message(format!("{} pass; {id}", tally.passed));
        let outcome = attempt(args, &catalog, &mut runner, &id)?;
        if interrupted() {
            break;
        }
        match outcome {
            Err(cause) if tally.left_out == draw && draw == MAX_FRUITLESS_DRAWS => {
                return Err(
                    cause.context(format!("none of {draw} draws can be run; the last is {id}"))
                );
            }
            Err(_) => tally.left_out += 1,
            Ok((_, Record { status: Status::Pass, .. })) => tally.passed += 1,
            Ok((_, Record { status: Status::Unsupported, .. })) => tally.unsupported += 1,
            Ok(found) => {
                failure = Some(found);
                break;
            }
        }
    }
    progress.finish_and_clear();

    let (Tally { passed, unsupported, left_out }, failed) = (tally, usize::from(failure.is_some()));
    if let Some((case, mut record)) = failure {
        record.rerun = Some(Sources::default().rerun(&case, &runner));
        say(&record.describe());
        // The failure stands even if it cannot be saved.
        if let Err(cause) = keep(args, &mut runner, &case, &record) {
            say(&format!("not saved in full: {cause:#}"));
        }
    }
    say(&format!(
        "{passed} pass, {failed} failed, {unsupported} unsupported; {left_out} draws were illegal or skipped"
    ));
    Ok(match (failed, passed) {
        (1.., _) => Exit::Failed,
        _ if interrupted() => Exit::Interrupted,
        (_, 0) => Exit::BadInput,
        _ => Exit::Success,
    })
}

fn spaces_of(names: &[String]) -> Result<Vec<Space>> {
    let mut wanted =
        names.iter().map(|name| Operation::named(name)).collect::<Result<Vec<_>, _>>()?;
    if wanted.is_empty() {
        wanted.extend(Operation::all().iter().filter(|op| !op.is_plain()));
    }
    Ok(Space::all()?
        .into_iter()
        .filter(|space| wanted.iter().any(|op| op.name() == space.op))
        .collect())
}

/// The inner error says why the draw is left out.
fn attempt(
    args: &Args,
    catalog: &Catalog,
    runner: &mut CaseRunner,
    id: &str,
) -> Result<Result<(Case, Record)>> {
    let legal = || {
        let mut derived = args.changes.apply(catalog, vec![catalog.unlisted(id)?])?;
        let case = derived.pop().context("it has a tag that is skipped")?;
        if runner.worker.declarations.refusal(&case)?.is_none() {
            case.build(runner.seed)?;
        }
        Ok(case)
    };
    let case = match legal() {
        Ok(case) => case,
        Err(cause) => return Ok(Err(cause)),
    };
    match runner.run(&case) {
        // Some values are refused only when the reference meets them.
        Err(cause) if cause.root_cause().is::<kernproof_reference::Error>() => Ok(Err(cause)),
        record => Ok(Ok((case, record?))),
    }
}

fn keep(args: &Args, runner: &mut CaseRunner, case: &Case, record: &Record) -> Result<()> {
    let smallest = shrink::search(runner, case, record, args.shrink_time)?;
    smallest.map_or(Ok(()), |smallest| {
        shrink::save(runner, &smallest, &Sources::default(), &args.output)
    })
}

fn minutes(text: &str) -> Result<Duration> {
    let minutes: f64 = text.parse()?;
    ensure!(minutes > 0.0 && minutes <= 1e6, "it must be above 0, and at most a million");
    Ok(Duration::from_secs_f64(60.0 * minutes))
}
