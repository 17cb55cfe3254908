//! The inputs `q_descale`, `k_descale` and `v_descale`, and the values that are stored beside them.

use kernproof_reference::nvfp4::BLOCK;
use kernproof_reference::{DType, Format};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::batch::Place;
use crate::random::Random;
use crate::values::{descale, fill_with, rounding_edges};

/// Real values are the stored ones times 1/24 to 1/2. The largest values of a design then fit E4M3.
const LARGEST_STEP: f64 = 0.5;
const STEP_RANGE: f64 = 12.0;

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Descales {
    #[default]
    None,
    /// One for each KV head.
    PerHead,
    /// One for each sequence and KV head.
    PerSequence,
    /// `descale_groups` for each token and head. An NVFP4 cache has one for every 16 channels.
    PerToken,
}

/// How one operand is scaled.
#[derive(Clone, Copy)]
pub struct Scaling {
    pub kind: Descales,
    /// The descales of one token and head.
    pub groups: usize,
    /// The stored type, which is u8 for NVFP4.
    pub dtype: DType,
    /// The scale that is a parameter.
    pub scale: f64,
    pub random: Random,
}

impl Scaling {
    pub fn is_nvfp4(&self) -> bool {
        self.dtype == DType::U8
    }

    pub fn descale_type(&self) -> DType {
        if self.is_nvfp4() { DType::E4M3 } else { DType::F32 }
    }

    /// The descale of one group, outside NVFP4. Descales by head take the place of a KV head.
    pub fn descale(&self, place: Place, group: usize) -> f64 {
        let random = match self.kind {
            Descales::None => return 1.0,
            Descales::PerHead => self.random,
            Descales::PerSequence => self.random.at(place.sequence),
            Descales::PerToken => self.random.at(place.sequence).at(place.token),
        };
        let step = LARGEST_STEP / libm::pow(STEP_RANGE, random.at(place.head).uniform(group));
        if self.scale == 0.0 { step } else { step / self.scale }
    }

    /// Turns real values into stored ones, outside NVFP4.
    pub fn store(&self, place: Place, row: &mut [f64]) {
        let size = row.len().div_ceil(self.groups);
        for (group, values) in row.chunks_mut(size).enumerate() {
            descale(values, self.scale * self.descale(place, group), self.dtype);
        }
    }

    /// Gives the blocks of an NVFP4 row sizes of their own. The first is left to the design.
    pub fn vary_blocks(&self, place: Place, row: &mut [f64]) {
        let random = self.random.at(place.sequence).at(place.token).at(place.head);
        for (block, values) in row.chunks_mut(BLOCK).enumerate().skip(1) {
            let size = libm::exp2(3.0 * random.uniform(block) - 2.0);
            values.iter_mut().for_each(|x| *x *= size);
        }
    }

    /// The E4M3 scale of a block of real values.
    pub fn block_scale(&self, block: &[f64]) -> f64 {
        let largest = block.iter().fold(0.0, |largest, x| x.abs().max(largest));
        DType::E4M3.round((largest / (6.0 * self.scale.abs())).min(DType::E4M3.largest()))
    }

    /// The bytes of a row of real values in NVFP4.
    pub fn pack(&self, real: &[f64], bytes: &mut [f64]) {
        for (block, bytes) in real.chunks(BLOCK).zip(bytes.chunks_mut(BLOCK / 2)) {
            let step = self.block_scale(block) * self.scale;
            let code =
                |x: f64| Format::E2M1.encode((x / step).clamp(-6.0, 6.0)).unwrap_or_default();
            fill_with(bytes, |at| (code(block[2 * at]) | code(block[2 * at + 1]) << 4).into());
        }
    }

    /// New values for a cache whose scales are computed: groups of zeros, of tiny and of saturating
    /// values, and of ties under a scale that is a power of two.
    pub fn fill_with_edges(&self, random: Random, row: &mut [f64]) {
        let format = if self.is_nvfp4() { Format::E2M1 } else { Format::E4M3Fn };
        let largest = format.largest();
        let mut edges = rounding_edges(format);
        edges.retain(|x| f64::from(x.abs()) <= largest);
        let size = row.len().div_ceil(self.groups);
        for (group, values) in row.chunks_mut(size).enumerate() {
            let random = random.at(group);
            match random.named("kind").below(0, 8) {
                0 => values.fill(0.0),
                1 => random.fill(1e-4 * self.scale, values),
                2 => random.fill(1e-2 * self.scale, values),
                3 => random.fill((4000.0 * self.scale).min(8000.0), values),
                _ => {
                    let step =
                        self.scale * libm::exp2(random.named("step").below(0, 5) as f64 - 3.0);
                    fill_with(values, |at| f64::from(edges[random.below(at, edges.len())]) * step);
                    values[values.len() - 1] = -largest * step;
                }
            }
        }
    }
}
