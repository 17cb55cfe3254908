//! Finds the adapters, and describes them.

use crate::Hardware;

/// The adapters in the order that `--device` counts them: real GPUs before software ones.
pub fn adapters() -> Vec<Hardware> {
    find().iter().map(|adapter| describe(&adapter.get_info())).collect()
}

pub fn find() -> Vec<wgpu::Adapter> {
    let descriptor = wgpu::InstanceDescriptor {
        backends: wgpu::Backends::PRIMARY,
        flags: wgpu::InstanceFlags::empty(),
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    };
    let instance = wgpu::Instance::new(descriptor.with_env());
    let mut found = pollster::block_on(instance.enumerate_adapters(wgpu::Backends::PRIMARY));
    found.sort_by_key(|adapter| match adapter.get_info().device_type {
        wgpu::DeviceType::DiscreteGpu => 0,
        wgpu::DeviceType::Cpu => 2,
        _ => 1,
    });
    found
}

pub fn describe(info: &wgpu::AdapterInfo) -> Hardware {
    let vendor = match (info.vendor, info.backend) {
        (0x10DE, _) => "nvidia".into(),
        (0x1002, _) => "amd".into(),
        (0x8086, _) => "intel".into(),
        (0x106B, _) | (0, wgpu::Backend::Metal) => "apple".into(),
        (0x10005, _) => "mesa".into(),
        (other, _) => format!("{other:04x}"),
    };
    Hardware {
        vendor,
        name: info.name.clone(),
        driver: version_in(&format!("{} {}", info.driver_info, info.driver)).into(),
        compiler: format!("naga {NAGA_VERSION} for {:?}", info.backend),
        software: info.device_type == wgpu::DeviceType::Cpu,
    }
}

/// naga does not tell its own. A test holds this to `Cargo.lock`.
const NAGA_VERSION: &str = "31";

/// Drivers put their name before the version, and their compiler's after it.
fn version_in(text: &str) -> &str {
    let is_version = |word: &&str| word.starts_with(|c: char| c.is_ascii_digit());
    text.split_whitespace().find(is_version).unwrap_or(text.trim())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_version_is_found_among_a_drivers_words() {
        assert_eq!(version_in("Mesa 22.3.6 (LLVM 15.0.6) llvmpipe"), "22.3.6");
        assert_eq!(version_in("580.95.05 NVIDIA"), "580.95.05");
        assert_eq!(version_in(" 32.0.101.6078"), "32.0.101.6078");
        assert_eq!(version_in(" "), "");
    }

    #[test]
    fn the_compiler_is_the_one_that_is_named() {
        let lock = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../Cargo.lock"));
        assert!(lock.unwrap().contains(&format!("name = \"naga\"\nversion = \"{NAGA_VERSION}.")));
    }
}
