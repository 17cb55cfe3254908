//! The boundary to the CUDA driver: launches, graphs and timing.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::ffi::CStr;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUfunction_attribute};
use cudarc::driver::{CudaContext, CudaEvent, CudaFunction, CudaGraph, CudaStream, result};
use cudarc::nvrtc::Ptx;
use kernproof_reference::call::{Call, Graph};
use kernproof_reference::{Memory, Params, Precision};
use rayon::prelude::*;

use super::allocation::{Allocation, Scratch, describe};
use super::nvrtc::{Needs, Release};
use super::ops::{self, Launch};
use super::precompile::Precompiler;
use super::{Capability, Compiler, Kernel, Sources, Target};
use crate::{Backend, Hardware};

/// Several times any L2 cache.
const FLUSH_BYTES: usize = 512 << 20;
/// Runs to warm up, and runs to time.
const RUNS: (usize, usize) = (5, 25);
const QUICK_RUNS: (usize, usize) = (1, 5);

pub struct Cuda {
    context: Arc<CudaContext>,
    stream: Arc<CudaStream>,
    real: Target,
    target: Target,
    compiler: Compiler,
    /// Patched sources serve few calls, and are not compiled ahead.
    is_patched: bool,
    precompiler: Option<Precompiler>,
    functions: HashMap<Kernel, CudaFunction>,
    graphs: HashMap<usize, (CudaGraph, Resident)>,
}

/// A call whose buffers are on the device.
struct Resident {
    buffers: Vec<Allocation>,
    scratch: Vec<Scratch>,
    launches: Vec<Launch>,
}

pub fn gpus() -> Result<Vec<Target>> {
    let (_context, first) = open_gpu(0)?;
    let others = (1..CudaContext::device_count()? as usize).map(|number| Ok(open_gpu(number)?.1));
    std::iter::once(Ok(first)).chain(others).collect()
}

/// A visible GPU's name, and its PCI address if the driver tells it. This takes none of its memory.
pub fn identity(number: usize) -> Result<(String, Option<String>)> {
    let device = find_gpu(number)?;
    let mut text = [0_u8; 32];
    // SAFETY: the text has room for that many bytes.
    let status = unsafe { sys::cuDeviceGetPCIBusId(text.as_mut_ptr().cast(), 32, device) };
    let address = status.result().ok().and_then(|()| CStr::from_bytes_until_nul(&text).ok());
    let name = result::device::get_name(device).map_err(describe)?;
    Ok((name, address.map(|address| address.to_string_lossy().into())))
}

fn find_gpu(number: usize) -> Result<sys::CUdevice> {
    // SAFETY: this only tries to open the library.
    ensure!(unsafe { sys::is_culib_present() }, "no NVIDIA driver (libcuda) was found");
    let count = CudaContext::device_count().map_err(describe).context("no usable CUDA device")?;
    ensure!(number < count as usize, "there is no GPU {number}: CUDA sees {count}, from 0 on");
    result::device::get(number as i32).map_err(describe)
}

fn open_gpu(number: usize) -> Result<(Arc<CudaContext>, Target)> {
    find_gpu(number)?;
    let context = CudaContext::new(number).map_err(describe).context("no usable CUDA device")?;
    let (major, minor) = context.compute_capability()?;
    let attribute = |attribute| context.attribute(attribute).map(|value| value as usize);
    let target = Target {
        device: context.name()?.leak(),
        capability: (10 * major + minor) as u32,
        multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        shared_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
    };
    Ok((context, target))
}

/// cudarc would call a second version of this function, which drivers before 570 lack.
fn elapsed_ms(start: &CudaEvent, end: &CudaEvent) -> Result<f32> {
    type Elapsed = unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> sys::CUresult;
    end.synchronize().map_err(describe)?;
    let mut ms = 0.0;
    // SAFETY: this is the function's signature, both events are live, and `ms` is valid for writing.
    let status = unsafe {
        sys::culib().get::<Elapsed>(b"cuEventElapsedTime\0")?(
            &mut ms,
            start.cu_event(),
            end.cu_event(),
        )
    };
    status.result().map_err(describe)?;
    Ok(ms)
}

/// The newest CUDA that the driver runs.
fn newest_cuda() -> Result<Release> {
    let mut version = 0;
    // SAFETY: the pointer is valid for writing.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result().map_err(describe)?;
    Ok(Release(version / 1000, version % 1000 / 10))
}

/// CUDA's own interface tells only which CUDA the driver supports.
fn driver_version() -> Option<String> {
    let query = ["--query-gpu=driver_version", "--format=csv,noheader"];
    let text = std::fs::read_to_string("/proc/driver/nvidia/version").ok().or_else(|| {
        String::from_utf8(Command::new("nvidia-smi").args(query).output().ok()?.stdout).ok()
    })?;
    let is_version =
        |word: &&str| word.contains('.') && word.chars().all(|c| c == '.' || c.is_ascii_digit());
    text.split_whitespace().find(is_version).map(String::from)
}

impl Cuda {
    /// Opens a visible GPU, by default the first, or says why it cannot. With a capability, kernels
    /// are chosen and compiled as for that one.
    pub fn open(device: Option<usize>, capability: Option<Capability>) -> Result<Self> {
        let (context, real) = open_gpu(device.unwrap_or(0))?;
        let target = capability.map_or(Ok(real), |capability| real.emulating(capability))?;
        ops::require_baseline(&target)?;
        ops::check_own_configs()?;
        let stream = context.default_stream();
        let compiler = Compiler::fitting(Some(Needs {
            capability: target.capability,
            driver: newest_cuda()?,
            is_ptx: target.capability != real.capability,
        }))?;
        Ok(Self {
            context,
            stream,
            real,
            target,
            compiler,
            is_patched: false,
            precompiler: None,
            functions: HashMap::new(),
            graphs: HashMap::new(),
        })
    }

    /// Builds the kernels from these sources in place of the embedded ones.
    pub fn with_sources(self, sources: Sources) -> Self {
        Self { compiler: self.compiler.with_sources(sources), is_patched: true, ..self }
    }

    pub fn target(&self) -> Target {
        self.target
    }

    /// A quick time of the call under each change of its parameters, on one upload.
    pub fn time_variants(
        &mut self,
        call: &Call,
        memory: &mut Memory,
        changes: &[Params],
        mut on_each: impl FnMut() -> Result<()>,
    ) -> Result<Vec<f64>> {
        let changed = |change: &Params| Call {
            params: call.params.clone().into_iter().chain(change.clone()).collect(),
            ..call.clone()
        };
        let calls = Vec::from_iter(changes.iter().map(changed));
        let kernels = calls
            .iter()
            .map(|call| ops::check_support(call, memory, &self.target))
            .collect::<Result<Vec<_>>>()?;
        let (kernels, compiler, capability): (HashSet<Kernel>, _, _) =
            (kernels.into_iter().flatten().collect(), &self.compiler, self.target.capability);
        // This fills the cache on all cores.
        kernels.par_iter().try_for_each(|kernel| compiler.cubin(kernel, capability).map(drop))?;

        let mut resident = self.prepare(call, memory)?;
        let flush = Allocation::new(FLUSH_BYTES)?;
        self.execute(&resident, memory, || Ok(()))?;
        let mut time = |call: &Call| {
            self.replan(&mut resident, call, memory)?;
            let ms = self.median_ms(&resident.launches, &flush, QUICK_RUNS)?;
            on_each().map(|()| ms)
        };
        calls.iter().map(&mut time).collect()
    }

    /// Plans the call and uploads its buffers.
    fn prepare(&mut self, call: &Call, memory: &Memory) -> Result<Resident> {
        ops::check_support(call, memory, &self.target)?;
        let buffers = memory
            .buffers()
            .iter()
            .map(|buffer| Allocation::for_buffer(buffer, self.context.cu_device()));
        let mut resident = Resident {
            buffers: buffers.collect::<Result<_>>()?,
            scratch: Vec::new(),
            launches: Vec::new(),
        };
        self.replan(&mut resident, call, memory).map(|()| resident)
    }

    fn replan(&mut self, resident: &mut Resident, call: &Call, memory: &Memory) -> Result<()> {
        let Resident { buffers, scratch, launches } = resident;
        let addresses: Vec<u64> = buffers.iter().map(Allocation::address).collect();
        scratch.clear();
        *launches = ops::plan(
            call,
            memory,
            &self.target,
            &addresses,
            &mut |bytes| {
                scratch.push(Scratch::new(bytes)?);
                Ok(scratch[scratch.len() - 1].address())
            },
            &RefCell::default(),
        )?;
        launches.iter().try_for_each(|launch| self.load(launch))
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

    /// The graph runs on `stream`, which cannot be the default one.
    fn capture(&self, stream: &Arc<CudaStream>, launches: &[Launch]) -> Result<CudaGraph> {
        stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        self.launch(stream, launches)?;
        let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        stream.end_capture(flags).map_err(describe)?.context("the capture gave no graph")
    }

    fn load(&mut self, launch: &Launch) -> Result<()> {
        if !self.functions.contains_key(&launch.kernel) {
            let may_start = !self.is_patched && self.precompiler.is_none();
            if may_start && self.compiler.is_wanting(&launch.kernel, self.target.capability) {
                self.precompiler = Some(Precompiler::start(&self.compiler, &self.target));
            }
            let cubin = self.compiler.cubin(&launch.kernel, self.target.capability)?;
            let module = self.context.load_module(Ptx::from_binary(cubin)).map_err(describe)?;
            let function = module.load_function(launch.kernel.name)?;
            let shared = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            function.set_attribute(
                shared,
                self.target.shared_bytes as i32 - function.shared_size_bytes()?,
            )?;
            self.functions.insert(launch.kernel.clone(), function);
        }
        Ok(())
    }

    fn launch(&self, stream: &CudaStream, launches: &[Launch]) -> Result<()> {
        for (number, launch) in launches.iter().filter(|launch| launch.blocks > 0).enumerate() {
            let may_overlap = number > 0 && self.target.is_hopper();
            launch.start(&self.functions[&launch.kernel], stream, may_overlap)?;
        }
        Ok(())
    }

    fn median_ms(
        &self,
        launches: &[Launch],
        flush: &Allocation,
        (warm_up, timed): (usize, usize),
    ) -> Result<f64> {
        let stream = self.context.new_stream()?;
        let graph = self.capture(&stream, launches)?;
        let mark = || stream.record_event(Some(sys::CUevent_flags::CU_EVENT_DEFAULT));
        let mut intervals = Vec::new();
        for _ in 0..warm_up + timed {
            // This empties the cache, and keeps the GPU busy while the graph is queued.
            flush.poison()?;
            stream.join(&self.stream)?;
            let start = mark()?;
            graph.launch()?;
            intervals.push((start, mark()?));
            self.stream.join(&stream)?;
        }
        let times = intervals[warm_up..].iter().map(|(start, end)| elapsed_ms(start, end));
        let mut times = times.collect::<Result<Vec<f32>>>()?;
        times.sort_by(f32::total_cmp);
        Ok(times[timed / 2].into())
    }
}

impl Backend for Cuda {
    fn device(&self) -> String {
        let real = self.real.name();
        let target = self.target.name();
        let emulated = if real == target { String::new() } else { format!(" emulating {target}") };
        format!("{}, {real}{emulated}, NVRTC {}", self.real.device, self.compiler.version())
    }

    fn hardware(&self) -> Option<Hardware> {
        Some(Hardware {
            vendor: "nvidia".into(),
            name: self.real.device.into(),
            driver: driver_version().unwrap_or_default(),
            compiler: format!("NVRTC {}", self.compiler.version()),
            software: false,
        })
    }

    fn capability(&self) -> Option<u32> {
        Some(self.target.capability)
    }

    fn precision(&self, call: &Call) -> Precision {
        ops::precision(call)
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
                self.graphs.insert(
                    number,
                    (self.capture(&self.context.new_stream()?, &resident.launches)?, resident),
                );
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
        self.execute(&resident, memory, || {
            self.median_ms(&resident.launches, &Allocation::new(FLUSH_BYTES)?, RUNS)
        })
    }
}
