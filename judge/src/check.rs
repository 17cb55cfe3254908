//! The library's entry: a call put together from the caller's own tensors.

use kernproof_reference::call::{Call, Views};
use kernproof_reference::probe::Kernel;
use kernproof_reference::{Expected, Inputs, Memory, Operation, Output, Scope};

use crate::array::{Arrays, tensors};
use crate::layout::{self, Exchanged, Packed};
use crate::{Array, Error, Evidence, Layout, Params, Precision, Result, Verdict, padding};

/// A sampled call computes at most this much, which takes about a second on one core.
const MOST_FLOP: f64 = 4e9;
const MOST_ELEMENTS: f64 = 2e6;
const LEAST_TOKENS: usize = 4;
/// Another layout is ruled out on this number of tokens.
const TRIAL_TOKENS: usize = 12;

/// One call of a kernel: what it was given, and what it returned.
#[derive(Clone, Debug)]
#[must_use]
pub struct Check<'a> {
    op: &'static Operation,
    params: Params,
    scope: Scope,
    layout: Option<Layout>,
    is_sampled: bool,
    is_from_model: bool,
    inputs: Arrays<'a>,
    outputs: Arrays<'a>,
}

/// What is done with a valid call, once the reference has computed it.
type Step<'s, T> = &'s mut dyn FnMut(&Evidence, Vec<Expected>, &Scope) -> Result<T>;

impl<'a> Check<'a> {
    /// A call of the operation of this name, with default parameters and no tensors yet.
    pub fn new(op: &str) -> Result<Self> {
        Ok(Self {
            op: Operation::named(op)?,
            params: Params::new(),
            scope: Scope::default(),
            layout: None,
            is_sampled: false,
            is_from_model: false,
            inputs: Arrays::new(),
            outputs: Arrays::new(),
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

    /// Says that the tensors have a batch axis, and in which order their axes come.
    pub fn layout(mut self, layout: Layout) -> Self {
        self.layout = Some(layout);
        self
    }

    /// Judges a large call on chosen tokens, so that it takes seconds. The verdict then says so.
    pub fn sampled(mut self) -> Self {
        self.is_sampled = true;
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

    /// Judges the outputs. An error means that the call itself is not valid, or that its tensors
    /// seem to be in another layout.
    pub fn judge(&self) -> Result<Verdict> {
        self.judge_calling(None)
    }

    /// Like `assert_eq!`, for a kernel's result.
    ///
    /// # Panics
    ///
    /// With the verdict if an output is wrong, and with the error if the call is not valid.
    #[track_caller]
    pub fn assert_conforms(&self) {
        match self.judge() {
            Ok(verdict) => assert!(verdict.is_ok(), "{} is wrong\n{verdict}", self.op.name()),
            Err(cause) => panic!("{} cannot be judged: {cause}", self.op.name()),
        }
    }
}

#[doc(hidden)]
impl Check<'_> {
    pub fn scope(mut self, scope: Scope) -> Self {
        self.scope = scope;
        self
    }

    /// A call from a running model: its layout is certain, and its mask may make rows of padding.
    pub fn in_model(mut self) -> Self {
        self.is_from_model = true;
        self
    }

    /// With a kernel, a failure is judged again under the arithmetic that probes find in it.
    pub fn judge_calling(&self, mut kernel: Option<&mut dyn Kernel>) -> Result<Verdict> {
        let own = self.pack(Exchanged::default()).and_then(|packed| {
            let verdict = self.compute(&packed, None, &mut |evidence, expected, scope| {
                let mut verdict = evidence.judge_and_diagnose(expected, scope)?;
                verdict.precision = scope.precision.clone();
                if let Some(kernel) = &mut kernel
                    && evidence.may_be_arithmetic(&verdict, scope)?
                {
                    verdict = measured(evidence, &packed.inputs, *kernel, verdict, scope)?;
                }
                Ok(with_extent(verdict, evidence, scope))
            });
            verdict.map(|verdict| self.with_own_index(verdict, &packed))
        });
        if self.is_from_model || own.as_ref().is_ok_and(Verdict::is_ok) {
            return own;
        }
        let hint = layout::missing(&self.inputs, self.layout);
        match (self.mix_up(&own), own, hint) {
            (Some(mix_up), ..) => Err(Error::new(mix_up)),
            (_, Err(cause), Some(hint)) => Err(Error::new(format!("{cause}; {hint}"))),
            (_, own, _) => own,
        }
    }

    /// Each output, with what the reference expects of it. Rows of padding are left out.
    pub fn expected(&self) -> Result<Vec<(Output, Expected)>> {
        self.compute(&self.pack(Exchanged::default())?, None, &mut |evidence, expected, _| {
            Ok(evidence.outputs.iter().cloned().zip(expected).collect())
        })
    }
}

impl Check<'_> {
    fn pack(&self, exchanged: Exchanged) -> Result<Packed<'_>> {
        Packed::new(self.op, [&self.inputs, &self.outputs], self.layout, exchanged)
    }

    fn evidence<'e>(&self, inputs: &'e Arrays, outputs: &'e Arrays) -> Result<Evidence<'e>> {
        let inputs = Inputs::from_tensors(tensors(inputs)?);
        Evidence::new(self.op, &self.params, inputs, tensors(outputs)?)
    }

    /// Runs the reference, on at most `limit` tokens, and then `step`.
    fn compute<T>(&self, packed: &Packed, limit: Option<usize>, step: Step<T>) -> Result<T> {
        let mut evidence = self.evidence(&packed.inputs, &packed.outputs)?;
        let tokens = evidence.outputs[0].shape.first().copied().unwrap_or(1);
        let affordable = self.is_sampled.then(|| affordable_tokens(&evidence, tokens));
        let limits = [limit, self.scope.max_tokens, affordable].into_iter().flatten();
        let mut scope = self.scope.clone();
        scope.max_tokens = limits.min().filter(|most| *most < tokens);
        let is_masked =
            packed.inputs.contains_key("mask") && (self.layout.is_some() || self.is_from_model);
        let refused = match evidence.expect_beside_padding(&mut scope, is_masked) {
            Ok(expected) => return step(&evidence, expected, &scope),
            Err(refused) => refused,
        };

        // The reference refuses NaN. It is only padding if no result depends on what takes its place.
        let main = self.op.input_names().iter().find_map(|name| evidence.inputs.get(name));
        let main = main.filter(|main| main.shape().len() > 1 && main.shape()[0] == tokens);
        let padding = main.map(padding::nan_tokens).unwrap_or_default();
        let [zeros, ones] =
            [0.0, 1.0].map(|x| padding::filled(&packed.inputs, &evidence.outputs, x));
        let (zeros, ones) = (zeros?, ones?);
        let mut evidence = self.evidence(&zeros, &packed.outputs)?;
        evidence.padding = padding;
        let expected = evidence.expect_beside_padding(&mut scope, is_masked)?;
        let mut other = self.evidence(&ones, &packed.outputs)?;
        other.padding = evidence.padding.clone();
        match evidence.padding.len() < tokens && padding::agree(&expected, &other.expect(&scope)?) {
            true => step(&evidence, expected, &scope),
            false => Err(refused),
        }
    }

    /// Describes another reading of the tensors' axes, if it fits them better than the stated one.
    fn mix_up(&self, own: &Result<Verdict>) -> Option<String> {
        let compare =
            |packed: &Packed, limit| {
                self.compute(packed, limit, &mut |evidence, expected, _| {
                    Ok(evidence.compare(&expected))
                })
            };
        let mut by_shape = None;
        for exchanged in Exchanged::candidates(self.op, &self.outputs) {
            let Ok(packed) = self.pack(exchanged) else { continue };
            let Ok(trial) = compare(&packed, Some(TRIAL_TOKENS)) else { continue };
            let description = exchanged.describe(self.layout);
            if trial.is_ok() && compare(&packed, None).is_ok_and(|verdict| verdict.is_ok()) {
                return Some(format!("{description}. Read that way, the result is right."));
            }
            if trial.outputs.len() == self.outputs.len() && !self.outputs.is_empty() {
                by_shape.get_or_insert(description);
            }
        }
        let misfit = match own {
            Ok(own) if own.outputs.len() == self.outputs.len() => return None,
            Ok(own) => own.findings.first()?.clone(),
            // A refusal of the values, such as of NaN, says nothing of the layout.
            Err(_) => match self.pack(Exchanged::default()) {
                Ok(packed) => self.evidence(&packed.inputs, &packed.outputs).err()?.to_string(),
                Err(cause) => cause.to_string(),
            },
        };
        Some(format!("{misfit}; {}", by_shape?))
    }

    /// A batch is judged as one run of tokens, so the worst element has another index for the caller.
    fn with_own_index(&self, mut verdict: Verdict, packed: &Packed) -> Verdict {
        let failed = verdict.outputs.iter().find(|measure| measure.fails());
        let note = failed.and_then(|failed| {
            let index = self.layout?.index(&failed.worst.as_ref()?.index, packed.length?)?;
            Some(format!("in your layout, the worst element is {}{index:?}", failed.name))
        });
        verdict.notes.splice(..0, note);
        verdict
    }
}

/// The number of tokens that a sampled call is judged on.
fn affordable_tokens(evidence: &Evidence, tokens: usize) -> usize {
    let Evidence { op, params, inputs, outputs, .. } = evidence;
    // The reference also computes what a mask hides, so the work is that without one.
    let names = op.input_names().iter().filter(|name| **name != "mask");
    let unmasked = Inputs::from_tensors(names.filter_map(|name| Some((*name, inputs.get(name)?))));
    let flop = op.work(params, &unmasked).map_or(0.0, |work| work.flop);
    let elements: usize = outputs.iter().map(|one| one.shape.iter().product::<usize>()).sum();
    let share = (MOST_FLOP / flop).min(MOST_ELEMENTS / elements as f64).min(1.0);
    ((tokens as f64 * share) as usize).max(LEAST_TOKENS)
}

/// The verdict under the arithmetic that probes find in the kernel.
fn measured(
    evidence: &Evidence,
    inputs: &Arrays,
    kernel: &mut dyn Kernel,
    verdict: Verdict,
    scope: &Scope,
) -> Result<Verdict> {
    let mut memory = Memory::default();
    let mut views = Views::new();
    for (name, tensor) in tensors(inputs)? {
        let view = memory.add_bytes(tensor.dtype(), tensor.shape(), &tensor.to_bytes())?;
        views.insert(name.to_owned(), view);
    }
    let mut call = Call::new(evidence.op.name(), &evidence.params, views, &memory)?;
    call.allocate_outputs(&mut memory)?;
    let mut probed = evidence.probe_on(&call, &memory, kernel, &verdict, scope)?;
    let mut verdict = probed.verdict.take().unwrap_or(verdict);
    if !verdict.is_ok() {
        probed.explain(&mut verdict, &probed.precision);
    }
    Ok(Verdict { precision: probed.precision, ..verdict })
}

/// Notes what was left out.
fn with_extent(mut verdict: Verdict, evidence: &Evidence, scope: &Scope) -> Verdict {
    let main = verdict.outputs.first().filter(|main| main.name == evidence.outputs[0].name);
    let shape = &evidence.outputs[0].shape;
    let judged = main.map(|main| main.elements / padding::token_size(shape));
    verdict.judged_tokens = scope.max_tokens.and(judged).filter(|judged| *judged < shape[0]);
    let count = evidence.padding.len();
    verdict.notes.extend((count > 0).then(|| format!("{count} rows of padding were not judged")));
    verdict
}
