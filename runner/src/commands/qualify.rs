//! Runs each back end of a device, and writes a folder that says what can be trusted there.

use std::collections::HashSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use kernproof_cases::{Case, Tier};
use kernproof_reference::Operation;

use super::execution::{Options, RunSetup};
use super::{DEFAULT_TIMEOUT, Selection, Sweep, announce, count, seconds};
use crate::cli::Exit;
use crate::files;
use crate::report::{Folder, JsonLines, Record, Summary, counts, say};
use crate::worker::{BackendName, Worker, all_of_device};

/// A lower `--tier` runs fewer cases, but does not lower the bar.
const LEAST_TIER: Tier = Tier::Full;

#[derive(clap::Args)]
#[command(mut_arg("tier", |tier| tier.default_value("full")))]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    /// The folder to write
    #[arg(long, short, value_name = "DIR", default_value = "qualification")]
    output: PathBuf,
    /// Qualify this back end, in place of all that reach the GPU; may be repeated
    #[arg(long = "backend", value_name = "NAME")]
    backends: Vec<BackendName>,
    /// The GPU's number in `kernproof devices`: that of cuda where it sees one, else that of wgpu
    #[arg(long, value_name = "NUMBER")]
    device: Option<usize>,
    /// How long one call of a kernel may take; a call that compiles gets longer
    #[arg(long, value_name = "SECONDS", default_value = DEFAULT_TIMEOUT, value_parser = seconds)]
    timeout: Duration,
    /// Make each call this number of times, to expose races
    #[arg(long, value_name = "COUNT", default_value_t = 3, value_parser = count())]
    repeat: u16,
    #[command(flatten)]
    options: Options,
}

pub fn execute(args: &Args) -> Result<Exit> {
    let sources = &args.selection.sources;
    let tier = args.selection.tier.max(LEAST_TIER);
    let catalog = sources.catalog()?;
    let with_sweep = args.options.sweep.is_wanted();
    let cases = with_tensors(args.selection.listed_cases(&catalog, with_sweep)?);
    ensure!(!cases.is_empty(), "no listed case with tensors is left, and no other is qualified");
    let mut sweep = Sweep::new(&args.selection, &catalog, with_sweep)?;
    sweep.retain(has_tensors);
    let required = with_tensors(catalog.select(&[], tier)?);
    let listed = HashSet::<_>::from_iter(required.iter().map(|case| &case.id));
    // An unlisted case would count toward a geometry in the place of one that was skipped.
    if let Some(Case { id, .. }) = cases.iter().find(|case| !listed.contains(&case.id)) {
        bail!(
            "{id} is not in the tier {tier}; `kernproof run` takes any case, and --cases adds a suite"
        );
    }

    let setup = RunSetup::new(&args.options, sources, &catalog, &cases, args.repeat)?;
    let (mut workers, notes) = start(args)?;
    notes.iter().for_each(|note| say(note));
    let folder = Folder::create(&args.output)?;
    let jsonl = JsonLines::create(Some(&folder.results()))?;
    let sweeps = workers.iter_mut().map(|worker| sweep.cases_of_whole(worker));
    let (sweeps, sizes): (Vec<_>, Vec<_>) = sweeps.collect::<Result<Vec<_>>>()?.into_iter().unzip();
    let mut run = setup.begin(&workers, sweeps, jsonl)?;
    let summary = Summary::of_qualification(run.plan.clone(), tier, &required, &workers);
    let mut summary = summary.with_model(catalog.kernels.clone());
    // A sweep that was not made is required all the same, though its size is not known.
    let mut swept = catalog.spaces(&[])?;
    swept.retain(|space| has_tensors(space.op));
    for (backend, sizes) in summary.backends.iter_mut().zip(sizes) {
        for op in swept.iter().map(|space| space.op) {
            backend.require_sweep(op, sizes.get(op).unwrap_or(&0) * usize::from(run.plan.seeds));
        }
    }
    summary.notes = notes;

    // If this run is killed, the folder must not go on showing an earlier one's verdicts.
    if folder.results().exists() {
        let results = folder.results();
        std::fs::remove_file(&results).with_context(|| files::cannot_write(&results))?;
    }
    summary.tally(&run.records);
    folder.write(&summary, &run.records)?;

    let outcome = workers.into_iter().try_for_each(|worker| {
        if run.is_over() {
            return Ok(());
        }
        announce(&worker)?;
        run.run(worker, &[]).inspect(|()| say(""))
    });
    run.finish(outcome, |records| conclude(&folder, &mut summary, records))
}

/// Writes the verdicts and says what they are.
pub(super) fn conclude(folder: &Folder, summary: &mut Summary, records: &[Record]) -> Result<()> {
    summary.tally(records);
    folder.write(summary, records)?;
    summary.say_kernels();
    say("verdicts, by operation and geometry:");
    for backend in &summary.backends {
        say(&format!("    {backend}: {}", summary.standings(backend)));
        for (label, text) in backend.conditions.lines() {
            say(&format!("        {label}: {text}"));
        }
    }
    summary.caveats(records).iter().for_each(|caveat| say(caveat));
    say(&format!("report: {}\n{}", folder.page().display(), counts(records)));
    Ok(())
}

/// Returns the back ends, each at rest until its turn, and why any other was left out.
fn start(args: &Args) -> Result<(Vec<Worker>, Vec<String>)> {
    if args.backends.is_empty() {
        return all_of_device(args.device, args.timeout);
    }
    let mut workers: Vec<Worker> = Vec::new();
    for name in &args.backends {
        ensure!(workers.iter().all(|known| known.name != *name), "--backend {name} is given twice");
        workers.push(Worker::start_on(Some(name), args.device, args.timeout)?.at_rest());
    }
    Ok((workers, Vec::new()))
}

fn with_tensors(mut cases: Vec<Case>) -> Vec<Case> {
    cases.retain(|case| has_tensors(case.op));
    cases
}

fn has_tensors(op: &str) -> bool {
    Operation::named(op).is_ok_and(Operation::has_tensors)
}
