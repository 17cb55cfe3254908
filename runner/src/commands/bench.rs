use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Result, bail, ensure};
use kernproof_cases::{Catalog, Instance, Workload};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::BackendArgs;
use crate::cli::Exit;
use crate::python::{self, Package};
use crate::report::{FORMAT_VERSION, JsonLines, Status, say};
use crate::trial::Trial;
use crate::worker::{BackendName, Builtin, interrupted};

#[derive(clap::Args)]
pub struct Args {
    /// Workload ids, or globs
    #[arg(value_name = "FILTER")]
    filters: Vec<String>,
    #[command(flatten)]
    backend: BackendArgs,
    /// Write one line of JSON per workload
    #[arg(long, value_name = "FILE")]
    jsonl: Option<PathBuf>,
}

#[derive(Serialize)]
struct Line<'a> {
    version: u32,
    id: &'a str,
    case: &'a str,
    device: &'a str,
    ms: f64,
    peer: &'a str,
    #[serde(flatten)]
    timing: PeerTiming,
    /// The peer's time over ours.
    ratio: f64,
}

#[derive(Serialize, Deserialize)]
struct PeerTiming {
    peer_ms: f64,
    peer_version: String,
    /// The least arithmetic and memory traffic that the workload needs.
    flop: f64,
    bytes: f64,
}

pub fn execute(args: &Args) -> Result<Exit> {
    let catalog = Catalog::load(&[])?;
    let workloads = catalog.workloads(&args.filters)?;
    let mut jsonl = JsonLines::create(args.jsonl.as_deref())?;
    let backend = args.backend.name()?.unwrap_or(BackendName::Builtin(Builtin::Cuda));
    ensure!(
        backend != BackendName::Builtin(Builtin::Cpu),
        "bench times kernels on a GPU, not with cpu"
    );
    let mut trial = Trial::new(
        BackendArgs { backend: Some(backend), capability: None, ..args.backend }.start()?,
        0,
    )?;

    let (mut timed, mut descriptions, mut exit) = (Vec::new(), Vec::new(), Exit::Success);
    for workload in workloads {
        let (record, instance) = trial.attempt(&workload.case, true)?;
        if interrupted() {
            return Ok(Exit::Interrupted);
        }
        if let (Status::Pass, Some(instance)) = (record.status, instance) {
            timed.push((workload, record.ms.context("the back end reported no time")?));
            descriptions.push(describe(workload, &instance)?);
        } else {
            say(&record.describe());
            exit = if record.status.is_failure() { Exit::Failed } else { exit };
        }
    }
    // The peers get the GPU to themselves.
    let device = trial.worker.device.clone();
    drop(trial);
    if timed.is_empty() {
        ensure!(exit == Exit::Failed, "no workload was timed");
        return Ok(exit);
    }

    let timings = time_peers(&descriptions)?;
    say(&format!(
        "{:<18}{:>9}{:>9}{:>7}  {:<7}{:>9}{:>7}",
        "workload", "ms", "TFLOP/s", "TB/s", "peer", "peer ms", "ratio"
    ));
    for ((Workload { id, peer, case }, ms), timing) in timed.into_iter().zip(timings) {
        let PeerTiming { peer_ms, flop, bytes, .. } = timing;
        let (ratio, tflops, terabytes) = (peer_ms / ms, flop / ms / 1e9, bytes / ms / 1e9);
        say(&format!(
            "{id:<18}{ms:>9.3}{tflops:>9.0}{terabytes:>7.2}  {peer:<7}{peer_ms:>9.3}{ratio:>7.2}"
        ));
        jsonl.add(&Line {
            version: FORMAT_VERSION,
            id,
            case: &case.id,
            device: &device,
            ms,
            peer,
            timing,
            ratio,
        })?;
    }
    jsonl.finish()?;
    Ok(exit)
}

/// The call without its data, but for the values of integer vectors such as sequence lengths.
fn describe(workload: &Workload, instance: &Instance) -> Result<Value> {
    let [call] = &instance.calls[..] else { bail!("workload {} has several steps", workload.id) };
    let mut inputs = json!({});
    for (name, view) in &call.inputs {
        let is_vector = !view.dtype.is_float() && view.shape.len() == 1;
        let values = if is_vector { instance.memory.tensor(view)?.to_vec() } else { Vec::new() };
        inputs[name] = json!({"dtype": view.dtype, "shape": view.shape, "values": values});
    }
    Ok(json!({"peer": workload.peer, "op": call.op, "params": call.params, "inputs": inputs}))
}

fn time_peers(descriptions: &[Value]) -> Result<Vec<PeerTiming>> {
    let (package, python) = (Package::unpack()?, python::interpreter());
    let mut command = package.command("_peers")?;
    command.arg(serde_json::to_string(descriptions)?).stderr(Stdio::inherit());
    let output = command
        .output()
        .with_context(|| format!("cannot start {python:?}; set KERNPROOF_PYTHON"))?;
    ensure!(
        output.status.success(),
        "the peers failed ({}); {python:?} needs PyTorch with CUDA",
        output.status
    );
    let last_line =
        output.stdout.trim_ascii_end().rsplit(|byte| *byte == b'\n').next().unwrap_or_default();
    serde_json::from_slice(last_line).context("the peers' timings")
}
