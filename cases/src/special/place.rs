//! Moves one tensor of a call to a layout of its own, with the same values.

use anyhow::{Context, Result, ensure};
use kernproof_reference::call::Call;
use kernproof_reference::{GUARD_BYTES, Memory, View};
use serde::{Deserialize, Serialize};

use super::{find, resident_rows};
use crate::common::Strides;
use crate::layout::Layout;

const FAR_LOG2: u32 = 31;
/// A far stride is a multiple of this, so that every entry stays as aligned as a fresh allocation.
const FAR_ALIGNMENT: usize = 256;
/// Each entry of a far axis is a piece of memory of its own.
const MAX_FAR_ENTRIES: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Place {
    /// A gap follows every axis.
    Padded,
    /// The last two axes before the rows trade places.
    Transposed,
    /// The last two axes trade places.
    ColumnMajor,
    /// It starts one element past an aligned address, and one spare element follows each row.
    Unaligned,
    /// The last quarter of the first axis lies past byte 2^31.
    FarBytes,
    /// Likewise past element 2^31.
    FarElements,
    /// The same for the second axis, which becomes the outermost.
    FarHeads,
}

impl Place {
    pub fn is_far(self) -> bool {
        matches!(self, Self::FarBytes | Self::FarElements | Self::FarHeads)
    }

    /// Moves the input and the output of this name. What is written in place stays one tensor.
    pub(super) fn relocate(self, call: &mut Call, name: &str, memory: &mut Memory) -> Result<()> {
        let name = find(&call.inputs, name).or_else(|_| find(&call.outputs, name))?;
        let is_in_place = call.inputs.get(&name) == call.outputs.get(&name);
        if let Some(input) = call.inputs.get_mut(&name) {
            let moved = self.allocate(input, 0, memory).with_context(|| format!("`{name}`"))?;
            copy(input, &moved, memory);
            *input = moved;
        }
        if let Some(output) = call.outputs.get_mut(&name) {
            *output = match is_in_place {
                true => call.inputs[&name].clone(),
                false => self.allocate(output, 1, memory).with_context(|| format!("`{name}`"))?,
            };
        }
        Ok(())
    }

    /// A poisoned tensor of the same shape. `variety` picks the padding.
    fn allocate(self, like: &View, variety: usize, memory: &mut Memory) -> Result<View> {
        let View { dtype, shape, .. } = like;
        let rank = shape.len();
        let least_rank = if matches!(self, Self::Transposed | Self::FarHeads) { 3 } else { 2 };
        ensure!(
            rank >= least_rank,
            "this layout needs {least_rank} axes, and the shape is {shape:?}"
        );
        let mut with_strides =
            |strides| Layout::new(*dtype, shape, strides, variety)?.place(memory, None);
        let mut view = View::packed(0, GUARD_BYTES, *dtype, shape);
        match self {
            Self::Padded => return with_strides(Strides::PaddedRows),
            Self::Transposed => return with_strides(Strides::Transposed),
            Self::FarBytes => return far(view, 0, (1 << FAR_LOG2) / dtype.size(), memory),
            Self::FarElements => return far(view, 0, 1 << FAR_LOG2, memory),
            Self::FarHeads => return far(view, 1, 1 << FAR_LOG2, memory),
            Self::ColumnMajor => view.strides[rank - 2..].copy_from_slice(&[1, shape[rank - 2]]),
            Self::Unaligned => {
                let wider = [&shape[..rank - 1], &[like.width() + 1]].concat();
                view.strides = View::packed(0, 0, *dtype, &wider).strides;
                view.offset += dtype.size();
            }
        }
        let bytes = (view.count() + view.rows() + 1) * dtype.size();
        view.buffer = memory.add_guarded(bytes, std::iter::once(0..bytes))?;
        Ok(view)
    }
}

/// Spreads the entries of one axis so that the last quarter lies past this element. Only the entries exist.
fn far(mut view: View, axis: usize, element: usize, memory: &mut Memory) -> Result<View> {
    let entries = view.shape[axis];
    ensure!(
        (2..=MAX_FAR_ENTRIES).contains(&entries),
        "a far axis needs 2 to {MAX_FAR_ENTRIES} entries, and has {entries}"
    );
    let mut one_entry = view.shape.clone();
    one_entry[axis] = 1;
    let one_entry = View::packed(0, 0, view.dtype, &one_entry);
    let first_far = entries - entries.div_ceil(4);
    let stride = element.div_ceil(first_far).max(one_entry.count()).next_multiple_of(FAR_ALIGNMENT);
    view.strides.clone_from(&one_entry.strides);
    view.strides[axis] = stride;
    let size = view.dtype.size();
    let bytes = |entry: usize| entry * stride * size..(entry * stride + one_entry.count()) * size;
    view.buffer = memory.add_guarded(bytes(entries - 1).end, (0..entries).map(bytes))?;
    Ok(view)
}

fn copy(from: &View, to: &View, memory: &mut Memory) {
    let width = from.width();
    for start in resident_rows(from, memory).into_iter().map(|row| row * width) {
        let source = memory.buffers()[from.buffer].bytes();
        let row = Vec::from_iter(from.byte_ranges(start, width).map(|at| &source[at])).concat();
        to.put(memory.buffers_mut()[to.buffer].bytes_mut(), start, &row);
    }
}
