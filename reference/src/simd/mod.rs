//! Loops in the widest vectors that this CPU has, whatever the program was compiled for.

mod prefetch;
mod product;
mod store;

use std::ops::Add;

use bytemuck::{Pod, cast_slice};
use ndarray::{ArrayRef2, ArrayView2, ArrayViewMut2};

pub(crate) use prefetch::Prefetcher;
pub(crate) use product::{Panels, transpose};
pub(crate) use store::Store;

/// Partial results of a reduction. Their number is fixed, so every CPU adds in the same order.
const LANES: usize = 16;
const CACHE_LINE_BYTES: usize = 64;

/// Compiles a closure for each instruction set. That reaches only the code that is inlined into it.
macro_rules! vectorized {
    ($body:expr) => {
        $crate::simd::dispatch(
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use vectorized;

/// The bound makes a closure `FnOnce` alone. Any other is called through a shim that is not inlined.
#[inline(always)]
pub(crate) fn dispatch<R>(body: impl FnOnce() -> R) -> R {
    pulp::Arch::new().dispatch(body)
}

#[inline(always)]
pub(crate) fn rows<T>(matrix: ArrayView2<'_, T>) -> impl Iterator<Item = &[T]> {
    matrix.into_outer_iter().map(|row| row.to_slice().expect("rows are contiguous"))
}

#[inline(always)]
pub(crate) fn rows_mut<T>(matrix: ArrayViewMut2<'_, T>) -> impl Iterator<Item = &mut [T]> {
    matrix.into_outer_iter_mut().map(|row| row.into_slice().expect("rows are contiguous"))
}

#[inline(always)]
pub(crate) fn row_of<T>(matrix: &ArrayRef2<T>, at: usize) -> &[T] {
    matrix.row(at).to_slice().expect("rows are contiguous")
}

/// Brings rows into the cache. A loop that only loads waits for many lines at once.
pub(crate) fn preload<'a, T: Pod>(rows: impl Iterator<Item = &'a [T]>) {
    let mut seen = 0;
    for row in rows {
        cast_slice::<T, u8>(row).iter().step_by(CACHE_LINE_BYTES).for_each(|byte| seen ^= byte);
    }
    std::hint::black_box(seen);
}

/// Σ term(a, b)
#[inline(always)]
pub(crate) fn sum<A: Copy, B: Copy, T>(a: &[A], b: &[B], term: impl Fn(A, B) -> T) -> T
where
    T: Copy + Default + Add<Output = T>,
{
    let length = a.len().min(b.len());
    let (a, a_rest) = a[..length].as_chunks::<LANES>();
    let (b, b_rest) = b[..length].as_chunks::<LANES>();
    let mut lanes = [T::default(); LANES];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..LANES {
            lanes[lane] = lanes[lane] + term(a[lane], b[lane]);
        }
    }
    let rest = a_rest.iter().zip(b_rest).fold(T::default(), |rest, (a, b)| rest + term(*a, *b));
    joined(lanes, |a, b| a + b) + rest
}

/// The largest of `least` and size(x). NaN is passed over.
#[inline(always)]
pub(crate) fn largest<T: Copy + PartialOrd>(values: &[T], least: T, size: impl Fn(T) -> T) -> T {
    let (values, rest) = values.as_chunks::<LANES>();
    let mut lanes = [least; LANES];
    for values in values {
        lanes = std::array::from_fn(|lane| higher(lanes[lane], size(values[lane])));
    }
    let mut top = joined(lanes, higher);
    for x in rest {
        top = higher(top, size(*x));
    }
    top
}

/// `a` if `b` is NaN. Unlike `max`, it is one instruction.
#[inline(always)]
pub(crate) fn higher<T: PartialOrd>(a: T, b: T) -> T {
    if b > a { b } else { a }
}

#[inline(always)]
fn joined<T: Copy>(lanes: [T; LANES], join: impl Fn(T, T) -> T) -> T {
    // Without this barrier, the compiler fits the vectors of the loop before to the pairs here.
    let lanes = std::hint::black_box(lanes);
    let eight: [T; 8] = std::array::from_fn(|lane| join(lanes[lane], lanes[lane + 8]));
    let four: [T; 4] = std::array::from_fn(|lane| join(eight[lane], eight[lane + 4]));
    join(join(four[0], four[2]), join(four[1], four[3]))
}

/// Whether multiply-adds round once here. Only on CPUs older than AVX2 do they not.
pub(crate) fn fuses() -> bool {
    !matches!(pulp::Arch::new(), pulp::Arch::Scalar)
}

/// e^x for |x| up to 700, within two steps of f64. It has no branch, so a loop over it is vectorized.
#[inline(always)]
pub(crate) fn exp<const FUSED: bool>(x: f64) -> f64 {
    // Adding this rounds to an integer, and leaves it in the low bits.
    const ROUNDER: f64 = (3_u64 << 51) as f64;
    // ln 2 in two parts, of which the first is short enough that its multiples are exact.
    const LN_2_HIGH: f64 = f64::from_bits(std::f64::consts::LN_2.to_bits() & !0xFFFF_FFFF);
    const LN_2_LOW: f64 = 4.749_325_039_031_672_6e-7;
    const TAYLOR: [f64; 14] = {
        let mut terms = [1.0; 14];
        let mut n = 2;
        while n < terms.len() {
            terms[n] = terms[n - 1] / n as f64;
            n += 1;
        }
        terms
    };
    let mul_add = |a: f64, b: f64, c: f64| if FUSED { a.mul_add(b, c) } else { a * b + c };
    let shifted = mul_add(x, std::f64::consts::LOG2_E, ROUNDER);
    let octaves = shifted - ROUNDER;
    let r = mul_add(octaves, -LN_2_LOW, mul_add(octaves, -LN_2_HIGH, x));
    // A tree of terms has shorter waits than Horner's chain.
    let r2 = r * r;
    let r4 = (r * r) * (r * r);
    let two = |n: usize| mul_add(r, TAYLOR[n + 1], TAYLOR[n]);
    let four = |n: usize| mul_add(r2, two(n + 2), two(n));
    let near_one = 1.0 + mul_add(r2, mul_add(r4, mul_add(r4, four(10), four(6)), four(2)), r);
    f64::from_bits(near_one.to_bits().wrapping_add(shifted.to_bits() << 52))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_within_two_steps() {
        for exp in [exp::<true>, exp::<false>] {
            assert_eq!(exp(0.0), 1.0);
            for x in (-70_000..=70_000).map(|at| f64::from(at) / 100.003) {
                assert!(exp(x).to_bits().abs_diff(libm::exp(x).to_bits()) <= 2, "{x}");
            }
        }
    }

    #[test]
    fn reductions_reach_every_element() {
        for length in 0..3 * LANES {
            let values = Vec::from_iter((1..=length).map(|x| x as f64));
            assert_eq!(sum(&values, &values, |a, b| a + b), (length * (length + 1)) as f64);
            for place in 0..length {
                let mut values = vec![f64::NAN; length];
                values[place] = -3.0;
                assert_eq!(largest(&values, 1.0, f64::abs), 3.0);
            }
        }
    }
}
