//! The packed rows of latent and indexer caches: where their bytes lie, and what they mean.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::bind::Binder;
use crate::error::{refuse, require};
use crate::format::{power_of_two, power_of_two_from};
use crate::params::within;
use crate::{DType, Format, Result, Tensor};

const MAX_PAGE_SIZE: usize = 1 << 20;
/// The codes and the bf16 channels of a `v4_fp8` row, to which its pages are padded.
const V4_ROW_BYTES: usize = 576;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum CacheFormat {
    V32Fp8,
    GlmFp8,
    V4Fp8,
    V41Fp8,
    V41Fp4,
    IndexFp8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ScaleRule {
    Amax,
    Pow2,
    Pow2MinScale,
    Pow2MinAmax,
}

#[derive(Clone, Copy, Debug)]
pub struct RowLayout {
    /// All channels. Those past `coded` are bf16.
    pub width: usize,
    pub coded: usize,
    /// Channels that share a scale.
    pub group: usize,
    pub code: Format,
    /// `None` for f32.
    pub scale: Option<Format>,
}

/// The pages of one cache.
#[derive(Clone, Copy, Debug)]
pub struct Page {
    pub format: CacheFormat,
    /// The rows in a page.
    pub size: usize,
}

/// Row i of a page starts its part at `start + i * pitch`.
#[derive(Clone, Copy, Debug)]
pub struct Plane {
    pub start: usize,
    pub pitch: usize,
}

impl CacheFormat {
    pub const fn layout(self) -> RowLayout {
        let (width, coded, group, code, scale) = match self {
            Self::V32Fp8 => (576, 512, 128, Format::E4M3Fn, None),
            Self::GlmFp8 => (512, 512, 128, Format::E4M3Fn, None),
            Self::V4Fp8 => (512, 448, 64, Format::E4M3Fn, Some(Format::E8M0)),
            Self::V41Fp8 => (512, 512, 32, Format::E4M3Fn, Some(Format::E8M0)),
            Self::V41Fp4 => (512, 512, 16, Format::E2M1, Some(Format::E4M3Fn)),
            Self::IndexFp8 => (128, 128, 128, Format::E4M3Fn, None),
        };
        RowLayout { width, coded, group, code, scale }
    }

    /// The rule that is asked for, or the format's own. `v41_fp4` has a fixed one.
    pub fn scale_rule(self, asked: Option<ScaleRule>) -> Result<Option<ScaleRule>> {
        Ok(match (self, asked) {
            (Self::V41Fp4, None) => None,
            (Self::V41Fp4, Some(_)) => refuse!("`scale_rule` is given, but {self} has a fixed one"),
            (Self::V4Fp8 | Self::V41Fp8, Some(ScaleRule::Amax)) => {
                refuse!("`scale_rule` is amax, but the scales of {self} are powers of two")
            }
            (_, Some(rule)) => Some(rule),
            (Self::V4Fp8, None) => Some(ScaleRule::Pow2),
            (Self::V41Fp8, None) => Some(ScaleRule::Pow2MinAmax),
            (_, None) => Some(ScaleRule::Amax),
        })
    }
}

impl fmt::Display for CacheFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl RowLayout {
    pub fn code_bytes(&self) -> usize {
        if self.code == Format::E2M1 { self.coded / 2 } else { self.coded }
    }

    /// The bytes of one scale.
    pub fn scale_bytes(&self) -> usize {
        if self.scale.is_some() { 1 } else { 4 }
    }

    /// The bytes of all of a row's scales, with the unused byte of `v4_fp8`.
    fn scales_bytes(&self) -> usize {
        (self.coded / self.group * self.scale_bytes()).next_multiple_of(4)
    }

    pub fn row_bytes(&self) -> usize {
        self.code_bytes() + self.scales_bytes() + 2 * (self.width - self.coded)
    }
}

impl Page {
    /// `name` is that of the parameter which gave the size.
    pub fn new(format: CacheFormat, name: &str, size: usize) -> Result<Self> {
        Ok(Self { format, size: within(name, size, 1..=MAX_PAGE_SIZE)? })
    }

    pub fn bytes(&self, padded: bool) -> usize {
        let unit = if padded && self.format == CacheFormat::V4Fp8 { V4_ROW_BYTES } else { 1 };
        (self.size * self.format.layout().row_bytes()).next_multiple_of(unit)
    }

    /// Where the codes, the scales and the bf16 channels lie.
    pub fn planes(&self) -> [Plane; 3] {
        let layout = self.format.layout();
        let codes = layout.code_bytes();
        let scales = layout.scales_bytes();
        let row = layout.row_bytes();
        let plane = |start, pitch| Plane { start, pitch };
        match self.format {
            CacheFormat::V4Fp8 | CacheFormat::IndexFp8 => {
                let body = row - scales;
                [plane(0, body), plane(self.size * body, scales), plane(codes, body)]
            }
            _ => [plane(0, row), plane(codes, row), plane(codes + scales, row)],
        }
    }

    /// Binds a [pages, bytes] tensor that holds such pages.
    pub(crate) fn bind<'a>(&self, binder: &Binder<'a, '_>, name: &str) -> Result<Tensor<'a>> {
        let cache = binder.any_shape(name, &[DType::U8])?;
        let Self { format, size } = self;
        let shape = cache.shape();
        let least = self.bytes(false);
        require!(
            matches!(shape, [_, bytes] if *bytes >= least),
            "`{name}` has shape {shape:?}; expected [pages, at least {least}] for {size} rows of {format}"
        );
        require!(cache.view.strides[1] == 1, "the bytes of a page of `{name}` are not contiguous");
        Ok(cache)
    }

    /// The bytes of the page that holds a slot, and the slot's row in it.
    pub fn locate<'a>(&self, cache: Tensor<'a>, slot: usize) -> (&'a [u8], usize) {
        let page_bytes = cache.view.width();
        (cache.bytes(slot / self.size * page_bytes, page_bytes), slot % self.size)
    }

    /// The unscaled codes of a row followed by its bf16 channels, and its scales.
    pub(crate) fn unpack(&self, (page, row): (&[u8], usize), into: &mut [f64]) -> Vec<f64> {
        let layout = self.format.layout();
        let [codes, scales, rest] =
            self.planes().map(|plane| &page[plane.start + row * plane.pitch..]);
        let (coded, unquantized) = into.split_at_mut(layout.coded);
        if layout.code == Format::E2M1 {
            let nibble = |at: usize| u16::from(codes[at / 2] >> (4 * (at % 2)) & 0xF);
            coded.iter_mut().enumerate().for_each(|(at, x)| *x = Format::E2M1.decode(nibble(at)));
        } else {
            DType::E4M3.decode(codes, coded, |x| x);
        }
        DType::BF16.decode(rest, unquantized, |x| x);
        let mut values = vec![0.0; layout.coded / layout.group];
        match layout.scale {
            Some(format) => values
                .iter_mut()
                .zip(scales)
                .for_each(|(x, code)| *x = format.decode((*code).into())),
            None => DType::F32.decode(scales, &mut values, |x| x),
        }
        values
    }

    pub(crate) fn decode(&self, place: (&[u8], usize), into: &mut [f64]) {
        let scales = self.unpack(place, into);
        for (group, scale) in into.chunks_mut(self.format.layout().group).zip(scales) {
            group.iter_mut().for_each(|x| *x = DType::F32.round(*x * scale));
        }
    }

    /// Writes one row of finite values. Every step is one f32 operation.
    pub fn encode(&self, rule: Option<ScaleRule>, values: &[f64], (page, row): (&mut [u8], usize)) {
        let layout = self.format.layout();
        let [codes, scales, rest] = self.planes().map(|plane| plane.start + row * plane.pitch);
        for (at, group) in values[..layout.coded].chunks(layout.group).enumerate() {
            let scale =
                scale(rule, group.iter().fold(0.0, |largest, x| x.abs().max(largest)) as f32);
            match layout.scale {
                Some(format) => page[scales + at] = code(format, scale),
                None => page[scales + 4 * at..][..4].copy_from_slice(&scale.to_le_bytes()),
            }
            if layout.code == Format::E2M1 {
                let nibble = |x: f64| code(Format::E2M1, x as f32 * (1.0 / scale));
                let bytes = page[codes + at * layout.group / 2..].iter_mut().zip(group.chunks(2));
                bytes.for_each(|(byte, pair)| *byte = nibble(pair[0]) | nibble(pair[1]) << 4);
            } else {
                let bytes = page[codes + at * layout.group..].iter_mut().zip(group);
                bytes.for_each(|(byte, x)| *byte = code(Format::E4M3Fn, *x as f32 / scale));
            }
        }
        DType::BF16.encode(&values[layout.coded..], &mut page[rest..]);
    }
}

#[inline(always)]
fn code(format: Format, x: f32) -> u8 {
    format.encode_saturating(x.into()).unwrap_or_default() as u8
}

/// The scale of a group whose largest magnitude is `largest`.
fn scale(rule: Option<ScaleRule>, largest: f32) -> f32 {
    match rule {
        None => crate::nvfp4::e4m3(largest.max(6.0 / 512.0) / 6.0),
        Some(ScaleRule::Amax | ScaleRule::Pow2) if largest == 0.0 => 1.0,
        Some(ScaleRule::Amax) => largest / 448.0,
        Some(ScaleRule::Pow2) => {
            power_of_two_from((largest / 448.0).max(power_of_two(-127) as f32))
        }
        Some(ScaleRule::Pow2MinScale) => power_of_two_from((largest / 448.0).max(1e-4)),
        Some(ScaleRule::Pow2MinAmax) => power_of_two_from(largest.max(1e-4) / 448.0),
    }
}
