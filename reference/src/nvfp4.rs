//! NVFP4: E2M1 codes, one E4M3 scale for each block, and one f32 scale for the tensor.
//!
//! Every `*` and `/` here is one f32 operation in the order written, because 16-bit inputs often
//! land exactly on a tie.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::error::require;
use crate::{DType, Format, Result};

pub const BLOCK: usize = 16;
/// The amax at which the global scale is 1: the largest code times the largest block scale.
pub const UNIT_AMAX: f32 = 6.0 * 448.0;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Recipe {
    #[default]
    Modelopt,
    ModeloptExport,
    Torchao,
    Vllm,
}

/// Whether an operand is quantized and dequantized.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Qdq {
    #[default]
    None,
    Nvfp4,
}

#[derive(Clone, Copy)]
pub(crate) struct Quantizer {
    pub recipe: Recipe,
    pub amax: f32,
}

/// Refuses an amax whose global scale is not a normal, positive f32.
pub(crate) fn require_amax(name: &str, amax: f64) -> Result<()> {
    let usable = amax > 0.0 && (amax as f32 / UNIT_AMAX).is_normal();
    require!(usable, "`{name}` is {amax:e}; it must be positive and finite, and at least 3.2e-35");
    Ok(())
}

pub(crate) fn e4m3(x: f32) -> f32 {
    DType::E4M3.round(x.min(448.0).into()) as f32
}

fn e2m1(x: f32) -> f32 {
    Format::E2M1.encode(x.into()).map_or(0.0, |code| Format::E2M1.decode(code) as f32)
}

impl Quantizer {
    /// The recipe that attention and the cache write use.
    pub fn modelopt(amax: f64) -> Self {
        Self { recipe: Recipe::Modelopt, amax: amax as f32 }
    }

    /// The scale of a block whose largest magnitude is `largest`.
    pub fn block_scale(self, largest: f32) -> f32 {
        let global = self.amax / UNIT_AMAX;
        match self.recipe {
            _ if self.amax == 0.0 => 0.0,
            Recipe::Modelopt => e4m3(largest / (6.0 * global)),
            Recipe::ModeloptExport => match largest / (6.0 * global) {
                0.0 => 1.0,
                scale => e4m3(scale.max(1.0 / 512.0)),
            },
            Recipe::Torchao => e4m3((largest / 6.0 / global).max(1.0 / 64.0)),
            Recipe::Vllm => e4m3(UNIT_AMAX / self.amax * (largest * (1.0 / 6.0))),
        }
    }

    /// What `x` becomes in a block with this scale.
    pub fn round(self, x: f32, scale: f32) -> f32 {
        let global = self.amax / UNIT_AMAX;
        let inverse = UNIT_AMAX / self.amax;
        match self.recipe {
            _ if scale == 0.0 => 0.0,
            Recipe::Modelopt | Recipe::ModeloptExport => {
                e2m1(x / (scale * global)) * (scale * global)
            }
            Recipe::Torchao => e2m1(x * (1.0 / global / scale)) * (global * scale),
            Recipe::Vllm => e2m1(x * (1.0 / (scale * (1.0 / inverse)))) * (scale / inverse),
        }
    }

    /// Quantizes and dequantizes one block in place, rounding the results to `dtype`. Returns its scale.
    pub fn apply(self, mut block: ndarray::ArrayViewMut1<f64>, dtype: DType) -> f32 {
        let scale = self.block_scale(block.fold(0.0, |largest, x| x.abs().max(largest)) as f32);
        block.mapv_inplace(|x| dtype.round(self.round(x as f32, scale).into()));
        scale
    }

    /// Quantizes and dequantizes each block of [`BLOCK`] values along an axis of a matrix.
    pub fn apply_along(self, axis: usize, matrix: &mut ndarray::Array2<f64>, dtype: DType) {
        for mut blocks in matrix.axis_chunks_iter_mut(ndarray::Axis(axis), BLOCK) {
            for block in blocks.lanes_mut(ndarray::Axis(axis)) {
                self.apply(block, dtype);
            }
        }
    }
}
