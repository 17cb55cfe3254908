//! A copy of one call, whose values the probes rewrite.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{Kernel, Measured};
use crate::call::{Call, Graph};
use crate::{Buffer, Inputs, Memory, Op, Params, Result};

/// What a probe works with.
pub struct Rig<'a> {
    original: &'a Call,
    inputs: Inputs<'a>,
    /// The index of the output element whose path is to be probed. It may be empty.
    focus: &'a [usize],
    call: Call,
    memory: Memory,
    kernel: &'a mut dyn Kernel,
    pub(crate) measured: Measured,
}

impl<'a> Rig<'a> {
    /// `call` has just been made on `memory`.
    pub(crate) fn new(
        original: &'a Call,
        memory: &'a Memory,
        focus: &'a [usize],
        kernel: &'a mut dyn Kernel,
    ) -> Result<Self> {
        let views = original.inputs.values().chain(original.outputs.values());
        let used = BTreeSet::from_iter(views.map(|view| view.buffer));
        let mut copy = Memory::default();
        for (index, buffer) in memory.buffers().iter().enumerate() {
            let is_used = used.contains(&index);
            copy.push(if is_used { buffer.try_clone()? } else { Buffer::new(1, Vec::new())? });
        }
        // Any other call would end the graphs that the later steps of a case replay.
        let graph =
            original.graph.map(|(Graph::Capture(id) | Graph::Replay(id))| Graph::Replay(id));
        Ok(Self {
            original,
            inputs: original.inputs(memory)?,
            focus,
            call: Call { graph, ..original.clone() },
            memory: copy,
            kernel,
            measured: Measured::default(),
        })
    }

    /// The call as it was before any probe.
    pub(crate) fn problem<O: Op>(&self) -> Result<O::Problem<'a>> {
        O::problem(&self.original.params, &self.inputs)
    }

    /// The index of the focus along one axis of the output.
    pub(crate) fn focus(&self, axis: usize) -> usize {
        self.focus.get(axis).copied().unwrap_or(0)
    }

    /// A parameter as the kernel now gets it.
    pub(crate) fn param(&self, name: &str) -> Option<&Value> {
        self.call.params.get(name)
    }

    /// Gives the kernel the original parameters, but for those in `changes` that it has.
    /// A graph keeps the parameters that it was captured with.
    pub(crate) fn change_params(&mut self, changes: &Params) {
        self.call.params = self.original.params.clone();
        for (name, value) in self.call.params.iter_mut().filter(|_| self.call.graph.is_none()) {
            *value = changes.get(name).unwrap_or(value).clone();
        }
    }

    /// Writes the start of a row, and zeros after it. `None` if the type does not hold the values.
    pub(crate) fn write(&mut self, name: &str, row: usize, values: &[f64]) -> Option<()> {
        let mut padded = values.to_vec();
        let width = self.call.inputs.get(name)?.width();
        padded.resize(width, 0.0);
        (values.len() <= width).then(|| self.write_at(name, row * width, &padded))?
    }

    /// Writes part of a row, from this element of the tensor on.
    pub(crate) fn write_at(&mut self, name: &str, start: usize, values: &[f64]) -> Option<()> {
        let view = self.call.inputs.get(name)?;
        values.iter().all(|x| *x == 0.0 || view.dtype.round(*x) == *x).then_some(())?;
        let mut bytes = vec![0; values.len() * view.dtype.size()];
        view.dtype.encode(values, &mut bytes);
        view.put(self.memory.buffers_mut()[view.buffer].bytes_mut(), start, &bytes);
        Some(())
    }

    /// Sets every element of an input, if the call has it.
    pub(crate) fn fill(&mut self, name: &str, value: f64) {
        if let Some(view) = self.call.inputs.get(name) {
            self.memory.write_rows(view, view.rows(), |row, values: &mut [f64]| {
                values.fill(value);
                row
            });
        }
    }

    /// The bytes of one row of a U8 input, such as a page of a packed cache.
    pub(crate) fn bytes(&mut self, name: &str, row: usize) -> Option<&mut [u8]> {
        let view = self.call.inputs.get(name)?;
        let range = view.byte_ranges(row * view.width(), view.width()).next()?;
        Some(&mut self.memory.buffers_mut()[view.buffer].bytes_mut()[range])
    }

    /// Calls the kernel, and reads one row of an output.
    pub(crate) fn run(&mut self, output: &str, row: usize) -> Option<Vec<f64>> {
        self.kernel.run(&self.call, &mut self.memory, output, row)
    }

    /// Calls the kernel, and reads one element of an output.
    pub(crate) fn run_element(&mut self, output: &str, element: usize) -> Option<f64> {
        let width = self.call.outputs.get(output)?.width();
        Some(self.run(output, element / width)?[element % width])
    }

    /// Notes a fault unless the kernel got within 1% of a result in which nothing is rounded.
    pub(crate) fn control(&mut self, got: f64, expected: f64) {
        if !super::is_near(got, expected, 0.01) {
            let got = got as f32;
            self.measured.failed_control.get_or_insert(format!(
                "it gives {got} in place of {expected} on an input where nothing is rounded"
            ));
        }
    }
}
