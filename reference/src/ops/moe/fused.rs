//! `fused_moe`: each token through its experts' gated layers, weighted and summed.
//!
//! ```text
//! gate, up = round(w1[e] · x + w1_bias[e])
//! h        = round(round(silu(gate)) · up)
//! y        = Σ_e round(topk_weight · (w2[e] · h + w2_bias[e]))
//! ```
//!
//! `round` is to the type of `x`. With `fp8_w8a8`, `x` and `h` are quantized before their products.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::experts;
use crate::bind::{Binder, FLOAT, INT};
use crate::confusion::{Misread, Substitute};
use crate::error::{refuse, require};
use crate::ops::fp8::product::{Arithmetic, Weights};
use crate::ops::fp8::quantize::{self, Apply, Granularity};
use crate::planners::moe::tiles::Tiles;
use crate::probe::Probe;
use crate::{Approximation, Confusion, DType, Expected, Op, Output, Result, Scope, Tensor, Work};

pub struct FusedMoe;

impl Op for FusedMoe {
    const NAME: &str = "fused_moe";
    const INPUTS: &[&str] = &[
        "x",
        "w1",
        "w2",
        "w1_scale",
        "w2_scale",
        "w1_bias",
        "w2_bias",
        "topk_weights",
        "topk_ids",
    ];
    const OUTPUTS: &[&str] = &["y"];
    const CONFUSIONS: &[Confusion] = CONFUSIONS;
    const APPROXIMATIONS: &[Approximation] = &[];
    const PROBE: Option<Probe> = Some(super::probes::probe);

    type Params = Params;
    type Problem<'a> = Problem<'a>;

    fn expect(problem: &Problem, scope: &Scope) -> Result<Vec<Expected>> {
        Ok(vec![experts::expect(problem, scope)?])
    }

    fn outputs(problem: &Problem) -> Vec<Output> {
        vec![problem.output()]
    }

    fn work(problem: &Problem) -> Work {
        let choices = problem.choices(&Vec::from_iter(0..problem.tokens));
        let chosen: usize = choices.iter().map(Vec::len).sum();
        let used = choices.iter().filter(|choices| !choices.is_empty()).count();
        let weights = ["w1", "w1_scale", "w1_bias", "w2", "w2_scale", "w2_bias"];
        Work::products(problem.multiply_adds_of(chosen), problem.settings.quant == Quant::Fp8W8a8)
            .using(&weights, used, problem.experts)
    }

    fn bind<'a>(settings: Params, binder: &mut Binder<'a, '_>) -> Result<Problem<'a>> {
        settings.tiles.map(Tiles::validated).transpose()?;
        let x = binder.required("x", FLOAT, &["M", "H"])?;
        let (stored, arithmetic) = match settings.quant {
            Quant::None => (x.dtype(), Arithmetic::Unquantized),
            Quant::Fp8W8a8 => (DType::E4M3, Arithmetic::W8a8),
            Quant::Fp8W8a16 if x.dtype() == DType::F32 => {
                refuse!("`x` is f32; `fp8_w8a16` needs bf16 or f16")
            }
            Quant::Fp8W8a16 => (DType::E4M3, Arithmetic::W8a16(x.dtype())),
        };
        let w2 = binder.required("w2", &[stored], &["E", "H", "N"])?;
        let experts = binder.width("E")?;
        binder.width("H")?;
        let width = binder.width("N")?;
        binder.define("2N", 2 * width, "`w2`");
        let w1 = binder.required("w1", &[stored], &["E", "2N", "H"])?;
        let weights = |name: &'static str, w| {
            let scale_name = format!("{name}_scale");
            let scale = stored
                .is_fp8()
                .then(|| binder.any_shape(&scale_name, &[DType::F32]))
                .transpose()?;
            require!(
                scale.is_some() || binder.get(&scale_name).is_none(),
                "`{scale_name}` is given, but `quant` is none"
            );
            Weights::new(name, w, scale, settings.block_shape, arithmetic)
        };
        let w1 = weights("w1", w1)?;
        let w2 = weights("w2", w2)?;
        let biases = [
            binder.optional("w1_bias", FLOAT, &["E", "2N"])?,
            binder.optional("w2_bias", FLOAT, &["E", "H"])?,
        ];
        let topk_weights = binder.required("topk_weights", FLOAT, &["M", "top_k"])?;
        let topk_ids = binder.required("topk_ids", INT, &["M", "top_k"])?;
        let ids = topk_ids.to_vec();
        if let Some(at) = ids.iter().position(|id| !(-1.0..experts as f64).contains(id)) {
            refuse!(
                "`topk_ids`{:?} is {}; there are {experts} experts, and -1 stands for none",
                topk_ids.view.index_of(at),
                ids[at]
            );
        }
        Ok(Problem {
            settings,
            x,
            w1,
            w2,
            biases,
            first_gate_row: 0,
            first_up_row: width,
            topk_weights,
            topk_ids,
            tokens: binder.size("M"),
            top_k: binder.width("top_k")?,
            experts,
        })
    }

    fn params(problem: &Problem) -> Params {
        problem.settings.clone()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    /// `fp8_w8a8` also quantizes the activations, before each product.
    pub quant: Quant,
    /// The rows and columns of a weight that share a scale.
    pub block_shape: [usize; 2],
    /// Whether activations are divided by their scales, or multiplied by the reciprocals.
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

impl Default for Params {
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

impl Params {
    /// How activations are quantized, if they are.
    pub fn quantizer(&self) -> Option<quantize::Params> {
        (self.quant == Quant::Fp8W8a8).then(|| quantize::Params {
            granularity: Some(Granularity::Group),
            group_size: self.block_shape[1],
            eps: 1e-10,
            apply: self.apply,
            ..quantize::Params::default()
        })
    }
}

pub struct Problem<'a> {
    pub settings: Params,
    pub x: Tensor<'a>,
    pub w1: Weights<'a>,
    pub w2: Weights<'a>,
    /// The biases of the first and the second product.
    pub biases: [Option<Tensor<'a>>; 2],
    /// Where the gate and the up projection start in `w1`.
    pub(super) first_gate_row: usize,
    pub(super) first_up_row: usize,
    pub topk_weights: Tensor<'a>,
    pub topk_ids: Tensor<'a>,
    pub tokens: usize,
    pub top_k: usize,
    pub experts: usize,
}

impl<'a> Problem<'a> {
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

    /// The most terms that this number of tokens can take.
    pub fn multiply_adds(&self, tokens: usize) -> f64 {
        self.multiply_adds_of(tokens * self.top_k)
    }

    /// The terms of the gate, up and down projections for this number of choices of an expert.
    fn multiply_adds_of(&self, choices: usize) -> f64 {
        choices as f64 * (3 * self.w2.rows() * self.w2.depth()) as f64
    }

    pub(super) fn output(&self) -> Output {
        Output::float("y", self.x.dtype(), self.x.shape()).along(&["token", "channel"])
    }
}

const CONFUSIONS: &[Confusion] = &[
    Confusion::computed(
        "gate-and-up-swapped",
        "takes the second half of `w1` as the gate",
        gate_and_up_swapped,
    ),
    Confusion::new("bias-ignored", "adds no bias", |call| {
        call.ignore("w1_bias").or(call.ignore("w2_bias"))
    }),
    Confusion::computed(
        "routing-weights-ignored",
        "does not multiply by `topk_weights`",
        routing_weights_ignored,
    ),
];

fn gate_and_up_swapped(call: &Misread, scope: &Scope) -> Option<Vec<Expected>> {
    let mut problem = call.problem::<FusedMoe>()?;
    std::mem::swap(&mut problem.first_gate_row, &mut problem.first_up_row);
    FusedMoe::expect(&problem, scope).ok()
}

fn routing_weights_ignored(call: &Misread, scope: &Scope) -> Option<Vec<Expected>> {
    let ones = Substitute::new(call.inputs.get("topk_weights")?, |_| 1.0);
    let mut problem = call.problem::<FusedMoe>()?;
    problem.topk_weights = ones.tensor();
    FusedMoe::expect(&problem, scope).ok()
}
