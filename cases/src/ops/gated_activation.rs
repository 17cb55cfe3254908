//! The cases of `gated_activation`.

use anyhow::Result;
use kernproof_reference::call::Call;
use kernproof_reference::ops::gated_activation::{self, Layout, Params};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::fp8::FusedQuantizer;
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
use crate::values::either_sign;

/// The design `edges` sweeps the gates up to this size, where every activation has become a line.
const SWEPT_GATE: f64 = 14.0;
/// One gate in eight lies further out, up to here, where an exponential overflows.
const FARTHEST_GATE: f64 = 1000.0;

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct GatedActivation {
    /// N, the columns of `y`.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    in_features: usize,
    #[serde(flatten)]
    quantizer: FusedQuantizer,
}

impl Default for GatedActivation {
    fn default() -> Self {
        Self { in_features: 128, quantizer: FusedQuantizer::default() }
    }
}

impl Recipe for GatedActivation {
    type Op = gated_activation::GatedActivation;
    const DESIGNS: &[Design] = &[Design::Normal, Design::Edges];
    const LINKS: &[Link] = &[];
    const TAGS: &[(Tag, &str)] = &[];

    fn check(&self, _: &Common) -> Result<()> {
        Ok(())
    }

    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>> {
        let common = builder.common;
        let (tokens, width) = (builder.tokens()?, self.in_features);
        let layout = builder.step.params::<Params>()?.layout;
        let fill = |random: Random, _: usize, row: &mut [f64]| {
            random.fill(common.spread, row);
            for at in (0..width).filter(|_| common.design == Design::Edges) {
                let [gate, up] =
                    if layout == Layout::Halves { [at, width + at] } else { [2 * at, 2 * at + 1] };
                row[gate] = swept_gate(random.named("gate"), at);
                // Both ends of a limit are met.
                row[up] *= 6.0;
            }
        };
        let mut inputs = vec![builder.generate("x", common.dtype, &[tokens, 2 * width], fill)?];
        inputs.extend(self.quantizer.add(builder, [tokens, width], 2.0 * common.spread.powi(2))?);
        builder.call(&inputs)
    }

    fn cost(&self, step: &Step) -> Cost {
        Cost::of_elements(product(&[6, step.common().queries(), self.in_features]))
    }

    fn footprint(&self, step: &Step) -> Result<Footprint> {
        let (dtype, tokens) = (step.common().dtype, step.common().queries());
        let footprint = Footprint::new(step).input("x", dtype, &[tokens, 2 * self.in_features]);
        Ok(self.quantizer.count(footprint, dtype, [tokens, self.in_features]))
    }

    fn smaller(&self) -> Vec<Change> {
        any_or_aligned("in_features", self.in_features)
    }
}

fn swept_gate(random: Random, at: usize) -> f64 {
    let share = random.uniform(at);
    let size = match random.named("far").below(at, 8) {
        0 => SWEPT_GATE * libm::pow(FARTHEST_GATE / SWEPT_GATE, share),
        _ => SWEPT_GATE * share,
    };
    size * either_sign(random, at)
}
