//! Memory for one matrix after another.

use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable, cast_slice_mut};
use ndarray::{ArrayViewMut2, s};

use super::{CACHE_LINE_BYTES, rows_mut};

/// Also the size of the widest vector.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u8; CACHE_LINE_BYTES]);

#[derive(Default)]
pub(crate) struct Store<T> {
    lines: Vec<CacheLine>,
    element: PhantomData<T>,
}

impl<T: Pod> Store<T> {
    /// Its elements are whatever the last use left.
    pub fn matrix(&mut self, (rows, columns): (usize, usize)) -> ArrayViewMut2<'_, T> {
        // Rows that lie a power of two apart would push each other out of the cache.
        let lines = (columns * size_of::<T>()).div_ceil(CACHE_LINE_BYTES) | 1;
        if self.lines.len() < rows * lines {
            self.lines.resize(rows * lines, CacheLine::zeroed());
        }
        let elements = cast_slice_mut(&mut self.lines[..rows * lines]);
        let pitch = lines * CACHE_LINE_BYTES / size_of::<T>();
        let padded = ArrayViewMut2::from_shape((rows, pitch), elements).expect("the sizes agree");
        padded.slice_move(s![.., ..columns])
    }

    pub fn zeros(&mut self, size: (usize, usize)) -> ArrayViewMut2<'_, T> {
        let mut matrix = self.matrix(size);
        rows_mut(matrix.view_mut()).for_each(bytemuck::fill_zeroes);
        matrix
    }
}
