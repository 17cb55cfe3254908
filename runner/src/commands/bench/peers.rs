//! Times the peers, in PyTorch or through their ready adapters, and measures what the hardware can do.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use kernproof_cases::{Work, Workload};
use kernproof_reference::call::Call;
use kernproof_reference::{DType, Memory, Params};
use serde::{Deserialize, Serialize};

use crate::case_runner::CaseRunner;
use crate::commands::BackendArgs;
use crate::python::{self, Package};
use crate::report::{Status, say};
use crate::worker::interrupted;

/// Longer vectors, or more requests for one process, would not fit on a command line.
const MAX_LISTED_VALUES: usize = 256;
const MAX_REQUESTS: usize = 32;

/// A call without its data.
#[derive(Serialize)]
pub struct PeerRequest {
    id: String,
    /// It is absent if adapters are timed instead, and only the hardware's limits are asked for.
    peer: Option<String>,
    params: Params,
    inputs: BTreeMap<String, Input>,
    flop: f64,
    bytes: f64,
    /// For a peer on the CPU, as many as the reference has.
    threads: Option<usize>,
}

#[derive(Serialize)]
struct Input {
    dtype: DType,
    shape: Vec<usize>,
    used_bytes: f64,
    /// Of a short vector of integers, such as sequence lengths.
    values: Vec<f64>,
}

#[derive(Default, Deserialize)]
pub struct Reply {
    pub ms: Option<f64>,
    pub version: Option<String>,
    /// The fastest of the settings that were tried.
    pub settings: Option<String>,
    pub error: Option<String>,
    pub limits: Option<Limits>,
}

/// The rates of cuBLAS and of a copy on this GPU, per second.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Limits {
    pub bf16_flop: f64,
    /// `None` without FP8 tensor cores.
    pub fp8_flop: Option<f64>,
    /// Read and written.
    pub bytes: f64,
}

impl PeerRequest {
    pub fn new(workload: &Workload, call: &Call, memory: &Memory, work: &Work) -> Result<Self> {
        let mut inputs = BTreeMap::new();
        for (name, view) in &call.inputs {
            let (dtype, shape) = (view.dtype, view.shape.clone());
            let is_listed = !dtype.is_float() && matches!(shape[..], [..=MAX_LISTED_VALUES]);
            let values = if is_listed { memory.tensor(view)?.to_vec() } else { Vec::new() };
            inputs
                .insert(name.clone(), Input { dtype, shape, used_bytes: work.bytes[name], values });
        }
        Ok(Self {
            id: workload.id.clone(),
            peer: workload.adapters.is_empty().then(|| workload.peer.clone()),
            params: call.params.clone(),
            inputs,
            flop: work.flop,
            bytes: work.total_bytes(),
            threads: workload.times_reference.then(rayon::current_num_threads),
        })
    }
}

/// A reply for each request, unless interrupted. A peer that ends the process loses only its own row.
pub fn time(requests: &[PeerRequest], gpu: Option<usize>) -> Result<Vec<Reply>> {
    let (package, python, mut replies) = (Package::unpack()?, python::interpreter(), Vec::new());
    while replies.len() < requests.len() && !interrupted() {
        let (mut command, answered) = (package.command("_peers")?, replies.len());
        let next = Vec::from_iter(requests[answered..].iter().take(MAX_REQUESTS));
        command.arg(serde_json::to_string(&next)?).stderr(Stdio::inherit());
        command.arg(gpu.unwrap_or(0).to_string());
        let error = match command.output() {
            Ok(output) => {
                let lines = output.stdout.split(|byte| *byte == b'\n');
                replies.extend(lines.filter_map(|line| serde_json::from_slice(line).ok()));
                format!("{python:?} ended with {}", output.status)
            }
            Err(cause) => format!("cannot start {python:?}: {cause}; set KERNPROOF_PYTHON"),
        };
        // Only the first request of a process is to blame: a later one may suffer from an earlier.
        if replies.len() == answered && !interrupted() {
            replies.push(Reply { error: Some(error), ..Reply::default() });
        }
    }
    Ok(replies)
}

/// Times each workload through its adapters, and keeps the fastest one whose result is right.
pub fn add_adapters(replies: &mut [Reply], workloads: &[&Workload], options: &BackendArgs) {
    let mut attempts = vec![Vec::new(); replies.len()];
    // A library takes long to import, so each adapter starts once.
    let adapters = BTreeSet::from_iter(workloads.iter().flat_map(|it| &it.adapters));
    for adapter in adapters.into_iter().take_while(|_| !interrupted()) {
        let mut runner = start(adapter, options).map_err(|cause| format!("{cause:#}"));
        for (workload, attempts) in workloads.iter().zip(&mut attempts) {
            if !workload.adapters.contains(adapter) || interrupted() {
                continue;
            }
            let timed = runner.as_mut().map_err(|cause| cause.clone()).and_then(|runner| {
                time_adapter(runner, workload).map_err(|cause| format!("{cause:#}"))
            });
            attempts.extend((!interrupted()).then_some((adapter.as_str(), timed)));
        }
    }
    for ((reply, workload), attempts) in replies.iter_mut().zip(workloads).zip(attempts) {
        if !workload.adapters.is_empty()
            && let Some(left_out) = reply.take_fastest(attempts, workload.adapters.len())
        {
            say(&format!("{}: {} is timed without {left_out}", workload.id, workload.peer));
        }
    }
}

/// An adapter, with the result of [`time_adapter`].
type Attempt<'a> = (&'a str, Result<(f64, String), String>);

impl Reply {
    /// If it takes a time, returns the adapters that failed, and why. A peer gets no time unless
    /// all of its `adapters` were tried, since the missing one may be the fastest.
    fn take_fastest(&mut self, attempts: Vec<Attempt>, adapters: usize) -> Option<String> {
        if attempts.len() < adapters {
            self.error = Some("the run was interrupted".into());
            return None;
        }
        let mut errors = Vec::new();
        for (adapter, timed) in attempts {
            match timed {
                Ok((ms, version)) if self.ms.is_none_or(|best| ms < best) => {
                    (self.ms, self.version, self.settings) =
                        (Some(ms), Some(version), Some(adapter.into()));
                }
                Ok(_) => {}
                Err(cause) => errors.push(format!("{adapter}: {cause}")),
            }
        }
        let errors = errors.join("; ");
        self.error = self.ms.is_none().then(|| errors.clone());
        (self.ms.is_some() && !errors.is_empty()).then_some(errors)
    }
}

fn start(adapter: &str, options: &BackendArgs) -> Result<CaseRunner> {
    let backend = BackendArgs { backend: Some(adapter.parse()?), capability: None, ..*options };
    Ok(CaseRunner::new(backend.start()?, 0))
}

/// The milliseconds, and what the adapter says of its device and libraries.
fn time_adapter(runner: &mut CaseRunner, workload: &Workload) -> Result<(f64, String)> {
    let (record, _) = runner.attempt(&workload.case, true)?;
    ensure!(record.status == Status::Pass, "{}", record.describe());
    Ok((record.ms.context("it reported no time")?, runner.worker.device.clone()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ratio_never_hides_an_adapter_that_was_not_timed() {
        let timed = |adapter, ms| (adapter, Ok((ms, "1.0".to_owned())));
        let failed = |adapter| (adapter, Err("it crashed".to_owned()));
        let outcome = |attempts| {
            let mut reply = Reply::default();
            let left_out = reply.take_fastest(attempts, 2);
            (reply.ms.zip(reply.settings), reply.error, left_out)
        };
        let text = |text: &str| Some(text.to_owned());

        let both = outcome(vec![timed("slow", 2.0), timed("fast", 1.0)]);
        assert_eq!(both, (Some(1.0).zip(text("fast")), None, None));
        let one = outcome(vec![timed("slow", 2.0), failed("fast")]);
        assert_eq!(one, (Some(2.0).zip(text("slow")), None, text("fast: it crashed")));
        let neither = outcome(vec![failed("slow"), failed("fast")]);
        assert_eq!(neither, (None, text("slow: it crashed; fast: it crashed"), None));
        let cut_short = outcome(vec![timed("slow", 2.0)]);
        assert_eq!(cut_short, (None, text("the run was interrupted"), None));
    }
}
