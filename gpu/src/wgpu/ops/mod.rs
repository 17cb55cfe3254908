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
mod turboquant;

use anyhow::Result;
use kernproof_reference::call::Call;
use kernproof_reference::{DType, Inputs, Memory, Params, View};

use super::args::{Tensor, Value, args};
use super::shader::LANES;
use crate::unsupported;

/// Of each buffer in the arena. Before the first lies the status word of `entry.wgsl`.
const ALIGNMENT: usize = 256;
const MAX_SCRATCH_BYTES: u64 = 16 << 20;
/// What an item is taken to cost, in multiply-adds.
const ITEM_WORK: usize = 1024;

#[derive(Default)]
pub struct Plan {
    /// Where each of the call's buffers starts in the arena.
    pub addresses: Vec<usize>,
    /// Of the buffers, the constants and the scratch, which starts as zeros.
    pub bytes: usize,
    pub constants: Vec<(usize, Vec<u32>)>,
    pub launches: Vec<Launch>,
}

pub struct Launch {
    pub kernel: &'static str,
    pub groups: usize,
    /// Of one workgroup, in multiply-adds.
    pub group_work: usize,
    pub items: usize,
    pub args: Value,
}

struct Planner<'a> {
    call: &'a Call,
    params: &'a Params,
    inputs: Inputs<'a>,
    /// Work whose scratch would be larger runs in batches.
    scratch_bytes: usize,
    plan: Plan,
}

/// The constants of `convert.wgsl`.
#[derive(Clone, Copy)]
enum Conversion {
    Verbatim,
    ByValue,
    FromE8m0,
    ToE8m0,
}

pub fn plan(call: &Call, memory: &Memory, limits: &wgpu::Limits) -> Result<Plan> {
    let operation: fn(&mut Planner) -> Result<()> = match call.op.as_str() {
        "attention" => attention::plan,
        "merge_attention_states" => flash::merge,
        "kv_cache_write" => cache_write::plan,
        "inkling_qkv_prep" => inkling_prep::plan,
        "nvfp4_qdq" => quantize::nvfp4,
        "nm_sparsify" => quantize::sparsify,
        "cast" => quantize::cast,
        "sparse_attention" => latent::attend,
        "mla_cache_encode" => latent::encode,
        "mla_cache_decode" => latent::decode,
        "indexer_logits" => indexer::contiguous,
        "indexer_logits_paged" => indexer::paged,
        "topk" => indexer::topk_of_logits,
        "indexer_topk" => indexer::topk_of_keys,
        "index_to_slot" => lists::to_slots,
        "softmax_pool" => pool::plan,
        "kpool_expand" => lists::expand,
        "kpool_select" => lists::select,
        "turboquant_encode" => turboquant::encode,
        "turboquant_decode" => turboquant::decode,
        "turboquant_attention" => turboquant::attend,
        "fp8_quantize" => quantize::fp8,
        "fp8_block_gemm" => linear::plan,
        "moe_route" => moe::route,
        "moe_align" => moe::align,
        "fused_moe" => moe::fused,
        op => unsupported!("wgpu has no kernel for {op}"),
    };
    for (name, view) in call.inputs.iter().chain(&call.outputs) {
        if !view.offset.is_multiple_of(view.dtype.size()) {
            unsupported!("`{name}` is not aligned to its elements");
        }
    }
    let plan = Plan { bytes: ALIGNMENT, ..Plan::default() };
    let scratch_bytes =
        (limits.max_storage_buffer_binding_size / 8).min(MAX_SCRATCH_BYTES) as usize;
    let inputs = call.inputs(memory)?;
    let mut planner = Planner { call, params: &call.params, inputs, scratch_bytes, plan };
    for buffer in memory.buffers() {
        let address = planner.reserve(buffer.bytes().len());
        planner.plan.addresses.push(address);
    }
    operation(&mut planner).map(|()| planner.plan)
}

impl Planner<'_> {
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

    /// Starts so many workgroups, each with about so many multiply-adds to do.
    fn groups(&mut self, kernel: &'static str, groups: usize, group_work: usize, args: Value) {
        self.launch(Launch { kernel, groups, group_work, items: groups, args });
    }

    /// Starts an invocation for each item.
    fn items(&mut self, kernel: &'static str, items: usize, args: Value) {
        let (groups, group_work) = (items.div_ceil(LANES), LANES * ITEM_WORK);
        self.launch(Launch { kernel, groups, group_work, items, args });
    }

    fn launch(&mut self, launch: Launch) {
        self.plan.launches.extend((launch.groups > 0).then_some(launch));
    }

    fn convert(&mut self, from: &Tensor, to: &Tensor, conversion: Conversion, saturates: bool) {
        let (input, output, conversion) = (from.flat(), to.flat(), conversion as u32);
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
        let (tokens, budget) = (1 << 17, MAX_SCRATCH_BYTES as usize);
        let heads: &[usize] = &[tokens, 1, 16];
        let skips = Params::from_iter([("skip_softmax_threshold".into(), 0.01.into())]);
        let shapes = [("q", heads), ("k", heads), ("v", heads)];
        assert!(scratch_of("attention", skips, &shapes) < 4 * budget);

        let best = Params::from_iter([("k".into(), 4.into())]);
        let shapes = [("q", heads), ("weights", &[tokens, 1]), ("k", &[tokens, 16])];
        assert!(scratch_of("indexer_topk", best, &shapes) < 2 * budget);
    }
}
