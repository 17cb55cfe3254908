//! N:M by sorting each group; and the operation `nm_sparsify`.

use anyhow::Result;
use kernproof_reference::ops::nm_sparsify::{Mode, NmSparsify, Problem, Ties};
use kernproof_reference::{Inputs, Op, Params};

use super::{Implementation, Written};
use crate::strict_precision;

/// The indices of a group that do not stay.
pub fn losers(ranks: &[f32], n: usize, ties: Ties) -> Vec<usize> {
    let mut order: Vec<usize> = (0..ranks.len()).collect();
    // Adding zero makes -0 equal to 0. The sort is stable, so lower indices win ties.
    order.sort_by(|a, b| (ranks[*b] + 0.0).total_cmp(&(ranks[*a] + 0.0)));
    let mut losers = order.split_off(n.min(ranks.len()));
    losers.retain(|at| ties == Ties::LowestIndex || ranks[*at] < ranks[order[n - 1]]);
    losers
}

pub const NM_SPARSIFY: Implementation =
    Implementation { op: NmSparsify::NAME, run, precision: strict_precision };

fn run(params: &Params, inputs: &Inputs) -> Result<Vec<Written>> {
    let Problem { settings, x } = NmSparsify::problem(params, inputs)?;
    let (mut y, by_score) = (super::values(x), settings.mode == Mode::Score);
    for group in y.chunks_mut(x.view.width().max(1)).flat_map(|row| row.chunks_mut(settings.m)) {
        let ranks: Vec<f32> = group.iter().map(|x| if by_score { *x } else { x.abs() }).collect();
        for loser in losers(&ranks, settings.n, settings.ties) {
            group[loser] = if by_score { f32::NEG_INFINITY } else { 0.0 };
        }
    }
    Ok(vec![Written::whole("y", y)])
}
