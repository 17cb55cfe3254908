//! Takes one case through a back end, step by step, to its verdict.

use std::collections::HashMap;
use std::time::Instant;

use anyhow::{Context, Result};
use kernproof_cases::{Case, Instance};
use kernproof_golden::Golden;
use kernproof_reference::Scope;

use crate::report::{Record, Status};
use crate::verdict::{Aftermath, Evidence};
use crate::worker::{Done, Outcome, Worker};

pub struct Trial {
    pub worker: Worker,
    pub seed: u64,
    goldens: HashMap<String, Golden>,
}

impl Trial {
    pub fn new(worker: Worker, seed: u64) -> Result<Self> {
        let pinned = seed == kernproof_golden::SEED;
        let goldens = if pinned { kernproof_golden::embedded()? } else { HashMap::new() };
        Ok(Self { worker, seed, goldens })
    }

    pub fn run(&mut self, case: &Case) -> Result<Record> {
        let start = Instant::now();
        let record = self.judge(case, &mut case.build(self.seed)?, false)?;
        Ok(Record { seconds: start.elapsed().as_secs_f64(), ..record })
    }

    /// A later step is judged on what the kernel itself left, so errors do not pile up.
    pub fn judge(&mut self, case: &Case, instance: &mut Instance, time: bool) -> Result<Record> {
        // A reference that is off on this machine must not accuse the kernel.
        let golden = self.goldens.get(&case.id).filter(|_| case.is_embedded());
        let distrust =
            || format!("{}: no verdict can be trusted with this build on this machine", case.id);
        golden.map(|golden| golden.check_inputs(instance)).transpose().with_context(distrust)?;

        let mut record = Record::new(&case.id, case.op);
        record.backend = Some(self.worker.name.to_string());
        record.device = Some(self.worker.device.clone());
        record.seed = Some(self.seed);
        record.judged_tokens = case.judged_tokens();
        let Instance { memory, calls } = instance;
        for (step, call) in calls.iter().enumerate() {
            let Done { after, precision, ms } = match self.worker.call(call, memory, time)? {
                Outcome::Done(done) => done,
                Outcome::Stopped(status, reason) => {
                    (record.status, record.reason) = (status, Some(reason));
                    record.failed_step = (calls.len() > 1).then(|| call.op.clone());
                    break;
                }
            };
            let mut scope = Scope::default();
            (scope.precision, scope.max_tokens) = (precision, case.judged_tokens());
            let expected =
                call.expect(memory, &scope).with_context(|| format!("case {}", case.id))?;
            if let Some(golden) = golden.filter(|_| step == 0) {
                golden.check_values(&expected).with_context(distrust)?;
            }
            record.add(
                Evidence { call, before: memory, after: &after }.judge(expected, &scope)?,
                &scope,
            );
            record.ms = ms.map(|ms| ms + record.ms.unwrap_or(0.0));
            if record.status != Status::Pass {
                record.failed_step = (calls.len() > 1).then(|| call.op.clone());
                break;
            }
            let Aftermath { buffers, .. } = after;
            buffers.into_iter().for_each(|(index, buffer)| memory.buffers_mut()[index] = buffer);
        }
        Ok(record)
    }
}
