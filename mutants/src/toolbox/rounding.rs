//! Other roundings, narrower sums and approximate functions.

use kernproof_reference::ops::attention::{Problem, Sequence};
use kernproof_reference::ops::gated_activation::{Activation, Params as Gating};
use kernproof_reference::{DType, Format};
use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, s};

#[derive(Clone, Copy)]
pub enum Direction {
    TowardZero,
    Upward,
    TiesAway,
}

/// A value of the format, so that a later rounding to nearest keeps it.
pub fn directed(format: Format, direction: Direction, x: f32) -> f32 {
    let size = f64::from(x.abs());
    let Some(nearest) = format.encode(size).filter(|_| size < format.largest()) else { return x };
    let below = nearest - u16::from(format.decode(nearest) > size);
    let (low, high) = (format.decode(below), format.decode(below + 1));
    let goes_up = match direction {
        Direction::TowardZero => false,
        Direction::Upward => x > 0.0 && size > low,
        Direction::TiesAway => size >= (low + high) / 2.0,
    };
    (if goes_up { high } else { low } as f32).copysign(x)
}

pub fn direct_all(dtype: DType, direction: Direction, values: &mut [f32]) {
    if let Some(format) = dtype.format() {
        values.iter_mut().for_each(|x| *x = directed(format, direction, *x));
    }
}

/// What a kernel stores: floats, indices or bytes.
pub trait Stored: Copy {
    fn directed(self, _: Format, _: Direction) -> Self {
        self
    }
}

impl Stored for i32 {}
impl Stored for u8 {}
impl Stored for f32 {
    fn directed(self, format: Format, direction: Direction) -> Self {
        directed(format, direction, self)
    }
}

pub fn stored<T: Stored>(dtype: DType, direction: Direction, values: &[T]) -> Vec<T> {
    values
        .iter()
        .map(|x| dtype.format().map_or(*x, |format| x.directed(format, direction)))
        .collect()
}

pub fn narrow(dtype: DType, x: f32) -> f32 {
    match dtype {
        DType::BF16 => half::bf16::from_f32(x).to_f32(),
        _ => dtype.round(x.into()) as f32,
    }
}

pub fn narrow_all<'a>(dtype: DType, values: impl IntoIterator<Item = &'a mut f32>) {
    values.into_iter().for_each(|x| *x = narrow(dtype, *x));
}

pub fn narrow_sum(dtype: DType, terms: impl IntoIterator<Item = f32>) -> f32 {
    terms.into_iter().fold(0.0, |sum, term| narrow(dtype, sum + term))
}

pub fn without_low_bits(bits: u32, x: f32) -> f32 {
    f32::from_bits(x.to_bits() >> bits << bits)
}

/// `sums += a b`, with `cut` applied to the sums after every `step` terms.
pub fn add_in_steps(
    a: &Array2<f32>,
    b: &Array2<f32>,
    sums: &mut Array2<f32>,
    step: usize,
    cut: impl Fn(f32) -> f32,
) {
    for first in (0..a.ncols()).step_by(step) {
        let terms = first..a.ncols().min(first + step);
        general_mat_mul(1.0, &a.slice(s![.., terms.clone()]), &b.slice(s![terms, ..]), 1.0, sums);
        sums.mapv_inplace(&cut);
    }
}

/// `sums += a b` as on tensor cores: exact over 16 terms, then rounded toward zero.
pub fn add_truncating(a: &Array2<f32>, b: &Array2<f32>, sums: &mut Array2<f32>) {
    let (a, b) = (a.mapv(f64::from), b.mapv(f64::from));
    for first in (0..a.ncols()).step_by(16) {
        let terms = first..a.ncols().min(first + 16);
        sums.zip_mut_with(
            &a.slice(s![.., terms.clone()]).dot(&b.slice(s![terms, ..])),
            |sum, step| {
                *sum = f64::from_bits((f64::from(*sum) + step).to_bits() >> 29 << 29) as f32;
            },
        );
    }
}

/// A cubic on each octave, with a relative error below 2^-13.
pub fn cubic_exp2(x: f32) -> f32 {
    let (whole, rest) = (x.floor(), x - x.floor());
    whole.exp2() * (1.0 + rest * (0.695_116_6 + rest * (0.227_645 + rest * 0.077_067)))
}

/// A fixed function of `x` with values all over [-1, 1], like the error of an approximation.
pub fn wobble(x: f32) -> f32 {
    (x.to_bits().wrapping_mul(0x9E37_79B1) >> 8) as f32 / (1 << 23) as f32 - 1.0
}

pub fn reversed<T>(items: impl IntoIterator<Item = T>) -> std::vec::IntoIter<T> {
    let mut items = Vec::from_iter(items);
    items.reverse();
    items.into_iter()
}

/// Rounds weights times their keys' descales, as a kernel does that leaves V unscaled.
pub fn with_descaled_weights(
    problem: &Problem,
    (sequence, kv_head, first_key): (&Sequence, usize, usize),
    weights: &mut [f32],
    round: impl FnOnce(&mut [f32]),
) {
    let Some(descale) = problem.descales[2].filter(|own| own.groups == Some(1)) else {
        return round(weights);
    };
    let keys = first_key..first_key + weights.len();
    let factors = keys.map(|key| descale.tensor.get(problem.kv_row(sequence, key, kv_head)) as f32);
    let factors = Vec::from_iter(factors.map(|factor| if factor == 0.0 { 1.0 } else { factor }));
    weights.iter_mut().zip(&factors).for_each(|(weight, factor)| *weight *= factor);
    round(weights);
    weights.iter_mut().zip(&factors).for_each(|(weight, factor)| *weight /= factor);
}

/// A gated activation that rounds each step to `dtype`, as eager PyTorch does.
pub fn gated_eagerly(
    settings: &Gating,
    dtype: DType,
    gate: f32,
    up: f32,
    activate: fn(&Gating, f32) -> f32,
) -> f32 {
    let round = |x: f32| narrow(dtype, x);
    let limit = settings.ceiling() as f32;
    let g = round(gate.min(limit));
    let activated = match settings.activation {
        Activation::Silu => g * round(1.0 / (1.0 + (-round(settings.alpha as f32 * g)).exp())),
        _ => activate(settings, g),
    };
    let y = round(activated) * round(round(up.clamp(-limit, limit)) + settings.up_offset as f32);
    // Unfused code would overflow here, and a fused quantizer need not.
    if round(y).is_finite() { round(y) } else { y }
}
