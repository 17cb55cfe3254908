//! Element types of tensors.

use std::borrow::Cow;
use std::fmt;
use std::sync::LazyLock;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use crate::Format;
use crate::format::power_of_two;
use crate::simd::vectorized;

/// How a tensor's elements are stored. All are little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DType {
    /// IEEE binary64.
    F64,
    /// IEEE binary32.
    F32,
    /// IEEE binary16.
    F16,
    /// bfloat16: the upper half of an f32.
    BF16,
    /// FP8 with 3 fraction bits and no infinity: [`Format::E4M3Fn`].
    #[serde(alias = "e4m3fn")]
    E4M3,
    /// FP8 with 2 fraction bits: [`Format::E5M2`].
    E5M2,
    /// Signed integers of 64 bits.
    I64,
    /// Signed integers of 32 bits.
    I32,
    /// Unsigned integers of 16 bits, such as the codes of a format.
    U16,
    /// Bytes, such as codes or a packed cache.
    U8,
    /// The E4M3 of AMD MI300, for caches.
    E4M3Fnuz,
}

/// How far apart the values of a type lie. A loop that holds this need not ask which type it is.
#[derive(Clone, Copy)]
pub(crate) struct Spacing {
    pub roundoff: f64,
    pub least_normal: f64,
}

impl Spacing {
    /// The spacing of a type that rounds nothing.
    pub const EXACT: Self = Self { roundoff: 0.0, least_normal: 0.0 };

    #[inline(always)]
    pub fn half_ulp(self, x: f64) -> f64 {
        let binade = x.abs().max(self.least_normal).to_bits() & f64::INFINITY.to_bits();
        self.roundoff * f64::from_bits(binade)
    }

    /// The nearest value, as if the type had no largest one. It has no branch, so a loop is vectorized.
    #[inline(always)]
    pub fn nearest(self, x: f64) -> f64 {
        // The last bit of this number is worth one step of the type.
        let shift = self.half_ulp(x) * 1.5 * power_of_two(53);
        x + shift - shift
    }
}

static F16_VALUES: LazyLock<Vec<f32>> = LazyLock::new(|| values_of(Format::F16));
static E4M3_VALUES: LazyLock<Vec<f32>> = LazyLock::new(|| values_of(Format::E4M3Fn));
static E4M3FNUZ_VALUES: LazyLock<Vec<f32>> = LazyLock::new(|| values_of(Format::E4M3Fnuz));
static E5M2_VALUES: LazyLock<Vec<f32>> = LazyLock::new(|| values_of(Format::E5M2));

fn values_of(format: Format) -> Vec<f32> {
    (0..format.codes()).map(|code| format.decode(code as u16) as f32).collect()
}

impl DType {
    /// Bytes per element.
    pub const fn size(self) -> usize {
        match self {
            Self::F64 | Self::I64 => 8,
            Self::F32 | Self::I32 => 4,
            Self::F16 | Self::BF16 | Self::U16 => 2,
            Self::E4M3 | Self::E4M3Fnuz | Self::E5M2 | Self::U8 => 1,
        }
    }
}

#[doc(hidden)]
impl DType {
    pub const ALL: [Self; 11] = {
        use DType::*;
        [F64, F32, F16, BF16, E4M3, E5M2, I64, I32, U16, U8, E4M3Fnuz]
    };

    pub const fn format(self) -> Option<Format> {
        match self {
            Self::F16 => Some(Format::F16),
            Self::BF16 => Some(Format::BF16),
            Self::E4M3 => Some(Format::E4M3Fn),
            Self::E4M3Fnuz => Some(Format::E4M3Fnuz),
            Self::E5M2 => Some(Format::E5M2),
            _ => None,
        }
    }

    pub const fn is_fp8(self) -> bool {
        matches!(self, Self::E4M3 | Self::E4M3Fnuz | Self::E5M2)
    }

    pub const fn is_float(self) -> bool {
        !matches!(self, Self::I64 | Self::I32 | Self::U16 | Self::U8)
    }

    /// The largest relative error of one rounding.
    #[inline]
    pub const fn roundoff(self) -> f64 {
        match (self, self.format()) {
            (_, Some(format)) => power_of_two(-1 - format.layout().fraction_bits as i32),
            (Self::F32, _) => power_of_two(-24),
            _ => power_of_two(-53),
        }
    }

    #[inline]
    pub const fn least_normal(self) -> f64 {
        match (self, self.format()) {
            (_, Some(format)) => power_of_two(1 - format.layout().bias),
            (Self::F32, _) => f32::MIN_POSITIVE as f64,
            _ => f64::MIN_POSITIVE,
        }
    }

    /// The largest error of rounding a value of this size.
    #[inline]
    pub fn half_ulp(self, x: f64) -> f64 {
        self.spacing().half_ulp(x)
    }

    #[inline]
    pub(crate) fn spacing(self) -> Spacing {
        Spacing { roundoff: self.roundoff(), least_normal: self.least_normal() }
    }

    pub const fn largest(self) -> f64 {
        match (self, self.format()) {
            (_, Some(format)) => format.largest(),
            (Self::F32, _) => f32::MAX as f64,
            _ => f64::MAX,
        }
    }

    /// The nearest value of a floating-point type.
    #[inline]
    pub fn round(self, x: f64) -> f64 {
        match (self, self.format()) {
            (Self::BF16, _) if (x as f32).is_normal() => round_normal_to_bf16(x),
            (_, Some(format)) => format.encode(x).map_or(x, |code| format.decode(code)),
            (Self::F32, _) => f64::from(x as f32),
            _ => x,
        }
    }

    /// Decodes packed elements, passing each through `convert`.
    #[inline(always)]
    pub fn decode<T>(self, bytes: &[u8], into: &mut [T], convert: impl Fn(f64) -> T) {
        #[inline(always)]
        fn each<const N: usize, T>(bytes: &[u8], into: &mut [T], value: impl Fn([u8; N]) -> T) {
            into.iter_mut().zip(bytes.as_chunks().0).for_each(|(x, raw)| *x = value(*raw));
        }
        let code = u16::from_le_bytes;
        match self {
            Self::F64 => each(bytes, into, |raw| convert(f64::from_le_bytes(raw))),
            Self::F32 => each(bytes, into, |raw| convert(f32::from_le_bytes(raw).into())),
            Self::BF16 => {
                each(bytes, into, |raw| convert(f32::from_bits(u32::from(code(raw)) << 16).into()));
            }
            Self::F16 => {
                let values = &F16_VALUES[..1 << 16];
                each(bytes, into, |raw| convert(values[usize::from(code(raw))].into()));
            }
            Self::E4M3 | Self::E4M3Fnuz | Self::E5M2 => {
                let values = &match self {
                    Self::E4M3 => &E4M3_VALUES,
                    Self::E5M2 => &E5M2_VALUES,
                    _ => &E4M3FNUZ_VALUES,
                }[..256];
                each(bytes, into, |[code]| convert(values[usize::from(code)].into()));
            }
            Self::I64 => each(bytes, into, |raw| convert(i64::from_le_bytes(raw) as f64)),
            Self::I32 => each(bytes, into, |raw| convert(i32::from_le_bytes(raw).into())),
            Self::U16 => each(bytes, into, |raw| convert(code(raw).into())),
            Self::U8 => each(bytes, into, |[code]| convert(code.into())),
        }
    }

    /// Rounds `values` and packs them into `bytes`.
    pub fn encode<T: Copy + Into<f64>>(self, values: &[T], bytes: &mut [u8]) {
        const BATCH: usize = 128;
        let mut wide = [0.0; BATCH];
        for (values, bytes) in values.chunks(BATCH).zip(bytes.chunks_mut(BATCH * self.size())) {
            wide.iter_mut().zip(values).for_each(|(wide, x)| *wide = (*x).into());
            self.encode_wide(&wide[..values.len()], bytes);
        }
    }

    fn encode_wide(self, values: &[f64], bytes: &mut [u8]) {
        #[inline(always)]
        fn each<const N: usize>(values: &[f64], bytes: &mut [u8], raw: impl Fn(f64) -> [u8; N]) {
            let slots = bytes.as_chunks_mut().0;
            vectorized!(for (slot, x) in slots.iter_mut().zip(values) {
                *slot = raw(*x);
            });
        }
        // Every storage format has a NaN, so encoding cannot fail.
        #[inline(always)]
        fn code(format: Format, x: f64) -> u16 {
            format.encode(x).unwrap_or_default()
        }
        match self {
            Self::F64 => each(values, bytes, f64::to_le_bytes),
            Self::F32 => each(values, bytes, |x| (x as f32).to_le_bytes()),
            Self::F16 => each(values, bytes, |x| code(Format::F16, x).to_le_bytes()),
            Self::BF16 => each(values, bytes, |x| code(Format::BF16, x).to_le_bytes()),
            Self::E4M3 => each(values, bytes, |x| [code(Format::E4M3Fn, x) as u8]),
            Self::E4M3Fnuz => each(values, bytes, |x| [code(Format::E4M3Fnuz, x) as u8]),
            Self::E5M2 => each(values, bytes, |x| [code(Format::E5M2, x) as u8]),
            Self::I64 => each(values, bytes, |x| (x as i64).to_le_bytes()),
            Self::I32 => each(values, bytes, |x| (x as i32).to_le_bytes()),
            Self::U16 => each(values, bytes, |x| (x as u16).to_le_bytes()),
            Self::U8 => each(values, bytes, |x| [x as u8]),
        }
    }
}

// By hand, because a derived schema would list each documented variant as a schema of its own.
impl JsonSchema for DType {
    fn schema_name() -> Cow<'static, str> {
        "DType".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let description = "How a tensor's elements are stored. All are little-endian.";
        json_schema!({"description": description, "type": "string", "enum": Self::ALL})
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// The commonest rounding, without a detour through the code. Past the largest bf16 it gives infinity.
#[inline]
fn round_normal_to_bf16(x: f64) -> f64 {
    const DROPPED_BITS: u32 = 52 - 7;
    let is_odd = x.to_bits() >> DROPPED_BITS & 1;
    let bits = x.to_bits() + (1 << (DROPPED_BITS - 1)) - 1 + is_odd;
    f64::from(f64::from_bits(bits >> DROPPED_BITS << DROPPED_BITS) as f32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bf16_rounds_as_its_format_does_around_every_value_and_tie() {
        let format = DType::BF16.format().unwrap();
        for half_steps in 0..1_u32 << 17 {
            let middle = f64::from(f32::from_bits(half_steps << 15));
            for x in [middle.next_down(), middle, middle.next_up()] {
                let expected = format.decode(format.encode(x).unwrap());
                assert_eq!(DType::BF16.round(x).to_bits(), expected.to_bits(), "{x:e}");
            }
        }
    }
}
