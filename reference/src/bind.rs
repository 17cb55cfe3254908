//! Checks an operation's input tensors against its description.

use std::collections::BTreeMap;
use std::ops::Range;

use ndarray::Array2;

use crate::error::{refuse, require};
use crate::simd::{preload, vectorized};
use crate::{DType, Error, Memory, Result, Tensor, View, typed};

pub(crate) const FLOAT: &[DType] = &[DType::F32, DType::F16, DType::BF16];
pub(crate) const FLOAT_OR_FP8: &[DType] =
    &[DType::F32, DType::F16, DType::BF16, DType::E4M3, DType::E4M3Fnuz, DType::E5M2];
pub(crate) const FLOAT_OR_E4M3: &[DType] = &[DType::F32, DType::F16, DType::BF16, DType::E4M3];
pub(crate) const INT: &[DType] = &[DType::I32, DType::I64];

/// The largest head size, head count or other per-token width.
pub(crate) const MAX_WIDTH: usize = 1 << 16;

const PRELOADED_ROWS: usize = 64;

/// The input tensors of one call, by name.
#[derive(Clone, Debug)]
pub struct Inputs<'a>(BTreeMap<&'a str, Tensor<'a>>);

impl<'a> Inputs<'a> {
    /// Names tensors of `memory`. It refuses a view that does not lie inside its buffer.
    pub fn new(
        memory: &'a Memory,
        views: impl IntoIterator<Item = (&'a str, &'a View)>,
    ) -> Result<Self> {
        let tensors = views.into_iter().map(|(name, view)| match memory.tensor(view) {
            Ok(tensor) => Ok((name, tensor)),
            Err(cause) => Err(Error::new(format!("`{name}`: {cause}"))),
        });
        tensors.collect::<Result<_>>().map(Self)
    }

    /// From tensors that lie anywhere, not only in a [`Memory`].
    #[doc(hidden)]
    pub fn from_tensors(tensors: impl IntoIterator<Item = (&'a str, Tensor<'a>)>) -> Self {
        Self(tensors.into_iter().collect())
    }

    #[doc(hidden)]
    pub fn get(&self, name: &str) -> Option<Tensor<'a>> {
        self.0.get(name).copied()
    }

    /// Each of two inputs takes the other's name. `None` unless the call has both.
    pub(crate) fn swap(&mut self, first: &'a str, second: &'a str) -> Option<()> {
        let swapped = [(first, self.get(second)?), (second, self.get(first)?)];
        self.0.extend(swapped);
        Some(())
    }

    pub(crate) fn remove(&mut self, name: &str) -> Option<Tensor<'a>> {
        self.0.remove(name)
    }
}

/// Hands out tensors, and holds axes of the same name to the same size.
pub struct Binder<'a, 'b> {
    inputs: &'b Inputs<'a>,
    /// Each axis's size, and what set it.
    sizes: BTreeMap<&'static str, (usize, String)>,
}

impl<'a, 'b> Binder<'a, 'b> {
    pub fn new(inputs: &'b Inputs<'a>, known: &[&str]) -> Result<Self> {
        let binder = Self { inputs, sizes: BTreeMap::new() };
        binder.allow_only(known).map(|()| binder)
    }

    /// Refuses every input that is not listed.
    pub fn allow_only(&self, known: &[&str]) -> Result<()> {
        match self.inputs.0.keys().find(|name| !known.contains(name)) {
            Some(name) => Err(typed::unknown("input tensor", name, known.iter().copied())),
            None => Ok(()),
        }
    }

    /// An input as it was given, without any check.
    pub fn get(&self, name: &str) -> Option<Tensor<'a>> {
        self.inputs.get(name)
    }

    pub fn required(
        &mut self,
        name: &str,
        types: &[DType],
        axes: &[&'static str],
    ) -> Result<Tensor<'a>> {
        let tensor = self.any_shape(name, types)?;
        let shape = tensor.shape();
        let wanted = axes.join(", ");
        require!(shape.len() == axes.len(), "`{name}` has shape {shape:?}; expected [{wanted}]");
        for (&axis, &size) in axes.iter().zip(shape) {
            let (agreed, source) = self.sizes.entry(axis).or_insert((size, format!("`{name}`")));
            require!(
                *agreed == size,
                "`{name}` has shape {shape:?} as [{wanted}], but {axis} is {agreed} from {source}"
            );
        }
        Ok(tensor)
    }

    pub fn optional(
        &mut self,
        name: &str,
        types: &[DType],
        axes: &[&'static str],
    ) -> Result<Option<Tensor<'a>>> {
        self.inputs.get(name).map(|_| self.required(name, types, axes)).transpose()
    }

    pub fn any_shape(&self, name: &str, types: &[DType]) -> Result<Tensor<'a>> {
        let Some(tensor) = self.inputs.get(name) else { refuse!("input `{name}` is missing") };
        if !types.contains(&tensor.dtype()) {
            let types: Vec<String> = types.iter().map(DType::to_string).collect();
            refuse!("`{name}` has type {}; expected {}", tensor.dtype(), types.join(", "));
        }
        Ok(tensor)
    }

    /// Fixes an axis whose size follows from other tensors.
    pub fn define(&mut self, axis: &'static str, size: usize, source: &str) {
        self.sizes.insert(axis, (size, source.to_owned()));
    }

    /// Like [`Self::define`], for an axis that another tensor may have set.
    pub fn agree(&mut self, axis: &'static str, size: usize, source: &str) -> Result<()> {
        let (agreed, first) = self.sizes.entry(axis).or_insert((size, source.to_owned()));
        require!(*agreed == size, "{axis} is {size} from {source}, but {agreed} from {first}");
        Ok(())
    }

    /// The size of an axis of a tensor that was already handed out.
    pub fn size(&self, axis: &str) -> usize {
        self.sizes[axis].0
    }

    /// Like [`Self::size`], for an axis that may be neither empty nor huge.
    pub fn width(&self, axis: &str) -> Result<usize> {
        let (size, source) = &self.sizes[axis];
        let allowed = (1..=MAX_WIDTH).contains(size);
        require!(allowed, "{axis} is {size} in {source}; the limits are 1 and {MAX_WIDTH}");
        Ok(*size)
    }

    /// The rows of each sequence, from optional cumulative offsets. Absent: one sequence.
    pub fn sequences(&mut self, name: &str, tokens: usize) -> Result<Vec<Range<usize>>> {
        let Some(offsets) = self.optional(name, INT, &["B+1"])? else {
            return Ok(std::iter::once(0..tokens).collect());
        };
        let offsets = offsets.to_vec();
        require!(offsets.first() == Some(&0.0), "`{name}` must start at 0");
        if let Some(at) = offsets.windows(2).position(|pair| pair[1] < pair[0]) {
            refuse!(
                "`{name}` decreases from {} to {} at [{}]",
                offsets[at],
                offsets[at + 1],
                at + 1
            );
        }
        let end = offsets[offsets.len() - 1];
        require!(end == tokens as f64, "`{name}` ends at {end}, but there are {tokens} tokens");
        Ok(offsets.windows(2).map(|pair| pair[0] as usize..pair[1] as usize).collect())
    }
}

/// Whole rows that the result depends on.
pub(crate) fn gather(
    name: &str,
    tensor: Tensor,
    rows: impl ExactSizeIterator<Item = usize>,
) -> Result<Array2<f64>> {
    let width = tensor.view.width();
    let mut matrix = Array2::zeros((rows.len(), width));
    let into = matrix
        .as_slice_mut()
        .expect("allocated in row-major order")
        .chunks_mut(PRELOADED_ROWS * width);
    let starts = Vec::from_iter(rows.map(|row| row * width));
    for (starts, into) in starts.chunks(PRELOADED_ROWS).zip(into) {
        preload(Vec::from_iter(starts.iter().map(|start| tensor.bytes(*start, width))).into_iter());
        let mut rows = starts.iter().zip(into.chunks_mut(width));
        rows.try_for_each(|(start, into)| read_finite(name, tensor, *start, into))?;
    }
    Ok(matrix)
}

/// Reads part of a row that the result depends on, refusing NaN and infinity.
pub(crate) fn read_finite(name: &str, from: Tensor, start: usize, into: &mut [f64]) -> Result<()> {
    let is_finite = vectorized!({
        from.read_with(start, into, |x| x);
        into.iter().fold(true, |finite, x| finite & x.is_finite())
    });
    if !is_finite {
        let at = into.iter().position(|x| !x.is_finite()).unwrap_or_default();
        refuse!(
            "`{name}`{:?} is {}, and the call uses it",
            from.view.index_of(start + at),
            into[at]
        );
    }
    Ok(())
}

/// One element that the result depends on.
pub(crate) fn finite_element(name: &str, from: Tensor, element: usize) -> Result<f64> {
    let mut value = [0.0];
    read_finite(name, from, element, &mut value).map(|()| value[0])
}

/// One whole row that the result depends on.
pub(crate) fn finite_row(name: &str, from: Tensor, row: usize) -> Result<Vec<f64>> {
    let mut values = vec![0.0; from.view.width()];
    read_finite(name, from, row * values.len(), &mut values)?;
    Ok(values)
}

/// A whole tensor that the result depends on.
pub(crate) fn finite_values(name: &str, from: Tensor) -> Result<Vec<f64>> {
    let mut values = vec![0.0; from.view.count()];
    let width = from.view.width().max(1);
    for (row, into) in values.chunks_mut(width).enumerate() {
        read_finite(name, from, row * width, into)?;
    }
    Ok(values)
}
