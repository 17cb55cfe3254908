//! The error of a sum in f32, for each way in which kernels add. Each function returns a share of
//! the size that its comment names. A new operation should pick from the first three.
//!
//! Two mechanisms recur. An f32 unit rounds to nearest, so the errors of n additions add up by
//! chance, to about sqrt(n) roundoffs. A tensor core rounds toward zero once for every 16 terms,
//! so its errors add up in line, to n / 16 roundoffs.

use crate::precision::U32;

/// A short sum, as a share of the terms' magnitudes. Every one of its roundings may go the same way.
pub fn worst_case(roundings: usize) -> f64 {
    U32 * roundings as f64
}

/// A sum of products on f32 units, as a share of the terms' magnitudes. Four roundoffs cover the
/// products and short sums, and the rest adds up by chance.
pub fn by_chance(terms: usize) -> f64 {
    U32 * (4.0 + 2.0 * (terms as f64).sqrt())
}

/// A dot product on f32 units or tensor cores, as a share of the result. Once one large term is in,
/// each other addition rounds at the size of the sum.
pub fn running(terms: usize) -> f64 {
    U32 * (2.0 * (terms as f64).sqrt() + terms as f64 / 16.0)
}

/// A sum of squares and the reciprocal of its root, as a share of that reciprocal. The root halves
/// the chance error of the sum. Twelve roundoffs cover the mean, `eps` and an approximate rsqrt.
pub fn root_of_squares(terms: usize) -> f64 {
    U32 * (12.0 + (terms as f64).sqrt())
}

/// The denominator of an online softmax, as a share of itself. It is rescaled once for each tile,
/// which has at least 16 keys, and its additions err by chance.
#[inline(always)]
pub fn softmax_denominator(keys: f64) -> f64 {
    U32 * (16.0 + keys / 16.0 + 2.0 * keys.sqrt())
}

/// The weighted values of an online softmax, as a share of the running sum. Tensor cores truncate
/// that sum as it grows, and it is rescaled once for each tile.
#[inline(always)]
pub fn softmax_numerator(keys: f64) -> f64 {
    U32 * (16.0 + keys / 4.0 + keys / 16.0)
}

/// A long matrix product, as a share of the running sum's size added up over all terms. The first
/// part is the truncation of tensor cores, and the second the chance error of f32 units.
pub fn along_product(terms: usize) -> f64 {
    U32 * (0.25 + 4.0 / (terms as f64).sqrt())
}
