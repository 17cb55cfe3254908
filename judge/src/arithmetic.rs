//! Tells coarse arithmetic from a fault, by probing the kernel on the paths where it failed.

use kernproof_reference::call::Call;
use kernproof_reference::probe::{Finding, Kernel, Measured};
use kernproof_reference::{DType, Element, Memory, Precision, Result, Rule, Scope};
use serde_json::json;

use crate::diagnosis::causes::{SUM_OVERFLOWS, SUM_STALLS};
use crate::{Cause, Evidence, Verdict};

/// The sequences of one call may take different paths, so more than one may have to be probed.
const MOST_PATHS: usize = 3;
/// A gross fault is ruled out on this number of tokens, before any probe is run.
const TRIAL_TOKENS: usize = 12;
/// An output shows how it was rounded only if this number of its elements lie past a midpoint.
const LEAST_TELLING: usize = 24;

/// What the probes found on a call, and its verdict under that arithmetic.
pub struct Probed {
    pub measured: Measured,
    /// The declared precision, weakened by what was measured.
    pub precision: Precision,
    /// It is absent if the probes found nothing that weakens the declaration.
    pub verdict: Option<Verdict>,
}

impl Evidence<'_> {
    /// Whether rounding of any kind could account for a failure. It is no evidence that it does.
    pub fn may_be_arithmetic(&self, verdict: &Verdict, scope: &Scope) -> Result<bool> {
        let failed = verdict.outputs.iter().filter(|measure| measure.fails());
        if verdict.is_ok() || failed.count() < verdict.findings.len() {
            return Ok(false);
        }
        if verdict.diagnosis.falls_short || verdict.diagnosis.overflows {
            return Ok(true);
        }
        let mut weakest = scope.clone();
        weakest.precision = Precision::weakest();
        weakest.max_tokens = Some(scope.max_tokens.unwrap_or(usize::MAX).min(TRIAL_TOKENS));
        weakest.focus = worst_index(verdict).first().copied();
        // So weak a precision may have no finite budget, and then rules nothing out.
        Ok(self.expect(&weakest).map_or(true, |expected| self.compare(&expected).is_ok()))
    }

    /// Measures the kernel's arithmetic where `verdict` is worst, and judges the call under it.
    pub fn probe(
        &self,
        kernel: &mut dyn Kernel,
        verdict: &Verdict,
        scope: &Scope,
    ) -> Result<Probed> {
        match self.call_in_memory() {
            Some((call, memory)) => self.probe_on(call, memory, kernel, verdict, scope),
            None => Ok(Probed::nothing(scope)),
        }
    }

    /// The same, given a copy of the call and of its inputs.
    pub(crate) fn probe_on(
        &self,
        call: &Call,
        memory: &Memory,
        kernel: &mut dyn Kernel,
        verdict: &Verdict,
        scope: &Scope,
    ) -> Result<Probed> {
        let mut probed = Probed::nothing(scope);
        let mut weaker = scope.clone();
        for _ in 0..MOST_PATHS {
            let focus = worst_index(probed.verdict.as_ref().unwrap_or(verdict));
            probed.measured.merge(self.op.probe(call, memory, focus, kernel)?);
            if !self.op.has_probes() && self.is_truncated(scope)? {
                probed.measured.note("round_toward_zero", true, false);
            }
            weaker.precision = probed.measured.weaken(&scope.precision);
            if weaker.precision == probed.precision {
                break;
            }
            let Ok(expected) = self.expect(&weaker) else { break };
            probed.precision = weaker.precision.clone();
            if probed.verdict.insert(self.judge_and_diagnose(expected, &weaker)?).is_ok() {
                break;
            }
        }
        Ok(probed)
    }

    /// Whether a 16-bit main output is the exact one, cut off. Elements that lie just past a value of
    /// the type are the control: an output that is merely too small would have them wrong.
    fn is_truncated(&self, scope: &Scope) -> Result<bool> {
        let output = &self.outputs[0];
        let expected = self.expect(scope)?.swap_remove(0);
        let has_budget = matches!(expected.rule, Rule::Budget { .. }) && output.dtype.size() == 2;
        let Some(got) = self.fitting(output).filter(|_| has_budget) else { return Ok(false) };
        let (mut telling, mut agreeing, mut all) = (0, 0, 0);
        let mut values = vec![0.0; expected.elements.ncols()];
        for (start, elements) in expected.starts.iter().zip(expected.elements.rows()) {
            got.read(*start, &mut values);
            for (got, &Element { value, .. }) in values.iter().zip(elements) {
                let ulp = 2.0 * output.dtype.half_ulp(value);
                let past = (value / ulp).fract().abs();
                // The kernel's own error decides on which side of a value of the type it lands.
                if (0.05..0.95).contains(&past) {
                    all += 1;
                    telling += usize::from(past > 0.5);
                    agreeing += usize::from(*got == (value / ulp).trunc() * ulp);
                }
            }
        }
        Ok(telling >= LEAST_TELLING && 100 * agreeing >= 98 * all)
    }
}

impl Probed {
    fn nothing(scope: &Scope) -> Self {
        Self { measured: Measured::default(), precision: scope.precision.clone(), verdict: None }
    }

    /// Gives a failure under `declared` the cause that the probes show, if they show one.
    pub fn explain(&self, verdict: &mut Verdict, declared: &Precision) {
        let causes = match &self.verdict {
            Some(weaker) if weaker.is_ok() => vec![self.as_cause(declared)],
            _ if verdict.diagnosis.causes.iter().any(|cause| !cause.is_general()) => return,
            // Without the noise of the undeclared arithmetic, a fault may get its name.
            Some(weaker) if !weaker.diagnosis.causes.is_empty() => weaker.diagnosis.causes.clone(),
            weaker => Vec::from_iter(self.failed_sum(weaker.as_ref().unwrap_or(verdict))),
        };
        if !causes.is_empty() {
            verdict.diagnosis.causes = causes;
        }
    }

    fn as_cause(&self, declared: &Precision) -> Cause {
        let (names, phrases): (Vec<_>, Vec<_>) =
            self.measured.undeclared(declared).into_iter().map(describe_finding).unzip();
        let explanation = format!(
            "probes show that the kernel {}; it would pass if it declared the precision {}",
            phrases.join(", and "),
            json!(self.precision)
        );
        Cause { name: names.join("+"), explanation, passes_with: Some(self.precision.clone()) }
    }

    /// A narrow sum that has lost more than rounding accounts for.
    fn failed_sum(&self, verdict: &Verdict) -> Option<Cause> {
        let found = self.measured.undeclared(&Precision::default());
        let narrow =
            found.iter().find(|one| ["accumulator", "fast_accumulation"].contains(&one.key))?;
        let general = match &verdict.diagnosis {
            _ if self.measured.failed_control.is_some() => return None,
            diagnosis if diagnosis.overflows && narrow.value == "f16" => SUM_OVERFLOWS,
            diagnosis if diagnosis.falls_short => SUM_STALLS,
            _ => return None,
        };
        let worst = verdict.outputs.iter().find(|measure| measure.fails())?.worst.as_ref()?;
        let loss = Some(1.0 - worst.got / worst.expected).filter(|loss| loss.is_finite());
        let loss =
            loss.map(|loss| format!(", and the result is {} too small", crate::percent(loss)));
        let how = describe_finding(narrow).1;
        let details = format!("probes show that the kernel {how}{}", loss.unwrap_or_default());
        Some(Cause::new(general.name, format!("{}: {details}", general.summary)))
    }
}

/// The index of the worst element of the first output that fails.
fn worst_index(verdict: &Verdict) -> &[usize] {
    let failed = verdict.outputs.iter().find(|measure| measure.fails());
    failed.and_then(|measure| measure.worst.as_ref()).map_or(&[], |worst| &worst.index)
}

/// The cause that a key of [`Precision`] becomes when it is measured and was not declared.
pub struct ArithmeticCause {
    pub name: &'static str,
    pub key: &'static str,
    /// The words that complete "the kernel ...". The measured value takes the place of `{}`.
    pub phrase: &'static str,
}

const fn cause(name: &'static str, key: &'static str, phrase: &'static str) -> ArithmeticCause {
    ArithmeticCause { name, key, phrase }
}

/// Of two causes with one key, the second is for FP8.
pub const ARITHMETIC_CAUSES: [ArithmeticCause; 20] = [
    cause("scores-in-16-bits", "scores", "keeps its scores in {}"),
    cause("prescaled-q", "prescaled_q", "multiplies Q or K by the scale and rounds it again"),
    cause("rounded-q", "q", "rounds Q to {}"),
    cause("rounded-dequantized", "dequantized", "rounds its operands to {}"),
    cause("rounded-p", "p", "rounds P to {}"),
    cause("p-in-fp8", "p", "rounds P to {}"),
    cause("accumulator-in-16-bits", "accumulator", "keeps its running sum in {}"),
    cause("rounded-partials", "partials", "rounds the parts of a split sum to {}"),
    cause("rounded-intermediates", "intermediates", "rounds to {} between its steps"),
    cause("state-in-16-bits", "state", "rounds its state to {} between tokens"),
    cause("steps-in-16-bits", "dt", "computes the steps of its scan in {}"),
    cause("long-chunks", "chunk", "takes up to {} tokens at once"),
    cause("fp8-not-promoted", "fast_accumulation", "never promotes its FP8 sums to f32"),
    cause(
        "rounds-toward-zero",
        "round_toward_zero",
        "rounds toward zero (truncates), not to nearest",
    ),
    cause("flushes-subnormals", "flush_subnormals", "flushes subnormal numbers to zero"),
    cause("int8-activations", "int8_activations", "quantizes float activations to 8 bits"),
    cause(
        "unrounded-offsets",
        "unrounded_offsets",
        "multiplies the offsets of the weights by the activations before they are quantized",
    ),
    cause("integer-scales", "integer_scales", "rounds the scales of the weights to integers"),
    cause("coarse-exp", "exp_error", "has an exp with a relative error of up to {}"),
    cause("approximate-tanh", "tanh_error", "has a tanh with a relative error of up to {}"),
];

/// The name of a finding as a cause, and the words that complete "the kernel ...".
pub fn describe_finding(finding: &Finding) -> (&'static str, String) {
    let value = finding.value.as_str().map_or_else(|| finding.value.to_string(), str::to_owned);
    let is_fp8 = serde_json::from_value(finding.value.clone()).is_ok_and(DType::is_fp8);
    let mut listed = ARITHMETIC_CAUSES.iter().filter(|cause| cause.key == finding.key);
    let cause = if is_fp8 { listed.next_back() } else { listed.next() };
    let cause = cause.expect("a test checks that every key is listed");
    (cause.name, cause.phrase.replace("{}", &value))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_key_of_a_precision_has_a_cause() {
        let schema = schemars::schema_for!(Precision);
        let keys = schema.get("properties").unwrap().as_object().unwrap().keys();
        let listed = BTreeSet::from_iter(ARITHMETIC_CAUSES.map(|cause| cause.key));
        assert_eq!(BTreeSet::from_iter(keys.map(String::as_str)), listed);
    }
}
