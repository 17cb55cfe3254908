//! Page planning for hybrid models: one page size for layers of several kinds, and one pool of them.

pub mod align;
mod audit;
pub mod layer;
pub mod pool;
#[cfg(test)]
mod tests;
mod tight;
pub mod unify;

use crate::Result;
use crate::error::refuse;
use crate::params::within;

/// No size reaches this.
const LIMIT: u64 = 1 << 63;

/// `what` names the result, should it be too large.
fn product(what: &str, factors: &[u64]) -> Result<u64> {
    match factors.iter().try_fold(1_u64, |product, factor| product.checked_mul(*factor)) {
        Some(product @ ..LIMIT) => Ok(product),
        _ => refuse!("{what} is {}, which reaches 2^63", joined(factors, " x ")),
    }
}

fn sum(what: &str, terms: impl IntoIterator<Item = u64>) -> Result<u64> {
    let total: u128 = terms.into_iter().map(u128::from).sum();
    if total >= LIMIT.into() {
        refuse!("{what} is {total}, which reaches 2^63");
    }
    Ok(total as u64)
}

fn round_up(what: &str, value: u64, unit: u64) -> Result<u64> {
    product(what, &[value.div_ceil(unit), unit])
}

fn lcm(what: &str, a: u64, b: u64) -> Result<u64> {
    product(what, &[a / num_integer::gcd(a, b), b])
}

fn joined(numbers: &[u64], separator: &str) -> String {
    numbers.iter().map(u64::to_string).collect::<Vec<_>>().join(separator)
}

/// A count that must not be zero.
fn positive(name: &str, value: u64) -> Result<u64> {
    within(name, value, 1..=LIMIT - 1)
}
