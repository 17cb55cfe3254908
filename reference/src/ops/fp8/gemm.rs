//! `fp8_block_gemm`: activations times block-scaled FP8 weights.
//!
//! ```text
//! y[m, n] = Σ_k a[m, k] · a_scale[m, k / bk] · w[n, k] · w_scale[n / bn, k / bk]
//! ```
//!
//! With a bias, that sum is rounded to the output's type, and the bias is then added. `ops::product`
//! has the budget of the sum.

use ndarray::{Array2, Axis};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::product::{Arithmetic, OfExpert, Weights};
use crate::approx::{Approx, StepRounding};
use crate::bind::{Binder, FLOAT, finite_values, gather};
use crate::error::require;
use crate::expected::require_room;
use crate::ops::product::{Activations, expect_output, multiply};
use crate::probe::Probe;
use crate::scope::require_affordable;
use crate::{Approximation, Confusion, DType, Expected, Op, Output, Result, Scope, Tensor, Work};

pub struct Fp8BlockGemm;

impl Op for Fp8BlockGemm {
    const NAME: &str = "fp8_block_gemm";
    const INPUTS: &[&str] = &["a", "a_scale", "w", "w_scale", "bias"];
    const OUTPUTS: &[&str] = &["y"];
    const CONFUSIONS: &[Confusion] = CONFUSIONS;
    const APPROXIMATIONS: &[Approximation] = &[];
    const PROBE: Option<Probe> = Some(super::probes::probe);

    type Params = Params;
    type Problem<'a> = Problem<'a>;

    fn expect(problem: &Problem, scope: &Scope) -> Result<Vec<Expected>> {
        let tokens = scope.tokens(problem.tokens);
        require_room("y", tokens.len(), problem.weights.rows().max(problem.weights.depth()))?;
        require_affordable(problem.multiply_adds(tokens.len()))?;
        let dtype = problem.settings.out_dtype;
        let rounding = StepRounding::new(dtype, &scope.precision);

        let a = Activations::exact(problem.real_activations(&tokens)?);
        let product = multiply(&a, &OfExpert(&problem.weights, 0), &scope.precision)?;
        let bias = problem.bias.map(|bias| finite_values("bias", bias)).transpose()?;
        let biased = |sum: Approx, column: usize| match &bias {
            Some(bias) => (rounding.defined(sum) + Approx::exact(bias[column])).kept_in(DType::F32),
            None => sum,
        };

        Ok(vec![expect_output(&problem.output(), &tokens, &product, biased)?])
    }

    fn outputs(problem: &Problem) -> Vec<Output> {
        vec![problem.output()]
    }

    fn work(problem: &Problem) -> Work {
        Work::products(problem.multiply_adds(problem.tokens), problem.a.dtype().is_fp8())
    }

    fn bind<'a>(settings: Params, binder: &mut Binder<'a, '_>) -> Result<Problem<'a>> {
        let Params { mode, block_shape, out_dtype } = settings;
        require!(
            FLOAT.contains(&out_dtype),
            "`out_dtype` is {out_dtype}; expected bf16, f16 or f32"
        );
        require!(
            mode == Mode::W8a8 || out_dtype != DType::F32,
            "`out_dtype` is f32; `w8a16` needs bf16 or f16"
        );
        let (a_type, arithmetic) = match mode {
            Mode::W8a8 => (DType::E4M3, Arithmetic::W8a8),
            Mode::W8a16 => (out_dtype, Arithmetic::W8a16(out_dtype)),
        };
        let a = binder.required("a", &[a_type], &["M", "K"])?;
        let w = binder.required("w", &[DType::E4M3], &["N", "K"])?;
        binder.width("N")?;
        let depth = binder.width("K")?;
        let weights = Weights::new(
            "w",
            w,
            Some(binder.any_shape("w_scale", &[DType::F32])?),
            block_shape,
            arithmetic,
        )?;

        binder.define("K/bk", depth.div_ceil(block_shape[1]), "`block_shape`");
        let a_scale = (mode == Mode::W8a8)
            .then(|| binder.required("a_scale", &[DType::F32], &["M", "K/bk"]))
            .transpose()?;
        require!(
            a_scale.is_some() || binder.get("a_scale").is_none(),
            "`w8a16` takes no `a_scale`"
        );
        let bias = binder.optional("bias", FLOAT, &["N"])?;
        Ok(Problem { settings, a, a_scale, weights, bias, tokens: binder.size("M") })
    }

    fn params(problem: &Problem) -> Params {
        problem.settings.clone()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    /// `w8a8` multiplies FP8 by FP8. `w8a16` scales and rounds the weights to the type of `a`.
    pub mode: Mode,
    /// The rows and columns of `w` that share a scale.
    pub block_shape: [usize; 2],
    /// bf16, f16 or f32. With `w8a16`, the type of `a`.
    pub out_dtype: DType,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    W8a8,
    W8a16,
}

impl Default for Params {
    fn default() -> Self {
        Self { mode: Mode::W8a8, block_shape: [128, 128], out_dtype: DType::BF16 }
    }
}

pub struct Problem<'a> {
    pub settings: Params,
    pub a: Tensor<'a>,
    pub a_scale: Option<Tensor<'a>>,
    pub weights: Weights<'a>,
    pub bias: Option<Tensor<'a>>,
    pub tokens: usize,
}

impl<'a> Problem<'a> {
    fn output(&self) -> Output {
        Output::float("y", self.settings.out_dtype, &[self.tokens, self.weights.rows()])
            .along(&["token", "channel"])
    }

    fn multiply_adds(&self, tokens: usize) -> f64 {
        tokens as f64 * self.weights.w.view.count() as f64
    }

    /// The listed rows of `a`, times their scales.
    fn real_activations(&self, tokens: &[usize]) -> Result<Array2<f64>> {
        let mut a = gather("a", self.a, tokens.iter().copied())?;
        if let Some(scale) = self.a_scale {
            let scales = gather("a_scale", scale, tokens.iter().copied())?;
            let groups = a.axis_chunks_iter_mut(Axis(1), self.weights.block[1]);
            for (mut group, scales) in groups.zip(scales.columns()) {
                group *= &scales.insert_axis(Axis(1));
            }
        }
        Ok(a)
    }
}

const CONFUSIONS: &[Confusion] =
    &[Confusion::new("bias-ignored", "does not add the bias", |call| call.ignore("bias"))];
