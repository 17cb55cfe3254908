//! TurboQuant in f32, with the rotation as a matrix product.

use std::f32::consts::{LN_2, LOG2_E};

use anyhow::Result;
use half::f16;
use kernproof_reference::call::Call;
use kernproof_reference::ops::turboquant::attention::TurboquantAttention;
use kernproof_reference::ops::turboquant::decode;
use kernproof_reference::ops::turboquant::decode::TurboquantDecode;
use kernproof_reference::ops::turboquant::encode::TurboquantEncode;
use kernproof_reference::turboquant::Slot;
use kernproof_reference::{DType, Inputs, Op, Params, Precision};
use ndarray::linalg::general_mat_mul;
use ndarray::{Array1, Array2, ArrayViewMut1};
use rayon::prelude::*;

use super::softmax::{Softmax, round};
use super::{Implementation, Written, flat, matrix, require_affordable};
use crate::{strict_precision, unsupported};

const TILE: usize = 64;
/// The rotation matrix grows with the square of this.
const MAX_WIDTH: usize = 4096;

/// The identity for FP8 keys, which are not rotated.
fn rotated(slot: &Slot, rows: Array2<f32>) -> Result<Array2<f32>> {
    if !slot.has_codebook() {
        return Ok(rows);
    }
    if slot.width > MAX_WIDTH {
        unsupported!("head size {} is past cpu's largest with a codebook, {MAX_WIDTH}", slot.width);
    }
    let entry =
        |(i, j): (usize, usize)| if (i & j).count_ones().is_multiple_of(2) { 1.0 } else { -1.0 };
    Ok(rows.dot(&Array2::from_shape_fn((slot.width, slot.width), entry))
        / (slot.width as f32).sqrt())
}

pub const TURBOQUANT_ENCODE: Implementation =
    Implementation { op: TurboquantEncode::NAME, run: encode, precision: strict_precision };

fn encode(params: &Params, inputs: &Inputs) -> Result<Vec<Written>> {
    let problem = TurboquantEncode::problem(params, inputs)?;
    let (slot, rows) = (&problem.slot, problem.tokens * problem.heads);
    let keys = matrix(problem.key, 0..rows);
    // The minimum is stored as f16, and must not become infinite.
    let largest = f16::MAX.to_f32();
    let values = matrix(problem.value, 0..rows).mapv_into(|x| x.clamp(-largest, largest));
    let norms = Array1::from_iter(keys.rows().into_iter().map(|key| key.dot(&key).sqrt()));
    let (keys, at) = (rotated(slot, keys)?, slot.offsets());
    let (key_bits, value_bits) = slot.preset.bits();

    let mut slots = vec![0; rows * slot.bytes()];
    slots.par_chunks_mut(slot.bytes()).enumerate().for_each(|(row, bytes)| {
        let key_code = |x: &f32| match slot.has_codebook() {
            true => slot
                .centroids
                .windows(2)
                .filter(|pair| (pair[0] + pair[1]) / 2.0 <= x / (norms[row] + 1e-8))
                .count() as u8,
            false => slot.key_format.encode((*x).into()),
        };
        let (value, top) = (values.row(row), ((1 << value_bits) - 1) as f32);
        let least = value.fold(f32::INFINITY, |least, x| least.min(*x));
        let step = ((value.fold(least, |most, x| most.max(*x)) - least) / top).max(1e-8);
        write_codes(keys.row(row).iter().map(key_code), key_bits, bytes);
        write_codes(
            value.iter().map(|x| ((x - least) / step + 0.5).min(top) as u8),
            value_bits,
            &mut bytes[at.values..],
        );
        let halves = [(at.scale, step), (at.minimum, least)]
            .into_iter()
            .chain(slot.has_codebook().then_some((at.norm, norms[row])));
        halves
            .for_each(|(at, x)| bytes[at..at + 2].copy_from_slice(&f16::from_f32(x).to_le_bytes()));
    });

    let mut written = Vec::from_iter(
        slot.has_codebook().then(|| Written::whole("centroids", slot.centroids.clone())),
    );
    if let Some(cache) = problem.cache {
        let places = problem
            .writes
            .iter()
            .flat_map(|&(token, number)| (0..cache.heads).map(move |head| (token, number, head)));
        let run = |(token, number, head)| {
            (
                cache.start(number, head),
                slots[(token * cache.heads + head) * slot.bytes()..][..at.end].to_vec(),
            )
        };
        written.push(Written::spans("cache", places.map(run).collect()));
    }
    written.push(Written::bytes("slots", slots));
    Ok(written)
}

pub const TURBOQUANT_DECODE: Implementation =
    Implementation { op: TurboquantDecode::NAME, run: decode, precision: strict_precision };

fn decode(params: &Params, inputs: &Inputs) -> Result<Vec<Written>> {
    let decode::Problem { slot, slots, .. } = TurboquantDecode::problem(params, inputs)?;
    let (stored, values) = read(&slot, slots.to_bytes().chunks(slot.bytes()));
    let whole = |name, rows: Array2<f32>| Written::whole(name, rows.into_iter().collect());
    let mut written = vec![whole("key", rotated(&slot, stored.clone())?), whole("value", values)];
    written.extend(slot.has_codebook().then(|| whole("key_rotated", stored)));
    Ok(written)
}

pub const TURBOQUANT_ATTENTION: Implementation =
    Implementation { op: TurboquantAttention::NAME, run: attend, precision: attention_precision };

/// P and the decoded slots are rounded to f16, whatever the type of the query.
fn attention_precision(call: &Call) -> Precision {
    let mut precision = strict_precision(call);
    precision.p = Some(DType::F16);
    precision.dequantized = Some(DType::F16);
    precision
}

fn attend(params: &Params, inputs: &Inputs) -> Result<Vec<Written>> {
    let problem = &TurboquantAttention::problem(params, inputs)?;
    let (slot, cache, group) = (&problem.slot, problem.cache, problem.group);
    let keys: usize = (0..problem.requests).map(|request| problem.slots(request).len()).sum();
    require_affordable(keys as f64 * (2 * cache.heads * group * slot.width) as f64)?;
    let queries = rotated(slot, matrix(problem.query, 0..problem.query.view.rows()))?;
    let operands = if problem.query.dtype() == DType::F32 { DType::F32 } else { DType::F16 };
    let one = |at: usize| {
        let q = queries.slice(ndarray::s![at * group..(at + 1) * group, ..]);
        let (mut out, mut states) =
            (Array2::zeros((group, slot.width)), vec![Softmax::EMPTY; group]);
        for tile in problem.slots(at / cache.heads).chunks(TILE) {
            let (k, mut v) = read(
                slot,
                tile.iter().map(|number| {
                    cache.pages.bytes(cache.start(*number, at % cache.heads), slot.bytes())
                }),
            );
            round(operands, flat(&mut v));
            let mut scores = Array2::zeros((group, tile.len()));
            general_mat_mul(problem.scale as f32 * LOG2_E, &q, &k.t(), 0.0, &mut scores);
            for ((state, scores), out) in states
                .iter_mut()
                .zip(flat(&mut scores).chunks_mut(tile.len()))
                .zip(flat(&mut out).chunks_mut(slot.width))
            {
                state.absorb(scores, out);
                round(operands, scores);
            }
            general_mat_mul(1.0, &scores, &v, 1.0, &mut out);
        }
        out.rows_mut().into_iter().zip(&states).for_each(|(mut out, state)| out /= state.sum);
        (
            Vec::from_iter(out),
            Vec::from_iter(states.iter().map(|state| (state.top + state.sum.log2()) * LN_2)),
        )
    };
    let (outs, lses): (Vec<_>, Vec<_>) =
        (0..problem.requests * cache.heads).into_par_iter().map(one).unzip();
    Ok(vec![Written::whole("output", outs.concat()), Written::whole("lse", lses.concat())])
}

/// The keys as they are stored, rotated or not, and the values.
fn read<'a>(
    slot: &Slot,
    slots: impl ExactSizeIterator<Item = &'a [u8]>,
) -> (Array2<f32>, Array2<f32>) {
    let (at, (key_bits, value_bits)) = (slot.offsets(), slot.preset.bits());
    let [mut keys, mut values] = [(); 2].map(|()| Array2::zeros((slots.len(), slot.width)));
    for ((bytes, mut key), value) in slots.zip(keys.rows_mut()).zip(values.rows_mut()) {
        let half = |at: usize| f16::from_le_bytes([bytes[at], bytes[at + 1]]).to_f32();
        let (step, least) = (half(at.scale), half(at.minimum));
        read_codes(&bytes[at.values..], value_bits, value, |code| f32::from(code) * step + least);
        if slot.has_codebook() {
            read_codes(bytes, key_bits, key.view_mut(), |code| slot.centroids[usize::from(code)]);
            key *= half(at.norm) / (key.dot(&key) + 1e-16).sqrt();
        } else {
            read_codes(bytes, key_bits, key, |code| slot.key_format.decode(code) as f32);
        }
    }
    (keys, values)
}

fn write_codes(codes: impl Iterator<Item = u8>, bits: usize, stream: &mut [u8]) {
    for (at, code) in codes.enumerate() {
        for bit in (0..bits).filter(|bit| code >> bit & 1 == 1).map(|bit| at * bits + bit) {
            stream[bit / 8] |= 1 << (bit % 8);
        }
    }
}

fn read_codes(stream: &[u8], bits: usize, into: ArrayViewMut1<f32>, meaning: impl Fn(u8) -> f32) {
    let (mut bytes, mut held, mut count) = (stream.iter(), 0_u32, 0);
    for x in into {
        if count < bits {
            (held, count) =
                (held | u32::from(bytes.next().copied().unwrap_or(0)) << count, count + 8);
        }
        *x = meaning((held & ((1 << bits) - 1)) as u8);
        (held, count) = (held >> bits, count - bits);
    }
}
