//! Draws cases from the spaces until the time is up, and shrinks one failure of each kind.

mod draws;
mod findings;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use indicatif::ProgressBar;
use kernproof_cases::{Case, Catalog, Space};
use kernproof_reference::Operation;

use self::draws::{Draw, Draws};
use self::findings::Findings;
use super::rerun::Rerun;
use super::{BackendArgs, Changes, KnownArgs, Sources, jobs, seconds, shrink};
use crate::case_runner::CaseRunner;
use crate::cli::Exit;
use crate::fitting::Fitter;
use crate::probing::PrecisionSource;
use crate::report::{KnownFailures, Record, Status, say};
use crate::sequence::{Correction, Sequence, Turn};
use crate::worker::{Worker, interrupted};

/// After this number of draws without one legal call, the arguments are at fault.
const MAX_FRUITLESS_DRAWS: u64 = 500;
/// Later kinds of failure are only reported, with the command that repeats them.
const MAX_SHRUNK: usize = 5;

#[derive(clap::Args)]
pub struct Args {
    /// The operations, which take turns; by default all that have tensors
    #[arg(value_name = "OP")]
    operations: Vec<String>,
    #[command(flatten)]
    backend: BackendArgs,
    #[command(flatten)]
    changes: Changes,
    #[command(flatten)]
    known: KnownArgs,
    /// Allow the rounding that the kernel declares, or the rounding that kernproof measures in it
    #[arg(long, value_name = "SOURCE", value_enum, default_value_t)]
    precision: PrecisionSource,
    /// How long to draw cases
    #[arg(long, value_name = "N", default_value = "1", value_parser = minutes)]
    minutes: Duration,
    /// Stop after this number of draws, if there is time left
    #[arg(long, value_name = "COUNT")]
    draws: Option<u64>,
    /// Stop at the first failure that is not a known one
    #[arg(long)]
    fail_fast: bool,
    /// Run this number of cases at once, each in a worker of its own on the same device
    #[arg(long, short, value_name = "COUNT", default_value_t = 1, value_parser = jobs())]
    jobs: u16,
    /// The seed of the first draw; each later one has the next
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// The folder for the first failure's case.toml and repro.py; other kinds get the subfolders 2, 3, ...
    #[arg(long, short, value_name = "DIR", default_value = "fuzzed")]
    output: PathBuf,
    /// How long the failures may be shrunk, in all
    #[arg(long, value_name = "SECONDS", default_value = "120", value_parser = seconds)]
    shrink_time: Duration,
}

/// What the jobs share.
struct Fuzzing<'a> {
    args: &'a Args,
    fitter: Fitter<'a>,
    spaces: Vec<Space>,
    known: KnownFailures,
    start: Instant,
    /// How many seeds have been handed out, and how many draws.
    seeds: AtomicU64,
    draws: AtomicU64,
    is_stopped: AtomicBool,
    findings: Mutex<Findings>,
    progress: ProgressBar,
}

pub fn execute(args: &Args) -> Result<Exit> {
    let catalog = Catalog::load(&[])?;
    let mut spaces = spaces_of(&args.operations)?;
    let mut known = args.known.read()?;
    let worker = args.backend.start()?;
    args.known.add_shipped(&mut known, &worker.name)?;
    let fitter = args.changes.fitter(&catalog, Some(&worker));
    spaces.retain(|space| fitter.serves(space.op));
    ensure!(!spaces.is_empty(), "{} has no kernel for any of the operations", worker.name);

    let fuzzing = Fuzzing {
        args,
        fitter,
        spaces,
        known,
        start: Instant::now(),
        seeds: AtomicU64::new(0),
        draws: AtomicU64::new(0),
        is_stopped: AtomicBool::new(false),
        findings: Mutex::default(),
        progress: ProgressBar::new_spinner(),
    };
    let mut shrinker = fuzzing.runner(worker.another());
    let outcome = fuzzing.run(worker);
    fuzzing.progress.finish_and_clear();
    let findings = fuzzing.findings.into_inner().unwrap_or_else(PoisonError::into_inner);
    save_failures(args, &mut shrinker, &findings.firsts);
    let exit = match (findings.failed, findings.judged()) {
        (1.., _) => Exit::Failed,
        _ if interrupted() => Exit::Interrupted,
        (_, 0) => Exit::BadInput,
        _ => Exit::Success,
    };
    findings.summary().iter().for_each(|line| say(line));
    outcome.map(|()| exit)
}

impl Fuzzing<'_> {
    fn runner(&self, worker: Worker) -> CaseRunner {
        let mut runner = CaseRunner::new(worker, self.args.seed);
        runner.prober.source = self.args.precision;
        runner
    }

    /// An error in one job ends all of them.
    fn run(&self, worker: Worker) -> Result<()> {
        let job = |worker| self.job(worker).inspect_err(|_| self.stop());
        let others = Vec::from_iter((1..self.args.jobs).map(|_| worker.another()));
        std::thread::scope(|scope| {
            let others =
                Vec::from_iter(others.into_iter().map(|own| scope.spawn(move || job(own))));
            let first = job(worker);
            others
                .into_iter()
                .map(|other| other.join().expect("no job panics"))
                .fold(first, Result::and)
        })
    }

    fn job(&self, worker: Worker) -> Result<()> {
        let mut sequence = Sequence::new(self.runner(worker));
        let mut draws = Draws::new(&self.fitter, &self.spaces);
        while !self.is_over() {
            let seed = self.args.seed.wrapping_add(self.seeds.fetch_add(1, Ordering::Relaxed));
            let drawn = match draws.next(seed)? {
                Draw::TooLarge => continue,
                Draw::LeftOut(reason) => Err(reason),
                Draw::Case(case) => Ok(*case),
            };
            if self.draws.fetch_add(1, Ordering::Relaxed) >= self.args.draws.unwrap_or(u64::MAX) {
                break;
            }
            sequence.runner.seed = seed;
            match drawn {
                Ok(case) => self.judge(case, &mut sequence, &mut draws)?,
                Err(reason) => self.leave_out(&reason)?,
            }
        }
        if let Some(last) = sequence.finish() {
            self.correct(last, &sequence.runner);
        }
        Ok(())
    }

    fn judge(&self, case: Case, sequence: &mut Sequence, draws: &mut Draws) -> Result<()> {
        self.progress.set_message(format!("{} pass; {}", self.findings().passed, case.id));
        let Turn { record, correction } = sequence.run(&case)?;
        // The interrupt killed the worker, so this case's status would be a false accusation.
        if interrupted() {
            return Ok(());
        }
        correction.into_iter().for_each(|earlier| self.correct(earlier, &sequence.runner));
        if record.is_illegal {
            return self.leave_out(&format!("{}: {}", case.id, record.reason.unwrap_or_default()));
        }
        if record.status == Status::Unsupported {
            draws.note_refusal(&mut sequence.runner.worker)?;
        }
        self.add(case, record, &sequence.runner);
        Ok(())
    }

    fn leave_out(&self, reason: &str) -> Result<()> {
        let mut findings = self.findings();
        findings.left_out += 1;
        let is_fruitless = findings.left_out == findings.draws();
        ensure!(
            !is_fruitless || findings.left_out < MAX_FRUITLESS_DRAWS,
            "none of {MAX_FRUITLESS_DRAWS} draws can be run; the last is {reason}"
        );
        Ok(())
    }

    /// Takes back the pass of a case whose worker went wrong after its reply.
    fn correct(&self, Correction { case, record }: Correction, runner: &CaseRunner) {
        let mut findings = self.findings();
        findings.passed = findings.passed.saturating_sub(1);
        drop(findings);
        self.add(case, record, runner);
    }

    fn add(&self, case: Case, mut record: Record, runner: &CaseRunner) {
        self.known.apply(&mut record);
        if record.status.is_failure() {
            let seed = record.seed.unwrap_or_default();
            let flags = self.args.known.flags_to_repeat(record.status);
            let rerun = Rerun { case: &case, seed, after: &record.after, flags };
            record.rerun = Some(rerun.command(&Sources::default(), runner));
            if self.args.fail_fast {
                self.stop();
            }
        }
        if let Some(first) = self.findings().add(case, record) {
            self.progress.suspend(|| say(&first.describe()));
        }
    }

    fn findings(&self) -> MutexGuard<'_, Findings> {
        self.findings.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn stop(&self) {
        self.is_stopped.store(true, Ordering::Relaxed);
    }

    fn is_over(&self) -> bool {
        self.start.elapsed() >= self.args.minutes
            || self.is_stopped.load(Ordering::Relaxed)
            || interrupted()
    }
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

/// A failure stands even if it cannot be saved.
fn save_failures(args: &Args, runner: &mut CaseRunner, failures: &[(Case, Record)]) {
    let shrunk = &failures[..failures.len().min(MAX_SHRUNK)];
    for (number, (case, record)) in (1..).zip(shrunk).take_while(|_| !interrupted()) {
        let folder =
            if number == 1 { args.output.clone() } else { args.output.join(number.to_string()) };
        say(&format!("\nshrinking {}", record.title()));
        runner.seed = record.seed.unwrap_or_default();
        let time = args.shrink_time / shrunk.len() as u32;
        if let Err(cause) = save(runner, case, record, time, &folder) {
            say(&format!("not saved in full: {cause:#}"));
        }
    }
}

fn save(
    runner: &mut CaseRunner,
    case: &Case,
    record: &Record,
    time: Duration,
    folder: &Path,
) -> Result<()> {
    ensure!(record.after.is_empty(), "a case that fails only after others is not shrunk");
    let smallest = shrink::search(runner, case, record, time)?;
    smallest.map_or(Ok(()), |smallest| shrink::save(runner, &smallest, &Sources::default(), folder))
}

fn minutes(text: &str) -> Result<Duration> {
    let minutes: f64 = text.parse()?;
    ensure!(minutes > 0.0 && minutes <= 1e6, "it must be above 0, and at most a million");
    Ok(Duration::from_secs_f64(60.0 * minutes))
}
