//! Finds the adapters, and describes them.

use std::process::Command;

use crate::Hardware;

/// What is missing if there is no adapter.
pub const NEEDS: &str = match cfg!(windows) {
    true => "a Vulkan driver, or a DX12 driver and Microsoft's dxcompiler.dll on PATH",
    false => "a Vulkan, Metal or DX12 driver",
};
pub const NVIDIA: u32 = 0x10DE;

/// The adapters in the order that `--device` counts them: real GPUs before software ones.
pub fn adapters() -> Vec<Hardware> {
    find().iter().map(|adapter| describe(&adapter.get_info())).collect()
}

pub fn find() -> Vec<wgpu::Adapter> {
    let mut descriptor = wgpu::InstanceDescriptor {
        backends: wgpu::Backends::PRIMARY,
        flags: wgpu::InstanceFlags::empty(),
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    };
    // Without DXC, wgpu would fall back to FXC, which refuses barriers in loops whose length is read
    // from memory. This way DX12 has no adapters then.
    descriptor.backend_options.dx12.shader_compiler = wgpu::Dx12Compiler::default_dynamic_dxc();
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
        (NVIDIA, _) => "nvidia".into(),
        (0x1002, _) => "amd".into(),
        (0x8086, _) => "intel".into(),
        (0x106B, _) => "apple".into(),
        (0, wgpu::Backend::Metal) => vendor_in(&info.name).into(),
        (0x10005, _) => "mesa".into(),
        (other, _) => format!("{other:04x}"),
    };
    let driver = match info.backend {
        wgpu::Backend::Metal => macos_version().unwrap_or_default(),
        _ => format!("{} {}", info.driver_info, info.driver),
    };
    Hardware {
        vendor,
        name: info.name.clone(),
        driver: version_in(&driver).into(),
        compiler: format!("naga {NAGA_VERSION} for {:?}", info.backend),
        software: info.device_type == wgpu::DeviceType::Cpu,
    }
}

/// Metal tells no vendor, and Macs with an Intel processor have the GPUs of others.
fn vendor_in(name: &str) -> &'static str {
    let name = name.to_lowercase();
    let words = [("amd", "amd"), ("radeon", "amd"), ("intel", "intel"), ("nvidia", "nvidia")];
    words.into_iter().find(|(word, _)| name.contains(word)).map_or("apple", |(_, vendor)| vendor)
}

/// Metal's drivers are part of the system, and have no version of their own.
fn macos_version() -> Option<String> {
    String::from_utf8(Command::new("sw_vers").arg("-productVersion").output().ok()?.stdout).ok()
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
    fn under_metal_the_vendor_is_read_from_the_name() {
        let vendor = |name: &str| {
            let blank = wgpu::AdapterInfo::new(wgpu::DeviceType::Other, wgpu::Backend::Metal);
            describe(&wgpu::AdapterInfo { name: name.into(), ..blank }).vendor
        };
        let names = ["Apple M3 Max", "AMD Radeon Pro 5500M", "Intel(R) UHD Graphics 630"];
        assert_eq!(names.map(vendor), ["apple", "amd", "intel"]);
    }

    #[test]
    fn the_compiler_is_the_one_that_is_named() {
        let lock = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../Cargo.lock"));
        assert!(lock.unwrap().contains(&format!("name = \"naga\"\nversion = \"{NAGA_VERSION}.")));
    }
}
