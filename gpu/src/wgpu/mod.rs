//! The `wgpu` back end: WGSL kernels through Vulkan, Metal or DX12.

use anyhow::{Context, Result};
use kernproof_reference::call::Call;
use kernproof_reference::{Memory, Precision};

use crate::{Backend, Hardware, unsupported};

pub struct Wgpu {
    hardware: Hardware,
}

/// The adapters in the order that `--device` counts them: real GPUs before software ones.
pub fn adapters() -> Vec<Hardware> {
    let instance = wgpu::Instance::default();
    let found = pollster::block_on(instance.enumerate_adapters(wgpu::Backends::PRIMARY));
    let describe = |info: wgpu::AdapterInfo| Hardware {
        vendor: format!("{:04x}", info.vendor),
        name: info.name,
        driver: info.driver_info,
        compiler: format!("naga, {}", info.backend),
        software: info.device_type == wgpu::DeviceType::Cpu,
    };
    let mut adapters = Vec::from_iter(found.iter().map(|adapter| describe(adapter.get_info())));
    adapters.sort_by_key(|hardware| hardware.software);
    adapters
}

impl Wgpu {
    /// Opens one of the [`adapters`], by default the first.
    pub fn open(device: Option<usize>) -> Result<Self> {
        let hardware =
            adapters().into_iter().nth(device.unwrap_or(0)).context("no such adapter")?;
        Ok(Self { hardware })
    }
}

impl Backend for Wgpu {
    fn device(&self) -> String {
        self.hardware.name.clone()
    }

    fn hardware(&self) -> Option<Hardware> {
        Some(self.hardware.clone())
    }

    fn run(&mut self, call: &Call, _memory: &mut Memory) -> Result<()> {
        unsupported!("wgpu has no kernel for {}", call.op)
    }

    fn precision(&self, call: &Call) -> Precision {
        crate::strict_precision(call)
    }
}
