//! The `wgpu` back end: WGSL kernels through Vulkan, Metal or DX12.

mod adapter;
mod arena;
mod args;
mod device;
mod ops;
mod shader;
#[cfg(test)]
mod translations;
mod twin;

pub use adapter::{NEEDS, adapters};
pub use device::{Wgpu, check_support};
pub use twin::twin_of_cuda;
