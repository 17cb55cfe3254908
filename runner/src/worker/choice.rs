//! Which back ends run when none is named. A software adapter never does.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::{BackendName, Builtin, Worker};

/// Starts `cuda`, else `wgpu` on a real GPU, else `cpu`.
pub(super) fn best(device: Option<usize>, timeout: Duration) -> Result<Worker> {
    let no_cuda = match on_gpu(Builtin::Cuda, device, timeout) {
        Ok(worker) => return Ok(worker.because("the best one present".into())),
        Err(cause) => cause,
    };
    let no_wgpu = match on_gpu(Builtin::Wgpu, device, timeout) {
        Ok(worker) => return Ok(worker.because(format!("since {no_cuda:#}"))),
        Err(cause) => cause,
    };
    if let Some(number) = device {
        bail!("--device {number} is no usable GPU: {no_cuda:#}; and {no_wgpu:#}");
    }
    let cpu = Worker::start(Some(&BackendName::Builtin(Builtin::Cpu)), timeout)?;
    Ok(cpu.because(format!("since {no_cuda:#}; and {no_wgpu:#}")))
}

/// Every back end that reaches one GPU, at rest, and a sentence for each that is left out.
pub fn all_of_device(
    device: Option<usize>,
    timeout: Duration,
) -> Result<(Vec<Worker>, Vec<String>)> {
    let first = best(device, timeout)?.at_rest();
    let is_nvidia = first.hardware.as_ref().is_some_and(|hardware| hardware.vendor == "nvidia");
    let note = match first.name {
        BackendName::Builtin(Builtin::Cuda) => {
            match twin(&first).and_then(|number| on_gpu(Builtin::Wgpu, Some(number), timeout)) {
                Ok(wgpu) => {
                    let wgpu = wgpu.at_rest().because("on the GPU of the same name".into());
                    return Ok((vec![first, wgpu], Vec::new()));
                }
                Err(cause) => Some(format!("wgpu was not run: {cause:#}")),
            }
        }
        BackendName::Builtin(Builtin::Wgpu) => {
            is_nvidia.then(|| format!("cuda was not run, {}", first.reason))
        }
        _ => Some(format!("No GPU was tested, {}", first.reason)),
    };
    Ok((vec![first], note.into_iter().collect()))
}

/// The number that wgpu gives to cuda's GPU. They count differently, so it is found by name.
fn twin(cuda: &Worker) -> Result<usize> {
    let name = &cuda.hardware.as_ref().context("cuda does not name its GPU")?.name;
    let adapters = kernproof_gpu::wgpu::adapters();
    let alike = Vec::from_iter((0..adapters.len()).filter(|at| adapters[*at].name == *name));
    let number = alike.get(cuda.number.unwrap_or_default()).or(alike.last());
    number.copied().with_context(|| format!("it has no adapter named {name}; is Vulkan installed?"))
}

fn on_gpu(backend: Builtin, device: Option<usize>, timeout: Duration) -> Result<Worker> {
    let worker = Worker::start_on(Some(&BackendName::Builtin(backend)), device, timeout)?;
    ensure!(
        !worker.hardware.as_ref().is_some_and(|hardware| hardware.software),
        "{0} has a software adapter there, which only --backend {0} uses",
        worker.name
    );
    Ok(worker)
}
