//! The library's entry: a call put together from the caller's own tensors.

use std::collections::BTreeMap;

use kernproof_reference::{Inputs, Operation, Scope, Tensor, View, element_count};

use crate::{DType, Evidence, Params, Precision, Result, Verdict};

/// A borrowed tensor, as little-endian bytes.
#[derive(Clone, Debug)]
pub struct Array<'a> {
    view: View,
    bytes: &'a [u8],
}

/// One call of a kernel: what it was given, and what it returned.
#[derive(Clone, Debug)]
#[must_use]
pub struct Check<'a> {
    op: &'static Operation,
    params: Params,
    scope: Scope,
    inputs: BTreeMap<&'a str, Array<'a>>,
    outputs: BTreeMap<&'a str, Array<'a>>,
}

impl<'a> Array<'a> {
    /// A row-major tensor. Fails if `bytes` is too short for it.
    pub fn new(dtype: DType, shape: &[usize], bytes: &'a [u8]) -> Result<Self> {
        element_count(shape)?;
        Self::strided(dtype, shape, &View::packed(0, 0, dtype, shape).strides, bytes)
    }

    /// A tensor that starts at the first byte, with strides that count elements.
    pub fn strided(
        dtype: DType,
        shape: &[usize],
        strides: &[usize],
        bytes: &'a [u8],
    ) -> Result<Self> {
        element_count(shape)?;
        let mut view = View::packed(0, 0, dtype, shape);
        view.strides = strides.to_vec();
        Tensor::new(&view, bytes)?;
        Ok(Self { view, bytes })
    }
}

impl<'a> Check<'a> {
    /// A call of the operation of this name, with default parameters and no tensors yet.
    pub fn new(op: &str) -> Result<Self> {
        Ok(Self {
            op: Operation::named(op)?,
            params: Params::new(),
            scope: Scope::default(),
            inputs: BTreeMap::new(),
            outputs: BTreeMap::new(),
        })
    }

    /// Sets a parameter.
    pub fn param(mut self, name: &str, value: impl Into<serde_json::Value>) -> Self {
        self.params.insert(name.to_owned(), value.into());
        self
    }

    /// Declares the kernel's arithmetic.
    pub fn precision(mut self, precision: Precision) -> Self {
        self.scope.precision = precision;
        self
    }

    /// Adds an input, as it was before the call.
    pub fn input(mut self, name: &'a str, array: Array<'a>) -> Self {
        self.inputs.insert(name, array);
        self
    }

    /// Adds an output, as the kernel left it. One that is written in place is also an input.
    pub fn output(mut self, name: &'a str, array: Array<'a>) -> Self {
        self.outputs.insert(name, array);
        self
    }

    /// Judges the outputs. An error means that the call itself is not valid.
    pub fn judge(&self) -> Result<Verdict> {
        let inputs = Inputs::from_tensors(tensors(&self.inputs)?);
        let evidence = Evidence::new(self.op, &self.params, inputs, tensors(&self.outputs)?)?;
        evidence.judge_and_diagnose(evidence.expect(&self.scope)?, &self.scope)
    }
}

fn tensors<'a>(arrays: &'a BTreeMap<&str, Array>) -> Result<BTreeMap<&'a str, Tensor<'a>>> {
    arrays.iter().map(|(name, array)| Ok((*name, Tensor::new(&array.view, array.bytes)?))).collect()
}
