//! The caller's tensors.

use std::borrow::Cow;
use std::collections::BTreeMap;

use kernproof_reference::{Tensor, View, element_count};
use ndarray::{ArrayView, Dimension};

use crate::{DType, Error, Result};

pub(crate) type Arrays<'a> = BTreeMap<&'a str, Array<'a>>;

/// A tensor: borrowed bytes, or a copy of a slice or of an `ndarray` view.
///
/// ```
/// use kernproof_judge::Array;
/// use ndarray::array;
///
/// let from_slice = Array::from_slice(&[2, 2], &[1.0_f32, 2.0, 3.0, 4.0])?;
/// let from_view = Array::from(array![[1.0_f32, 3.0], [2.0, 4.0]].t());
/// assert!(Array::from_slice(&[2, 3], &[0_i32; 4]).is_err());
/// # Ok::<(), kernproof_judge::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Array<'a> {
    view: View,
    bytes: Cow<'a, [u8]>,
}

/// A Rust type that a tensor can hold. FP8 has none, so give its bytes to [`Array::new`].
pub trait Scalar: Copy {
    /// The name of the type in kernproof.
    const DTYPE: DType;
    /// The value's little-endian bytes.
    fn le_bytes(self) -> impl IntoIterator<Item = u8>;
}

macro_rules! scalars {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl Scalar for $rust {
            const DTYPE: DType = DType::$dtype;

            fn le_bytes(self) -> impl IntoIterator<Item = u8> {
                self.to_le_bytes()
            }
        }
    )*};
}

scalars!(f64 => F64, f32 => F32, half::f16 => F16, half::bf16 => BF16);
scalars!(i64 => I64, i32 => I32, u16 => U16, u8 => U8);

impl<'a> Array<'a> {
    /// A row-major tensor of little-endian bytes. Fails if `bytes` is too short for it.
    pub fn new(dtype: DType, shape: &[usize], bytes: &'a [u8]) -> Result<Self> {
        element_count(shape)?;
        Self::strided(dtype, shape, &View::packed(0, 0, dtype, shape).strides, bytes)
    }

    /// A tensor that starts at the first byte, with strides that count elements.
    pub fn strided(
        dtype: DType,
        shape: &[usize],
        strides: &[usize],
        bytes: &'a [u8],
    ) -> Result<Self> {
        element_count(shape)?;
        let mut view = View::packed(0, 0, dtype, shape);
        view.strides = strides.to_vec();
        Tensor::new(&view, bytes)?;
        Ok(Self { view, bytes: bytes.into() })
    }

    /// A row-major tensor. Fails unless the shape holds exactly these values.
    pub fn from_slice<T: Scalar>(shape: &[usize], values: &[T]) -> Result<Self> {
        if element_count(shape)? != values.len() {
            return Err(Error::new(format!(
                "shape {shape:?} does not hold {} values",
                values.len()
            )));
        }
        Ok(Self::collect(shape, values))
    }

    fn collect<'v, T: Scalar + 'v>(
        shape: &[usize],
        values: impl IntoIterator<Item = &'v T>,
    ) -> Self {
        Self::owning(T::DTYPE, shape, values.into_iter().flat_map(|x| x.le_bytes()).collect())
    }

    pub(crate) fn owning(dtype: DType, shape: &[usize], bytes: Vec<u8>) -> Self {
        Self { view: View::packed(0, 0, dtype, shape), bytes: bytes.into() }
    }

    pub(crate) fn shape(&self) -> &[usize] {
        &self.view.shape
    }

    pub(crate) fn tensor(&self) -> Result<Tensor<'_>> {
        Tensor::new(&self.view, &self.bytes)
    }

    /// The same tensor, without a copy of its bytes.
    pub(crate) fn borrowed(&self) -> Array<'_> {
        Array { view: self.view.clone(), bytes: Cow::Borrowed(&self.bytes) }
    }

    /// Exchanges an axis with the one after it.
    pub(crate) fn transposed(mut self, axis: usize) -> Self {
        self.view.shape.swap(axis, axis + 1);
        self.view.strides.swap(axis, axis + 1);
        self
    }

    /// The first rows along the first axis.
    pub(crate) fn truncate(&mut self, rows: usize) {
        self.view.shape[0] = rows.min(self.view.shape[0]);
    }

    /// Joins the first two axes. That takes a copy unless their strides allow it.
    pub(crate) fn flattened(mut self) -> Result<Self> {
        let View { shape, strides, dtype, .. } = &self.view;
        if shape[0] > 1 && strides[0] != shape[1] * strides[1] {
            self = Self::owning(*dtype, shape, self.tensor()?.to_bytes());
        }
        self.view.strides.remove(0);
        let outer = self.view.shape.remove(0);
        self.view.shape[0] *= outer;
        Ok(self)
    }
}

impl<T: Scalar, D: Dimension> From<ArrayView<'_, T, D>> for Array<'_> {
    fn from(view: ArrayView<'_, T, D>) -> Self {
        Self::collect(view.shape(), &view)
    }
}

pub(crate) fn tensors<'a>(arrays: &'a Arrays) -> Result<BTreeMap<&'a str, Tensor<'a>>> {
    arrays.iter().map(|(name, array)| Ok((*name, array.tensor()?))).collect()
}

pub(crate) fn borrowed<'a>(arrays: &'a Arrays) -> Arrays<'a> {
    arrays.iter().map(|(name, array)| (*name, array.borrowed())).collect()
}
