//! Quantizers with a scale for each block of a row, for `block_quantize` and for the activations of experts.
//!
//! Every `*` and `/` on an f32 is one operation in the order written, because 16-bit inputs often land
//! exactly on a tie.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ActivationFormat, WeightFormat};
use crate::error::require;
use crate::{Format, Result, Tensor, nvfp4};

/// The least largest magnitude of a row of `int8`.
pub const INT8_FLOOR: f32 = 1e-10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ScaleRounding {
    #[default]
    Rceil,
    Floor,
    Even,
    Ceil,
}

impl ScaleRounding {
    /// The scale of an MX block is doubled if the fraction of its largest magnitude, which lies from
    /// 1 to below 2, is at least this.
    pub fn threshold(self, format: WeightFormat) -> f32 {
        let is_fp4 = format == WeightFormat::Mxfp4;
        match self {
            Self::Floor => 2.0,
            Self::Rceil if is_fp4 => 1.5_f32.next_up(),
            Self::Rceil => 1.75_f32.next_up(),
            Self::Even if is_fp4 => 1.75,
            Self::Even => 1.9375,
            Self::Ceil => 1_f32.next_up(),
        }
    }
}

/// The place of scale (`row`, `column`) in the layout `128x4`, counting elements.
pub fn tiled_index([row, column]: [usize; 2], columns: usize) -> usize {
    let tile = columns.div_ceil(4) * (row / 128) + column / 4;
    512 * tile + 16 * (row % 32) + 4 * (row % 128 / 32) + column % 4
}

#[derive(Clone, Copy)]
pub struct Quantizer {
    pub format: WeightFormat,
    pub rounding: ScaleRounding,
    /// The reciprocal of NVFP4's global scale. It is 1 in the other formats.
    pub global_inv: f32,
}

impl Quantizer {
    /// `global_inv` is the input of this name, which NVFP4 needs and the others refuse.
    pub(crate) fn new(
        format: ActivationFormat,
        rounding: ScaleRounding,
        (name, global_inv): (&str, Option<Tensor>),
    ) -> Result<Self> {
        let format = format.stored_as();
        let is_needed = format == WeightFormat::Nvfp4;
        require!(global_inv.is_some() || !is_needed, "input `{name}` is missing; nvfp4 needs it");
        require!(global_inv.is_none() || is_needed, "`{name}` is given, but only nvfp4 uses it");
        let shape = global_inv.map_or(&[1][..], |given| given.shape());
        require!(shape == [1], "`{name}` has shape {shape:?}; expected [1]");
        let global_inv = global_inv.map_or(1.0, |given| given.get(0) as f32);
        require!(
            global_inv > 0.0 && global_inv.is_normal() && global_inv.recip().is_normal(),
            "`{name}` is {global_inv:e}; it must be positive, with a reciprocal in f32"
        );
        Ok(Self { format, rounding, global_inv })
    }

    /// The values that share a scale, in a row of this width.
    pub fn block(&self, width: usize) -> usize {
        if self.format == WeightFormat::Int8 { width } else { self.format.block().0 }
    }

    /// The value of the stored scale for a block whose largest magnitude is `amax`. For `int8`, which
    /// stores none, it is that magnitude with its floor.
    pub(crate) fn scale_of(&self, amax: f64) -> f32 {
        match self.format {
            WeightFormat::Int8 => (amax as f32).max(INT8_FLOOR),
            WeightFormat::Nvfp4 => nvfp4::e4m3(self.global_inv * (amax as f32 * (1.0 / 6.0))),
            _ if amax <= 0.0 => Format::E8M0.decode(0) as f32,
            format => {
                let (half, exponent) = libm::frexp(amax);
                let is_raised = 2.0 * half >= f64::from(self.rounding.threshold(format));
                let bias = if format == WeightFormat::Mxfp4 { 125 } else { 119 };
                let code = (exponent - 1 + bias + i32::from(is_raised)).clamp(0, 254);
                Format::E8M0.decode(code as u16) as f32
            }
        }
    }

    /// `x` in units of its block's scale, before it is rounded to a code.
    pub(crate) fn scaled(&self, x: f64, scale: f32) -> f64 {
        match self.format {
            WeightFormat::Int8 => (x as f32 * (127.0 / scale)).into(),
            WeightFormat::Nvfp4 if scale == 0.0 => x * 0.0,
            WeightFormat::Nvfp4 => (x as f32 * (1.0 / (scale * (1.0 / self.global_inv)))).into(),
            _ => x / f64::from(scale),
        }
    }

    /// The value of the code that is nearest to a scaled value.
    pub(crate) fn rounded(&self, scaled: f64) -> f64 {
        match self.format.code_format() {
            Some(format) => format.decode(format.encode_saturating(scaled).unwrap_or_default()),
            None => scaled.round().clamp(-127.0, 127.0),
        }
    }

    /// What the code 1 stands for under this scale.
    pub(crate) fn unit(&self, scale: f32) -> f64 {
        match self.format {
            WeightFormat::Int8 => (scale / 127.0).into(),
            _ => f64::from(scale) / f64::from(self.global_inv),
        }
    }
}
