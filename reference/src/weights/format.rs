//! How each format stores a row.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::ggml;
use crate::bind::FLOAT;
use crate::error::require;
use crate::{DType, Format, Result};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum WeightFormat {
    #[default]
    Float,
    Sparse24,
    Int4,
    Int8,
    Mxfp4,
    Mxfp8,
    Nvfp4,
    Q8_0,
    Q4_0,
    Q4K,
    Q6K,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ActivationFormat {
    #[default]
    Float,
    Int8,
    Mxfp4,
    Mxfp8,
    Nvfp4,
}

impl WeightFormat {
    /// Whether `w` holds the weights themselves.
    pub fn is_float(self) -> bool {
        matches!(self, Self::Float | Self::Sparse24)
    }

    /// Whether it has `group_size`, and may have zero points.
    pub fn is_integer(self) -> bool {
        matches!(self, Self::Int4 | Self::Int8)
    }

    pub fn is_mx(self) -> bool {
        matches!(self, Self::Mxfp4 | Self::Mxfp8)
    }

    pub fn is_ggml(self) -> bool {
        matches!(self, Self::Q8_0 | Self::Q4_0 | Self::Q4K | Self::Q6K)
    }

    /// Whether each byte holds two neighbouring codes, the first in its low half.
    pub fn has_nibbles(self) -> bool {
        matches!(self, Self::Int4 | Self::Mxfp4 | Self::Nvfp4)
    }

    /// The floating-point format of its codes, if they are not integers.
    pub fn code_format(self) -> Option<Format> {
        match self {
            Self::Mxfp4 | Self::Nvfp4 => Some(Format::E2M1),
            Self::Mxfp8 => Some(Format::E4M3Fn),
            _ => None,
        }
    }

    /// The types that `w` may have.
    pub fn code_types(self) -> &'static [DType] {
        match self {
            Self::Float | Self::Sparse24 => FLOAT,
            Self::Mxfp8 => &[DType::E4M3],
            _ => &[DType::U8],
        }
    }

    /// The types that `w_scale` may have. There are none if the format has no such tensor.
    pub fn scale_types(self) -> &'static [DType] {
        match self {
            Self::Int4 | Self::Int8 => FLOAT,
            Self::Mxfp4 | Self::Mxfp8 => &[DType::U8],
            Self::Nvfp4 => &[DType::E4M3],
            _ => &[],
        }
    }

    /// A row consists of whole blocks. These are the values in one, and the elements of `w` that hold it.
    pub fn block(self) -> (usize, usize) {
        match self {
            Self::Float | Self::Int8 => (1, 1),
            Self::Sparse24 => (4, 4),
            Self::Int4 => (2, 1),
            Self::Mxfp4 => (32, 16),
            Self::Mxfp8 => (32, 32),
            Self::Nvfp4 => (16, 8),
            Self::Q8_0 => (32, 34),
            Self::Q4_0 => (32, 18),
            Self::Q4K => (256, 144),
            Self::Q6K => (256, 210),
        }
    }

    /// The length of a row of `w` that holds this number of values.
    pub fn stored_width(self, depth: usize) -> Result<usize> {
        let (values, stored) = self.block();
        require!(
            depth.is_multiple_of(values),
            "a row of {depth} values does not fill whole blocks of {self}, which have {values}"
        );
        Ok(depth / values * stored)
    }

    /// The columns that share a scale. Only the integer formats read `group_size`.
    pub fn group(self, group_size: i64, depth: usize) -> Result<usize> {
        Ok(match self {
            Self::Int4 | Self::Int8 if group_size == -1 => depth,
            Self::Int4 | Self::Int8 => {
                require!(
                    group_size > 0,
                    "`group_size` is {group_size}; it must be positive, or -1"
                );
                (group_size as usize).min(depth)
            }
            Self::Float | Self::Sparse24 => depth,
            Self::Nvfp4 | Self::Q6K => 16,
            _ => 32,
        })
    }

    /// The code that stands for 0, unless the call has zero points.
    pub fn zero(self) -> u8 {
        match self {
            Self::Int4 | Self::Q4_0 => 8,
            Self::Int8 | Self::Q8_0 => 128,
            Self::Q6K => 32,
            _ => 0,
        }
    }

    /// The elements of `w` for a row of unsigned integer codes, or of values where the codes are floats.
    /// A ggml block is made by [`ggml::Block::write`].
    pub fn stored(self, codes: &[f64]) -> Vec<f64> {
        if !self.has_nibbles() {
            return codes.to_vec();
        }
        let nibble = |x: f64| match self.code_format() {
            Some(format) => format.encode(x).unwrap_or_default(),
            None => x as u16,
        };
        codes.chunks(2).map(|pair| f64::from(nibble(pair[0]) | nibble(pair[1]) << 4)).collect()
    }

    /// A row whose values are `size` times -1, 0 or 1: its elements of `w`, and what each element of
    /// `w_scale` holds. It has no zero points, and a global scale of 1. `None` if the format's scales
    /// cannot be that size.
    pub fn ternary_row(self, signs: &[f64], size: f64) -> Option<(Vec<f64>, f64)> {
        if self.is_float() {
            return Some((signs.iter().map(|sign| sign * size).collect(), 1.0));
        }
        if self.is_ggml() {
            (DType::F16.round(size) == size).then_some(())?;
            let blocks = signs.chunks(self.block().0);
            let bytes =
                blocks.flat_map(|signs| ggml::Block::ternary(self, signs, size).write(self));
            return Some((bytes.map(f64::from).collect(), 1.0));
        }
        let codes = Vec::from_iter(signs.iter().map(|sign| sign + f64::from(self.zero())));
        let scale = match self.is_mx() {
            true => {
                Format::E8M0.encode(size).filter(|code| Format::E8M0.decode(*code) == size)?.into()
            }
            false => size,
        };
        Some((self.stored(&codes), scale))
    }
}

impl ActivationFormat {
    /// How such activations are stored.
    pub fn stored_as(self) -> WeightFormat {
        match self {
            Self::Float => WeightFormat::Float,
            Self::Int8 => WeightFormat::Int8,
            Self::Mxfp4 => WeightFormat::Mxfp4,
            Self::Mxfp8 => WeightFormat::Mxfp8,
            Self::Nvfp4 => WeightFormat::Nvfp4,
        }
    }

    /// Refuses weights that such activations do not go with. `key` is the parameter that names them.
    pub(crate) fn require_partner(self, key: &str, weights: WeightFormat) -> Result<()> {
        use WeightFormat::{Int4, Int8, Mxfp4, Mxfp8, Nvfp4};
        let partners: &[WeightFormat] = match self {
            Self::Float => return Ok(()),
            Self::Int8 => &[Int8, Int4],
            Self::Mxfp8 => &[Mxfp8, Mxfp4],
            Self::Mxfp4 => &[Mxfp4],
            Self::Nvfp4 => &[Nvfp4],
        };
        let names = Vec::from_iter(partners.iter().map(ToString::to_string)).join(" or ");
        require!(
            partners.contains(&weights),
            "`a_format` {} needs the `{key}` {names}",
            self.stored_as()
        );
        Ok(())
    }
}

impl fmt::Display for WeightFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
