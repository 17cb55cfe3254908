//! The small floating-point formats, driven by one table.

use std::borrow::Cow;
use std::fmt;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// A floating-point format of at most 16 bits.
///
/// ```
/// use kernproof_reference::Format;
///
/// // 17 lies halfway between 16 and 18, and goes to the even code.
/// let code = Format::E4M3Fn.encode(17.0).unwrap();
/// assert_eq!((code, Format::E4M3Fn.decode(code)), (0x58, 16.0));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Format {
    /// The usual FP8: 4 exponent and 3 fraction bits. It reaches 448, and has no infinity.
    E4M3Fn,
    /// The E4M3 of AMD MI300. It reaches 240, and has neither infinity nor -0.
    E4M3Fnuz,
    /// FP8 with 5 exponent and 2 fraction bits. It reaches 57,344, and has infinities.
    E5M2,
    /// The E5M2 of AMD MI300. It has neither infinity nor -0.
    E5M2Fnuz,
    /// FP4, with the magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
    E2M1,
    /// bfloat16: the upper half of an f32.
    BF16,
    /// IEEE binary16.
    F16,
    /// Unsigned powers of two, for scales. It has no zero.
    E8M0,
}

/// What a format does with the codes above its largest value.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Specials {
    /// Infinity, then NaNs.
    Ieee,
    /// No infinity: the all-ones magnitude is NaN.
    NanOnly,
    /// No infinity and no -0: the code of -0 is NaN.
    UnsignedZero,
    /// Every code is a number.
    Finite,
    /// Unsigned powers of two; all ones is NaN.
    PowersOfTwo,
}

#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub exponent_bits: u32,
    pub fraction_bits: u32,
    pub bias: i32,
    pub largest_code: u16,
    pub nan_code: Option<u16>,
    pub specials: Specials,
}

impl Layout {
    const fn sign_bit(&self) -> u16 {
        1 << (self.exponent_bits + self.fraction_bits)
    }
}

impl Format {
    #[doc(hidden)]
    pub const ALL: [Self; 8] = {
        use Format::*;
        [E4M3Fn, E4M3Fnuz, E5M2, E5M2Fnuz, E2M1, BF16, F16, E8M0]
    };

    #[doc(hidden)]
    #[inline]
    pub const fn layout(self) -> Layout {
        let (exponent_bits, fraction_bits, bias, largest_code, nan_code, specials) = match self {
            Self::E4M3Fn => (4, 3, 7, 0x7E, Some(0x7F), Specials::NanOnly),
            Self::E4M3Fnuz => (4, 3, 8, 0x7F, Some(0x80), Specials::UnsignedZero),
            Self::E5M2 => (5, 2, 15, 0x7B, Some(0x7E), Specials::Ieee),
            Self::E5M2Fnuz => (5, 2, 16, 0x7F, Some(0x80), Specials::UnsignedZero),
            Self::E2M1 => (2, 1, 1, 0x7, None, Specials::Finite),
            Self::BF16 => (8, 7, 127, 0x7F7F, Some(0x7FC0), Specials::Ieee),
            Self::F16 => (5, 10, 15, 0x7BFF, Some(0x7E00), Specials::Ieee),
            Self::E8M0 => (8, 0, 127, 0xFE, Some(0xFF), Specials::PowersOfTwo),
        };
        Layout { exponent_bits, fraction_bits, bias, largest_code, nan_code, specials }
    }

    /// How many codes there are.
    pub const fn codes(self) -> usize {
        match self {
            Self::E8M0 => 256,
            _ => 2 * self.layout().sign_bit() as usize,
        }
    }

    /// The largest finite value.
    #[inline]
    pub const fn largest(self) -> f64 {
        self.decode(self.layout().largest_code)
    }

    /// The value of a code below [`Self::codes`].
    #[inline]
    pub const fn decode(self, code: u16) -> f64 {
        let layout = self.layout();
        if matches!(layout.specials, Specials::PowersOfTwo) {
            return if code >= 0xFF { f64::NAN } else { power_of_two(code as i32 - layout.bias) };
        }
        let magnitude = code & (layout.sign_bit() - 1);
        let exponent = (magnitude >> layout.fraction_bits) as i32;
        let fraction = magnitude & ((1 << layout.fraction_bits) - 1);
        let step = power_of_two(1 - layout.bias - layout.fraction_bits as i32);
        let value = match layout.specials {
            Specials::UnsignedZero if code == layout.sign_bit() => f64::NAN,
            Specials::Ieee if magnitude == layout.largest_code + 1 => f64::INFINITY,
            _ if magnitude > layout.largest_code => f64::NAN,
            _ if exponent == 0 => fraction as f64 * step,
            _ => {
                (fraction + (1 << layout.fraction_bits)) as f64 * step * power_of_two(exponent - 1)
            }
        };
        if code & layout.sign_bit() == 0 { value } else { -value }
    }

    /// Rounds once, to nearest with ties to even. `None` for NaN in a format that has none.
    #[inline]
    pub fn encode(self, x: f64) -> Option<u16> {
        let layout = self.layout();
        if x.is_nan() {
            return layout.nan_code;
        }
        if layout.specials == Specials::PowersOfTwo {
            return Some(encode_power_of_two(x));
        }
        let sign = u16::from(x.is_sign_negative()) * layout.sign_bit();
        let magnitude = round_magnitude(x.abs(), &layout);
        if magnitude <= u64::from(layout.largest_code) {
            let unsigned_zero = magnitude == 0 && layout.specials == Specials::UnsignedZero;
            return Some(if unsigned_zero { 0 } else { sign | magnitude as u16 });
        }
        match layout.specials {
            Specials::Ieee | Specials::NanOnly => Some(sign | (layout.largest_code + 1)),
            Specials::Finite => Some(sign | layout.largest_code),
            Specials::UnsignedZero | Specials::PowersOfTwo => layout.nan_code,
        }
    }

    /// Like [`Self::encode`], after clamping to the finite range.
    #[inline]
    pub fn encode_saturating(self, x: f64) -> Option<u16> {
        let least = if self == Self::E8M0 { self.decode(0) } else { -self.largest() };
        self.encode(x.clamp(least, self.largest()))
    }
}

// By hand, because a derived schema would list each documented variant as a schema of its own.
impl JsonSchema for Format {
    fn schema_name() -> Cow<'static, str> {
        "Format".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let description = "A floating-point format of at most 16 bits.";
        json_schema!({"description": description, "type": "string", "enum": Self::ALL})
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

pub(crate) const fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

/// The least power of two that is not below a positive `x`. NaN stays NaN.
pub(crate) fn power_of_two_from(x: f32) -> f32 {
    if x.is_nan() {
        return x;
    }
    let fraction = (1 << 52) - 1;
    f64::from_bits((f64::from(x).to_bits() + fraction) & !fraction) as f32
}

/// The code of a non-negative value, as if the exponent field had no upper end.
#[inline]
fn round_magnitude(magnitude: f64, layout: &Layout) -> u64 {
    let least_exponent = 1 - layout.bias;
    if magnitude < power_of_two(least_exponent) {
        // Adding 2^52 leaves the nearest integer, ties to even, in the low bits.
        let steps = magnitude * power_of_two(layout.fraction_bits as i32 - least_exponent);
        return (steps + power_of_two(52)).to_bits() - power_of_two(52).to_bits();
    }
    let bits = magnitude.to_bits();
    let dropped = 52 - layout.fraction_bits;
    let rounded = (bits + (1 << (dropped - 1)) - 1 + ((bits >> dropped) & 1)) >> dropped;
    rounded - (((1023 - layout.bias) as u64) << layout.fraction_bits)
}

/// E8M0: ties go up, and what it cannot hold is NaN.
fn encode_power_of_two(x: f64) -> u16 {
    if x <= 0.0 {
        return 0xFF;
    }
    let exponent = ((x.to_bits() + (1 << 51)) >> 52) as i32 - 1023;
    (exponent + 127).clamp(0, 0xFF) as u16
}

#[cfg(test)]
mod tests {
    use super::*;
    use rstest::rstest;

    #[test]
    fn every_finite_code_survives_a_round_trip() {
        for format in Format::ALL {
            for code in (0..format.codes()).map(|code| code as u16) {
                let value = format.decode(code);
                assert!(value.is_nan() || format.encode(value) == Some(code), "{format} {code:#x}");
            }
        }
    }

    #[test]
    fn every_midpoint_goes_to_the_even_code_and_its_neighbours_to_the_nearest() {
        for format in Format::ALL.into_iter().filter(|format| *format != Format::E8M0) {
            for low in 0..format.layout().largest_code {
                let middle = (format.decode(low) + format.decode(low + 1)) / 2.0;
                assert_eq!(format.encode(middle), Some(low + low % 2), "{format} {middle}");
                assert_eq!(format.encode(middle.next_down()), Some(low));
                assert_eq!(format.encode(middle.next_up()), Some(low + 1));
            }
        }
    }

    #[rstest]
    #[case(Format::E4M3Fn, 464.0, 0x7E)]
    #[case(Format::E4M3Fn, -464.1, 0xFF)]
    #[case(Format::E4M3Fnuz, 248.0, 0x80)]
    #[case(Format::E4M3Fnuz, -1e-9, 0x00)]
    #[case(Format::E5M2, 61440.0, 0x7C)]
    #[case(Format::E2M1, f64::NEG_INFINITY, 0xF)]
    #[case(Format::F16, 65520.0, 0x7C00)]
    #[case(Format::E8M0, 1.5, 128)]
    #[case(Format::E8M0, 1e-60, 0)]
    #[case(Format::E8M0, 0.0, 0xFF)]
    fn range_ends(#[case] format: Format, #[case] x: f64, #[case] code: u16) {
        assert_eq!(format.encode(x), Some(code));
    }
}
