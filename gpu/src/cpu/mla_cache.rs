use anyhow::Result;
use half::bf16;
use kernproof_reference::mla::{Page, ScaleRule};
use kernproof_reference::ops::sparse::cache::{EncodeProblem, MlaCacheDecode, MlaCacheEncode};
use kernproof_reference::{DType, Format, Inputs, Op, Params, Tensor};
use rayon::prelude::*;

use super::{Implementation, Written};
use crate::strict_precision;

pub const MLA_CACHE_ENCODE: Implementation =
    Implementation { op: MlaCacheEncode::NAME, run: encode, precision: strict_precision };

fn encode(params: &Params, inputs: &Inputs) -> Result<Vec<Written>> {
    let problem = MlaCacheEncode::problem(params, inputs)?;
    let (EncodeProblem { page, rows, .. }, shape) = (&problem, problem.output().shape);
    let mut cache = vec![0; shape[0] * shape[1]];
    cache.par_chunks_mut(shape[1]).enumerate().for_each(|(number, bytes)| {
        let mut x = vec![0.0; rows.view.width()];
        for (row, token) in (number * page.size..rows.shape()[0]).take(page.size).enumerate() {
            rows.read_f32(token * x.len(), &mut x);
            write_row(page, problem.settings.scale_rule, &x, bytes, row);
        }
    });
    Ok(vec![Written::bytes("cache", cache)])
}

pub const MLA_CACHE_DECODE: Implementation =
    Implementation { op: MlaCacheDecode::NAME, run: decode, precision: strict_precision };

fn decode(params: &Params, inputs: &Inputs) -> Result<Vec<Written>> {
    let problem = MlaCacheDecode::problem(params, inputs)?;
    let shape = problem.output().shape;
    let mut rows = vec![0.0; shape[0] * shape[1]];
    rows.par_chunks_mut(shape[1])
        .enumerate()
        .for_each(|(slot, row)| read_row(&problem.page, problem.cache, slot, row));
    Ok(vec![Written::whole("rows", rows)])
}

pub fn read_row(page: &Page, cache: Tensor, slot: usize, into: &mut [f32]) {
    let (layout, (bytes, row)) = (page.format.layout(), page.locate(cache, slot));
    let [codes, scales, rest] =
        page.planes().map(|plane| &bytes[plane.start + row * plane.pitch..]);
    let (coded, plain) = into.split_at_mut(layout.coded);
    match layout.code {
        Format::E2M1 => coded.chunks_mut(2).zip(codes).for_each(|(pair, byte)| {
            pair.copy_from_slice(
                &[byte & 0xF, byte >> 4].map(|code| Format::E2M1.decode(code.into()) as f32),
            );
        }),
        _ => DType::E4M3.decode(codes, coded, |x| x as f32),
    }
    for (group, scale) in coded.chunks_mut(layout.group).zip(scales.chunks(layout.scale_bytes())) {
        let scale = match layout.scale {
            Some(format) => format.decode(scale[0].into()) as f32,
            None => bytemuck::pod_read_unaligned(scale),
        };
        group.iter_mut().for_each(|x| *x *= scale);
    }
    DType::BF16.decode(rest, plain, |x| x as f32);
}

fn write_row(page: &Page, rule: Option<ScaleRule>, x: &[f32], bytes: &mut [u8], row: usize) {
    let layout = page.format.layout();
    let [codes, scales, rest] = page.planes().map(|plane| plane.start + row * plane.pitch);
    let code =
        |format: Format, x: f32| format.encode_saturating(x.into()).unwrap_or_default() as u8;
    for (number, group) in x[..layout.coded].chunks(layout.group).enumerate() {
        let largest = group.iter().fold(0.0, |largest: f32, x| largest.max(x.abs()));
        let scale = match rule {
            None => Format::E4M3Fn
                .decode(code(Format::E4M3Fn, largest.max(6.0 / 512.0) / 6.0).into())
                as f32,
            Some(ScaleRule::Amax | ScaleRule::Pow2) if largest == 0.0 => 1.0,
            Some(ScaleRule::Amax) => largest / 448.0,
            Some(ScaleRule::Pow2) => round_up_to_power_of_two(largest / 448.0),
            Some(ScaleRule::Pow2MinScale) => round_up_to_power_of_two((largest / 448.0).max(1e-4)),
            Some(ScaleRule::Pow2MinAmax) => round_up_to_power_of_two(largest.max(1e-4) / 448.0),
        };
        match layout.scale {
            Some(format) => bytes[scales + number] = code(format, scale),
            None => bytes[scales + 4 * number..][..4].copy_from_slice(&scale.to_le_bytes()),
        }
        for (channel, x) in (number * layout.group..).zip(group) {
            match layout.code {
                Format::E2M1 => {
                    bytes[codes + channel / 2] |=
                        code(Format::E2M1, x * scale.recip()) << (4 * (channel % 2))
                }
                _ => bytes[codes + channel] = code(Format::E4M3Fn, x / scale),
            }
        }
    }
    for (pair, x) in bytes[rest..].chunks_mut(2).zip(&x[layout.coded..]) {
        pair.copy_from_slice(&bf16::from_f32(*x).to_le_bytes());
    }
}

/// At least 2^-127.
pub fn round_up_to_power_of_two(x: f32) -> f32 {
    let least = f32::MIN_POSITIVE / 2.0;
    if x <= least { least } else { f32::from_bits((x.to_bits() + 0x7F_FFFF) & 0xFF80_0000) }
}
