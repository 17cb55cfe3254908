//! Which case catches which mutant.

use anyhow::Result;
use indicatif::ProgressIterator;
use kernproof_cases::{Case, Catalog, Tier};

use crate::peers::Peers;
use crate::record::{Catch, Row};
use crate::step::{Attempt, walk};
use crate::{Mutant, misread, progress, proofs};

/// One row for each mutant, and the cases that catch it, smallest first.
pub type Matrix = Vec<(Row, Vec<Catch>)>;

pub struct Extent {
    /// Filters of cases, or none for all.
    pub cases: Vec<String>,
    /// The last tier.
    pub tier: Tier,
    /// A mutant meets the other smoke cases after one has caught it.
    pub every_case: bool,
    pub peers: bool,
}

/// Each mutant meets the smoke cases of its operation, smallest first, until one finds a wrong result.
/// Those that are left go on to the rest of `full`, the sweep and `stress`, unless they have a proof.
pub fn run(mutants: &[Mutant], extent: &Extent) -> Result<Matrix> {
    let proofs = proofs()?;
    let cases = cases_in_order(mutants, extent)?;
    let mut rows = Vec::from_iter(
        mutants.iter().map(|mutant| Row::new(&mutant.name, mutant.kind, &mutant.class)),
    );
    let mut catches: Vec<Vec<Catch>> = vec![Vec::new(); mutants.len()];
    let peers = Peers::load()?;
    if extent.peers {
        peers.score_on_their_inputs(mutants, &mut rows)?;
    }
    for case in cases.iter().progress_with(progress("cases", cases.len())) {
        let (is_smoke, steps) = (case.tier == Tier::Smoke, case.steps());
        let is_open = |at: &usize| match is_smoke {
            // A wrong result says more than a crash.
            true => {
                extent.every_case
                    || catches[*at].iter().all(|catch| catch.crashes)
                    || rows[*at].peers.values().any(|score| !score.their_rule_our_inputs)
            }
            false => catches[*at].is_empty() && !proofs.contains_key(&mutants[*at].name),
        };
        let own = (0..mutants.len()).filter(|at| steps.contains(&&*mutants[*at].op));
        let open = Vec::from_iter(own.filter(is_open));
        let scored = is_smoke.then_some((&peers, &mut rows[..]));
        for (at, catch) in catches_of(case, mutants, open, scored)? {
            catches[at].push(catch);
        }
    }
    let finish = |(mut row, mut catches): (Row, Vec<Catch>)| {
        catches.sort_by_key(|catch| catch.crashes);
        row.caught = catches.first().cloned();
        (row, catches)
    };
    Ok(rows.into_iter().zip(catches).map(finish).collect())
}

fn cases_in_order(mutants: &[Mutant], extent: &Extent) -> Result<Vec<Case>> {
    let catalog = Catalog::load(&[])?;
    let mut cases = catalog.select_beside_sweep(&extent.cases, extent.tier)?;
    if extent.tier >= Tier::Full {
        cases.extend(catalog.sample_of_sweep(&extent.cases, 1)?);
    }
    cases.retain(|case| mutants.iter().any(|mutant| case.steps().contains(&&*mutant.op)));
    let size = |case: &Case| match (case.tier, case.is_swept) {
        (Tier::Smoke, _) => case.build(0).map_or(0, |built| built.memory.resident_bytes() as u64),
        (_, true) => case.work(),
        _ => 0,
    };
    cases.sort_by_cached_key(|case| (case.tier, case.is_swept, size(case)));
    Ok(cases)
}

/// Those of the mutants that the case does not catch.
pub fn missed_by<'a>(
    case: &Case,
    mutants: &'a [Mutant],
    wanted: Vec<usize>,
) -> Result<Vec<&'a str>> {
    let caught = catches_of(case, mutants, wanted.clone(), None)?;
    let missed = wanted.into_iter().filter(|at| caught.iter().all(|catch| catch.0 != *at));
    Ok(missed.map(|at| mutants[at].name.as_str()).collect())
}

/// Each of the `open` mutants that the case catches.
fn catches_of(
    case: &Case,
    mutants: &[Mutant],
    open: Vec<usize>,
    mut scored: Option<(&Peers, &mut [Row])>,
) -> Result<Vec<(usize, Catch)>> {
    let mut caught: Vec<(usize, Catch)> = Vec::new();
    if open.is_empty() {
        return Ok(caught);
    }
    misread::forget();
    walk(case, case.build(0)?, |step| {
        let mut judges = None;
        for &at in &open {
            let is_caught = caught.iter().any(|catch| catch.0 == at);
            let attempt = step.attempt(&mutants[at])?;
            let fails = !is_caught
                && (!step.findings(&mutants[at], &attempt)?.is_empty()
                    || step.leaks_nan(case, &mutants[at])?);
            if fails {
                let crashes = matches!(attempt, Attempt::Crashed);
                caught.push((at, Catch { tier: case.tier, case: case.id.clone(), crashes }));
            }
            if let Some((peers, rows)) = &mut scored {
                peers.score_on_our_inputs(step, &mut judges, &attempt, &mut rows[at])?;
            }
        }
        Ok(())
    })?;
    Ok(caught)
}
