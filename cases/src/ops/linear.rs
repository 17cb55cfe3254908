//! The cases of `linear` and `weight_dequantize`.

use anyhow::{Context, Result};
use kernproof_reference::DType;
use kernproof_reference::call::Call;
use kernproof_reference::ops::{linear, weight_dequantize};
use kernproof_reference::weights::{ActivationFormat, TensorNames, WeightFormat};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::formats::{Companions, Formatted};
use super::weights::operand_values;
use crate::Tag;
use crate::builder::{InputBuilder, Name};
use crate::common::{Common, Design};
use crate::cost::Cost;
use crate::footprint::{Footprint, product};
use crate::knobs::MAX_WIDTH;
use crate::random::Random;
use crate::recipe::{Link, Recipe};
use crate::shrink::{Change, any_or_aligned};
use crate::step::Step;
use crate::values::{either_sign, fill_with, one_or_two};

/// Vocabularies reach this number of rows.
const MAX_ROWS: usize = 1 << 18;
/// ggml quantizes blocks of this number of activations.
pub const GGML_BLOCK: usize = 32;

/// An activation of a tight case. A row has one magnitude, which every quantizer holds. ggml keeps its step
/// in f16, so beside its formats each block has whole multiples of 1/64, up to 127 of them.
pub fn tight_activation(format: WeightFormat, column: usize) -> f64 {
    match format.is_ggml() {
        true if column.is_multiple_of(GGML_BLOCK) => 127.0 / 64.0,
        true => 1.0,
        false => 1.5,
    }
}

/// A row of the weights of a tight case, which has one term.
pub fn single_term(random: Random, _: usize, signs: &mut [f64]) -> f64 {
    signs[random.below(0, signs.len())] = either_sign(random, 0);
    one_or_two(random, 0)
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Linear {
    /// K, the columns of the weights.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    in_features: usize,
    /// N, the rows of the weights.
    #[schemars(range(min = 1, max = MAX_ROWS))]
    out_features: usize,
    /// Adds the input `bias`.
    bias: bool,
    /// `int8` activations get zero points.
    activation_zeros: bool,
    #[serde(flatten)]
    companions: Companions,
}

impl Default for Linear {
    fn default() -> Self {
        Self {
            in_features: 128,
            out_features: 128,
            bias: false,
            activation_zeros: false,
            companions: Companions::default(),
        }
    }
}

impl Linear {
    fn weights(&self, params: &linear::Params) -> Formatted<'static> {
        let plain =
            Formatted::new(TensorNames::W, params.format, [self.out_features, self.in_features]);
        Formatted { group_size: params.group_size, companions: self.companions, ..plain }
    }

    fn activations(&self, params: &linear::Params, tokens: usize) -> Formatted<'static> {
        let plain =
            Formatted::new(TensorNames::A, params.a_format.stored_as(), [tokens, self.in_features]);
        let companions = Companions {
            zero_points: self.activation_zeros,
            scale_dtype: Some(DType::F32),
            ..plain.companions
        };
        Formatted { companions, ..plain }
    }

    fn add_activations(
        &self,
        builder: &mut InputBuilder,
        params: &linear::Params,
    ) -> Result<Vec<Name>> {
        let Common { dtype, design, spread, .. } = *builder.common;
        let a = Formatted { size: spread, ..self.activations(params, builder.tokens()?) };
        if params.a_format == ActivationFormat::Float {
            let fill = |random: Random, _: usize, row: &mut [f64]| match design {
                Design::Tight => fill_with(row, |at| {
                    tight_activation(params.format, at) * either_sign(random, at)
                }),
                _ => operand_values(design, random, spread, row),
            };
            return Ok(vec![builder.generate("a", dtype, &[a.rows, a.depth], fill)?]);
        }
        let signs = |random: Random, _: usize, row: &mut [f64]| {
            fill_with(row, |at| either_sign(random, at));
            one_or_two(random, 0)
        };
        if design == Design::Tight { Formatted { size: 1.0, tight: Some(&signs), ..a } } else { a }
            .add(builder)
    }
}

impl Recipe for Linear {
    type Op = linear::Linear;
    const DESIGNS: &[Design] = &[Design::Normal, Design::Flat, Design::Edges, Design::Tight];
    const LINKS: &[Link] = &[Link::Default { param: "out_dtype", knob: "dtype" }];
    const TAGS: &[(Tag, &str)] = &[];

    fn check(&self, _: &Common) -> Result<()> {
        Ok(())
    }

    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>> {
        let params = builder.step.params()?;
        let weights = self.weights(&params);
        let mut inputs = match builder.common.design {
            Design::Tight => {
                Formatted { size: 0.5, tight: Some(&single_term), ..weights }.add(builder)?
            }
            _ => weights.add(builder)?,
        };
        inputs.extend(self.add_activations(builder, &params)?);
        if self.bias {
            inputs.push(builder.noise("bias", &[self.out_features], builder.common.spread)?);
        }
        builder.call(&inputs)
    }

    fn cost(&self, step: &Step) -> Cost {
        let Self { in_features: depth, out_features: rows, .. } = *self;
        let tokens = step.common().queries();
        Cost {
            elements: product(&[2, depth, rows]) + product(&[tokens, depth + rows]),
            products: product(&[2, tokens, depth, rows]),
        }
    }

    fn footprint(&self, step: &Step) -> Result<Footprint> {
        let (params, dtype, tokens) =
            (step.params()?, step.common().dtype, step.common().queries());
        let footprint = self.weights(&params).count(Footprint::new(step), dtype, 1)?;
        let footprint = self.activations(&params, tokens).count(footprint, dtype, 1)?;
        let judged = footprint.judged(tokens);
        Ok(footprint
            .sampled_output("y", params.out_dtype.unwrap_or(dtype), &[tokens, self.out_features])
            .reference_holds("a", &[judged, self.in_features])
            .multiply_adds(tokens, product(&[self.out_features, self.in_features])))
    }

    fn smaller(&self) -> Vec<Change> {
        [
            any_or_aligned("out_features", self.out_features),
            any_or_aligned("in_features", self.in_features),
        ]
        .concat()
    }

    fn can_be_tight(&self, _: &Step) -> Result<bool> {
        Ok(!self.bias)
    }
}

/// The rows of the weights are the tokens of the batch.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Dequantize {
    /// K, the columns of the weights.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    in_features: usize,
    #[serde(flatten)]
    companions: Companions,
}

impl Default for Dequantize {
    fn default() -> Self {
        Self { in_features: 128, companions: Companions::default() }
    }
}

impl Dequantize {
    fn weights(&self, step: &Step) -> Result<Formatted<'static>> {
        let weight_dequantize::Params { format, group_size, packing, .. } = step.params()?;
        let size = [step.common().queries(), self.in_features];
        let plain =
            Formatted::new(TensorNames::W, format.context("parameter `format` is missing")?, size);
        Ok(Formatted {
            group_size,
            packing,
            companions: self.companions,
            has_any_scales: true,
            ..plain
        })
    }
}

impl Recipe for Dequantize {
    type Op = weight_dequantize::WeightDequantize;
    const DESIGNS: &[Design] = &[Design::Normal, Design::Edges];
    const LINKS: &[Link] = &[Link::Default { param: "out_dtype", knob: "dtype" }];
    const TAGS: &[(Tag, &str)] = &[];

    fn check(&self, _: &Common) -> Result<()> {
        Ok(())
    }

    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>> {
        let inputs = self.weights(&builder.step)?.add(builder)?;
        builder.call(&inputs)
    }

    fn cost(&self, step: &Step) -> Cost {
        Cost::of_elements(product(&[3, step.common().queries(), self.in_features]))
    }

    fn footprint(&self, step: &Step) -> Result<Footprint> {
        let (weights, out_dtype) =
            (self.weights(step)?, step.params::<weight_dequantize::Params>()?.out_dtype);
        let footprint = weights.count(Footprint::new(step), step.common().dtype, 1)?;
        Ok(footprint.output("y", out_dtype, &[weights.rows, weights.depth]))
    }

    fn smaller(&self) -> Vec<Change> {
        any_or_aligned("in_features", self.in_features)
    }
}
