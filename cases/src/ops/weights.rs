//! The weights of a linear layer or of experts, in 16 bits or in FP8 with block scales.

use anyhow::Result;
use kernproof_reference::DType;

use crate::builder::{InputBuilder, Name};
use crate::common::Design;
use crate::random::Random;
use crate::values::fill_with;

/// Normal values of this size fill E4M3 without leaving it.
pub const CODE_SPREAD: f64 = 100.0;

/// A factor from a quarter to four, so that a neighbour's scale is always a wrong one.
pub fn magnitude(random: Random, index: usize) -> f64 {
    libm::exp2(4.0 * random.uniform(index) - 2.0)
}

/// Fills a row of an operand. With `flat` every term is positive, so that what a sum loses adds up.
pub fn operand_values(design: Design, random: Random, spread: f64, row: &mut [f64]) {
    random.fill(spread, row);
    if design == Design::Flat {
        row.iter_mut().for_each(|x| *x = x.abs());
    }
}

pub fn add_scales(
    builder: &mut InputBuilder,
    name: Name,
    shape: &[usize],
    typical: f64,
) -> Result<Name> {
    builder.generate(name, DType::F32, shape, |random, _, row| {
        fill_with(row, |at| typical * magnitude(random, at))
    })
}

/// Adds weights whose output is as large as their input. With a block shape they are FP8, and have
/// scales. Of experts, only the `used` ones are built.
pub fn add_weights(
    builder: &mut InputBuilder,
    [name, scale_name]: [Name; 2],
    shape: &[usize],
    block: Option<[usize; 2]>,
    used: Option<&[usize]>,
) -> Result<Vec<Name>> {
    let (outer, &[rows, depth]) = shape.split_last_chunk().expect("weights are matrices");
    let design = builder.common.design;
    let size = 1.0 / (depth as f64).sqrt();
    let (dtype, spread) =
        if block.is_some() { (DType::E4M3, CODE_SPREAD) } else { (builder.common.dtype, size) };
    let parts = used.map(|used| Vec::from_iter(used.iter().map(|expert| *expert..expert + 1)));
    let view = builder.allocate(name, dtype, shape, parts.as_deref())?;
    let random = builder.random.named(name);
    let used = used.unwrap_or(&[0]);
    builder.memory.write_rows(&view, used.len() * rows, |at, row| {
        let number = used[at / rows] * rows + at % rows;
        operand_values(design, random.at(number), spread, row);
        number
    });
    let Some(block) = block.map(|block| block.map(|size| size.max(1))) else {
        return Ok(vec![name]);
    };
    let scale_shape = [outer, &[rows.div_ceil(block[0]), depth.div_ceil(block[1])]].concat();
    Ok(vec![name, add_scales(builder, scale_name, &scale_shape, size / CODE_SPREAD / 2.0)?])
}
