//! One step of a case, on which many kernels are tried against one reference.

use std::borrow::Cow;
use std::cell::{Cell, OnceCell};

use anyhow::{Context, Result, ensure};
use kernproof_cases::{Case, Instance};
use kernproof_gpu::Backend;
use kernproof_judge::{Evidence, KernelResult};
use kernproof_reference::call::Call;
use kernproof_reference::{DType, Expected, Memory, Params, Scope};

use crate::catalog::{How, Mutant};
use crate::cpu::Cpu;
use crate::switch;

/// The mutants of this class declare f32 partials and intermediates, as `cpu` does.
const DECLARED: &str = "declared";

pub struct Step<'a> {
    pub call: &'a Call,
    pub before: &'a Memory,
    /// What the kernel without any edit leaves.
    pub baseline: KernelResult,
    /// A copy of `before` for kernels to write to.
    work: &'a mut Memory,
    reached: Vec<bool>,
    scope: Scope,
    expected: OnceCell<Vec<Expected>>,
    baseline_passes: Cell<bool>,
}

pub enum Attempt {
    /// The kernel's change is in nothing that this call uses.
    Unreached,
    /// Bit for bit the baseline's result.
    Same,
    Crashed,
    Left(KernelResult),
    Answered(Params),
}

/// Visits each step. A later one starts from what the kernel without edits left.
pub fn walk(
    case: &Case,
    instance: Instance,
    mut visit: impl FnMut(&mut Step) -> Result<()>,
) -> Result<()> {
    let Instance { mut memory, calls } = instance;
    let mut work = Memory::default();
    for buffer in memory.buffers() {
        work.push(buffer.try_clone()?);
    }
    for call in &calls {
        let (ran, reached) = switch::reached_by(|| {
            if call.outputs.is_empty() { Ok(()) } else { Cpu.run(call, &mut work) }
        });
        ran.with_context(|| case.id.clone())?;
        let baseline = changes(&memory, &mut work)?;
        let scope = case.scope();
        let (expected, baseline_passes) = Default::default();
        let mut step = Step {
            call,
            before: &memory,
            baseline,
            work: &mut work,
            reached,
            scope,
            expected,
            baseline_passes,
        };
        visit(&mut step).with_context(|| case.id.clone())?;
        for (at, buffer) in step.baseline.buffers {
            work.buffers_mut()[at] = buffer.try_clone()?;
            memory.buffers_mut()[at] = buffer;
        }
    }
    Ok(())
}

/// Takes the written buffers out of `work`, and makes it a copy of `before` again.
fn changes(before: &Memory, work: &mut Memory) -> Result<KernelResult> {
    let mut after = KernelResult::default();
    for (at, (old, new)) in before.buffers().iter().zip(work.buffers_mut()).enumerate() {
        if new.take_written() {
            after.buffers.insert(at, std::mem::replace(new, old.try_clone()?));
        }
    }
    Ok(after)
}

impl Step<'_> {
    pub fn expected(&self) -> Result<&[Expected]> {
        if self.expected.get().is_none() {
            let _ = self.expected.set(self.call.expect(self.before, &self.scope)?);
        }
        Ok(self.expected.get().map_or(&[], Vec::as_slice))
    }

    pub fn attempt(&mut self, mutant: &Mutant) -> Result<Attempt> {
        let call = self.call;
        if mutant.op != call.op
            || matches!(mutant.how, How::Switch(switch) if !self.reached[switch])
        {
            return Ok(Attempt::Unreached);
        }
        let (outcome, after) = self.leave(|work| mutant.run(call, work))?;
        Ok(match outcome {
            Ok(None) => Attempt::Unreached,
            Ok(Some(Ok(Some(answer)))) => Attempt::Answered(answer),
            Ok(Some(Ok(None))) if after.has_same_bits(&self.baseline) => Attempt::Same,
            Ok(Some(Ok(None))) => Attempt::Left(after),
            _ => Attempt::Crashed,
        })
    }

    /// Whether the case gives one request NaN, and the mutant lets that spoil another.
    pub fn leaks_nan(&self, case: &Case, mutant: &Mutant) -> Result<bool> {
        let call = self.call;
        let spoiled = || case.nan_request(call, self.before);
        let Some((before, mut work)) = spoiled()?.zip(spoiled()?) else { return Ok(false) };
        work.memory.buffers_mut().iter_mut().for_each(|buffer| _ = buffer.take_written());
        match mutant.run(call, &mut work.memory) {
            Ok(None) => return Ok(false),
            Ok(Some(Ok(_))) => {}
            _ => return Ok(true),
        }
        let mut after = changes(&before.memory, &mut work.memory)?;
        after.copy_tokens(call, &self.baseline.outputs(call, self.before)?, before.request.tokens);
        Ok(!Evidence::in_memory(call, &before.memory, &after)?.judge(self.expected()?).is_ok())
    }

    /// What `write` leaves in a copy of the memory.
    pub fn leave<T>(&mut self, write: impl FnOnce(&mut Memory) -> T) -> Result<(T, KernelResult)> {
        Ok((write(self.work), changes(self.before, self.work)?))
    }

    pub fn evidence<'a>(&'a self, after: &'a KernelResult) -> Result<Evidence<'a>> {
        Ok(Evidence::in_memory(self.call, self.before, after)?)
    }

    /// The case's scope, with what the mutant declares.
    pub fn scope_of(&self, mutant: &Mutant) -> Scope {
        let mut scope = self.scope.clone();
        let precision = &mut scope.precision;
        match mutant.class.as_str() {
            DECLARED => {
                (precision.partials, precision.intermediates) = (Some(DType::F32), Some(DType::F32))
            }
            "int8_activations" => precision.int8_activations = true,
            "unrounded_offsets" => {
                (precision.int8_activations, precision.unrounded_offsets) = (true, true)
            }
            "state_in_bf16" => precision.state = Some(DType::BF16),
            "steps_in_bf16" => precision.dt = Some(DType::BF16),
            "integer_scales" => precision.integer_scales = true,
            _ => {}
        }
        scope
    }

    /// What is expected under the mutant's own declaration.
    pub fn expected_of(&self, mutant: &Mutant) -> Result<Cow<'_, [Expected]>> {
        let scope = self.scope_of(mutant);
        Ok(match scope.precision == self.scope.precision {
            true => self.expected()?.into(),
            false => self.call.expect(self.before, &scope)?.into(),
        })
    }

    /// What the suite says is wrong. A failure of the baseline is an error, since it would pass for a catch.
    pub fn findings(&self, mutant: &Mutant, attempt: &Attempt) -> Result<Vec<String>> {
        match attempt {
            Attempt::Unreached | Attempt::Same => Ok(Vec::new()),
            Attempt::Crashed => Ok(vec!["it crashes".into()]),
            Attempt::Answered(answer) => {
                Ok(self.call.operation()?.faults_of_answer(&self.call.params, answer))
            }
            Attempt::Left(after) => match self.expected_of(mutant)? {
                Cow::Borrowed(usual) => {
                    self.judge(usual, after, !self.baseline_passes.replace(true))
                }
                Cow::Owned(declared) => self.judge(&declared, after, true),
            },
        }
    }

    fn judge(
        &self,
        expected: &[Expected],
        after: &KernelResult,
        checks_baseline: bool,
    ) -> Result<Vec<String>> {
        if checks_baseline {
            let findings = self.evidence(&self.baseline)?.judge(expected).findings;
            ensure!(findings.is_empty(), "the kernel without edits fails: {}", findings.join("; "));
        }
        Ok(self.evidence(after)?.judge(expected).findings)
    }
}
