//! The `cpu` back end: the algorithms of the GPU kernels, in their precision, without a GPU.

mod attention;
mod cache_write;
mod cast;
mod inkling_prep;
mod merge;
mod nm_sparsify;
mod nvfp4;
mod softmax;

use anyhow::Result;
use kernproof_reference::call::Call;
use kernproof_reference::{Inputs, Memory, Params, Precision, Tensor};

use crate::{Backend, unsupported};

pub struct Cpu;

/// Rows of an output, before they are rounded to its type.
struct Written {
    name: &'static str,
    /// Which rows `values` holds; all of them in order if `None`.
    rows: Option<Vec<usize>>,
    values: Vec<f32>,
}

impl Written {
    fn whole(name: &'static str, values: Vec<f32>) -> Self {
        Self { name, rows: None, values }
    }
}

impl Backend for Cpu {
    fn device(&self) -> String {
        format!("{} CPU, {} threads", std::env::consts::ARCH, rayon::current_num_threads())
    }

    fn precision(&self, call: &Call) -> Precision {
        crate::strict_precision(call)
    }

    fn run(&mut self, call: &Call, memory: &mut Memory) -> Result<()> {
        let kernel: fn(&Params, &Inputs) -> Result<Vec<Written>> = match call.op.as_str() {
            "attention" => attention::run,
            "merge_attention_states" => merge::run,
            "kv_cache_write" => cache_write::run,
            "inkling_qkv_prep" => inkling_prep::run,
            "nvfp4_qdq" => nvfp4::run,
            "nm_sparsify" => nm_sparsify::run,
            "cast" => cast::run,
            op => unsupported!("cpu has no kernel for {op}"),
        };
        for Written { name, rows, values } in kernel(&call.params, &call.inputs(memory)?)? {
            let view = call.output(name)?;
            let width = view.width().max(1);
            memory.write_rows(view, values.len() / width, |at, row: &mut [f32]| {
                row.copy_from_slice(&values[at * width..][..width]);
                rows.as_ref().map_or(at, |rows| rows[at])
            });
        }
        Ok(())
    }
}

fn values(tensor: Tensor) -> Vec<f32> {
    tensor.to_vec().into_iter().map(|x| x as f32).collect()
}
