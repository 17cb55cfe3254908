use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use kernproof_cases::{Case, Catalog, Space};
use kernproof_reference::Operation;

use super::rerun::Rerun;
use super::{BackendArgs, Changes, Sources, seconds, shrink};
use crate::case_runner::CaseRunner;
use crate::cli::Exit;
use crate::probing::PrecisionSource;
use crate::report::{Record, Status, say};
use crate::sequence::{Correction, Sequence, Turn};
use crate::worker::interrupted;

/// After this number of draws without one legal call, the arguments are at fault.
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
    /// Judge each call under the precision that the kernel declares, or under the arithmetic that probes measure
    #[arg(long, value_name = "SOURCE", value_enum, default_value_t)]
    precision: PrecisionSource,
    /// How long to draw cases
    #[arg(long, value_name = "N", default_value = "1", value_parser = minutes)]
    minutes: Duration,
    /// Stop after this number of draws, if there is time left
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

impl Tally {
    /// Takes back the pass of a case whose worker went wrong after its reply.
    fn correct(&mut self, correction: Correction) -> (Case, Record) {
        self.passed = self.passed.saturating_sub(1);
        (correction.case, correction.record)
    }
}

pub fn execute(args: &Args) -> Result<Exit> {
    let catalog = Catalog::load(&[])?;
    let spaces = spaces_of(&args.operations)?;
    let mut sequence = Sequence::new(CaseRunner::new(args.backend.start()?, args.seed));
    sequence.runner.prober.source = args.precision;
    let start = Instant::now();
    let progress = ProgressBar::new_spinner();
    let mut tally = Tally::default();
    let mut failure = None;
    for draw in (0..args.draws.unwrap_or(u64::MAX)).take_while(|_| start.elapsed() < args.minutes) {
        let seed = args.seed.wrapping_add(draw);
        sequence.runner.seed = seed;
        let id = spaces[(seed % spaces.len() as u64) as usize].draw(seed);
        progress.set_message(format!("{} pass; {id}", tally.passed));
        let outcome = attempt(args, &catalog, &mut sequence, &id)?;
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
            Ok((_, Turn { correction: Some(earlier), .. })) => {
                failure = Some(tally.correct(earlier));
            }
            Ok((case, Turn { record, .. })) => match record.status {
                Status::Pass => tally.passed += 1,
                Status::Unsupported => tally.unsupported += 1,
                _ => failure = Some((case, record)),
            },
        }
        if failure.is_some() {
            break;
        }
    }
    let failure = failure.or_else(|| Some(tally.correct(sequence.finish()?)));
    progress.finish_and_clear();

    let Tally { passed, unsupported, left_out } = tally;
    let failed = usize::from(failure.is_some());
    if let Some((case, mut record)) = failure {
        let runner = &mut sequence.runner;
        runner.seed = record.seed.unwrap_or_default();
        let rerun = Rerun { after: &record.after, ..Rerun::of(&case, runner) };
        record.rerun = Some(rerun.command(&Sources::default(), runner));
        say(&record.describe());
        // The failure stands even if it cannot be saved.
        if let Err(cause) = keep(args, runner, &case, &record) {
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
        wanted.extend(Operation::all().iter().filter(|op| op.has_tensors()));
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
    sequence: &mut Sequence,
    id: &str,
) -> Result<Result<(Case, Turn)>> {
    let runner = &sequence.runner;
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
    match sequence.run(&case) {
        // Some values are refused only when the reference meets them.
        Err(cause) if cause.root_cause().is::<kernproof_reference::Error>() => Ok(Err(cause)),
        turn => Ok(Ok((case, turn?))),
    }
}

fn keep(args: &Args, runner: &mut CaseRunner, case: &Case, record: &Record) -> Result<()> {
    ensure!(record.after.is_empty(), "a case that fails only after others is not shrunk");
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
