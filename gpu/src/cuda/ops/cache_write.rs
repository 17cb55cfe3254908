use anyhow::Result;
use kernproof_reference::Op;
use kernproof_reference::ops::cache_write::{KvCacheWrite, LEAST_SCALE, Problem, Side};

use super::{Implementation, Launch, Planner, cache_qdq, int};
use crate::cuda::Kernel;
use crate::cuda::args::{Descale, Tensor, c_struct};
use crate::strict_precision;

c_struct!(Args {
    tokens: Tensor,
    cache: Tensor,
    slot_mapping: Tensor,
    descale: Descale,
    page_size: i32,
    heads: i32,
    head_size: i32,
    scale: f32,
    least_scale: f32,
    padding: i32,
});

pub fn kernel() -> Kernel {
    Kernel::new("cache_write", Args::declaration())
}

fn quantizing_kernel() -> Kernel {
    Kernel::new("cache_quantize", Args::declaration())
}

pub const KV_CACHE_WRITE: Implementation = Implementation {
    op: KvCacheWrite::NAME,
    plan,
    precision: strict_precision,
    kernels: |_| vec![kernel(), quantizing_kernel(), cache_qdq::kernel()],
};

fn plan(planner: &mut Planner) -> Result<Vec<Launch>> {
    let problem @ Problem { pages, .. } = planner.problem::<KvCacheWrite>()?;
    let launch = |side: &Side| {
        let args = Args {
            tokens: planner.tensor(side.new.view),
            cache: planner.cache(side.cache_name, pages.layout),
            slot_mapping: planner.input("slot_mapping"),
            page_size: int(pages.size)?,
            heads: int(pages.heads)?,
            head_size: int(side.new.view.width())?,
            descale: planner.descale(side.descale, side.new.view.width(), Some(pages.layout))?,
            scale: side.scale.unwrap_or(1.0),
            least_scale: LEAST_SCALE,
            padding: 0,
        };
        let kernel = if side.descale.is_some() { quantizing_kernel() } else { kernel() };
        let write = Launch::simple(kernel, side.new.shape()[0], 256, &args);
        anyhow::Ok(std::iter::once(write).chain(cache_qdq::launch(planner, &problem, side)?))
    };
    Ok(launch(&problem.sides[0])?.chain(launch(&problem.sides[1])?).collect())
}
