//! Finds the adapter that is one of CUDA's GPUs. The two count differently, and Vulkan ignores
//! `CUDA_VISIBLE_DEVICES`, with which a scheduler such as Slurm hands GPUs out.

use anyhow::{Context, Result, bail};
use wgpu::{Adapter, AdapterInfo};

use super::adapter;
use crate::cuda;

/// The number that wgpu gives to the GPU that has this number under CUDA.
pub fn twin_of_cuda(number: usize) -> Result<usize> {
    find(&adapter::find(), cuda::identity(number)?)
}

/// The adapter to use if none was asked for.
pub fn default_among(adapters: &[Adapter]) -> Result<usize> {
    let is_nvidia = adapters.first().is_some_and(|one| one.get_info().vendor == adapter::NVIDIA);
    let is_assigned = is_nvidia && std::env::var_os("CUDA_VISIBLE_DEVICES").is_some();
    match is_assigned.then(|| cuda::identity(0)) {
        Some(Ok(gpu)) => find(adapters, gpu)
            .context("cannot follow CUDA_VISIBLE_DEVICES; choose an adapter with --device"),
        _ => Ok(0),
    }
}

fn find(adapters: &[Adapter], (name, address): (String, Option<String>)) -> Result<usize> {
    position(&Vec::from_iter(adapters.iter().map(Adapter::get_info)), &name, address.as_deref())
}

/// By PCI address. The name will do only if an address is missing, and no other GPU has that name.
fn position(adapters: &[AdapterInfo], name: &str, address: Option<&str>) -> Result<usize> {
    let wanted = address.and_then(numbers);
    // Under DX12, wgpu gives all GPUs of one model the same address.
    let address_of = |info: &AdapterInfo| {
        numbers(&info.device_pci_bus_id).filter(|_| info.backend == wgpu::Backend::Vulkan)
    };
    if let Some(at) = adapters.iter().position(|one| wanted.is_some() && address_of(one) == wanted)
    {
        return Ok(at);
    }
    let mut alike = adapters.iter().enumerate().filter(|(_, one)| one.name == name);
    let Some((at, first)) = alike.next() else {
        bail!("it has no adapter named {name}; is Vulkan installed?");
    };
    if wanted.is_some() && address_of(first).is_some() {
        bail!("none of its adapters is the {name} at PCI address {}", address.unwrap_or_default());
    }
    // One GPU has an adapter under each of Vulkan and DX12.
    if alike.any(|(_, other)| other.backend == first.backend) {
        bail!("it has several adapters named {name}, and no PCI address tells them apart");
    }
    Ok(at)
}

/// The domain, bus, device and function. Drivers differ in their case and their leading zeros.
fn numbers(address: &str) -> Option<Vec<u32>> {
    address.split([':', '.']).map(|part| u32::from_str_radix(part, 16).ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn twin(addresses: &[&str], address: Option<&str>) -> Result<usize, String> {
        let adapter = |address: &&str| AdapterInfo {
            name: "H100".into(),
            device_pci_bus_id: address.to_string(),
            ..AdapterInfo::new(wgpu::DeviceType::DiscreteGpu, wgpu::Backend::Vulkan)
        };
        let adapters = Vec::from_iter(addresses.iter().map(adapter));
        position(&adapters, "H100", address).map_err(|why| why.to_string())
    }

    #[test]
    fn alike_gpus_are_told_apart_by_their_addresses() {
        let node = ["0000:19:00.0", "0000:3b:00.0", "0001:3b:00.0"];
        assert_eq!(twin(&node, Some("00000000:3B:00.0")), Ok(1));
        assert_eq!(twin(&node, Some("0001:3B:00.0")), Ok(2));
        let other = twin(&node[..1], Some("0000:3B:00.0"));
        assert!(other.unwrap_err().contains("at PCI address 0000:3B:00.0"));
    }

    #[test]
    fn without_addresses_only_a_single_gpu_is_matched() {
        assert_eq!(twin(&[""], Some("0000:00:00.0")), Ok(0));
        assert_eq!(twin(&["0000:19:00.0"], None), Ok(0));
        assert!(twin(&["", ""], Some("0000:19:00.0")).unwrap_err().contains("several adapters"));
        assert!(twin(&[], None).unwrap_err().contains("is Vulkan installed?"));
    }
}
