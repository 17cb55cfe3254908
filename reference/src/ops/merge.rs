//! `merge_attention_states`: joins results of `attention` over disjoint sets of keys.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::LseBase;
use crate::bind::{Binder, FLOAT, read_finite};
use crate::confusion::{LSE_BASE_2, LSE_BASE_E};
use crate::error::require;
use crate::expected::Budget;
use crate::operation::{parse_params, to_params};
use crate::precision::U32;
use crate::{
    DType, Element, Expected, Inputs, Operation, Output, Params, Precision, Result, Scope, Tensor,
};

const INPUTS: &[&str] = &["outs", "lses"];

pub(crate) const OPERATION: Operation = Operation {
    name: "merge_attention_states",
    inputs: INPUTS,
    outputs: &["out", "lse"],
    signature: |params, inputs| {
        let Problem { settings, outs, .. } = Problem::bind(params, inputs)?;
        let out = Output::float("out", outs.dtype(), &outs.shape()[1..]);
        Ok((to_params(&settings), vec![out, Output::lse(&outs.shape()[1..3])]))
    },
    expect: |params, inputs, scope| Problem::bind(params, inputs)?.expect(scope),
    confusions: &[LSE_BASE_2, LSE_BASE_E],
    ..Operation::with_settings::<Settings>()
};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// The base of the logarithm in `lses` and `lse`.
    pub lse_base: LseBase,
}

pub struct Problem<'a> {
    pub settings: Settings,
    pub outs: Tensor<'a>,
    pub lses: Tensor<'a>,
    pub parts: usize,
    pub tokens: usize,
    pub heads: usize,
    pub head_size: usize,
}

impl<'a> Problem<'a> {
    pub fn bind(params: &Params, inputs: &Inputs<'a>) -> Result<Self> {
        let mut binder = Binder::new(inputs, INPUTS)?;
        Ok(Self {
            settings: parse_params(params)?,
            outs: binder.required("outs", FLOAT, &["N", "T", "H", "Dv"])?,
            lses: binder.required("lses", &[DType::F32], &["N", "T", "H"])?,
            parts: binder.width("N")?,
            tokens: binder.size("T"),
            heads: binder.width("H")?,
            head_size: binder.width("Dv")?,
        })
    }

    fn expect(&self, scope: &Scope) -> Result<Vec<Expected>> {
        let tokens = scope.tokens(self.tokens);
        let mut out = Expected::per_head("out", &tokens, self.heads, self.head_size)?;
        let mut lse = Expected::per_head("lse", &tokens, self.heads, 1)?;
        let rows = lse.starts.clone();
        let results = out.flat_mut().chunks_mut(self.head_size).zip(lse.flat_mut());
        for (row, (out, lse)) in rows.into_iter().zip(results) {
            *lse = self.merge_row(row, &scope.precision, out)?;
        }
        Ok(vec![out, lse])
    }

    /// Fills `out` for one token and head, and returns its LSE.
    fn merge_row(&self, row: usize, precision: &Precision, out: &mut [Element]) -> Result<Element> {
        let ln_base = self.settings.lse_base.ln();
        let mut parts = Vec::new();
        for at in (0..self.parts).map(|part| part * self.tokens * self.heads + row) {
            let lse = self.lses.get(at) * ln_base;
            require!(!lse.is_nan(), "`lses`{:?} is NaN", self.lses.view.index_of(at));
            if lse.is_finite() {
                let mut values = vec![0.0; self.head_size];
                read_finite("outs", self.outs, at * self.head_size, &mut values)?;
                parts.push((lse, values));
            }
        }
        let Some(top) = parts.iter().map(|part| part.0).reduce(f64::max) else {
            return Ok(Element::exact(f64::NEG_INFINITY));
        };
        let total: f64 = parts.iter().map(|part| (part.0 - top).exp()).sum();
        let weights: Vec<f64> = parts.iter().map(|part| (part.0 - top).exp() / total).collect();

        // A kernel may merge two parts at a time, rounding the LSE and the output in between.
        let steps = parts.len() as f64;
        let weight_error =
            |lse: f64| precision.exp_error() + U32 * (2.0 + steps) * (2.0 + lse.abs());
        let partials = precision.partials.unwrap_or(self.outs.dtype());
        for (channel, element) in out.iter_mut().enumerate() {
            let terms = || parts.iter().zip(&weights).map(|(part, w)| (part.0, w, part.1[channel]));
            let value: f64 = terms().map(|(_, w, x)| w * x).sum();
            let lin: f64 = terms().map(|(_, w, x)| w * x.abs()).sum();
            let moved = terms().map(|(lse, w, x)| w * weight_error(lse) * (x - value).abs());
            let mut budget = Budget::systematic(moved.sum::<f64>() + U32 * (4.0 + steps) * lin);
            for _ in 2..parts.len() {
                budget = budget + Budget::kept_in(partials, lin);
            }
            *element = budget.finish(value, self.outs.dtype());
        }
        let lse_error = weight_error(top) + (steps - 1.0) * precision.exp_error();
        Ok(Budget::systematic(lse_error / ln_base).finish((top + total.ln()) / ln_base, DType::F32))
    }
}
