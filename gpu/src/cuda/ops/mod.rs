//! Turns a call into launches, or says why it cannot. Nothing here needs a GPU.

mod amax;
mod attention;
mod block_quantize;
mod cache_qdq;
mod cache_write;
mod cast;
mod conv;
mod fp8_quantize;
mod gated_activation;
mod gating;
mod hopper;
mod hopper_experts;
mod hopper_int4;
mod indexer;
mod inkling_prep;
mod linear;
mod lists;
mod merge;
mod mla_cache;
mod moe;
mod moe_tiles;
mod nm_sparsify;
mod nvfp4_qdq;
mod pool;
mod recurrence;
mod rms_norm;
mod rope;
mod routing;
mod rows;
mod sparse_attention;
mod states;
mod topk;
mod turboquant;
mod weights;

use std::cell::RefCell;
use std::collections::HashSet;

use anyhow::Result;
use kernproof_reference::call::Call;
use kernproof_reference::ops::descales::{self, DescaleLayout};
use kernproof_reference::ops::pages::KvLayout;
use kernproof_reference::{DType, Inputs, Memory, Op, Precision, Selection, View};

pub use moe_tiles::check_own_configs;

use super::args::{self, Descale, Tensor};
use super::tensor_map::TensorMap;
use super::{Kernel, Target};
use crate::unsupported;

/// One line for each operation that this back end serves.
const IMPLEMENTATIONS: &[Implementation] = &[
    attention::ATTENTION,
    merge::MERGE_ATTENTION_STATES,
    cache_write::KV_CACHE_WRITE,
    inkling_prep::INKLING_QKV_PREP,
    nvfp4_qdq::NVFP4_QDQ,
    nm_sparsify::NM_SPARSIFY,
    cast::CAST,
    sparse_attention::SPARSE_ATTENTION,
    mla_cache::MLA_CACHE_ENCODE,
    mla_cache::MLA_CACHE_DECODE,
    indexer::INDEXER_LOGITS,
    indexer::INDEXER_LOGITS_PAGED,
    topk::TOPK,
    topk::INDEXER_TOPK,
    lists::INDEX_TO_SLOT,
    pool::SOFTMAX_POOL,
    lists::KPOOL_EXPAND,
    lists::KPOOL_SELECT,
    turboquant::TURBOQUANT_ENCODE,
    turboquant::TURBOQUANT_DECODE,
    turboquant::TURBOQUANT_ATTENTION,
    fp8_quantize::FP8_QUANTIZE,
    linear::FP8_BLOCK_GEMM,
    routing::MOE_ROUTE,
    routing::MOE_ALIGN,
    moe::FUSED_MOE,
    rope::ROPE,
    rope::ROPE_FREQUENCIES,
    rms_norm::RMS_NORM,
    gated_activation::GATED_ACTIVATION,
    weights::LINEAR,
    weights::WEIGHT_DEQUANTIZE,
    block_quantize::BLOCK_QUANTIZE,
    recurrence::GATED_DELTA_RULE,
    conv::CAUSAL_CONV1D,
    recurrence::SELECTIVE_SCAN,
];

/// How this back end serves one operation. Each stands beside its kernel.
struct Implementation {
    op: &'static str,
    plan: fn(&mut Planner) -> Result<Vec<Launch>>,
    /// What the kernel declares for a call.
    precision: fn(&Call) -> Precision,
    /// The builds that the module defines, to be compiled ahead of their first use.
    kernels: fn(&Target) -> Vec<Kernel>,
}

impl Implementation {
    fn of(call: &Call) -> Result<&'static Self> {
        match IMPLEMENTATIONS.iter().find(|implementation| implementation.op == call.op) {
            Some(implementation) => Ok(implementation),
            None => unsupported!("cuda has no kernel for {}", call.op),
        }
    }
}

pub struct Launch {
    pub kernel: Kernel,
    pub blocks: usize,
    pub threads: usize,
    pub shared_bytes: usize,
    pub args: Vec<u8>,
    /// Further arguments.
    pub maps: Vec<TensorMap>,
    /// The kernel starts with `await_earlier_launch`.
    pub overlaps: bool,
}

struct Planner<'a> {
    call: &'a Call,
    inputs: Inputs<'a>,
    target: &'a Target,
    /// Where each buffer starts on the device.
    addresses: &'a [u64],
    /// Allocates a number of bytes for the length of the call.
    scratch: &'a mut dyn FnMut(usize) -> Result<u64>,
    selections: &'a RefCell<Vec<Selection>>,
}

/// Every kernel that can be launched on a target; of those with free tiles, one size.
pub fn kernels(target: &Target) -> Vec<Kernel> {
    let all = IMPLEMENTATIONS.iter().flat_map(|implementation| (implementation.kernels)(target));
    // Operations that share a module list the same kernels.
    let mut seen = HashSet::new();
    all.filter(|kernel| seen.insert(kernel.clone())).collect()
}

/// The kernels that a call would launch. A refusal is an [`Unsupported`](crate::Unsupported) error.
pub fn check_support(call: &Call, memory: &Memory, target: &Target) -> Result<Vec<Kernel>> {
    choose(call, memory, target).0
}

/// Like [`check_support`], with each selection that was made on the way.
pub fn choose(
    call: &Call,
    memory: &Memory,
    target: &Target,
) -> (Result<Vec<Kernel>>, Vec<Selection>) {
    let addresses = vec![0; memory.buffers().len()];
    let selections = RefCell::default();
    let launches = plan(call, memory, target, &addresses, &mut |_| Ok(256), &selections);
    (
        launches.map(|launches| launches.into_iter().map(|launch| launch.kernel).collect()),
        selections.take(),
    )
}

/// The bytes of scratch that a call would allocate.
pub fn workspace_bytes(call: &Call, memory: &Memory, target: &Target) -> Result<usize> {
    let addresses = vec![0; memory.buffers().len()];
    let mut total = 0;
    let mut count = |bytes| {
        total += bytes;
        Ok(0)
    };
    plan(call, memory, target, &addresses, &mut count, &RefCell::default())?;
    Ok(total)
}

/// What the kernel for this call declares.
pub fn precision(call: &Call) -> Precision {
    Implementation::of(call).map(|found| (found.precision)(call)).unwrap_or_default()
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
    selections: &RefCell<Vec<Selection>>,
) -> Result<Vec<Launch>> {
    require_baseline(target)?;
    let planner =
        &mut Planner { call, inputs: call.inputs(memory)?, target, addresses, scratch, selections };
    let launches = (Implementation::of(call)?.plan)(planner)?;
    launches.iter().try_for_each(|launch| int(launch.blocks).map(drop))?;
    Ok(launches)
}

impl<'a> Planner<'a> {
    /// The validated call.
    fn problem<O: Op>(&self) -> Result<O::Problem<'a>> {
        Ok(O::problem(&self.call.params, &self.inputs)?)
    }

    /// The name of the first kernel that accepts.
    fn select(&self, selection: Selection) -> Result<String> {
        self.selections.borrow_mut().push(selection.clone());
        Ok(selection
            .selected()
            .map_err(|reasons| crate::Unsupported(reasons.to_string()))?
            .to_owned())
    }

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

    /// A row-major tensor that lasts as long as the call.
    fn temporary(&mut self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let view = View::packed(0, 0, dtype, shape);
        Ok(Tensor::new((self.scratch)(dtype.size() * view.count())?, dtype, &view.strides))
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

    /// The scales of an operand whose heads have this number of channels. `layout` is that of its pages.
    fn descale(
        &self,
        descale: Option<descales::Descale>,
        channels: usize,
        layout: Option<KvLayout>,
    ) -> Result<Descale> {
        let Some(descales::Descale { name, tensor, groups, layout: order }) = descale else {
            return Ok(Descale::default());
        };
        let scales = match (groups, layout) {
            (None, _) => self.repeating(tensor.view).with_one_head(),
            (Some(_), Some(layout)) => self.cache(name, layout),
            (Some(_), None) => self.input(name).broadcast(),
        };
        Ok(Descale {
            scales,
            groups: int(groups.unwrap_or(1))?,
            group_size: int(channels / groups.unwrap_or(1))?,
            by_sequence: groups.is_none().into(),
            is_interleaved: (order == DescaleLayout::Trtllm).into(),
        })
    }

    /// A tensor in which an axis of size 1 serves every index.
    fn repeating(&self, view: &View) -> Tensor {
        let mut tensor = self.tensor(view);
        let axes = tensor.byte_strides.iter_mut().zip(&view.shape);
        axes.filter(|(_, size)| **size == 1).for_each(|(stride, _)| *stride = 0);
        tensor
    }
}

impl Launch {
    /// A thread for each of `count` things.
    fn per_element(kernel: Kernel, count: usize, args: &impl bytemuck::NoUninit) -> Self {
        Self::simple(kernel, count.div_ceil(256), 256, args)
    }

    /// A thread for each eight channels of a matrix, as `channel_run.cuh` deals them.
    fn per_run(kernel: Kernel, [rows, width]: [usize; 2], args: &impl bytemuck::NoUninit) -> Self {
        Self::per_element(kernel, rows * width.div_ceil(8), args).overlapping()
    }

    /// A launch without shared memory.
    fn simple(
        kernel: Kernel,
        blocks: usize,
        threads: usize,
        args: &impl bytemuck::NoUninit,
    ) -> Self {
        let args = args::bytes(args);
        Self { kernel, blocks, threads, shared_bytes: 0, args, maps: Vec::new(), overlaps: false }
    }

    fn overlapping(self) -> Self {
        Self { overlaps: true, ..self }
    }
}

/// Kernels load rows in pieces of `elements` elements.
fn require_aligned(name: &str, view: &View, elements: usize) -> Result<()> {
    let aligned = view.offset.is_multiple_of(elements * view.dtype.size());
    if !matches!(&view.strides[..], [outer @ .., 1] if aligned && outer.iter().all(|s| s % elements == 0))
    {
        unsupported!("the rows of `{name}` are not contiguous and aligned to {elements} elements");
    }
    Ok(())
}

/// The operands of 16-bit tensor cores have the type `dtype`, or are FP8, which widens exactly.
fn require_operands(dtype: DType, operands: &[(&str, &View)]) -> Result<()> {
    if !matches!(dtype, DType::BF16 | DType::F16) {
        unsupported!(
            "`{}` is {dtype}; the tensor-core kernels take bf16, f16 and e4m3",
            operands[0].0
        );
    }
    for (name, view) in operands {
        // Eight channels of NVFP4 take four bytes.
        if view.dtype == DType::U8 {
            require_aligned(name, view, 4)?;
            continue;
        }
        if view.dtype != dtype && !view.dtype.is_fp8() {
            unsupported!(
                "`{name}` is {}; beside the other operands it must be {dtype} or FP8",
                view.dtype
            );
        }
        require_aligned(name, view, 8)?;
    }
    Ok(())
}

/// A count that kernels keep in an `int`, with room to add two of them.
fn int(count: usize) -> Result<i32> {
    if count >= 1 << 30 {
        unsupported!("a count of {count} is past the kernels' limit of 2^30");
    }
    Ok(count as i32)
}
