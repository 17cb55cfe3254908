//! Attention one row at a time in f32, with each rounding or fault behind a named quirk.

use anyhow::Result;
use kernproof_reference::call::Call;
use kernproof_reference::ops::attention::{Align, Attention, PQdq, Problem, Sequence};
use kernproof_reference::{DType, Memory, Op, Tensor};
use rayon::prelude::*;

use super::{Model, lossy};

/// Vectors by KV head and key.
type Heads = Vec<Vec<Vec<f32>>>;

struct Kernel<'a> {
    model: &'a Model,
    problem: &'a Problem<'a>,
    sequence: &'a Sequence,
    q_amax: f64,
    k: Heads,
    v: Heads,
}

pub fn run(model: &Model, call: &Call, memory: &mut Memory) -> Result<()> {
    let problem = &Attention::problem(&call.params, &call.inputs(memory)?)?;
    let (heads, settings) = (problem.q_heads, &problem.settings);
    let q_amax =
        settings.q_amax.unwrap_or(problem.q.to_vec().iter().fold(0.0, |top, x| x.abs().max(top)));
    let mut rows: Vec<(Vec<f32>, f32)> = Vec::new();
    for sequence in &problem.sequences {
        let side = |tensor: Tensor, scale: f64| {
            let key = |head, key| {
                real(model, problem, tensor, problem.kv_row(sequence, key, head), scale)
            };
            let scale_all = |head| (0..sequence.keys).map(|at| key(head, at)).collect();
            (0..problem.kv_heads).map(scale_all).collect()
        };
        let (mut k, mut v): (Heads, Heads) =
            (side(problem.k, settings.k_scale), side(problem.v, settings.v_scale));
        k.iter_mut().flatten().for_each(|key| {
            lossy::quantize_row(key, settings.k_qdq, settings.k_amax, problem.k.dtype())
        });
        v.iter_mut().for_each(|head| lossy::quantize_values(model, problem, head));
        let kernel = Kernel { model, problem, sequence, q_amax, k, v };
        let indices = sequence.queries.start * heads..sequence.queries.end * heads;
        rows.par_extend(indices.into_par_iter().map(|row| kernel.row(row / heads, row % heads)));
    }
    if model.has("one-nan") {
        let middle = rows.len() / 2;
        rows[middle].0[3] = f32::NAN;
    }
    memory.write_rows(call.output("out")?, rows.len(), |row, into| {
        into.copy_from_slice(&rows[row].0);
        row
    });
    memory.write_rows(call.output("lse")?, rows.len() / heads, |token, into: &mut [f32]| {
        into.iter_mut().zip(&rows[token * heads..]).for_each(|(lse, row)| *lse = row.1);
        token
    });
    Ok(())
}

fn round(dtype: DType, x: f32) -> f32 {
    dtype.round(x.into()) as f32
}

fn real(model: &Model, problem: &Problem, tensor: Tensor, row: usize, scale: f64) -> Vec<f32> {
    let mut values = vec![0.0; tensor.view.width()];
    tensor.read_f32(row * values.len(), &mut values);
    values.iter_mut().for_each(|x| *x *= scale as f32);
    if model.has("dequantize") {
        values.iter_mut().for_each(|x| *x = round(problem.out_type(), *x));
    }
    values
}

/// A fixed function of `x` with values spread over [-1, 1], like the error of an approximation.
fn wobble(x: f32) -> f32 {
    (x.to_bits().wrapping_mul(0x9E37_79B1) >> 8) as f32 / (1 << 23) as f32 - 1.0
}

impl Kernel<'_> {
    fn has(&self, quirk: &str) -> bool {
        self.model.has(quirk)
    }

    /// The output's type if the quirk is on, else f32.
    fn narrow_if(&self, quirk: &str) -> DType {
        if self.has(quirk) { self.problem.out_type() } else { DType::F32 }
    }

    fn amount(&self, quirk: &str, amount: f32) -> f32 {
        if self.has(quirk) { amount } else { 0.0 }
    }

    fn row(&self, token: usize, head: usize) -> (Vec<f32>, f32) {
        let problem = self.problem;
        let kv_head =
            if self.has("head-modulo") { head % problem.kv_heads } else { head / problem.group() };
        let scores = self.scores(token, head, &self.k[kv_head]);
        let sink = problem
            .sinks
            .map(|sinks| sinks.get((token * problem.q_heads + head) % sinks.view.count()) as f32);

        // Every part of a split is normalised and rounded; only the first has the sink.
        let splits = if self.has("split") { 4 } else { 1 };
        let cut = |split: usize| {
            &scores[scores.len() * split / splits..scores.len() * (split + 1) / splits]
        };
        let has_sink = |split: usize| split == 0 || (split == 1 && self.has("sink-twice"));
        let parts = (0..splits)
            .map(|at| self.weigh(cut(at), sink.filter(|_| has_sink(at)), &self.v[kv_head]));
        let parts: Vec<_> = parts.filter(|part| part.1.is_finite()).collect();
        let top = parts.iter().fold(f32::NEG_INFINITY, |top, part| top.max(part.1));
        let total: f32 = parts.iter().map(|part| (part.1 - top).exp()).sum();
        let partials = self.narrow_if("split");
        let merged = |channel: usize| -> f32 {
            parts
                .iter()
                .map(|(out, lse)| round(partials, out[channel]) * ((lse - top).exp() / total))
                .sum()
        };
        let mut out: Vec<f32> = (0..problem.v_head_size).map(merged).collect();

        if self.has("truncate-output") {
            let dropped_bits = if problem.out_type() == DType::BF16 { 16 } else { 13 };
            out.iter_mut()
                .for_each(|x| *x = f32::from_bits(x.to_bits() >> dropped_bits << dropped_bits));
        }
        if self.has("zeros") {
            out.fill(0.0);
        }
        if self.has("empty-lse-positive") && parts.is_empty() {
            return (out, f32::INFINITY);
        }
        let ln_base =
            if self.has("lse-base-2") { 2_f32.ln() } else { problem.settings.lse_base.ln() as f32 };
        (out, (top + total.ln()) / ln_base + self.amount("lse-off", 1e-3))
    }

    /// Each visible key and its score.
    fn scores(&self, token: usize, head: usize, k: &[Vec<f32>]) -> Vec<(usize, f32)> {
        let (problem, settings) = (self.problem, &self.problem.settings);
        let row = token * problem.q_heads + head;
        let top_left = settings.causal_align == Align::TopLeft || self.has("top-left");
        let prefix = if top_left { 0 } else { k.len() as i64 - self.sequence.queries.len() as i64 };
        let position = (token - self.sequence.queries.start) as i64 + prefix;
        let left = settings.window_left + i64::from(self.has("window-wide"))
            - i64::from(self.has("window-narrow"));
        let hidden_newest = i64::from(self.has("drop-last-key"));

        let visible = |distance: i64| {
            (!settings.causal || distance >= hidden_newest)
                && (settings.window_left < 0 || distance <= left)
                && (settings.window_right < 0 || -distance <= settings.window_right)
        };

        let mut q = real(self.model, problem, problem.q, row, settings.q_scale);
        lossy::quantize_row(&mut q, settings.q_qdq, self.q_amax, DType::F32);
        let (reversed, nudged) = (self.has("reversed-sums"), self.has("nudged-scores"));
        let mut scale = problem.scale as f32 * (1.0 + self.amount("scale-off", 0.01));
        if self.has("default-scale") {
            scale = (q.len() as f32).sqrt().recip();
        }
        if self.has("no-scale") {
            scale = 1.0;
        }
        if self.has("prescale-q") {
            q.iter_mut().for_each(|x| *x = round(problem.out_type(), *x * scale));
            scale = 1.0;
        }
        let cap = settings.softcap as f32;
        let tanh_errors =
            [self.amount("tanh-high", 1.0 / 2048.0), self.amount("tanh-wobbles", 1.0 / 2048.0)];
        let slope = problem.alibi_slopes.map_or(0.0, |s| s.get(head) as f32);
        let rel_logits = problem.rel_logits;
        let (absolute, kept_in) = (self.has("absolute-alibi"), self.narrow_if("narrow-scores"));

        let score = |key: usize| {
            let distance = position - key as i64;
            let products = q.iter().zip(&k[key]).map(|(q, k)| q * k);
            let mut x = scale * if reversed { products.rev().sum::<f32>() } else { products.sum() };
            if nudged {
                x = if (key + row).is_multiple_of(2) { x.next_up() } else { x.next_down() };
            }
            if cap > 0.0 {
                x = cap * (x / cap).tanh() * (1.0 + tanh_errors[0] + tanh_errors[1] * wobble(x));
            }
            x = match absolute {
                true => x + slope * key as f32 - slope * position as f32,
                false => x - slope * distance.abs() as f32,
            };
            if let Some(rel) =
                rel_logits.filter(|rel| (0..rel.view.width() as i64).contains(&distance))
            {
                x += rel.get(row * rel.view.width() + distance as usize) as f32;
            }
            (key, round(kept_in, x))
        };
        let mut scores =
            (0..k.len()).filter(|key| visible(position - *key as i64)).map(score).collect();
        lossy::sparsify(self.model, problem, self.sequence.queries.len(), position, &mut scores);
        scores
    }

    /// The normalised output and the natural LSE.
    fn weigh(&self, scores: &[(usize, f32)], sink: Option<f32>, v: &[Vec<f32>]) -> (Vec<f32>, f32) {
        let logits = || scores.iter().map(|score| score.1).chain(sink);
        let top = logits().fold(f32::NEG_INFINITY, f32::max);
        let exp_error = self.amount("exp-wobbles", 1.0 / 8192.0);
        let exp = |x: f32| self.model.exp(x - top) * (1.0 + exp_error * wobble(x - top));
        let phantom = if self.has("phantom-key") { exp(0.0) } else { 0.0 };
        let total = logits().map(|x| f64::from(exp(x))).sum::<f64>() as f32 + phantom;

        let p_type = if self.has("fp8-p") { DType::E4M3 } else { self.problem.out_type() };
        let (early, mut late) =
            if self.has("normalise-first") { (total, 1.0) } else { (1.0, total) };
        let weights = match self.problem.settings.p_qdq {
            PQdq::None => scores.iter().map(|score| round(p_type, exp(score.1) / early)).collect(),
            _ => lossy::quantized_weights(self.model, self.problem, scores, top, total),
        };
        if self.has("denominator-quantized") {
            late = weights.iter().sum();
        }
        let (accumulator, truncates) =
            (self.narrow_if("narrow-accumulator"), self.has("tensor-cores"));
        let mut out = vec![0.0_f32; self.problem.v_head_size];
        let mut terms = vec![0.0_f64; out.len()];
        for (step, weights) in scores.chunks(16).zip(weights.chunks(16)) {
            terms.fill(-0.0);
            for (score, p) in step.iter().zip(weights) {
                terms.iter_mut().zip(&v[score.0]).for_each(|(sum, v)| *sum += f64::from(p * v));
            }
            for (sum, terms) in out.iter_mut().zip(&terms) {
                let exact = f64::from(*sum) + terms;
                let toward_zero = f64::from_bits(exact.to_bits() >> 29 << 29);
                *sum = accumulator.round(if truncates { toward_zero } else { exact }) as f32;
            }
        }
        (out.into_iter().map(|x| x / late).collect(), top + total.ln())
    }
}
