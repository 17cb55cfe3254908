//! How much of a call the reference computes, and for which kernel.

use std::collections::BTreeSet;

use crate::error::require;
use crate::{Precision, Result};

/// What the reference is asked for.
///
/// ```
/// use kernproof_reference::{DType, Scope};
///
/// // Judge a kernel that keeps P in FP8, on at most 64 tokens of each call.
/// let mut scope = Scope::default();
/// scope.precision.p = Some(DType::E4M3);
/// scope.max_tokens = Some(64);
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Scope {
    /// What the kernel declares about its arithmetic. The budgets follow from it.
    pub precision: Precision,
    /// Compute at most this many tokens, spread over the call. Exact outputs are always whole.
    pub max_tokens: Option<usize>,
    /// A token that is computed in any case; with `max_tokens` 0, the only one.
    #[doc(hidden)]
    pub focus: Option<usize>,
    /// The inputs were made so that no coarse rounding changes a value. No declaration then widens the
    /// budget of a required output by more than a few 16-bit roundings.
    #[doc(hidden)]
    pub is_tight: bool,
}

impl Scope {
    /// The tokens to compute: the first, the last, and one from each stretch between them.
    pub(crate) fn tokens(&self, total: usize) -> Vec<usize> {
        let count =
            self.max_tokens.map_or(total, |most| if most == 1 { 2 } else { most }).min(total);
        let pick = |stretch: usize| {
            let start = stretch * total / count;
            let end = (stretch + 1) * total / count;
            match stretch {
                _ if stretch + 1 == count => total - 1,
                // An odd step walks through every position within a tile.
                _ => start + stretch * 37 % (end - start),
            }
        };
        let focus = self.focus.filter(|token| *token < total);
        (0..count).map(pick).chain(focus).collect::<BTreeSet<_>>().into_iter().collect()
    }
}

/// Refuses a call that would keep the reference busy for hours.
pub fn require_affordable(multiply_adds: f64) -> Result<()> {
    const LIMIT_LOG2: i32 = 42;
    require!(
        multiply_adds <= 2_f64.powi(LIMIT_LOG2),
        "the call takes {multiply_adds:.1e} multiply-adds, past the limit of 2^{LIMIT_LOG2}"
    );
    Ok(())
}
