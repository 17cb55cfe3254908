//! The boundary to wgpu: pipelines, dispatches and the device's errors.

use std::cell::Cell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use kernproof_reference::call::Call;
use kernproof_reference::{Memory, Precision};
use wgpu::BufferUsages;

use super::arena::{Arena, Banks};
use super::args::args;
use super::ops::{self, Launch};
use super::shader::Shader;
use super::{adapter, twin};
use crate::{Backend, Hardware, Unsupported, unsupported};

/// The multiply-adds of one submission: a fraction of a second on an integrated GPU, whose
/// watchdog allows about two.
const SUBMISSION_WORK: usize = 1 << 32;
const SUBMISSION_TIMEOUT: Duration = Duration::from_secs(300);

pub struct Wgpu {
    hardware: Hardware,
    gpu: Gpu,
    kernels: HashMap<(&'static str, Banks), Kernel>,
}

pub struct Gpu {
    device: wgpu::Device,
    core: Arc<wgpu::wgc::device::Device>,
    limits: wgpu::Limits,
    pub queue: wgpu::Queue,
    /// The first error that wgpu has reported since the last check.
    fault: Arc<Mutex<Option<anyhow::Error>>>,
    /// Why the device is gone for good.
    loss: Arc<OnceLock<String>>,
    /// Counts down to the submission that a test wants dropped.
    until_abort: Cell<usize>,
}

struct Kernel {
    shader: Shader,
    pipeline: wgpu::ComputePipeline,
}

impl Wgpu {
    /// Opens one of the [`adapters`](super::adapters), by default the first. Under
    /// `CUDA_VISIBLE_DEVICES`, that is the first NVIDIA GPU that the variable names.
    pub fn open(device: Option<usize>) -> Result<Self> {
        Self::open_within(device, |_| {})
    }

    /// Like [`Self::open`], as if the adapter had lower limits.
    pub fn open_within(
        device: Option<usize>,
        lower: impl FnOnce(&mut wgpu::Limits),
    ) -> Result<Self> {
        let found = adapter::find();
        let count = found.len();
        ensure!(count > 0, "no adapter was found; wgpu needs {}", adapter::NEEDS);
        let number = device.map_or_else(|| twin::default_among(&found), Ok)?;
        ensure!(number < count, "there is no adapter {number}: wgpu sees {count}, from 0 on");
        let hardware = adapter::describe(&found[number].get_info());
        let mut gpu =
            Gpu::open(&found[number]).with_context(|| format!("opening {}", hardware.name))?;
        lower(&mut gpu.limits);
        Ok(Self { hardware, gpu, kernels: HashMap::new() })
    }

    /// Gives the device up, as a reset of the driver would take it.
    pub fn lose_device(&self) {
        self.gpu.device.destroy();
    }

    /// Drops a later submission without a word, as Metal does when it aborts a command buffer.
    pub fn abort_submission(&self, number: usize) {
        self.gpu.until_abort.set(number + 1);
    }

    /// Compiles the kernel if it is new, and gives the words of its arguments.
    fn prepare(&mut self, launch: &Launch, banks: Banks) -> Result<Vec<u32>> {
        let kernel = match self.kernels.entry((launch.kernel, banks)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(self.gpu.compile(launch.kernel, banks)?),
        };
        let whole = args! { items: launch.items, probe_turns: 2_u32, args: launch.args.clone() };
        kernel.shader.encode(&whole)
    }
}

/// Whether a desktop GPU would take the call. A refusal is an [`Unsupported`] error.
pub fn check_support(call: &Call, memory: &Memory) -> Result<()> {
    let limits = wgpu::Limits {
        max_storage_buffer_binding_size: 1 << 30,
        max_buffer_size: 1 << 30,
        ..wgpu::Limits::default()
    };
    Banks::holding(ops::plan(call, memory, &limits)?.bytes, &limits).map(drop)
}

impl Backend for Wgpu {
    fn device(&self) -> String {
        let Hardware { name, driver, compiler, software, .. } = &self.hardware;
        let kind = if *software { "software adapter " } else { "" };
        format!("{kind}{name}, driver {driver}, {compiler}")
    }

    fn hardware(&self) -> Option<Hardware> {
        Some(self.hardware.clone())
    }

    fn run(&mut self, call: &Call, memory: &mut Memory) -> Result<()> {
        self.gpu.check()?;
        let plan = ops::plan(call, memory, &self.gpu.limits)?;
        let banks = Banks::holding(plan.bytes, &self.gpu.limits)?;
        let arguments = plan.launches.iter().map(|launch| self.prepare(launch, banks));
        let arguments = arguments.collect::<Result<Vec<_>>>()?;

        let mut arena = Arena::new(&self.gpu, &plan, banks)?;
        arena.upload(memory)?;
        for (launch, words) in plan.launches.iter().zip(arguments) {
            let pipeline = &self.kernels[&(launch.kernel, banks)].pipeline;
            self.gpu.launch(pipeline, launch, words, &arena.banks)?;
            arena.expect_groups(launch.groups);
        }
        if arena.has_cut_loops()? {
            unsupported!("the call is past llvmpipe's limit of 65,535 loop turns in an invocation");
        }
        arena.download(memory)
    }

    fn precision(&self, call: &Call) -> Precision {
        ops::precision(call)
    }
}

impl Gpu {
    fn open(adapter: &wgpu::Adapter) -> Result<Self> {
        let required_limits = adapter.limits();
        let descriptor = wgpu::DeviceDescriptor { required_limits, ..Default::default() };
        let (device, queue) = pollster::block_on(adapter.request_device(&descriptor))?;
        // wgpu's own `poll` panics when the device is lost, and this one does not.
        let core = device.as_core().context("the adapter is not a native one")?;
        let limits = device.limits();
        let gpu = Self {
            device,
            core,
            limits,
            queue,
            fault: Arc::default(),
            loss: Arc::default(),
            until_abort: 0.into(),
        };
        let fault = gpu.fault.clone();
        let loss = gpu.loss.clone();
        gpu.device.on_uncaptured_error(Arc::new(move |error| {
            let error = match error {
                wgpu::Error::OutOfMemory { .. } => {
                    Unsupported("the GPU has no room for the call's buffers".into()).into()
                }
                other => anyhow!("{other}"),
            };
            fault.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(error);
        }));
        gpu.device.set_device_lost_callback(move |reason, message| {
            loss.get_or_init(|| if message.is_empty() { format!("{reason:?}") } else { message });
        });
        Ok(gpu)
    }

    fn check(&self) -> Result<()> {
        let fault = self.fault.lock().unwrap_or_else(PoisonError::into_inner).take();
        let reason = self.loss.get().map_or("no reason was given", String::as_str);
        ensure!(self.core.is_valid(), "the device was lost: {reason}");
        fault.map_or(Ok(()), Err)
    }

    pub fn buffer(&self, bytes: usize, usage: BufferUsages) -> Result<wgpu::Buffer> {
        let descriptor = wgpu::BufferDescriptor {
            label: None,
            size: bytes as u64,
            usage,
            mapped_at_creation: false,
        };
        let buffer = self.device.create_buffer(&descriptor);
        self.check().map(|()| buffer)
    }

    /// Runs the commands and the writes that are queued, and waits for them. `to_read` is then mapped.
    pub fn submit(
        &self,
        to_read: Option<&wgpu::Buffer>,
        record: impl FnOnce(&mut wgpu::CommandEncoder),
    ) -> Result<()> {
        let mut encoder = self.device.create_command_encoder(&Default::default());
        if self.until_abort.replace(self.until_abort.get().saturating_sub(1)) != 1 {
            record(&mut encoder);
        }
        if let Some(buffer) = to_read {
            // A failure shows when the range is asked for.
            encoder.map_buffer_on_submit(buffer, wgpu::MapMode::Read, .., drop);
        }
        self.queue.submit([encoder.finish()]);
        self.check()?;
        let timeout = Some(SUBMISSION_TIMEOUT);
        let waited = self.core.poll(wgpu::wgt::PollType::Wait { submission_index: None, timeout });
        self.check()?;
        waited.map(drop).context("waiting for the GPU")
    }

    fn compile(&self, name: &str, banks: Banks) -> Result<Kernel> {
        let shader = Shader::new(name, banks)?;
        let needed = shader.workgroup_bytes();
        let room = self.limits.max_compute_workgroup_storage_size;
        if needed > room {
            unsupported!(
                "`{name}` shares {needed} bytes, and the adapter's \
                 max_compute_workgroup_storage_size is {room}"
            );
        }
        let source = wgpu::ShaderSource::Wgsl(shader.source.as_str().into());
        let descriptor = wgpu::ShaderModuleDescriptor { label: Some(name), source };
        // A counter in each loop would keep the driver from unrolling it.
        let checks = wgpu::ShaderRuntimeChecks {
            force_loop_bounding: false,
            ..wgpu::ShaderRuntimeChecks::checked()
        };
        // SAFETY: every loop of the kernels ends, and accesses are still checked.
        #[expect(unsafe_code)]
        let module = unsafe { self.device.create_shader_module_trusted(descriptor, checks) };
        let pipeline = self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: Some(name),
            layout: None,
            module: &module,
            entry_point: None,
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory: false,
                ..Default::default()
            },
            cache: None,
        });
        self.check().map(|()| Kernel { shader, pipeline })
    }

    fn launch(
        &self,
        pipeline: &wgpu::ComputePipeline,
        launch: &Launch,
        mut words: Vec<u32>,
        banks: &[wgpu::Buffer],
    ) -> Result<()> {
        let uniform =
            self.buffer(4 * words.len(), BufferUsages::UNIFORM | BufferUsages::COPY_DST)?;
        let entry = |(binding, buffer)| wgpu::BindGroupEntry {
            binding,
            resource: wgpu::Buffer::as_entire_binding(buffer),
        };
        let bindings = self.device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &pipeline.get_bind_group_layout(0),
            entries: &Vec::from_iter((0..).zip([&uniform].into_iter().chain(banks)).map(entry)),
        });
        let most = self.limits.max_compute_workgroups_per_dimension as usize;
        let at_once = (SUBMISSION_WORK / launch.group_work.max(1)).clamp(1, most.max(1));
        for first in (0..launch.groups).step_by(at_once) {
            // `first_group` leads the kernel's `Launch`.
            words[0] = first as u32;
            self.queue.write_buffer(&uniform, 0, bytemuck::cast_slice(&words));
            self.submit(None, |encoder| {
                let mut pass = encoder.begin_compute_pass(&Default::default());
                pass.set_pipeline(pipeline);
                pass.set_bind_group(0, &bindings, &[]);
                pass.dispatch_workgroups(at_once.min(launch.groups - first) as u32, 1, 1);
            })?;
        }
        Ok(())
    }
}
