//! The `cuda` back end. Planning and compiling need no GPU; only `device` touches one.

#[allow(unsafe_code)]
mod allocation;
mod args;
mod cache;
#[allow(unsafe_code)]
mod device;
mod kernel;
#[allow(unsafe_code)]
mod launch;
mod nvrtc;
mod ops;
mod precompile;
mod target;
#[allow(unsafe_code)]
mod tensor_map;
mod wgmma;

pub(crate) use device::identity;
pub use device::{Cuda, gpus};
pub use kernel::{Compiler, Kernel, Sources, embedded_sources};
pub use ops::{check_support, choose, kernels, workspace_bytes};
pub use target::{Capability, Target};
