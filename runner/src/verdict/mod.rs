//! Judges what a kernel left behind. `docs/verdict.md` states the rules.

mod invariant;
mod memory;
mod values;

use std::collections::BTreeMap;

use anyhow::Result;
use kernproof_reference::call::{Call, Views};
use kernproof_reference::{Buffer, DType, Expected, Memory, Output, Returned, Tensor, View};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use values::{Measure, bound_used, is_outside};

/// The state of memory after a call.
#[derive(Default)]
pub struct Aftermath {
    /// Buffers that may have changed, by index. The others are as they were.
    pub buffers: BTreeMap<usize, Buffer>,
    /// Outputs that the kernel did not produce.
    pub omitted: Vec<String>,
    /// Outputs that came back in another type than that of their buffers, as views of `apart`.
    pub retyped: Views,
    pub apart: Memory,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Verdict {
    /// How much of its budget each output used.
    #[serde(default)]
    pub outputs: Vec<Measure>,
    /// What is wrong, a sentence each. Empty for a pass.
    #[serde(skip)]
    pub findings: Vec<String>,
}

/// A finished call. `before` is the memory that the kernel was given.
pub struct Evidence<'a> {
    pub call: &'a Call,
    pub before: &'a Memory,
    pub after: &'a Aftermath,
}

impl Aftermath {
    /// Of two runs of one call.
    pub fn has_same_bits(&self, other: &Self) -> bool {
        let is_same = |(a, b): (&Buffer, &Buffer)| {
            a.extents() == b.extents()
                && a.extents().iter().all(|at| a.bytes()[at.clone()] == b.bytes()[at.clone()])
        };
        (&self.omitted, &self.retyped) == (&other.omitted, &other.retyped)
            && self.buffers.keys().eq(other.buffers.keys())
            && self.buffers.values().zip(other.buffers.values()).all(is_same)
            && self.apart.buffers().iter().zip(other.apart.buffers()).all(is_same)
    }

    /// Makes `memory` what the call left, with every output in its own buffer and type.
    pub fn settle(self, call: &Call, memory: &mut Memory) -> Result<()> {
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
}

impl Evidence<'_> {
    pub fn judge(&self, expected: &[Expected]) -> Result<Verdict> {
        let mut verdict = self.compare(expected)?;
        for (output, expected) in self.call.describe_outputs(self.before)?.iter().zip(expected) {
            if verdict.outputs.iter().any(|measure| measure.name == output.name && !measure.fails())
            {
                verdict.findings.extend(values::nan_outside_scope(
                    output,
                    expected,
                    self.result(output.name)?,
                ));
            }
        }
        verdict.findings.extend(self.stray_writes(expected)?);
        Ok(verdict)
    }

    /// The part of the verdict that concerns all other memory.
    pub fn stray_writes(&self, expected: &[Expected]) -> Result<Vec<String>> {
        memory::stray_writes(self, expected)
    }

    /// The part of the verdict that concerns the expected elements.
    pub fn compare(&self, expected: &[Expected]) -> Result<Verdict> {
        let (mut verdict, mut returned) = (Verdict::default(), Returned::new());
        let outputs = self.call.describe_outputs(self.before)?;
        for output in &outputs {
            let omitted = self.after.omitted.iter().any(|name| name == output.name);
            if omitted || !self.call.outputs.contains_key(output.name) {
                verdict
                    .findings
                    .extend((!output.optional).then(|| format!("`{}` is missing", output.name)));
                continue;
            }
            let got = self.result(output.name)?;
            match misfit(output, got.view) {
                Some(misfit) => verdict.findings.push(misfit),
                None => drop(returned.insert(output.name, got)),
            }
        }
        for (output, expected) in outputs.iter().zip(expected) {
            if returned.contains_key(output.name) {
                let measure = values::measure(&self.call.op, output, expected, &returned);
                verdict.findings.extend(measure.finding());
                verdict.outputs.push(measure);
            }
        }
        Ok(verdict)
    }

    /// An output as the kernel left it.
    pub fn result(&self, name: &str) -> Result<Tensor<'_>> {
        if let Some(view) = self.after.retyped.get(name) {
            return Ok(self.after.apart.tensor(view)?);
        }
        let view = self.call.output(name)?;
        let buffer =
            self.after.buffers.get(&view.buffer).unwrap_or(&self.before.buffers()[view.buffer]);
        Ok(Tensor::new(view, buffer.bytes())?)
    }
}

/// Why a tensor cannot be this output.
pub fn misfit(output: &Output, view: &View) -> Option<String> {
    let Output { name, shape, dtype, .. } = output;
    let may_widen = (dtype.is_float() || *dtype == DType::I32) && !output.in_place;
    let at_least_as_fine = |other: DType| match dtype.is_float() {
        true => other.is_float() && other.roundoff() <= dtype.roundoff(),
        false => other == DType::I64,
    };
    if view.shape != *shape {
        Some(format!("`{name}` has shape {:?}; expected {shape:?}", view.shape))
    } else if view.dtype == *dtype || (may_widen && at_least_as_fine(view.dtype)) {
        None
    } else {
        let wider = if may_widen { " or wider" } else { "" };
        Some(format!("`{name}` has type {}; expected {dtype}{wider}", view.dtype))
    }
}
