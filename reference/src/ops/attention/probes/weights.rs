//! Probes of the softmax: what P is rounded to, and how exact exp and tanh are.

use std::f64::consts::LN_2;

use super::row::{Key, Row, with_scores};
use crate::DType;
use crate::probe::{Rig, declarable, is_near, shortened};

/// The types of P, finest first. Each rounds a weight that is this far below 1 up to 1. The type
/// before it does not, even if the weights are normalised first.
const LOST_GAPS: [(DType, f64); 4] =
    [(DType::F16, 1.2e-4), (DType::BF16, 1.4e-3), (DType::E4M3, 0.02), (DType::E5M2, 0.05)];
/// The number of scores at which exp is sampled within one power of two.
const EXP_SAMPLES: usize = 14;
/// The number of steps in which tanh is followed from 0 to 1.
const TANH_STEPS: usize = 8;

/// What a kernel does to P before it meets V.
#[derive(Clone, Copy)]
pub(super) struct WeightRounding {
    pub dtype: DType,
    pub is_toward_zero: bool,
}

impl Row<'_> {
    /// How far the weight of a key that scores `gap` below the top lies below 1.
    fn shortfall(&mut self, rig: &mut Rig, gap: f64, is_top_first: bool) -> Option<f64> {
        let (q, keys, _) = with_scores(rig, &[-gap]);
        let lower = &keys[0];
        Some(match is_top_first {
            true => 1.0 - self.weights(rig, &q, &[], &[(lower.clone(), 1.0)])?[0],
            false => self.weights(rig, &q, lower, &[(Vec::new(), 1.0)])?[0] - 1.0,
        })
    }

    /// Whether both orders of the two keys give a shortfall that `is_match` accepts. A narrow sum
    /// changes only one of the two.
    fn falls_short(
        &mut self,
        rig: &mut Rig,
        gap: f64,
        is_match: impl Fn(f64) -> bool,
    ) -> Option<bool> {
        Some(
            is_match(self.shortfall(rig, gap, true)?) && is_match(self.shortfall(rig, gap, false)?),
        )
    }

    pub(super) fn weight_rounding(&mut self, rig: &mut Rig) -> Option<WeightRounding> {
        // A kernel that ignored the scores would lose every gap.
        is_near(self.shortfall(rig, 1.0, true)?, 1.0 - (-1.0_f64).exp(), 0.15).then_some(())?;
        let mut found = WeightRounding { dtype: DType::F32, is_toward_zero: false };
        for (dtype, gap) in LOST_GAPS {
            if !self.falls_short(rig, gap, |shortfall| shortfall.abs() < 0.2 * gap)? {
                break;
            }
            found.dtype = dtype;
        }
        let out = self.types.out;
        if found.dtype == DType::F32 && out.size() == 2 {
            // Rounding toward zero turns any small gap into one whole step.
            let step = out.roundoff();
            let is_step = |shortfall: f64| is_near(shortfall, step, 0.1);
            if self.falls_short(rig, step / 8.0, is_step)?
                && self.falls_short(rig, step / 3.0, is_step)?
            {
                found = WeightRounding { dtype: out, is_toward_zero: true };
            }
        }
        Some(found)
    }

    /// Whether a weight just below the least normal value of `p` is lost, while one just above is kept.
    pub(super) fn flushes_weights(&mut self, rig: &mut Rig, p: DType) -> Option<bool> {
        let edge = p.least_normal().ln();
        let mut share_kept = |score: f64| {
            let (q, keys, scores) = with_scores(rig, &[score]);
            Some(self.weights(rig, &q, &[], &[(keys[0].clone(), 0.0)])?[0] / scores[0].exp())
        };
        Some(
            share_kept(edge - LN_2 / 2.0)? == 0.0
                && is_near(share_kept(edge + LN_2 / 2.0)?, 1.0, 0.3),
        )
    }

    /// Whether a subnormal f16 value is lost, while a normal one is kept.
    pub(super) fn flushes_values(&mut self, rig: &mut Rig) -> Option<bool> {
        let least = DType::F16.least_normal();
        let key = Key { at: 0, k: Vec::new(), v: vec![0.75 * least, 1.5 * least] };
        let out = (self.channels > 1).then(|| self.attend(rig, &[], &[key]))??;
        Some(out[0] == 0.0 && is_near(out[1], 1.5 * least, 0.1))
    }

    /// The relative error of exp, as far as it shows beside the rounding of P to `p`. It is 0 if none
    /// does. `None` if the error grows with the score, as that of a wrong scale does.
    pub(super) fn exp_error(&mut self, rig: &mut Rig, p: DType, sum: DType) -> Option<f64> {
        let mut samples = Vec::new();
        for octaves in [0.0, 6.0] {
            let score = |at: usize| -LN_2 * (octaves + (at as f64 + 0.7) / EXP_SAMPLES as f64);
            let (q, keys, scores) = with_scores(rig, &Vec::from_iter((0..EXP_SAMPLES).map(score)));
            let exact = Vec::from_iter(scores.iter().map(|score| score.exp()));
            let guessed = keys.into_iter().zip(exact.iter().map(|weight| shortened(*weight)));
            let found = self.weights(rig, &q, &[], &Vec::from_iter(guessed))?;
            samples.extend(found.into_iter().zip(exact));
        }

        // Weights that are values of `p` were not normalised first, so their rounding is known.
        let is_known = samples.iter().all(|(w, _)| (p.round(*w) - w).abs() < p.half_ulp(*w) / 2.0);
        // The guess leaves an eighth of the weight, which passes through the output's type twice.
        let reading = self.types.out.roundoff() / 2.0 + 2.0 * sum.roundoff();
        let excess = |&(found, exact): &(f64, f64)| match is_known && p != DType::F32 {
            true => ((p.round(found) - exact).abs() - p.half_ulp(found)) / exact,
            false => (found / exact - 1.0).abs() - 4.0 * p.roundoff() - reading,
        };
        let largest = samples.iter().map(excess).fold(0.0, f64::max);

        let errors = Vec::from_iter(samples.iter().map(|(found, exact)| found / exact - 1.0));
        let (near, far) = errors.split_at(EXP_SAMPLES);
        let drift = (mean(far) - mean(near)).abs();
        let is_periodic = drift <= 0.75 * (scatter(near) + scatter(far)) / 2.0 + reading / 4.0;
        is_periodic.then_some(largest)
    }

    /// The relative error of tanh, as far as it shows beside the rounding of P. It is 0 if none does.
    /// `None` if it is the same everywhere, as that of a wrong cap is.
    pub(super) fn tanh_error(&mut self, rig: &mut Rig, cap: f64, p: DType) -> Option<f64> {
        // Only differences of scores show, so they are added up from 0.
        let input = |step: usize| cap * (step as f64 / TANH_STEPS as f64).atanh().min(8.0);
        let (q, keys, inputs) = with_scores(rig, &Vec::from_iter((0..=TANH_STEPS).map(input)));
        let noise = 2.0 * (p.roundoff() + self.types.out.roundoff());
        let (mut score, mut largest) = (0.0, 0.0_f64);
        let mut errors = Vec::new();
        for step in 1..=TANH_STEPS {
            score -= self.gaps(rig, &q, &keys[step], &keys[step - 1..step])?[0];
            let exact = cap * (inputs[step] / cap).tanh();
            errors.push(score / exact - 1.0);
            largest = largest.max(((score - exact).abs() - noise * (step as f64).sqrt()) / exact);
        }
        let varies = largest == 0.0 || scatter(&errors) > mean(&errors).abs() / 4.0;
        (score.is_finite() && varies).then_some(largest)
    }
}

/// Notes the error of a function. One that no declaration allows is left to fail as a fault.
pub(super) fn note_function(rig: &mut Rig, key: &'static str, error: Option<f64>, default: f64) {
    let declared = |error: f64| if error <= default { Some(default) } else { declarable(error) };
    if let Some(value) = error.and_then(declared) {
        rig.measured.note(key, value, default);
    }
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// The standard deviation.
fn scatter(values: &[f64]) -> f64 {
    let centre = mean(values);
    mean(&Vec::from_iter(values.iter().map(|x| (x - centre).powi(2)))).sqrt()
}
