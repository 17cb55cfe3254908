//! The cases of `fused_moe`.

use anyhow::Result;
use kernproof_reference::call::Call;
use kernproof_reference::ops::gated_activation::Layout;
use kernproof_reference::ops::moe::fused::{self, ExpertActivation, Quant};
use kernproof_reference::weights::{ActivationFormat, TensorNames, WeightFormat};
use kernproof_reference::{DType, nvfp4};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::formats::{Companions, Formatted};
use super::linear::{GGML_BLOCK, single_term, tight_activation};
use super::moe::{Experts, Routing};
use super::weights::{Weights, operand_values};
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
use crate::values::{EXACT, either_sign, fill_with, one_or_two};

/// The weights of a tight case. Every gate is then at least 14, where its sigmoid is 1, and every h is
/// a power of two times the same number, so that its FP8 code is exact.
const TIGHT_W1: f64 = 8.0;
const TIGHT_W2: f64 = 1.0 / 1024.0;
/// In the formats of `linear`, the first weights are this. Every h of a token then has one magnitude, far
/// from every boundary between codes or scales.
const TIGHT_FORMATTED_W1: f64 = 16.0;
/// NVFP4 activations are scaled for a largest x and h of these sizes, at a `spread` of 1.
const CALIBRATED_AMAX: [f64; 2] = [5.0, 20.0];

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Fused {
    #[serde(flatten)]
    experts: Experts,
    /// The hidden size.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    in_features: usize,
    /// The width of an expert.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    out_features: usize,
    /// Which experts the tokens choose.
    routing: Routing,
    /// Adds the inputs `w1_bias` and `w2_bias`.
    bias: bool,
    /// The type of `topk_weights`, if it is not f32.
    side_dtype: Option<DType>,
    #[serde(flatten)]
    companions: Companions,
}

impl Default for Fused {
    fn default() -> Self {
        Self {
            experts: Experts::default(),
            in_features: 128,
            out_features: 128,
            routing: Routing::Random,
            bias: false,
            side_dtype: None,
            companions: Companions::default(),
        }
    }
}

impl Fused {
    /// The rows and the columns of `w1` and of `w2`.
    fn sizes(&self, params: &fused::Params) -> [[usize; 2]; 2] {
        let Self { in_features: hidden, out_features: width, .. } = *self;
        [[params.projections() * width, hidden], [hidden, width]]
    }

    /// Adds weights that are floats or block FP8.
    fn add_floats(
        &self,
        builder: &mut InputBuilder,
        params: &fused::Params,
        used: &[usize],
    ) -> Result<Vec<Name>> {
        let block = (params.quant != Quant::None).then_some(params.block_shape);
        let kinds = [(["w1", "w1_scale"], TIGHT_W1), (["w2", "w2_scale"], TIGHT_W2)];
        let mut inputs = Vec::new();
        for ((names, tight_size), [rows, depth]) in kinds.into_iter().zip(self.sizes(params)) {
            let shape = &[self.experts.count()?, rows, depth];
            let weights = Weights { names, shape, block, used: Some(used) };
            inputs.extend(match builder.common.design {
                Design::Tight => weights.add_single_terms(builder, tight_size)?,
                _ => weights.add(builder)?,
            });
        }
        Ok(inputs)
    }

    /// `w1` and `w2` in a format of `linear`.
    fn matrices(&self, params: &fused::Params, format: WeightFormat) -> [Formatted<'static>; 2] {
        let [first, second] = self.sizes(params);
        [(TensorNames::W1, first), (TensorNames::W2, second)].map(|(names, size)| Formatted {
            group_size: params.group_size,
            companions: self.companions,
            is_interleaved: params.layout == Layout::Interleaved,
            ..Formatted::new(names, format, size)
        })
    }

    fn add_formatted(
        &self,
        builder: &mut InputBuilder,
        (params, format): (&fused::Params, WeightFormat),
        used: &[usize],
    ) -> Result<Vec<Name>> {
        let Common { design, spread, .. } = *builder.common;
        let experts = Some((self.experts.count()?, used));
        let [mut w1, mut w2] =
            self.matrices(params, format).map(|own| Formatted { experts, ..own });
        // Under ggml, an up projection takes the one large activation of a block, and a gate another.
        let gate_or_up = |random: Random, row: usize, signs: &mut [f64]| {
            let is_up = if params.layout == Layout::Halves {
                row >= self.out_features
            } else {
                row % 2 == 1
            };
            let mut column = random.below(0, signs.len());
            if format.is_ggml() {
                column = if is_up { column - column % GGML_BLOCK } else { column | 1 };
            }
            signs[column] = if is_up { either_sign(random, 0) } else { 1.0 };
            1.0
        };
        if design == Design::Tight {
            w1 = Formatted { size: TIGHT_FORMATTED_W1, tight: Some(&gate_or_up), ..w1 };
            w2 = Formatted { size: TIGHT_W2, tight: Some(&single_term), ..w2 };
        }
        let mut inputs = [w1.add(builder)?, w2.add(builder)?].concat();
        if params.a_format == ActivationFormat::Nvfp4 {
            let sizes = [CALIBRATED_AMAX[0] * spread, CALIBRATED_AMAX[1] * spread * spread];
            for (name, amax) in ["x_global_inv", "h_global_inv"].into_iter().zip(sizes) {
                let value =
                    if design == Design::Tight { 0.5 } else { f64::from(nvfp4::UNIT_AMAX) / amax };
                inputs.push(builder.generate(name, DType::F32, &[1], |_, _, row| row.fill(value))?);
            }
        }
        Ok(inputs)
    }
}

impl Recipe for Fused {
    type Op = fused::FusedMoe;
    const DESIGNS: &[Design] = &[Design::Normal, Design::Flat, Design::Spikes, Design::Tight];
    const LINKS: &[Link] = &[];
    const TAGS: &[(Tag, &str)] = &[];

    fn check(&self, _: &Common) -> Result<()> {
        Ok(())
    }

    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>> {
        let Common { dtype, design, spread, .. } = *builder.common;
        let hidden = self.in_features;
        let params: fused::Params = builder.step.params()?;
        let format = params.quant.format();
        let tokens = builder.tokens()?;
        let experts = self.experts.count()?;
        let used = self.experts.add_choices(builder, self.routing)?;
        let choices = [tokens, self.experts.top_k()?];
        let weights_type = self.side_dtype.unwrap_or(DType::F32);
        let mut inputs = vec![
            "topk_ids",
            builder.generate("topk_weights", weights_type, &choices, |random, token, row| {
                // In a tight case one expert of each token counts, so that their sum is exact.
                fill_with(row, |at| match design {
                    Design::Tight => f64::from(at == token % choices[1]),
                    _ => 0.1 + random.uniform(at),
                })
            })?,
            builder.generate("x", dtype, &[tokens, hidden], |random, _, row| {
                operand_values(design, random, spread, row);
                match design {
                    Design::Spikes => keep_one_in_each_group(
                        row,
                        params.block_shape[1].max(1),
                        random.named("spike"),
                    ),
                    Design::Tight => fill_with(row, |at| match format {
                        Some(format) => tight_activation(format, at) * one_or_two(random, 0),
                        None => EXACT * one_or_two(random, at),
                    }),
                    _ => {}
                }
            })?,
        ];
        inputs.extend(match format {
            Some(format) => self.add_formatted(builder, (&params, format), &used)?,
            None => self.add_floats(builder, &params, &used)?,
        });
        if self.bias {
            inputs.push(builder.noise("w1_bias", &[experts, self.sizes(&params)[0][0]], spread)?);
            inputs.push(builder.noise("w2_bias", &[experts, hidden], spread)?);
        }
        builder.call(&inputs)
    }

    fn cost(&self, step: &Step) -> Cost {
        let expert = product(&[3, self.in_features, self.out_features]);
        let choices = product(&[step.common().queries(), self.experts.top_k().unwrap_or(1)]);
        let experts = self.experts.count().unwrap_or(1) as f64;
        Cost { elements: expert * choices.min(experts), products: expert * choices }
    }

    fn footprint(&self, step: &Step) -> Result<Footprint> {
        let Self { in_features: hidden, out_features: width, .. } = *self;
        let dtype = step.common().dtype;
        let params: fused::Params = step.params()?;
        let tokens = step.common().queries();
        let top_k = self.experts.top_k()?;
        let used = self.experts.surely_used(tokens, self.routing)?;
        let w1_rows = params.projections() * width;
        let footprint = Footprint::new(step).input("x", dtype, &[tokens, hidden]);
        let footprint = match params.quant.format() {
            Some(format) => {
                let [w1, w2] = self.matrices(&params, format);
                w2.count(w1.count(footprint, dtype, used)?, dtype, used)?
            }
            None => {
                let stored = if params.quant == Quant::None { dtype } else { DType::E4M3 };
                footprint.input("w1", stored, &[used, w1_rows, hidden]).input(
                    "w2",
                    stored,
                    &[used, hidden, width],
                )
            }
        };
        let judged = footprint.judged(tokens);
        Ok(footprint
            .sampled_output("y", dtype, &[tokens, hidden])
            .reference_holds("y", &[judged, top_k, hidden.max(w1_rows)])
            .multiply_adds(tokens, product(&[top_k, hidden, w1_rows + width])))
    }

    fn smaller(&self) -> Vec<Change> {
        [
            self.experts.smaller(),
            any_or_aligned("in_features", self.in_features),
            any_or_aligned("out_features", self.out_features),
        ]
        .concat()
    }

    fn can_be_tight(&self, step: &Step) -> Result<bool> {
        let fused::Params { quant, activation, limit, alpha, up_offset, .. } = step.params()?;
        // No square is 127 times a power of two.
        let is_ggml = quant.format().is_some_and(WeightFormat::is_ggml);
        let is_exact = !is_ggml || activation != ExpertActivation::Relu2;
        Ok(!self.bias && is_exact && limit.is_none() && alpha >= 1.0 && up_offset == 0.0)
    }
}

/// Leaves one term in each group. Its FP8 code is then exact, and so is the first product.
fn keep_one_in_each_group(row: &mut [f64], group_size: usize, random: Random) {
    for (number, group) in row.chunks_mut(group_size).enumerate() {
        let kept = random.below(number, group.len());
        let spike = group[kept] * (group.len() as f64).sqrt();
        group.fill(0.0);
        group[kept] = spike;
    }
}
