//! Checks, then times, each workload beside its peer.

mod chart;
mod line;
mod peers;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use kernproof_cases::{Catalog, Instance, Work, Workload};
use kernproof_reference::Scope;

use self::line::Line;
use self::peers::PeerRequest;
use super::BackendArgs;
use crate::case_runner::CaseRunner;
use crate::cli::Exit;
use crate::files::AtomicFile;
use crate::report::{JsonLines, Status, say};
use crate::worker::{BackendName, Builtin, Worker, interrupted};

/// As for its peer. The run that judges it warms it up.
const REFERENCE_RUNS: usize = 5;

#[derive(clap::Args)]
pub struct Args {
    /// Workload ids, or globs
    #[arg(value_name = "FILTER")]
    filters: Vec<String>,
    #[command(flatten)]
    backend: BackendArgs,
    /// Time no peer, and measure no hardware limit; this needs no PyTorch
    #[arg(long)]
    no_peers: bool,
    /// Also run each workload at a small and a large size
    #[arg(long)]
    sizes: bool,
    /// Write one line of JSON for each workload and peer
    #[arg(long, value_name = "FILE")]
    jsonl: Option<PathBuf>,
    /// Draw each ratio beside its target, as SVG
    #[arg(long, value_name = "FILE", conflicts_with = "no_peers")]
    chart: Option<PathBuf>,
    /// Time nothing, and show the lines that --jsonl saved
    #[arg(long, value_name = "FILE", conflicts_with_all = ["filters", "backend", "capability", "no_peers", "sizes", "jsonl"])]
    from: Option<PathBuf>,
}

pub fn execute(args: &Args) -> Result<Exit> {
    let mut jsonl = JsonLines::create(args.jsonl.as_deref())?;
    let chart = args.chart.as_deref().map(AtomicFile::create).transpose()?;
    let (lines, exit) = match &args.from {
        Some(path) => (line::read(path)?, Exit::Success),
        None => measure(args)?,
    };
    if lines.is_empty() {
        ensure!(exit != Exit::Success, "no workload was timed");
        return Ok(exit);
    }
    say(&line::table(&lines));
    lines.iter().try_for_each(|line| jsonl.add(line))?;
    jsonl.finish()?;
    if let Some(mut file) = chart {
        file.write(chart::draw(&lines).as_bytes())?;
        file.finish()?;
    }
    let all_failed = lines.iter().all(|line| line.peer_error.is_some());
    ensure!(
        !all_failed || exit != Exit::Success || args.from.is_some(),
        "no peer could be timed; --no-peers does without them"
    );
    Ok(exit)
}

/// After an interrupt, what was timed so far is kept.
fn measure(args: &Args) -> Result<(Vec<Line>, Exit)> {
    let catalog = Catalog::load(&[])?;
    let backend = args.backend.name()?.unwrap_or(BackendName::Builtin(Builtin::Cuda));
    let is_ours = matches!(backend, BackendName::Builtin(_) | BackendName::Emulated(_));
    let (of_reference, of_kernels): (Vec<_>, Vec<_>) = catalog
        .workloads_by_peer(&args.filters, args.sizes)?
        .into_iter()
        .partition(|it| it.times_reference);

    // Each worker ends with its workloads, so that the peers get the machine to themselves.
    let mut timings = Timings::default();
    if !of_kernels.is_empty() {
        ensure!(
            backend != BackendName::Builtin(Builtin::Cpu),
            "bench times kernels on a GPU, not with cpu; only `bench reference` needs none"
        );
        let backend = BackendArgs { backend: Some(backend), capability: None, ..args.backend };
        timings.add(backend.start()?, &of_kernels)?;
    }
    if !of_reference.is_empty() && (is_ours || !args.filters.is_empty()) && !interrupted() {
        // The reference is checked by an independent kernel, whose output must lie in its budgets.
        let cpu = Worker::start(Some(&BackendName::Builtin(Builtin::Cpu)), args.backend.timeout)?;
        timings.add(cpu, &of_reference)?;
    }
    let Timings { mut lines, requests, timed, has_failure } = timings;
    if !args.no_peers {
        let mut replies = peers::time(&requests, args.backend.device)?;
        peers::add_adapters(&mut replies, &timed, &args.backend);
        lines.iter_mut().zip(replies).for_each(|(line, reply)| line.compare(reply));
    }
    let lines = without_idle_peers(lines);
    let exit = if has_failure { Exit::Failed } else { Exit::Success };
    Ok((lines, if interrupted() { Exit::Interrupted } else { exit }))
}

/// A workload keeps its last line, which every machine has, and those of the further peers that ran.
fn without_idle_peers(lines: Vec<Line>) -> Vec<Line> {
    let mut lines = lines.into_iter().peekable();
    let mut kept = Vec::new();
    while let Some(line) = lines.next() {
        if line.ratio.is_some() || lines.peek().is_none_or(|next| next.id != line.id) {
            kept.push(line);
        } else if let Some(note) = line.why_untimed() {
            say(&note);
        }
    }
    kept
}

#[derive(Default)]
struct Timings<'a> {
    lines: Vec<Line>,
    /// The workload of each line.
    timed: Vec<&'a Workload>,
    /// What the peer of each line is to do.
    requests: Vec<PeerRequest>,
    has_failure: bool,
}

impl<'a> Timings<'a> {
    fn add(&mut self, worker: Worker, workloads: &[&'a Workload]) -> Result<()> {
        let mut runner = CaseRunner::new(worker, 0);
        for by_peer in workloads.chunk_by(|a, b| a.id == b.id) {
            let workload = by_peer[0];
            let start = Instant::now();
            let (record, instance) = runner.attempt(&workload.case, !workload.times_reference)?;
            if interrupted() {
                break;
            }
            let (Status::Pass, Some(instance)) = (record.status, instance) else {
                say(&record.describe());
                self.has_failure |= record.status.is_failure();
                continue;
            };
            let Instance { memory, calls } = &instance;
            let [call] = &calls[..] else { bail!("workload {} has several steps", workload.id) };
            let (ms, device) = if workload.times_reference {
                let ms = median_ms(|| Ok(call.expect(memory, &Scope::default())?))?;
                (ms, format!("CPU, {} threads", rayon::current_num_threads()))
            } else {
                (record.ms.context("the back end reported no time")?, runner.worker.device.clone())
            };
            let work = Work::of(call, memory)?;
            for workload in by_peer {
                self.requests.push(PeerRequest::new(workload, call, memory, &work)?);
                self.timed.push(workload);
                self.lines.push(Line::new(workload, device.clone(), ms, &work));
            }
            let seconds = start.elapsed().as_secs_f64();
            say(&format!("{} passes, and takes {ms:.4} ms ({seconds:.1} s in all)", workload.id));
        }
        Ok(())
    }
}

fn median_ms<T>(run: impl Fn() -> Result<T>) -> Result<f64> {
    let timed = (0..REFERENCE_RUNS).map(|_| {
        let start = Instant::now();
        run().map(drop).map(|()| start.elapsed())
    });
    let mut times = timed.collect::<Result<Vec<_>>>()?;
    times.sort();
    Ok(times[REFERENCE_RUNS / 2].as_secs_f64() * 1e3)
}
