//! The slots of a TurboQuant cache: their fields, the codebook, and the two FP8 flavours.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::bind::MAX_WIDTH;
use crate::error::require;
use crate::format::power_of_two;
use crate::params::{required, within};
use crate::{DType, Format, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Preset {
    #[serde(rename = "turboquant_k8v4")]
    K8v4,
    #[serde(rename = "turboquant_4bit_nc")]
    Bits4,
    #[serde(rename = "turboquant_k3v4_nc")]
    K3v4,
    #[serde(rename = "turboquant_3bit_nc")]
    Bits3,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum KeyFormat {
    #[default]
    E4m3,
    E4b15,
}

/// How one head of one token is stored.
#[derive(Clone, Debug)]
pub struct Slot {
    pub preset: Preset,
    pub key_format: KeyFormat,
    pub width: usize,
    /// Rising. Empty for FP8 keys.
    pub centroids: Vec<f32>,
    /// A decoded codebook key is scaled to its stored length. Every preset has this on.
    pub(crate) norm_correction: bool,
}

/// Where the fields of a slot start, in bytes. The key codes start at 0.
#[derive(Clone, Copy, Debug)]
pub struct Offsets {
    /// Only a codebook key has a norm.
    pub norm: usize,
    pub values: usize,
    pub scale: usize,
    pub minimum: usize,
    /// A spare byte may follow.
    pub end: usize,
}

/// The fields of a slot as numbers.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Fields {
    pub keys: Vec<u8>,
    pub norm: f64,
    pub values: Vec<u8>,
    pub scale: f64,
    pub minimum: f64,
}

impl Preset {
    pub const ALL: [Self; 4] = [Self::K8v4, Self::Bits4, Self::K3v4, Self::Bits3];

    /// The bits of a key's code and of a value's code.
    pub fn bits(self) -> (usize, usize) {
        match self {
            Self::K8v4 => (8, 4),
            Self::Bits4 => (4, 4),
            Self::K3v4 => (3, 4),
            Self::Bits3 => (3, 3),
        }
    }

    pub fn offsets(self, width: usize) -> Offsets {
        let (key_bits, value_bits) = self.bits();
        let norm = (width * key_bits).div_ceil(8);
        let values = if self == Self::K8v4 { norm } else { norm + 2 };
        let scale = values + (width * value_bits).div_ceil(8);
        Offsets { norm, values, scale, minimum: scale + 2, end: scale + 4 }
    }

    pub fn slot_bytes(self, width: usize) -> usize {
        self.offsets(width).end.next_multiple_of(2)
    }
}

impl KeyFormat {
    pub fn largest(self) -> f64 {
        if self == Self::E4m3 { 448.0 } else { 1.75 }
    }

    pub fn decode(self, byte: u8) -> f64 {
        match self {
            Self::E4m3 => Format::E4M3Fn.decode(byte.into()),
            // Its fields are the top of an f16 whose exponent has a leading zero.
            Self::E4b15 => {
                Format::F16.decode(u16::from(byte & 0x80) << 8 | u16::from(byte & 0x7F) << 7)
            }
        }
    }

    /// Saturating. `e4b15` first truncates to f16, and then sends ties away from zero.
    pub fn encode(self, x: f64) -> u8 {
        if self == Self::E4m3 {
            return Format::E4M3Fn.encode_saturating(x).unwrap_or_default() as u8;
        }
        let size = x.abs().min(self.largest());
        let step = (2.0 * DType::F16.half_ulp(size)).max(power_of_two(-24));
        let truncated = Format::F16.encode((size / step).floor() * step).unwrap_or_default();
        u8::from(x.is_sign_negative()) << 7 | ((truncated + 0x40) >> 7) as u8
    }
}

impl Slot {
    pub fn new(preset: Option<Preset>, key_format: KeyFormat, width: usize) -> Result<Self> {
        let preset = required("preset", preset)?;
        let width = within("head_size", width, 2..=MAX_WIDTH)?;
        if preset == Preset::K8v4 {
            require!(
                width.is_multiple_of(2),
                "the head size is {width}; TurboQuant needs an even one"
            );
            return Ok(Self {
                preset,
                key_format,
                width,
                centroids: Vec::new(),
                norm_correction: true,
            });
        }
        let rotates = width >= 8 && width.is_power_of_two();
        require!(
            rotates,
            "the head size is {width}; a codebook key needs a power of two of at least 8"
        );
        Ok(Self {
            preset,
            key_format,
            width,
            centroids: codebook(width, preset.bits().0),
            norm_correction: true,
        })
    }

    pub fn has_codebook(&self) -> bool {
        !self.centroids.is_empty()
    }

    pub fn offsets(&self) -> Offsets {
        self.preset.offsets(self.width)
    }

    pub fn bytes(&self) -> usize {
        self.preset.slot_bytes(self.width)
    }

    pub(crate) fn unpack(&self, bytes: &[u8]) -> Fields {
        let at = self.offsets();
        let (key_bits, value_bits) = self.preset.bits();
        let half = |at: usize| Format::F16.decode(u16::from_le_bytes([bytes[at], bytes[at + 1]]));
        let codes = |start: usize, bits: usize| {
            // At least four bytes follow the last code.
            let pair = |bit: usize| {
                u16::from_le_bytes([bytes[start + bit / 8], bytes[start + bit / 8 + 1]])
                    >> (bit % 8)
            };
            (0..self.width).map(|code| (pair(code * bits) & ((1 << bits) - 1)) as u8).collect()
        };
        Fields {
            keys: codes(0, key_bits),
            norm: if self.has_codebook() { half(at.norm) } else { 0.0 },
            values: codes(at.values, value_bits),
            scale: half(at.scale),
            minimum: half(at.minimum),
        }
    }

    /// Leaves the spare byte alone.
    pub(crate) fn pack(&self, fields: &Fields, bytes: &mut [u8]) {
        let at = self.offsets();
        let (key_bits, value_bits) = self.preset.bits();
        bytes[..at.end].fill(0);
        for (start, bits, codes) in
            [(0, key_bits, &fields.keys), (at.values, value_bits, &fields.values)]
        {
            for (number, code) in codes.iter().enumerate() {
                let byte = start + number * bits / 8;
                let pair = (u16::from(*code) << (number * bits % 8)).to_le_bytes();
                (bytes[byte], bytes[byte + 1]) = (bytes[byte] | pair[0], bytes[byte + 1] | pair[1]);
            }
        }
        DType::F16.encode(&[fields.scale, fields.minimum], &mut bytes[at.scale..]);
        DType::F16
            .encode(&[fields.norm][..usize::from(self.has_codebook())], &mut bytes[at.norm..]);
    }
}

/// The centroids for this width. They take milliseconds to find, and every call binds them anew.
pub(crate) fn codebook(width: usize, bits: usize) -> Vec<f32> {
    static FOUND: Mutex<BTreeMap<[usize; 2], Vec<f32>>> = Mutex::new(BTreeMap::new());
    let mut found = FOUND.lock().unwrap_or_else(PoisonError::into_inner);
    found.entry([width, bits]).or_insert_with(|| lloyd_max(width, bits)).clone()
}

/// A Lloyd-Max quantizer for a coordinate of a rotated unit vector. The coarse integrals are part of
/// the format: exact ones would move the points by up to 0.06%.
fn lloyd_max(width: usize, bits: usize) -> Vec<f32> {
    const INTERVALS: usize = 200;
    let sigma = 1.0 / (width as f64).sqrt();
    let count = 1_usize << bits;
    let mean_between = |low: f64, high: f64| {
        let (mut moment, mut mass) = (0.0, 0.0);
        for step in 0..=INTERVALS {
            let x = low + (high - low) * step as f64 / INTERVALS as f64;
            let weight = libm::exp(-0.5 * (x / sigma).powi(2))
                * if step % INTERVALS == 0 { 0.5 } else { 1.0 };
            (moment, mass) = (moment + x * weight, mass + weight);
        }
        moment / mass
    };
    // The lower half mirrors the upper one.
    let mut upper = Vec::from_iter(
        (count / 2..count).map(|at| sigma * (-3.5 + 7.0 * (at as f64 + 0.5) / count as f64)),
    );
    for _ in 0..200 {
        let middles = upper.windows(2).map(|pair| (pair[0] + pair[1]) / 2.0);
        let edges: Vec<f64> = [0.0].into_iter().chain(middles).chain([10.5 * sigma]).collect();
        let moved: Vec<f64> = edges.windows(2).map(|cell| mean_between(cell[0], cell[1])).collect();
        if moved.iter().zip(&upper).all(|(new, old)| (new - old).abs() < 1e-10) {
            break;
        }
        upper = moved;
    }
    upper.iter().rev().map(|x| -x).chain(upper.iter().copied()).map(|x| x as f32).collect()
}
