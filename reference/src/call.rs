//! One call of an operation on views of memory: what a back end is handed.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    Addition, Error, Expected, Inputs, Memory, Operation, Output, Params, Result, Scope, View,
};

pub type Views = BTreeMap<String, View>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Call {
    pub op: String,
    /// Every parameter, with defaults filled in.
    pub params: Params,
    pub inputs: Views,
    pub outputs: Views,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub graph: Option<Graph>,
}

/// Asks for a call to be captured in a CUDA graph, or for an earlier capture to run again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Graph {
    /// Keeps the graph and its buffers under this number. Number 0 drops all earlier graphs.
    Capture(usize),
    /// The call differs from the captured one only in what its buffers hold.
    Replay(usize),
}

impl Call {
    /// Validates the inputs. Outputs that are not written in place have no view yet.
    pub fn new(op: &str, params: &Params, inputs: Views, memory: &Memory) -> Result<Self> {
        let mut call = Self {
            op: op.to_owned(),
            params: params.clone(),
            inputs,
            outputs: Views::new(),
            graph: None,
        };
        let (params, outputs) = call.operation()?.signature(params, &call.inputs(memory)?)?;
        call.params = params;
        for output in outputs.iter().filter(|output| output.in_place) {
            call.outputs.insert(output.name.to_owned(), call.inputs[output.name].clone());
        }
        Ok(call)
    }

    /// Gives every output that lacks one a poisoned buffer between guard zones.
    pub fn allocate_outputs(&mut self, memory: &mut Memory) -> Result<()> {
        for output in self.describe_outputs(memory)? {
            if !self.outputs.contains_key(output.name) {
                let view = memory.add_poisoned(output.dtype, &output.shape)?;
                self.outputs.insert(output.name.to_owned(), view);
            }
        }
        Ok(())
    }

    /// The calls that a kernel may take this one for if it knows nothing of the addition. They need not
    /// be legal. There are none if the call does not use the addition.
    pub fn without(&self, addition: &Addition) -> Vec<Self> {
        let mut call = self.clone();
        call.inputs.retain(|name, _| !addition.inputs.contains(&name.as_str()));
        // An input that is written in place is an output too.
        call.outputs.retain(|name, _| !addition.inputs.contains(&name.as_str()));
        if !addition.params.is_empty() {
            let defaults =
                self.operation().map(Operation::defaults).unwrap_or_default().into_iter();
            call.params.extend(defaults.filter(|(name, _)| addition.params.contains(&&**name)));
        }
        let with_value = |value: &&str| {
            let mut call = call.clone();
            call.params.insert(addition.name.to_owned(), (*value).into());
            call
        };
        let calls = match addition.older_values {
            [] => vec![call],
            older => older.iter().map(with_value).collect(),
        };
        if calls.contains(self) { Vec::new() } else { calls }
    }

    pub fn operation(&self) -> Result<&'static Operation> {
        Operation::named(&self.op)
    }

    pub fn inputs<'a>(&'a self, memory: &'a Memory) -> Result<Inputs<'a>> {
        Inputs::new(memory, self.inputs.iter().map(|(name, view)| (name.as_str(), view)))
    }

    pub fn output(&self, name: &str) -> Result<&View> {
        self.outputs.get(name).ok_or_else(|| Error::new(format!("no buffer for output `{name}`")))
    }

    pub fn describe_outputs(&self, memory: &Memory) -> Result<Vec<Output>> {
        self.operation()?.outputs(&self.params, &self.inputs(memory)?)
    }

    pub fn expect(&self, memory: &Memory, scope: &Scope) -> Result<Vec<Expected>> {
        self.operation()?.expect(&self.params, &self.inputs(memory)?, scope)
    }

    /// Stores the reference's values in the outputs, rounded to their types.
    pub fn store(&self, expected: &[Expected], memory: &mut Memory) -> Result<()> {
        for output in expected {
            let view = self.output(output.name)?;
            let buffer = memory.buffers_mut()[view.buffer].bytes_mut();
            let mut packed = vec![0; output.elements.ncols() * view.dtype.size()];
            for (start, elements) in output.starts.iter().zip(output.elements.rows()) {
                let values: Vec<f64> = elements.iter().map(|element| element.value).collect();
                view.dtype.encode(&values, &mut packed);
                view.put(buffer, *start, &packed);
            }
        }
        Ok(())
    }
}
