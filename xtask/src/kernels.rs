use anyhow::Result;
use kernproof_gpu::cuda::{Compiler, Target, kernels};
use rayon::prelude::*;

pub fn compile(capability: Option<u32>) -> Result<()> {
    // Compiling for one GPU fills its cache. Compiling for all is only a check.
    let compiler = if capability.is_some() { Compiler::new()? } else { Compiler::new()?.hasty() };
    for target in capability.map_or(Target::all().to_vec(), |one| vec![Target::typical(one)]) {
        let kernels = kernels(&target);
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
