//! One row of attention: which keys it sees, and how their scores are formed.

use std::ops::Range;

use super::{Align, Problem, Sequence};
use crate::Result;
use crate::error::require;

/// One query and head.
pub(super) struct Row {
    pub position: i64,
    pub visible: Range<usize>,
    /// The logit of the sink, or -inf if there is none.
    pub sink: f64,
    pub slope: f64,
    softcap: f64,
    /// By backward distance.
    rel_logits: Vec<f64>,
}

/// A final score, with the sizes of its parts.
pub(super) struct Score {
    pub value: f64,
    /// The scaled product, after the soft cap.
    pub product: f64,
    /// The magnitudes of the biases, summed.
    pub biases: f64,
}

impl Score {
    #[inline(always)]
    pub fn unbiased(product: f64) -> Self {
        Self { value: product, product, biases: 0.0 }
    }
}

impl Problem<'_> {
    pub(super) fn position(&self, sequence: &Sequence, token: usize) -> i64 {
        let index = (token - sequence.queries.start) as i64;
        match self.settings.causal_align {
            Align::BottomRight => index + sequence.keys as i64 - sequence.queries.len() as i64,
            Align::TopLeft => index,
        }
    }

    pub(super) fn visible(&self, sequence: &Sequence, token: usize) -> Range<usize> {
        let position = self.position(sequence, token);
        let keys = sequence.keys as i64;
        let limit = |window: i64| if window < 0 { i64::MAX / 2 } else { window.min(i64::MAX / 2) };
        let ahead = if self.settings.causal { 0 } else { limit(self.settings.window_right) };
        let start = (position - limit(self.settings.window_left)).clamp(0, keys);
        start as usize..(position + ahead + 1).clamp(start, keys) as usize
    }

    /// How many keys the queries see, in all.
    pub fn visible_pairs(&self) -> f64 {
        let rows = self.sequences.iter().flat_map(|of| of.queries.clone().map(move |at| (of, at)));
        rows.map(|(sequence, token)| self.visible(sequence, token).len() as f64).sum()
    }

    /// The factor between a product of stored values and a score.
    pub(super) fn product_scale(&self) -> f64 {
        self.scale * self.settings.q_scale * self.settings.k_scale
    }
}

impl Row {
    /// It sees every key, without a cap or a bias.
    pub fn unbiased(keys: usize, sink: f64) -> Self {
        Self {
            position: 0,
            visible: 0..keys,
            sink,
            slope: 0.0,
            softcap: 0.0,
            rel_logits: Vec::new(),
        }
    }

    pub fn new(problem: &Problem, sequence: &Sequence, token: usize, head: usize) -> Result<Self> {
        let row = token * problem.q_heads + head;
        let position = problem.position(sequence, token);
        let visible = problem.visible(sequence, token);

        let sink = problem.sinks.map_or(f64::NEG_INFINITY, |s| s.get(row % s.view.count()));
        require!(sink < f64::INFINITY, "`sinks` is {sink} for token {token}, head {head}");
        let slope = problem.alibi_slopes.map_or(0.0, |slopes| slopes.get(head));
        require!(slope.is_finite(), "`alibi_slopes`[{head}] is {slope}");

        let mut rel_logits = Vec::new();
        if let Some(tensor) = problem.rel_logits {
            let extent = tensor.view.width();
            let distance =
                |key: usize| (position - key as i64 + 1).clamp(0, extent as i64) as usize;
            rel_logits.resize(distance(visible.start), 0.0);
            tensor.read(row * extent, &mut rel_logits);
            for (at, &logit) in rel_logits.iter().enumerate().skip(distance(visible.end)) {
                require!(logit < f64::INFINITY, "`rel_logits`[{token}, {head}, {at}] is {logit}");
            }
        }
        Ok(Self { position, visible, sink, slope, softcap: problem.settings.softcap, rel_logits })
    }

    /// Each score is its product.
    pub fn is_unbiased(&self) -> bool {
        self.softcap == 0.0 && self.slope == 0.0 && self.rel_logits.is_empty()
    }

    /// The score of a visible key whose scaled product with the query is `x`.
    #[inline]
    pub fn score(&self, key: usize, x: f64) -> Score {
        let distance = self.position - key as i64;
        let product = if self.softcap > 0.0 { self.softcap * (x / self.softcap).tanh() } else { x };
        let alibi = self.slope * distance.abs() as f64;
        let relative = usize::try_from(distance).ok().and_then(|d| self.rel_logits.get(d));
        let relative = relative.copied().unwrap_or(0.0);
        Score { value: product - alibi + relative, product, biases: alibi.abs() + relative.abs() }
    }
}
