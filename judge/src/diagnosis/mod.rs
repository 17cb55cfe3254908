//! Says where a wrong result is off, and why where that can be shown.

mod heat;
mod pattern;
mod weaker;

use kernproof_reference::{Expected, Precision, Result, Scope};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Evidence, Verdict};
pub use heat::HeatMap;

/// Candidates are tried on this number of tokens first; only those that pass are confirmed on all.
const TRIAL_TOKENS: usize = 12;

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Diagnosis {
    /// Which sequences, heads, rows and channels are off, a line for each axis.
    #[serde(default, rename = "where", skip_serializing_if = "Vec::is_empty")]
    pub pattern: Vec<String>,
    /// What would explain the result, likeliest first. One case may not tell several apart.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub causes: Vec<Cause>,
    /// Of the first output that fails.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub heat_map: Option<HeatMap>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Cause {
    pub name: String,
    pub explanation: String,
    /// The declaration under which the result passes, if the cause is coarse arithmetic.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub passes_with: Option<Precision>,
}

impl Cause {
    /// A cause that offers no precision.
    pub fn new(name: impl Into<String>, explanation: impl Into<String>) -> Self {
        Self { name: name.into(), explanation: explanation.into(), passes_with: None }
    }
}

impl Diagnosis {
    /// The pattern and the causes, as they are printed.
    pub fn lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        if !self.pattern.is_empty() {
            lines.push(format!("where: {}", self.pattern.join("; ")));
        }
        for (at, Cause { name, explanation, .. }) in self.causes.iter().enumerate() {
            lines.push(format!("{} {name}: {explanation}", if at == 0 { "why:" } else { " or:" }));
        }
        lines
    }
}

pub fn diagnose(
    evidence: &Evidence,
    verdict: &Verdict,
    expected: Vec<Expected>,
    scope: &Scope,
) -> Result<Diagnosis> {
    let outputs = &evidence.outputs;
    let Some(failed) = verdict.outputs.iter().find(|measure| measure.fails()) else {
        return Ok(Diagnosis::default());
    };
    let at = outputs.iter().position(|output| output.name == failed.name).unwrap_or_default();
    let got = evidence.returned[failed.name.as_str()];
    let pattern = pattern::describe(&outputs[at], &expected[at], got);
    let heat_map = Some(HeatMap::new(&outputs[at], &expected[at], got, failed));
    drop(expected);

    // The worst token is enough to rule most candidates out, unless only the RMS is off.
    let mut trial = scope.clone();
    trial.focus = failed.worst.as_ref().and_then(|worst| worst.index.first().copied());
    trial.max_tokens = Some(if failed.outside > 0 { 0 } else { TRIAL_TOKENS });
    let mut causes = confusions(evidence, &trial, scope);
    if causes.is_empty()
        && verdict.outputs.iter().all(|measure| !measure.fails() || measure.is_imprecise())
    {
        trial.max_tokens = Some(TRIAL_TOKENS);
        causes = weaker::causes(evidence, &trial, scope)?;
    }
    Ok(Diagnosis { pattern, causes, heat_map })
}

/// The known confusions under which the reference gives what the kernel did.
fn confusions(evidence: &Evidence, trial: &Scope, scope: &Scope) -> Vec<Cause> {
    let Evidence { op, params, inputs, .. } = evidence;
    let matches = |confusion, scope| {
        let expected = op.expect_confused(confusion, params, inputs, scope);
        expected.is_some_and(|expected| evidence.compare(&expected).is_ok())
    };
    let found = op.confusions().iter().filter(|one| matches(one, trial) && matches(one, scope));
    let explain = |what: &str| format!("the output is that of a kernel that {what}");
    found.map(|confusion| Cause::new(confusion.name, explain(confusion.explanation))).collect()
}
