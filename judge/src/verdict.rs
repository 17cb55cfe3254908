//! The outcome of judging one call.

use std::fmt;

use crate::{Diagnosis, Measure, Precision, describe_sensitivity};

/// Whether a call was right. Its text says what is wrong, where, and why if that can be shown.
/// The last line says how small an error the budgets would have caught.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Verdict {
    /// How much of its budget each output used.
    #[doc(hidden)]
    pub outputs: Vec<Measure>,
    /// What is wrong, a sentence each. It is empty for a pass.
    #[doc(hidden)]
    pub findings: Vec<String>,
    #[doc(hidden)]
    pub diagnosis: Diagnosis,
    /// The precision that a [`Check`](crate::Check) was judged under.
    #[doc(hidden)]
    pub precision: Precision,
    /// Present if a [`Check`](crate::Check) judged only a sample of the tokens: its size.
    #[doc(hidden)]
    pub judged_tokens: Option<usize>,
    /// What else the reader of a [`Check`](crate::Check) should know, a line each.
    #[doc(hidden)]
    pub notes: Vec<String>,
}

impl Verdict {
    /// Whether every output is right.
    pub fn is_ok(&self) -> bool {
        self.findings.is_empty()
    }

    /// The names of the known causes that explain a wrong result, likeliest first.
    pub fn causes(&self) -> Vec<&str> {
        self.diagnosis.causes.iter().map(|cause| cause.name.as_str()).collect()
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = match self.is_ok() {
            true => vec!["pass".to_owned()],
            false => [self.findings.clone(), self.diagnosis.lines()].concat(),
        };
        lines.extend(self.judged_tokens.map(|tokens| format!("judged on {tokens} chosen tokens")));
        lines.extend(self.notes.iter().cloned());
        lines.extend(describe_sensitivity(&self.outputs));
        f.write_str(&lines.join("\n"))
    }
}
