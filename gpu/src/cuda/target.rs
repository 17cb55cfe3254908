//! What planning needs to know of a GPU.

/// The compute capabilities that every kernel is compiled for in CI, as 10 * major + minor.
const CAPABILITIES: [u32; 7] = [80, 86, 89, 90, 100, 103, 120];

#[derive(Clone, Copy, Debug)]
pub struct Target {
    /// 10 * major + minor
    pub capability: u32,
    pub multiprocessors: usize,
    /// The most that one block can opt in to.
    pub shared_bytes: usize,
}

impl Target {
    /// A typical GPU of each capability.
    pub fn all() -> [Self; 7] {
        CAPABILITIES.map(Self::typical)
    }

    pub fn typical(capability: u32) -> Self {
        let shared_kib = match capability {
            80 | 87 => 163,
            90..120 => 227,
            _ => 99,
        };
        Self { capability, multiprocessors: 100, shared_bytes: shared_kib << 10 }
    }

    /// Whether it has FP8 tensor cores.
    pub fn has_fp8(&self) -> bool {
        self.capability >= 89
    }

    pub fn name(&self) -> String {
        format!("SM {}.{}", self.capability / 10, self.capability % 10)
    }
}
