//! Places tensors in guarded buffers, with the strides that a case asks for.

use std::ops::Range;

use anyhow::Result;
use kernproof_reference::{DType, GUARD_BYTES, Memory, View, element_count};

use crate::common::Strides;

/// Padding keeps every row on a 16-byte boundary, as kernels may require.
pub const PAD_ELEMENTS: usize = 16;

/// A tensor's strides, before it has a buffer.
pub struct Layout {
    view: View,
}

impl Strides {
    /// Whether a tensor with this number of axes has gaps.
    pub fn pads(self, rank: usize) -> bool {
        match self {
            Self::Padded => rank >= 3,
            Self::PaddedRows | Self::Mixed => rank >= 2,
            Self::Packed | Self::Transposed | Self::Fused => false,
        }
    }
}

impl Layout {
    /// `variety` gives the tensors of one case different padding.
    pub fn new(dtype: DType, shape: &[usize], strides: Strides, variety: usize) -> Result<Self> {
        element_count(shape)?;
        let mut view = View::packed(0, GUARD_BYTES, dtype, shape);
        let rank = shape.len();
        let is_padded = strides.pads(rank);
        let kinds = if strides == Strides::Mixed { 16 } else { 3 };
        // From the innermost axis outward.
        let mut axes = Vec::from_iter((0..rank).rev());
        if rank >= 3
            && (strides == Strides::Transposed || (strides == Strides::Mixed && variety % 2 == 1))
        {
            // The token axis and the head axis trade places.
            axes.swap(1, 2);
        }
        for pair in axes.windows(2) {
            let padding = usize::from(is_padded) * PAD_ELEMENTS * (1 + (variety + pair[1]) % kinds);
            view.strides[pair[1]] = view.strides[pair[0]] * shape[pair[0]] + padding;
        }
        Ok(Self { view })
    }

    /// The number of elements from one token or page to the next.
    pub fn pitch(&self) -> usize {
        self.view.strides[0]
    }

    /// Adds the tensor, poisoned. If `used` is given, only those entries of the first axis exist.
    pub fn place(self, memory: &mut Memory, used: Option<&[Range<usize>]>) -> Result<View> {
        let mut view = self.view;
        let ends = view.shape.iter().zip(&view.strides).map(|(size, stride)| size * stride);
        let bytes = ends.max().unwrap_or(1) * view.dtype.size();
        let pitch = view.strides.first().unwrap_or(&1) * view.dtype.size();
        // Entries that interleave cannot be left out.
        let is_outermost = view.strides.iter().max() == view.strides.first();
        view.buffer = match used.filter(|_| is_outermost) {
            Some(used) => {
                memory.add_guarded(bytes, used.iter().map(|r| r.start * pitch..r.end * pitch))?
            }
            None => memory.add_guarded(bytes, std::iter::once(0..bytes))?,
        };
        Ok(view)
    }
}

/// Adds K and V. With fused strides they alternate along the first axis of one buffer.
pub fn place_pair(
    [mut k, v]: [Layout; 2],
    strides: Strides,
    memory: &mut Memory,
    used: Option<&[Range<usize>]>,
) -> Result<[View; 2]> {
    if strides != Strides::Fused {
        return Ok([k.place(memory, used)?, v.place(memory, used)?]);
    }
    let k_pitch = k.pitch();
    let pitch = k_pitch + v.pitch();
    let mut v = v.view;
    k.view.strides[0] = pitch;
    v.strides[0] = pitch;
    let k = k.place(memory, used)?;
    v.buffer = k.buffer;
    v.offset = k.offset + k_pitch * k.dtype.size();
    Ok([k, v])
}
