//! The error budget of attention. `docs/verdict.md` derives each term.

use super::Problem;
use super::operands::{K, Q, V};
use super::score::{Row, Score};
use crate::approx::{Approx, Budget, sum_error};
use crate::dtype::Spacing;
use crate::ops::LseBase;
use crate::precision::{FP8_SUM_ERROR, PROMOTED_TERMS, ROUNDING_RMS, U32, UNPROMOTED_ERROR};
use crate::{DType, Element, Precision};

/// A split's result may be rounded when it is stored, and again while it is merged.
const PARTIAL_ROUNDINGS: f64 = 2.0;
/// No kernel cuts the keys into shorter splits than this.
const LEAST_SPLIT_KEYS: f64 = 32.0;
/// A sum that loses more than this share of itself has stalled. That is a fault, whatever is declared.
const LARGEST_LOSS: f64 = 1.0 / 16.0;
/// Rounding may move a score or a sink by at most this much, which keeps every budget finite.
const LARGEST_SCORE_SHIFT: f64 = 32.0;
/// The error of adding up the products of a score, as a share of Σ |q k|.
const SUMMING_ERROR: f64 = 8.0 * U32;
/// A cheaper form of a term is used only where it cannot be off by more than this share of another.
const NEGLIGIBLE_SHARE: f64 = 1.0 / 32.0;
/// A row of fewer keys may be less uneven, since its errors have less chance to cancel.
const MANY_KEYS: f64 = 1024.0;

/// The roundings that a kernel of the declared precision may make on this problem. A roundoff is 0
/// where that rounding cannot occur.
#[derive(Clone, Copy)]
pub(super) struct Roundings {
    out: Spacing,
    p: Spacing,
    p_is_fp8: bool,
    /// The type of the weights that the denominator may be summed from.
    denominator: Spacing,
    flushes_p: bool,
    /// Smaller values of V may become zero.
    pub least_value: f64,
    /// Smaller values of the scaled Q are rounded as coarsely as this one.
    pub least_query: f64,
    /// The type that a kernel may take its sinks in.
    sinks: DType,
    pub exp_error: f64,
    tanh_error: f64,
    scores: f64,
    dot_product: f64,
    q: f64,
    k: f64,
    v: f64,
    partials: Spacing,
    narrow_accumulator: Spacing,
    fp8_products: f64,
    fp8_values: f64,
    unpromoted_values: f64,
    ln_base: f64,
}

/// The largest sizes of the scaled products q_d k_d over a row's visible keys.
#[derive(Clone, Copy, Default)]
pub(super) struct ProductSizes {
    /// Σ_d |q k|
    pub lin: f64,
    /// sqrt(Σ_d q² k²), if [`Roundings::needs_product_quad`]
    pub quad: f64,
}

/// What the budget needs to know about one row's softmax. p are the normalised weights.
#[derive(Clone, Copy, Default)]
pub(super) struct RowSums {
    pub keys: f64,
    pub products: ProductSizes,
    /// The largest logit, and the natural LSE.
    pub top: f64,
    pub lse: f64,
    /// The largest weight, which may be that of the sink.
    pub largest: f64,
    /// Σ p²
    pub squares: f64,
    /// Σ p δ, with δ the relative error of a weight
    pub weight_error: f64,
    /// The share of the denominator by which a rounded sink moves it.
    pub rounded_sink: f64,
    /// The weight of the keys that score the same as their neighbour, or nearly all alike.
    pub tied: f64,
    /// The weight of the keys that a kernel may keep or leave out.
    pub doubt: f64,
}

/// What the budget needs to know about one output element.
pub(super) struct ElementSums {
    pub value: f64,
    /// Σ p |v|
    pub lin: f64,
    /// sqrt(Σ p² v²)
    pub quad: f64,
    /// Σ p δ |v|, plus the terms that may underflow to zero
    pub weight_error: f64,
    /// The range that the running sum Σ p v covers.
    pub swing: f64,
    /// Σ |v| times the step that each weight may jump by
    pub steps: f64,
}

impl RowSums {
    /// The least share of the denominator that remains, whatever becomes of the doubtful keys.
    fn certain(&self) -> f64 {
        (1.0 - self.doubt).max(1.0 / 8.0)
    }
}

impl ElementSums {
    /// How far the open decisions of the row can move this element.
    #[inline(always)]
    pub fn widening(&self, row: &RowSums) -> f64 {
        (self.steps + row.doubt * self.value.abs()) * row.certain().recip()
    }
}

/// What decides which roundings can occur in a call.
#[derive(Clone, Copy)]
pub(crate) struct Arithmetic {
    pub q: Operand,
    pub k: Operand,
    pub v: Operand,
    pub out: DType,
    pub head_size: usize,
    /// The factor that Q has been multiplied by when it reaches the products.
    pub q_factor: f64,
    /// The number of bases that each score is the mean over. A kernel rounds the products of only
    /// one.
    pub bases: f64,
    pub softcap: bool,
    pub lse_base: LseBase,
}

/// An operand's stored type, and whether making real values of it keeps its digits.
#[derive(Clone, Copy)]
pub(crate) struct Operand {
    pub stored: DType,
    pub scales_exactly: bool,
}

impl Operand {
    pub fn scaled(stored: DType, scale: f64) -> Self {
        Self { stored, scales_exactly: scale.to_bits() << 12 == 0 }
    }
}

impl Problem<'_> {
    pub(super) fn arithmetic(&self) -> Arithmetic {
        let operand = |at: usize, stored: DType, scale: f64| match stored {
            // An E2M1 code times an E4M3 scale has six bits.
            DType::U8 => Operand::scaled(DType::BF16, scale),
            _ if self.descales[at].is_some() => Operand { stored, scales_exactly: false },
            _ => Operand::scaled(stored, scale),
        };
        Arithmetic {
            q: operand(Q, self.q.dtype(), self.settings.q_scale),
            k: operand(K, self.k.dtype(), self.settings.k_scale),
            v: operand(V, self.v.dtype(), self.settings.v_scale),
            out: self.out_type(),
            head_size: self.head_size,
            q_factor: self.product_scale(),
            bases: 1.0,
            softcap: self.settings.softcap > 0.0,
            lse_base: self.settings.lse_base,
        }
    }
}

impl Roundings {
    pub fn new(call: Arithmetic, declared: &Precision) -> Self {
        let out = call.out;
        let dequantized = declared.dequantized.unwrap_or(out).roundoff();
        let dequantizing = |operand: Operand| {
            let exact = operand.scales_exactly && operand.stored.roundoff() >= dequantized;
            if exact { 0.0 } else { dequantized }
        };
        let accumulator = declared.accumulator.filter(|dtype| dtype.size() == 2);
        let narrow_q = declared.q.filter(|dtype| dtype.roundoff() > call.q.stored.roundoff());
        let fp8_sum = if call.q.stored.is_fp8() || narrow_q.is_some_and(DType::is_fp8) {
            FP8_SUM_ERROR
        } else {
            0.0
        };
        // Kernels often fold log2(e) into the scale, so prescaling rounds whatever the scale is.
        let prescaling = if declared.prescaled_q { out.roundoff() } else { 0.0 };
        let p = declared.p.unwrap_or(call.q.stored);
        Self {
            out: out.spacing(),
            p: p.spacing(),
            p_is_fp8: p.is_fp8(),
            // The FP8 kernels that need no declaration sum their denominators before they round.
            denominator: declared.p.unwrap_or(out).spacing(),
            flushes_p: declared.flush_subnormals,
            least_value: match declared.flush_subnormals && out == DType::F16 {
                true => out.least_normal(),
                false => 0.0,
            },
            least_query: narrow_q.map_or(0.0, |q| q.least_normal() * call.q_factor.abs()),
            sinks: declared.intermediates.unwrap_or(out),
            exp_error: declared.exp_error(),
            tanh_error: if call.softcap { declared.tanh_error() } else { 0.0 },
            scores: declared.scores.unwrap_or(DType::F32).roundoff().max(U32),
            dot_product: sum_error::running(call.head_size),
            q: call.bases
                * (prescaling + dequantizing(call.q) + narrow_q.map_or(0.0, DType::roundoff)),
            k: call.bases * dequantizing(call.k),
            v: dequantizing(call.v),
            partials: declared.partials.unwrap_or(out).spacing(),
            narrow_accumulator: accumulator.map_or(Spacing::EXACT, DType::spacing),
            // Kernels do not promote the sum of one score, however long the head is.
            fp8_products: fp8_sum * (call.head_size as f64 / PROMOTED_TERMS as f64).max(1.0),
            fp8_values: if p.is_fp8() { fp8_sum } else { 0.0 },
            unpromoted_values: if declared.fast_accumulation && fp8_sum > 0.0 {
                UNPROMOTED_ERROR
            } else {
                0.0
            },
            ln_base: call.lse_base.ln(),
        }
    }

    pub fn needs_product_quad(&self) -> bool {
        self.q + self.k + self.fp8_products > 0.0
    }

    /// By how much [`ProductSizes::lin`] may fall short, since it only adds to the error of exp. It is
    /// `None` if other terms use it, or if so little is allowed that no key could be passed over.
    pub fn negligible_product(&self) -> Option<f64> {
        let size = NEGLIGIBLE_SHARE * self.exp_error / SUMMING_ERROR;
        (size >= 1.0 && !self.needs_product_quad()).then_some(size)
    }

    /// Whether weights lie so close together that they all round the same way, as equal ones do.
    /// `scatter` is their variance over the square of their mean.
    pub fn rounds_alike(&self, scatter: f64) -> bool {
        scatter < (0.75 * self.p.roundoff.max(self.denominator.roundoff)).powi(2)
    }

    /// The largest sqrt(Σ (δ - mean)²) at which the mean may stand for each δ of a row. By Cauchy-Schwarz,
    /// that moves Σ pδ|v| by at most so many times `quad`, while rounding P is allowed u · `quad` or more.
    pub fn negligible_unevenness(&self, keys: f64) -> f64 {
        NEGLIGIBLE_SHARE * self.p.roundoff * (keys / MANY_KEYS).min(1.0).sqrt()
    }

    /// The part of a score's error that all keys of a row share.
    pub fn row_score_error(&self, row: &Row, keys: usize, products: ProductSizes) -> f64 {
        let summing = SUMMING_ERROR * products.lin + self.fp8_products * products.quad;
        let mut rounded_q = self.q * products.lin.min(2.0 * products.quad);
        if self.least_query > 0.0 {
            // An FP8 Q can move a score so far that its weight no longer follows in proportion.
            rounded_q = rounded_q.max(rounded_q.min(LARGEST_SCORE_SHIFT).exp_m1());
        }
        // ALiBi may be formed from absolute positions.
        let reach = (keys as f64).max(row.position.abs() as f64);
        summing + rounded_q + 3.0 * U32 * row.slope.abs() * reach
    }

    /// How far the rounding of a dequantized key can move its score.
    pub fn rounded_key_error(&self, products: ProductSizes) -> f64 {
        self.k * products.lin.min(4.0 * products.quad)
    }

    /// The part that grows with a key's own score.
    #[inline]
    pub fn key_score_error(&self, score: &Score) -> f64 {
        let of_product = self.dot_product + self.fp8_products + self.tanh_error + 3.0 * self.scores;
        of_product * score.product.abs() + 3.0 * self.scores * score.biases
    }

    pub fn sink_weight_error(&self, sink: f64) -> f64 {
        self.exp_error + 3.0 * self.scores * sink.abs()
    }

    /// The relative change of a sink's weight if the kernel takes the sink in a narrower type.
    pub fn rounded_sink_error(&self, sink: f64) -> f64 {
        let shift = (self.sinks.round(sink) - sink).abs();
        if shift.is_finite() { shift.min(LARGEST_SCORE_SHIFT).exp_m1() } else { 0.0 }
    }

    /// The normalised weight below which P is subnormal, and the one below which it becomes zero.
    pub fn underflow(&self, largest_weight: f64) -> (f64, f64) {
        // 16-bit P may be normalised before it is rounded; FP8 P would not survive that.
        let unit = if self.p_is_fp8 { largest_weight } else { 1.0 };
        let subnormal = self.p.least_normal.max(DType::F32.least_normal()) * unit;
        let flushed = if self.flushes_p { self.p.least_normal * largest_weight } else { 0.0 };
        (subnormal, flushed.max(subnormal * self.p.roundoff))
    }

    /// Whether P is in f16, the one type whose subnormals a descale can reach.
    pub fn is_p_in_f16(&self) -> bool {
        self.p.roundoff == DType::F16.roundoff()
    }

    /// The error of rounding a weight that is subnormal once it is divided by `unit`, and otherwise 0.
    pub fn subnormal_step(&self, weight: f64, unit: f64) -> f64 {
        let least = self.p.least_normal * unit;
        let step = least * if self.flushes_p { 1.0 } else { self.p.roundoff };
        if weight < least && unit.is_finite() { step.min(weight) } else { 0.0 }
    }

    /// The relative error of a denominator that is summed from the rounded weights. The largest weight
    /// is 1 before it is normalised, and so exact.
    #[inline(always)]
    fn rounded_denominator(&self, row: &RowSums) -> Budget {
        let Spacing { roundoff, least_normal } = self.denominator;
        let others = (1.0 - row.largest).max(0.0);
        let scatter = row.squares.sqrt().min(others);
        let step = least_normal * if self.flushes_p { 1.0 } else { roundoff };
        let underflow = (row.keys * step * row.largest).min(others);
        let bound = roundoff * others.min(4.0 * scatter + row.tied);
        let typical = roundoff * (ROUNDING_RMS * scatter).max(row.tied.min(others));
        Budget { bound: bound + underflow, variance: typical * typical + underflow * underflow }
    }

    #[inline(always)]
    pub fn out(&self, row: &RowSums, sums: &ElementSums) -> Element {
        let ElementSums { value, lin, quad, weight_error, swing, .. } = *sums;
        let widening = Budget::systematic(sums.widening(row));
        let size = value.abs();
        // How far independent relative errors of size 1 move the output, through both sums.
        let spread = (quad * quad + value * value * row.squares).sqrt();
        // Partial sums exceed the result where the values of distant keys cancel.
        let detour = 2.0 * (swing - size - 2.0 * quad).max(0.0);
        let running = size + quad + detour;
        let random = |bound: f64, sigma: f64| Budget { bound, variance: sigma * sigma };

        let score = weight_error + size * row.weight_error;
        let drift = (sum_error::softmax_numerator(row.keys) + self.fp8_values) * running;
        let mut budget = random(score + drift, (score + drift) / 4.0)
            + random(0.0, drift / 2.0)
            + random(0.0, weight_error / lin * spread);
        // A rounded sink moves all rows of its head the same way.
        budget = budget + Budget::systematic(size * row.rounded_sink);

        let p = self.p.roundoff;
        budget =
            budget + random(p * lin.min(4.0 * quad + row.tied * size), ROUNDING_RMS * p * quad);
        // Equal weights all round the same way.
        budget = budget + random(0.0, p * row.tied * (size - quad).max(0.0));
        // A rounded denominator moves the output too, but undoes the error that equal weights share.
        budget = budget + self.rounded_denominator(&RowSums { tied: 0.0, ..*row }).times(size);

        if row.keys > 1.0 {
            let parts =
                (quad * quad).max((quad * quad + value * value) / 2.0) + detour * detour / 2.0;
            // A subnormal result is as coarse as the least normal one, once for each split.
            let Spacing { roundoff, least_normal } = self.partials;
            let least = least_normal * (1.0 + row.keys / LEAST_SPLIT_KEYS).sqrt();
            let bound = roundoff * lin.min(running + 3.0 * quad).max(least);
            let variance = (ROUNDING_RMS * roundoff).powi(2) * parts.max(least * least);
            budget = budget
                + Budget {
                    bound: PARTIAL_ROUNDINGS * bound,
                    variance: PARTIAL_ROUNDINGS * variance,
                };
        }
        if self.k + self.v > 0.0 {
            // A scale rounds the few FP8 mantissas with a common bias, which does not average out.
            let k = self.k;
            let products = row.products;
            let of_k = (k * products.lin * (lin + size)).min(4.0 * k * products.quad * spread);
            let of_v = self.v * lin.min(4.0 * quad + size);
            budget = budget
                + random(of_k, ROUNDING_RMS * k * products.quad * spread)
                + random(of_v, ROUNDING_RMS * self.v * quad.max(size));
        }
        // Only a sum that grows steadily loses the same way at each step.
        let growth = (running - 4.0 * quad).max(0.0);
        let Spacing { roundoff, least_normal } = self.narrow_accumulator;
        if roundoff > 0.0 {
            // Chance errors add up as a random walk. A subnormal sum is as coarse as the least normal one.
            let steps = 1.0 + row.keys / 16.0;
            let walk = roundoff * (steps.sqrt() * running + row.keys.sqrt() * least_normal);
            let stall = (roundoff * steps / 4.0).min(LARGEST_LOSS) * growth;
            budget = budget + random(2.0 * walk, ROUNDING_RMS * walk) + Budget::systematic(stall);
        }
        if self.unpromoted_values > 0.0 {
            let loss = (self.unpromoted_values * row.keys / 2.0).min(LARGEST_LOSS);
            budget = budget + random(loss * running, loss * running / 2.0);
        }
        Approx::new(value, if lin == 0.0 { widening } else { budget + widening })
            .finish_on(self.out)
    }

    /// The largest score of a row that has no biases. Any key's error may decide it.
    pub fn top(&self, row: &Row, sums: &RowSums) -> Element {
        let score = Score::unbiased(sums.top);
        let rounded_k = self.rounded_key_error(sums.products);
        let bound = self.row_score_error(row, 0, sums.products) + self.key_score_error(&score);
        Approx::new(sums.top, Budget::systematic(bound + rounded_k)).finish(DType::F32)
    }

    pub fn lse(&self, row: &RowSums) -> Element {
        let summing = sum_error::softmax_denominator(row.keys);
        let logarithm = 4.0 * U32 * (row.top.abs() + row.lse.abs());
        let products = row.products;
        let rounded_k = self.k * products.lin.min(products.quad * (1.0 + 3.0 * row.squares.sqrt()));
        let bound = row.weight_error
            + row.rounded_sink
            + self.exp_error
            + summing
            + logarithm
            + rounded_k
            + row.doubt / row.certain();
        let error = Budget::systematic(bound) + self.rounded_denominator(row);
        Approx::new(row.lse / self.ln_base, error.times(self.ln_base.recip())).finish(DType::F32)
    }
}
