//! Takes one case through a back end, step by step, to its verdict.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::time::Instant;

use anyhow::{Context, Result};
use kernproof_cases::{Case, Instance};
use kernproof_golden::Golden;
use kernproof_judge::{Cause, Evidence, KernelResult, Verdict};
use kernproof_reference::call::Call;
use kernproof_reference::{Memory, Params, Scope};

use crate::neighbours::{NanOutcome, Passed};
use crate::probing::{self, Prober};
use crate::repeat::{Repeated, repeat};
use crate::report::{Record, Status};
use crate::worker::{Done, Outcome, Worker};

pub const INTERMITTENT: &str = "intermittent";
pub const STATE_BETWEEN_CALLS: &str = "state-between-calls";
/// How often a case must fail with a tag and pass without it, the first time that the tag is blamed.
const FIRST_ROUNDS: usize = 3;

pub struct CaseRunner {
    pub worker: Worker,
    pub seed: u64,
    /// How often each call with tensors is made.
    pub repeat: u16,
    /// Each case's first request is also run alone.
    pub checks_batch_invariance: bool,
    pub prober: Prober,
    /// The operations and tags that have been shown to fail together.
    blamed_tags: HashSet<(&'static str, String)>,
    /// The goldens by operation and id. Those of an operation are parsed when its first case runs.
    goldens: HashMap<&'static str, HashMap<String, Golden>>,
}

/// One call of a case.
struct Step<'a> {
    case: &'a Case,
    call: &'a Call,
    memory: &'a Memory,
    /// What the reference gave for this call when the goldens were made.
    golden: Option<&'a Golden>,
    is_last: bool,
    is_only: bool,
}

impl CaseRunner {
    pub fn new(worker: Worker, seed: u64) -> Self {
        Self {
            worker,
            seed,
            repeat: 1,
            checks_batch_invariance: false,
            prober: Prober::default(),
            blamed_tags: HashSet::new(),
            goldens: HashMap::new(),
        }
    }

    /// Runs a case. A failure without a known cause is run again in other ways, to find one.
    pub fn run(&mut self, case: &Case) -> Result<Record> {
        let start = Instant::now();
        let (mut record, _) = self.attempt(case, false)?;
        self.explain(case, &mut record)?;
        Ok(Record { seconds: start.elapsed().as_secs_f64(), ..record })
    }

    /// Looks for the cause of a failure among the case's tags and its variants.
    pub fn explain(&mut self, case: &Case, record: &mut Record) -> Result<()> {
        if matches!(record.status, Status::Wrong | Status::Crash)
            && record.diagnosis.causes.iter().all(Cause::is_general)
        {
            let tag = self.blame_tag(case)?;
            record.diagnosis.causes.splice(..0, tag);
        }
        if record.status.is_failure()
            && !record.varies
            && !record.diagnosis.causes.contains(&intermittent())
            && !record.is_arithmetic()
            && record.steps_run > 1
            && self.each_variant_passes_alone(case)?
        {
            let explanation = "each call is right in a fresh process, so the kernel keeps something from an earlier one";
            record.diagnosis.causes = vec![Cause::new(STATE_BETWEEN_CALLS, explanation)];
        }
        Ok(())
    }

    pub fn passes(&mut self, case: &Case) -> Result<bool> {
        Ok(self.attempt(case, false)?.0.status == Status::Pass)
    }

    /// A record that says what is run, and where.
    pub fn blank(&self, case: &Case) -> Record {
        Record {
            backend: Some(self.worker.name.to_string()),
            device: Some(self.worker.device.clone()),
            hardware: self.worker.hardware.clone(),
            libraries: self.worker.adapter.iter().flat_map(|own| own.libraries.clone()).collect(),
            seed: Some(self.seed),
            judged_tokens: case.judged_tokens(),
            tags: case.tags(),
            sweep: case.is_swept,
            precision_source: self.prober.source,
            ..Record::new(&case.id, case.op)
        }
    }

    /// Runs a case once. It also returns the memory before the last step that ran, unless the case
    /// was refused.
    pub fn attempt(&mut self, listed: &Case, time: bool) -> Result<(Record, Option<Instance>)> {
        let fixed = self.worker.declarations.fixed(listed);
        let case = &listed.with_params(&fixed);
        let mut record = Record { fixed, ..self.blank(case) };
        let refused = |record, reason| {
            Ok((Record { status: Status::Unsupported, reason: Some(reason), ..record }, None))
        };
        if let Some(reason) = self.worker.declarations.refusal(case)? {
            return refused(record, reason);
        }
        let mut instance = match case.build(self.seed) {
            Err(cause) if !record.fixed.is_empty() && listed.build(self.seed).is_ok() => {
                let reason = format!("with the `fixed` parameters, {}", cause.root_cause());
                return refused(record, reason);
            }
            Err(cause) if case.is_swept => return Ok((record.illegal(&cause), None)),
            built => built?,
        };
        if let Some(reason) =
            instance.calls.iter().find_map(|call| self.worker.declarations.conflict(call))
        {
            return refused(record, reason);
        }
        match self.run_steps(case, &mut instance, time, &mut record) {
            // Some values are refused only when the reference meets them.
            Err(cause)
                if case.is_swept && cause.root_cause().is::<kernproof_reference::Error>() =>
            {
                Ok((record.illegal(&cause), None))
            }
            ran => ran.map(|()| (record, Some(instance))),
        }
    }

    /// A later step is judged on what the kernel itself left, so errors do not pile up.
    fn run_steps(
        &mut self,
        case: &Case,
        instance: &mut Instance,
        time: bool,
        record: &mut Record,
    ) -> Result<()> {
        let golden = self.golden(case)?;
        if let Some(golden) = &golden {
            golden.check_inputs(instance).with_context(|| distrust(case))?;
        }
        let Instance { memory, calls } = instance;
        for (number, call) in calls.iter().enumerate() {
            let golden = golden.as_ref().filter(|_| number == 0);
            let is_last = number + 1 == calls.len();
            let step = Step { case, call, memory, golden, is_last, is_only: calls.len() == 1 };
            let mut left = None;
            match self.worker.call(call, memory, time)? {
                Outcome::Stopped(status, reason) => record.stop(status, reason),
                Outcome::Done(done) if !call.operation()?.has_tensors() => {
                    self.judge_answer(&step, done.result, record)?;
                }
                Outcome::Done(done) => left = self.judge_tensors(&step, *done, record)?,
            }
            record.steps_run += 1;
            record.log += &self.worker.take_log();
            if record.status != Status::Pass {
                record.failed_step = (calls.len() > 1).then(|| call.op.clone());
                break;
            }
            if let Some(left) = left.filter(|_| number + 1 < calls.len()) {
                left.apply_to(call, memory)?;
            }
        }
        Ok(())
    }

    /// Returns what the kernel left, unless a repeat of the call stopped it.
    fn judge_tensors(
        &mut self,
        step: &Step,
        done: Done,
        record: &mut Record,
    ) -> Result<Option<KernelResult>> {
        let Step { case, call, memory, golden, .. } = *step;
        let mut scope = case.scope();
        scope.precision = self.prober.first_precision(call.operation()?, done.precision);
        let expected = call.expect(memory, &scope).with_context(|| format!("case {}", case.id))?;
        if let Some(golden) = golden {
            golden.check_values(&expected).with_context(|| distrust(case))?;
        }
        let Repeated { outcome, varies, race } =
            repeat(&mut self.worker, call, memory, &expected, done.after, self.repeat)?;
        record.varies |= varies;
        record.not_tested.extend(done.not_tested);
        record.ms = done.ms.map(|ms| ms + record.ms.unwrap_or(0.0));
        match &outcome {
            Ok(after) => {
                let evidence = Evidence::in_memory(call, memory, after)?;
                record.note_outputs_not_returned(&evidence);
                let mut verdict = evidence.judge_and_diagnose(expected, &scope)?;
                self.measure(step, &evidence, &mut verdict, &mut scope, record)?;
                record.add_step(verdict, &scope.precision);
                if record.status == Status::Pass && step.is_only {
                    let passed = Passed { call, memory, after, scope: &scope };
                    self.check_neighbours(case, &passed, record)?;
                }
            }
            Err((status, reason)) => record.stop(*status, reason.clone()),
        }
        record.diagnosis.causes.splice(..0, race);
        Ok(outcome.ok())
    }

    /// Looks at what the requests of a batch do to each other.
    fn check_neighbours(
        &mut self,
        case: &Case,
        passed: &Passed,
        record: &mut Record,
    ) -> Result<()> {
        if self.checks_batch_invariance {
            record.batch_invariant =
                passed.is_batch_invariant(case, self.seed, &mut self.worker)?;
        }
        let nan = case.nan_request(passed.call, passed.memory);
        let Some(nan) = nan.with_context(|| format!("case {}", case.id))? else { return Ok(()) };
        match passed.with_nan(&nan, &mut self.worker)? {
            NanOutcome::Contained => {}
            NanOutcome::Rejected => {
                record.stop(Status::Unsupported, "it rejects a batch that holds NaN".into());
            }
            NanOutcome::Failed(status, reason) => record.stop(status, reason),
        }
        Ok(())
    }

    /// Probes the kernel's arithmetic where that may explain a failure, or the report needs it. If
    /// the precision is to be measured, the verdict and the scope become those of that arithmetic.
    fn measure(
        &mut self,
        step: &Step,
        evidence: &Evidence,
        verdict: &mut Verdict,
        scope: &mut Scope,
        record: &mut Record,
    ) -> Result<()> {
        let is_wanted = match verdict.is_ok() {
            // Probes between two steps could hide state that the kernel wrongly keeps.
            true => step.is_last && self.prober.wants(step.call, step.memory, evidence, scope)?,
            false => self.prober.is_eager || evidence.may_be_arithmetic(verdict, scope)?,
        };
        if !is_wanted {
            return Ok(());
        }
        record.log += &self.worker.take_log();
        let mut probed = probing::probe(&mut self.worker, evidence, verdict, scope)?;
        record.note_measured(&probed.measured, &scope.precision);
        if let Some(measured) = probed.verdict.take_if(|_| !self.prober.source.is_declared()) {
            *verdict = measured;
            scope.precision = probed.precision.clone();
        }
        if !verdict.is_ok() {
            probed.explain(verdict, &scope.precision);
        }
        Ok(())
    }

    /// Judges the result of a call without tensors.
    fn judge_answer(
        &mut self,
        step: &Step,
        answer: Option<Params>,
        record: &mut Record,
    ) -> Result<()> {
        if let Some(golden) = step.golden {
            golden.check_answer(step.call).with_context(|| distrust(step.case))?;
        }
        record.own_planner = self.worker.leaves_to_planner(step.call);
        let findings = faults_of_answer(&mut self.worker, step.call, answer)?;
        if !findings.is_empty() {
            record.stop(Status::Wrong, findings.join("\n"));
        }
        Ok(())
    }

    fn golden(&mut self, case: &Case) -> Result<Option<Golden>> {
        if !case.is_built_in() || self.seed != kernproof_golden::SEED {
            return Ok(None);
        }
        let of_op = match self.goldens.entry(case.op) {
            Entry::Occupied(parsed) => parsed.into_mut(),
            Entry::Vacant(entry) => entry.insert(kernproof_golden::embedded_of(case.op)?),
        };
        Ok(of_op.get(&case.id).cloned())
    }

    /// Whether a case with `then` has several variants that each pass in a fresh process.
    fn each_variant_passes_alone(&mut self, case: &Case) -> Result<bool> {
        let variants = case.variants();
        if variants.len() == 1 {
            return Ok(false);
        }
        for variant in &variants {
            self.worker.restart();
            if !self.passes(variant)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Runs the same values without each demand that goes beyond the maths. A fault that comes and
    /// goes would also pass then, so the case itself is tried again before a tag is blamed.
    fn blame_tag(&mut self, case: &Case) -> Result<Option<Cause>> {
        for tag in case.tags() {
            let lifted = tag.lifted(case);
            if !self.passes(&lifted)? {
                continue;
            }
            let key = (case.op, tag.to_string());
            let rounds = if self.blamed_tags.contains(&key) { 1 } else { FIRST_ROUNDS };
            for round in 1..=rounds {
                if self.passes(case)? || (round < rounds && !self.passes(&lifted)?) {
                    return Ok(Some(intermittent()));
                }
            }
            self.blamed_tags.insert(key);
            let mut explanation = format!("the kernel {}", tag.shortcoming());
            if !tag.is_routine() {
                explanation += &format!("; if no caller needs that, pass --skip-tag {tag}");
            }
            return Ok(Some(Cause::new(tag.to_string(), explanation)));
        }
        Ok(None)
    }
}

pub fn intermittent() -> Cause {
    let explanation = "the same inputs did not fail each time they were run: a race, or a fault of the machine; --repeat makes each call several times";
    Cause::new(INTERMITTENT, explanation)
}

/// A reference that is off on this machine must stop the run, not accuse the kernel.
fn distrust(case: &Case) -> String {
    format!("{}: no verdict can be trusted with this build on this machine", case.id)
}

/// What is wrong with an answer, and with the answers to the calls that follow from it.
fn faults_of_answer(
    worker: &mut Worker,
    call: &Call,
    answer: Option<Params>,
) -> Result<Vec<String>> {
    let Some(answer) = answer else { return Ok(vec!["the reply has no `result`".to_owned()]) };
    let op = call.operation()?;
    let mut findings = op.faults_of_answer(&call.params, &answer);
    if !findings.is_empty() {
        return Ok(findings);
    }
    for follow_up in op.follow_ups(&call.params, &answer) {
        let call = Call { params: follow_up.params.clone(), ..call.clone() };
        if worker.declarations.conflict(&call).is_some() {
            continue;
        }
        match worker.call(&call, &Memory::default(), false)? {
            Outcome::Done(done) => {
                findings.extend(follow_up.faults(&done.result.unwrap_or_default()))
            }
            Outcome::Stopped(Status::Unsupported, _) => {}
            Outcome::Stopped(status, reason) => {
                findings.push(format!("a follow-up question ended in {status}: {reason}"))
            }
        }
    }
    Ok(findings)
}
