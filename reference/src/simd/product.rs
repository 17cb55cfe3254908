//! Products of small matrices. A general library copies both operands for each product, which at
//! these sizes costs as much as the arithmetic. Here the left one is read where it lies, and the right
//! one is converted as it is laid out.
//!
//! Each element is one chain of multiply-adds, so it does not depend on the other rows or columns.

use std::marker::PhantomData;
use std::ops::Add;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut, pod_read_unaligned};
use ndarray::{ArrayView2, ArrayViewMut2};
use pulp::{Arch, Simd, WithSimd};

use super::{Prefetcher, rows, rows_mut, vectorized};

/// A tile of sums is two vectors wide, and as high as the registers allow.
const TILE_VECTORS: usize = 2;
/// A tile adds this many terms to each sum between two steps of the prefetcher.
const TERMS_PER_STEP: usize = 16;

/// One row of a panel: two of the widest vectors.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([u8; 128]);

/// The right operand, cut into panels of a few columns, each of which stays in the first cache.
#[derive(Default)]
pub(crate) struct Panels<T> {
    lines: Vec<Line>,
    depth: usize,
    columns: usize,
    element: PhantomData<T>,
}

pub(crate) trait Real: Pod + Add<Output = Self> {
    type Vector<S: Simd>: Pod;

    fn plus<S: Simd>(simd: S, a: Self::Vector<S>, b: Self::Vector<S>) -> Self::Vector<S>;

    /// `factor` · `vector` + `sum`
    fn mul_add<S: Simd>(
        simd: S,
        factor: Self,
        vector: Self::Vector<S>,
        sum: Self::Vector<S>,
    ) -> Self::Vector<S>;
}

impl Real for f64 {
    type Vector<S: Simd> = S::f64s;

    #[inline(always)]
    fn plus<S: Simd>(simd: S, a: S::f64s, b: S::f64s) -> S::f64s {
        simd.add_f64s(a, b)
    }

    #[inline(always)]
    fn mul_add<S: Simd>(simd: S, factor: f64, vector: S::f64s, sum: S::f64s) -> S::f64s {
        simd.mul_add_e_f64s(simd.splat_f64s(factor), vector, sum)
    }
}

impl Real for f32 {
    type Vector<S: Simd> = S::f32s;

    #[inline(always)]
    fn plus<S: Simd>(simd: S, a: S::f32s, b: S::f32s) -> S::f32s {
        simd.add_f32s(a, b)
    }

    #[inline(always)]
    fn mul_add<S: Simd>(simd: S, factor: f32, vector: S::f32s, sum: S::f32s) -> S::f32s {
        simd.mul_add_e_f32s(simd.splat_f32s(factor), vector, sum)
    }
}

impl<T: Real> Panels<T> {
    const WIDTH: usize = size_of::<Line>() / size_of::<T>();

    /// Becomes `convert` of each element of `matrix`.
    #[inline]
    pub fn set(&mut self, matrix: ArrayView2<f64>, convert: impl Fn(f64) -> T) {
        (self.depth, self.columns) = matrix.dim();
        let depth = self.depth;
        let width = Self::WIDTH;
        self.lines.resize(depth * self.columns.div_ceil(width), Line::zeroed());
        let lines = &mut self.lines[..];
        vectorized!(for (mut at, row) in rows(matrix).enumerate() {
            let mut whole = row.chunks_exact(Self::WIDTH);
            for values in &mut whole {
                let mut converted = Line::zeroed();
                converted.elements().iter_mut().zip(values).for_each(|(y, x)| *y = convert(*x));
                (lines[at], at) = (converted, at + depth);
            }
            if let Some(line) = lines.get_mut(at) {
                *line = Line::zeroed();
                let rest = whole.remainder();
                line.elements().iter_mut().zip(rest).for_each(|(y, x)| *y = convert(*x));
            }
        });
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    pub fn prefetch(&self, ahead: &mut Prefetcher) {
        ahead.add(&self.lines);
    }

    /// `into` = `left` · self
    pub fn multiply(&self, left: ArrayView2<T>, into: ArrayViewMut2<T>, ahead: &mut Prefetcher) {
        Arch::new().dispatch(Product::new(left, self, into, false, ahead));
    }

    /// `into` += `left` · self
    pub fn multiply_add(
        &self,
        left: ArrayView2<T>,
        into: ArrayViewMut2<T>,
        ahead: &mut Prefetcher,
    ) {
        Arch::new().dispatch(Product::new(left, self, into, true, ahead));
    }
}

impl Line {
    #[inline(always)]
    fn elements<T: Pod>(&mut self) -> &mut [T] {
        cast_slice_mut(std::slice::from_mut(self))
    }
}

struct Product<'a, T> {
    left: Vec<&'a [T]>,
    right: &'a Panels<T>,
    into: Vec<&'a mut [T]>,
    adds: bool,
    ahead: &'a mut Prefetcher,
}

impl<'a, T: Real> Product<'a, T> {
    fn new<'l: 'a, 'i: 'a>(
        left: ArrayView2<'l, T>,
        right: &'a Panels<T>,
        into: ArrayViewMut2<'i, T>,
        adds: bool,
        ahead: &'a mut Prefetcher,
    ) -> Self {
        assert_eq!((left.ncols(), into.dim()), (right.depth, (left.nrows(), right.columns)));
        Self { left: rows(left).collect(), right, into: rows_mut(into).collect(), adds, ahead }
    }

    /// Fills tiles of `ROWS` rows from row `first` on, and returns the first row that is left.
    #[inline(always)]
    fn tiles<S: Simd, const ROWS: usize>(&mut self, simd: S, column: usize, first: usize) -> usize {
        let depth = self.right.depth;
        let width = Panels::<T>::WIDTH;
        let panel = &self.right.lines[column / width * depth..][..depth];
        let first_vector = column % width * size_of::<T>() / size_of::<T::Vector<S>>();
        let tile_width = tile_width::<S, T>();
        let (left, rest) = self.left[first..].as_chunks::<ROWS>();
        for (left, into) in left.iter().zip(self.into[first..].as_chunks_mut::<ROWS>().0) {
            let sums = tile::<S, T, ROWS>(simd, left, panel, first_vector, self.ahead);
            if column + tile_width > self.right.columns {
                store_part(cast_slice(&{ sums }), into, column, self.adds);
                continue;
            }
            for row in 0..ROWS {
                let into: &mut [u8] = cast_slice_mut(&mut into[row][column..][..tile_width]);
                let mut sums = sums[row];
                if self.adds {
                    let before: [T::Vector<S>; TILE_VECTORS] = pod_read_unaligned(into);
                    sums = [T::plus(simd, before[0], sums[0]), T::plus(simd, before[1], sums[1])];
                }
                into.copy_from_slice(cast_slice(&sums));
            }
        }
        self.left.len() - rest.len()
    }
}

impl<T: Real> WithSimd for Product<'_, T> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        for column in (0..self.right.columns).step_by(tile_width::<S, T>()) {
            let row = match S::REGISTER_COUNT {
                32.. => self.tiles::<S, 8>(simd, column, 0),
                _ => self.tiles::<S, 6>(simd, column, 0),
            };
            let row = self.tiles::<S, 4>(simd, column, row);
            self.tiles::<S, 1>(simd, column, row);
        }
    }
}

#[inline(always)]
fn tile<S: Simd, T: Real, const ROWS: usize>(
    simd: S,
    left: &[&[T]; ROWS],
    panel: &[Line],
    first_vector: usize,
    ahead: &mut Prefetcher,
) -> [[T::Vector<S>; TILE_VECTORS]; ROWS] {
    let mut sums = [[Zeroable::zeroed(); TILE_VECTORS]; ROWS];
    let (steps, rest) = panel.as_chunks::<TERMS_PER_STEP>();
    let whole: [&[[T; TERMS_PER_STEP]]; ROWS] =
        std::array::from_fn(|row| &left[row].as_chunks().0[..steps.len()]);
    for (step, panel) in steps.iter().enumerate() {
        ahead.step();
        let left = std::array::from_fn(|row| &whole[row][step][..]);
        add_terms::<S, T, ROWS>(simd, left, panel, first_vector, &mut sums);
    }
    let left = std::array::from_fn(|row| &left[row][panel.len() - rest.len()..][..rest.len()]);
    add_terms::<S, T, ROWS>(simd, left, rest, first_vector, &mut sums);
    sums
}

#[inline(always)]
fn add_terms<S: Simd, T: Real, const ROWS: usize>(
    simd: S,
    left: [&[T]; ROWS],
    panel: &[Line],
    first_vector: usize,
    sums: &mut [[T::Vector<S>; TILE_VECTORS]; ROWS],
) {
    for at in 0..panel.len() {
        let vectors: &[T::Vector<S>] = cast_slice(&panel[at..=at]);
        let vectors = &vectors[first_vector..][..TILE_VECTORS];
        for (sums, left) in sums.iter_mut().zip(left) {
            for (sum, vector) in sums.iter_mut().zip(vectors) {
                *sum = T::mul_add(simd, left[at], *vector, *sum);
            }
        }
    }
}

const fn tile_width<S: Simd, T: Real>() -> usize {
    TILE_VECTORS * size_of::<T::Vector<S>>() / size_of::<T>()
}

/// Stores a tile that reaches past the last column.
#[inline(never)]
fn store_part<T: Real>(sums: &[T], into: &mut [&mut [T]], column: usize, adds: bool) {
    for (sums, into) in sums.chunks_exact(sums.len() / into.len()).zip(into) {
        for (sum, into) in sums.iter().zip(&mut into[column..]) {
            *into = if adds { *into + *sum } else { *sum };
        }
    }
}

pub(crate) fn transpose(matrix: ArrayView2<f64>, into: ArrayViewMut2<f64>) {
    const BAND: usize = 8;
    let from = Vec::from_iter(rows(matrix));
    let mut into = Vec::from_iter(rows_mut(into));
    let (bands, rest) = from.as_chunks::<BAND>();
    for (band, first) in bands.iter().zip((0..).step_by(BAND)) {
        let band = band.map(|row| &row[..into.len()]);
        for (at, column) in into.iter_mut().enumerate() {
            column[first..][..BAND].copy_from_slice(&band.map(|row| row[at]));
        }
    }
    for (row, at) in rest.iter().zip(from.len() - rest.len()..) {
        into.iter_mut().zip(*row).for_each(|(column, x)| column[at] = *x);
    }
}

#[cfg(test)]
mod tests {
    use ndarray::Array2;

    use super::*;

    /// Small integers make every sum exact.
    fn check<T: Real + Default + Into<f64>>(arch: Arch, convert: impl Fn(f64) -> T + Copy) {
        let matrix =
            |size| Array2::from_shape_fn(size, |(i, j)| ((i * 7 + j * j) % 11) as f64 - 5.0);
        let mut panels = Panels::default();
        for (rows, depth, columns) in [(29, 19, 70), (8, 128, 32), (1, 1, 1), (13, 3, 15)] {
            let left = matrix((rows, depth));
            let right = matrix((columns, depth));
            let mut transposed = Array2::zeros((depth, columns));
            transpose(right.view(), transposed.view_mut());
            panels.set(transposed.view(), convert);
            let factors = left.mapv(convert);
            let mut into = matrix((rows, columns)).mapv(convert);
            for (adds, times) in [(false, 1.0), (true, 2.0)] {
                let ahead = &mut Prefetcher::default();
                panels.prefetch(ahead);
                arch.dispatch(Product::new(factors.view(), &panels, into.view_mut(), adds, ahead));
                assert_eq!(into.mapv(Into::into), left.dot(&right.t()) * times, "{arch:?}");
            }
        }
    }

    #[test]
    fn every_instruction_set_gives_the_product() {
        #[cfg(target_arch = "x86_64")]
        let narrower = pulp::x86::V3::try_new().map(Arch::V3);
        #[cfg(not(target_arch = "x86_64"))]
        let narrower = None;
        for arch in [Arch::Scalar, Arch::new()].into_iter().chain(narrower) {
            check(arch, |x| x);
            check(arch, |x| x as f32);
        }
    }
}
