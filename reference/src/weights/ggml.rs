//! The blocks of GGUF files. Each holds its own scales, so such a matrix is one tensor of bytes.

use super::WeightFormat::{self, Q4_0, Q4K, Q6K, Q8_0};
use crate::Format;

/// The fields of one block. With j the group of value i, that value is
/// `d · scales[j] · (codes[i] - zero) - m · minimums[j]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Block {
    pub d: f64,
    pub m: f64,
    /// All 1 in `q8_0` and `q4_0`.
    pub scales: [i8; 16],
    /// Only `q4_k` has them.
    pub minimums: [u8; 8],
    /// Unsigned. The formats with 32 values use only the first.
    pub codes: [u8; 256],
}

/// Where some bits of a field lie.
#[derive(Clone, Copy)]
struct Bits {
    byte: usize,
    shift: usize,
    count: usize,
}

const NONE: Bits = bits(0, 0, 0);

const fn bits(byte: usize, shift: usize, count: usize) -> Bits {
    Bits { byte, shift, count }
}

/// The low and the high bits of code i.
#[inline]
fn code_bits(format: WeightFormat, i: usize) -> [Bits; 2] {
    match format {
        Q8_0 => [bits(2 + i, 0, 8), NONE],
        Q4_0 => [bits(2 + i % 16, i / 16 * 4, 4), NONE],
        Q4K => [bits(16 + i / 64 * 32 + i % 32, i / 32 % 2 * 4, 4), NONE],
        _ => {
            let (half, r) = (i / 128, i % 128);
            [bits(64 * half + r % 64, r / 64 * 4, 4), bits(128 + 32 * half + r % 32, r / 32 * 2, 2)]
        }
    }
}

/// The 6-bit scale (`kind` 0) or minimum (`kind` 1) of group j in `q4_k`.
fn six_bits(kind: usize, j: usize) -> [Bits; 2] {
    match j {
        0..4 => [bits(4 + 4 * kind + j, 0, 6), NONE],
        _ => [bits(8 + j, 4 * kind, 4), bits(4 * kind + j, 6, 2)],
    }
}

#[inline]
fn get(bytes: &[u8], [low, high]: [Bits; 2]) -> u8 {
    let part = |at: Bits| u32::from(bytes[at.byte] >> at.shift) & ((1 << at.count) - 1);
    (part(low) | part(high) << low.count) as u8
}

fn put(bytes: &mut [u8], [low, high]: [Bits; 2], value: u8) {
    for (at, part) in [(low, u32::from(value)), (high, u32::from(value) >> low.count)] {
        bytes[at.byte] |= ((part & ((1 << at.count) - 1)) << at.shift) as u8;
    }
}

/// Where `d` lies.
fn scale_byte(format: WeightFormat) -> usize {
    if format == Q6K { 208 } else { 0 }
}

/// `q8_0` stores signed codes, which differ from unsigned ones in this bit.
fn sign_bit(format: WeightFormat) -> u8 {
    if format == Q8_0 { 128 } else { 0 }
}

const Q6K_SCALES: usize = 192;

impl Default for Block {
    fn default() -> Self {
        Self { d: 0.0, m: 0.0, scales: [1; 16], minimums: [0; 8], codes: [0; 256] }
    }
}

impl Block {
    pub fn read(format: WeightFormat, bytes: &[u8]) -> Self {
        let half = |at: usize| Format::F16.decode(u16::from_le_bytes([bytes[at], bytes[at + 1]]));
        let mut block = Self { d: half(scale_byte(format)), ..Self::default() };
        for (i, code) in block.codes[..format.block().0].iter_mut().enumerate() {
            *code = get(bytes, code_bits(format, i)) ^ sign_bit(format);
        }
        if format == Q4K {
            block.m = half(2);
            for j in 0..8 {
                block.scales[j] = get(bytes, six_bits(0, j)) as i8;
                block.minimums[j] = get(bytes, six_bits(1, j));
            }
        }
        if format == Q6K {
            block.scales = std::array::from_fn(|j| bytes[Q6K_SCALES + j] as i8);
        }
        block
    }

    /// `d` and `m` are rounded to f16.
    pub fn write(&self, format: WeightFormat) -> Vec<u8> {
        let (values, size) = format.block();
        let mut bytes = vec![0; size];
        let half = |x: f64| Format::F16.encode(x).unwrap_or_default().to_le_bytes();
        bytes[scale_byte(format)..][..2].copy_from_slice(&half(self.d));
        for (i, code) in self.codes[..values].iter().enumerate() {
            put(&mut bytes, code_bits(format, i), code ^ sign_bit(format));
        }
        if format == Q4K {
            bytes[2..4].copy_from_slice(&half(self.m));
            for j in 0..8 {
                put(&mut bytes, six_bits(0, j), self.scales[j] as u8);
                put(&mut bytes, six_bits(1, j), self.minimums[j]);
            }
        }
        if format == Q6K {
            bytes[Q6K_SCALES..][..16].copy_from_slice(&self.scales.map(|scale| scale as u8));
        }
        bytes
    }

    /// A block whose values are `size` times these signs.
    pub(super) fn ternary(format: WeightFormat, signs: &[f64], size: f64) -> Self {
        // In `q4_k` the minimum takes the place of a zero point.
        let zero = if format == Q4K { 1 } else { format.zero() };
        let mut block = Self { d: size, m: size, minimums: [1; 8], ..Self::default() };
        for (code, sign) in block.codes.iter_mut().zip(signs) {
            *code = (f64::from(zero) + sign) as u8;
        }
        block
    }
}
