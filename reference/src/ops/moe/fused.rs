//! `fused_moe`: each token through its experts' gated layers, weighted and summed.

use ndarray::Array2;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::requantize::requantize;
use super::tiles::Tiles;
use crate::bind::{Binder, FLOAT, INT, gather, read_finite};
use crate::confusion::Confusion;
use crate::error::{refuse, require};
use crate::expected::{Budget, Inexact, require_room};
use crate::operation::{parse_params, require_affordable, to_params};
use crate::ops::fp8::product::{Activations, Arithmetic, Roundings, Weights};
use crate::ops::fp8::quantize::{self, Apply, Granularity};
use crate::precision::U32;
use crate::{
    DType, Expected, Inputs, Operation, Output, Params, Precision, Result, Rule, Scope, Tensor,
};

pub(crate) const OPERATION: Operation = Operation {
    name: "fused_moe",
    inputs: &[
        "x",
        "w1",
        "w2",
        "w1_scale",
        "w2_scale",
        "w1_bias",
        "w2_bias",
        "topk_weights",
        "topk_ids",
    ],
    outputs: &["y"],
    signature: |params, inputs| {
        let problem = Problem::bind(params, inputs)?;
        Ok((to_params(&problem.settings), vec![problem.output()]))
    },
    expect: |params, inputs, scope| Ok(vec![Problem::bind(params, inputs)?.expect(scope)?]),
    confusions: &[
        Confusion::new(GATE_SECOND, "takes the second half of `w1` as the gate", |_| Some(())),
        Confusion::new("bias-ignored", "adds no bias", |call| {
            call.ignore("w1_bias").or(call.ignore("w2_bias"))
        }),
        Confusion::new(UNWEIGHTED, "does not multiply by `topk_weights`", |_| Some(())),
    ],
    ..Operation::with_settings::<Settings>()
};
const GATE_SECOND: &str = "gate-and-up-swapped";
const UNWEIGHTED: &str = "routing-weights-ignored";

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// `fp8_w8a8` also quantizes the activations, before each product.
    pub quant: Quant,
    /// The rows and columns of a weight that share a scale.
    pub block_shape: [usize; 2],
    /// How activations meet their scales.
    pub apply: Apply,
    /// The activation and its product with the up projection are rounded to the type of `x`.
    pub round_activation: bool,
    /// An entry of a tuned config, for the kernel to use. It changes only the order of the sums.
    pub tiles: Option<Tiles>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Quant {
    None,
    Fp8W8a8,
    Fp8W8a16,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            quant: Quant::None,
            block_shape: [128, 128],
            apply: Apply::Divide,
            round_activation: true,
            tiles: None,
        }
    }
}

impl Settings {
    /// How activations are quantized, if they are.
    pub fn quantizer(&self) -> Option<quantize::Settings> {
        (self.quant == Quant::Fp8W8a8).then(|| quantize::Settings {
            granularity: Some(Granularity::Group),
            group_size: self.block_shape[1],
            eps: 1e-10,
            apply: self.apply,
            ..quantize::Settings::default()
        })
    }
}

pub struct Problem<'a> {
    pub settings: Settings,
    pub x: Tensor<'a>,
    pub w1: Weights<'a>,
    pub w2: Weights<'a>,
    /// Of the first and the second product.
    pub biases: [Option<Tensor<'a>>; 2],
    pub topk_weights: Tensor<'a>,
    pub topk_ids: Tensor<'a>,
    pub tokens: usize,
    pub top_k: usize,
    pub experts: usize,
}

/// What an expert adds to each of its tokens.
struct Contribution {
    values: Array2<Inexact>,
    /// The errors in the input of its second product, which all channels of a token share.
    shared_errors: Array2<Budget>,
}

impl<'a> Problem<'a> {
    pub fn bind(params: &Params, inputs: &Inputs<'a>) -> Result<Self> {
        let settings: Settings = parse_params(params)?;
        settings.tiles.map(Tiles::validated).transpose()?;
        let mut binder = Binder::new(inputs, OPERATION.inputs)?;
        let x = binder.required("x", FLOAT, &["M", "H"])?;
        let (stored, arithmetic) = match settings.quant {
            Quant::None => (x.dtype(), Arithmetic::Plain),
            Quant::Fp8W8a8 => (DType::E4M3, Arithmetic::W8a8),
            Quant::Fp8W8a16 if x.dtype() == DType::F32 => {
                refuse!("`x` is f32; `fp8_w8a16` needs bf16 or f16")
            }
            Quant::Fp8W8a16 => (DType::E4M3, Arithmetic::W8a16(x.dtype())),
        };
        let w2 = binder.required("w2", &[stored], &["E", "H", "N"])?;
        let (experts, _, width) = (binder.width("E")?, binder.width("H")?, binder.width("N")?);
        binder.define("2N", 2 * width, "`w2`");
        let w1 = binder.required("w1", &[stored], &["E", "2N", "H"])?;
        let weights = |name: &'static str, w| {
            let scale_name = format!("{name}_scale");
            let scale = stored
                .is_fp8()
                .then(|| binder.any_shape(&scale_name, &[DType::F32]))
                .transpose()?;
            require!(
                scale.is_some() || inputs.get(&scale_name).is_none(),
                "`{scale_name}` is given, but `quant` is none"
            );
            Weights::new(name, w, scale, settings.block_shape, arithmetic)
        };
        let (w1, w2) = (weights("w1", w1)?, weights("w2", w2)?);
        let biases = [
            binder.optional("w1_bias", &[x.dtype()], &["E", "2N"])?,
            binder.optional("w2_bias", &[x.dtype()], &["E", "H"])?,
        ];
        let topk_weights = binder.required("topk_weights", &[DType::F32], &["M", "top_k"])?;
        let topk_ids = binder.required("topk_ids", INT, &["M", "top_k"])?;
        let ids = topk_ids.to_vec();
        if let Some(at) = ids.iter().position(|id| !(-1.0..experts as f64).contains(id)) {
            refuse!(
                "`topk_ids`{:?} is {}; there are {experts} experts, and -1 stands for none",
                topk_ids.view.index_of(at),
                ids[at]
            );
        }
        Ok(Self {
            settings,
            x,
            w1,
            w2,
            biases,
            topk_weights,
            topk_ids,
            tokens: binder.size("M"),
            top_k: binder.width("top_k")?,
            experts,
        })
    }

    /// For each expert, its choices among these tokens: a place in `tokens`, and one in `topk_ids`.
    pub fn choices(&self, tokens: &[usize]) -> Vec<Vec<(usize, usize)>> {
        let mut choices = vec![Vec::new(); self.experts];
        for (place, token) in tokens.iter().enumerate() {
            for (slot, id) in
                (token * self.top_k..).zip(self.topk_ids.row(*token)).filter(|(_, id)| *id >= 0.0)
            {
                choices[id as usize].push((place, slot));
            }
        }
        choices
    }

    pub fn multiply_adds(&self, tokens: usize) -> f64 {
        [tokens, self.top_k, 3, self.w2.rows(), self.w2.depth()]
            .iter()
            .map(|size| *size as f64)
            .product()
    }

    fn output(&self) -> Output {
        Output::float("y", self.x.dtype(), self.x.shape()).along(&["token", "channel"])
    }

    fn expect(&self, scope: &Scope) -> Result<Expected> {
        let (tokens, hidden) = (scope.tokens(self.tokens), self.w2.rows());
        require_room("y", tokens.len() * self.top_k, hidden.max(self.w1.rows()))?;
        require_affordable(self.multiply_adds(tokens.len()))?;
        let accumulator = scope.precision.accumulator.unwrap_or(DType::F32).roundoff();
        let mut sums = Array2::<Inexact>::default((tokens.len(), hidden));
        // For each token, the sum of the shared errors' variances, and of their squares.
        let mut moments = vec![(0.0, 0.0); tokens.len()];
        for (expert, choices) in
            self.choices(&tokens).iter().enumerate().filter(|(_, choices)| !choices.is_empty())
        {
            let slots = Vec::from_iter(choices.iter().map(|choice| choice.1));
            let Contribution { values, shared_errors } =
                self.contribution(expert, &slots, scope)?;
            for (row, &(place, _)) in choices.iter().enumerate() {
                for (sum, &(value, budget)) in sums.row_mut(place).iter_mut().zip(values.row(row)) {
                    // In some order, each term passes through every addition.
                    let additions = Budget::rounding(accumulator, value * self.top_k as f64);
                    *sum = (sum.0 + value, sum.1 + budget + additions);
                }
                for Budget { variance, .. } in shared_errors.row(row) {
                    moments[place] =
                        (moments[place].0 + variance, moments[place].1 + variance * variance);
                }
            }
        }

        // A few flipped codes move all channels of their token together.
        let share = |&(sum, squares): &(f64, f64)| {
            (2.0 * squares / (sum * sum)).max(1.0 / hidden as f64).min(1.0)
        };
        let independent = (tokens.len() as f64).powi(2)
            / moments.iter().map(share).sum::<f64>().max(f64::MIN_POSITIVE);
        let mut expected = Expected::by_rows(
            &self.output(),
            Rule::Budget { independent },
            &tokens,
            |place, row| {
                row.iter_mut().zip(sums.row(place)).for_each(|(element, (value, budget))| {
                    *element = budget.finish(*value, self.x.dtype())
                });
                Ok(())
            },
        )?;
        if self.settings.quant == Quant::Fp8W8a8 {
            expected.widened = hidden * moments.iter().filter(|(sum, _)| *sum > 0.0).count();
        }
        Ok(expected)
    }

    fn contribution(&self, expert: usize, slots: &[usize], scope: &Scope) -> Result<Contribution> {
        let (precision, width) = (&scope.precision, self.w2.depth());
        let roundings = Roundings::new(self.x.dtype(), precision);
        let quantized = |input: &Array2<Inexact>| {
            Some(requantize(input, &self.settings.quantizer()?, roundings.is_lenient))
        };

        let x = gather("x", self.x, slots.iter().map(|slot| slot / self.top_k))?;
        let x = quantized(&x.mapv(|x| (x, Budget::default()))).unwrap_or(Activations::exact(x));
        let biased = |mut sums: Array2<Inexact>, name: &str, bias: Option<Tensor>| -> Result<_> {
            if let Some(bias) = bias {
                // A kernel may round the product before it adds the bias.
                sums.zip_mut_with(&gather(name, bias, std::iter::once(expert))?, |sum, bias| {
                    let (value, budget) = roundings.extra(*sum);
                    *sum = (value + bias, budget + Budget::rounding(U32, value + bias));
                });
            }
            Ok(sums)
        };
        let projected =
            biased(self.w1.multiply(&x, expert, precision)?, "w1_bias", self.biases[0])?
                .mapv(|sum| roundings.defined(sum));
        let (gate, up) = if scope.confusion == Some(GATE_SECOND) { (width, 0) } else { (0, width) };
        let gated = Array2::from_shape_fn((slots.len(), width), |(row, at)| {
            let (activation, up) =
                (silu(projected[[row, gate + at]], precision), projected[[row, up + at]]);
            match self.settings.round_activation {
                true => roundings.defined(product(roundings.defined(activation), up)),
                false => roundings.extra(product(activation, up)),
            }
        });
        let h = quantized(&gated).unwrap_or_else(|| Activations {
            errors: Some(gated.mapv(|h| h.1)),
            ..Activations::exact(gated.mapv(|h| h.0))
        });

        let mut values =
            biased(self.w2.multiply(&h, expert, precision)?, "w2_bias", self.biases[1])?;
        for (mut row, slot) in values.rows_mut().into_iter().zip(slots) {
            let mut weight = [1.0];
            if scope.confusion != Some(UNWEIGHTED) {
                read_finite("topk_weights", self.topk_weights, *slot, &mut weight)?;
            }
            row.mapv_inplace(|sum| {
                roundings.defined(product(roundings.extra(sum), (weight[0], Budget::default())))
            });
        }
        Ok(Contribution { values, shared_errors: h.errors.unwrap_or_default() })
    }
}

fn silu((gate, error): Inexact, precision: &Precision) -> Inexact {
    let sigmoid = 1.0 / (1.0 + (-gate).exp());
    let (value, slope) = (gate * sigmoid, sigmoid * (1.0 + gate * (1.0 - sigmoid)));
    // The second derivative is at most 1/2. The sigmoid may be formed from exp or from tanh.
    let curvature =
        Budget { bound: error.bound.powi(2) / 4.0, variance: error.variance.powi(2) / 4.0 };
    let by_exp =
        value.abs() * (precision.exp_error() + U32 * (4.0 + 2.0 * gate.abs() * (1.0 - sigmoid)));
    let by_tanh = (gate * (sigmoid - 0.5)).abs() * precision.tanh_error();
    (value, error.times(slope) + curvature + Budget::systematic(by_exp.max(by_tanh)))
}

fn product((a, a_error): Inexact, (b, b_error): Inexact) -> Inexact {
    let both = Budget {
        bound: a_error.bound * b_error.bound,
        variance: a_error.variance * b_error.variance,
    };
    (a * b, a_error.times(b) + b_error.times(a) + both + Budget::rounding(U32, a * b))
}
