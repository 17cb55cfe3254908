//! Legal implementations, which no case may accuse.

use anyhow::Result;
use indicatif::ProgressIterator;
use kernproof_cases::Case;

use crate::catalog::of_kind;
use crate::record::HonestRow;
use crate::step::{Attempt, walk};
use crate::{Kind, progress};

/// A case is small if its tensors take at most this.
const SMALL_BYTES: usize = 1 << 20;

/// Runs each variant on the small ones of the chosen cases, with each seed.
pub fn run(
    is_wanted: impl Fn(&str) -> bool,
    mut cases: Vec<Case>,
    seeds: std::ops::Range<u64>,
) -> Result<Vec<HonestRow>> {
    let mut variants = of_kind(&[Kind::Honest])?;
    variants.retain(|variant| is_wanted(&variant.name));
    let count = seeds.end - seeds.start;
    let row = |name: &String| HonestRow {
        variant: name.clone(),
        seeds: count,
        calls: 0,
        changed: 0,
        accusations: Vec::new(),
    };
    let mut rows = Vec::from_iter(variants.iter().map(|variant| row(&variant.name)));
    cases.retain(|case| variants.iter().any(|variant| case.steps().contains(&&*variant.op)));
    for case in cases.iter().progress_with(progress("honest", cases.len())) {
        for seed in seeds.clone() {
            let instance = case.build(seed)?;
            if instance.memory.resident_bytes() > SMALL_BYTES {
                break;
            }
            walk(case, instance, |step| {
                for (variant, row) in variants.iter().zip(&mut rows) {
                    let attempt = step.attempt(variant)?;
                    row.calls += usize::from(!matches!(attempt, Attempt::Unreached));
                    row.changed += usize::from(matches!(attempt, Attempt::Left(_)));
                    let finding = step.findings(variant, &attempt)?.into_iter().next();
                    row.accusations.extend(
                        finding.map(|finding| format!("{} --seed {seed}: {finding}", case.id)),
                    );
                }
                Ok(())
            })?;
        }
    }
    Ok(rows)
}
