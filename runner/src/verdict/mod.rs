//! Judges what a kernel left behind. `docs/verdict.md` states the rules.

mod memory;
mod values;
mod weaker;

use std::collections::BTreeMap;

use anyhow::Result;
use kernproof_reference::call::Call;
use kernproof_reference::{
    Buffer, DType, Expected, Memory, Output, Precision, Scope, Tensor, View,
};
use serde::Serialize;

pub use values::Measure;

/// The state of memory after a call.
#[derive(Default)]
pub struct Aftermath {
    /// Buffers that may have changed, by index. The others are as they were.
    pub buffers: BTreeMap<usize, Buffer>,
    /// Outputs that the kernel did not produce.
    pub omitted: Vec<String>,
}

#[derive(Debug, Default, Serialize)]
pub struct Verdict {
    /// How much of its budget each output used.
    pub outputs: Vec<Measure>,
    /// What is wrong, a sentence each. Empty for a pass.
    #[serde(skip)]
    pub findings: Vec<String>,
    /// Weaker precisions under which the result would pass, best fit first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub passes_with: Vec<Precision>,
}

/// A finished call. `before` is the memory that the kernel was given.
pub struct Evidence<'a> {
    pub call: &'a Call,
    pub before: &'a Memory,
    pub after: &'a Aftermath,
}

impl Evidence<'_> {
    /// `expected` is the reference's result for `scope`.
    pub fn judge(&self, expected: Vec<Expected>, scope: &Scope) -> Result<Verdict> {
        let mut verdict = self.compare(&expected)?;
        let stray_writes = memory::stray_writes(self, &expected)?;
        drop(expected);
        let only_imprecise = verdict.outputs.iter().filter(|m| m.is_imprecise()).count();
        if stray_writes.is_empty() && only_imprecise > 0 && only_imprecise == verdict.findings.len()
        {
            verdict.passes_with = weaker::passing_declarations(self, scope)?;
        }
        verdict.findings.extend(stray_writes);
        Ok(verdict)
    }

    fn compare(&self, expected: &[Expected]) -> Result<Verdict> {
        let mut verdict = Verdict::default();
        for (output, expected) in self.call.describe_outputs(self.before)?.iter().zip(expected) {
            let omitted = self.after.omitted.iter().any(|name| name == output.name);
            let Some(view) = self.call.outputs.get(output.name).filter(|_| !omitted) else {
                verdict
                    .findings
                    .extend((!output.optional).then(|| format!("`{}` is missing", output.name)));
                continue;
            };
            if let Some(misfit) = misfit(output, view) {
                verdict.findings.push(misfit);
                continue;
            }
            let buffer =
                self.after.buffers.get(&view.buffer).unwrap_or(&self.before.buffers()[view.buffer]);
            let got = Tensor::new(view, buffer.bytes())?;
            let measure = values::measure(&self.call.op, output, expected, got);
            verdict.findings.extend(measure.finding());
            verdict.findings.extend(values::nan_outside_scope(output, expected, got));
            verdict.outputs.push(measure);
        }
        Ok(verdict)
    }
}

/// Why a tensor cannot be this output.
pub fn misfit(output: &Output, view: &View) -> Option<String> {
    let Output { name, shape, dtype, .. } = output;
    let may_widen = dtype.is_float() && !output.in_place;
    let at_least_as_fine = |other: DType| other.is_float() && other.roundoff() <= dtype.roundoff();
    if view.shape != *shape {
        Some(format!("`{name}` has shape {:?}; expected {shape:?}", view.shape))
    } else if view.dtype == *dtype || (may_widen && at_least_as_fine(view.dtype)) {
        None
    } else {
        let wider = if may_widen { " or wider" } else { "" };
        Some(format!("`{name}` has type {}; expected {dtype}{wider}", view.dtype))
    }
}
