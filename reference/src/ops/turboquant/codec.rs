//! The maths of one TurboQuant slot.

use crate::DType;
use crate::approx::sum_error;
use crate::format::power_of_two;
use crate::precision::U32;
use crate::turboquant::{Fields, Slot};

/// Two approximate divisions and a sum may move a value's position on the grid by this share.
const DIVISION_ERROR: f64 = 12.0 * U32;
/// What the order of f32 sums may do to a coordinate of a rotated unit vector.
const ROTATION_ERROR: f64 = power_of_two(-20);

/// Multiplies by the normalised Hadamard matrix, which is its own inverse.
pub(super) fn rotate(x: &mut [f64]) {
    let mut half = 1;
    while half < x.len() {
        for block in x.chunks_mut(2 * half) {
            let (low, high) = block.split_at_mut(half);
            low.iter_mut().zip(high).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
        }
        half *= 2;
    }
    let scale = (x.len() as f64).sqrt().recip();
    x.iter_mut().for_each(|x| *x *= scale);
}

pub(super) fn length(x: &[f64]) -> f64 {
    x.iter().map(|x| x * x).sum::<f64>().sqrt()
}

/// The codes and the norm of a codebook key. `lean` is 0, or ±1 for the ends of a kernel's error.
pub(super) fn quantize_key(centroids: &[f32], key: &[f64], lean: f64) -> (Vec<u8>, f64) {
    let norm = length(key);
    let summing = sum_error::running(key.len());
    let mut y: Vec<f64> = key.iter().map(|x| x / (norm + 1e-8)).collect();
    let shared = ROTATION_ERROR * length(&y);
    rotate(&mut y);
    let thresholds =
        Vec::from_iter(centroids.windows(2).map(|pair| f64::from((pair[0] + pair[1]) / 2.0)));
    let code = |y: f64| {
        thresholds
            .partition_point(|threshold| *threshold <= y + lean * (shared + summing * y.abs()))
            as u8
    };
    (
        y.into_iter().map(code).collect(),
        DType::F16.round(DType::F32.round(norm * (1.0 + lean * summing))),
    )
}

/// The codes, the step and the minimum of a value. Each operation is one of f32.
pub(super) fn quantize_value(bits: usize, value: &[f64], lean: f64) -> (Vec<u8>, f64, f64) {
    let (least, most) = value
        .iter()
        .fold((f32::INFINITY, f32::NEG_INFINITY), |(a, b), x| (a.min(*x as f32), b.max(*x as f32)));
    let top = ((1 << bits) - 1) as f32;
    let leaning = |x: f32| (f64::from(x) * (1.0 + lean * DIVISION_ERROR)) as f32;
    let step = ((most - least) / top).max(1e-8);
    let code = |x: &f64| (leaning((*x as f32 - least) / step) + 0.5).clamp(0.0, top) as u8;
    (
        value.iter().map(code).collect(),
        DType::F16.round(leaning(step).into()),
        DType::F16.round(least.into()),
    )
}

/// A codebook key before it is rotated back.
pub(super) fn rotated_key(centroids: &[f32], codes: &[u8], norm: f64, corrects: bool) -> Vec<f64> {
    let points: Vec<f64> = codes.iter().map(|code| centroids[usize::from(*code)].into()).collect();
    let factor = if corrects { norm / (length(&points).powi(2) + 1e-16).sqrt() } else { norm };
    points.into_iter().map(|x| x * factor).collect()
}

impl Slot {
    pub(super) fn quantize(&self, key: &[f64], value: &[f64], lean: f64) -> Fields {
        let (keys, norm) = match self.has_codebook() {
            true => quantize_key(&self.centroids, key, lean),
            false => (key.iter().map(|x| self.key_format.encode(*x)).collect(), 0.0),
        };
        let (values, scale, minimum) = quantize_value(self.preset.bits().1, value, lean);
        Fields { keys, norm, values, scale, minimum }
    }

    /// An FP8 key, or a codebook key in the rotated basis.
    pub(super) fn stored_key(&self, fields: &Fields) -> Vec<f64> {
        match self.has_codebook() {
            true => rotated_key(&self.centroids, &fields.keys, fields.norm, self.norm_correction),
            false => fields.keys.iter().map(|byte| self.key_format.decode(*byte)).collect(),
        }
    }

    /// Writes a slot, but for its spare byte.
    pub fn encode(&self, key: &[f64], value: &[f64], bytes: &mut [u8]) {
        self.pack(&self.quantize(key, value, 0.0), bytes);
    }

    /// What a key and a value come back as, before any rounding.
    pub fn round_trip(&self, key: &[f64], value: &[f64]) -> [Vec<f64>; 2] {
        let fields = self.quantize(key, value, 0.0);
        let mut key = self.stored_key(&fields);
        if self.has_codebook() {
            rotate(&mut key);
        }
        [key, fields.value().collect()]
    }
}

impl Fields {
    pub(super) fn value(&self) -> impl Iterator<Item = f64> {
        self.values
            .iter()
            .map(|code| DType::F32.round(f64::from(*code) * self.scale + self.minimum))
    }
}
