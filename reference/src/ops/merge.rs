//! `merge_attention_states`: joins results of `attention` over disjoint sets of keys.
//!
//! ```text
//! lse = ln Σ exp(lses[n])
//! out = Σ exp(lses[n] - lse) · outs[n]
//! ```
//!
//! A part whose LSE is infinite saw no key, and is left out. `last_out` and `last_lse` are one more
//! part, in tensors with strides of their own.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::LseBase;
use crate::approx::{Approx, Budget, sum_error};
use crate::bind::{Binder, FLOAT, finite_row};
use crate::confusion::{LSE_BASE_2, LSE_BASE_E};
use crate::error::require;
use crate::probe::Probe;
use crate::{
    Addition, Approximation, Confusion, DType, Element, Expected, Op, Output, Precision, Result,
    Scope, Tensor, Work,
};

pub struct MergeAttentionStates;

impl Op for MergeAttentionStates {
    const NAME: &str = "merge_attention_states";
    const INPUTS: &[&str] = &["outs", "lses", "last_out", "last_lse"];
    const OUTPUTS: &[&str] = &["out", "lse"];
    const ADDITIONS: &[Addition] = &[Addition::of_inputs("last_apart", &["last_out", "last_lse"])];
    const CONFUSIONS: &[Confusion] = &[LSE_BASE_2, LSE_BASE_E];
    const APPROXIMATIONS: &[Approximation] = &[];
    const PROBE: Option<Probe> = None;

    type Params = Params;
    type Problem<'a> = Problem<'a>;

    fn expect(problem: &Problem, scope: &Scope) -> Result<Vec<Expected>> {
        let tokens = scope.tokens(problem.tokens);
        let mut out = Expected::per_head("out", &tokens, problem.heads, problem.head_size)?;
        let mut lse = Expected::per_head("lse", &tokens, problem.heads, 1)?;
        let rows = lse.starts.clone();
        let results = out.flat_mut().chunks_mut(problem.head_size).zip(lse.flat_mut());
        for (row, (out, lse)) in rows.into_iter().zip(results) {
            *lse = problem.merge_row(row, &scope.precision, out)?;
        }
        Ok(vec![out, lse])
    }

    fn outputs(problem: &Problem) -> Vec<Output> {
        let shape = problem.outs.shape();
        vec![Output::float("out", problem.outs.dtype(), &shape[1..]), Output::lse(&shape[1..3])]
    }

    fn work(_: &Problem) -> Work {
        Work::MEMORY_ONLY
    }

    fn bind<'a>(settings: Params, binder: &mut Binder<'a, '_>) -> Result<Problem<'a>> {
        let outs = binder.required("outs", FLOAT, &["N", "T", "H", "Dv"])?;
        let lses = binder.required("lses", &[DType::F32], &["N", "T", "H"])?;
        let mut last = None;
        if binder.get("last_out").or(binder.get("last_lse")).is_some() {
            last = Some([
                binder.required("last_out", &[outs.dtype()], &["T", "H", "Dv"])?,
                binder.required("last_lse", &[DType::F32], &["T", "H"])?,
            ]);
        }
        Ok(Problem {
            settings,
            outs,
            lses,
            last,
            parts: binder.width("N")? + usize::from(last.is_some()),
            tokens: binder.size("T"),
            heads: binder.width("H")?,
            head_size: binder.width("Dv")?,
        })
    }

    fn params(problem: &Problem) -> Params {
        problem.settings.clone()
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    /// The base of the logarithm in `lses` and `lse`.
    pub lse_base: LseBase,
}

pub struct Problem<'a> {
    pub settings: Params,
    pub outs: Tensor<'a>,
    pub lses: Tensor<'a>,
    /// `last_out` and `last_lse`.
    pub last: Option<[Tensor<'a>; 2]>,
    /// The number of parts, the last one included.
    pub parts: usize,
    pub tokens: usize,
    pub heads: usize,
    pub head_size: usize,
}

/// One part's result for a token and head.
struct Part {
    /// In base e.
    lse: f64,
    out: Vec<f64>,
}

impl<'a> Problem<'a> {
    /// The tensors of outputs and of LSEs that hold a row, and its number in them. `row` counts
    /// through all parts.
    pub fn locate(&self, row: usize) -> ([Tensor<'a>; 2], usize) {
        match (self.last, row.checked_sub(self.lses.view.count())) {
            (Some(last), Some(own)) => (last, own),
            _ => ([self.outs, self.lses], row),
        }
    }

    /// Fills `out` for one token and head, and returns its LSE.
    fn merge_row(&self, row: usize, precision: &Precision, out: &mut [Element]) -> Result<Element> {
        let parts = self.parts_with_keys(row)?;
        let Some(top) = parts.iter().map(|part| part.lse).reduce(f64::max) else {
            return Ok(Element::exact(f64::NEG_INFINITY));
        };
        let errors = MergeErrors::new(parts.len(), self.outs.dtype(), precision);

        let weight = |part: &Part| {
            Approx::new(part.lse - top, errors.exponent(part.lse)).exp(errors.exp_error)
        };
        let weights = Vec::from_iter(parts.iter().map(weight));
        let total: f64 = weights.iter().map(|weight| weight.value).sum();
        let weights = Vec::from_iter(weights.into_iter().map(|weight| weight * total.recip()));
        for (channel, element) in out.iter_mut().enumerate() {
            let terms =
                weights.iter().zip(&parts).map(|(weight, part)| (*weight, part.out[channel]));
            let mean = Approx::weighted_mean(terms.clone());
            *element = Approx::new(mean.value, errors.out(mean, terms)).finish(self.outs.dtype());
        }
        let lse = Approx::new(top + total.ln(), errors.lse(top));
        Ok((lse * self.settings.lse_base.ln().recip()).finish(DType::F32))
    }

    fn parts_with_keys(&self, row: usize) -> Result<Vec<Part>> {
        let mut parts = Vec::new();
        for part in 0..self.parts {
            let ([outs, lses], at) = self.locate(part * self.tokens * self.heads + row);
            let is_last = self.last.is_some() && part + 1 == self.parts;
            let [out_name, lse_name] =
                if is_last { ["last_out", "last_lse"] } else { ["outs", "lses"] };
            let lse = lses.get(at) * self.settings.lse_base.ln();
            require!(!lse.is_nan(), "`{lse_name}`{:?} is NaN", lses.view.index_of(at));
            if lse.is_finite() {
                parts.push(Part { lse, out: finite_row(out_name, outs, at)? });
            }
        }
        Ok(parts)
    }
}

/// The budget terms. A kernel may merge two parts at a time, and round its results in between.
struct MergeErrors {
    parts: usize,
    exp_error: f64,
    partials: DType,
}

impl MergeErrors {
    fn new(parts: usize, output: DType, precision: &Precision) -> Self {
        Self {
            parts,
            exp_error: precision.exp_error(),
            partials: precision.partials.unwrap_or(output),
        }
    }

    /// The exponent of a part's weight passes through the running LSE of every step.
    fn exponent(&self, lse: f64) -> Budget {
        Budget::systematic(sum_error::worst_case(2 + self.parts) * (2.0 + lse.abs()))
    }

    /// The weights, the additions, and the rounding after each step but the last.
    fn out(&self, mean: Approx, terms: impl Iterator<Item = (Approx, f64)>) -> Budget {
        let size: f64 = terms.map(|(weight, x)| weight.value * x.abs()).sum();
        let summed = Budget::systematic(mean.bound + sum_error::worst_case(4 + self.parts) * size);
        (2..self.parts).fold(summed, |budget, _| budget + Budget::kept_in(self.partials, size))
    }

    /// Each part costs one exponential.
    fn lse(&self, top: f64) -> Budget {
        Budget::systematic(self.exponent(top).bound + self.parts as f64 * self.exp_error)
    }
}
