use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use kernproof_cases::{Case, Catalog, Tier};
use kernproof_golden::{Golden, parse, pinned_cases, render};
use rayon::prelude::*;

/// Recomputes the goldens of the chosen cases, and those that are missing. One that still holds keeps
/// its text, so another CPU makes no diff.
pub fn update(folder: &Path, check: bool, filters: &[String], tier: Tier) -> Result<ExitCode> {
    let mut pinned = HashMap::new();
    for entry in folder.read_dir()? {
        let path = entry?.path();
        let goldens =
            parse(&std::fs::read_to_string(&path)?).with_context(|| path.display().to_string())?;
        pinned.extend(goldens.into_iter().map(|golden| (golden.id.clone(), golden)));
    }

    let catalog = Catalog::load(&[])?;
    let cases = pinned_cases(&catalog)?;
    let listed = catalog.select(filters, tier)?;
    let operations = HashSet::<&str>::from_iter(listed.iter().map(|case| case.op));
    let swept = cases.iter().filter(|case| case.is_swept && case.tier <= tier);
    let chosen = listed.iter().chain(swept.filter(|case| operations.contains(case.op)));
    let chosen = HashSet::<&String>::from_iter(chosen.map(|case| &case.id));
    let due =
        cases.iter().filter(|case| chosen.contains(&case.id) || !pinned.contains_key(&case.id));
    let (small, large): (Vec<&Case>, Vec<&Case>) = due.partition(|case| case.tier < Tier::Stress);
    let compute = |case: &Case| Ok((case.id.clone(), Golden::compute(case)?));
    let mut computed: HashMap<String, Golden> =
        small.into_par_iter().with_max_len(1).map(compute).collect::<Result<_>>()?;
    // A stress case may fill the memory by itself.
    computed.extend(large.into_iter().map(compute).collect::<Result<Vec<_>>>()?);

    let count = computed.len();
    let mut drift = Vec::new();
    let mut files: BTreeMap<&str, Vec<Golden>> = BTreeMap::new();
    for case in &cases {
        let old = pinned.remove(&case.id);
        let file = files.entry(case.op).or_default();
        let Some(fresh) = computed.remove(&case.id) else {
            file.extend(old);
            continue;
        };
        let holds = old.context("it has no golden").and_then(|old| old.check(&fresh).map(|()| old));
        file.push(holds.unwrap_or_else(|cause| {
            drift.push(format!("{}: {cause:#}", case.id));
            fresh
        }));
    }
    drift.extend(pinned.into_keys().map(|id| format!("{id}: the case is gone")));
    drift.iter().for_each(|line| println!("{line}"));

    if check {
        println!("{count} goldens checked, {} drifted", drift.len());
        return Ok(if drift.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE });
    }
    for (op, mut goldens) in files {
        goldens.sort_by(|a, b| a.id.cmp(&b.id));
        kernproof::AtomicFile::write_whole(
            &folder.join(format!("{op}.jsonl")),
            render(&goldens)?.as_bytes(),
        )?;
    }
    println!("{count} goldens computed, {} changed", drift.len());
    Ok(ExitCode::SUCCESS)
}
