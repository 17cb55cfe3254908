//! Strided views of buffers.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::error::{refuse, require};
use crate::{DType, Result};

/// The most elements that a shape may describe, counting an empty axis as one.
const MAX_ELEMENTS: usize = 1 << 36;

/// Where a tensor lies in a [`Memory`](crate::Memory).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct View {
    /// The number of the buffer that holds the tensor.
    pub buffer: usize,
    /// The byte of the buffer at which the first element lies.
    pub offset: usize,
    /// How the elements are stored.
    pub dtype: DType,
    /// The size of each axis.
    pub shape: Vec<usize>,
    /// The step along each axis, in elements.
    pub strides: Vec<usize>,
}

/// The elements of a shape. It refuses a shape past the limit.
pub fn element_count(shape: &[usize]) -> Result<usize> {
    match shape.iter().try_fold(1_usize, |count, &size| count.checked_mul(size.max(1))) {
        Some(..=MAX_ELEMENTS) => Ok(shape.iter().product()),
        _ => refuse!("shape {shape:?} is past the limit of 2^{} elements", MAX_ELEMENTS.ilog2()),
    }
}

/// Elements are numbered in row-major order of the shape, whatever the strides.
#[doc(hidden)]
impl View {
    pub fn packed(buffer: usize, offset: usize, dtype: DType, shape: &[usize]) -> Self {
        let strides = (1..=shape.len()).map(|axis| shape[axis..].iter().product()).collect();
        Self { buffer, offset, dtype, shape: shape.to_vec(), strides }
    }

    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// The length of a row, which lies along the last axis.
    pub fn width(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    pub fn rows(&self) -> usize {
        self.shape.iter().rev().skip(1).product()
    }

    pub fn index_of(&self, mut element: usize) -> Vec<usize> {
        let mut index = vec![0; self.shape.len()];
        for (at, size) in index.iter_mut().zip(&self.shape).rev() {
            (*at, element) = (element % size, element / size);
        }
        index
    }

    /// The element that holds a byte of the buffer. The view must not overlap itself.
    pub fn index_at_byte(&self, byte: usize) -> Option<Vec<usize>> {
        let mut rest = byte.checked_sub(self.offset)? / self.dtype.size();
        let mut axes: Vec<usize> = (0..self.shape.len()).filter(|&a| self.shape[a] > 1).collect();
        axes.sort_by_key(|&axis| std::cmp::Reverse(self.strides[axis]));
        let mut index = vec![0; self.shape.len()];
        for axis in axes {
            index[axis] = rest.checked_div(self.strides[axis])?;
            rest %= self.strides[axis];
        }
        (rest == 0 && index.iter().zip(&self.shape).all(|(at, size)| at < size)).then_some(index)
    }

    /// The byte ranges that hold `count` elements of one row, from element `start` on.
    #[inline]
    pub fn byte_ranges(&self, start: usize, count: usize) -> impl Iterator<Item = Range<usize>> {
        let mut rest = start;
        let mut position = 0;
        for (size, stride) in self.shape.iter().zip(&self.strides).rev() {
            position += rest % size * stride;
            rest /= size;
        }
        let size = self.dtype.size();
        let stride = self.strides.last().copied().unwrap_or(1);
        let (pieces, piece_bytes) = if stride == 1 { (1, count * size) } else { (count, size) };
        let first = self.offset + position * size;
        (0..pieces).map(move |at| first + at * stride * size).map(move |at| at..at + piece_bytes)
    }

    /// Stores packed elements into one row, from element `start` on.
    pub fn put(&self, buffer: &mut [u8], start: usize, mut packed: &[u8]) {
        for range in self.byte_ranges(start, packed.len() / self.dtype.size()) {
            let (piece, rest) = packed.split_at(range.len());
            buffer[range].copy_from_slice(piece);
            packed = rest;
        }
    }
}

/// A view that is known to lie inside its buffer.
#[derive(Clone, Copy, Debug)]
pub struct Tensor<'a> {
    /// Where the elements lie in the bytes.
    pub view: &'a View,
    bytes: &'a [u8],
}

impl<'a> Tensor<'a> {
    /// Refuses a view that reaches past `bytes`.
    pub fn new(view: &'a View, bytes: &'a [u8]) -> Result<Self> {
        require!(view.shape.len() == view.strides.len(), "shape and strides differ in length");
        if element_count(&view.shape)? > 0 {
            let steps = view.shape.iter().zip(&view.strides);
            let last: u128 = steps.map(|(size, stride)| (size - 1) as u128 * *stride as u128).sum();
            let end = view.offset as u128 + (last + 1) * view.dtype.size() as u128;
            require!(end <= bytes.len() as u128, "the view ends at byte {end}, past its buffer");
        }
        Ok(Self { view, bytes })
    }

    /// How the elements are stored.
    pub fn dtype(&self) -> DType {
        self.view.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &'a [usize] {
        &self.view.shape
    }

    /// Decodes part of one row, from element `start` on.
    #[inline(always)]
    pub fn read_with<T>(&self, start: usize, into: &mut [T], convert: impl Fn(f64) -> T + Copy) {
        if into.is_empty() {
            return;
        }
        let mut done = 0;
        for range in self.view.byte_ranges(start, into.len()) {
            let count = range.len() / self.dtype().size();
            self.dtype().decode(&self.bytes[range], &mut into[done..done + count], convert);
            done += count;
        }
    }

    /// Reads part of one row, from element `start` on.
    pub fn read(&self, start: usize, into: &mut [f64]) {
        self.read_with(start, into, |x| x);
    }

    /// Like [`Self::read`], rounding to f32.
    pub fn read_f32(&self, start: usize, into: &mut [f32]) {
        self.read_with(start, into, |x| x as f32);
    }

    /// One element, counted in row-major order.
    pub fn get(&self, element: usize) -> f64 {
        let mut value = [0.0];
        self.read(element, &mut value);
        value[0]
    }

    /// The values of one row.
    pub fn row(&self, row: usize) -> Vec<f64> {
        let mut values = vec![0.0; self.view.width()];
        self.read(row * values.len(), &mut values);
        values
    }

    /// The bytes of `count` elements of one row, whose elements must lie side by side.
    pub fn bytes(&self, start: usize, count: usize) -> &'a [u8] {
        self.view.byte_ranges(start, count).next().map_or(&[], |range| &self.bytes[range])
    }

    /// All elements in row-major order.
    pub fn to_vec(&self) -> Vec<f64> {
        let mut values = vec![0.0; self.view.count()];
        let width = self.view.width().max(1);
        values.chunks_mut(width).enumerate().for_each(|(row, into)| self.read(row * width, into));
        values
    }

    /// The elements' bytes in row-major order.
    pub fn to_bytes(&self) -> Vec<u8> {
        let count = self.view.count();
        let width = self.view.width().max(1);
        let mut packed = Vec::with_capacity(count * self.dtype().size());
        for range in (0..count).step_by(width).flat_map(|at| self.view.byte_ranges(at, width)) {
            packed.extend_from_slice(&self.bytes[range]);
        }
        packed
    }
}
