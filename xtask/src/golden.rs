use std::collections::{BTreeMap, HashMap};

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use kernproof_cases::{Catalog, Tier};
use kernproof_golden::{Golden, parse, render};

/// Recomputes every golden. One that still holds keeps its text, so another CPU makes no diff.
/// A check may stop at a tier.
pub fn update(folder: &Path, check: bool, tier: Tier) -> Result<ExitCode> {
    let mut pinned = HashMap::new();
    for entry in folder.read_dir()? {
        let path = entry?.path();
        let goldens =
            parse(&std::fs::read_to_string(&path)?).with_context(|| path.display().to_string())?;
        pinned.extend(goldens.into_iter().map(|golden| (golden.id.clone(), golden)));
    }

    let catalog = Catalog::load(&[])?;
    let (cases, higher): (Vec<_>, Vec<_>) =
        catalog.select(&[], Tier::Stress)?.into_iter().partition(|case| case.tier <= tier);
    higher.iter().for_each(|case| drop(pinned.remove(&case.id)));
    let mut drift = Vec::new();
    let mut files: BTreeMap<&str, Vec<Golden>> = BTreeMap::new();
    for case in &cases {
        let (fresh, old) = (Golden::compute(case)?, pinned.remove(&case.id));
        let holds = old.context("it has no golden").and_then(|old| old.check(&fresh).map(|()| old));
        files.entry(case.op).or_default().push(holds.unwrap_or_else(|cause| {
            drift.push(format!("{}: {cause:#}", case.id));
            fresh
        }));
    }
    drift.extend(pinned.into_keys().map(|id| format!("{id}: the case is gone")));
    drift.iter().for_each(|line| println!("{line}"));

    if check {
        println!("{} goldens checked, {} drifted", cases.len(), drift.len());
        return Ok(if drift.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE });
    }
    for (op, mut goldens) in files {
        goldens.sort_by(|a, b| a.id.cmp(&b.id));
        crate::write_atomically(&folder.join(format!("{op}.jsonl")), &render(&goldens)?)?;
    }
    println!("{} goldens written, {} changed", cases.len(), drift.len());
    Ok(ExitCode::SUCCESS)
}
