//! Which back ends run when none is named. A software adapter never does.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use kernproof_gpu::wgpu::twin_of_cuda;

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
        bail!("--device {number} is not a usable GPU: {no_cuda:#}; and {no_wgpu:#}");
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
            let twin = twin_of_cuda(first.number.unwrap_or(0));
            match twin.and_then(|number| on_gpu(Builtin::Wgpu, Some(number), timeout)) {
                Ok(wgpu) => {
                    let wgpu = wgpu.at_rest().because("on the same GPU".into());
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

fn on_gpu(backend: Builtin, device: Option<usize>, timeout: Duration) -> Result<Worker> {
    let worker = Worker::start_on(Some(&BackendName::Builtin(backend)), device, timeout)?;
    ensure!(
        !worker.hardware.as_ref().is_some_and(|hardware| hardware.software),
        "{0} found only a software adapter, which runs only with --backend {0}",
        worker.name
    );
    Ok(worker)
}
