//! The `cpu` back end: the algorithms of the GPU kernels, in their precision, without a GPU.

mod activation;
mod attention;
mod block_quantize;
mod cache_write;
mod cast;
mod conv;
mod descales;
mod indexer;
mod inkling_prep;
mod linear;
mod lists;
mod masks;
mod merge;
mod mla_cache;
mod moe;
mod nm_sparsify;
mod nvfp4;
mod pool;
mod recurrence;
mod rms_norm;
mod rope;
pub(crate) mod rope_frequencies;
mod routing;
mod softmax;
mod sparse_attention;
mod topk;
mod turboquant;
mod weights;

use anyhow::Result;
use kernproof_reference::call::Call;
use kernproof_reference::{Inputs, Memory, Params, Precision, Tensor, View};
use ndarray::Array2;

use crate::{Backend, unsupported};

/// One line for each operation that this back end serves.
const IMPLEMENTATIONS: &[Implementation] = &[
    attention::ATTENTION,
    merge::MERGE_ATTENTION_STATES,
    cache_write::KV_CACHE_WRITE,
    inkling_prep::INKLING_QKV_PREP,
    nvfp4::NVFP4_QDQ,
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
    linear::FP8_QUANTIZE,
    linear::FP8_BLOCK_GEMM,
    routing::MOE_ROUTE,
    routing::MOE_ALIGN,
    moe::FUSED_MOE,
    rope::ROPE,
    rope_frequencies::ROPE_FREQUENCIES,
    rms_norm::RMS_NORM,
    activation::GATED_ACTIVATION,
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
    run: fn(&Params, &Inputs) -> Result<Vec<Written>>,
    /// What the kernel declares for a call.
    precision: fn(&Call) -> Precision,
}

impl Implementation {
    fn of(call: &Call) -> Result<&'static Self> {
        match IMPLEMENTATIONS.iter().find(|implementation| implementation.op == call.op) {
            Some(implementation) => Ok(implementation),
            None => unsupported!("cpu has no kernel for {}", call.op),
        }
    }
}

/// About a minute on two cores.
const MAX_MULTIPLY_ADDS: f64 = 1e12;

pub struct Cpu;

/// Rows of an output, before they are rounded to its type.
struct Written {
    name: &'static str,
    /// Which rows `values` holds; all of them in order if `None`.
    rows: Option<Vec<usize>>,
    values: Values,
}

enum Values {
    Floats(Vec<f32>),
    Indices(Vec<i32>),
    Bytes(Vec<u8>),
    /// Bytes that start at these elements.
    Spans(Vec<(usize, Vec<u8>)>),
}

impl Written {
    fn whole(name: &'static str, values: Vec<f32>) -> Self {
        Self { name, rows: None, values: Values::Floats(values) }
    }

    fn rows(name: &'static str, rows: Vec<usize>, values: Vec<f32>) -> Self {
        Self { name, rows: Some(rows), values: Values::Floats(values) }
    }

    fn indices(name: &'static str, indices: Vec<i32>) -> Self {
        Self { name, rows: None, values: Values::Indices(indices) }
    }

    fn spans(name: &'static str, spans: Vec<(usize, Vec<u8>)>) -> Self {
        Self { name, rows: None, values: Values::Spans(spans) }
    }

    fn bytes(name: &'static str, bytes: Vec<u8>) -> Self {
        Self { name, rows: None, values: Values::Bytes(bytes) }
    }
}

impl Backend for Cpu {
    fn device(&self) -> String {
        format!("{} CPU, {} threads", std::env::consts::ARCH, rayon::current_num_threads())
    }

    fn precision(&self, call: &Call) -> Precision {
        Implementation::of(call).map(|found| (found.precision)(call)).unwrap_or_default()
    }

    fn run(&mut self, call: &Call, memory: &mut Memory) -> Result<()> {
        let kernel = Implementation::of(call)?.run;
        for Written { name, rows, values } in kernel(&call.params, &call.inputs(memory)?)? {
            let (view, rows) = (call.output(name)?, rows.as_deref());
            match values {
                Values::Floats(values) => store(memory, view, rows, &values),
                Values::Indices(values) => store(memory, view, rows, &values),
                Values::Bytes(values) => store(memory, view, rows, &values),
                Values::Spans(spans) => {
                    let buffer = memory.buffers_mut()[view.buffer].bytes_mut();
                    spans.iter().for_each(|(start, bytes)| view.put(buffer, *start, bytes));
                }
            }
        }
        Ok(())
    }
}

fn store<T: Copy + Default + Into<f64> + Sync>(
    memory: &mut Memory,
    view: &View,
    rows: Option<&[usize]>,
    values: &[T],
) {
    let width = view.width().max(1);
    memory.write_rows(view, values.len() / width, |at, row: &mut [T]| {
        row.copy_from_slice(&values[at * width..][..width]);
        rows.map_or(at, |rows| rows[at])
    });
}

fn require_affordable(multiply_adds: f64) -> Result<()> {
    if multiply_adds > MAX_MULTIPLY_ADDS {
        unsupported!(
            "the call takes {multiply_adds:.1e} multiply-adds; cpu stops at {MAX_MULTIPLY_ADDS:e}"
        );
    }
    Ok(())
}

/// Whole rows of a tensor.
fn matrix(tensor: Tensor, rows: impl ExactSizeIterator<Item = usize>) -> Array2<f32> {
    let width = tensor.view.width();
    let mut matrix = Array2::zeros((rows.len(), width));
    for (row, into) in rows.zip(matrix.rows_mut()) {
        tensor.read_f32(row * width, into.into_slice().expect("rows are contiguous"));
    }
    matrix
}

fn flat(matrix: &mut Array2<f32>) -> &mut [f32] {
    matrix.as_slice_mut().expect("allocated in row-major order")
}

fn values(tensor: Tensor) -> Vec<f32> {
    tensor.to_vec().into_iter().map(|x| x as f32).collect()
}
