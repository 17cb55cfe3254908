//! The one description of an operation, and the list of all of them.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::{refuse, require};
use crate::{DType, Error, Expected, Inputs, Precision, Result, ops, typed};

static ALL: [Operation; 5] = [
    ops::attention::OPERATION,
    ops::merge::OPERATION,
    ops::cache_write::OPERATION,
    ops::inkling_prep::OPERATION,
    ops::cast::OPERATION,
];

/// Parameters by name. One that is left out has its default.
pub type Params = serde_json::Map<String, Value>;

/// An operation: its parameters, tensors, validation, maths and budget.
#[derive(Debug)]
pub struct Operation {
    pub(crate) name: &'static str,
    pub(crate) inputs: &'static [&'static str],
    pub(crate) defaults: fn() -> Params,
    pub(crate) signature: fn(&Params, &Inputs) -> Result<(Params, Vec<Output>)>,
    pub(crate) expect: fn(&Params, &Inputs, &Scope) -> Result<Vec<Expected>>,
}

/// An output tensor of a call.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Output {
    pub name: &'static str,
    pub shape: Vec<usize>,
    /// What a kernel returns. Unless `exact`, a wider type is accepted and judged as this one.
    pub dtype: DType,
    /// The definition rounds to `dtype`, so there is one right answer.
    pub exact: bool,
    /// A kernel need not return it.
    pub optional: bool,
    /// It is the input of the same name, changed.
    pub in_place: bool,
}

/// What the reference is asked for.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Scope {
    pub precision: Precision,
    /// Compute at most this many tokens, spread over the call. Exact outputs are always whole.
    pub max_tokens: Option<usize>,
}

impl Operation {
    pub fn all() -> &'static [Self] {
        &ALL
    }

    pub fn named(name: &str) -> Result<&'static Self> {
        let found = ALL.iter().find(|operation| operation.name == name);
        found.ok_or_else(|| typed::unknown("operation", name, ALL.iter().map(Self::name)))
    }

    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Validates a call and describes its outputs.
    pub fn outputs(&self, params: &Params, inputs: &Inputs) -> Result<Vec<Output>> {
        Ok(self.signature(params, inputs)?.1)
    }

    /// Computes every output with its budget, in the order of [`Self::outputs`].
    pub fn expect(&self, params: &Params, inputs: &Inputs, scope: &Scope) -> Result<Vec<Expected>> {
        scope.precision.validate()?;
        let outputs = (self.expect)(params, inputs, scope)?;
        for output in &outputs {
            // An infinite budget would pass anything.
            let usable = output.elements.iter().all(|element| element.bound.is_finite());
            require!(usable, "the inputs are so large that `{}` overflows f32", output.name);
        }
        Ok(outputs)
    }
}

#[doc(hidden)]
impl Operation {
    /// The names of all input tensors, optional ones included.
    pub fn input_names(&self) -> &'static [&'static str] {
        self.inputs
    }

    /// Every parameter; null where there is no fixed default.
    pub fn defaults(&self) -> Params {
        (self.defaults)()
    }

    /// Validates a call. Returns the parameters with defaults filled in, and the outputs.
    pub fn signature(&self, params: &Params, inputs: &Inputs) -> Result<(Params, Vec<Output>)> {
        (self.signature)(params, inputs)
    }
}

impl Output {
    pub(crate) fn float(name: &'static str, dtype: DType, shape: &[usize]) -> Self {
        Self { name, shape: shape.to_vec(), dtype, exact: false, optional: false, in_place: false }
    }

    pub(crate) fn exact(name: &'static str, dtype: DType, shape: &[usize]) -> Self {
        Self { exact: true, ..Self::float(name, dtype, shape) }
    }

    pub(crate) fn lse(shape: &[usize]) -> Self {
        Self { optional: true, ..Self::float("lse", DType::F32, shape) }
    }
}

impl Scope {
    /// The tokens to compute: the first, the last, and one from each stretch between them.
    pub(crate) fn tokens(&self, total: usize) -> Vec<usize> {
        let count = self.max_tokens.map_or(total, |most| most.max(2).min(total));
        let pick = |stretch: usize| {
            let (start, end) = (stretch * total / count, (stretch + 1) * total / count);
            match stretch {
                _ if stretch + 1 == count => total - 1,
                // An odd step walks through every position within a tile.
                _ => start + stretch * 37 % (end - start),
            }
        };
        (0..count).map(pick).collect()
    }
}

pub(crate) fn parse_params<T: DeserializeOwned>(params: &Params) -> Result<T> {
    typed::decode(Value::Object(params.clone()))
        .map_err(|cause| Error::new(format!("parameters: {cause}")))
}

pub(crate) fn to_params(params: &impl Serialize) -> Params {
    match serde_json::to_value(params) {
        Ok(Value::Object(params)) => params,
        _ => unreachable!("parameters are structs of plain values"),
    }
}

/// Refuses a call that would keep the reference busy for hours.
pub(crate) fn require_affordable(multiply_adds: f64) -> Result<()> {
    const LIMIT_LOG2: i32 = 42;
    if multiply_adds > 2_f64.powi(LIMIT_LOG2) {
        refuse!(
            "the call takes {multiply_adds:.1e} multiply-adds, past the limit of 2^{LIMIT_LOG2}"
        );
    }
    Ok(())
}
