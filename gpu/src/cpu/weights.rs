//! Weights in the formats of `linear`: they are unpacked to f32, and multiplied there.

use anyhow::Result;
use kernproof_reference::ops::linear::{Linear, Problem};
use kernproof_reference::ops::weight_dequantize::WeightDequantize;
use kernproof_reference::weights::{Matrix, Packed, ggml};
use kernproof_reference::{Format, Inputs, Op, Params};
use ndarray::{Array1, Array2, Axis, concatenate};
use rayon::prelude::*;

use super::{Implementation, Written, require_affordable, values};
use crate::strict_precision;

const TILE_ROWS: usize = 64;

/// What the values of a group share.
#[derive(Clone, Copy)]
struct Group {
    scale: f32,
    zero: f32,
    minimum: f32,
}

pub const LINEAR: Implementation =
    Implementation { op: Linear::NAME, run: linear, precision: strict_precision };

fn linear(params: &Params, inputs: &Inputs) -> Result<Vec<Written>> {
    let problem = &Linear::problem(params, inputs)?;
    let Problem { a, w, bias, .. } = problem;
    require_affordable(problem.multiply_adds(a.rows))?;
    let activations = unpacked(a, 0, 0..a.rows)?;
    let mut y = product(&activations, w, 0)?;
    if let Some(bias) = bias {
        y += &Array1::from(values(*bias));
    }
    Ok(vec![Written::whole("y", y.into_iter().collect())])
}

pub const WEIGHT_DEQUANTIZE: Implementation =
    Implementation { op: WeightDequantize::NAME, run: dequantize, precision: strict_precision };

fn dequantize(params: &Params, inputs: &Inputs) -> Result<Vec<Written>> {
    let w = &WeightDequantize::problem(params, inputs)?.w;
    let y = (0..w.rows).into_par_iter().flat_map_iter(|row| row_values(w, 0, row));
    Ok(vec![Written::whole("y", y.collect())])
}

/// `a` times the transpose of an expert's matrix.
pub fn product(a: &Array2<f32>, w: &Matrix, expert: usize) -> Result<Array2<f32>> {
    let tile = |first: usize| {
        let weights = unpacked(w, expert, first..w.rows.min(first + TILE_ROWS))?;
        Ok(a.dot(&weights.t()))
    };
    let tiles = (0..w.rows).into_par_iter().step_by(TILE_ROWS).map(tile);
    let tiles: Vec<Array2<f32>> = tiles.collect::<Result<_>>()?;
    let whole = concatenate(Axis(1), &Vec::from_iter(tiles.iter().map(|tile| tile.view())))?;
    Ok(whole.as_standard_layout().into_owned())
}

/// The values of some rows.
pub fn unpacked(
    matrix: &Matrix,
    expert: usize,
    rows: std::ops::Range<usize>,
) -> Result<Array2<f32>> {
    let shape = (rows.len(), matrix.depth);
    let rows = Vec::from_iter(rows.map(|row| row_values(matrix, expert, row)));
    Ok(Array2::from_shape_vec(shape, rows.concat())?)
}

fn row_values(matrix: &Matrix, expert: usize, row: usize) -> Vec<f32> {
    let number = expert * matrix.rows + row;
    let (mut codes, groups) = match matrix.format.is_ggml() {
        true => ggml_row(matrix, number),
        false => (codes_of(matrix, number), groups_of(matrix, expert, number)),
    };
    let order = matrix.group.map(|order| order.row(expert));
    for (run, codes) in codes.chunks_mut(matrix.group_size).enumerate() {
        for (column, code) in (run * matrix.group_size..).zip(codes) {
            let group = order.as_ref().map_or(run, |order| order[column] as usize);
            let Group { scale, zero, minimum } = groups[group];
            *code = (*code - zero) * scale - minimum;
        }
    }
    codes
}

fn entries(packed: Packed, row: usize, columns: usize) -> Vec<f32> {
    packed.row(row, columns).into_iter().map(|x| x as f32).collect()
}

fn codes_of(matrix: &Matrix, row: usize) -> Vec<f32> {
    let mut codes = entries(matrix.codes, row, matrix.depth);
    if matrix.format.code_format() == Some(Format::E2M1) {
        let table: [f32; 16] = std::array::from_fn(|code| Format::E2M1.decode(code as u16) as f32);
        codes.iter_mut().for_each(|code| *code = table[*code as usize]);
    }
    codes
}

fn groups_of(matrix: &Matrix, expert: usize, row: usize) -> Vec<Group> {
    let count = matrix.depth.div_ceil(matrix.group_size);
    let scales = matrix.scale.map_or(vec![1.0], |scales| entries(scales, row, count));
    let zeros = matrix.zero.map(|zeros| entries(zeros, row, count));
    let global = matrix.global.map_or(1.0, |global| {
        global.get(if global.view.width() == 1 { expert } else { row }) as f32
    });
    let usual_zero = f32::from(matrix.format.zero());
    let group = |(at, stored): (usize, f32)| {
        let scale =
            if matrix.format.is_mx() { Format::E8M0.decode(stored as u16) as f32 } else { stored };
        let stored_zero =
            |zeros: &Vec<f32>| (zeros[at] + matrix.zero_offset() as f32) % (2.0 * usual_zero);
        Group {
            scale: if matrix.divides_by_global() { scale / global } else { scale * global },
            zero: zeros.as_ref().map_or(usual_zero, stored_zero),
            minimum: 0.0,
        }
    };
    scales.into_iter().enumerate().map(group).collect()
}

fn ggml_row(matrix: &Matrix, row: usize) -> (Vec<f32>, Vec<Group>) {
    let (length, size) = matrix.format.block();
    let bytes = Vec::from_iter(matrix.codes.tensor.row(row).into_iter().map(|byte| byte as u8));
    let (mut codes, mut groups) = (Vec::new(), Vec::new());
    for block in bytes.chunks(size).map(|bytes| ggml::Block::read(matrix.format, bytes)) {
        codes.extend(block.codes[..length].iter().map(|code| f32::from(*code)));
        groups.extend((0..length / matrix.group_size).map(|group| Group {
            scale: block.d as f32 * f32::from(block.scales[group]),
            zero: matrix.format.zero().into(),
            minimum: block.m as f32 * f32::from(block.minimums[group % 8]),
        }));
    }
    (codes, groups)
}
