//! The cases of `block_quantize`.

use anyhow::{Context, Result};
use kernproof_reference::call::Call;
use kernproof_reference::ops::block_quantize;
use kernproof_reference::weights::{ActivationFormat, WeightFormat};
use kernproof_reference::{DType, Format, nvfp4};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::weights::magnitude;
use crate::Tag;
use crate::builder::InputBuilder;
use crate::common::{Common, Design};
use crate::cost::Cost;
use crate::footprint::{Footprint, product};
use crate::knobs::MAX_WIDTH;
use crate::random::Random;
use crate::recipe::{Link, Recipe};
use crate::shrink::{Change, any_or_aligned};
use crate::step::Step;
use crate::values::{either_sign, fill_with, rounding_edges};

/// The fractions at which some `scale_rounding` doubles a scale.
const THRESHOLDS: [f64; 5] = [1.0, 1.5, 1.75, 1.9375, 2.0];
/// The largest value of the design `normal`, for a `spread` of 1, is a little above this. So a few of
/// NVFP4's block scales saturate.
const CALIBRATED_AMAX: f64 = 11.0;

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct BlockQuantize {
    /// The columns of `x`.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    in_features: usize,
}

impl Default for BlockQuantize {
    fn default() -> Self {
        Self { in_features: 128 }
    }
}

fn format_of(step: &Step) -> Result<WeightFormat> {
    let format =
        step.params::<block_quantize::Params>()?.format.context("parameter `format` is missing")?;
    Ok(ActivationFormat::from(format).stored_as())
}

impl Recipe for BlockQuantize {
    type Op = block_quantize::BlockQuantize;
    const DESIGNS: &[Design] = &[Design::Normal, Design::Edges];
    const LINKS: &[Link] = &[];
    const TAGS: &[(Tag, &str)] = &[];

    fn check(&self, _: &Common) -> Result<()> {
        Ok(())
    }

    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>> {
        let Common { dtype, design, spread, .. } = *builder.common;
        let format = format_of(&builder.step)?;
        let elements = format.code_format().unwrap_or(Format::E2M1);
        let edges = rounding_edges(elements).into_iter().map(f64::from);
        let edges = Vec::from_iter(edges.filter(|x| x.abs() <= elements.largest()));
        let shape = [builder.tokens()?, self.in_features];
        let mut inputs = vec![builder.generate("x", dtype, &shape, |random, _, row| {
            for (number, block) in row.chunks_mut(format.block().0).enumerate() {
                let random = random.at(number);
                random.fill(spread * magnitude(random, 0), block);
                if design == Design::Edges {
                    edge_block(random.named("edges"), &edges, elements.largest(), dtype, block);
                }
            }
        })?];
        if format == WeightFormat::Nvfp4 {
            // Under a power of two, a tie stays a tie.
            let global_inv = if design == Design::Edges {
                4.0
            } else {
                f64::from(nvfp4::UNIT_AMAX) / (CALIBRATED_AMAX * spread)
            };
            inputs.push(
                builder
                    .generate("global_inv", DType::F32, &[1], |_, _, row| row.fill(global_inv))?,
            );
        }
        builder.call(&inputs)
    }

    fn cost(&self, step: &Step) -> Cost {
        Cost::of_elements(product(&[4, step.common().queries(), self.in_features]))
    }

    fn footprint(&self, step: &Step) -> Result<Footprint> {
        let (tokens, format) = (step.common().queries(), format_of(step)?);
        Ok(Footprint::new(step)
            .input("x", step.common().dtype, &[tokens, self.in_features])
            .output("q", format.code_types()[0], &[tokens, format.stored_width(self.in_features)?]))
    }

    fn smaller(&self) -> Vec<Change> {
        any_or_aligned("in_features", self.in_features)
    }
}

/// Makes a block of zeros, of tiny values, of ties, or with its largest value at or beside a threshold.
fn edge_block(random: Random, edges: &[f64], largest: f64, dtype: DType, block: &mut [f64]) {
    let scale = libm::exp2(random.below(1, 7) as f64 - 4.0);
    let top = random.below(2, block.len());
    match random.below(0, 8) {
        0 => block.fill(0.0),
        1 => block.iter_mut().for_each(|x| *x *= 1e-4),
        2..5 => {
            fill_with(block, |at| edges[random.named("edge").below(at, edges.len())] * scale);
            block[top] = -largest * scale;
        }
        _ => {
            let threshold = THRESHOLDS[random.below(3, THRESHOLDS.len())];
            let beside = (random.below(4, 3) as f64 - 1.0) * 2.0 * dtype.roundoff();
            let amax = (threshold + beside) * scale;
            fill_with(block, |at| amax * (2.0 * random.named("share").uniform(at) - 1.0));
            block[top] = amax * either_sign(random, 0);
        }
    }
}
