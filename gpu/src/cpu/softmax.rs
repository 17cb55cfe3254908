//! Online softmax in f32 and base 2.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use kernproof_reference::DType;

#[derive(Clone, Copy)]
pub struct Softmax {
    pub top: f32,
    pub sum: f32,
}

pub fn largest(scores: &[f32]) -> f32 {
    scores.iter().fold(f32::NEG_INFINITY, |top, x| x.max(top))
}

impl Softmax {
    pub const EMPTY: Self = Self { top: f32::NEG_INFINITY, sum: 0.0 };

    /// Turns scores into weights, rescaling `out` if the maximum rises.
    pub fn absorb(&mut self, scores: &mut [f32], out: &mut [f32]) {
        let top = largest(scores).max(self.top);
        if top == f32::NEG_INFINITY {
            return scores.fill(0.0);
        }
        // Like a GPU's exp, this flushes subnormal results; they would also be slow.
        let weight = |score: f32| if score - top < -126.0 { 0.0 } else { (score - top).exp2() };
        if top > self.top {
            let shrink = weight(self.top);
            out.iter_mut().for_each(|x| *x *= shrink);
            *self = Self { top, sum: self.sum * shrink };
        }
        scores.iter_mut().for_each(|x| *x = weight(*x));
        self.sum += scores.iter().sum::<f32>();
    }
}

pub fn round(dtype: DType, weights: &mut [f32]) {
    match dtype {
        DType::BF16 => weights.iter_mut().for_each(|x| *x = bf16::from_f32(*x).to_f32()),
        DType::F16 => {
            for weights in weights.chunks_mut(64) {
                let narrow = &mut [f16::ZERO; 64][..weights.len()];
                narrow.convert_from_f32_slice(weights);
                narrow.convert_to_f32_slice(weights);
            }
        }
        _ => {}
    }
}
