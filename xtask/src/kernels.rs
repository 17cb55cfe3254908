use std::collections::HashSet;

use anyhow::Result;
use kernproof_gpu::cuda::{Compiler, Target, kernels};
use rayon::prelude::*;

pub fn compile(capability: Option<u32>, quick: bool) -> Result<()> {
    // Compiling for one GPU fills its cache. Compiling for all is only a check.
    let compiler = if capability.is_some() { Compiler::new()? } else { Compiler::new()?.hasty() };
    let mut compiled = HashSet::new();
    for target in capability.map_or(Target::all().to_vec(), |one| vec![Target::typical(one)]) {
        // The sources branch only on these two properties.
        let paths = (target.has_fp8(), target.is_hopper());
        let mut kernels = kernels(&target);
        kernels.retain(|kernel| compiled.insert((paths, kernel.clone())) || !quick);
        let work = kernels.par_iter().with_max_len(1);
        work.try_for_each(|kernel| compiler.cubin(kernel, target.capability).map(drop))?;
        println!(
            "{}: {} kernels compile with NVRTC {}",
            target.name(),
            kernels.len(),
            compiler.version()
        );
    }
    Ok(())
}
