//! What the plans of the kernels for SM 9.0 share.

use anyhow::Result;
use kernproof_reference::Selection;

use super::{Launch, Planner};
use crate::cuda::tensor_map::TensorMap;
use crate::cuda::{Kernel, Target};

/// All that a block can have. A warp-specialised kernel takes it, and asserts that it is enough.
pub const SHARED_BYTES: usize = 227 << 10;
/// A group of warps that produces, and two that consume.
pub const THREADS: usize = 384;

/// A block of a decode kernel, as in `token_stream.cuh`.
#[derive(Clone, Copy)]
pub struct Stream {
    /// The KV heads that it takes.
    pub heads: usize,
}

impl Stream {
    /// The KV heads that a multiprocessor has room for.
    pub const RESIDENT_HEADS: usize = 8;

    pub fn threads(self) -> usize {
        32 * (self.heads + 1)
    }

    pub fn shared_bytes(self) -> usize {
        self.heads * (28 << 10)
    }

    pub fn defines(self) -> [(&'static str, usize); 2] {
        [("STREAM_HEADS", self.heads), ("SHARED_BYTES", self.shared_bytes())]
    }
}

impl Planner<'_> {
    /// Whether to take the Hopper kernel of this name, and not the one for every GPU.
    pub(super) fn takes_hopper(&self, name: &str, needs: &[(bool, &str)]) -> Result<bool> {
        if !self.target.is_hopper() {
            return Ok(false);
        }
        let name = format!("Hopper {name}");
        let selection =
            Selection::default().consider(&name, needs).consider("SM 8.0 baseline", &[]);
        Ok(self.select(selection)? == name)
    }
}

impl Launch {
    /// A block on each multiprocessor, in clusters that each take their turn at the tasks.
    pub(super) fn persistent(
        kernel: Kernel,
        (tasks, cluster): (usize, usize),
        target: &Target,
        args: &impl bytemuck::NoUninit,
        maps: Vec<TensorMap>,
    ) -> Self {
        let blocks = cluster * tasks.min(target.multiprocessors / cluster);
        Self { shared_bytes: SHARED_BYTES, maps, ..Self::simple(kernel, blocks, THREADS, args) }
    }
}
