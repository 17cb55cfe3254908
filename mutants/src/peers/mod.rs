//! Scores the mutants under the pass rules of other test suites.

mod inputs;
mod rules;

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use indicatif::ProgressIterator;
use kernproof_cases::{Catalog, Tier};
use serde::Deserialize;

use self::rules::{Judge, Rule};
use crate::catalog::of_kind;
use crate::record::Row;
use crate::step::{Attempt, Step, walk};
use crate::{Kind, Mutant, misread, progress, root};

pub struct Peers {
    /// By peer and operation.
    tests: BTreeMap<String, BTreeMap<String, Test>>,
    eager: Mutant,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Test {
    rule: Rule,
    /// A filter on `peers/cases.toml`.
    cases: Vec<String>,
    /// What replaces the values of each input.
    fill: BTreeMap<String, inputs::Draw>,
    #[serde(default)]
    more_trials: u64,
}

/// By peer: its rule on one step, if the kernel without edits passes it there.
pub type Judges = BTreeMap<String, Judge>;

impl Peers {
    pub fn load() -> Result<Self> {
        let tests =
            toml::from_str(include_str!("../../peers/rules.toml")).context("peers/rules.toml")?;
        Ok(Self {
            tests,
            eager: of_kind(&[Kind::Eager])?.pop().context("there is no eager kernel")?,
        })
    }

    /// A mutant counts for a peer only if its tests run the code that holds the fault.
    pub fn score_on_their_inputs(&self, mutants: &[Mutant], rows: &mut [Row]) -> Result<()> {
        let catalog = Catalog::load(&[root().join("mutants/peers/cases.toml")])?;
        for (peer, op, test) in self
            .tests
            .iter()
            .flat_map(|(peer, tests)| tests.iter().map(move |(op, test)| (peer, op, test)))
        {
            let filters =
                Vec::from_iter(test.cases.iter().map(|filter| format!("{op}/{filter}/peer")));
            let cases = catalog.select(&filters, Tier::Smoke)?;
            // Their tests share a process, so what a mutant keeps lasts from case to case.
            misread::forget();
            let runs = Vec::from_iter(
                cases.iter().flat_map(|case| (0..=test.more_trials).map(move |seed| (case, seed))),
            );
            for &(case, seed) in
                runs.iter().progress_with(progress(format!("{peer} {op}"), runs.len()))
            {
                let mut instance = case.build(seed)?;
                inputs::refill(&mut instance, &test.fill, seed);
                walk(case, instance, |step| {
                    let judge = test
                        .rule
                        .judge(step, &self.eager)?
                        .with_context(|| format!("{peer}'s rule fails a right kernel"))?;
                    for (mutant, row) in mutants.iter().zip(&mut *rows) {
                        // Misreadings are made from our own descriptions, which would not be fair to count.
                        let is_settled = row
                            .peers
                            .get(peer)
                            .is_some_and(|score| score.their_rule && score.our_rule_their_inputs);
                        if is_settled || mutant.kind == Kind::Misread {
                            continue;
                        }
                        let attempt = step.attempt(mutant)?;
                        if !matches!(attempt, Attempt::Unreached) {
                            let score = row.peers.entry(peer.clone()).or_default();
                            score.their_rule = score.their_rule || judge.rejects(step, &attempt)?;
                            score.our_rule_their_inputs = score.our_rule_their_inputs
                                || !step.findings(mutant, &attempt)?.is_empty();
                        }
                    }
                    Ok(())
                })?;
            }
        }
        Ok(())
    }

    /// `judges` are made when the step first needs them.
    pub fn score_on_our_inputs(
        &self,
        step: &mut Step,
        judges: &mut Option<Judges>,
        attempt: &Attempt,
        row: &mut Row,
    ) -> Result<()> {
        for (peer, score) in row.peers.iter_mut().filter(|(_, score)| !score.their_rule_our_inputs)
        {
            if matches!(attempt, Attempt::Unreached | Attempt::Same) {
                break;
            }
            if judges.is_none() {
                *judges = Some(self.judges(step)?);
            }
            if let Some(judge) = judges.as_ref().and_then(|judges| judges.get(peer)) {
                score.their_rule_our_inputs = judge.rejects(step, attempt)?;
            }
        }
        Ok(())
    }

    fn judges(&self, step: &mut Step) -> Result<Judges> {
        let mut judges = Judges::new();
        for (peer, test) in
            self.tests.iter().filter_map(|(peer, tests)| Some((peer, tests.get(&step.call.op)?)))
        {
            judges.extend(test.rule.judge(step, &self.eager)?.map(|judge| (peer.clone(), judge)));
        }
        Ok(judges)
    }
}
