//! The cases of `merge_attention_states`.

use anyhow::Result;
use kernproof_reference::call::Call;
use kernproof_reference::ops::merge;
use kernproof_reference::{DType, Memory};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Tag;
use crate::builder::InputBuilder;
use crate::common::{Common, Design};
use crate::cost::Cost;
use crate::footprint::{Footprint, output_type, product};
use crate::knobs::MAX_WIDTH;
use crate::recipe::{Link, Recipe};
use crate::shrink::{Change, fewer, narrower, set_if};
use crate::special::Request;
use crate::step::Step;
use crate::values::{NEGLIGIBLE_LOGIT, fill_with, unused_values};

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Merge {
    /// The number of states to merge.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    parts: usize,
    /// One more part comes in the inputs `last_out` and `last_lse`.
    last_apart: bool,
    /// The number of heads.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    q_heads: usize,
    /// The channels of a head.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    head_size: usize,
    /// Takes the place of `head_size`.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    v_head_size: Option<usize>,
    /// A third of the parts are empty, and so is every part of each eleventh row.
    holes: bool,
    /// An empty part holds zeros and an LSE of -inf, in place of unused values and either infinity.
    clean_holes: bool,
    /// How far below zero the design `sunk` puts every LSE.
    depth: f64,
}

impl Default for Merge {
    fn default() -> Self {
        Self {
            parts: 2,
            last_apart: false,
            q_heads: 1,
            head_size: 128,
            v_head_size: None,
            holes: false,
            clean_holes: false,
            depth: 24.0,
        }
    }
}

impl Merge {
    fn shape(&self, tokens: usize) -> [usize; 4] {
        [self.parts, tokens, self.q_heads, self.v_head_size.unwrap_or(self.head_size)]
    }
}

impl Recipe for Merge {
    type Op = merge::MergeAttentionStates;
    const DESIGNS: &[Design] = &[Design::Normal, Design::Sunk, Design::Tight];
    const LINKS: &[Link] = &[];
    const TAGS: &[(Tag, &str)] = &[];

    fn check(&self, _: &Common) -> Result<()> {
        Ok(())
    }

    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>> {
        let common = builder.common;
        let shape @ [_, tokens, heads, _] = self.shape(builder.tokens()?);
        let holes = builder.random.named("holes");
        let is_empty = |at: usize| {
            self.holes && (holes.below(at, 3) == 0 || (at % (tokens * heads)).is_multiple_of(11))
        };
        let level = if common.design == Design::Sunk { -self.depth } else { 0.0 };

        let outs =
            builder.generate(
                "outs",
                common.dtype,
                &shape,
                |random, row, values| match is_empty(row) {
                    true if self.clean_holes => values.fill(0.0),
                    true => unused_values(common.unused, random, values),
                    false => random.fill(1.0, values),
                },
            )?;
        let lses = builder.generate("lses", DType::F32, &shape[..3], |random, row, lses| {
            fill_with(lses, |head| {
                let noise = 2.0 * common.spread * random.normal(head);
                if is_empty(row * heads + head) {
                    f64::INFINITY.copysign(if self.clean_holes { -1.0 } else { noise })
                } else if common.design == Design::Tight {
                    // One part of each row has all the weight.
                    let is_chosen = (row % tokens + head) % self.parts == row / tokens;
                    if is_chosen { 0.0 } else { NEGLIGIBLE_LOGIT }
                } else {
                    level + noise
                }
            });
        })?;
        let mut inputs = vec![outs, lses];
        if self.last_apart {
            inputs.push(builder.noise("last_out", &shape[1..], 1.0)?);
            inputs.push(builder.generate(
                "last_lse",
                DType::F32,
                &shape[1..3],
                |random, _, lses| {
                    fill_with(lses, |head| level + 2.0 * common.spread * random.normal(head));
                },
            )?);
        }
        builder.call(&inputs)
    }

    fn cost(&self, step: &Step) -> Cost {
        let tokens = step.common().queries();
        Cost::of_elements(product(&[tokens, self.q_heads, self.head_size, self.parts + 1]))
    }

    fn footprint(&self, step: &Step) -> Result<Footprint> {
        let dtype = step.common().dtype;
        let shape = self.shape(step.common().queries());
        Ok(Footprint::new(step)
            .input("outs", dtype, &shape)
            .input("lses", DType::F32, &shape[..3])
            .sampled_output("out", output_type(dtype), &shape[1..]))
    }

    fn smaller(&self) -> Vec<Change> {
        [
            fewer("q_heads", self.q_heads, 1),
            narrower("head_size", self.head_size),
            fewer("parts", self.parts, 2),
        ]
        .concat()
    }

    fn can_be_tight(&self, _: &Step) -> Result<bool> {
        Ok(!self.holes && !self.last_apart)
    }

    fn lift(&self, tag: Tag, _: &Step) -> Result<Change> {
        Ok(set_if(tag == Tag::GarbageParts && self.holes, "clean_holes", true))
    }

    fn rows_of_request(
        request: &Request,
        name: &str,
        call: &Call,
        _: &Memory,
    ) -> Result<Vec<usize>> {
        request.rows(&call.inputs[name], usize::from(!name.starts_with("last_")))
    }
}
