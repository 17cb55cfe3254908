//! The cases of `rope_frequencies`, which has parameters and no inputs.

use anyhow::Result;
use kernproof_reference::call::Call;
use kernproof_reference::ops::rope_frequencies;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Tag;
use crate::builder::InputBuilder;
use crate::common::{Common, Design};
use crate::cost::Cost;
use crate::footprint::Footprint;
use crate::knobs::MAX_WIDTH;
use crate::recipe::{Link, Recipe};
use crate::shrink::{Change, narrower};
use crate::step::Step;

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct RopeFrequencies {
    /// The parameter `head_dim`.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    head_size: usize,
}

impl Default for RopeFrequencies {
    fn default() -> Self {
        Self { head_size: 128 }
    }
}

impl Recipe for RopeFrequencies {
    type Op = rope_frequencies::RopeFrequencies;
    const DESIGNS: &[Design] = &[Design::Normal];
    const LINKS: &[Link] = &[Link::Size { param: "head_dim", knob: "head_size" }];
    const TAGS: &[(Tag, &str)] = &[];

    fn check(&self, _: &Common) -> Result<()> {
        Ok(())
    }

    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>> {
        builder.call(&[])
    }

    fn cost(&self, _: &Step) -> Cost {
        Cost::of_elements(self.head_size as f64)
    }

    fn footprint(&self, step: &Step) -> Result<Footprint> {
        Ok(Footprint::new(step))
    }

    fn smaller(&self) -> Vec<Change> {
        narrower("head_size", self.head_size)
    }
}
