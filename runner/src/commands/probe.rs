//! Measures a back end's arithmetic on the small cases that it serves, and prints what to declare.

use std::collections::BTreeMap;

use anyhow::Result;
use indicatif::ProgressIterator;
use kernproof_cases::{Case, Tier};
use kernproof_judge::describe_finding;
use kernproof_reference::probe::Finding;
use kernproof_reference::{Operation, Params};
use serde::Serialize;
use serde_json::{Value, json};

use super::{BackendArgs, Changes, Sources};
use crate::case_runner::CaseRunner;
use crate::cli::Exit;
use crate::probing::PrecisionSource;
use crate::report::{Record, Status, arithmetic, progress_bar, say, say_json};
use crate::worker::interrupted;

/// The version of the output of `--json`.
const FORMAT_VERSION: u32 = 1;
/// A case that costs more than this would not be probed, and is left out before it is built.
const MOST_COST: u64 = 300_000;

#[derive(clap::Args)]
pub struct Args {
    /// The operations; by default all that have probes
    #[arg(value_name = "OP")]
    operations: Vec<String>,
    #[command(flatten)]
    backend: BackendArgs,
    #[command(flatten)]
    changes: Changes,
    #[command(flatten)]
    sources: Sources,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Also show the rounding that needs no declaration
    #[arg(long, short)]
    verbose: bool,
}

/// What the probes found for one operation.
#[derive(Serialize)]
struct Findings {
    /// One declaration that holds on every path.
    precision: Params,
    paths: Vec<Path>,
    /// The cases on which the kernel got a control wrong, each with what it gave.
    failed_controls: BTreeMap<String, String>,
}

/// The cases on which the same arithmetic was found.
#[derive(Serialize)]
struct Path {
    cases: usize,
    first: String,
    /// What is coarser than the default there.
    precision: Params,
    /// With `--verbose`, every key that was measured.
    #[serde(skip_serializing_if = "Params::is_empty")]
    measured: Params,
}

pub fn execute(args: &Args) -> Result<Exit> {
    let named = args.operations.iter().map(|name| Operation::named(name));
    let mut operations = named.collect::<Result<Vec<_>, _>>()?;
    if operations.is_empty() {
        operations.extend(Operation::all().iter().filter(|op| op.has_probes()));
    }
    let catalog = args.sources.catalog()?;
    let mut cases = catalog.select(&[], Tier::Smoke)?;
    cases
        .retain(|case| operations.iter().any(|op| op.has_tensors() && case.steps() == [op.name()]));
    let mut cases = args.changes.apply(&catalog, cases)?;
    cases.retain(|case| case.cost() <= MOST_COST);

    let worker = if args.json { args.backend.start_quietly()? } else { args.backend.start()? };
    let backend = worker.name.to_string();
    let Some(records) = probe_all(CaseRunner::new(worker, 0), &cases)? else {
        return Ok(Exit::Interrupted);
    };
    let mut found = BTreeMap::new();
    for op in &operations {
        let own = records.iter().filter(|record| record.op == op.name());
        let probed = Vec::from_iter(own.filter(|record| !record.measured.is_empty()));
        if !probed.is_empty() {
            found.insert(op.name(), Findings::of(&probed, args.verbose));
        }
    }

    if args.json {
        say_json(&json!({"version": FORMAT_VERSION, "backend": backend, "operations": found}))?;
    } else {
        found.iter().for_each(|(op, findings)| findings.print(op, &backend));
        let is_asked =
            |op: &&&Operation| !args.operations.is_empty() || found.is_empty() && op.has_probes();
        for op in operations.iter().filter(is_asked).filter(|op| !found.contains_key(op.name())) {
            say(&format!("\n{}: {}", op.name(), why_not_measured(op, &records)));
        }
    }
    Ok(if found.is_empty() { Exit::BadInput } else { Exit::Success })
}

/// `None` if the user stopped the run.
fn probe_all(mut runner: CaseRunner, cases: &[Case]) -> Result<Option<Vec<Record>>> {
    runner.prober.source = PrecisionSource::Measured;
    runner.prober.is_eager = true;
    let mut records = Vec::new();
    for case in cases.iter().progress_with(progress_bar(cases.len())) {
        records.push(runner.attempt(case, false)?.0);
        if interrupted() {
            return Ok(None);
        }
    }
    Ok(Some(records))
}

fn why_not_measured(op: &Operation, records: &[Record]) -> String {
    let own = Vec::from_iter(records.iter().filter(|record| record.op == op.name()));
    let stopped = |record: &&&Record| !matches!(record.status, Status::Pass | Status::Wrong);
    match own.iter().find(stopped).filter(|_| own.iter().all(|record| stopped(&record))) {
        _ if !op.has_probes() => "it has no probes, and nothing was rounded toward zero".into(),
        Some(Record { status, reason, .. }) => {
            format!("no case ran; the first is {status}: {}", reason.as_deref().unwrap_or_default())
        }
        None => "no case that the kernel serves is large enough to probe".into(),
    }
}

impl Findings {
    fn of(records: &[&Record], verbose: bool) -> Self {
        let mut paths: Vec<Path> = Vec::new();
        for record in records {
            let precision = json!(record.precision).as_object().cloned().unwrap_or_default();
            let measured = if verbose { record.measured.clone() } else { Params::new() };
            match paths
                .iter_mut()
                .find(|path| path.precision == precision && path.measured == measured)
            {
                Some(path) => path.cases += 1,
                None => {
                    paths.push(Path { cases: 1, first: record.id.clone(), precision, measured })
                }
            }
        }
        paths.sort_by_key(|path| std::cmp::Reverse(path.cases));
        let failed =
            records.iter().filter_map(|one| Some((one.id.clone(), one.failed_control.clone()?)));
        Self {
            precision: arithmetic::combined(
                records.iter().map(|record| &record.precision),
                records,
            ),
            paths,
            failed_controls: failed.collect(),
        }
    }

    fn print(&self, op: &str, backend: &str) {
        say(&format!(
            "\n{op}, on {} cases:",
            self.paths.iter().map(|path| path.cases).sum::<usize>()
        ));
        for Path { cases, first, precision, measured } in &self.paths {
            say(&format!("{cases:>5} x {}\n        first: {first}", in_words(precision)));
            if !measured.is_empty() {
                say(&format!("        measured: {}", Value::from(measured.clone())));
            }
        }
        if let Some((id, what)) = self.failed_controls.first_key_value() {
            let count = self.failed_controls.len();
            say(&format!(
                "    {count} cases show a fault, which no precision excuses. On {id}, {what}."
            ));
        }
        say(&match self.precision.is_empty() {
            true => "    There is nothing to declare.".to_owned(),
            false => format!(
                "    Declare:\n        {}",
                arithmetic::declaration(&self.precision, backend)
            ),
        });
    }
}

fn in_words(precision: &Params) -> String {
    let keys = kernproof_judge::ARITHMETIC_CAUSES.iter().map(|cause| cause.key);
    let finding = |(key, value): (&String, &Value)| {
        Some(Finding {
            key: keys.clone().find(|own| own == key)?,
            value: value.clone(),
            default: Value::Null,
        })
    };
    let phrases =
        Vec::from_iter(precision.iter().filter_map(finding).map(|one| describe_finding(&one).1));
    match phrases.is_empty() {
        true => "nothing is coarser than the default".to_owned(),
        false => format!("the kernel {}", phrases.join(", and ")),
    }
}
