//! The boundary to the CUDA driver: memory, launches and timing.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUfunction_attribute};
use cudarc::driver::{CudaContext, CudaFunction, CudaStream, DriverError, result};
use cudarc::nvrtc::Ptx;
use kernproof_reference::call::Call;
use kernproof_reference::{Buffer, Memory, POISON, Precision};

use super::ops::{self, Launch};
use super::{Compiler, Kernel, Target};
use crate::{Backend, unsupported};

/// Results come back in pieces of this size, and only those that changed are kept.
const DOWNLOAD_BYTES: usize = 4 << 20;
/// Several times any L2 cache.
const FLUSH_BYTES: usize = 512 << 20;
const WARM_UP_RUNS: usize = 5;
const TIMED_RUNS: usize = 25;

pub struct Cuda {
    context: Arc<CudaContext>,
    stream: Arc<CudaStream>,
    target: Target,
    compiler: Compiler,
    functions: HashMap<Kernel, CudaFunction>,
}

/// Poisoned device memory. Each buffer is its own allocation, so a sanitizer sees its ends.
struct Allocation(sys::CUdeviceptr);

impl Cuda {
    /// Opens the first visible GPU, or says why there is none to use.
    pub fn open() -> Result<Self> {
        // SAFETY: this only tries to open the library.
        ensure!(unsafe { sys::is_culib_present() }, "no NVIDIA driver (libcuda) was found");
        let context = CudaContext::new(0).map_err(describe).context("no usable CUDA device")?;
        let (major, minor) = context.compute_capability()?;
        let attribute = |attribute| context.attribute(attribute).map(|value| value as usize);
        let target = Target {
            capability: (10 * major + minor) as u32,
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: attribute(
                Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
            )?,
        };
        ops::require_baseline(&target)?;
        let (stream, compiler) = (context.default_stream(), Compiler::new()?);
        Ok(Self { context, stream, target, compiler, functions: HashMap::new() })
    }

    /// Uploads the buffers, lets `act` launch the call, and downloads what changed.
    fn execute<T>(
        &mut self,
        call: &Call,
        memory: &mut Memory,
        act: impl FnOnce(&Self, &[Launch]) -> Result<T>,
    ) -> Result<T> {
        ops::check_support(call, memory, &self.target)?;
        let buffers = memory.buffers().iter().map(upload).collect::<Result<Vec<_>>>()?;
        let addresses: Vec<u64> = buffers.iter().map(|buffer| buffer.0).collect();
        let mut scratch = Vec::new();
        let launches = ops::plan(call, memory, &self.target, &addresses, &mut |bytes| {
            scratch.push(Allocation::new(bytes)?);
            Ok(scratch[scratch.len() - 1].0)
        })?;
        launches.iter().try_for_each(|launch| self.load(launch))?;

        let outcome = act(self, &launches)?;
        self.context.synchronize().map_err(describe)?;
        for (buffer, allocation) in memory.buffers_mut().iter_mut().zip(&buffers) {
            download(allocation, buffer)?;
        }
        Ok(outcome)
    }

    fn load(&mut self, launch: &Launch) -> Result<()> {
        if !self.functions.contains_key(&launch.kernel) {
            let cubin = self.compiler.cubin(&launch.kernel, self.target.capability)?;
            let module = self.context.load_module(Ptx::from_binary(cubin)).map_err(describe)?;
            let function = module.load_function(launch.kernel.name)?;
            let shared = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            function.set_attribute(shared, launch.shared_bytes as i32)?;
            self.functions.insert(launch.kernel.clone(), function);
        }
        Ok(())
    }

    fn launch(&self, launches: &[Launch]) -> Result<()> {
        for launch in launches.iter().filter(|launch| launch.blocks > 0) {
            // SAFETY: the argument was built from the struct that the kernel was compiled with, and
            // the driver copies it. A wrong kernel can only spoil this worker's own context.
            let launched = unsafe {
                result::launch_kernel(
                    self.functions[&launch.kernel].cu_function(),
                    (launch.blocks as u32, 1, 1),
                    (launch.threads as u32, 1, 1),
                    launch.shared_bytes as u32,
                    self.stream.cu_stream(),
                    &mut [launch.args.as_ptr().cast_mut().cast()],
                )
            };
            launched.map_err(describe).with_context(|| format!("launching {}", launch.kernel))?;
        }
        Ok(())
    }

    fn median_ms(&self, launches: &[Launch]) -> Result<f64> {
        let flush = Allocation::new(FLUSH_BYTES)?;
        let mark = || self.stream.record_event(Some(sys::CUevent_flags::CU_EVENT_DEFAULT));
        let mut intervals = Vec::new();
        for _ in 0..WARM_UP_RUNS + TIMED_RUNS {
            // This empties the cache, and keeps the GPU busy while the launches are queued.
            flush.poison(FLUSH_BYTES)?;
            let start = mark()?;
            self.launch(launches)?;
            intervals.push((start, mark()?));
        }
        let times = intervals[WARM_UP_RUNS..].iter().map(|(start, end)| start.elapsed_ms(end));
        let mut times = times.collect::<Result<Vec<f32>, _>>().map_err(describe)?;
        times.sort_by(f32::total_cmp);
        Ok(times[TIMED_RUNS / 2].into())
    }
}

impl Backend for Cuda {
    fn device(&self) -> String {
        let name = self.context.name().unwrap_or_else(|_| "unnamed GPU".to_owned());
        format!("{name}, {}, NVRTC {}", self.target.name(), self.compiler.version())
    }

    fn precision(&self, call: &Call) -> Precision {
        crate::strict_precision(call)
    }

    fn run(&mut self, call: &Call, memory: &mut Memory) -> Result<()> {
        self.execute(call, memory, Self::launch)
    }

    fn time(&mut self, call: &Call, memory: &mut Memory) -> Result<f64> {
        self.execute(call, memory, Self::median_ms)
    }
}

impl Allocation {
    fn new(bytes: usize) -> Result<Self> {
        // SAFETY: the memory is filled before anything reads it.
        let allocation = match unsafe { result::malloc_sync(bytes.max(1)) } {
            Ok(address) => Self(address),
            Err(DriverError(sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => {
                unsupported!("the GPU has no room for a buffer of {bytes} bytes")
            }
            Err(error) => return Err(describe(error)),
        };
        allocation.poison(bytes)?;
        Ok(allocation)
    }

    fn poison(&self, bytes: usize) -> Result<()> {
        // SAFETY: callers pass the size that they allocated.
        unsafe { result::memset_d8_sync(self.0, POISON, bytes) }.map_err(describe)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the address is not used again. After a fault this fails, and the worker exits.
        let _ = unsafe { result::free_sync(self.0) };
    }
}

fn upload(buffer: &Buffer) -> Result<Allocation> {
    let allocation = Allocation::new(buffer.bytes().len())?;
    for extent in buffer.extents() {
        let (address, bytes) =
            (allocation.0 + extent.start as u64, &buffer.bytes()[extent.clone()]);
        // SAFETY: extents lie inside the buffer, and the allocation is as long.
        unsafe { result::memcpy_htod_sync(address, bytes) }.map_err(describe)?;
    }
    Ok(allocation)
}

/// Inputs come back too, so that a stray write into one is seen.
fn download(allocation: &Allocation, buffer: &mut Buffer) -> Result<()> {
    let mut staging = vec![0_u8; DOWNLOAD_BYTES.min(buffer.bytes().len())];
    for extent in buffer.extents().to_vec() {
        for start in extent.clone().step_by(DOWNLOAD_BYTES) {
            let piece = start..extent.end.min(start + DOWNLOAD_BYTES);
            let fresh = &mut staging[..piece.len()];
            // SAFETY: as in `upload`.
            unsafe { result::memcpy_dtoh_sync(fresh, allocation.0 + start as u64) }
                .map_err(describe)?;
            if buffer.bytes()[piece.clone()] != *fresh {
                buffer.bytes_mut()[piece].copy_from_slice(fresh);
            }
        }
    }
    Ok(())
}

fn describe(error: DriverError) -> anyhow::Error {
    let text = error.error_string().map(|text| text.to_string_lossy()).unwrap_or_default();
    anyhow!("{:?}: {text}", error.0)
}
