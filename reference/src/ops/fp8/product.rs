//! The weights of `fp8_block_gemm` and `fused_moe` that are floats, or FP8 with block scales.

use std::ops::Range;

use ndarray::{Array2, Axis};

use super::checked_block;
use crate::approx::Approx;
use crate::bind::{gather, read_finite};
use crate::error::require;
use crate::ops::product::{Activations, Operand, with_furthest};
pub use crate::precision::PROMOTED_TERMS;
use crate::{DType, Result, Tensor};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arithmetic {
    /// The weights have the activations' type.
    Unquantized,
    W8a8,
    /// The weights are scaled and rounded to this type.
    W8a16(DType),
}

/// A matrix, or one for each expert.
#[derive(Clone, Copy)]
pub struct Weights<'a> {
    name: &'static str,
    pub w: Tensor<'a>,
    pub scale: Option<Tensor<'a>>,
    pub block: [usize; 2],
    pub arithmetic: Arithmetic,
}

impl<'a> Weights<'a> {
    pub(crate) fn new(
        name: &'static str,
        w: Tensor<'a>,
        scale: Option<Tensor<'a>>,
        block: [usize; 2],
        arithmetic: Arithmetic,
    ) -> Result<Self> {
        let weights = Self { name, w, scale, block: checked_block(block)?, arithmetic };
        if let Some(shape) = scale.map(|scale| scale.shape()) {
            let needed = weights.scale_shape();
            require!(
                shape == needed,
                "`{name}_scale` has shape {shape:?}; `{name}` of {:?} in blocks of {block:?} needs {needed:?}",
                w.shape()
            );
        }
        Ok(weights)
    }

    pub fn rows(&self) -> usize {
        self.w.shape()[self.w.shape().len() - 2]
    }

    pub fn depth(&self) -> usize {
        self.w.view.width()
    }

    fn scale_shape(&self) -> Vec<usize> {
        let experts = &self.w.shape()[..self.w.shape().len() - 2];
        [experts, &[self.rows().div_ceil(self.block[0]), self.depth().div_ceil(self.block[1])]]
            .concat()
    }

    /// The row of `scale` for a row of an expert's matrix.
    pub fn scale_row(&self, expert: usize, row: usize) -> usize {
        expert * self.rows().div_ceil(self.block[0]) + row / self.block[0]
    }

    /// The ranges of columns that share a scale and one promotion to f32.
    pub fn stretches(&self) -> Vec<Range<usize>> {
        let depth = self.depth();
        let block = if self.scale.is_some() { self.block[1] } else { self.depth() };
        let of_block = |first: usize| {
            let end = depth.min(first + block);
            (first..end)
                .step_by(PROMOTED_TERMS)
                .map(move |start| start..end.min(start + PROMOTED_TERMS))
        };
        (0..depth).step_by(block).flat_map(of_block).collect()
    }

    /// The real values of some rows. `dequantize` makes one of a code and its scale.
    fn real_values(
        &self,
        expert: usize,
        rows: Range<usize>,
        dequantize: impl Fn(f64, f64) -> f64,
    ) -> Result<Array2<f64>> {
        let mut values =
            gather(self.name, self.w, rows.clone().map(|row| expert * self.rows() + row))?;
        let Some(scale) = self.scale else { return Ok(values) };
        let mut scales = vec![0.0; scale.view.width()];
        let name = format!("{}_scale", self.name);
        for (row, mut values) in rows.zip(values.rows_mut()) {
            read_finite(&name, scale, self.scale_row(expert, row) * scales.len(), &mut scales)?;
            for (mut block, &scale) in
                values.axis_chunks_iter_mut(Axis(0), self.block[1]).zip(&scales)
            {
                block.mapv_inplace(|code| dequantize(code, scale));
            }
        }
        Ok(values)
    }

    /// The weights of the definition, which rounds the scale and the scaled weight of W8A16.
    fn defined_values(&self, expert: usize, rows: Range<usize>) -> Result<Array2<f64>> {
        match self.arithmetic {
            Arithmetic::W8a16(dtype) => {
                self.real_values(expert, rows, |code, scale| dtype.round(code * dtype.round(scale)))
            }
            _ => self.real_values(expert, rows, |code, scale| code * scale),
        }
    }
}

/// One expert's matrix.
pub(crate) struct OfExpert<'a>(pub &'a Weights<'a>, pub usize);

impl Operand for OfExpert<'_> {
    type Unpacked = Range<usize>;

    fn rows(&self) -> usize {
        self.0.rows()
    }

    fn stretches(&self) -> Vec<Range<usize>> {
        self.0.stretches()
    }

    fn has_fp8_sums(&self) -> bool {
        self.0.arithmetic == Arithmetic::W8a8
    }

    fn values(&self, rows: Range<usize>) -> Result<(Array2<f64>, Range<usize>)> {
        Ok((self.0.defined_values(self.1, rows.clone())?, rows))
    }

    /// A kernel may leave out either rounding of W8A16, as one does that scales the sum. That is more
    /// exact than the definition, so the distance to each such result is allowed.
    fn allow_roundings(
        &self,
        a: &Activations,
        (defined, rows): (&Array2<f64>, &Range<usize>),
        _: &Array2<f64>,
        product: &mut Array2<Approx>,
    ) -> Result<()> {
        let Self(weights, expert) = *self;
        let Arithmetic::W8a16(dtype) = weights.arithmetic else { return Ok(()) };
        let others = [
            weights.real_values(expert, rows.clone(), |code, scale| code * scale)?,
            weights.real_values(expert, rows.clone(), |code, scale| code * dtype.round(scale))?,
            weights.real_values(expert, rows.clone(), |code, scale| dtype.round(code * scale))?,
        ];
        with_furthest(product, others.map(|w| a.values.dot(&(w - defined).t())));
        Ok(())
    }
}
