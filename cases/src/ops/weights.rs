//! The weights of a linear layer or of experts, in 16 bits or in FP8 with block scales.

use anyhow::Result;
use kernproof_reference::DType;

use crate::builder::{InputBuilder, Name};
use crate::common::Design;
use crate::random::Random;
use crate::values::{fill_with, one_or_two};

/// Normal values of this size fill E4M3 without leaving it.
pub const CODE_SPREAD: f64 = 100.0;
/// The FP8 weights of a tight case are this, or twice this.
const SINGLE_CODE: f64 = 128.0;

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

/// The matrices of a linear layer, or those of the experts.
pub struct Weights<'a> {
    /// The names of the weights and of their scales.
    pub names: [Name; 2],
    pub shape: &'a [usize],
    /// With a block shape they are FP8, and have scales.
    pub block: Option<[usize; 2]>,
    /// Of experts, only these are built.
    pub used: Option<&'a [usize]>,
}

impl Weights<'_> {
    /// Adds weights whose output is as large as their input.
    pub fn add(&self, builder: &mut InputBuilder) -> Result<Vec<Name>> {
        let design = builder.common.design;
        let size = 1.0 / (self.shape[self.shape.len() - 1] as f64).sqrt();
        let spread = if self.block.is_some() { CODE_SPREAD } else { size };
        self.add_with(
            builder,
            |random, row| operand_values(design, random, spread, row),
            |random, at| size / CODE_SPREAD / 2.0 * magnitude(random, at),
        )
    }

    /// Adds the weights of a tight case. Each row has one term, which is `size` times 1, 2 or 4, so
    /// that no sum is ever rounded.
    pub fn add_single_terms(&self, builder: &mut InputBuilder, size: f64) -> Result<Vec<Name>> {
        let code = if self.block.is_some() { SINGLE_CODE } else { size };
        self.add_with(
            builder,
            |random, row| {
                row.fill(0.0);
                row[random.below(0, row.len())] = code * one_or_two(random, 0);
            },
            |random, at| size / SINGLE_CODE * one_or_two(random, at),
        )
    }

    fn add_with(
        &self,
        builder: &mut InputBuilder,
        fill_row: impl Fn(Random, &mut [f64]) + Sync,
        scale: impl Fn(Random, usize) -> f64 + Sync,
    ) -> Result<Vec<Name>> {
        let Self { names: [name, scale_name], shape, block, used } = *self;
        let (outer, &[rows, depth]) = shape.split_last_chunk().expect("weights are matrices");
        let dtype = if block.is_some() { DType::E4M3 } else { builder.common.dtype };
        let parts = used.map(|used| Vec::from_iter(used.iter().map(|expert| *expert..expert + 1)));
        let view = builder.allocate(name, dtype, shape, parts.as_deref())?;
        let random = builder.random.named(name);
        let used = used.unwrap_or(&[0]);
        builder.memory.write_rows(&view, used.len() * rows, |at, row| {
            let number = used[at / rows] * rows + at % rows;
            fill_row(random.at(number), row);
            number
        });
        let Some(block) = block.map(|block| block.map(|size| size.max(1))) else {
            return Ok(vec![name]);
        };
        let scale_shape = [outer, &[rows.div_ceil(block[0]), depth.div_ceil(block[1])]].concat();
        builder.generate(scale_name, DType::F32, &scale_shape, |random, _, row| {
            fill_with(row, |at| scale(random, at))
        })?;
        Ok(vec![name, scale_name])
    }
}
