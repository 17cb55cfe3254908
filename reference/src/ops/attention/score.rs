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
    /// What `mask` adds to each visible key. It is empty without a mask.
    mask: Vec<f64>,
    is_mask_capped: bool,
    /// The mask gives each key that it leaves the lowest number of its type. Kernels differ on such a row.
    pub is_padding: bool,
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
        let mut start = position - limit(self.settings.window_left);
        let mut end = position + limit(self.settings.window_right) + 1;
        if self.settings.causal {
            let spans = || sequence.spans.iter().filter(|span| span.contains(&position));
            end = end.min(spans().map(|span| span.end).fold(position + 1, i64::max));
            if self.spans_lift_window {
                start = spans().map(|span| span.start).fold(start, i64::min);
            }
        }
        if let size @ 1.. = self.settings.chunk_size as i64 {
            let first = position.div_euclid(size) * size;
            (start, end) = (start.max(first), end.min(first + size));
        }
        let start = start.clamp(0, keys);
        start as usize..end.clamp(start, keys) as usize
    }

    /// How many keys the queries see, in all. With a mask for each head, it is the mean over the heads.
    pub fn visible_pairs(&self) -> f64 {
        let seen = |(sequence, token): (&Sequence, usize)| {
            let keys = self.visible(sequence, token);
            let Some(mask) = &self.mask else { return keys.len() as f64 };
            let heads = (0..self.q_heads).step_by(mask.readers);
            let biases =
                heads.flat_map(|head| mask.biases(sequence, (token, head), keys.clone())).flatten();
            let count = biases.filter(|bias| *bias > mask.lowest).count();
            (count * mask.readers) as f64 / self.q_heads as f64
        };
        let rows = self.sequences.iter().flat_map(|of| of.queries.clone().map(move |at| (of, at)));
        rows.map(seen).sum()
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
            mask: Vec::new(),
            is_mask_capped: false,
            is_padding: false,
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
        let softcap = problem.settings.softcap;
        let mut row =
            Self { position, visible, slope, softcap, rel_logits, ..Self::unbiased(0, sink) };
        if let Some(mask) = &problem.mask {
            row.mask = mask.biases(sequence, (token, head), row.visible.clone())?;
            row.is_mask_capped = mask.is_capped;
            row.is_padding = row.mask.iter().copied().reduce(f64::max) == Some(mask.lowest);
        }
        Ok(row)
    }

    /// Each score is its product.
    pub fn is_unbiased(&self) -> bool {
        self.softcap == 0.0 && self.slope == 0.0 && self.rel_logits.is_empty() && !self.has_mask()
    }

    pub fn has_mask(&self) -> bool {
        !self.mask.is_empty()
    }

    /// The score of a visible key whose scaled product with the query is `x`.
    #[inline]
    pub fn score(&self, key: usize, x: f64) -> Score {
        let distance = self.position - key as i64;
        let masked = if self.has_mask() { self.mask[key - self.visible.start] } else { 0.0 };
        let (x, masked) = if self.is_mask_capped { (x + masked, 0.0) } else { (x, masked) };
        let product = if self.softcap > 0.0 { self.softcap * (x / self.softcap).tanh() } else { x };
        let alibi = self.slope * distance.abs() as f64;
        let relative = usize::try_from(distance).ok().and_then(|d| self.rel_logits.get(d));
        let relative = relative.copied().unwrap_or(0.0);
        let biases = alibi.abs() + relative.abs() + masked.abs();
        Score { value: product - alibi + relative + masked, product, biases }
    }
}
