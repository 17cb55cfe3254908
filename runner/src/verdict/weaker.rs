//! Finds a weaker declared precision under which a failed result would pass.

use anyhow::Result;
use kernproof_reference::{DType, Precision, Scope};

use super::Evidence;

type Weakening = fn(&mut Precision, DType);

/// Mildest first, which settles ties. The second argument is the 16-bit type of the call.
const WEAKENINGS: [Weakening; 10] = [
    |precision, _| precision.partials = None,
    |precision, _| precision.dequantized = None,
    |precision, _| precision.intermediates = None,
    |precision, _| {
        precision.exp_error = precision.exp_error.filter(|e| *e > Precision::default().exp_error())
    },
    |precision, _| {
        precision.tanh_error =
            precision.tanh_error.filter(|e| *e > Precision::default().tanh_error())
    },
    |precision, _| precision.prescaled_q = true,
    |precision, narrow| precision.scores = Some(narrow),
    |precision, _| precision.exp_error = Some(precision.exp_error().max(1.0 / 1024.0)),
    |precision, narrow| precision.accumulator = Some(narrow),
    |precision, _| precision.p = Some(DType::E4M3),
];

/// Candidates are compared on so many tokens; only those that pass are confirmed on all.
const TRIAL_TOKENS: usize = 24;
const MOST_SUGGESTIONS: usize = 3;

/// The single weakenings that are enough, best fit first; else one set from which none can be
/// dropped. Different roundings can look alike, so there may be several.
pub fn passing_declarations(evidence: &Evidence, scope: &Scope) -> Result<Vec<Precision>> {
    let is_f16 = evidence.call.describe_outputs(evidence.before)?[0].dtype == DType::F16;
    let weakened = |weakenings: &[Weakening]| {
        let mut precision = scope.precision.clone();
        let narrow = if is_f16 { DType::F16 } else { DType::BF16 };
        weakenings.iter().for_each(|weaken| weaken(&mut precision, narrow));
        precision
    };
    // If the result passes, how much of the budget it uses: the more, the better the fit.
    let fit = |precision: &Precision, max_tokens: Option<usize>| -> Result<Option<f64>> {
        if *precision == scope.precision {
            return Ok(None);
        }
        let mut weaker = Scope::default();
        (weaker.precision, weaker.max_tokens) = (precision.clone(), max_tokens);
        let verdict = evidence.compare(&evidence.call.expect(evidence.before, &weaker)?)?;
        Ok(verdict
            .findings
            .is_empty()
            .then(|| verdict.outputs.iter().map(|m| m.rms_used).product()))
    };
    let few = Some(scope.max_tokens.map_or(TRIAL_TOKENS, |most| most.min(TRIAL_TOKENS)));

    // Most faults are gross, and this one trial rules them out.
    if fit(&weakened(&WEAKENINGS), few)?.is_none() {
        return Ok(Vec::new());
    }
    let mut singles = Vec::new();
    for precision in WEAKENINGS.map(|weakening| weakened(&[weakening])) {
        singles.extend(fit(&precision, few)?.map(|fit| (fit, precision)));
    }
    singles.sort_by(|a, b| b.0.total_cmp(&a.0));
    let mut confirmed = Vec::new();
    for (_, precision) in singles.into_iter().take(MOST_SUGGESTIONS) {
        confirmed.extend(fit(&precision, scope.max_tokens)?.map(|_| precision));
    }
    if !confirmed.is_empty() {
        return Ok(confirmed);
    }

    let mut needed = WEAKENINGS.to_vec();
    for at in (0..needed.len()).rev() {
        let fewer = [&needed[..at], &needed[at + 1..]].concat();
        if fit(&weakened(&fewer), few)?.is_some() {
            needed = fewer;
        }
    }
    let precision = weakened(&needed);
    Ok(Vec::from_iter(fit(&precision, scope.max_tokens)?.map(|_| precision)))
}
