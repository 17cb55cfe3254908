//! Turns a call into launches, or says why it cannot. Nothing here needs a GPU.

mod attention;
mod cache_write;
mod flash;
mod indexer;
mod inkling_prep;
mod latent;
mod linear;
mod lists;
mod moe;
mod pool;
mod quantize;
mod recurrent;
mod rope;
mod rows;
mod turboquant;
mod weights;

use anyhow::Result;
use kernproof_reference::call::Call;
use kernproof_reference::{DType, Inputs, Memory, Op, Precision, View};

use super::args::{Tensor, Value, args};
use super::shader::LANES;
use crate::unsupported;

/// One line for each operation that this back end serves.
const IMPLEMENTATIONS: &[Implementation] = &[
    attention::ATTENTION,
    flash::MERGE_ATTENTION_STATES,
    cache_write::KV_CACHE_WRITE,
    inkling_prep::INKLING_QKV_PREP,
    quantize::NVFP4_QDQ,
    quantize::NM_SPARSIFY,
    quantize::CAST,
    latent::SPARSE_ATTENTION,
    latent::MLA_CACHE_ENCODE,
    latent::MLA_CACHE_DECODE,
    indexer::INDEXER_LOGITS,
    indexer::INDEXER_LOGITS_PAGED,
    indexer::TOPK,
    indexer::INDEXER_TOPK,
    lists::INDEX_TO_SLOT,
    pool::SOFTMAX_POOL,
    lists::KPOOL_EXPAND,
    lists::KPOOL_SELECT,
    turboquant::TURBOQUANT_ENCODE,
    turboquant::TURBOQUANT_DECODE,
    turboquant::TURBOQUANT_ATTENTION,
    quantize::FP8_QUANTIZE,
    linear::FP8_BLOCK_GEMM,
    moe::MOE_ROUTE,
    moe::MOE_ALIGN,
    moe::FUSED_MOE,
    rope::ROPE,
    rope::ROPE_FREQUENCIES,
    rows::RMS_NORM,
    rows::GATED_ACTIVATION,
    weights::LINEAR,
    weights::WEIGHT_DEQUANTIZE,
    weights::BLOCK_QUANTIZE,
    recurrent::GATED_DELTA_RULE,
    recurrent::CAUSAL_CONV1D,
    recurrent::SELECTIVE_SCAN,
];

/// How this back end serves one operation. Each stands beside its kernel.
struct Implementation {
    op: &'static str,
    plan: fn(&mut Planner) -> Result<()>,
    /// What the kernel declares for a call.
    precision: fn(&Call) -> Precision,
}

impl Implementation {
    fn of(call: &Call) -> Result<&'static Self> {
        match IMPLEMENTATIONS.iter().find(|implementation| implementation.op == call.op) {
            Some(implementation) => Ok(implementation),
            None => unsupported!("wgpu has no kernel for {}", call.op),
        }
    }
}

/// The alignment of each buffer in the arena. Before the first lie the words of its status.
const ALIGNMENT: usize = 256;
const MAX_SCRATCH_BYTES: u64 = 16 << 20;
/// What an item is taken to cost, in multiply-adds.
const ITEM_WORK: usize = 1024;

#[derive(Default)]
pub struct LaunchPlan {
    /// Where each of the call's buffers starts in the arena.
    pub addresses: Vec<usize>,
    /// The size of the buffers, the constants and the scratch, which starts as zeros.
    pub bytes: usize,
    pub constants: Vec<(usize, Vec<u32>)>,
    pub launches: Vec<Launch>,
}

pub struct Launch {
    pub kernel: &'static str,
    pub groups: usize,
    /// The work of one workgroup, in multiply-adds.
    pub group_work: usize,
    pub items: usize,
    pub args: Value,
}

struct Planner<'a> {
    call: &'a Call,
    inputs: Inputs<'a>,
    /// Work whose scratch would be larger runs in batches.
    scratch_bytes: usize,
    plan: LaunchPlan,
}

/// The constants of `convert.wgsl`.
#[derive(Clone, Copy)]
enum Conversion {
    Verbatim,
    ByValue,
    FromE8m0,
    ToE8m0,
}

/// What the kernel for this call declares.
pub fn precision(call: &Call) -> Precision {
    Implementation::of(call).map(|found| (found.precision)(call)).unwrap_or_default()
}

/// What a shader does unless it says otherwise. Without tensor cores, it narrows nothing but P.
fn shader_precision(call: &Call) -> Precision {
    let mut precision = crate::strict_precision(call);
    // WGSL allows exp2 of a fraction 4 ulps, a division 2.5, and each other step one.
    precision.exp_error = Some(2_f64.powi(-20));
    precision.tanh_error = Some(2_f64.powi(-19));
    precision
}

pub fn plan(call: &Call, memory: &Memory, limits: &wgpu::Limits) -> Result<LaunchPlan> {
    let operation = Implementation::of(call)?.plan;
    for (name, view) in call.inputs.iter().chain(&call.outputs) {
        if !view.offset.is_multiple_of(view.dtype.size()) {
            unsupported!("`{name}` is not aligned to its elements");
        }
    }
    let plan = LaunchPlan { bytes: ALIGNMENT, ..LaunchPlan::default() };
    let scratch_bytes =
        (limits.max_storage_buffer_binding_size / 8).min(MAX_SCRATCH_BYTES) as usize;
    let inputs = call.inputs(memory)?;
    let mut planner = Planner { call, inputs, scratch_bytes, plan };
    for buffer in memory.buffers() {
        let address = planner.reserve(buffer.bytes().len());
        planner.plan.addresses.push(address);
    }
    operation(&mut planner).map(|()| planner.plan)
}

impl<'a> Planner<'a> {
    /// The validated call.
    fn problem<O: Op>(&self) -> Result<O::Problem<'a>> {
        Ok(O::problem(&self.call.params, &self.inputs)?)
    }

    fn reserve(&mut self, bytes: usize) -> usize {
        let address = self.plan.bytes;
        self.plan.bytes += bytes.next_multiple_of(ALIGNMENT);
        address
    }

    fn view(&self, view: &View) -> Tensor {
        Tensor::new(self.plan.addresses[view.buffer], view)
    }

    fn tensor(&self, tensor: kernproof_reference::Tensor) -> Tensor {
        self.view(tensor.view)
    }

    fn input(&self, name: &str) -> Option<Tensor> {
        self.call.inputs.get(name).map(|view| self.view(view))
    }

    fn output(&self, name: &str) -> Result<Tensor> {
        Ok(self.view(self.call.output(name)?))
    }

    /// Row-major zeros that last as long as the call.
    fn temporary(&mut self, dtype: DType, shape: &[usize]) -> Tensor {
        let view = View::packed(0, 0, dtype, shape);
        Tensor::new(self.reserve(dtype.size() * view.count()), &view)
    }

    fn constant(&mut self, dtype: DType, shape: &[usize], words: Vec<u32>) -> Tensor {
        let tensor = self.temporary(dtype, shape);
        self.plan.constants.push((tensor.address, words));
        tensor
    }

    fn table<const N: usize>(&mut self, rows: &[[usize; N]]) -> Tensor {
        let words = rows.as_flattened().iter().map(|entry| *entry as u32).collect();
        self.constant(DType::I32, &[rows.len(), N], words)
    }

    fn floats(&mut self, values: &[f32]) -> Tensor {
        self.constant(DType::F32, &[values.len()], values.iter().map(|x| x.to_bits()).collect())
    }

    /// Starts `groups` workgroups, each with about `group_work` multiply-adds to do.
    fn groups(&mut self, kernel: &'static str, groups: usize, group_work: usize, args: Value) {
        self.launch(Launch { kernel, groups, group_work, items: groups, args });
    }

    /// Starts an invocation for each item.
    fn items(&mut self, kernel: &'static str, items: usize, args: Value) {
        let groups = items.div_ceil(LANES);
        let group_work = LANES * ITEM_WORK;
        self.launch(Launch { kernel, groups, group_work, items, args });
    }

    fn launch(&mut self, launch: Launch) {
        self.plan.launches.extend((launch.groups > 0).then_some(launch));
    }

    fn convert(&mut self, from: &Tensor, to: &Tensor, conversion: Conversion, saturates: bool) {
        let input = from.flat();
        let output = to.flat();
        let conversion = conversion as u32;
        self.items("convert", to.count(), args! { input, output, conversion, saturates });
    }

    fn copy(&mut self, from: &Tensor, to: &Tensor) {
        let is_alike = from.dtype == to.dtype;
        let conversion = if is_alike { Conversion::Verbatim } else { Conversion::ByValue };
        self.convert(from, to, conversion, false);
    }

    fn fill(&mut self, tensor: &Tensor, code: u32) {
        let code = self.constant(DType::I32, &[], vec![code]);
        self.convert(&code, tensor, Conversion::Verbatim, false);
    }
}

#[cfg(test)]
mod tests {
    use kernproof_reference::Params;

    use super::*;

    fn scratch_of(op: &str, params: Params, shapes: &[(&str, &[usize])]) -> usize {
        let mut memory = Memory::default();
        let zeros = |(name, shape): &(&str, &[usize])| {
            let bytes = vec![0; 4 * shape.iter().product::<usize>()];
            (name.to_string(), memory.add_bytes(DType::F32, shape, &bytes).unwrap())
        };
        let inputs = shapes.iter().map(zeros).collect();
        let mut call = Call::new(op, &params, inputs, &memory).unwrap();
        call.allocate_outputs(&mut memory).unwrap();
        plan(&call, &memory, &wgpu::Limits::default()).unwrap().bytes - memory.resident_bytes()
    }

    #[test]
    fn scratch_does_not_grow_with_the_square_of_the_context() {
        let tokens = 1 << 17;
        let budget = MAX_SCRATCH_BYTES as usize;
        let heads: &[usize] = &[tokens, 1, 16];
        let skips = Params::from_iter([("skip_softmax_threshold".into(), 0.01.into())]);
        let shapes = [("q", heads), ("k", heads), ("v", heads)];
        assert!(scratch_of("attention", skips, &shapes) < 4 * budget);

        let best = Params::from_iter([("k".into(), 4.into())]);
        let shapes = [("q", heads), ("weights", &[tokens, 1]), ("k", &[tokens, 16])];
        assert!(scratch_of("indexer_topk", best, &shapes) < 2 * budget);
    }
}
