//! Probes of what the operands and the scores are rounded to.

use super::row::{Row, Vector, factors, product_scale};
use crate::DType;
use crate::probe::sums::{Column, Sum};
use crate::probe::{LARGE, NARROW_TYPES, Rig, binade, is_near};

/// Numbers between 1 and 2 with no short form. The roundings of the first three often cancel, but FP8
/// holds none of the others. One call has room for three.
const AWKWARD: [[f64; 3]; 2] = [[1.3371, 1.7183, 1.1414], [1.0237, 1.0551, 1.0863]];

#[derive(Clone, Copy)]
pub(super) enum Operand {
    Q,
    K,
}

/// What a kernel does to Q or K before it multiplies them.
pub(super) enum Treatment {
    Kept,
    /// It is multiplied by the scale, and rounded to its type again.
    Prescaled,
    RoundedTo(DType),
}

impl Row<'_> {
    /// Scores that share a large part and differ by 2^-bits of it weigh alike once they are rounded.
    /// Returns the steps between four such scores, as multiples of the true step.
    fn staircase(&mut self, rig: &mut Rig, bits: i32, shared: f64, rise: f64) -> Option<Vec<f64>> {
        let scale = product_scale(rig);
        // A product that is kept in f16 must not overflow.
        let most = if self.types.q == DType::F16 { 32768.0 } else { f64::INFINITY };
        let large = binade(2_f64.powi(bits) / scale).min(most).copysign(scale);
        let step = large / 2_f64.powi(bits) * rise;
        let (large_q, large_k) = factors(large / 4.0);
        let (step_q, step_k) = factors(step);
        let q = [vec![large_q; 4], vec![step_q]].concat();
        let key = |steps: f64| [vec![shared * large_k; 4], vec![steps * step_k]].concat();
        let gaps = self.gaps(rig, &q, &key(0.0), &[1.0, 2.0, 3.0].map(key))?;
        let steps = [gaps[0], gaps[1] - gaps[0], gaps[2] - gaps[1]];
        Some(steps.iter().map(|found| found / (step * scale)).collect())
    }

    /// The type that scores are kept in.
    pub(super) fn score_type(&mut self, rig: &mut Rig) -> Option<DType> {
        let is_even = |steps: &[f64]| steps.iter().all(|step| is_near(*step, 1.0, 0.4));
        if is_even(&self.staircase(rig, NARROW_TYPES[0].1, 1.0, 1.0)?) {
            return Some(DType::F32);
        }
        for &(dtype, bits) in NARROW_TYPES[..2].iter().rev() {
            if !self.staircase(rig, bits, 1.0, 1.0)?.iter().any(|step| step.abs() < 0.15) {
                continue;
            }
            // The same steps must show without the shared part. Steps that the type holds must show
            // beside it, which they do not if scores are clamped.
            let shows_alone = is_even(&self.staircase(rig, bits, 0.0, 1.0)?);
            let has_flat_step = self.staircase(rig, bits, 1.0, 8.0)?[0] < 0.25;
            return (shows_alone && !has_flat_step).then_some(dtype);
        }
        None
    }

    /// For each x, the score of the product 1 + (x - 1) - x, as a multiple of `gain`. It is zero unless
    /// the operand that holds those three numbers is rounded. The other holds only powers of two.
    fn residues(&mut self, rig: &mut Rig, of: Operand, xs: &[f64], gain: f64) -> Option<Vec<f64>> {
        let scale = product_scale(rig);
        let (large_q, large_k) = factors(gain / scale);
        let (q, keys): (Vector, Vec<Vector>) = match of {
            Operand::K => {
                let key = |x: &f64| [1.0, x - 1.0, -x].map(|part| part * large_k).into();
                (vec![large_q; 3], xs.iter().map(key).collect())
            }
            Operand::Q => {
                let parts = std::iter::once(1.0).chain(xs.iter().flat_map(|x| [x - 1.0, -x]));
                let key = |at: usize| [vec![large_k], vec![0.0; 2 * at], vec![large_k; 2]].concat();
                (parts.map(|part| part * large_q).collect(), (0..xs.len()).map(key).collect())
            }
        };
        let unit = large_q * large_k * scale / gain;
        Some(self.gaps(rig, &q, &[], &keys)?.iter().map(|gap| gap / unit).collect())
    }

    pub(super) fn treatment(&mut self, rig: &mut Rig, of: Operand) -> Option<Treatment> {
        let stored = match of {
            Operand::Q => self.types.q,
            Operand::K => self.types.k,
        };
        let gain = self.types.out.roundoff().recip().min(4096.0);
        // This gain can overflow an operand that is rounded to FP8, so no result is an answer too.
        let residues = AWKWARD
            .iter()
            .map(|xs| self.residues(rig, of, &xs.map(|x| stored.round(x)), 2.0 * gain))
            .collect::<Option<Vec<_>>>()
            .map(|all| all.concat());
        let stays_within = |most: f64| {
            residues.as_ref().is_some_and(|all| all.iter().all(|residue| residue.abs() <= most))
        };
        if stays_within(0.1) {
            return Some(Treatment::Kept);
        }
        for (dtype, bits) in NARROW_TYPES.into_iter().rev() {
            let x = 1.0 + 2_f64.powi(-bits);
            if stored.round(x) == x && dtype.roundoff() > self.types.out.roundoff() {
                // A type that rounds x to 1 leaves all of x - 1.
                let gain = 2_f64.powi(bits);
                if is_near(self.residues(rig, of, &[x], gain)?[0], 1.0, 0.3) {
                    return self.cancels(rig, of, gain)?.then_some(Treatment::RoundedTo(dtype));
                }
            }
        }
        // Three roundings of numbers that add up to at most 4 leave no more than this.
        (stays_within(16.0) && self.cancels(rig, of, 2.0 * gain)?).then_some(Treatment::Prescaled)
    }

    /// The control of `residues`: with x = 2, all three numbers are rounded alike.
    fn cancels(&mut self, rig: &mut Rig, of: Operand, gain: f64) -> Option<bool> {
        Some(self.residues(rig, of, &[2.0], gain)?[0].abs() < 0.1)
    }

    /// The coarsest type that V passes through. A narrow sum loses the last bit of a value in one order
    /// of two terms, but only a rounded V loses it in both.
    pub(super) fn value_type(&mut self, rig: &mut Rig) -> Option<DType> {
        (self.keys > 1).then_some(())?;
        let stored = self.types.v;
        let held = NARROW_TYPES.into_iter().map(|(dtype, bits)| (dtype, 2_f64.powi(-bits)));
        let held = Vec::from_iter(held.filter(|(_, bit)| stored.round(1.0 + bit) == 1.0 + bit));
        let both_orders = |(_, bit): &(DType, f64)| {
            let value = LARGE * (1.0 + bit);
            [vec![(0, value), (1, -LARGE)], vec![(0, -LARGE), (1, value)]]
        };
        let totals = self.totals(rig, &Vec::from_iter(held.iter().flat_map(both_orders)))?;
        let lost = held.iter().zip(totals.chunks(2)).filter(|(_, totals)| *totals == [0.0, 0.0]);
        Some(lost.map(|((dtype, _), _)| *dtype).next_back().unwrap_or(DType::F32))
    }

    /// The largest error in the differences of neighbouring FP8 values from 1 to 2. If the kernel rounds
    /// V after it has applied the scale, that is about the roundoff.
    pub(super) fn scaling_error(&mut self, rig: &mut Rig) -> Option<f64> {
        let step = 2.0 * self.types.v.roundoff();
        let pair = |at: usize| {
            let low = 1.0 + at as f64 * step;
            vec![(0, low + step), (1, -low)]
        };
        let columns: Vec<Column> = (0..step.recip() as usize).map(pair).collect();
        let totals = (self.keys > 1).then(|| self.totals(rig, &columns))??;
        Some(totals.iter().map(|total| (total - step).abs()).fold(0.0, f64::max))
    }
}
