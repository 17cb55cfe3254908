//! Says where a wrong result is off, and why where that can be shown.

pub(crate) mod causes;
mod heat;
mod pattern;
mod symptoms;

use kernproof_reference::{Expected, Precision, Rule, Scope, WrongRow};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::measure::Measure;
use crate::{Evidence, Verdict};
pub use causes::{GENERAL_CAUSES, General};
pub use heat::HeatMap;
use symptoms::Wrong;

/// Candidates are tried on this number of tokens first; only those that pass are confirmed on all.
const TRIAL_TOKENS: usize = 12;
/// A budget is wide if it lets a relative error of this size pass.
const WIDE_BUDGET: f64 = 0.1;
/// A failure is clear if it is this many times the limit.
const CLEAR_FAILURE: f64 = 2.0;

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Diagnosis {
    /// Which sequences, heads, rows and channels are off, a line for each axis.
    #[serde(default, rename = "where", skip_serializing_if = "Vec::is_empty")]
    pub pattern: Vec<String>,
    /// What would explain the result, likeliest first. One case may not tell several apart.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub causes: Vec<Cause>,
    /// A picture of the first output that fails.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub heat_map: Option<HeatMap>,
    /// Every wrong element is too small, as if a sum had stalled. Only a probe can confirm that.
    #[serde(skip)]
    pub(crate) falls_short: bool,
    /// The wrong elements look like those of a sum that overflowed.
    #[serde(skip)]
    pub(crate) overflows: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Cause {
    pub name: String,
    pub explanation: String,
    /// The declaration under which the result passes. It is present only if probes confirmed it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub passes_with: Option<Precision>,
}

impl Cause {
    /// A cause that offers no precision.
    pub fn new(name: impl Into<String>, explanation: impl Into<String>) -> Self {
        Self { name: name.into(), explanation: explanation.into(), passes_with: None }
    }

    /// Whether it only describes the wrong output, so that something more telling may lie behind it.
    pub fn is_general(&self) -> bool {
        GENERAL_CAUSES.iter().any(|general| general.name == self.name)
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
) -> Diagnosis {
    let outputs = &evidence.outputs;
    let Some(failed) = verdict.outputs.iter().find(|measure| measure.fails()) else {
        return Diagnosis::default();
    };
    let at = outputs.iter().position(|output| output.name == failed.name).unwrap_or_default();
    let got = evidence.returned[failed.name.as_str()];
    let pattern = pattern::describe(&outputs[at], &expected[at], got);
    let heat_map = Some(HeatMap::new(&outputs[at], &expected[at], got, failed));
    let wrong = (expected[at].rule != Rule::Invariant)
        .then(|| Wrong::new(&outputs[at], &expected[at], got));
    let falls_short = wrong.as_ref().is_some_and(Wrong::falls_short);
    let overflows = wrong.as_ref().is_some_and(Wrong::overflows);
    let general = match &wrong {
        Some(wrong) => wrong.cause(),
        None => failed.broken.as_ref().and_then(|broken| broken.omission.clone()).map(|details| {
            let General { name, summary, .. } = causes::BETTER_LEFT_OUT;
            Cause::new(name, format!("{summary}: {details}"))
        }),
    };
    let rows = wrong.filter(|_| at == 0).map(|wrong| wrong.some_rows()).unwrap_or_default();
    drop(expected);
    // Wide budgets that are barely exceeded admit many wrong kernels, so a match would be chance.
    let is_wide = failed.detectable_error.is_some_and(|error| error > WIDE_BUDGET);
    if is_wide && failed.bound_used.max(failed.rms_used) < CLEAR_FAILURE {
        return Diagnosis { pattern, causes: Vec::new(), heat_map, falls_short, overflows };
    }

    // The worst token is enough to rule most candidates out, unless only the RMS is off.
    let mut trial = scope.clone();
    trial.focus = failed.worst.as_ref().and_then(|worst| worst.index.first().copied());
    trial.max_tokens = Some(if failed.outside > 0 { 0 } else { TRIAL_TOKENS });
    let mut causes = confusions(evidence, &failed.name, &trial, scope);
    if causes.is_empty() {
        causes.extend(general.or_else(|| fitted(evidence, &rows)));
    }
    Diagnosis { pattern, causes, heat_map, falls_short, overflows }
}

/// The first confusion whose details can be fitted to the wrong rows.
fn fitted(evidence: &Evidence, rows: &[WrongRow]) -> Option<Cause> {
    evidence.op.confusions().iter().find_map(|confusion| {
        let details = confusion.fit(&evidence.params, &evidence.inputs, rows)?;
        Some(Cause::new(confusion.name, format!("the kernel {}: {details}", confusion.explanation)))
    })
}

/// The known confusions under which the reference gives what the kernel did.
fn confusions(evidence: &Evidence, failed: &str, trial: &Scope, scope: &Scope) -> Vec<Cause> {
    let Evidence { op, params, inputs, .. } = evidence;
    let matches = |confusion, scope| {
        let expected = op.expect_confused(confusion, params, inputs, scope);
        // One that says nothing of the output that failed does not explain it.
        let expected = expected.filter(|all| all.iter().any(|one| one.name == failed));
        let is_vacuous =
            |measure: &Measure| measure.detectable_error.is_some_and(|error| error > 1.0);
        // A confusion whose budgets are wider than its values would match any small output.
        expected
            .map(|expected| evidence.compare(&evidence.without_padding(expected)))
            .is_some_and(|verdict| verdict.is_ok() && !verdict.outputs.iter().all(is_vacuous))
    };
    let found = op.confusions().iter().filter(|one| matches(one, trial) && matches(one, scope));
    let explain = |what: &str| format!("the output is that of a kernel that {what}");
    found.map(|confusion| Cause::new(confusion.name, explain(confusion.explanation))).collect()
}
