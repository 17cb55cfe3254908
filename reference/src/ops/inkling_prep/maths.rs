//! Values and budgets of `inkling_qkv_prep`.
//!
//! A model may round after the convolution, after the normalisation, after its weight and before
//! τ; the budget has one term for each, at the declared precision of `intermediates`.

use rayon::prelude::*;

use super::{Convolved, InklingQkvPrep, Problem};
use crate::approx::{Approx, Budget, sum_error};
use crate::bind::{finite_row, finite_values, read_finite};
use crate::ops::norm::rms_norm;
use crate::precision::U32;
use crate::scope::require_affordable;
use crate::{DType, Error, Expected, Op, Output, Result, Scope};

pub(super) fn expect(problem: &Problem, scope: &Scope) -> Result<Vec<Expected>> {
    let tokens = scope.tokens(problem.tokens);
    let per_token = problem.q_heads as f64 * problem.rank as f64 * problem.extent as f64
        + 2.0 * problem.k.weight.view.count() as f64;
    require_affordable(tokens.len() as f64 * per_token)?;

    let q_norm = finite_values("q_norm_weight", problem.q_norm_weight)?;
    let k_norm = finite_values("k_norm_weight", problem.k_norm_weight)?;
    let k_taps = finite_values("k_conv_weight", problem.k.weight)?;
    let v_taps = finite_values("v_conv_weight", problem.v.weight)?;
    let rel_proj = finite_values("rel_proj", problem.rel_proj)?;
    let column = |at: usize| rel_proj[at..].iter().step_by(problem.extent).copied();
    let rel_columns = Vec::from_iter((0..problem.extent).flat_map(column));

    let compute = |output: &Output| {
        let heads = output.shape[1];
        let width = output.shape[2];
        let kept = scope.precision.intermediates.unwrap_or(output.dtype);
        let mut expected = Expected::per_head(output.name, &tokens, heads, width)?;
        expected.flat_mut().par_chunks_mut(width).enumerate().try_for_each(|(row, elements)| {
            let head = Head { problem, token: tokens[row / heads], head: row % heads, kept };
            let values = match output.name {
                "q" => head.times_tau(head.normalise("q", head.raw_q()?, &q_norm)?),
                "k" => head.normalise("k", head.convolve(problem.k, &k_taps)?, &k_norm)?,
                "v" => head.convolve(problem.v, &v_taps)?,
                _ => head.times_tau(head.project(&rel_columns)?),
            };
            for (element, value) in elements.iter_mut().zip(values) {
                *element = value.finish(output.dtype);
            }
            Ok(())
        })?;
        Ok(expected)
    };
    InklingQkvPrep::outputs(problem).iter().map(compute).collect()
}

/// One head of one token. Each step adds the rounding of its operand, not of its result.
struct Head<'a> {
    problem: &'a Problem<'a>,
    token: usize,
    head: usize,
    kept: DType,
}

impl Head<'_> {
    fn convolve(&self, side: Convolved, weights: &[f64]) -> Result<Vec<Approx>> {
        let Problem { head_size, taps, .. } = *self.problem;
        let window = (0..taps).map(|tap| self.earlier(side, taps - 1 - tap));
        let window = window.collect::<Result<Vec<_>>>()?;
        let channel = |dim: usize| {
            let weights = &weights[(self.head * head_size + dim) * taps..][..taps];
            let terms = weights.iter().zip(&window).map(|(weight, x)| (*weight, x[dim]));
            let residual = (1.0, window[taps - 1][dim]);
            let y = Approx::dot(terms.clone().chain([residual]), sum_error::worst_case(taps + 1));
            // The convolution may be rounded before the residual is added.
            y.with_error(Budget::kept_in(self.kept, terms.map(|(weight, x)| weight * x).sum()))
        };
        Ok((0..head_size).map(channel).collect())
    }

    fn normalise(&self, name: &str, x: Vec<Approx>, weights: &[f64]) -> Result<Vec<Approx>> {
        let Self { token, head, .. } = self;
        rms_norm(x, weights, self.problem.settings.eps, self.kept).ok_or_else(|| {
            Error::new(format!("`{name}`[{token}, {head}] is all zero and `eps` is 0"))
        })
    }

    /// `columns` holds the columns of `rel_proj`, one after the other.
    fn project(&self, columns: &[f64]) -> Result<Vec<Approx>> {
        let Problem { r, q_heads, rank, .. } = *self.problem;
        let r = finite_row("r", r, self.token * q_heads + self.head)?;
        let summing = sum_error::by_chance(rank);
        let logit =
            |column: &[f64]| Approx::dot(r.iter().copied().zip(column.iter().copied()), summing);
        Ok(columns.chunks_exact(rank).map(logit).collect())
    }

    fn times_tau(&self, x: Vec<Approx>) -> Vec<Approx> {
        let settings = &self.problem.settings;
        let Some(floor) = settings.log_scaling_n_floor else { return x };
        let (sequence, index) = self.place();
        let length = (self.problem.start_pos[sequence] + index + 1) as f64;
        let growth = settings.log_scaling_alpha * libm::log((length / floor).max(1.0));
        let tau = 1.0 + growth;

        // A kernel forms τ in f32, with a logarithm of a few ulps.
        let tau_error = 8.0 * U32 * (1.0 + settings.log_scaling_alpha.abs() + growth.abs());
        // Multiplying by exactly 1 leaves the earlier rounding as the only one.
        let operand = |x: Approx| if growth == 0.0 { x } else { x.kept_in(self.kept) };
        let scaled = |x: Approx| {
            (operand(x) * tau).with_error(Budget::systematic(tau_error * x.value.abs()))
        };
        x.into_iter().map(scaled).collect()
    }

    /// The sequence, and the token's index within it.
    fn place(&self) -> (usize, usize) {
        let sequence = self.problem.sequence_of(self.token);
        (sequence, self.token - self.problem.sequences[sequence].start)
    }

    fn raw_q(&self) -> Result<Vec<Approx>> {
        let q = finite_row("q", self.problem.q, self.token * self.problem.q_heads + self.head)?;
        Ok(q.into_iter().map(Approx::exact).collect())
    }

    /// The raw values `back` positions before this token.
    fn earlier(&self, side: Convolved, back: usize) -> Result<Vec<f64>> {
        let Problem { kv_heads, head_size, taps, .. } = *self.problem;
        let (sequence, index) = self.place();
        let start = |row: usize| (row * kv_heads + self.head) * head_size;
        let mut x = vec![0.0; head_size];
        if back <= index {
            read_finite(side.name, side.raw, start(self.token - back), &mut x)?;
        } else if let Some(state) = side.state
            && back <= self.problem.start_pos[sequence] + index
        {
            let row = (sequence + 1) * (taps - 1) - (back - index);
            read_finite(&format!("{}_conv_state", side.name), state, start(row), &mut x)?;
        }
        Ok(x)
    }
}
