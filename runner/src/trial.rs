//! Takes one case through a back end, step by step, to its verdict.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::time::Instant;

use anyhow::{Context, Result};
use kernproof_cases::{Case, Instance};
use kernproof_golden::Golden;
use kernproof_reference::call::Call;
use kernproof_reference::{Memory, Params, Scope};

use crate::diagnosis::Cause;
use crate::repeat::{Repeated, repeat};
use crate::report::{Record, Status};
use crate::verdict::Evidence;
use crate::worker::{Done, Outcome, Worker};

pub struct Trial {
    pub worker: Worker,
    pub seed: u64,
    /// How often each call with tensors is made.
    pub repeat: u16,
    /// By operation and id. An operation's are parsed when its first case runs.
    goldens: HashMap<&'static str, HashMap<String, Golden>>,
}

impl Trial {
    pub fn new(worker: Worker, seed: u64) -> Self {
        Self { worker, seed, repeat: 1, goldens: HashMap::new() }
    }

    pub fn run(&mut self, case: &Case) -> Result<Record> {
        let start = Instant::now();
        let (mut record, _) = self.attempt(case, false)?;
        if matches!(record.status, Status::Wrong | Status::Crash)
            && record.diagnosis.causes.is_empty()
        {
            record.diagnosis.causes.extend(self.blame_tag(case)?);
        }
        if record.status.is_failure()
            && !record.varies
            && record.steps_run > 1
            && self.passes_run_by_run(case)?
        {
            let explanation = "each call is right in a fresh process, so the kernel keeps something from an earlier one".to_owned();
            record.diagnosis.causes =
                vec![Cause { name: "state-between-calls".into(), explanation, passes_with: None }];
        }
        Ok(Record { seconds: start.elapsed().as_secs_f64(), ..record })
    }

    /// A record that says what is run, and where.
    pub fn blank(&self, case: &Case) -> Record {
        Record {
            backend: Some(self.worker.name.to_string()),
            device: Some(self.worker.device.clone()),
            hardware: self.worker.hardware.clone(),
            seed: Some(self.seed),
            judged_tokens: case.judged_tokens(),
            tags: case.tags(),
            ..Record::new(&case.id, case.op)
        }
    }

    /// Also returns the memory before the last step that ran, unless the case was refused unbuilt.
    pub fn attempt(&mut self, case: &Case, time: bool) -> Result<(Record, Option<Instance>)> {
        let fixed = self.worker.declarations.fixed(case);
        let (free, case) = (case, &case.with_params(&fixed));
        let mut record = Record { fixed, ..self.blank(case) };
        let refused = |record, reason| {
            Ok((Record { status: Status::Unsupported, reason: Some(reason), ..record }, None))
        };
        if let Some(reason) = self.worker.declarations.refusal(case)? {
            return refused(record, reason);
        }
        let mut instance = match case.build(self.seed) {
            Err(cause) if !record.fixed.is_empty() && free.build(self.seed).is_ok() => {
                return refused(
                    record,
                    format!("with the `fixed` parameters, {}", cause.root_cause()),
                );
            }
            built => built?,
        };
        if let Some(reason) =
            instance.calls.iter().find_map(|call| self.worker.declarations.conflict(call))
        {
            return refused(record, reason);
        }
        self.judge(case, &mut instance, time, &mut record)?;
        Ok((record, Some(instance)))
    }

    /// A later step is judged on what the kernel itself left, so errors do not pile up.
    fn judge(
        &mut self,
        case: &Case,
        instance: &mut Instance,
        time: bool,
        record: &mut Record,
    ) -> Result<()> {
        // A reference that is off on this machine must not accuse the kernel.
        let golden = self.golden(case)?;
        let golden = golden.as_ref();
        let distrust =
            || format!("{}: no verdict can be trusted with this build on this machine", case.id);
        golden.map(|golden| golden.check_inputs(instance)).transpose().with_context(distrust)?;

        let Instance { memory, calls } = instance;
        for (step, call) in calls.iter().enumerate() {
            match self.worker.call(call, memory, time)? {
                Outcome::Stopped(status, reason) => {
                    (record.status, record.reason) = (status, Some(reason))
                }
                Outcome::Done(done) if call.operation()?.is_plain() => {
                    golden
                        .map(|golden| golden.check_answer(call))
                        .transpose()
                        .with_context(distrust)?;
                    record.own_planner = self.worker.leaves_to_planner(call);
                    let findings = faults_of_answer(&mut self.worker, call, done.result)?;
                    if !findings.is_empty() {
                        (record.status, record.reason) = (Status::Wrong, Some(findings.join("\n")));
                    }
                }
                Outcome::Done(done) => {
                    let Done { after, precision, ms, .. } = *done;
                    let mut scope = Scope::default();
                    (scope.precision, scope.max_tokens) = (precision, case.judged_tokens());
                    let expected =
                        call.expect(memory, &scope).with_context(|| format!("case {}", case.id))?;
                    if let Some(golden) = golden.filter(|_| step == 0) {
                        golden.check_values(&expected).with_context(distrust)?;
                    }
                    let Repeated { outcome, varies, race } =
                        repeat(&mut self.worker, (call, memory), &expected, after, self.repeat)?;
                    record.varies |= varies;
                    record.ms = ms.map(|ms| ms + record.ms.unwrap_or(0.0));
                    match outcome {
                        Ok(after) => {
                            let evidence = Evidence { call, before: memory, after: &after };
                            record.judge(&evidence, expected, &scope)?;
                            if record.status == Status::Pass && step + 1 < calls.len() {
                                after.settle(call, memory)?;
                            }
                        }
                        Err((status, reason)) => {
                            (record.status, record.reason) = (status, Some(reason))
                        }
                    }
                    record.diagnosis.causes.splice(..0, race);
                }
            }
            record.steps_run += 1;
            record.log += &self.worker.take_log();
            if record.status != Status::Pass {
                record.failed_step = (calls.len() > 1).then(|| call.op.clone());
                break;
            }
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

    fn passes_run_by_run(&mut self, case: &Case) -> Result<bool> {
        let runs = case.variants();
        if runs.len() == 1 {
            return Ok(false);
        }
        for run in &runs {
            self.worker.restart();
            if self.attempt(run, false)?.0.status != Status::Pass {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Runs the same values without each demand that goes beyond the maths.
    fn blame_tag(&mut self, case: &Case) -> Result<Option<Cause>> {
        for tag in case.tags() {
            if self.attempt(&tag.lifted(case), false)?.0.status == Status::Pass {
                let explanation = format!(
                    "right, but {}; --skip-tag {tag} leaves such cases out",
                    tag.shortcoming()
                );
                return Ok(Some(Cause { name: tag.to_string(), explanation, passes_with: None }));
            }
        }
        Ok(None)
    }
}

/// Judges the result of a call without tensors, and asks the questions that follow from it.
fn faults_of_answer(
    worker: &mut Worker,
    call: &Call,
    answer: Option<Params>,
) -> Result<Vec<String>> {
    let Some(answer) = answer else { return Ok(vec!["the reply has no `result`".to_owned()]) };
    let (op, memory) = (call.operation()?, Memory::default());
    let mut findings = op.faults_of_answer(&call.params, &answer);
    if !findings.is_empty() {
        return Ok(findings);
    }
    for follow_up in op.follow_ups(&call.params, &answer) {
        let call = Call { params: follow_up.params.clone(), ..call.clone() };
        if worker.declarations.conflict(&call).is_some() {
            continue;
        }
        match worker.call(&call, &memory, false)? {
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
