//! The one description of an operation, and the list of all of them.

use std::fmt::Display;
use std::ops::{Range, RangeInclusive};

use rayon::prelude::*;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::confusion::{Confusion, Misread};
use crate::error::{refuse, require};
use crate::plain::Plain;
use crate::{DType, Element, Error, Expected, Inputs, Precision, Result, ops, typed};

static ALL: &[Operation] = &[
    ops::attention::OPERATION,
    ops::merge::OPERATION,
    ops::cache_write::OPERATION,
    ops::inkling_prep::OPERATION,
    ops::cast::OPERATION,
    ops::nvfp4_qdq::OPERATION,
    ops::nm_sparsify::OPERATION,
    ops::sparse::attention::OPERATION,
    ops::sparse::cache::ENCODE,
    ops::sparse::cache::DECODE,
    ops::sparse::indexer::LOGITS,
    ops::sparse::indexer::LOGITS_PAGED,
    ops::sparse::topk::TOPK,
    ops::sparse::topk::INDEXER_TOPK,
    ops::sparse::slots::OPERATION,
    ops::sparse::pool::OPERATION,
    ops::sparse::kpool_expand::OPERATION,
    ops::sparse::kpool_select::OPERATION,
    Operation::plain::<ops::sparse::lowering::Lowering>("lower_sparse_config"),
    Operation::plain::<ops::sparse::backend::Choice>("sparse_backend"),
    Operation::plain::<ops::sparse::planning::Split>("split_plan"),
    Operation::plain::<ops::sparse::planning::Scratch>("scratch_plan"),
    Operation::plain::<ops::sparse::planning::Envelope>("scratch_envelope"),
    Operation::plain::<ops::sparse::schedule::Schedule>("indexer_schedule"),
    Operation::plain::<ops::sparse::cache::PageBytes>("mla_page_bytes"),
    ops::turboquant::encode::OPERATION,
    ops::turboquant::decode::OPERATION,
    ops::turboquant::attention::OPERATION,
    Operation::plain::<ops::kv_plan::unify::Unify>("unify_page_sizes"),
    Operation::plain::<ops::kv_plan::align::Align>("align_hybrid_block_size"),
    Operation::plain::<ops::kv_plan::plan::Request>("plan_kv_cache"),
    ops::fp8::quantize::OPERATION,
    ops::fp8::gemm::OPERATION,
    Operation::plain::<ops::select_kernel::Choice>("select_kernel"),
    ops::moe::route::OPERATION,
    ops::moe::align::OPERATION,
    ops::moe::fused::OPERATION,
    Operation::plain::<ops::moe::config::Request>("moe_config"),
];

/// Parameters by name. One that is left out has its default.
pub type Params = serde_json::Map<String, Value>;

/// The parameters with defaults filled in, and the outputs.
type Signature = (Params, Vec<Output>);

/// An operation: its parameters, tensors, validation, maths and budget.
#[derive(Debug)]
pub struct Operation {
    pub(crate) name: &'static str,
    pub(crate) inputs: &'static [&'static str],
    pub(crate) outputs: &'static [&'static str],
    pub(crate) defaults: fn() -> Params,
    pub(crate) schema: Describe,
    pub(crate) signature: fn(&Params, &Inputs) -> Result<Signature>,
    pub(crate) expect: fn(&Params, &Inputs, &Scope) -> Result<Vec<Expected>>,
    pub(crate) confusions: &'static [Confusion],
    pub(crate) approximations: &'static [Approximation],
    /// For an operation without tensors.
    pub(crate) plain: Option<Plain>,
}

/// Gives the JSON Schema of a type.
pub(crate) type Describe = fn(&mut SchemaGenerator) -> Schema;

/// An optional feature that gives up accuracy.
#[derive(Debug)]
pub struct Approximation {
    pub name: &'static str,
    /// The parameters that turn it off, as JSON.
    pub(crate) off: &'static str,
}

impl Approximation {
    pub fn off(&self) -> Params {
        serde_json::from_str(self.off).expect("a literal JSON object")
    }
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
    /// What each axis counts. The last ones have no name where the shape is free.
    #[doc(hidden)]
    pub axes: &'static [&'static str],
    /// If the first axis packs sequences: the rows of each.
    #[doc(hidden)]
    pub sequences: Vec<Range<usize>>,
    /// Some elements are unspecified, and may hold anything.
    #[doc(hidden)]
    pub partly_free: bool,
}

/// What the reference is asked for.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Scope {
    pub precision: Precision,
    /// Compute at most this many tokens, spread over the call. Exact outputs are always whole.
    pub max_tokens: Option<usize>,
    /// A token that is computed in any case; with `max_tokens` 0, the only one.
    #[doc(hidden)]
    pub focus: Option<usize>,
    pub(crate) confusion: Option<&'static str>,
}

impl Operation {
    /// What a description starts from: these parameters, and no tensors.
    pub(crate) const fn with_settings<T: Default + Serialize + JsonSchema>() -> Self {
        Self {
            name: "",
            inputs: &[],
            outputs: &[],
            defaults: || to_params(&T::default()),
            schema: T::json_schema,
            signature: |params, _| Ok((params.clone(), Vec::new())),
            expect: |_, _, _| Ok(Vec::new()),
            confusions: &[],
            approximations: &[],
            plain: None,
        }
    }

    pub fn all() -> &'static [Self] {
        ALL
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
            let elements = output.elements.as_slice().expect("allocated in row-major order");
            let is_usable = |run: &[Element]| run.iter().all(|element| element.bound.is_finite());
            let usable = elements.par_chunks(1 << 16).all(is_usable);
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

    /// The names of all output tensors, optional ones included.
    pub fn output_names(&self) -> &'static [&'static str] {
        self.outputs
    }

    pub fn params_schema(&self, generator: &mut SchemaGenerator) -> Schema {
        (self.schema)(generator)
    }

    pub fn approximations(&self) -> &'static [Approximation] {
        self.approximations
    }

    pub fn confusions(&self) -> &'static [Confusion] {
        self.confusions
    }

    /// What a kernel with this confusion computes. `None` if it makes no difference to the call.
    pub fn expect_confused(
        &self,
        confusion: &Confusion,
        params: &Params,
        inputs: &Inputs,
        scope: &Scope,
    ) -> Option<Vec<Expected>> {
        let mut call = Misread { params: params.clone(), inputs: inputs.clone() };
        (confusion.misread)(&mut call)?;
        let shapes = |params, inputs| {
            Some(Vec::from_iter(
                self.outputs(params, inputs).ok()?.into_iter().map(|output| output.shape),
            ))
        };
        if shapes(&call.params, &call.inputs) != shapes(params, inputs) {
            return None;
        }
        // A misread call may be illegal, for instance by reaching NaN; it then explains nothing.
        self.expect(
            &call.params,
            &call.inputs,
            &Scope { confusion: Some(confusion.name), ..scope.clone() },
        )
        .ok()
    }

    /// Every parameter; null where there is no fixed default.
    pub fn defaults(&self) -> Params {
        (self.defaults)()
    }

    /// Validates a call.
    pub fn signature(&self, params: &Params, inputs: &Inputs) -> Result<Signature> {
        (self.signature)(params, inputs)
    }
}

impl Output {
    pub(crate) fn float(name: &'static str, dtype: DType, shape: &[usize]) -> Self {
        let axes = &["token", "head", "channel"][..shape.len().min(3)];
        let (shape, sequences) = (shape.to_vec(), Vec::new());
        let [exact, optional, in_place, partly_free] = [false; 4];
        Self { name, shape, dtype, exact, optional, in_place, axes, sequences, partly_free }
    }

    pub(crate) fn exact(name: &'static str, dtype: DType, shape: &[usize]) -> Self {
        Self { exact: true, axes: &[], ..Self::float(name, dtype, shape) }
    }

    /// Rows of i32 indices.
    pub(crate) fn indices(name: &'static str, shape: &[usize]) -> Self {
        Self::exact(name, DType::I32, shape).along(&["row", "column"][..shape.len()])
    }

    pub(crate) fn along(self, axes: &'static [&'static str]) -> Self {
        Self { axes, ..self }
    }

    pub(crate) fn optional(self) -> Self {
        Self { optional: true, ..self }
    }

    pub(crate) fn packing(self, sequences: impl Iterator<Item = Range<usize>>) -> Self {
        Self { sequences: sequences.collect(), ..self }
    }

    pub(crate) fn lse(shape: &[usize]) -> Self {
        Self::float("lse", DType::F32, shape).optional()
    }
}

impl Scope {
    /// The tokens to compute: the first, the last, and one from each stretch between them.
    pub(crate) fn tokens(&self, total: usize) -> Vec<usize> {
        let count =
            self.max_tokens.map_or(total, |most| if most == 1 { 2 } else { most }).min(total);
        let pick = |stretch: usize| {
            let (start, end) = (stretch * total / count, (stretch + 1) * total / count);
            match stretch {
                _ if stretch + 1 == count => total - 1,
                // An odd step walks through every position within a tile.
                _ => start + stretch * 37 % (end - start),
            }
        };
        let focus = self.focus.filter(|token| *token < total);
        (0..count)
            .map(pick)
            .chain(focus)
            .collect::<std::collections::BTreeSet<_>>()
            .into_iter()
            .collect()
    }
}

pub(crate) fn parse_params<T: DeserializeOwned>(params: &Params) -> Result<T> {
    typed::decode(Value::Object(params.clone()))
        .map_err(|cause| Error::new(format!("parameters: {cause}")))
}

/// A parameter without a default.
pub(crate) fn required<T>(name: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| Error::new(format!("parameter `{name}` is missing")))
}

/// A parameter that must lie in a range.
pub(crate) fn within<T: PartialOrd + Display>(
    name: &str,
    value: T,
    limits: RangeInclusive<T>,
) -> Result<T> {
    let (least, most) = (limits.start(), limits.end());
    require!(limits.contains(&value), "`{name}` is {value}; the limits are {least} and {most}");
    Ok(value)
}

pub(crate) fn to_params(params: &impl Serialize) -> Params {
    match serde_json::to_value(params) {
        Ok(Value::Object(params)) => params,
        _ => unreachable!("parameters are structs of plain values"),
    }
}

/// Refuses a call that would keep the reference busy for hours.
pub fn require_affordable(multiply_adds: f64) -> Result<()> {
    const LIMIT_LOG2: i32 = 42;
    if multiply_adds > 2_f64.powi(LIMIT_LOG2) {
        refuse!(
            "the call takes {multiply_adds:.1e} multiply-adds, past the limit of 2^{LIMIT_LOG2}"
        );
    }
    Ok(())
}
