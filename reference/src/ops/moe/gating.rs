//! The step between an expert's two products, with its budget.

use super::params::Params;
use crate::approx::{Approx, Budget, StepRounding};
use crate::ops::activation::Activations;
use crate::ops::gated_activation::{self, Activation};
use crate::precision::U32;
use crate::{DType, Precision};

/// That step as one kernel makes it.
pub(super) struct Gating<'a> {
    /// `None` for `relu2`.
    settings: Option<gated_activation::Params>,
    rounds: bool,
    functions: Activations,
    precision: &'a Precision,
    rounding: StepRounding,
}

impl<'a> Gating<'a> {
    pub fn new(settings: &Params, dtype: DType, precision: &'a Precision) -> Self {
        Self {
            settings: settings.gating(),
            rounds: settings.round_activation,
            functions: Activations::new(dtype, precision),
            precision,
            rounding: StepRounding::new(dtype, precision),
        }
    }

    /// One element of h.
    pub fn apply(&self, gate: Approx, up: Approx) -> Approx {
        if self.settings.is_none() {
            let positive = relu(gate);
            return self.finish(positive.square().with_error(positive.curvature_error(2.0)));
        }
        self.times_up(self.function(self.below_limit(gate)), up)
    }

    pub fn function(&self, gate: Approx) -> Approx {
        match self.settings.map(|own| (own.activation, own.alpha)) {
            Some((Activation::Silu, 1.0)) => silu(gate, self.precision),
            Some((Activation::Silu, alpha)) => self.functions.silu(gate, alpha),
            Some((Activation::Gelu, _)) => self.functions.gelu(gate),
            Some((Activation::GeluTanh, _)) => self.functions.gelu_tanh(gate),
            None => relu(gate),
        }
    }

    pub fn times_up(&self, activated: Approx, up: Approx) -> Approx {
        let factor = match self.settings.map_or(0.0, |own| own.up_offset) {
            0.0 => self.within_limit(up),
            offset => {
                let offset = Approx::exact(offset).converted_to(DType::F32);
                self.rounding.optional((self.within_limit(up) + offset).kept_in(DType::F32))
            }
        };
        self.finish(if self.rounds { self.rounding.defined(activated) } else { activated } * factor)
    }

    pub fn finish(&self, h: Approx) -> Approx {
        let h = h.kept_in(DType::F32);
        if self.rounds { self.rounding.defined(h) } else { self.rounding.optional(h) }
    }

    pub fn below_limit(&self, x: Approx) -> Approx {
        let Some(limit) = self.settings.and_then(|own| own.limit) else { return x };
        let in_f32 = Approx::exact(limit).converted_to(DType::F32).error();
        lesser(x, self.rounding.optional_conversion(limit).with_error(in_f32))
    }

    pub fn within_limit(&self, x: Approx) -> Approx {
        self.below_limit(self.below_limit(x) * -1.0) * -1.0
    }
}

/// The lesser of two values. The other one's error counts only if it could reach past it.
fn lesser(a: Approx, b: Approx) -> Approx {
    let (low, high) = if a.value <= b.value { (a, b) } else { (b, a) };
    if low.value + low.bound <= high.value - high.bound {
        low
    } else {
        low.with_error(high.error())
    }
}

fn relu(x: Approx) -> Approx {
    lesser(x * -1.0, Approx::exact(0.0)) * -1.0
}

/// `x · sigmoid(x)`
fn silu(x: Approx, precision: &Precision) -> Approx {
    let gate = x.value;
    let sigmoid = 1.0 / (1.0 + (-gate).exp());
    let value = gate * sigmoid;
    let slope = sigmoid * (1.0 + gate * (1.0 - sigmoid));

    // A kernel may form the sigmoid from exp or from tanh.
    let by_exp =
        value.abs() * (precision.exp_error() + U32 * (4.0 + 2.0 * gate.abs() * (1.0 - sigmoid)));
    let by_tanh = (gate * (sigmoid - 0.5)).abs() * precision.tanh_error();
    x.through(value, slope)
        .with_error(x.curvature_error(0.5))
        .with_error(Budget::systematic(by_exp.max(by_tanh)))
}
