//! A finished call, and the rules that it is held to. `docs/verdict.md` states them.

use kernproof_reference::call::Call;
use kernproof_reference::{
    Expected, Inputs, Memory, Operation, Output, Params, Result, Returned, Scope, Tensor, typed,
};

use crate::memory::{self, KernelResult, Surroundings};
use crate::padding::Padding;
use crate::{Verdict, diagnosis, measure, rule, sensitivity};

/// What a kernel was given, and what it returned.
pub struct Evidence<'a> {
    pub op: &'static Operation,
    /// Every parameter, with defaults filled in.
    pub params: Params,
    pub inputs: Inputs<'a>,
    /// The outputs that the call should have.
    pub outputs: Vec<Output>,
    /// The outputs that the kernel returned, whatever their shapes and types.
    pub returned: Returned<'a>,
    /// The memory around the tensors, if the caller can see it.
    surroundings: Option<Surroundings<'a>>,
    pub(crate) padding: Padding,
}

impl<'a> Evidence<'a> {
    /// A call of which only the tensors are known.
    pub fn new(
        op: &'static Operation,
        params: &Params,
        inputs: Inputs<'a>,
        returned: Returned<'a>,
    ) -> Result<Self> {
        if !op.has_tensors() {
            let judged = Operation::all().iter().filter(|op| op.has_tensors()).map(Operation::name);
            return Err(typed::unknown("operation with tensors", op.name(), judged));
        }
        let (params, outputs) = op.signature(params, &inputs)?;
        let names = || outputs.iter().map(|output| output.name);
        if let Some(name) = returned.keys().find(|name| names().all(|known| known != **name)) {
            return Err(typed::unknown("output tensor", name, names()));
        }
        Ok(Self {
            op,
            params,
            inputs,
            outputs,
            returned,
            surroundings: None,
            padding: Padding::new(),
        })
    }

    /// A call on whole buffers, so that a write outside the outputs is seen too.
    pub fn in_memory(call: &'a Call, before: &'a Memory, after: &'a KernelResult) -> Result<Self> {
        let returned = after.outputs(call, before)?;
        let evidence = Self::new(call.operation()?, &call.params, call.inputs(before)?, returned)?;
        Ok(Self { surroundings: Some(Surroundings { call, before, after }), ..evidence })
    }

    /// The call and the memory that it was given, if they are known.
    pub(crate) fn call_in_memory(&self) -> Option<(&'a Call, &'a Memory)> {
        self.surroundings.as_ref().map(|all| (all.call, all.before))
    }

    /// What the reference expects of this call.
    pub fn expect(&self, scope: &Scope) -> Result<Vec<Expected>> {
        Ok(self.without_padding(self.op.expect(&self.params, &self.inputs, scope)?))
    }

    /// The verdict, with a diagnosis if the call is wrong. `expected` is what `scope` gave.
    pub fn judge_and_diagnose(&self, expected: Vec<Expected>, scope: &Scope) -> Result<Verdict> {
        let mut verdict = self.judge(&expected);
        verdict.diagnosis = diagnosis::diagnose(self, &verdict, expected, scope);
        if let Some(main) = verdict.outputs.first_mut().filter(|main| !main.fails()) {
            main.is_loose_by_declaration = sensitivity::is_loose_by_declaration(self, main, scope)?;
        }
        Ok(verdict)
    }

    /// The verdict under every rule, without a diagnosis.
    pub fn judge(&self, expected: &[Expected]) -> Verdict {
        let mut verdict = self.compare(expected);
        for (output, expected) in self.outputs.iter().zip(expected) {
            let measure = verdict.outputs.iter().find(|measure| measure.name == output.name);
            if measure.is_some_and(|measure| !measure.fails()) {
                let got = self.returned[output.name];
                let padding = self.padding_of(output);
                verdict.findings.extend(measure::nan_outside_scope(output, expected, got, padding));
            }
        }
        verdict.findings.extend(self.stray_writes(expected));
        verdict
    }

    /// The part of the verdict that concerns the expected elements.
    pub fn compare(&self, expected: &[Expected]) -> Verdict {
        let mut verdict = Verdict::default();
        let mut fitting = Returned::new();
        for output in &self.outputs {
            match self.returned.get(output.name) {
                None if output.optional => {}
                None => verdict.findings.push(format!("`{}` is missing", output.name)),
                Some(got) => match rule::misfit(output, got.view) {
                    Some(misfit) => verdict.findings.push(misfit),
                    None => drop(fitting.insert(output.name, *got)),
                },
            }
        }
        for (output, expected) in self.outputs.iter().zip(expected) {
            if fitting.contains_key(output.name) {
                let measure = measure::measure(self.op.name(), output, expected, &fitting);
                verdict.findings.extend(measure.finding());
                verdict.outputs.push(measure);
            }
        }
        verdict
    }

    /// The part of the verdict that concerns memory which the call must leave alone.
    pub fn stray_writes(&self, expected: &[Expected]) -> Vec<String> {
        if let Some(surroundings) = &self.surroundings {
            return surroundings.stray_writes(&self.outputs, expected);
        }
        let in_place = self.outputs.iter().zip(expected).filter(|(output, _)| output.in_place);
        let check = |(output, expected): (&Output, &Expected)| {
            let (before, after) = (self.inputs.get(output.name)?, self.fitting(output)?);
            memory::unaddressed_changes(expected, before, after)
        };
        in_place.filter_map(check).collect()
    }

    /// An output, if the kernel returned it in a shape and type that can be judged.
    pub fn fitting(&self, output: &Output) -> Option<Tensor<'a>> {
        let got = *self.returned.get(output.name)?;
        rule::misfit(output, got.view).is_none().then_some(got)
    }
}
