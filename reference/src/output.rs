//! The description of an output tensor.

use std::ops::Range;

use crate::DType;

/// An output tensor of a call.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Output {
    /// The name under which a kernel returns it.
    pub name: &'static str,
    /// The size of each axis.
    pub shape: Vec<usize>,
    /// What a kernel returns. Unless `exact`, a wider type is accepted and judged as this one.
    pub dtype: DType,
    /// The definition rounds to `dtype`, so there is one right answer.
    pub exact: bool,
    /// A kernel need not return it.
    pub optional: bool,
    /// It is the input of the same name, changed.
    pub in_place: bool,
    /// What each axis counts. The last ones have no name where the shape is free.
    #[doc(hidden)]
    pub axes: &'static [&'static str],
    /// If the first axis packs sequences: the rows of each.
    #[doc(hidden)]
    pub sequences: Vec<Range<usize>>,
    /// Some elements are unspecified, and may hold anything.
    #[doc(hidden)]
    pub partly_free: bool,
}

impl Output {
    /// An output that is judged under a budget. Its axes are token, head and channel.
    pub(crate) fn float(name: &'static str, dtype: DType, shape: &[usize]) -> Self {
        Self {
            name,
            shape: shape.to_vec(),
            dtype,
            exact: false,
            optional: false,
            in_place: false,
            axes: &["token", "head", "channel"][..shape.len().min(3)],
            sequences: Vec::new(),
            partly_free: false,
        }
    }

    pub(crate) fn exact(name: &'static str, dtype: DType, shape: &[usize]) -> Self {
        Self { exact: true, axes: &[], ..Self::float(name, dtype, shape) }
    }

    /// Rows of i32 indices.
    pub(crate) fn indices(name: &'static str, shape: &[usize]) -> Self {
        Self::exact(name, DType::I32, shape).along(&["row", "column"][..shape.len()])
    }

    pub(crate) fn lse(shape: &[usize]) -> Self {
        Self::float("lse", DType::F32, shape).optional()
    }

    /// Names the axes, for reports.
    pub(crate) fn along(self, axes: &'static [&'static str]) -> Self {
        Self { axes, ..self }
    }

    pub(crate) fn optional(self) -> Self {
        Self { optional: true, ..self }
    }

    /// Says which rows belong to each sequence, for reports.
    pub(crate) fn packing(self, sequences: impl Iterator<Item = Range<usize>>) -> Self {
        Self { sequences: sequences.collect(), ..self }
    }
}
