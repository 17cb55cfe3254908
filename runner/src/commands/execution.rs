//! Takes chosen cases through back ends: what `run` and `qualify` share.

use std::collections::{HashSet, VecDeque};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, bail, ensure};
use kernproof_cases::{Case, Catalog, KernelList, Tier};

use super::losses::Losses;
use super::queue::Queue;
use super::rerun::Rerun;
use super::sweep::SweepArgs;
use super::{KnownArgs, Sources};
use crate::case_runner::CaseRunner;
use crate::cli::Exit;
use crate::probing::PrecisionSource;
use crate::report::{
    self, BackEnd, JsonLines, KnownFailures, Record, RunPlan, Shard, Status, Stored, Terminal,
    note, say, warn,
};
use crate::sequence::{Correction, Sequence, Turn};
use crate::worker::{BackendName, Worker, interrupted};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    pub known: KnownArgs,
    #[command(flatten)]
    pub sweep: SweepArgs,
    /// Run only the Ith of N parts of about equal cost; `report merge` joins them
    #[arg(long, value_name = "I/N")]
    shard: Option<Shard>,
    /// Keep the results that an earlier run of this command wrote, and run the rest
    #[arg(long)]
    pub resume: bool,
    /// Run this number of cases at once, each in a worker of its own on the same device
    #[arg(long, short, value_name = "COUNT", default_value_t = 1, value_parser = super::jobs())]
    jobs: u16,
    /// Allow the rounding that the kernel declares, or the rounding that kernproof measures in it
    #[arg(long, value_name = "SOURCE", value_enum, default_value_t)]
    precision: PrecisionSource,
    /// Also run each case's first request alone, and report whether its bits stay the same
    #[arg(long)]
    batch_invariant: bool,
    /// Stop at the first failure
    #[arg(long)]
    fail_fast: bool,
    /// Count an unsupported case as a failure
    #[arg(long)]
    deny_unsupported: bool,
    /// The seed of the random inputs
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Run the cases on this number of seeds, from --seed on
    #[arg(long, value_name = "COUNT", default_value_t = 1, value_parser = super::count())]
    pub seeds: u16,
    /// Run this case first, without judging it, to reproduce a failure that needs an earlier call; may be repeated
    #[arg(long, value_name = "ID")]
    after: Vec<String>,
    /// Print every case, not only the failures
    #[arg(long, short)]
    verbose: bool,
}

/// What is to be run, checked before any back end starts.
pub struct RunSetup<'a> {
    options: &'a Options,
    sources: &'a Sources,
    listed: &'a [Case],
    /// The cases of `--after`.
    prelude: Vec<Case>,
    known: KnownFailures,
    model: Option<KernelList>,
    repeat: u16,
}

/// The cases of one back end: the listed ones, and then its own sweep.
pub struct Work {
    pub cases: Vec<Case>,
    /// Every seed, with the position of each of this shard's cases.
    pub items: Vec<(u64, usize)>,
}

pub struct Run<'a> {
    setup: RunSetup<'a>,
    /// The work of each back end that has not yet had its turn.
    works: VecDeque<Work>,
    jsonl: JsonLines,
    pub plan: RunPlan,
    /// The results so far, which include those of a resumed run.
    pub records: Vec<Record>,
}

/// What the jobs of one back end share.
struct Progress<'a> {
    /// Each item is a seed and the position of a case.
    queue: Queue<(u64, usize)>,
    jsonl: &'a mut JsonLines,
    records: &'a mut Vec<Record>,
    terminal: Terminal,
    losses: Losses,
    outcome: Result<()>,
}

impl<'a> RunSetup<'a> {
    pub fn new(
        options: &'a Options,
        sources: &'a Sources,
        catalog: &Catalog,
        listed: &'a [Case],
        repeat: u16,
    ) -> Result<Self> {
        let known = options.known.read()?;
        let chosen = Vec::from_iter(listed.iter().map(|case| case.id.as_str()));
        known.warnings(catalog, &chosen).iter().for_each(|text| warn(text));

        let mut prelude = Vec::new();
        for id in &options.after {
            let found = catalog.select(std::slice::from_ref(id), Tier::Stress)?;
            let case = found.into_iter().find(|case| case.id == *id);
            prelude.push(case.with_context(|| format!("--after {id}: give one whole id"))?);
        }
        Ok(Self {
            options,
            sources,
            listed,
            prelude,
            known,
            model: catalog.kernels.clone(),
            repeat,
        })
    }

    pub fn expect_failures_of(&mut self, backend: &BackendName) -> Result<()> {
        self.options.known.add_shipped(&mut self.known, backend)
    }

    /// The work of a back end that has this sweep.
    pub fn work(&self, swept: Vec<Case>) -> Result<Work> {
        let cases = Vec::from_iter(self.listed.iter().cloned().chain(swept));
        ensure!(!cases.is_empty(), "no case is left to judge");
        let Options { seed, seeds, shard, .. } = *self.options;
        let own = match shard {
            Some(shard) => shard.pick(&Vec::from_iter(cases.iter().map(Case::cost)))?,
            None => (0..cases.len()).collect(),
        };
        let seeds = (0..seeds).map(|later| seed.wrapping_add(later.into()));
        let items = seeds.flat_map(|seed| own.iter().map(move |at| (seed, *at))).collect();
        Ok(Work { cases, items })
    }

    /// `sweeps` has the cases that each worker adds to the listed ones. With `--resume`, it takes over
    /// what `jsonl` holds of the same work on the same devices.
    pub fn begin(
        mut self,
        workers: &[Worker],
        sweeps: Vec<Vec<Case>>,
        mut jsonl: JsonLines,
    ) -> Result<Run<'a>> {
        workers.iter().try_for_each(|worker| self.expect_failures_of(&worker.name))?;
        let all = Vec::from_iter(self.listed.iter().chain(sweeps.iter().flatten()).cloned());
        let works = sweeps.into_iter().map(|swept| self.work(swept));
        let works = works.collect::<Result<VecDeque<_>>>()?;
        let Options { seed, seeds, shard, resume, .. } = *self.options;
        let mut plan = RunPlan {
            kernproof: env!("CARGO_PKG_VERSION").to_owned(),
            suite: kernproof_golden::suite_hash(&all)?,
            backends: workers.iter().map(|worker| worker.name.to_string()).collect(),
            fingerprints: Some(workers.iter().map(|worker| worker.fingerprint.clone()).collect()),
            seed,
            seeds,
            repeat: self.repeat,
            precision: self.options.precision,
            batch_invariant: self.options.batch_invariant,
            known_failures: self.known.hash()?,
            shard,
            lines: works.iter().map(|work| work.items.len()).sum(),
        };
        let mut records = Vec::new();
        if resume {
            records = jsonl.resume(|earlier| check_resumable(earlier, &plan, workers))?;
            say(&format!("resuming: {} of {} results are kept", records.len(), plan.lines));
            // The kept results must not gain a fingerprint that nobody checked.
            if records.iter().flat_map(|record| &record.run).any(|run| run.fingerprints.is_none()) {
                warn("the report has no fingerprint, so an edit of the kernel would go unnoticed");
                plan.fingerprints = None;
            }
        }
        Ok(Run { setup: self, works, jsonl, plan, records })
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
    /// Runs what is left for the next back end, and sums it up. A case with a reason in `illegal`
    /// fails without being run.
    pub fn run(&mut self, worker: Worker, illegal: &[Option<String>]) -> Result<()> {
        let work = &self.works.pop_front().context("no back end is left")?;
        let pending = if self.is_over() { Vec::new() } else { self.pending(work, &worker) };
        let Self { setup, jsonl, plan, records, .. } = self;
        let options = setup.options;
        let mut terminal = Terminal::new(work.items.len(), options.verbose);
        let backend = BackEnd::of_worker(&worker);
        backend.own(records).for_each(|record| terminal.add(record));

        let jobs = usize::from(options.jobs).min(pending.len()).max(1);
        let others = Vec::from_iter((1..jobs).map(|_| setup.sequence(worker.another())));
        let first = setup.sequence(worker);
        let queue = Queue::new(&pending, jobs);
        let losses = Losses::default();
        let progress =
            Mutex::new(Progress { queue, jsonl, records, terminal, losses, outcome: Ok(()) });
        let cases = &work.cases;
        let job = |number, sequence| setup.job(number, sequence, cases, illegal, plan, &progress);
        std::thread::scope(|scope| {
            for (number, sequence) in (1..).zip(others) {
                scope.spawn(move || job(number, sequence));
            }
            job(0, first);
        });
        let Progress { terminal, outcome, records, .. } =
            progress.into_inner().unwrap_or_else(PoisonError::into_inner);
        terminal.finish(backend.own(records));
        outcome
    }

    fn pending(&self, Work { cases, items }: &Work, worker: &Worker) -> Vec<(u64, usize)> {
        let done = HashSet::<_>::from_iter(self.records.iter().map(Record::key));
        let key =
            |&(seed, at): &(u64, usize)| (cases[at].id.clone(), worker.name.to_string(), seed);
        items.iter().copied().filter(|item| !done.contains(&key(item))).collect()
    }

    /// Whether no further case is to be run.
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
        let results = self.records.len();
        let planned = self.plan.lines;
        let kept = self.jsonl.path().filter(|_| results > 0).map(|path| {
            let path = path.display();
            format!("{results} of {planned} results are kept in {path}; --resume finishes the run")
        });
        let written = self.jsonl.finish().and(write(&self.records));
        if interrupted() {
            note(&kept.map_or("interrupted".into(), |kept| format!("interrupted: {kept}")));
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
    pub fn sequence(&self, worker: Worker) -> Sequence {
        let mut runner = CaseRunner::new(worker, self.options.seed);
        runner.repeat = self.repeat;
        runner.checks_batch_invariance = self.options.batch_invariant;
        runner.prober.source = self.options.precision;
        let mut sequence = Sequence::new(runner);
        sequence.prelude.clone_from(&self.prelude);
        sequence
    }

    /// Runs cases until none is left. An error ends every job, once its case is finished.
    fn job(
        &self,
        number: usize,
        mut sequence: Sequence,
        cases: &[Case],
        illegal: &[Option<String>],
        plan: &RunPlan,
        progress: &Mutex<Progress>,
    ) {
        let lock = || progress.lock().unwrap_or_else(PoisonError::into_inner);
        let next = || lock().queue.next(number);
        let planned = |record| Record { run: Some(plan.clone()), ..record };
        while let Some((seed, at)) = next() {
            sequence.runner.seed = seed;
            let case = &cases[at];
            lock().terminal.begin(&case.id);
            let skipped = lock().losses.reason_to_skip(case);
            let illegal = illegal.get(at).cloned().flatten().map(|reason| (Status::Wrong, reason));
            let settled = illegal.or(skipped.map(|reason| (Status::Unsupported, reason)));
            let losses_before = sequence.runner.worker.losses;
            let judged = self.judge(&mut sequence, case, settled);
            // The interrupt killed the worker, so this case's status would be a false accusation.
            if interrupted() {
                return;
            }
            let mut progress = lock();
            let outcome = judged.and_then(|(record, correction)| {
                if sequence.runner.worker.losses > losses_before {
                    progress.losses.add(case, record.status);
                }
                let fails = correction.iter().chain([&record]).any(|one| self.options.fails(one));
                if self.options.fail_fast && fails {
                    progress.queue.clear();
                }
                correction.map_or(Ok(()), |earlier| progress.correct(planned(earlier)))?;
                let model = self.model.as_ref().filter(|_| progress.records.is_empty()).cloned();
                progress.add(Record { model, ..planned(record) })
            });
            progress.stop_on_error(outcome);
        }
        if let Some(last) = self.finish(&mut sequence).filter(|_| !interrupted()) {
            let mut progress = lock();
            let outcome = progress.correct(planned(last));
            progress.stop_on_error(outcome);
        }
    }

    /// The result of a case, and a new one for the case before if that turned out to have failed.
    /// A case whose status is `settled` is not run.
    pub fn judge(
        &self,
        sequence: &mut Sequence,
        case: &Case,
        settled: Option<(Status, String)>,
    ) -> Result<(Record, Option<Record>)> {
        if let Some((status, reason)) = settled {
            let mut record = sequence.runner.blank(case);
            record.stop(status, reason);
            self.known.apply(&mut record);
            return Ok((record, None));
        }
        let Turn { record, correction } = sequence.run(case)?;
        let runner = &sequence.runner;
        let correction =
            correction.map(|Correction { case, record }| self.complete(&case, record, runner));
        Ok((self.complete(case, record, runner), correction))
    }

    /// Ends the worker, and returns a new result for its last case if that turned out to have failed.
    pub fn finish(&self, sequence: &mut Sequence) -> Option<Record> {
        let Correction { case, record } = sequence.finish()?;
        Some(self.complete(&case, record, &sequence.runner))
    }

    /// Applies the known failures, and gives a failure the command that repeats it.
    fn complete(&self, case: &Case, mut record: Record, runner: &CaseRunner) -> Record {
        self.known.apply(&mut record);
        if !self.options.fails(&record) && record.status != Status::KnownFailure {
            return record;
        }
        let flags = self.options.known.flags_to_repeat(record.status);
        let after = if record.after.is_empty() { &self.options.after } else { &record.after };
        let seed = record.seed.unwrap_or_default();
        let rerun = Rerun { case, seed, after, flags };
        record.rerun = Some(rerun.command(self.sources, runner));
        record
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

    /// Puts a record in the place of the earlier one of the same case.
    fn correct(&mut self, record: Record) -> Result<()> {
        let at = self.records.iter().rposition(|old| old.key() == record.key());
        let at = at.with_context(|| format!("{} has no result to correct", record.id))?;
        let record = Record { model: self.records[at].model.clone(), ..record };
        self.jsonl.correct(&self.records[at..], &record)?;
        self.terminal.show(&record);
        self.records[at] = record;
        Ok(())
    }

    /// Keeps the first error, and leaves no work for any job after it.
    fn stop_on_error(&mut self, outcome: Result<()>) {
        if outcome.is_err() && self.outcome.is_ok() {
            self.queue.clear();
            self.outcome = outcome;
        }
    }
}

impl Options {
    pub fn fails(&self, record: &Record) -> bool {
        record.status.fails(self.deny_unsupported)
    }

    /// Refuses the flags that decide which case runs when, since pytest does that.
    pub fn check_fits_pytest(&self) -> Result<()> {
        ensure!(!self.resume, "--resume does not work under pytest; use pytest's --last-failed");
        ensure!(!self.fail_fast, "--fail-fast does not work under pytest; use pytest's -x");
        ensure!(self.jobs == 1, "--jobs does not work under pytest, which runs one test at a time");
        Ok(())
    }
}
