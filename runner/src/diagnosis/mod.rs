//! Says where a wrong result is off, and why where that can be shown.

mod heat;
mod pattern;
mod weaker;

use anyhow::Result;
use kernproof_reference::{Expected, Precision, Scope};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::verdict::{Evidence, Verdict};
pub use heat::HeatMap;

/// Candidates are tried on so many tokens first; only those that pass are confirmed on all.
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

pub fn diagnose(
    evidence: &Evidence,
    verdict: &Verdict,
    expected: Vec<Expected>,
    scope: &Scope,
) -> Result<Diagnosis> {
    let outputs = evidence.call.describe_outputs(evidence.before)?;
    let Some(failed) = verdict.outputs.iter().find(|measure| measure.fails()) else {
        return Ok(Diagnosis::default());
    };
    let at = outputs.iter().position(|output| output.name == failed.name).unwrap_or_default();
    let got = evidence.result(&failed.name)?;
    let pattern = pattern::describe(&outputs[at], &expected[at], got);
    let heat_map = Some(HeatMap::new(&outputs[at], &expected[at], got, failed));
    drop(expected);

    // The worst token is enough to rule most candidates out, unless only the RMS is off.
    let mut trial = scope.clone();
    trial.focus = failed.worst.as_ref().and_then(|worst| worst.index.first().copied());
    trial.max_tokens = Some(if failed.outside > 0 { 0 } else { TRIAL_TOKENS });
    let mut causes = confusions(evidence, &trial, scope)?;
    if causes.is_empty()
        && verdict.outputs.iter().all(|measure| !measure.fails() || measure.is_imprecise())
    {
        trial.max_tokens = Some(TRIAL_TOKENS);
        causes = weaker::causes(evidence, &trial, scope)?;
    }
    Ok(Diagnosis { pattern, causes, heat_map })
}

/// The known confusions under which the reference gives what the kernel did.
fn confusions(evidence: &Evidence, trial: &Scope, scope: &Scope) -> Result<Vec<Cause>> {
    let (op, inputs) = (evidence.call.operation()?, evidence.call.inputs(evidence.before)?);
    let mut causes = Vec::new();
    for confusion in op.confusions() {
        let matches = |scope: &Scope| -> Result<bool> {
            let Some(expected) =
                op.expect_confused(confusion, &evidence.call.params, &inputs, scope)
            else {
                return Ok(false);
            };
            Ok(evidence.compare(&expected)?.findings.is_empty())
        };
        if matches(trial)? && matches(scope)? {
            let explanation =
                format!("the output is that of a kernel that {}", confusion.explanation);
            causes.push(Cause { name: confusion.name.into(), explanation, passes_with: None });
        }
    }
    Ok(causes)
}
