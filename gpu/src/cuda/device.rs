//! The boundary to the CUDA driver: launches, graphs and timing.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUfunction_attribute};
use cudarc::driver::{CudaContext, CudaFunction, CudaGraph, CudaStream, result};
use cudarc::nvrtc::Ptx;
use kernproof_reference::call::{Call, Graph};
use kernproof_reference::{Memory, Precision};

use super::allocation::{Allocation, Scratch, describe};
use super::ops::{self, Launch};
use super::{Compiler, Kernel, Target};
use crate::Backend;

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
    graphs: HashMap<usize, (CudaGraph, Resident)>,
}

/// A call whose buffers are on the device.
struct Resident {
    buffers: Vec<Allocation>,
    scratch: Vec<Scratch>,
    launches: Vec<Launch>,
}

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
        Ok(Self {
            context,
            stream,
            target,
            compiler,
            functions: HashMap::new(),
            graphs: HashMap::new(),
        })
    }

    /// Plans the call and uploads its buffers.
    fn prepare(&mut self, call: &Call, memory: &Memory) -> Result<Resident> {
        ops::check_support(call, memory, &self.target)?;
        let buffers = memory.buffers().iter().map(|buffer| Allocation::new(buffer.bytes().len()));
        let buffers = buffers.collect::<Result<Vec<_>>>()?;
        let addresses: Vec<u64> = buffers.iter().map(Allocation::address).collect();
        let mut scratch = Vec::new();
        let launches = ops::plan(call, memory, &self.target, &addresses, &mut |bytes| {
            scratch.push(Scratch::new(bytes)?);
            Ok(scratch[scratch.len() - 1].address())
        })?;
        launches.iter().try_for_each(|launch| self.load(launch))?;
        Ok(Resident { buffers, scratch, launches })
    }

    /// Uploads the buffers, lets `act` start the kernels, and downloads what changed.
    fn execute<T>(
        &self,
        call: &Resident,
        memory: &mut Memory,
        act: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        ensure!(
            call.buffers.len() == memory.buffers().len(),
            "a replay has other buffers than its capture"
        );
        call.buffers
            .iter()
            .zip(memory.buffers())
            .try_for_each(|(device, host)| device.upload(host))?;
        self.context.synchronize().map_err(describe)?;
        let outcome = act()?;
        self.context.synchronize().map_err(describe)?;
        call.scratch.iter().try_for_each(Scratch::check_guards)?;
        call.buffers
            .iter()
            .zip(memory.buffers_mut())
            .try_for_each(|(device, host)| device.download(host))?;
        Ok(outcome)
    }

    fn capture(&self, launches: &[Launch]) -> Result<CudaGraph> {
        // The default stream cannot be captured.
        let stream = self.context.new_stream()?;
        stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        self.launch(&stream, launches)?;
        let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        stream.end_capture(flags).map_err(describe)?.context("the capture gave no graph")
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

    fn launch(&self, stream: &CudaStream, launches: &[Launch]) -> Result<()> {
        for launch in launches.iter().filter(|launch| launch.blocks > 0) {
            // SAFETY: the argument was built from the struct that the kernel was compiled with, and
            // the driver copies it. A wrong kernel can only spoil this worker's own context.
            let launched = unsafe {
                result::launch_kernel(
                    self.functions[&launch.kernel].cu_function(),
                    (launch.blocks as u32, 1, 1),
                    (launch.threads as u32, 1, 1),
                    launch.shared_bytes as u32,
                    stream.cu_stream(),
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
            flush.poison()?;
            let start = mark()?;
            self.launch(&self.stream, launches)?;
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
        if !matches!(call.graph, Some(Graph::Replay(_) | Graph::Capture(1..))) {
            self.graphs.clear();
        }
        let number = match call.graph {
            None => {
                let resident = self.prepare(call, memory)?;
                return self
                    .execute(&resident, memory, || self.launch(&self.stream, &resident.launches));
            }
            Some(Graph::Capture(number)) => {
                let resident = self.prepare(call, memory)?;
                self.graphs.insert(number, (self.capture(&resident.launches)?, resident));
                number
            }
            Some(Graph::Replay(number)) => number,
        };
        let (graph, resident) = self
            .graphs
            .get(&number)
            .with_context(|| format!("graph {number} was never captured"))?;
        self.execute(resident, memory, || graph.launch().map_err(describe))
    }

    fn time(&mut self, call: &Call, memory: &mut Memory) -> Result<f64> {
        let resident = self.prepare(call, memory)?;
        self.execute(&resident, memory, || self.median_ms(&resident.launches))
    }
}
