use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

use crate::cli::Exit;
use crate::commands::qualify::conclude;
use crate::files;
use crate::report::{
    self, Documents, Folder, Record, RunPlan, Shard, Stored, Summary, Terminal, say, warn,
};

#[derive(clap::Args)]
pub struct Args {
    /// Every shard's JSONL file, or every shard's folder from `qualify`
    #[arg(required = true, value_name = "PART")]
    parts: Vec<PathBuf>,
    /// The joined JSONL file, or the joined folder if the parts are folders
    #[arg(long, short, value_name = "FILE_OR_DIR")]
    output: Option<PathBuf>,
    /// Write one line of JSON per case
    #[arg(long, value_name = "FILE")]
    jsonl: Option<PathBuf>,
    #[command(flatten)]
    documents: Documents,
    /// Count an unsupported case as a failure
    #[arg(long)]
    deny_unsupported: bool,
}

pub fn execute(args: &Args) -> Result<Exit> {
    let parts = args.parts.iter().map(|path| Stored::read(path));
    let mut parts = parts.collect::<Result<Vec<_>>>()?;
    check_paths(args, &parts)?;
    parts.iter().try_for_each(Stored::check_whole)?;
    let plan = joint_plan(&parts)?;
    let qualification = parts[0].qualification.take();
    let mut records = Vec::from_iter(parts.into_iter().flat_map(|part| part.records));
    // Each part lists the model's kernels on its first line, and so does the whole.
    let model = records.iter_mut().map(|record| record.model.take()).fold(None, Option::or);
    if let Some(plan) = &plan {
        report::check_distinct(&records)?;
        records.iter_mut().for_each(|record| record.run = Some(plan.clone()));
        records.sort_by_cached_key(Record::key);
    }
    records[0].model.clone_from(&model);
    let of_run = || Summary::of_run(plan.clone(), &records).with_model(model);
    let mut summary = qualification.unwrap_or_else(of_run);
    summary.run = plan;
    summary.tally(&records);

    for backend in &summary.backends {
        say(&format!("back end: {backend}"));
        let mut terminal = Terminal::new(0, false);
        backend.own(&records).for_each(|record| terminal.add(record));
        terminal.finish(backend.own(&records));
    }
    args.jsonl.iter().try_for_each(|path| Record::write_all(path, &records))?;
    args.documents.write(&summary, &records)?;
    match (&args.output, summary.tier) {
        (Some(path), Some(_)) => {
            let folder = Folder::create(path)?;
            Record::write_all(&folder.results(), &records)?;
            conclude(&folder, &mut summary, &records)?;
        }
        (Some(path), None) => Record::write_all(path, &records)?,
        (None, _) => {}
    }
    Ok(report::exit(&records, args.deny_unsupported))
}

/// No output may overwrite another, and no document a part. A joined report may replace a part.
fn check_paths(args: &Args, parts: &[Stored]) -> Result<()> {
    let joined = match (&args.output, &parts[0].qualification) {
        (Some(path), Some(_)) => vec![Folder::at(path).results(), Folder::at(path).summary()],
        (path, _) => Vec::from_iter(path.clone()),
    };
    let joined = joined.iter().map(|path| ("--output", path.as_path()));
    let jsonl = args.jsonl.as_deref().map(|path| ("--jsonl", path));
    files::check_different(joined.chain(jsonl).chain(args.documents.paths()))?;
    parts.iter().try_for_each(|part| {
        files::check_different(args.documents.paths().chain([("a part", part.path.as_path())]))
    })
}

/// The plan of the whole run, if the parts are exactly its shards. One report alone needs none.
fn joint_plan(parts: &[Stored]) -> Result<Option<RunPlan>> {
    // The others are compared with a part that has fingerprints, if there is one.
    let has_fingerprints =
        |part: &Stored| part.plan().is_ok_and(|plan| plan.fingerprints.is_some());
    let first = parts.iter().find(|part| has_fingerprints(part)).unwrap_or(&parts[0]);
    if parts.len() == 1 && first.records.iter().all(|record| record.run.is_none()) {
        ensure!(
            first.qualification.is_none(),
            "{}: its lines have no key `run`, so they do not say which run they are from",
            first.path.display()
        );
        return Ok(None);
    }
    let plan = first.plan().with_context(|| first.path.display().to_string())?;
    let count = plan.shard.unwrap_or(Shard::WHOLE).count;
    let mut found = BTreeMap::new();
    for part in parts {
        let path = part.path.display();
        let first_path = first.path.display();
        let shard = shard_of(part, first).with_context(|| match std::ptr::eq(part, first) {
            true => path.to_string(),
            false => format!("{path} cannot be joined with {first_path}"),
        })?;
        ensure!(
            shard.count == count,
            "{path} is shard {shard}, but {first_path} is one of {count}"
        );
        if let Some(other) = found.insert(shard.number, &part.path) {
            bail!("{} and {path} are both shard {shard}", other.display());
        }
    }
    let missing = (1..=count).filter(|number| !found.contains_key(number));
    let missing = Vec::from_iter(missing.map(|number| Shard { number, count }.to_string()));
    ensure!(missing.is_empty(), "a shard is missing: {}", missing.join(", "));
    let lines = parts.iter().map(|part| part.records.len()).sum();
    let unchecked = parts.iter().find(|part| !has_fingerprints(part));
    if let Some(part) = unchecked.filter(|_| parts.len() > 1) {
        let path = part.path.display();
        warn(&format!("{path} has no fingerprint, so an edit of the kernel would go unnoticed"));
    }
    let fingerprints = plan.fingerprints.clone().filter(|_| unchecked.is_none());
    Ok(Some(RunPlan { shard: None, lines, fingerprints, ..plan.clone() }))
}

/// Fails unless `part` is of the same run as `first`, on the same kind of device.
fn shard_of(part: &Stored, first: &Stored) -> Result<Shard> {
    let plan = part.plan()?;
    first.plan()?.check_same_run(plan)?;
    let tier = |stored: &Stored| stored.qualification.as_ref().map(|summary| summary.tier);
    ensure!(tier(part) == tier(first), "they are not qualifications of one tier");
    if let Some(summary) = &part.qualification {
        let described: usize =
            summary.backends.iter().map(|one| one.own(&part.records).count()).sum();
        let is_its_own = summary.run.as_ref() == Some(plan) && described == part.records.len();
        ensure!(is_its_own, "its results are not those that its qualification.json describes");
    }
    for backend in Summary::of_run(None, &first.records).backends {
        backend.check_same_device(&part.records)?;
    }
    Ok(plan.shard.unwrap_or(Shard::WHOLE))
}
