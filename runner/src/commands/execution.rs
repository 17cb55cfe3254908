//! Takes chosen cases through back ends: what `run` and `qualify` share.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use anyhow::{Result, bail, ensure};
use kernproof_cases::{Case, Catalog};

use super::Sources;
use super::queue::Queue;
use crate::case_runner::CaseRunner;
use crate::cli::Exit;
use crate::report::{
    self, BackEnd, JsonLines, KnownFailures, Record, RunPlan, Shard, Status, Stored, Terminal,
    printable, say,
};
use crate::worker::{Worker, interrupted};

const MAX_JOBS: i64 = 256;

#[derive(clap::Args)]
pub struct Options {
    /// A TOML file of the cases that are expected to fail, where, and why
    #[arg(long, value_name = "FILE")]
    known_failures: Option<PathBuf>,
    /// Run only the Ith of N parts of about equal cost; `report merge` joins them
    #[arg(long, value_name = "I/N")]
    shard: Option<Shard>,
    /// Keep the results that an earlier run of this command wrote, and run the rest
    #[arg(long)]
    pub resume: bool,
    /// Run so many cases at once, each in a worker of its own on the same device
    #[arg(long, short, value_name = "COUNT", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=MAX_JOBS))]
    jobs: u16,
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
    #[arg(long, value_name = "COUNT", default_value_t = 1, value_parser = super::count())]
    seeds: u16,
    /// Print every case, not only the failures
    #[arg(long, short)]
    verbose: bool,
}

/// What is to be run, checked before any back end starts.
pub struct RunSetup<'a> {
    options: &'a Options,
    sources: &'a Sources,
    cases: &'a [Case],
    /// The positions of this shard's cases.
    own: Vec<usize>,
    known: KnownFailures,
    repeat: u16,
}

pub struct Run<'a> {
    setup: RunSetup<'a>,
    jsonl: JsonLines,
    pub plan: RunPlan,
    /// Those of an earlier run included.
    pub records: Vec<Record>,
}

/// What the jobs of one back end share.
struct Progress<'a> {
    /// Seeds, and positions of cases.
    queue: Queue<(u64, usize)>,
    jsonl: &'a mut JsonLines,
    records: &'a mut Vec<Record>,
    terminal: Terminal,
    outcome: Result<()>,
}

impl<'a> RunSetup<'a> {
    pub fn new(
        options: &'a Options,
        sources: &'a Sources,
        catalog: &Catalog,
        cases: &'a [Case],
        repeat: u16,
    ) -> Result<Self> {
        ensure!(!cases.is_empty(), "no case is left to judge");
        let own = match options.shard {
            Some(shard) => shard.pick(&Vec::from_iter(cases.iter().map(Case::cost)))?,
            None => (0..cases.len()).collect(),
        };
        let known = options.known_failures.as_deref().map(KnownFailures::read);
        let known = known.transpose()?.unwrap_or_default();
        let ids = Vec::from_iter(catalog.ids().chain(cases.iter().map(|case| case.id.as_str())));
        known.unmatched(&ids).iter().for_each(|text| eprintln!("warning: {}", printable(text)));
        Ok(Self { options, sources, cases, own, known, repeat })
    }

    /// With `--resume`, takes over what `jsonl` holds of the same work on the same devices.
    pub fn begin(self, workers: &[Worker], mut jsonl: JsonLines) -> Result<Run<'a>> {
        let Options { seed, seeds, shard, resume, .. } = *self.options;
        let plan = RunPlan {
            kernproof: env!("CARGO_PKG_VERSION").to_owned(),
            suite: kernproof_golden::suite_hash(self.cases)?,
            backends: workers.iter().map(|worker| worker.name.to_string()).collect(),
            seed,
            seeds,
            repeat: self.repeat,
            known_failures: self.known.hash()?,
            shard,
            lines: workers.len() * usize::from(seeds) * self.own.len(),
        };
        let mut records = Vec::new();
        if resume {
            records = jsonl.resume(|earlier| check_resumable(earlier, &plan, workers))?;
            say(&format!("resuming: {} of {} results are kept", records.len(), plan.lines));
        }
        Ok(Run { setup: self, jsonl, plan, records })
    }
}

fn check_resumable(earlier: &Stored, plan: &RunPlan, workers: &[Worker]) -> Result<()> {
    if earlier.records.is_empty() {
        return Ok(());
    }
    plan.check_same_run(earlier.plan()?)?;
    let [was, is] = [earlier.plan()?, plan].map(|plan| plan.shard.unwrap_or(Shard::WHOLE));
    ensure!(was == is, "it is of shard {was}, not {is}");
    report::check_distinct(&earlier.records)?;
    workers.iter().try_for_each(|one| BackEnd::of_worker(one).check_same_device(&earlier.records))
}

impl Run<'_> {
    /// Runs what is left for one back end, and sums it up. A case with a reason in `illegal` fails
    /// without being run.
    pub fn run(&mut self, worker: Worker, illegal: &[Option<String>]) -> Result<()> {
        let pending = if self.is_over() { Vec::new() } else { self.pending(&worker) };
        let Self { setup, jsonl, plan, records } = self;
        let options = setup.options;
        let mut terminal =
            Terminal::new(setup.own.len() * usize::from(options.seeds), options.verbose);
        BackEnd::of_worker(&worker).own(records).for_each(|record| terminal.add(record));

        let jobs = usize::from(options.jobs).min(pending.len()).max(1);
        let runner = |worker| CaseRunner::new(worker, options.seed);
        let others = Vec::from_iter((1..jobs).map(|_| runner(worker.another())));
        let (first, queue) = (runner(worker), Queue::new(&pending, jobs));
        let progress = Mutex::new(Progress { queue, jsonl, records, terminal, outcome: Ok(()) });
        let job = |number, runner| setup.job(number, runner, illegal, plan, &progress);
        std::thread::scope(|scope| {
            for (number, runner) in (1..).zip(others) {
                scope.spawn(move || job(number, runner));
            }
            job(0, first);
        });
        let Progress { terminal, outcome, .. } =
            progress.into_inner().unwrap_or_else(PoisonError::into_inner);
        terminal.finish();
        outcome
    }

    fn pending(&self, worker: &Worker) -> Vec<(u64, usize)> {
        let RunSetup { options, cases, own, .. } = &self.setup;
        let done = HashSet::<_>::from_iter(self.records.iter().map(Record::key));
        let seeds = (0..options.seeds).map(|later| options.seed.wrapping_add(later.into()));
        let all = seeds.flat_map(|seed| own.iter().map(move |at| (seed, *at)));
        let key =
            |&(seed, at): &(u64, usize)| (cases[at].id.clone(), worker.name.to_string(), seed);
        all.filter(|item| !done.contains(&key(item))).collect()
    }

    /// No further case is to be run.
    pub fn is_over(&self) -> bool {
        let options = self.setup.options;
        interrupted() || (options.fail_fast && self.records.iter().any(|one| options.fails(one)))
    }

    /// Closes the report. Whatever stopped the run, the results so far are kept, and `write` makes
    /// the documents of them.
    pub fn finish(
        self,
        outcome: Result<()>,
        write: impl FnOnce(&[Record]) -> Result<()>,
    ) -> Result<Exit> {
        let (results, planned) = (self.records.len(), self.plan.lines);
        let kept = self.jsonl.path().filter(|_| results > 0).map(|path| {
            let path = path.display();
            format!("{results} of {planned} results are kept in {path}; --resume finishes the run")
        });
        let written = self.jsonl.finish().and(write(&self.records));
        if interrupted() {
            eprintln!(
                "interrupted{}",
                printable(&kept.map(|kept| format!(": {kept}")).unwrap_or_default())
            );
            return written.map(|()| Exit::Interrupted);
        }
        match (outcome.and(written), kept) {
            (Err(cause), Some(kept)) => bail!("{cause:#}\n{kept}"),
            (ended, _) => ended?,
        }
        Ok(report::exit(&self.records, self.setup.options.deny_unsupported))
    }
}

impl RunSetup<'_> {
    /// Runs cases until none is left. An error ends every job, once its case is finished.
    fn job(
        &self,
        number: usize,
        mut runner: CaseRunner,
        illegal: &[Option<String>],
        plan: &RunPlan,
        progress: &Mutex<Progress>,
    ) {
        let lock = || progress.lock().unwrap_or_else(PoisonError::into_inner);
        let next = || lock().queue.next(number);
        runner.repeat = self.repeat;
        while let Some((seed, at)) = next() {
            runner.seed = seed;
            lock().terminal.begin(&self.cases[at].id);
            let record =
                self.judge(&mut runner, &self.cases[at], illegal.get(at).cloned().flatten());
            // The interrupt killed the worker, so this case's status would be a false accusation.
            if interrupted() {
                break;
            }
            let is_last =
                self.options.fail_fast && record.as_ref().is_ok_and(|one| self.options.fails(one));
            let mut progress = lock();
            let added =
                record.and_then(|one| progress.add(Record { run: Some(plan.clone()), ..one }));
            if is_last || added.is_err() {
                progress.queue.clear();
            }
            if progress.outcome.is_ok() {
                progress.outcome = added;
            }
        }
    }

    fn judge(
        &self,
        runner: &mut CaseRunner,
        case: &Case,
        illegal: Option<String>,
    ) -> Result<Record> {
        let is_run = illegal.is_none();
        let mut record = match illegal {
            Some(_) => Record { status: Status::Wrong, reason: illegal, ..runner.blank(case) },
            None => runner.run(case)?,
        };
        self.known.apply(&mut record);
        if is_run && (self.options.fails(&record) || record.status == Status::KnownFailure) {
            let mut rerun = self.sources.rerun(case, runner);
            if let (Status::UnexpectedPass, Some(path)) =
                (record.status, &self.options.known_failures)
            {
                rerun +=
                    &format!(" --known-failures {}", shell_words::quote(&path.to_string_lossy()));
            }
            record.rerun = Some(rerun);
        }
        Ok(record)
    }
}

impl Progress<'_> {
    fn add(&mut self, record: Record) -> Result<()> {
        // It is stored before it is shown, so whatever the user saw survives a kill.
        self.jsonl.add(&record)?;
        self.terminal.add(&record);
        self.records.push(record);
        Ok(())
    }
}

impl Options {
    fn fails(&self, record: &Record) -> bool {
        record.status.fails(self.deny_unsupported)
    }
}
