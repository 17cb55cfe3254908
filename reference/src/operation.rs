//! An operation as a value, which callers pick by name.

use rayon::prelude::*;
use schemars::{JsonSchema, Schema, SchemaGenerator};

use crate::bind::Binder;
use crate::call::Call;
use crate::error::require;
use crate::ops::ALL;
use crate::params::to_params;
use crate::planners::{ErasedPlanner, Planner};
use crate::probe::{Kernel, Measured, Probe, Rig};
use crate::{
    Addition, Approximation, Confusion, DType, Element, Expected, Inputs, Memory, Op, Output,
    Params, Precision, Result, Scope, Work, directed, tight, typed,
};

/// The parameters with defaults filled in, and the outputs.
type Signature = (Params, Vec<Output>);

/// Gives the JSON Schema of a type.
pub(crate) type Describe = fn(&mut SchemaGenerator) -> Schema;

/// An operation: its parameters, tensors, validation, maths and budget.
///
/// ```
/// use kernproof_reference::Operation;
///
/// assert!(Operation::named("attention")?.has_tensors());
///
/// let refusal = Operation::named("atention").unwrap_err();
/// assert_eq!(refusal.to_string(), "unknown operation `atention`; did you mean `attention`?");
/// # Ok::<(), kernproof_reference::Error>(())
/// ```
#[derive(Debug)]
pub struct Operation {
    name: &'static str,
    inputs: &'static [&'static str],
    outputs: &'static [&'static str],
    confusions: &'static [Confusion],
    approximations: &'static [Approximation],
    additions: &'static [Addition],
    probe: Option<Probe>,
    is_exact_when_tight: bool,
    measures_intermediates: bool,
    defaults: fn() -> Params,
    schema: Describe,
    signature: fn(&Params, &Inputs) -> Result<Signature>,
    expect: fn(&Params, &Inputs, &Scope) -> Result<Vec<Expected>>,
    work: fn(&Params, &Inputs) -> Result<Work>,
    /// Present if the operation has no tensors.
    pub(crate) planner: Option<ErasedPlanner>,
}

impl Operation {
    pub(crate) const fn of<O: Op>() -> Self {
        Self {
            name: O::NAME,
            inputs: O::INPUTS,
            outputs: O::OUTPUTS,
            confusions: O::CONFUSIONS,
            approximations: O::APPROXIMATIONS,
            additions: O::ADDITIONS,
            probe: O::PROBE,
            is_exact_when_tight: O::IS_EXACT_WHEN_TIGHT,
            measures_intermediates: O::MEASURES_INTERMEDIATES,
            defaults: || to_params(&O::Params::default()),
            schema: O::Params::json_schema,
            signature: |params, inputs| {
                let problem = O::problem(params, inputs)?;
                Ok((to_params(&O::params(&problem)), O::outputs(&problem)))
            },
            expect: |params, inputs, scope| O::expect(&O::problem(params, inputs)?, scope),
            work: |params, inputs| Ok(O::work(&O::problem(params, inputs)?)),
            planner: None,
        }
    }

    pub(crate) const fn planner<P: Planner>() -> Self {
        Self {
            name: P::NAME,
            inputs: &[],
            outputs: &[],
            confusions: &[],
            approximations: &[],
            additions: &[],
            probe: None,
            is_exact_when_tight: false,
            measures_intermediates: false,
            defaults: || to_params(&P::default()),
            schema: P::json_schema,
            signature: |params, inputs| {
                Binder::new(inputs, &[])?;
                // A planner's refusal is a result to be judged, so no value is checked here.
                let mut filled = to_params(&P::default());
                filled.extend(params.clone());
                Ok((filled, Vec::new()))
            },
            expect: |_, _, _| Ok(Vec::new()),
            work: |_, _| Ok(Work::MEMORY_ONLY),
            planner: Some(ErasedPlanner::of::<P>()),
        }
    }

    /// Every operation.
    pub fn all() -> &'static [Self] {
        ALL
    }

    /// The operation of this name. The error for an unknown name suggests the nearest one.
    pub fn named(name: &str) -> Result<&'static Self> {
        let found = ALL.iter().find(|operation| operation.name == name);
        found.ok_or_else(|| typed::unknown("operation", name, ALL.iter().map(Self::name)))
    }

    /// The name in case ids, files and adapters.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Whether it works on tensors, so that [`Self::expect`] computes it. Otherwise it is a planner,
    /// and [`Self::answer`] does.
    pub fn has_tensors(&self) -> bool {
        self.planner.is_none()
    }

    /// The opposite of [`Self::has_tensors`].
    #[deprecated(note = "use `!has_tensors()`")]
    pub fn is_plain(&self) -> bool {
        !self.has_tensors()
    }

    /// Validates a call and describes its outputs.
    pub fn outputs(&self, params: &Params, inputs: &Inputs) -> Result<Vec<Output>> {
        Ok(self.signature(params, inputs)?.1)
    }

    /// Computes every output with its budget, in the order of [`Self::outputs`].
    pub fn expect(&self, params: &Params, inputs: &Inputs, scope: &Scope) -> Result<Vec<Expected>> {
        scope.precision.validate()?;
        let mut expected = (self.expect)(params, inputs, scope)?;
        if scope.is_tight {
            // An optional output, such as an LSE, is not exact even on a tight case.
            let precision = scope.precision.on_exact_inputs(inputs);
            let tight = (self.expect)(params, inputs, &Scope { precision, ..scope.clone() })?;
            let all = expected.iter_mut().zip(tight).zip(self.outputs(params, inputs)?);
            all.filter(|(_, output)| !output.optional).for_each(|((own, tight), _)| *own = tight);
        }
        self.finish(expected, params, inputs, scope)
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

    pub fn additions(&self) -> &'static [Addition] {
        self.additions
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
        scope.precision.validate().ok()?;
        confusion.expect(self, params, inputs, scope)
    }

    /// Adds the terms that are the same for every operation.
    pub(crate) fn finish(
        &self,
        mut expected: Vec<Expected>,
        params: &Params,
        inputs: &Inputs,
        scope: &Scope,
    ) -> Result<Vec<Expected>> {
        let is_exact = scope.is_tight && self.is_exact_when_tight;
        if is_exact || scope.precision.round_toward_zero || scope.precision.flush_subnormals {
            for (expected, output) in expected.iter_mut().zip(self.outputs(params, inputs)?) {
                directed::widen(expected, output.dtype, &scope.precision);
                if is_exact && !output.optional {
                    tight::limit(expected);
                }
            }
        }
        require_finite_budgets(expected)
    }

    /// Whether [`Self::probe`] measures anything.
    pub fn has_probes(&self) -> bool {
        self.probe.is_some()
    }

    /// The precision that a kernel is held to until the probes have shown a coarser one.
    pub fn precision_before_probes(&self) -> Precision {
        let intermediates = self.measures_intermediates.then_some(DType::F32);
        Precision { intermediates, ..Precision::default() }
    }

    /// Measures the arithmetic of a kernel that has just made `call` on `memory`. `focus` is the
    /// index of an output element on the path that is to be probed, or empty.
    pub fn probe(
        &self,
        call: &Call,
        memory: &Memory,
        focus: &[usize],
        kernel: &mut dyn Kernel,
    ) -> Result<Measured> {
        let Some(probe) = self.probe else { return Ok(Measured::default()) };
        let mut rig = Rig::new(call, memory, focus, kernel)?;
        probe(&mut rig)?;
        Ok(rig.measured)
    }

    /// Every parameter; null where there is no fixed default.
    pub fn defaults(&self) -> Params {
        (self.defaults)()
    }

    /// Validates a call.
    pub fn signature(&self, params: &Params, inputs: &Inputs) -> Result<Signature> {
        (self.signature)(params, inputs)
    }

    /// The least that any kernel has to do for a call.
    pub fn work(&self, params: &Params, inputs: &Inputs) -> Result<Work> {
        (self.work)(params, inputs)
    }
}

/// An infinite budget would pass anything.
fn require_finite_budgets(outputs: Vec<Expected>) -> Result<Vec<Expected>> {
    for output in &outputs {
        let elements = output.elements.as_slice().expect("allocated in row-major order");
        let is_usable = |part: &[Element]| part.iter().all(|element| element.bound.is_finite());
        let usable = elements.par_chunks(1 << 16).all(is_usable);
        require!(usable, "the inputs are so large that `{}` overflows f32", output.name);
    }
    Ok(outputs)
}
