//! The buffers that tensors are views of.

use std::ops::Range;

use memmap2::{MmapMut, MmapOptions};
use rayon::prelude::*;

use crate::error::require;
use crate::tensor::element_count;
use crate::{DType, Error, Result, Tensor, View};

/// A byte that is NaN in every floating-point type, and -1 in every signed integer.
pub const POISON: u8 = 0xFF;
/// The length of the guard zone on each side of a tensor.
pub const GUARD_BYTES: usize = 1024;
/// A fenced buffer is padded to this, so that it starts as aligned as any allocation.
const FENCE_ALIGNMENT: usize = 256;
/// The most memory that the buffers of one case or file may occupy.
pub const MAX_RESIDENT_BYTES: usize = 8 << 30;
/// The most address space that one sparse buffer may span.
const MAX_SPAN_BYTES: usize = 64 << 30;
/// Rows are encoded in batches of this size for each thread, which stay in its cache.
const BATCH_BYTES: usize = 1 << 19;
/// Less than this is not worth handing to another thread.
const LEAST_SHARE_BYTES: usize = 1 << 12;
/// A page is mapped when it is first written, which is most of what poisoning costs.
const HUGE_PAGE_BYTES: usize = 2 << 20;

/// A set of buffers, numbered in the order in which they were added.
#[derive(Debug, Default)]
pub struct Memory {
    buffers: Vec<Buffer>,
}

/// A span of address space of which only the `extents` hold data, so a huge pool costs little.
#[derive(Debug)]
pub struct Buffer {
    bytes: MmapMut,
    len: usize,
    extents: Vec<Range<usize>>,
    written: bool,
    /// A back end is to place it so that an unmapped page follows.
    pub is_fenced: bool,
}

impl Memory {
    /// Adds a row-major tensor, rounding `values` to `dtype`.
    pub fn add_values(&mut self, dtype: DType, shape: &[usize], values: &[f64]) -> Result<View> {
        let count = element_count(shape)?;
        require!(count == values.len(), "shape {shape:?} does not hold {} values", values.len());
        let view = self.add_poisoned(dtype, shape)?;
        dtype.encode(values, &mut self.buffers[view.buffer].bytes_mut()[view.offset..]);
        Ok(view)
    }

    /// Adds a row-major tensor from its little-endian bytes.
    pub fn add_bytes(&mut self, dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<View> {
        let fits = element_count(shape)? * dtype.size() == bytes.len();
        require!(fits, "{dtype} {shape:?} does not take {} bytes", bytes.len());
        let view = self.add_poisoned(dtype, shape)?;
        self.buffers[view.buffer].bytes_mut()[view.offset..][..bytes.len()].copy_from_slice(bytes);
        Ok(view)
    }
}

#[doc(hidden)]
impl Memory {
    /// Adds a poisoned row-major tensor between two guard zones.
    pub fn add_poisoned(&mut self, dtype: DType, shape: &[usize]) -> Result<View> {
        let bytes = element_count(shape)? * dtype.size();
        let buffer = self.add_guarded(bytes, std::iter::once(0..bytes))?;
        Ok(View::packed(buffer, GUARD_BYTES, dtype, shape))
    }

    /// Adds a buffer of two guard zones around `bytes`, of which the rising ranges `used` exist.
    pub fn add_guarded(
        &mut self,
        bytes: usize,
        used: impl IntoIterator<Item = Range<usize>>,
    ) -> Result<usize> {
        let len = bytes + 2 * GUARD_BYTES;
        let used = used.into_iter().map(|range| range.start + GUARD_BYTES..range.end + GUARD_BYTES);
        let mut extents: Vec<Range<usize>> = Vec::new();
        for range in std::iter::once(0..GUARD_BYTES).chain(used) {
            match extents.last_mut() {
                Some(last) if last.end >= range.start => last.end = last.end.max(range.end),
                _ => extents.push(range),
            }
        }
        match extents.last_mut() {
            Some(last) if last.end == len - GUARD_BYTES => last.end = len,
            _ => extents.push(len - GUARD_BYTES..len),
        }
        let index = self.add_buffer(len, extents)?;
        for (_, bytes) in self.buffers[index].extents_mut() {
            bytes.par_chunks_mut(HUGE_PAGE_BYTES).for_each(|page| page.fill(POISON));
        }
        Ok(index)
    }

    /// Adds a zeroed buffer.
    fn add_buffer(&mut self, len: usize, extents: Vec<Range<usize>>) -> Result<usize> {
        let held = self.resident_bytes();
        let total = extents.iter().fold(held, |total, range| total.saturating_add(range.len()));
        require!(
            total <= MAX_RESIDENT_BYTES,
            "the tensors take {total} bytes or more, past the limit of {} GiB",
            MAX_RESIDENT_BYTES >> 30
        );
        Ok(self.push(Buffer::new(len, extents)?))
    }

    pub fn push(&mut self, buffer: Buffer) -> usize {
        self.buffers.push(buffer);
        self.buffers.len() - 1
    }

    pub fn resident_bytes(&self) -> usize {
        self.buffers.iter().map(Buffer::resident_bytes).sum()
    }

    pub fn into_buffers(self) -> Vec<Buffer> {
        self.buffers
    }

    pub fn buffers(&self) -> &[Buffer] {
        &self.buffers
    }

    pub fn buffers_mut(&mut self) -> &mut [Buffer] {
        &mut self.buffers
    }

    pub fn tensor<'a>(&'a self, view: &'a View) -> Result<Tensor<'a>> {
        let buffer = self.buffers.get(view.buffer);
        let buffer = buffer.ok_or_else(|| Error::new(format!("no buffer {}", view.buffer)))?;
        Tensor::new(view, buffer.bytes())
    }

    /// Writes `count` rows, which lie along the last axis, in parallel. `fill` gets a number below
    /// `count`, computes the values, and returns which row of the tensor they are.
    pub fn write_rows<T: Copy + Default + Into<f64>>(
        &mut self,
        view: &View,
        count: usize,
        fill: impl Fn(usize, &mut [T]) -> usize + Sync,
    ) {
        // A copy of the parallel loop for each caller would be much of the time to compile.
        self.write_rows_with(view, count, &fill);
    }

    fn write_rows_with<T: Copy + Default + Into<f64>>(
        &mut self,
        view: &View,
        count: usize,
        fill: &(dyn Fn(usize, &mut [T]) -> usize + Sync),
    ) {
        let width = view.width();
        let row_bytes = width * view.dtype.size();
        if row_bytes == 0 {
            return;
        }
        let batch =
            (BATCH_BYTES.div_ceil(row_bytes) * rayon::current_num_threads()).min(count).max(1);
        let mut encoded = vec![0; batch * row_bytes];
        let mut rows = vec![0; batch];
        for first in (0..count).step_by(batch) {
            let rows = &mut rows[..batch.min(count - first)];
            let work = encoded.par_chunks_mut(row_bytes).zip(&mut *rows).enumerate();
            work.with_min_len(LEAST_SHARE_BYTES.div_ceil(row_bytes)).for_each_init(
                || vec![T::default(); width],
                |values, (at, (bytes, row))| {
                    *row = fill(first + at, values);
                    view.dtype.encode(values, bytes);
                },
            );
            let buffer = self.buffers[view.buffer].bytes_mut();
            for (bytes, row) in encoded.chunks(row_bytes).zip(rows) {
                view.put(buffer, *row * width, bytes);
            }
        }
    }
}

impl Buffer {
    /// Zeroed memory. `extents` rise and do not overlap.
    pub fn new(len: usize, extents: Vec<Range<usize>>) -> Result<Self> {
        require!(
            len <= MAX_SPAN_BYTES,
            "a buffer spans {len} bytes, past the limit of {} GiB",
            MAX_SPAN_BYTES >> 30
        );
        let edges = || extents.iter().flat_map(|range| [range.start, range.end]).chain([len]);
        require!(edges().is_sorted(), "extents {extents:?} do not fit a buffer of {len} bytes");
        let bytes = MmapOptions::new().len(len).no_reserve_swap().map_anon();
        let bytes = bytes.map_err(|cause| Error::new(format!("mapping {len} bytes: {cause}")))?;
        // Page faults would otherwise cost more than filling a large buffer, while a huge page for
        // each of many small extents would fill the memory. Failure only costs time.
        #[cfg(target_os = "linux")]
        if len >= HUGE_PAGE_BYTES {
            use memmap2::Advice;
            let resident: usize = extents.iter().map(Range::len).sum();
            // An Arm host with pages of 64 KiB, such as Grace, has huge pages of 512 MiB.
            let page = if cfg!(target_arch = "x86_64") { HUGE_PAGE_BYTES } else { 512 << 20 };
            let is_dense = resident >= extents.len().saturating_mul(page / 8);
            let _ = bytes.advise(if is_dense { Advice::HugePage } else { Advice::NoHugePage });
        }
        Ok(Self { bytes, len, extents, written: false, is_fenced: false })
    }

    /// A copy in memory of its own.
    pub fn try_clone(&self) -> Result<Self> {
        let mut copy = Self::new(self.len, self.extents.clone())?;
        copy.extents_mut()
            .for_each(|(start, bytes)| bytes.copy_from_slice(&self.bytes[start..][..bytes.len()]));
        Ok(Self { written: false, is_fenced: self.is_fenced, ..copy })
    }

    /// Gives up the guard zone at the end for an unmapped page.
    pub fn fence(&mut self) {
        self.len = (self.len - GUARD_BYTES).next_multiple_of(FENCE_ALIGNMENT);
        self.extents.retain(|extent| extent.start < self.len);
        self.extents.iter_mut().for_each(|extent| extent.end = extent.end.min(self.len));
        self.is_fenced = true;
    }

    /// The whole span, including what lies between the extents.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }

    /// The whole span. It marks the buffer as written.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.written = true;
        &mut self.bytes[..self.len]
    }

    /// The ranges that hold data.
    pub fn extents(&self) -> &[Range<usize>] {
        &self.extents
    }

    /// Each extent's offset and bytes.
    pub fn extents_mut(&mut self) -> impl Iterator<Item = (usize, &mut [u8])> {
        self.written = true;
        let mut rest = &mut self.bytes[..];
        let mut passed = 0;
        self.extents.iter().map(move |range| {
            let from_start = &mut std::mem::take(&mut rest)[range.start - passed..];
            let (bytes, after) = from_start.split_at_mut(range.len());
            (rest, passed) = (after, range.end);
            (range.start, bytes)
        })
    }

    /// Whether the buffer was borrowed for writing since the last call.
    pub fn take_written(&mut self) -> bool {
        std::mem::take(&mut self.written)
    }

    fn resident_bytes(&self) -> usize {
        self.extents.iter().map(Range::len).sum()
    }
}
