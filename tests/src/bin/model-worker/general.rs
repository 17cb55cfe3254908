//! Faults that need no kernel of their own: a changed input before it, or a changed output after it.

use anyhow::Result;
use kernproof_reference::call::Call;
use kernproof_reference::{Memory, POISON};

use crate::Model;
use crate::sparse::rewrite;

/// The rows from this one on are the late ones.
const LATE: usize = 8;

pub fn change_inputs(model: &Model, call: &mut Call, memory: &mut Memory) -> Result<()> {
    // Place `at` of `count` along the axis gets the values of `source(at, count)`.
    let mut mix = |name: &str, axis: usize, source: fn(usize, usize) -> usize| -> Result<()> {
        let view = &call.inputs[name];
        let old = memory.tensor(view)?.to_vec();
        let (count, inner) = (view.shape[axis], view.shape[axis + 1..].iter().product::<usize>());
        let value = |at: usize| {
            let place = at / inner % count;
            old[at - place * inner + source(place, count) * inner]
        };
        let values = Vec::from_iter((0..old.len()).map(value));
        call.inputs.insert(name.to_owned(), memory.add_values(view.dtype, &view.shape, &values)?);
        Ok(())
    };
    for quirk in &model.quirks {
        let Some((what, which)) = quirk.split_once(':') else { continue };
        let source: fn(usize, usize) -> usize = match which {
            "first" => |_, _| 0,
            "next" => |at, count| (at + 1) % count,
            "previous" => |at, count| (at + count - 1) % count,
            _ => continue,
        };
        match what {
            "kv-head" => mix("k", 1, source).and(mix("v", 1, source))?,
            "mask-sequence" => mix("mask", 0, source)?,
            "mask-head" => mix("mask", 1, source)?,
            "pages" => mix("block_table", 0, source)?,
            _ => {}
        }
    }
    Ok(())
}

pub fn change_output(model: &Model, call: &Call, memory: &mut Memory) -> Result<()> {
    let Some(out) = call.outputs.get("out").or(call.outputs.get("y")) else { return Ok(()) };
    for quirk in &model.quirks {
        let (width, rows) = (out.width(), out.rows());
        let rows_per_token = rows / out.shape[0].max(1);
        let mut reorder = |source: &(dyn Fn(usize) -> usize + Sync)| {
            let old = memory.tensor(out)?.to_vec();
            rewrite(out, memory, |row, values| {
                values.copy_from_slice(&old[source(row) * width..][..width]);
            })
        };
        match quirk.as_str() {
            "heads-swapped" => reorder(&|row| row ^ 1)?,
            "tokens-rotated" => reorder(&|row| (row + rows_per_token) % rows)?,
            "three-percent" => rewrite(out, memory, |_, values| {
                values.iter_mut().for_each(|x| *x *= 1.03);
            })?,
            "late-rows-zero" => rewrite(out, memory, |row, values| {
                if row >= LATE {
                    values.fill(0.0);
                }
            })?,
            "empty-rows-nan" | "empty-rows-one" => rewrite(out, memory, |_, values| {
                if values.iter().all(|x| *x == 0.0) {
                    values.fill(if quirk.ends_with("nan") { f64::NAN } else { 1.0 });
                }
            })?,
            "nan-spreads" if memory.tensor(out)?.to_vec().iter().any(|x| x.is_nan()) => {
                rewrite(out, memory, |_, values| values.fill(f64::NAN))?
            }
            "last-bit-in-batches" if out.shape[0] > 1 => rewrite(out, memory, |_, values| {
                values.iter_mut().for_each(|x| *x = (*x as f32).next_up().into());
            })?,
            "late-rows-unwritten" => {
                let row_bytes = width * out.dtype.size();
                let bytes = &mut memory.buffers_mut()[out.buffer].bytes_mut()[out.offset..];
                bytes[LATE * row_bytes..rows * row_bytes].fill(POISON);
            }
            _ => {}
        }
    }
    Ok(())
}
