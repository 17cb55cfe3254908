//! Rows of padding, which may hold anything. `docs/library.md` says which rows those are.

use std::collections::{BTreeMap, BTreeSet};

use kernproof_reference::{Expected, Output, Rule, Scope, Tensor};
use ndarray::Axis;
use rayon::prelude::*;

use crate::array::{Array, Arrays};
use crate::{Evidence, Result, rule};

/// Of the tokens with NaN that the scope leaves out, at most this number are computed after all.
const SPOT_CHECKS: usize = 256;

/// The tokens that are not judged.
pub(crate) type Padding = BTreeSet<usize>;

impl Evidence<'_> {
    /// What the reference expects of the tokens that are no padding. With `is_masked`, a token in
    /// which no head has anything to sum joins the padding.
    pub(crate) fn expect_beside_padding(
        &mut self,
        scope: &mut Scope,
        is_masked: bool,
    ) -> Result<Vec<Expected>> {
        let mut expected = self.expect(scope)?;
        let main = self.outputs[0].clone();
        let is_empty = |expected: &Expected| match is_masked {
            true => empty_tokens(&main, expected),
            false => Padding::new(),
        };
        let got = self.fitting(&main).filter(|_| scope.max_tokens.is_some());
        if let Some(got) = got.filter(|_| rule::forbids_nan(&main, &expected[0])) {
            let mut with_nan = nan_counts(got);
            with_nan.retain(|token, _| !self.padding.contains(token));
            let mut alone = scope.clone();
            alone.max_tokens = Some(0);
            // Padding comes in runs, so the ends of each run stand for it.
            let has_nan = |token: usize| with_nan.contains_key(&token);
            let is_end = |token: &usize| !has_nan(token.wrapping_sub(1)) || !has_nan(token + 1);
            let ends = Vec::from_iter(with_nan.keys().copied().filter(is_end));
            for &token in ends.iter().step_by(ends.len().div_ceil(SPOT_CHECKS).max(1)) {
                alone.focus = Some(token);
                if is_empty(&self.expect(&alone)?[0]).is_empty() {
                    scope.focus = Some(token);
                    expected = self.expect(scope)?;
                    with_nan.clear();
                    break;
                }
            }
            self.padding.extend(with_nan.into_keys());
        }
        self.padding.extend(is_empty(&expected[0]));
        Ok(self.without_padding(expected))
    }

    pub(crate) fn without_padding(&self, mut all: Vec<Expected>) -> Vec<Expected> {
        for (output, expected) in self.outputs.iter().zip(&mut all) {
            let Some(padding) = self.padding_of(output) else { continue };
            let size = token_size(&output.shape);
            let spans = 0..expected.starts.len();
            let is_kept = |span: &usize| !padding.contains(&(expected.starts[*span] / size));
            let kept = Vec::from_iter(spans.clone().filter(is_kept));
            if let Rule::Budget { independent, .. } = &mut expected.rule {
                *independent *= kept.len() as f64 / spans.len().max(1) as f64;
            }
            expected.starts = kept.iter().map(|span| expected.starts[*span]).collect();
            let elements = expected.elements.select(Axis(0), &kept);
            expected.elements = elements.as_standard_layout().into_owned();
        }
        all
    }

    /// The padding, if there is any and this output has a row for each token.
    pub(crate) fn padding_of(&self, output: &Output) -> Option<&Padding> {
        let has_tokens = output.shape.len() > 1 && output.shape[0] == self.outputs[0].shape[0];
        (!self.padding.is_empty() && has_tokens && !output.in_place).then_some(&self.padding)
    }
}

/// The number of elements in one token.
pub(crate) fn token_size(shape: &[usize]) -> usize {
    shape.iter().skip(1).product::<usize>().max(1)
}

/// An element that is a sum of nothing has no sigma.
fn empty_tokens(output: &Output, expected: &Expected) -> Padding {
    let size = token_size(&output.shape);
    let (mut empty, mut live) = (Padding::new(), Padding::new());
    for (start, elements) in expected.starts.iter().zip(expected.elements.rows()) {
        let is_live = elements.iter().any(|element| element.sigma > 0.0);
        if is_live { &mut live } else { &mut empty }.insert(start / size);
    }
    &empty - &live
}

/// The number of NaNs in each token that has any.
fn nan_counts(tensor: Tensor) -> BTreeMap<usize, usize> {
    let (width, size) = (tensor.view.width(), token_size(tensor.shape()));
    let rows = (0..tensor.view.rows()).into_par_iter().with_min_len(64);
    let counts = rows.map(|row| (row, tensor.row(row).iter().filter(|x| x.is_nan()).count()));
    let mut by_token = BTreeMap::new();
    for (row, count) in Vec::from_par_iter(counts.filter(|(_, count)| *count > 0)) {
        *by_token.entry(row * width / size).or_default() += count;
    }
    by_token
}

/// The tokens that hold nothing but NaN.
pub(crate) fn nan_tokens(tensor: Tensor) -> Padding {
    let counts = nan_counts(tensor).into_iter();
    counts.filter(|(_, count)| *count == token_size(tensor.shape())).map(|one| one.0).collect()
}

/// The arrays with `filler` in the place of each NaN, but for those that are written in place.
pub(crate) fn filled<'a>(
    arrays: &'a Arrays,
    outputs: &[Output],
    filler: f64,
) -> Result<Arrays<'a>> {
    let fill = |(name, array): (&&'a str, &'a Array)| {
        let tensor = array.tensor()?;
        let in_place = outputs.iter().any(|output| output.in_place && output.name == *name);
        if in_place || !tensor.dtype().is_float() || nan_counts(tensor).is_empty() {
            return Ok((*name, array.borrowed()));
        }
        let mut bytes = tensor.to_bytes();
        let rows = bytes.par_chunks_mut(tensor.view.width() * tensor.dtype().size());
        rows.enumerate().for_each(|(row, bytes)| {
            let mut values = tensor.row(row);
            values.iter_mut().filter(|x| x.is_nan()).for_each(|x| *x = filler);
            tensor.dtype().encode(&values, bytes);
        });
        Ok((*name, Array::owning(tensor.dtype(), tensor.shape(), bytes)))
    };
    arrays.iter().map(fill).collect()
}

/// Whether two results of the reference have the same values, each for a single right answer.
pub(crate) fn agree(first: &[Expected], second: &[Expected]) -> bool {
    first.iter().zip(second).all(|(a, b)| {
        let mut pairs = a.elements.iter().zip(&b.elements);
        a.rule != Rule::Invariant
            && a.starts == b.starts
            && pairs.all(|(a, b)| a.value == b.value || (a.value.is_nan() && b.value.is_nan()))
    })
}
