//! The cases of `fp8_quantize` and `fp8_block_gemm`.

use anyhow::Result;
use kernproof_reference::call::Call;
use kernproof_reference::ops::fp8::gemm::{self, Mode};
use kernproof_reference::ops::fp8::quantize;
use kernproof_reference::{DType, Format};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::weights::{CODE_SPREAD, Weights, add_scales, magnitude, operand_values};
use crate::Tag;
use crate::builder::{InputBuilder, Name};
use crate::common::{Common, Design};
use crate::cost::Cost;
use crate::footprint::{Footprint, product};
use crate::knobs::MAX_WIDTH;
use crate::recipe::{Link, Recipe};
use crate::shrink::{Change, any_or_aligned};
use crate::step::Step;
use crate::values::{fill_with, rounding_edges};

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Quantize {
    /// The columns of `x`.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    in_features: usize,
    /// Adds the input `scale`, which clips some values.
    static_scale: bool,
}

impl Default for Quantize {
    fn default() -> Self {
        Self { in_features: 128, static_scale: false }
    }
}

impl Recipe for Quantize {
    type Op = quantize::Fp8Quantize;
    const DESIGNS: &[Design] = &[Design::Normal, Design::Edges];
    const LINKS: &[Link] = &[];
    const TAGS: &[(Tag, &str)] = &[];

    fn check(&self, _: &Common) -> Result<()> {
        Ok(())
    }

    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>> {
        let common = builder.common;
        let shape = [builder.tokens()?, self.in_features];
        let params: quantize::Params = builder.step.params()?;
        let ([rows, columns], scale_shape) = params.cells(shape)?;
        let largest = f64::from(params.largest());
        let edges = rounding_edges(params.format).into_iter().map(f64::from);
        let edges = Vec::from_iter(edges.filter(|x| x.abs() <= largest));
        let cells = builder.random.named("cells");
        let mut inputs =
            vec![builder.generate("x", common.dtype, &shape, |random, row, values| {
                random.fill(common.spread, values);
                for (across, values) in values.chunks_mut(columns).enumerate() {
                    let cell = cells.at(row / rows).at(across);
                    match (common.design, cell.below(1, 6)) {
                        (Design::Edges, 0) if scale_shape != [1] => values.fill(0.0),
                        (Design::Edges, 1) if scale_shape != [1] => {
                            values.iter_mut().for_each(|x| *x *= 1e-6)
                        }
                        // The scale is a power of two, so ties stay ties. The largest value comes last.
                        (Design::Edges, _) => {
                            let scale = libm::exp2(cell.below(2, 5) as f64 - 5.0);
                            fill_with(values, |at| {
                                edges[random.at(across).below(at, edges.len())] * scale
                            });
                            values[values.len() - 1] = -largest * scale;
                        }
                        _ => values.iter_mut().for_each(|x| *x *= magnitude(cell, 0)),
                    }
                }
            })?];
        if self.static_scale {
            inputs.push(add_scales(builder, "scale", &scale_shape, common.spread / largest)?);
        }
        builder.call(&inputs)
    }

    fn cost(&self, step: &Step) -> Cost {
        Cost::of_elements(product(&[2, step.common().queries(), self.in_features]))
    }

    fn footprint(&self, step: &Step) -> Result<Footprint> {
        let shape = [step.common().queries(), self.in_features];
        let format = step.params::<quantize::Params>()?.format;
        let codes = if format == Format::E4M3Fn { DType::E4M3 } else { DType::F32 };
        Ok(Footprint::new(step).input("x", step.common().dtype, &shape).output("q", codes, &shape))
    }

    fn smaller(&self) -> Vec<Change> {
        any_or_aligned("in_features", self.in_features)
    }
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Gemm {
    /// K, the columns of the weights.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    in_features: usize,
    /// N, the rows of the weights.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    out_features: usize,
    /// Adds the input `bias`.
    bias: bool,
}

impl Default for Gemm {
    fn default() -> Self {
        Self { in_features: 128, out_features: 128, bias: false }
    }
}

impl Recipe for Gemm {
    type Op = gemm::Fp8BlockGemm;
    const DESIGNS: &[Design] = &[Design::Normal, Design::Flat, Design::Tight];
    const LINKS: &[Link] = &[Link::Default { param: "out_dtype", knob: "dtype" }];
    const TAGS: &[(Tag, &str)] = &[];

    fn check(&self, _: &Common) -> Result<()> {
        Ok(())
    }

    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>> {
        let Common { design, spread, .. } = *builder.common;
        let Self { in_features: depth, out_features: rows, bias } = *self;
        let gemm::Params { mode, block_shape, out_dtype } = builder.step.params()?;
        let tokens = builder.tokens()?;
        let shape = &[rows, depth];
        let weights =
            Weights { names: ["w", "w_scale"], shape, block: Some(block_shape), used: None };
        let mut inputs = match design {
            Design::Tight => weights.add_single_terms(builder, 0.5)?,
            _ => weights.add(builder)?,
        };
        let (a_type, a_spread) =
            if mode == Mode::W8a8 { (DType::E4M3, CODE_SPREAD) } else { (out_dtype, spread) };
        inputs.push(builder.generate("a", a_type, &[tokens, depth], |random, _, row| {
            operand_values(design, random, a_spread, row)
        })?);
        if mode == Mode::W8a8 {
            let shape = [tokens, depth.div_ceil(block_shape[1].max(1))];
            inputs.push(add_scales(builder, "a_scale", &shape, spread / CODE_SPREAD)?);
        }
        if bias {
            inputs.push(
                builder.generate("bias", out_dtype, &[rows], |random, _, row| {
                    random.fill(spread, row)
                })?,
            );
        }
        builder.call(&inputs)
    }

    fn cost(&self, step: &Step) -> Cost {
        let Self { in_features: depth, out_features: rows, .. } = *self;
        let tokens = step.common().queries();
        Cost {
            elements: product(&[depth, rows]) + product(&[tokens, depth + rows]),
            products: product(&[tokens, depth, rows]),
        }
    }

    fn footprint(&self, step: &Step) -> Result<Footprint> {
        let Self { in_features: depth, out_features: rows, .. } = *self;
        let gemm::Params { mode, out_dtype, .. } = step.params()?;
        let tokens = step.common().queries();
        let footprint = Footprint::new(step);
        let judged = footprint.judged(tokens);
        Ok(footprint
            .input("w", DType::E4M3, &[rows, depth])
            .input("a", if mode == Mode::W8a8 { DType::E4M3 } else { out_dtype }, &[tokens, depth])
            .sampled_output("y", out_dtype, &[tokens, rows])
            .reference_holds("a", &[judged, depth])
            .multiply_adds(tokens, product(&[rows, depth])))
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

/// The optional quantizer that ends a row-wise operation.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct FusedQuantizer {
    /// With the parameter `quantize`, adds the input `scale`, which clips some values.
    static_scale: bool,
    #[serde(rename = "params.quantize")]
    quantize: Option<quantize::Params>,
}

impl FusedQuantizer {
    /// Adds `scale`, if there is one, for a result of this shape and of about this size.
    pub fn add(
        &self,
        builder: &mut InputBuilder,
        shape: [usize; 2],
        size: f64,
    ) -> Result<Option<Name>> {
        let Some(params) = self.quantize.filter(|_| self.static_scale) else { return Ok(None) };
        let scale = size / f64::from(params.largest());
        add_scales(builder, "scale", &params.cells(shape)?.1, scale).map(Some)
    }

    /// Counts the result.
    pub fn count(&self, footprint: Footprint, dtype: DType, shape: [usize; 2]) -> Footprint {
        match self.quantize {
            Some(_) => footprint.sampled_output("q", DType::E4M3, &shape),
            None => footprint.sampled_output("y", dtype, &shape),
        }
    }
}
