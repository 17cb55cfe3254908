//! The cases of `causal_conv1d`.

use anyhow::{Result, ensure};
use kernproof_reference::DType;
use kernproof_reference::call::Call;
use kernproof_reference::ops::recurrent::conv::{CausalConv1d, ConvLayout, Params};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::states::{Kept, States};
use crate::Tag;
use crate::builder::InputBuilder;
use crate::common::{Common, Design};
use crate::cost::Cost;
use crate::footprint::{Footprint, product};
use crate::knobs::MAX_WIDTH;
use crate::ops::page_pool::HUGE_OFFSETS;
use crate::recipe::{Link, Recipe};
use crate::shrink::{Change, any_or_aligned, fewer};
use crate::step::Step;

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Conv {
    /// C, the channels.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    in_features: usize,
    /// W, the taps of each channel.
    #[schemars(range(min = 2, max = 64))]
    conv_width: usize,
    /// The number of past inputs that a slot has room for, beyond those that the call needs.
    #[schemars(range(max = 64))]
    spare_inputs: usize,
    /// Adds the input `bias`.
    bias: bool,
    /// The type of `weight` and `bias`, if it is not `dtype`.
    side_dtype: Option<DType>,
    #[serde(flatten)]
    states: States,
}

impl Default for Conv {
    fn default() -> Self {
        Self {
            in_features: 128,
            conv_width: 4,
            spare_inputs: 0,
            bias: false,
            side_dtype: None,
            states: States::default(),
        }
    }
}

impl Conv {
    fn kept(&self, step: &Step) -> Result<Kept<'static>> {
        let common = step.common();
        let length = self.conv_width - 2 + self.states.most_drafts(common) + self.spare_inputs;
        Ok(Kept {
            shape: match step.params::<Params>()?.conv_layout {
                ConvLayout::Lc => vec![length, self.in_features],
                ConvLayout::Cl => vec![self.in_features, length],
            },
            dtype: self.states.dtype_or(common.dtype),
            has_columns: false,
            // A state holds earlier inputs, so it has values that every type holds.
            fill: &|random, row| {
                random.fill(32.0, row);
                row.iter_mut().for_each(|x| *x = x.round() / 32.0);
            },
        })
    }
}

impl Recipe for Conv {
    type Op = CausalConv1d;
    const DESIGNS: &[Design] = &[Design::Normal];
    const LINKS: &[Link] = &[];
    const TAGS: &[(Tag, &str)] = &[HUGE_OFFSETS];

    fn check(&self, common: &Common) -> Result<()> {
        ensure!(self.spare_inputs == 0 || self.states.is_pooled(), "`spare_inputs` needs `pooled`");
        self.states.check(common)
    }

    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>> {
        let Self { in_features, conv_width, .. } = *self;
        let Common { dtype, spread, .. } = *builder.common;
        let side_dtype = self.side_dtype.unwrap_or(dtype);
        self.states.calls(builder, &self.kept(&builder.step)?, |builder| {
            let mut inputs = vec![builder.noise("x", &[builder.tokens()?, in_features], spread)?];
            let sides = [("weight", &[in_features, conv_width][..]), ("bias", &[in_features])];
            for (name, shape) in sides.into_iter().take(1 + usize::from(self.bias)) {
                inputs.push(
                    builder.generate(name, side_dtype, shape, |random, _, row| {
                        random.fill(0.5, row)
                    })?,
                );
            }
            Ok(inputs)
        })
    }

    fn cost(&self, step: &Step) -> Cost {
        Cost::of_elements(product(&[4, self.conv_width, step.common().queries(), self.in_features]))
    }

    fn footprint(&self, step: &Step) -> Result<Footprint> {
        let common = step.common();
        let shape = [common.queries(), self.in_features];
        let footprint = Footprint::new(step).input("x", common.dtype, &shape);
        let footprint = footprint.sampled_output("out", common.dtype, &shape);
        Ok(self.states.count(footprint, common, &self.kept(step)?))
    }

    fn smaller(&self) -> Vec<Change> {
        [any_or_aligned("in_features", self.in_features), fewer("conv_width", self.conv_width, 2)]
            .concat()
    }
}
