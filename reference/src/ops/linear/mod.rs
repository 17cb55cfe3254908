//! `linear`: activations times weights in any of the formats of `crate::weights`.
//!
//! ```text
//! y[m, n] = round(Σ_k A[m, k] · W[n, k] + bias[n])
//! ```
//!
//! A and W are the real values of `a` and `w`, and neither is rounded.

mod probes;

use ndarray::Array2;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::product::{Activations, expect_output, multiply};
use crate::approx::{Approx, StepRounding};
use crate::bind::{Binder, FLOAT, finite_values};
use crate::error::require;
use crate::expected::require_room;
use crate::probe::Probe;
use crate::scope::require_affordable;
use crate::simd::rows_mut;
use crate::weights::confusions::{TakesWeights, with_weight_confusions};
use crate::weights::{
    ActivationFormat, DEFAULT_GROUP_SIZE, Dequantized, Description, Matrix, Packing, TensorNames,
    WeightFormat,
};
use crate::{Approximation, Confusion, DType, Expected, Op, Output, Result, Scope, Tensor, Work};

pub struct Linear;

impl Op for Linear {
    const NAME: &str = "linear";
    const INPUTS: &[&str] = &[
        "a", "a_scale", "a_zero", "a_global", "w", "w_scale", "w_zero", "w_group", "w_global",
        "bias",
    ];
    const OUTPUTS: &[&str] = &["y"];
    const CONFUSIONS: &[Confusion] = CONFUSIONS;
    const APPROXIMATIONS: &[Approximation] = &[];
    const PROBE: Option<Probe> = Some(probes::probe);

    type Params = Params;
    type Problem<'a> = Problem<'a>;

    fn expect(problem: &Problem, scope: &Scope) -> Result<Vec<Expected>> {
        let Problem { settings, a, w, out_dtype, .. } = problem;
        let tokens = scope.tokens(a.rows);
        require_room("y", tokens.len(), w.rows.max(w.depth))?;
        require_affordable(problem.multiply_adds(tokens.len()))?;
        let rounding = StepRounding::new(*out_dtype, &scope.precision);

        let weights =
            Dequantized::new(w, 0, (settings.a_format, problem.float_type()), &scope.precision);
        let a = Activations::exact(problem.real_activations(&tokens)?);
        let product = multiply(&a, &weights, &scope.precision)?;
        let bias = problem.bias.map(|bias| finite_values("bias", bias)).transpose()?;
        let finished = |sum: Approx, column: usize| {
            let sum = if w.scales_whole_sums() { rounding.optional_unscaled(sum) } else { sum };
            let Some(bias) = &bias else { return sum };
            // A kernel may take the bias in the output's type.
            let bias = rounding.optional_conversion(bias[column]);
            (rounding.optional(sum) + bias).kept_in(DType::F32)
        };

        Ok(vec![expect_output(&problem.output(), &tokens, &product, finished)?])
    }

    fn outputs(problem: &Problem) -> Vec<Output> {
        vec![problem.output()]
    }

    fn work(problem: &Problem) -> Work {
        let is_narrow = problem.settings.a_format != ActivationFormat::Float;
        Work::products(problem.multiply_adds(problem.a.rows), is_narrow)
    }

    fn bind<'a>(settings: Params, binder: &mut Binder<'a, '_>) -> Result<Problem<'a>> {
        let Params { format, group_size, a_format, .. } = settings;
        a_format.require_partner("format", format)?;
        let matrix = |names, format, group_size| {
            Description { names, format, group_size, packing: Packing::Plain, has_experts: false }
                .bind(binder)
        };
        let a = matrix(TensorNames::A, a_format.stored_as(), -1)?;
        let w = matrix(TensorNames::W, format, group_size)?;
        w.require_rows()?;
        require!(
            a.depth == w.depth,
            "a row of `a` has {} values, and one of `w` {}",
            a.depth,
            w.depth
        );
        let [a_type, w_type] = [a, w].map(|matrix| matrix.codes.tensor.dtype());
        require!(
            !format.is_float() || a_type == w_type,
            "`a` has type {a_type} and `w` {w_type}; the `format` {format} needs one type for both"
        );
        let usual = if a_format == ActivationFormat::Float { a_type } else { DType::BF16 };
        let out_dtype = settings.out_dtype.unwrap_or(usual);
        require!(
            FLOAT.contains(&out_dtype),
            "`out_dtype` is {out_dtype}; expected bf16, f16 or f32"
        );
        binder.define("N", w.rows, "`w`");
        let bias = binder.optional("bias", FLOAT, &["N"])?;
        Ok(Problem { settings, a, w, bias, out_dtype })
    }

    fn params(problem: &Problem) -> Params {
        Params { out_dtype: Some(problem.out_dtype), ..problem.settings }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    /// How the weights are stored.
    pub format: WeightFormat,
    /// The columns that share a scale in `int4` and `int8`. -1 is a whole row.
    pub group_size: i64,
    /// How the activations are stored. `int8` has one scale for each row.
    pub a_format: ActivationFormat,
    /// bf16, f16 or f32. Default: the type of a float `a`, and otherwise bf16.
    pub out_dtype: Option<DType>,
}

impl Default for Params {
    fn default() -> Self {
        Self {
            format: WeightFormat::Float,
            group_size: DEFAULT_GROUP_SIZE,
            a_format: ActivationFormat::Float,
            out_dtype: None,
        }
    }
}

pub struct Problem<'a> {
    pub settings: Params,
    pub a: Matrix<'a>,
    pub w: Matrix<'a>,
    pub bias: Option<Tensor<'a>>,
    pub out_dtype: DType,
}

impl Problem<'_> {
    fn output(&self) -> Output {
        Output::float("y", self.out_dtype, &[self.a.rows, self.w.rows]).along(&["token", "channel"])
    }

    pub fn multiply_adds(&self, tokens: usize) -> f64 {
        tokens as f64 * self.w.rows as f64 * self.w.depth as f64
    }

    /// The type to which a kernel may widen its operands.
    pub fn float_type(&self) -> DType {
        match self.settings.a_format {
            ActivationFormat::Float => self.a.codes.tensor.dtype(),
            _ => self.out_dtype,
        }
    }

    fn real_activations(&self, tokens: &[usize]) -> Result<Array2<f64>> {
        let mut values = Array2::zeros((tokens.len(), self.a.depth));
        for (token, into) in tokens.iter().zip(rows_mut(values.view_mut())) {
            self.a.finite_values(&self.a.row(0, *token)?, *token, into)?;
        }
        Ok(values)
    }
}

impl TakesWeights for Linear {
    fn matrices<'a, 'b>(problem: &'b mut Self::Problem<'a>) -> Vec<&'b mut Matrix<'a>> {
        vec![&mut problem.w]
    }
}

const CONFUSIONS: &[Confusion] = with_weight_confusions![
    Linear;
    Confusion::new("bias-ignored", "does not add the bias", |call| call.ignore("bias")),
    Confusion::new("activation-zeros-ignored", "ignores `a_zero`", |call| call.ignore("a_zero")),
    Confusion::computed("activation-global-scale-ignored", "ignores `a_global`", |call, scope| {
        let mut problem = call.problem::<Linear>()?;
        problem.a.global.take()?;
        Linear::expect(&problem, scope).ok()
    }),
];
