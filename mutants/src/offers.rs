//! What the probes make of each kernel. A mutant may be offered a precision only if that is its
//! fault, and an honest variant must be measured as no coarser than the default.

use std::collections::BTreeMap;

use anyhow::Result;
use indicatif::ProgressIterator;
use kernproof_cases::Case;
use kernproof_judge::{KernelResult, Probed};
use kernproof_reference::call::Call;
use kernproof_reference::probe::Kernel;
use kernproof_reference::{Memory, Precision};
use serde_json::json;

use crate::catalog::{files, named, of_kind};
use crate::cpu::Cpu;
use crate::step::{Attempt, Step, walk};
use crate::{Backend, Kind, Mutant, misread, progress};

/// The probes repeat a call about 20 times, so larger cases are left out.
const SMALL_BYTES: usize = 4 << 20;

/// What became of one mutant's failures.
#[derive(Default)]
pub struct Offers {
    pub failures: usize,
    /// The failures for which its own precision was offered.
    pub right: usize,
    /// Each other offer, with its case.
    pub wrong: Vec<String>,
    /// The cases that it failed without an offer.
    pub unexplained: Vec<String>,
}

/// By name, the mutants whose fault is a precision, and the declarations that describe it.
pub fn precisions() -> Result<BTreeMap<String, Vec<Precision>>> {
    let listed = files()?.into_iter().flat_map(|(op, own)| named(op, own.precision));
    listed.map(|(name, tables)| Ok((name, toml::Value::from(tables).try_into()?))).collect()
}

/// Runs each mutant on the small cases for which `meets` holds, and probes it where it fails.
pub fn of_mutants(
    mutants: &[Mutant],
    cases: &[Case],
    meets: impl Fn(&Mutant, &Case) -> bool,
) -> Result<Vec<Offers>> {
    let precisions = precisions()?;
    let mut all = Vec::from_iter(mutants.iter().map(|_| Offers::default()));
    each_call(mutants, cases, meets, |at, case, step, after| {
        let (mutant, offers) = (&mutants[at], &mut all[at]);
        let scope = step.scope_of(mutant);
        let evidence = step.evidence(after)?;
        let mut verdict = evidence.judge(step.expected()?);
        if verdict.is_ok() && scope.precision == Precision::default() {
            return Ok(());
        }
        verdict = evidence.judge_and_diagnose(evidence.expect(&scope)?, &scope)?;
        if verdict.is_ok() {
            return Ok(());
        }
        offers.failures += 1;
        if evidence.may_be_arithmetic(&verdict, &scope)? {
            let probed = evidence.probe(&mut MutantKernel(mutant), &verdict, &scope)?;
            probed.explain(&mut verdict, &scope.precision);
        }
        let own = precisions.get(&mutant.name).map_or(&[][..], Vec::as_slice);
        match verdict.diagnosis.causes.iter().find_map(|cause| cause.passes_with.as_ref()) {
            Some(offer) if own.contains(offer) => offers.right += 1,
            Some(offer) => offers.wrong.push(format!("{}: {}", case.id, json!(offer))),
            None => offers.unexplained.push(case.id.clone()),
        }
        Ok(())
    })?;
    Ok(all)
}

/// Probes each honest variant on the small cases that it changes. Returns the number of probed
/// calls, and a line for each on which it fails a control, or is measured as needing a declaration.
pub fn of_honest_variants(cases: &[Case]) -> Result<(usize, Vec<String>)> {
    let variants = of_kind(&[Kind::Honest])?;
    let (mut calls, mut complaints) = (0, Vec::new());
    each_call(
        &variants,
        cases,
        |_, _| true,
        |at, case, step, after| {
            let scope = step.scope_of(&variants[at]);
            let evidence = step.evidence(after)?;
            let verdict = evidence.judge(&step.expected_of(&variants[at])?);
            let Probed { measured, precision, verdict: weaker } =
                evidence.probe(&mut MutantKernel(&variants[at]), &verdict, &scope)?;
            calls += usize::from(!measured.findings.is_empty());
            let accusation = weaker.unwrap_or(verdict).findings.into_iter().next();
            let too_coarse = (precision != scope.precision).then(|| json!(precision).to_string());
            let complaint = measured.failed_control.or(accusation).or(too_coarse);
            complaints.extend(
                complaint.map(|text| format!("{}: {}: {text}", variants[at].name, case.id)),
            );
            Ok(())
        },
    )?;
    Ok((calls, complaints))
}

/// Visits each call whose result a kernel changes, with the index of that kernel.
fn each_call(
    kernels: &[Mutant],
    cases: &[Case],
    meets: impl Fn(&Mutant, &Case) -> bool,
    mut visit: impl FnMut(usize, &Case, &Step, &KernelResult) -> Result<()>,
) -> Result<()> {
    for case in cases.iter().progress_with(progress("probes", cases.len())) {
        let steps = case.steps();
        let is_met = |at: &usize| steps.contains(&&*kernels[*at].op) && meets(&kernels[*at], case);
        let met = Vec::from_iter((0..kernels.len()).filter(is_met));
        if met.is_empty() {
            continue;
        }
        let instance = case.build(0)?;
        if instance.memory.resident_bytes() > SMALL_BYTES {
            continue;
        }
        misread::forget();
        walk(case, instance, |step| {
            for &at in &met {
                if let Attempt::Left(after) = step.attempt(&kernels[at])? {
                    visit(at, case, step, &after)?;
                }
            }
            Ok(())
        })?;
    }
    Ok(())
}

/// A mutant, as the probes call it.
struct MutantKernel<'a>(&'a Mutant);

impl Kernel for MutantKernel<'_> {
    fn run(
        &mut self,
        call: &Call,
        memory: &mut Memory,
        output: &str,
        row: usize,
    ) -> Option<Vec<f64>> {
        match self.0.run(call, memory).ok()? {
            Some(ran) => ran.map(drop).ok()?,
            // The fault does not concern this call, so the mutant computes what `cpu` does.
            None => Cpu.run(call, memory).ok()?,
        }
        Some(memory.tensor(call.output(output).ok()?).ok()?.row(row))
    }
}
