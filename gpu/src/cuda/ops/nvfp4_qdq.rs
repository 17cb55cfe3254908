use anyhow::Result;
use kernproof_reference::Op;
use kernproof_reference::nvfp4::Recipe;
use kernproof_reference::ops::nvfp4_qdq::Nvfp4Qdq;

use super::{Implementation, Launch, Planner, amax, int};
use crate::cuda::Kernel;
use crate::cuda::args::{Tensor, c_struct};
use crate::strict_precision;

c_struct!(Args {
    x: Tensor,
    y: Tensor,
    block_scales: Tensor,
    /// Null if `amax` is given.
    found_amax: u64,
    /// The total number of blocks.
    count: i64,
    length: i32,
    inner: i32,
    blocks: i32,
    block_size: i32,
    recipe: i32,
    amax: f32,
});

pub fn kernel() -> Kernel {
    let recipes = [
        ("MODELOPT_EXPORT", Recipe::ModeloptExport),
        ("TORCHAO", Recipe::Torchao),
        ("VLLM", Recipe::Vllm),
    ];
    Kernel {
        name: "nvfp4_qdq",
        args: Args::declaration(),
        defines: recipes.map(|(name, r)| (name, r as usize)).into(),
    }
}

pub const NVFP4_QDQ: Implementation = Implementation {
    op: Nvfp4Qdq::NAME,
    plan,
    precision: strict_precision,
    kernels: |_| vec![amax::kernel(), kernel()],
};

fn plan(planner: &mut Planner) -> Result<Vec<Launch>> {
    let problem = planner.problem::<Nvfp4Qdq>()?;
    let [outer, length, inner] = problem.folded;
    let blocks = problem.blocks();
    let settings = &problem.settings;
    let x = planner.reshaped(problem.x.view, &problem.folded)?;
    let search = settings
        .global_amax
        .is_none()
        .then(|| amax::launch(planner, x, problem.folded))
        .transpose()?;
    let args = Args {
        x,
        y: planner.reshaped(planner.call.output("y")?, &problem.folded)?,
        block_scales: planner
            .reshaped(planner.call.output("block_scales")?, &[outer, blocks, inner])?,
        found_amax: search.as_ref().map_or(0, |search| search.1),
        count: int(outer * blocks * inner)?.into(),
        length: int(length)?,
        inner: int(inner)?,
        blocks: int(blocks)?,
        block_size: int(settings.block_size)?,
        recipe: settings.recipe as i32,
        amax: settings.global_amax.unwrap_or(0.0) as f32,
    };
    let quantize = Launch::per_element(kernel(), outer * blocks * inner, &args);
    Ok(search.map(|search| search.0).into_iter().chain([quantize]).collect())
}
