//! The rule for memory that is not an output: it is unchanged.

use std::collections::BTreeMap;
use std::ops::Range;

use kernproof_reference::call::{Call, Views};
use kernproof_reference::{
    Buffer, Expected, GUARD_BYTES, Memory, Output, Result, Returned, Tensor,
};

/// The state of memory after a call.
#[derive(Default)]
pub struct KernelResult {
    /// Buffers that may have changed, by index. The others are as they were.
    pub buffers: BTreeMap<usize, Buffer>,
    /// Outputs that the kernel did not produce.
    pub omitted: Vec<String>,
    /// Outputs that came back in another type than that of their buffers, as views of `apart`.
    pub retyped: Views,
    /// The memory of the retyped outputs.
    pub apart: Memory,
}

/// All the buffers of a call, before and after it.
pub(crate) struct Surroundings<'a> {
    pub call: &'a Call,
    pub before: &'a Memory,
    pub after: &'a KernelResult,
}

impl KernelResult {
    /// Whether two runs of one call left the same bits.
    pub fn has_same_bits(&self, other: &Self) -> bool {
        let is_same = |(a, b): (&Buffer, &Buffer)| {
            a.extents() == b.extents()
                && a.extents().iter().all(|at| a.bytes()[at.clone()] == b.bytes()[at.clone()])
        };
        self.omitted == other.omitted
            && self.retyped == other.retyped
            && self.buffers.keys().eq(other.buffers.keys())
            && self.buffers.values().zip(other.buffers.values()).all(is_same)
            && self.apart.buffers().iter().zip(other.apart.buffers()).all(is_same)
    }

    /// Makes `memory` what the call left, with every output in its own buffer and type.
    pub fn apply_to(self, call: &Call, memory: &mut Memory) -> Result<()> {
        self.buffers.into_iter().for_each(|(index, buffer)| memory.buffers_mut()[index] = buffer);
        for (name, view) in &self.retyped {
            let tensor = self.apart.tensor(view)?;
            memory.write_rows(call.output(name)?, view.rows(), |row, values| {
                tensor.read(row * view.width(), values);
                row
            });
        }
        Ok(())
    }

    /// Overwrites some tokens of each output with those of another run of the same call.
    pub fn copy_tokens(&mut self, call: &Call, other: &Returned, tokens: Range<usize>) {
        for (name, own) in &call.outputs {
            let (view, buffer) = match self.retyped.get(name) {
                Some(view) => (view, self.apart.buffers_mut().get_mut(view.buffer)),
                None => (own, self.buffers.get_mut(&own.buffer)),
            };
            let Some((buffer, source)) = buffer.zip(other.get(name.as_str())) else { continue };
            let rows_per_token = view.rows() / view.shape[0].max(1);
            let mut packed = vec![0; view.width() * view.dtype.size()];
            for row in tokens.start * rows_per_token..tokens.end * rows_per_token {
                view.dtype.encode(&source.row(row), &mut packed);
                view.put(buffer.bytes_mut(), row * view.width(), &packed);
            }
        }
    }

    /// The outputs that the kernel produced. `before` is the memory that it was given.
    pub fn outputs<'a>(&'a self, call: &'a Call, before: &'a Memory) -> Result<Returned<'a>> {
        let mut returned = Returned::new();
        for (name, view) in call.outputs.iter().filter(|(name, _)| !self.omitted.contains(name)) {
            let tensor = match (self.retyped.get(name), self.buffers.get(&view.buffer)) {
                (Some(retyped), _) => self.apart.tensor(retyped)?,
                (None, Some(changed)) => Tensor::new(view, changed.bytes())?,
                (None, None) => before.tensor(view)?,
            };
            returned.insert(name, tensor);
        }
        Ok(returned)
    }
}

impl Surroundings<'_> {
    /// One finding for each buffer that was written where it should not have been.
    pub fn stray_writes(&self, outputs: &[Output], expected: &[Expected]) -> Vec<String> {
        let mut findings = Vec::new();
        for (&index, after) in &self.after.buffers {
            let writable = self.writable(index, outputs, expected);
            let (old, new) = (self.before.buffers()[index].bytes(), after.bytes());
            let gaps = after.extents().iter().flat_map(|extent| gaps(extent.clone(), &writable));
            let touched = gaps.filter(|gap| old[gap.clone()] != new[gap.clone()]);
            let mut changed = touched.flatten().filter(|&byte| old[byte] != new[byte]);
            if let Some(first) = changed.next() {
                findings.push(stray_write(1 + changed.count(), &self.describe(index, first)));
            }
        }
        findings
    }

    /// The bytes of one buffer that the call may write, in rising order.
    fn writable(
        &self,
        buffer: usize,
        outputs: &[Output],
        expected: &[Expected],
    ) -> Vec<Range<usize>> {
        let mut writable = Vec::new();
        for (output, expected) in outputs.iter().zip(expected) {
            let view = self.call.outputs.get(output.name);
            let Some(view) = view.filter(|view| view.buffer == buffer && view.count() > 0) else {
                continue;
            };
            let width = if output.in_place { expected.elements.ncols() } else { view.width() };
            let ranges = |start| view.byte_ranges(start, width);
            match output.in_place {
                true => writable.extend(expected.starts.iter().copied().flat_map(ranges)),
                false => writable.extend((0..view.count()).step_by(width).flat_map(ranges)),
            }
        }
        writable.sort_unstable_by_key(|range| range.start);
        writable
    }

    /// Says where a byte lies.
    fn describe(&self, buffer: usize, byte: usize) -> String {
        let call = self.call;
        let views =
            || call.outputs.iter().chain(&call.inputs).filter(|(_, view)| view.buffer == buffer);
        for (name, view) in views() {
            match view.index_at_byte(byte) {
                Some(index) if call.outputs.get(name) == Some(view) => {
                    return unaddressed(name, &index);
                }
                Some(index) => return format!("in the input `{name}`, at {index:?}"),
                None => {}
            }
        }
        let name = views().next().map_or("a tensor", |(name, _)| name);
        let buffer = &self.before.buffers()[buffer];
        let last_guard = buffer.bytes().len() - GUARD_BYTES;
        if byte < GUARD_BYTES {
            format!("in the guard zone, {} bytes before `{name}`", GUARD_BYTES - byte)
        } else if byte >= last_guard && !buffer.is_fenced {
            format!("in the guard zone, {} bytes past the end of `{name}`", byte - last_guard)
        } else {
            let byte = byte - GUARD_BYTES;
            format!("at byte {byte} of the buffer of `{name}`, in padding or another tensor")
        }
    }
}

/// Compares two copies of a tensor that is written in place, outside what the call addresses.
/// A NaN may change its bits when it is copied, so any NaN equals any other.
pub(crate) fn unaddressed_changes(
    expected: &Expected,
    before: Tensor,
    after: Tensor,
) -> Option<String> {
    let mut addressed = Vec::from_iter(
        expected.starts.iter().map(|start| *start..start + expected.elements.ncols()),
    );
    addressed.sort_unstable_by_key(|range| range.start);
    let (old, new) = (before.to_bytes(), after.to_bytes());
    let size = before.dtype().size();
    let bytes = |elements: &Range<usize>| elements.start * size..elements.end * size;
    let touched = gaps(0..before.view.count(), &addressed)
        .filter(|gap| old[bytes(gap)] != new[bytes(gap)])
        .flat_map(|gap| bytes(&gap));
    let stays_nan = |element: usize| before.get(element).is_nan() && after.get(element).is_nan();
    let mut changed = touched.filter(|&byte| old[byte] != new[byte] && !stays_nan(byte / size));
    let first = before.view.index_of(changed.next()? / size);
    Some(stray_write(1 + changed.count(), &unaddressed(expected.name, &first)))
}

fn stray_write(bytes: usize, place: &str) -> String {
    format!("stray write: {bytes} bytes changed, the first {place}")
}

fn unaddressed(name: &str, index: &[usize]) -> String {
    format!("at `{name}`{index:?}, which the call does not address")
}

/// The parts of `extent` that the sorted `ranges` leave free.
fn gaps(extent: Range<usize>, ranges: &[Range<usize>]) -> impl Iterator<Item = Range<usize>> {
    let inside =
        ranges.iter().filter(move |range| range.start >= extent.start && range.start < extent.end);
    let mut from = extent.start;
    let stops = inside.cloned().chain(std::iter::once(extent.end..extent.end));
    stops
        .map(move |stop| std::mem::replace(&mut from, stop.end)..stop.start)
        .filter(|gap| !gap.is_empty())
}
