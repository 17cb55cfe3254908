//! The rule for memory that is not an output: it is unchanged.

use std::ops::Range;

use anyhow::Result;
use kernproof_reference::{Expected, GUARD_BYTES};

use super::Evidence;

/// One finding for each buffer that was written where it should not have been.
pub fn stray_writes(evidence: &Evidence, expected: &[Expected]) -> Result<Vec<String>> {
    let outputs = evidence.call.describe_outputs(evidence.before)?;
    let mut findings = Vec::new();
    for (&index, after) in &evidence.after.buffers {
        let mut writable: Vec<Range<usize>> = Vec::new();
        for (output, expected) in outputs.iter().zip(expected) {
            let view = evidence.call.outputs.get(output.name);
            let Some(view) = view.filter(|view| view.buffer == index && view.count() > 0) else {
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

        let (old, new) = (evidence.before.buffers()[index].bytes(), after.bytes());
        let gaps = after.extents().iter().flat_map(|extent| gaps(extent.clone(), &writable));
        let touched = gaps.filter(|gap| old[gap.clone()] != new[gap.clone()]);
        let mut changed = touched.flatten().filter(|&byte| old[byte] != new[byte]);
        if let Some(first) = changed.next() {
            let count = 1 + changed.count();
            let place = describe(evidence, index, first, old.len());
            findings.push(format!("stray write: {count} bytes changed, the first {place}"));
        }
    }
    Ok(findings)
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

fn describe(evidence: &Evidence, buffer: usize, byte: usize, len: usize) -> String {
    let call = evidence.call;
    let views =
        || call.outputs.iter().chain(&call.inputs).filter(|(_, view)| view.buffer == buffer);
    for (name, view) in views() {
        match view.index_at_byte(byte) {
            Some(index) if call.outputs.get(name) == Some(view) => {
                return format!("at `{name}`{index:?}, which the call does not address");
            }
            Some(index) => return format!("in the input `{name}`, at {index:?}"),
            None => {}
        }
    }
    let name = views().next().map_or("a tensor", |(name, _)| name);
    if byte < GUARD_BYTES {
        format!("in the guard zone, {} bytes before `{name}`", GUARD_BYTES - byte)
    } else if byte >= len - GUARD_BYTES && !evidence.before.buffers()[buffer].is_fenced {
        format!("in the guard zone, {} bytes past the end of `{name}`", byte - (len - GUARD_BYTES))
    } else {
        format!(
            "at byte {} of the buffer of `{name}`, in padding or another tensor",
            byte - GUARD_BYTES
        )
    }
}
