//! Turns a call into launches, or says why it cannot. Nothing here needs a GPU.

mod amax;
mod attention;
mod cache_qdq;
mod cache_write;
mod cast;
mod inkling_prep;
mod merge;
mod nm_sparsify;
mod nvfp4_qdq;
mod tiling;

use anyhow::Result;
use kernproof_reference::call::Call;
use kernproof_reference::ops::pages::KvLayout;
use kernproof_reference::{Inputs, Memory, View};

use super::args::{self, Tensor};
use super::{Kernel, Target};
use crate::unsupported;

pub struct Launch {
    pub kernel: Kernel,
    pub blocks: usize,
    pub threads: usize,
    pub shared_bytes: usize,
    pub args: Vec<u8>,
}

struct Planner<'a> {
    call: &'a Call,
    inputs: Inputs<'a>,
    target: &'a Target,
    /// Where each buffer starts on the device.
    addresses: &'a [u64],
    /// Allocates so many bytes for the length of the call.
    scratch: &'a mut dyn FnMut(usize) -> Result<u64>,
}

/// Every kernel that can be launched on a target.
pub fn kernels(target: &Target) -> Vec<Kernel> {
    let others = [
        merge::kernel(),
        cache_write::kernel(),
        inkling_prep::kernel(),
        cast::kernel(),
        amax::kernel(),
        cache_qdq::kernel(),
        nvfp4_qdq::kernel(),
        nm_sparsify::kernel(),
    ];
    attention::kernels(target).chain(others).collect()
}

/// The kernels that a call would launch. A refusal is an [`Unsupported`](crate::Unsupported) error.
pub fn check_support(call: &Call, memory: &Memory, target: &Target) -> Result<Vec<Kernel>> {
    let launches = plan(call, memory, target, &vec![0; memory.buffers().len()], &mut |_| Ok(8))?;
    Ok(launches.into_iter().map(|launch| launch.kernel).collect())
}

pub fn require_baseline(target: &Target) -> Result<()> {
    if target.capability < 80 {
        unsupported!("the kernels need SM 8.0 or later, and the GPU is {}", target.name());
    }
    Ok(())
}

pub fn plan(
    call: &Call,
    memory: &Memory,
    target: &Target,
    addresses: &[u64],
    scratch: &mut dyn FnMut(usize) -> Result<u64>,
) -> Result<Vec<Launch>> {
    require_baseline(target)?;
    let planner = &mut Planner { call, inputs: call.inputs(memory)?, target, addresses, scratch };
    let launches = match call.op.as_str() {
        "attention" => attention::plan(planner)?,
        "merge_attention_states" => merge::plan(planner)?,
        "kv_cache_write" => cache_write::plan(planner)?,
        "inkling_qkv_prep" => inkling_prep::plan(planner)?,
        "nvfp4_qdq" => nvfp4_qdq::plan(planner)?,
        "nm_sparsify" => nm_sparsify::plan(planner)?,
        "cast" => cast::plan(planner)?,
        op => unsupported!("cuda has no kernel for {op}"),
    };
    launches.iter().try_for_each(|launch| int(launch.blocks).map(drop))?;
    Ok(launches)
}

impl Planner<'_> {
    fn tensor(&self, view: &View) -> Tensor {
        Tensor::new(self.addresses[view.buffer] + view.offset as u64, view.dtype, &view.strides)
    }

    /// Null if the call has no such input.
    fn input(&self, name: &str) -> Tensor {
        self.call.inputs.get(name).map(|view| self.tensor(view)).unwrap_or_default()
    }

    fn output(&self, name: &str) -> Result<Tensor> {
        Ok(self.tensor(self.call.output(name)?))
    }

    /// A contiguous tensor under another shape.
    fn reshaped(&self, view: &View, shape: &[usize]) -> Result<Tensor> {
        let packed = |shape: &[usize]| View::packed(view.buffer, view.offset, view.dtype, shape);
        if *view != packed(&view.shape) {
            unsupported!("{} takes only contiguous tensors", self.call.op);
        }
        Ok(self.tensor(&packed(shape)))
    }

    /// A cache indexed by page, token, head and dim, whatever its layout.
    fn cache(&self, name: &str, layout: KvLayout) -> Tensor {
        let mut cache = self.input(name);
        if layout == KvLayout::Hnd {
            cache.byte_strides.swap(1, 2);
        }
        cache
    }
}

impl Launch {
    /// A thread for each of `count` things.
    fn per_element(kernel: Kernel, count: usize, args: &impl bytemuck::NoUninit) -> Self {
        Self::simple(kernel, count.div_ceil(256), 256, args)
    }

    /// A launch without shared memory.
    fn simple(
        kernel: Kernel,
        blocks: usize,
        threads: usize,
        args: &impl bytemuck::NoUninit,
    ) -> Self {
        Self { kernel, blocks, threads, shared_bytes: 0, args: args::bytes(args) }
    }
}

/// A count that kernels keep in an `int`, with room to add two of them.
fn int(count: usize) -> Result<i32> {
    if count >= 1 << 30 {
        unsupported!("a count of {count} is past the kernels' limit of 2^30");
    }
    Ok(count as i32)
}
