//! Measures the arithmetic of an attention kernel. `docs/probes.md` describes each probe.

mod dense;
mod row;
mod scores;
mod weights;

use serde_json::json;

pub(super) use dense::probe;
pub(crate) use row::{Row, SCORE_CHANNELS, Storage, Types};

use crate::probe::sums::{Sum, is_unpromoted, measure_rounding, sum_types};
use crate::probe::{Rig, binade};
use crate::{DType, Params, Precision};
use row::{factor, product_scale};
use scores::{Operand, Treatment};
use weights::note_function;

/// A sink this far below zero takes no weight from the live keys.
pub(crate) const NO_SINK: f64 = -128.0;

/// Runs every probe on one row. `lossless` turns the operation's approximations off, and the row
/// has its keys only with the changes in `needed`.
pub(crate) fn measure(mut row: Row, rig: &mut Rig, lossless: Params, needed: Params) -> Option<()> {
    // A soft cap, a scale of 0 or a quantizer would hide most roundings. A kernel that cannot do
    // without them is probed with them, and the controls then decide what can be measured.
    let original_cap = rig.param("softcap").and_then(serde_json::Value::as_f64).unwrap_or(0.0);
    let has_v_scale = binade(factor(rig, "v_scale")) != factor(rig, "v_scale").abs();
    let mut simple = lossless;
    simple.extend(needed.clone());
    simple.extend(["q_scale", "k_scale", "v_scale"].map(|name| (name.to_owned(), json!(1.0))));
    simple.insert("softcap".into(), json!(0.0));
    if !(1.0 / 64.0..=4.0).contains(&factor(rig, "scale").abs()) {
        simple.insert("scale".into(), json!(0.09));
    }
    rig.change_params(&simple);
    if check_controls(&mut row, rig).is_none() {
        simple = needed.clone();
        rig.change_params(&simple);
        product_scale(rig).is_normal().then(|| check_controls(&mut row, rig))??;
    }

    let scores = row.score_type(rig);
    scores.inspect(|dtype| rig.measured.note("scores", *dtype, DType::F32));
    measure_operands(&mut row, rig);
    let sum = measure_sums(&mut row, rig).unwrap_or(DType::F32);
    let p = measure_weights(&mut row, rig);

    // These roundings, and FP8 weights, put a weight further off than exp and tanh do.
    let hiding = ["scores", "prescaled_q", "q", "dequantized", "round_toward_zero"];
    let found = rig.measured.undeclared(&Precision::default());
    let is_hidden = scores.is_none() || found.iter().any(|one| hiding.contains(&one.key));
    let fine_p = p.filter(|p| !p.is_fp8() && !is_hidden);
    let exp_error = fine_p.and_then(|p| row.exp_error(rig, p, sum));
    note_function(rig, "exp_error", exp_error, Precision::default().exp_error());
    if let Some(p) = fine_p.filter(|_| original_cap > 0.0 && exp_error.is_some()) {
        let mut capped = simple.clone();
        capped.insert("softcap".into(), json!(original_cap.clamp(32.0, 64.0)));
        rig.change_params(if simple == needed { &simple } else { &capped });
        let error = row.tanh_error(rig, factor(rig, "softcap"), p);
        note_function(rig, "tanh_error", error, Precision::default().tanh_error());
    }
    if has_v_scale && row.types.v.is_fp8() && sum == DType::F32 {
        simple.remove("v_scale");
        rig.change_params(&simple);
        measure_scaled_values(&mut row, rig)?;
    }
    Some(())
}

/// The first and the last key, with equal scores, each give half of their value.
fn check_controls(row: &mut Row, rig: &mut Rig) -> Option<()> {
    let last = row.keys - 1;
    for total in row.totals(rig, &[vec![(0, 1.0)], vec![(last, 1.0)]])? {
        rig.control(total, 1.0);
    }
    Some(())
}

fn measure_operands(row: &mut Row, rig: &mut Rig) {
    let out = row.types.out;
    if let Some(dtype) = row.value_type(rig) {
        rig.measured.note("dequantized", dtype, out);
    }
    // An operand with a scale of its own may be rounded by default, and would look prescaled.
    let scales = ["q_scale", "k_scale"].map(|name| factor(rig, name));
    if scales.iter().any(|scale| binade(*scale) != scale.abs()) {
        return;
    }
    for (operand, key, default) in
        [(Operand::Q, "q", row.types.q), (Operand::K, "dequantized", out)]
    {
        let Some(treatment) = row.treatment(rig, operand) else { continue };
        let dtype = if let Treatment::RoundedTo(dtype) = treatment { dtype } else { DType::F32 };
        rig.measured.note(key, dtype, default);
        rig.measured.note("prescaled_q", matches!(treatment, Treatment::Prescaled), false);
    }
}

/// Returns the type of the accumulator.
fn measure_sums(row: &mut Row, rig: &mut Rig) -> Option<DType> {
    let Types { q, out, .. } = row.types;
    measure_rounding(row, rig, out);
    let types = sum_types(row, rig)?;
    rig.measured.note("accumulator", types.accumulator, DType::F32);
    rig.measured.note("partials", types.partials, out);
    if q.is_fp8() && types.accumulator == DType::F32 {
        is_unpromoted(row, rig)
            .inspect(|is_fast| rig.measured.note("fast_accumulation", *is_fast, false));
    }
    Some(types.accumulator)
}

/// Returns the type of P.
fn measure_weights(row: &mut Row, rig: &mut Rig) -> Option<DType> {
    if row.types.v == DType::F16 {
        row.flushes_values(rig).inspect(|does| rig.measured.note("flush_subnormals", *does, false));
    }
    let rounding = row.weight_rounding(rig)?;
    rig.measured.note("p", rounding.dtype, row.types.q);
    rig.measured.note("round_toward_zero", rounding.is_toward_zero, false);
    // The subnormals of bf16 and f32 are too small to matter.
    if rounding.dtype == DType::F16 || rounding.dtype.is_fp8() {
        let flushes = row.flushes_weights(rig, rounding.dtype);
        flushes.inspect(|does| rig.measured.note("flush_subnormals", *does, false));
    }
    Some(rounding.dtype)
}

/// What an FP8 V is rounded to once it has its scale.
fn measure_scaled_values(row: &mut Row, rig: &mut Rig) -> Option<()> {
    let out = row.types.out;
    let error = row.scaling_error(rig)?;
    // The difference is a quarter at most, and is itself rounded. Each of its terms is below 2.
    let dtype = match error <= out.roundoff() / 2.0 {
        true => DType::F32,
        false => [DType::F16, DType::BF16].into_iter().find(|t| error <= 4.5 * t.roundoff())?,
    };
    rig.measured.note("dequantized", dtype, out);
    Some(())
}
