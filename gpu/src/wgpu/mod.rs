//! The `wgpu` back end: WGSL kernels through Vulkan, Metal or DX12.

mod adapter;
mod arena;
mod args;
mod device;
mod ops;
mod shader;

pub use adapter::adapters;
pub use device::{Wgpu, check_support};
