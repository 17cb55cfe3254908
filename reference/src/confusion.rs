//! Known misreadings of an operation. A wrong result that matches one is diagnosed by its name.
//!
//! The maths of an operation knows nothing of its confusions. Most confusions rewrite the call. One
//! that no parameter can express has a small function of its own, which changes the bound problem.

use serde_json::Value;

use crate::{DType, Element, Expected, Inputs, Op, Operation, Params, Scope, Tensor, View};

const MAX_COPIED_ELEMENTS: usize = 1 << 25;

/// One known misreading of an operation.
#[derive(Debug)]
pub struct Confusion {
    /// The name of the cause in reports.
    pub name: &'static str,
    /// Completes "the kernel ...".
    pub explanation: &'static str,
    misreading: Misreading,
}

/// Each function returns `None` if the confusion does not apply to the call.
#[derive(Debug)]
enum Misreading {
    RewritesCall(fn(&mut Misread) -> Option<()>),
    Computes(Compute),
    Fits(Fit),
}

/// Looks for the details of a mistake in some wrong rows, and says what they are.
pub(crate) type Fit = fn(&Misread, &[WrongRow]) -> Option<String>;

/// A row of an operation's first output that is outside its budget.
pub struct WrongRow {
    /// Its number among the rows.
    pub number: usize,
    /// Its index, without the last axis.
    pub index: Vec<usize>,
    /// What the kernel gave.
    pub got: Vec<f64>,
    /// What it should have given.
    pub expected: Vec<Element>,
    /// The unit roundoff of the output's type.
    pub roundoff: f64,
}

/// Gives what a kernel with some confusion returns for a call.
pub(crate) type Compute = fn(&Misread, &Scope) -> Option<Vec<Expected>>;

/// The call that a confusion misreads, with every parameter filled in.
pub(crate) struct Misread<'a> {
    pub params: Params,
    pub inputs: Inputs<'a>,
}

impl Confusion {
    /// A confusion that turns the call into the one that such a kernel computes.
    pub(crate) const fn new(
        name: &'static str,
        explanation: &'static str,
        rewrite: fn(&mut Misread) -> Option<()>,
    ) -> Self {
        Self { name, explanation, misreading: Misreading::RewritesCall(rewrite) }
    }

    /// A confusion that no valid call expresses.
    pub(crate) const fn computed(
        name: &'static str,
        explanation: &'static str,
        compute: Compute,
    ) -> Self {
        Self { name, explanation, misreading: Misreading::Computes(compute) }
    }

    /// A confusion with too many forms to try each. Its form is found from the kernel's output.
    pub(crate) const fn fitted(name: &'static str, explanation: &'static str, fit: Fit) -> Self {
        Self { name, explanation, misreading: Misreading::Fits(fit) }
    }

    /// Whether [`Self::fit`] finds it, in place of `Operation::expect_confused`.
    pub fn is_fitted(&self) -> bool {
        matches!(self.misreading, Misreading::Fits(_))
    }

    /// The details of a fitted confusion, if it explains all these rows.
    pub fn fit(&self, params: &Params, inputs: &Inputs, rows: &[WrongRow]) -> Option<String> {
        let Misreading::Fits(fit) = self.misreading else { return None };
        fit(&Misread { params: params.clone(), inputs: inputs.clone() }, rows)
    }

    /// A misread call may be illegal, for instance by reaching a NaN. It then explains nothing.
    pub(crate) fn expect(
        &self,
        operation: &Operation,
        params: &Params,
        inputs: &Inputs,
        scope: &Scope,
    ) -> Option<Vec<Expected>> {
        let mut call = Misread { params: params.clone(), inputs: inputs.clone() };
        let rewrite = match self.misreading {
            Misreading::Computes(compute) => {
                let mut own = scope.clone();
                if scope.is_tight {
                    own.precision = scope.precision.on_exact_inputs(inputs);
                }
                return operation.finish(compute(&call, &own)?, params, inputs, scope).ok();
            }
            Misreading::Fits(_) => return None,
            Misreading::RewritesCall(rewrite) => rewrite,
        };
        rewrite(&mut call)?;
        let shapes = |params, inputs| {
            let outputs = operation.outputs(params, inputs).ok()?;
            Some(Vec::from_iter(outputs.into_iter().map(|output| output.shape)))
        };
        if shapes(&call.params, &call.inputs) != shapes(params, inputs) {
            return None;
        }
        operation.expect(&call.params, &call.inputs, scope).ok()
    }
}

impl<'a> Misread<'a> {
    /// Sets a parameter. `None` if it has this value already.
    pub fn set(&mut self, name: &str, value: impl Into<Value>) -> Option<()> {
        let value = value.into();
        (self.params.insert(name.to_owned(), value.clone())? != value).then_some(())
    }

    /// Removes an input. `None` if the call has no such input.
    pub fn ignore(&mut self, input: &str) -> Option<()> {
        self.inputs.remove(input).map(drop)
    }

    /// Sets each scale to 1. `None` if all were.
    pub fn ignore_scales(&mut self, names: &[&str]) -> Option<()> {
        (names.iter().filter_map(|name| self.set(name, 1.0)).count() > 0).then_some(())
    }

    /// The bound problem, for a computed confusion to change.
    pub fn problem<O: Op>(&self) -> Option<O::Problem<'a>> {
        O::problem(&self.params, &self.inputs).ok()
    }
}

/// A copy of an input with other values, which stands in for it in a bound problem.
pub(crate) struct Substitute {
    view: View,
    bytes: Vec<u8>,
}

impl Substitute {
    /// Floats become f64, so that the change adds no rounding.
    pub fn new(input: Tensor, change: impl Fn(f64) -> f64) -> Self {
        let dtype = if input.dtype().is_float() { DType::F64 } else { input.dtype() };
        Self::of_values(
            dtype,
            input.shape(),
            &Vec::from_iter(input.to_vec().into_iter().map(change)),
        )
    }

    pub fn of_values(dtype: DType, shape: &[usize], values: &[f64]) -> Self {
        let mut bytes = vec![0; values.len() * dtype.size()];
        dtype.encode(values, &mut bytes);
        Self { view: View::packed(0, 0, dtype, shape), bytes }
    }

    /// The same values in another type.
    pub fn converted(&self, dtype: DType) -> Self {
        Self::of_values(dtype, &self.view.shape, &self.tensor().to_vec())
    }

    /// Like [`Self::new`], for an input that may be a huge pool. `None` if a copy would cost too much.
    pub fn if_small(input: Tensor, change: impl Fn(f64) -> f64) -> Option<Self> {
        (input.view.count() <= MAX_COPIED_ELEMENTS).then(|| Self::new(input, change))
    }

    pub fn tensor(&self) -> Tensor<'_> {
        Tensor::new(&self.view, &self.bytes).expect("the bytes were made for this view")
    }
}

pub(crate) const LSE_BASE_2: Confusion = Confusion::new(
    "lse-base-2",
    "keeps the LSE in base 2, not e (if it always does, declare fixed lse_base \"2\")",
    |call| call.set("lse_base", "2"),
);

pub(crate) const LSE_BASE_E: Confusion = Confusion::new(
    "lse-base-e",
    "keeps the LSE in base e, not 2 (if it always does, declare fixed lse_base \"e\")",
    |call| call.set("lse_base", "e"),
);
