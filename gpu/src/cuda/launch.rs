//! The boundary to the CUDA driver: starting one kernel.

use std::ffi::c_void;

use anyhow::{Context, Result};
use cudarc::driver::{CudaFunction, CudaStream, sys};

use super::allocation::describe;
use super::ops::Launch;
use super::tensor_map::TensorMap;

impl Launch {
    /// `function` is this launch's kernel.
    pub(super) fn start(
        &self,
        function: &CudaFunction,
        stream: &CudaStream,
        may_overlap: bool,
    ) -> Result<()> {
        let maps = self.maps.iter().map(TensorMap::encode).collect::<Result<Vec<_>>>()?;
        let maps = maps.iter().map(|map| std::ptr::from_ref(map).cast::<c_void>());
        let arguments = std::iter::once(self.args.as_ptr().cast()).chain(maps);
        let mut arguments = Vec::from_iter(arguments.map(<*const c_void>::cast_mut));
        let mut overlap = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: self.blocks as u32,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: self.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.shared_bytes as u32,
            hStream: stream.cu_stream(),
            attrs: &mut overlap,
            numAttrs: (self.overlaps && may_overlap).into(),
        };
        // SAFETY: the arguments were built from the struct that the kernel was compiled with, and
        // the driver copies them. A wrong kernel can only spoil this worker's own context.
        let outcome = unsafe {
            let function = function.cu_function();
            let extra = std::ptr::null_mut();
            sys::cuLaunchKernelEx(&config, function, arguments.as_mut_ptr(), extra)
        };
        outcome.result().map_err(describe).with_context(|| format!("launching {}", self.kernel))
    }
}
