//! Finds a weaker declared precision under which a failed result would pass.

use anyhow::Result;
use kernproof_reference::{DType, Precision, Scope};

use super::Evidence;

type Weakening = fn(&mut Precision, DType);

/// Mildest first. The second argument is the 16-bit type of the call.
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
    |precision, _| precision.exp_error = Some(precision.exp_error().max(1.0 / 256.0)),
    |precision, narrow| precision.accumulator = Some(narrow),
    |precision, _| precision.p = Some(DType::E4M3),
];

/// One weakening if that is enough, else a set from which none can be dropped.
pub fn passing_declaration(evidence: &Evidence, scope: &Scope) -> Result<Option<Precision>> {
    let is_f16 = evidence.call.describe_outputs(evidence.before)?[0].dtype == DType::F16;
    let narrow = if is_f16 { DType::F16 } else { DType::BF16 };
    let passing = |weakenings: &[Weakening]| -> Result<Option<Precision>> {
        let mut weaker = scope.clone();
        weakenings.iter().for_each(|weaken| weaken(&mut weaker.precision, narrow));
        let passes = weaker.precision != scope.precision
            && evidence
                .compare(&evidence.call.expect(evidence.before, &weaker)?)?
                .findings
                .is_empty();
        Ok(passes.then_some(weaker.precision))
    };

    // Most faults are gross, and this one trial rules them out.
    let Some(mut found) = passing(&WEAKENINGS)? else { return Ok(None) };
    for weakening in WEAKENINGS {
        if let Some(precision) = passing(&[weakening])? {
            return Ok(Some(precision));
        }
    }
    let mut needed = WEAKENINGS.to_vec();
    for at in (0..needed.len()).rev() {
        let fewer = [&needed[..at], &needed[at + 1..]].concat();
        if let Some(precision) = passing(&fewer)? {
            (found, needed) = (precision, fewer);
        }
    }
    Ok(Some(found))
}
