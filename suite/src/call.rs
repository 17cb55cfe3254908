//! What the closure is handed.

use std::collections::btree_map::Entry;
use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use kernproof_judge::KernelResult;
use kernproof_reference::{DType, Memory, Params, Tensor, View};
use ndarray::{ArrayBase, ArrayD, Data, Dimension};

/// One call of an operation: its parameters and inputs, and room for its outputs.
pub struct Call<'a> {
    call: &'a kernproof_reference::call::Call,
    memory: &'a Memory,
    after: KernelResult,
}

/// The error by which a kernel refuses a call, with the reason.
#[derive(Debug)]
pub struct Unsupported(pub String);

impl<'a> Call<'a> {
    pub(crate) fn new(call: &'a kernproof_reference::call::Call, memory: &'a Memory) -> Self {
        let omitted = call.outputs.keys().cloned().collect();
        Self { call, memory, after: KernelResult { omitted, ..KernelResult::default() } }
    }

    pub(crate) fn into_result(self) -> KernelResult {
        self.after
    }

    /// The name of the operation. A case may have steps of several.
    pub fn op(&self) -> &str {
        &self.call.op
    }

    /// Every parameter, with defaults filled in.
    pub fn params(&self) -> &Params {
        &self.call.params
    }

    /// Refuses a call that has any other input, or in which any other parameter is not the default.
    /// A kernel is then never accused over a feature that it does not know.
    pub fn support_only(&self, inputs: &[&str], params: &[&str]) -> Result<()> {
        let defaults = self.call.operation()?.defaults();
        let input = self.call.inputs.keys().find(|name| !inputs.contains(&name.as_str()));
        let mut changed =
            self.params().keys().filter(|name| self.params()[*name] != defaults[*name]);
        match input.or_else(|| changed.find(|name| !params.contains(&name.as_str()))) {
            Some(name) => bail!(Unsupported(format!("`{name}`"))),
            None => Ok(()),
        }
    }

    /// Whether the call has this optional input.
    pub fn has_input(&self, name: &str) -> bool {
        self.call.inputs.contains_key(name)
    }

    /// The values of an input. f64 holds those of every type exactly.
    pub fn input(&self, name: &str) -> Result<ArrayD<f64>> {
        let tensor = self.tensor(name)?;
        Ok(ArrayD::from_shape_vec(tensor.shape(), tensor.to_vec())?)
    }

    /// The type, the shape and the row-major bytes of an input, to copy to a GPU.
    pub fn input_bytes(&self, name: &str) -> Result<(DType, &[usize], Vec<u8>)> {
        let tensor = self.tensor(name)?;
        Ok((tensor.dtype(), tensor.shape(), tensor.to_bytes()))
    }

    /// The type and the shape that an output must have.
    pub fn output_type(&self, name: &str) -> Result<(DType, &[usize])> {
        let view = self.call.output(name)?;
        Ok((view.dtype, &view.shape))
    }

    /// Returns an output, rounded to its type. Of one that is written in place, give the whole tensor.
    pub fn set_output<S, D>(&mut self, name: &str, values: &ArrayBase<S, D>) -> Result<()>
    where
        S: Data<Elem: Copy + Into<f64>>,
        D: Dimension,
    {
        let (dtype, shape) = self.output_type(name)?;
        ensure!(
            values.shape() == shape,
            "`{name}` has shape {:?}; expected {shape:?}",
            values.shape()
        );
        let mut bytes = vec![0; values.len() * dtype.size()];
        dtype.encode(&Vec::from_iter(values.iter().copied()), &mut bytes);
        self.set_output_bytes(name, &bytes)
    }

    /// Returns an output as row-major bytes of its type.
    pub fn set_output_bytes(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        let view: &View = self.call.output(name)?;
        let size = view.count() * view.dtype.size();
        ensure!(bytes.len() == size, "`{name}` has {} bytes; expected {size}", bytes.len());
        let buffer = match self.after.buffers.entry(view.buffer) {
            Entry::Occupied(copy) => copy.into_mut(),
            Entry::Vacant(entry) => entry.insert(self.memory.buffers()[view.buffer].try_clone()?),
        };
        for (row, bytes) in bytes.chunks((view.width() * view.dtype.size()).max(1)).enumerate() {
            view.put(buffer.bytes_mut(), row * view.width(), bytes);
        }
        self.after.omitted.retain(|omitted| omitted != name);
        Ok(())
    }

    fn tensor(&self, name: &str) -> Result<Tensor<'a>> {
        let view =
            self.call.inputs.get(name).with_context(|| format!("there is no input `{name}`"))?;
        Ok(self.memory.tensor(view)?)
    }
}

impl fmt::Display for Unsupported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "unsupported: {}", self.0)
    }
}

impl std::error::Error for Unsupported {}
