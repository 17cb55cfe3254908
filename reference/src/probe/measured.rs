//! What the probes found, and how it compares with a declaration.

use serde::Serialize;
use serde_json::Value;

use crate::params::to_params;
use crate::{DType, Precision, typed};

/// The arithmetic of a kernel on one call. A key that could not be measured there has no finding.
#[derive(Clone, Debug, Default)]
pub struct Measured {
    /// At most one for each key.
    pub findings: Vec<Finding>,
    /// What the kernel got wrong on an input where no rounding matters. That is a fault, so the
    /// findings explain nothing.
    pub failed_control: Option<String>,
}

/// The measured value of one key of [`Precision`].
#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    /// The key.
    pub key: &'static str,
    /// What would be declared for it.
    pub value: Value,
    /// What holds for this call if nothing is declared.
    pub default: Value,
}

impl Measured {
    /// Notes a finding. Of two for one key, the coarser counts.
    pub fn note<T: Serialize>(&mut self, key: &'static str, value: T, default: T) {
        let [value, default] = [value, default].map(|one| serde_json::json!(one));
        self.add(Finding { key, value, default });
    }

    fn add(&mut self, finding: Finding) {
        match self.findings.iter_mut().find(|known| known.key == finding.key) {
            Some(known) if coarseness(&known.value) >= coarseness(&finding.value) => {}
            Some(known) => *known = finding,
            None => self.findings.push(finding),
        }
    }

    /// Adds what was found on another path.
    pub fn merge(&mut self, other: Self) {
        other.findings.into_iter().for_each(|finding| self.add(finding));
        self.failed_control = self.failed_control.take().or(other.failed_control);
    }

    /// The findings that are coarser than `declared` allows.
    pub fn undeclared(&self, declared: &Precision) -> Vec<&Finding> {
        let declared = to_params(declared);
        let is_coarser = |finding: &&Finding| {
            let allowed = declared.get(finding.key).unwrap_or(&finding.default);
            coarseness(&finding.value) > coarseness(allowed)
        };
        self.findings.iter().filter(is_coarser).collect()
    }

    /// The findings for which `declared` allows more than both they and the default do.
    pub fn overdeclared(&self, declared: &Precision) -> Vec<&Finding> {
        let declared = to_params(declared);
        let is_finer = |finding: &&Finding| {
            let needed = coarseness(&finding.value).max(coarseness(&finding.default));
            declared.get(finding.key).is_some_and(|allowed| coarseness(allowed) > needed)
        };
        self.findings.iter().filter(is_finer).collect()
    }

    /// `declared`, weakened by what was measured. A kernel that failed a control gets nothing.
    pub fn weaken(&self, declared: &Precision) -> Precision {
        let mut keys = to_params(declared);
        let found = self.undeclared(declared).into_iter().filter(|_| self.failed_control.is_none());
        keys.extend(found.map(|finding| (finding.key.to_owned(), finding.value.clone())));
        typed::decode(Value::Object(keys)).expect("the probes note keys of Precision")
    }
}

/// Orders the values of one key of a precision: a larger one allows more error.
pub fn coarseness(value: &Value) -> f64 {
    match value {
        Value::Bool(is_on) => f64::from(u8::from(*is_on)),
        Value::Number(error) => error.as_f64().unwrap_or_default(),
        dtype => typed::decode(dtype.clone()).map_or(0.0, DType::roundoff),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn measured() -> Measured {
        let mut measured = Measured::default();
        measured.note("scores", DType::BF16, DType::F32);
        measured.note("scores", DType::F16, DType::F32);
        measured.note("partials", DType::BF16, DType::BF16);
        measured.note("p", DType::F32, DType::BF16);
        measured.note("prescaled_q", false, false);
        measured
    }

    #[test]
    fn only_what_is_coarser_than_the_declaration_weakens_it() {
        let scores = Precision { scores: Some(DType::BF16), ..Precision::default() };
        assert_eq!(measured().weaken(&Precision::default()), scores);
        let strict = Precision { partials: Some(DType::F32), ..Precision::default() };
        assert_eq!(measured().weaken(&strict), Precision { partials: Some(DType::BF16), ..scores });
    }

    #[test]
    fn a_failed_control_weakens_nothing() {
        let faulty = Measured { failed_control: Some(String::new()), ..measured() };
        assert_eq!(faulty.weaken(&Precision::default()), Precision::default());
    }

    #[test]
    fn a_declaration_that_only_repeats_the_default_is_not_too_weak() {
        let keys = |p| {
            let declared = Precision { p: Some(p), prescaled_q: true, ..Precision::default() };
            Vec::from_iter(measured().overdeclared(&declared).iter().map(|finding| finding.key))
        };
        assert_eq!(keys(DType::BF16), ["prescaled_q"]);
        assert_eq!(keys(DType::E4M3), ["p", "prescaled_q"]);
    }
}
