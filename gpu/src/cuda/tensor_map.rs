//! The boundary to the CUDA driver: descriptions of tensors for Hopper's copy engine, TMA.

use anyhow::{Context, Result};
use cudarc::driver::sys;

use super::allocation::describe;
use super::args::Tensor;

/// One panel of a `SwizzledTile`.
const BOX_BYTES: usize = 128;

/// A tensor with contiguous rows, and the box of rows that one copy takes from it.
#[derive(Clone, Copy, Debug)]
pub struct TensorMap {
    address: u64,
    element_bytes: usize,
    /// Innermost first.
    sizes: [u64; 4],
    byte_strides: [u64; 3],
    box_sizes: [u32; 4],
    swizzle: sys::CUtensorMapSwizzle,
    promotion: sys::CUtensorMapL2promotion,
}

/// An axis beside that of the rows' own elements.
#[derive(Clone, Copy)]
pub struct Axis {
    /// Its place in the [`Tensor`].
    pub index: usize,
    pub size: usize,
    pub in_box: usize,
}

impl TensorMap {
    /// `axes` are in the order of the kernel's coordinates. `None` if TMA cannot read the tensor.
    pub fn new(tensor: Tensor, element_bytes: usize, width: usize, axes: &[Axis]) -> Option<Self> {
        let mut map = Self {
            address: tensor.data,
            element_bytes,
            sizes: [width as u64, 1, 1, 1],
            byte_strides: [16; 3],
            box_sizes: [(BOX_BYTES / element_bytes) as u32, 1, 1, 1],
            swizzle: sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
            promotion: sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        };
        for (at, axis) in axes.iter().enumerate() {
            (map.sizes[at + 1], map.box_sizes[at + 1]) = (axis.size as u64, axis.in_box as u32);
            if axis.size > 1 {
                map.byte_strides[at] = tensor.byte_strides[axis.index] as u64;
            }
        }
        let is_readable = map.address.is_multiple_of(16)
            && map.sizes.iter().all(|size| (1..1 << 31).contains(size))
            && map
                .byte_strides
                .iter()
                .all(|stride| stride % 16 == 0 && (1..1 << 40).contains(stride));
        is_readable.then_some(map)
    }

    /// The box's rows have `width` elements, and land one after the other.
    pub fn with_unswizzled_rows(mut self, width: usize) -> Self {
        self.box_sizes[0] = width as u32;
        Self { swizzle: sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_NONE, ..self }
    }

    /// L2 fetches only what a copy asks for. If a box is one long run of memory, fetching ahead
    /// gains nothing, and slows down an H200 by a tenth.
    pub fn without_promotion(self) -> Self {
        Self { promotion: sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_NONE, ..self }
    }

    pub fn encode(&self) -> Result<sys::CUtensorMap> {
        let dtype = match self.element_bytes {
            1 => sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT8,
            _ => sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
        };
        let mut encoded = sys::CUtensorMap { opaque: [0; 16] };
        // SAFETY: each array has as many entries as four axes need, and no tensor is read.
        let outcome = unsafe {
            sys::cuTensorMapEncodeTiled(
                &mut encoded,
                dtype,
                4,
                self.address as *mut _,
                self.sizes.as_ptr(),
                self.byte_strides.as_ptr(),
                self.box_sizes.as_ptr(),
                [1; 4].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                self.swizzle,
                self.promotion,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        };
        outcome.result().map_err(describe).with_context(|| format!("encoding {self:?}"))?;
        Ok(encoded)
    }
}
