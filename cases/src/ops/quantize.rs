//! The cases of `nvfp4_qdq` and `nm_sparsify`, which take one tensor of [tokens, heads, head size].

use anyhow::Result;
use kernproof_reference::Format;
use kernproof_reference::call::Call;
use kernproof_reference::nvfp4::{BLOCK, UNIT_AMAX};
use kernproof_reference::ops::{nm_sparsify, nvfp4_qdq};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Tag;
use crate::builder::InputBuilder;
use crate::common::{Common, Design};
use crate::cost::Cost;
use crate::footprint::Footprint;
use crate::knobs::MAX_WIDTH;
use crate::recipe::{Link, Recipe};
use crate::released::elements_of_new_tokens;
use crate::shrink::{Change, fewer, narrower};
use crate::step::Step;
use crate::values::{fill_with, rounding_edges};

/// The shape of a tensor of keys or values.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct KvHeads {
    /// The number of heads.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    pub kv_heads: usize,
    /// The channels of a head.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    pub head_size: usize,
}

impl Default for KvHeads {
    fn default() -> Self {
        Self { kv_heads: 1, head_size: 128 }
    }
}

impl KvHeads {
    pub fn shape(&self, tokens: usize) -> [usize; 3] {
        [tokens, self.kv_heads, self.head_size]
    }

    pub fn smaller(&self) -> Vec<Change> {
        [fewer("kv_heads", self.kv_heads, 1), narrower("head_size", self.head_size)].concat()
    }

    fn footprint(&self, step: &Step) -> Footprint {
        let dtype = step.common().dtype;
        let shape = self.shape(step.common().queries());
        Footprint::new(step).input("x", dtype, &shape).output("y", dtype, &shape)
    }
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Nvfp4Qdq {
    #[serde(flatten)]
    heads: KvHeads,
}

impl Recipe for Nvfp4Qdq {
    type Op = nvfp4_qdq::Nvfp4Qdq;
    const DESIGNS: &[Design] = &[Design::Normal, Design::Edges];
    const LINKS: &[Link] = &[];
    const TAGS: &[(Tag, &str)] = &[];

    fn check(&self, _: &Common) -> Result<()> {
        Ok(())
    }

    /// With `edges`, each block's scale and codes lie on or beside a rounding boundary, and there are
    /// zero, tiny and saturating blocks.
    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>> {
        let common = builder.common;
        let shape = self.heads.shape(builder.tokens()?);
        if common.design == Design::Normal {
            builder.noise("x", &shape, common.spread)?;
            return builder.call(&["x"]);
        }
        let amax = builder.step.params::<nvfp4_qdq::Params>()?.global_amax;
        let global = f64::from(amax.map_or(1.0, |amax| amax as f32 / UNIT_AMAX));
        let edges_up_to = |format: Format, limit: f32| -> Vec<f64> {
            rounding_edges(format).into_iter().filter(|x| x.abs() <= limit).map(f64::from).collect()
        };
        let scales = edges_up_to(Format::E4M3Fn, if amax.is_some() { 896.0 } else { 448.0 });
        let codes = edges_up_to(Format::E2M1, 6.0);
        builder.generate("x", common.dtype, &shape, |random, _, row| {
            for (at, block) in row.chunks_mut(BLOCK).enumerate() {
                let random = random.at(at);
                let extremes = [0.0, 2_f64.powi(-10), 2_f64.powi(-12), 448.0];
                let scale = *extremes
                    .get(random.below(BLOCK, 32))
                    .unwrap_or(&scales[random.below(BLOCK + 1, scales.len())]);
                fill_with(block, |index| codes[random.below(index, codes.len())] * scale * global);
                block[random.below(BLOCK + 2, block.len())] = 6.0 * scale * global;
            }
        })?;
        builder.call(&["x"])
    }

    fn cost(&self, step: &Step) -> Cost {
        Cost::of_elements(elements_of_new_tokens(step))
    }

    fn footprint(&self, step: &Step) -> Result<Footprint> {
        Ok(self.heads.footprint(step))
    }

    fn smaller(&self) -> Vec<Change> {
        self.heads.smaller()
    }
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct NmSparsify {
    #[serde(flatten)]
    heads: KvHeads,
}

impl Recipe for NmSparsify {
    type Op = nm_sparsify::NmSparsify;
    const DESIGNS: &[Design] = &[Design::Normal, Design::Edges];
    const LINKS: &[Link] = &[];
    const TAGS: &[(Tag, &str)] = &[];

    fn check(&self, _: &Common) -> Result<()> {
        Ok(())
    }

    /// With `edges`, a few values recur, so that most groups have ties.
    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>> {
        const FEW: [f64; 8] = [f64::NEG_INFINITY, -2.0, -1.0, -0.0, 0.0, 1.0, 2.0, f64::INFINITY];
        let common = builder.common;
        let shape = self.heads.shape(builder.tokens()?);
        builder.generate("x", common.dtype, &shape, |random, _, row| match common.design {
            Design::Edges => fill_with(row, |at| FEW[random.below(at, FEW.len())]),
            _ => random.fill(common.spread, row),
        })?;
        builder.call(&["x"])
    }

    fn cost(&self, step: &Step) -> Cost {
        Cost::of_elements(elements_of_new_tokens(step))
    }

    fn footprint(&self, step: &Step) -> Result<Footprint> {
        Ok(self.heads.footprint(step))
    }

    fn smaller(&self) -> Vec<Change> {
        self.heads.smaller()
    }
}
