//! The outcome of judging one call.

use std::fmt;

use crate::{Diagnosis, Measure};

/// Whether a call was right. Its text says what is wrong, where, and why if that can be shown.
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
        if self.is_ok() {
            return f.write_str("pass");
        }
        f.write_str(&[self.findings.clone(), self.diagnosis.lines()].concat().join("\n"))
    }
}
