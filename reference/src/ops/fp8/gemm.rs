//! `fp8_block_gemm`: activations times block-scaled FP8 weights.

use ndarray::Axis;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::product::{Activations, Arithmetic, Roundings, Weights};
use crate::bind::{Binder, FLOAT, finite_values, gather};
use crate::confusion::Confusion;
use crate::error::require;
use crate::expected::{Budget, require_room};
use crate::operation::{parse_params, require_affordable, to_params};
use crate::precision::U32;
use crate::{DType, Expected, Inputs, Operation, Output, Params, Result, Rule, Scope, Tensor};

pub(crate) const OPERATION: Operation = Operation {
    name: "fp8_block_gemm",
    inputs: &["a", "a_scale", "w", "w_scale", "bias"],
    outputs: &["y"],
    signature: |params, inputs| {
        let problem = Problem::bind(params, inputs)?;
        Ok((to_params(&problem.settings), vec![problem.output()]))
    },
    expect: |params, inputs, scope| Ok(vec![Problem::bind(params, inputs)?.expect(scope)?]),
    confusions: &[Confusion::new("bias-ignored", "does not add the bias", |call| {
        call.ignore("bias")
    })],
    ..Operation::with_settings::<Settings>()
};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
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

impl Default for Settings {
    fn default() -> Self {
        Self { mode: Mode::W8a8, block_shape: [128, 128], out_dtype: DType::BF16 }
    }
}

pub struct Problem<'a> {
    pub settings: Settings,
    pub a: Tensor<'a>,
    pub a_scale: Option<Tensor<'a>>,
    pub weights: Weights<'a>,
    pub bias: Option<Tensor<'a>>,
    pub tokens: usize,
}

impl<'a> Problem<'a> {
    pub fn bind(params: &Params, inputs: &Inputs<'a>) -> Result<Self> {
        let settings @ Settings { mode, block_shape, out_dtype } = parse_params(params)?;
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
        let mut binder = Binder::new(inputs, OPERATION.inputs)?;
        let (a, w) = (
            binder.required("a", &[a_type], &["M", "K"])?,
            binder.required("w", &[DType::E4M3], &["N", "K"])?,
        );
        let (_, depth) = (binder.width("N")?, binder.width("K")?);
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
            a_scale.is_some() || inputs.get("a_scale").is_none(),
            "`w8a16` takes no `a_scale`"
        );
        let bias = binder.optional("bias", &[out_dtype], &["N"])?;
        Ok(Self { settings, a, a_scale, weights, bias, tokens: binder.size("M") })
    }

    fn output(&self) -> Output {
        Output::float("y", self.settings.out_dtype, &[self.tokens, self.weights.rows()])
            .along(&["token", "channel"])
    }

    fn expect(&self, scope: &Scope) -> Result<Expected> {
        let (tokens, width, dtype) =
            (scope.tokens(self.tokens), self.weights.rows(), self.settings.out_dtype);
        require_room("y", tokens.len(), width.max(self.weights.depth()))?;
        require_affordable(tokens.len() as f64 * self.weights.w.view.count() as f64)?;
        let mut a = gather("a", self.a, tokens.iter().copied())?;
        if let Some(scale) = self.a_scale {
            let scales = gather("a_scale", scale, tokens.iter().copied())?;
            for (mut group, scales) in
                a.axis_chunks_iter_mut(Axis(1), self.weights.block[1]).zip(scales.columns())
            {
                group *= &scales.insert_axis(Axis(1));
            }
        }
        let product = self.weights.multiply(&Activations::exact(a), 0, &scope.precision)?;
        let bias = self.bias.map(|bias| finite_values("bias", bias)).transpose()?;
        let roundings = Roundings::new(dtype, &scope.precision);

        Expected::by_rows(
            &self.output(),
            Rule::independent(product.len()),
            &tokens,
            |token, row| {
                for (column, (element, &(mut value, mut budget))) in
                    row.iter_mut().zip(product.row(token)).enumerate()
                {
                    if let Some(bias) = &bias {
                        (value, budget) = roundings.defined((value, budget));
                        value += bias[column];
                        budget = budget + Budget::rounding(U32, value);
                    }
                    *element = budget.finish(value, dtype);
                }
                Ok(())
            },
        )
    }
}
