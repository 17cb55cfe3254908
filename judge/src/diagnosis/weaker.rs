//! Finds weaker declared precisions under which a failed result would pass.

use kernproof_reference::{DType, Precision, Result, Scope};

use super::Cause;
use crate::Evidence;

const MOST_CAUSES: usize = 3;

/// A name, and the change. The second argument is the 16-bit type of the call.
type Weakening = (&'static str, fn(&mut Precision, DType));

/// Mildest first, which settles ties.
const WEAKENINGS: [Weakening; 11] = [
    ("rounded-partials", |precision, _| precision.partials = None),
    ("rounded-dequantized", |precision, _| precision.dequantized = None),
    ("rounded-intermediates", |precision, _| precision.intermediates = None),
    ("approximate-exp", |precision, _| {
        precision.exp_error = at_least_default(precision, Precision::exp_error)
    }),
    ("approximate-tanh", |precision, _| {
        precision.tanh_error = at_least_default(precision, Precision::tanh_error)
    }),
    ("prescaled-q", |precision, _| precision.prescaled_q = true),
    ("fp8-not-promoted", |precision, _| precision.fast_accumulation = true),
    ("scores-in-16-bits", |precision, narrow| precision.scores = Some(narrow)),
    ("coarse-exp", |precision, _| {
        precision.exp_error = Some(precision.exp_error().max(1.0 / 1024.0))
    }),
    ("accumulator-in-16-bits", |precision, narrow| precision.accumulator = Some(narrow)),
    ("p-in-fp8", |precision, _| precision.p = Some(DType::E4M3)),
];

fn at_least_default(precision: &Precision, error: fn(&Precision) -> f64) -> Option<f64> {
    Some(error(precision)).filter(|declared| *declared > error(&Precision::default()))
}

/// The single weakenings that are enough, best fit first; else one set from which none can be dropped.
pub fn causes(evidence: &Evidence, trial: &Scope, scope: &Scope) -> Result<Vec<Cause>> {
    let is_f16 = evidence.outputs[0].dtype == DType::F16;
    let weakened = |weakenings: &[Weakening]| {
        let (mut precision, narrow) =
            (scope.precision.clone(), if is_f16 { DType::F16 } else { DType::BF16 });
        weakenings.iter().for_each(|(_, weaken)| weaken(&mut precision, narrow));
        precision
    };
    // If the result passes, how much of the budgets it uses: the more, the better the fit.
    let fit = |weakenings: &[Weakening], within: &Scope| -> Result<Option<f64>> {
        let mut weaker = within.clone();
        weaker.precision = weakened(weakenings);
        if weaker.precision == scope.precision {
            return Ok(None);
        }
        let verdict = evidence.compare(&evidence.expect(&weaker)?);
        // A declaration that leaves most codes open would pass nearly anything.
        let is_telling =
            verdict.outputs.iter().all(|measure| 2 * measure.widened <= measure.elements);
        Ok((is_telling && verdict.findings.is_empty())
            .then(|| verdict.outputs.iter().map(|m| m.rms_used).product()))
    };
    let confirmed = |weakenings: &[Weakening]| -> Result<Option<Cause>> {
        let names: Vec<&str> = weakenings.iter().map(|weakening| weakening.0).collect();
        let precision = weakened(weakenings);
        let explanation = format!(
            "it would pass if the kernel declared the precision {}",
            serde_json::json!(precision)
        );
        Ok(fit(weakenings, scope)?.map(|_| Cause {
            name: names.join("+"),
            explanation,
            passes_with: Some(precision),
        }))
    };

    // Most faults are gross, and this one trial rules them out.
    if fit(&WEAKENINGS, trial)?.is_none() {
        return Ok(Vec::new());
    }
    let mut singles = Vec::new();
    for weakening in WEAKENINGS {
        singles.extend(fit(&[weakening], trial)?.map(|fit| (fit, weakening)));
    }
    singles.sort_by(|a, b| b.0.total_cmp(&a.0));
    let singles =
        singles.into_iter().filter_map(|(_, weakening)| confirmed(&[weakening]).transpose());
    let singles: Vec<Cause> = singles.take(MOST_CAUSES).collect::<Result<_>>()?;
    if !singles.is_empty() {
        return Ok(singles);
    }

    let mut needed = WEAKENINGS.to_vec();
    for at in (0..needed.len()).rev() {
        let fewer = [&needed[..at], &needed[at + 1..]].concat();
        if fit(&fewer, trial)?.is_some() {
            needed = fewer;
        }
    }
    // Many weakenings together could hide a real fault, and explain nothing.
    Ok(if needed.len() <= 2 { Vec::from_iter(confirmed(&needed)?) } else { Vec::new() })
}
