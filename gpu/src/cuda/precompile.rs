//! Fills a cold cache on spare cores, while the first cases run.

use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use super::{Compiler, Kernel, Target, kernels};

/// The number of cores that are left to the runner and its reference.
const BUSY_CORES: usize = 4;
const MAX_THREADS: usize = 12;

pub struct Precompiler {
    /// The next kernel is the last.
    queue: Arc<Mutex<Vec<Kernel>>>,
    threads: Vec<JoinHandle<()>>,
}

impl Precompiler {
    pub fn start(compiler: &Compiler, target: &Target) -> Self {
        let queue = Arc::new(Mutex::new(Vec::from_iter(kernels(target).into_iter().rev())));
        let spawn = |_| {
            let queue = queue.clone();
            let compiler = compiler.clone();
            let capability = target.capability;
            let next = move || queue.lock().ok()?.pop();
            let work = move || {
                while let Some(kernel) = next() {
                    if compiler.is_wanting(&kernel, capability) {
                        // The call that needs the kernel reports its error.
                        drop(compiler.cubin(&kernel, capability));
                    }
                }
            };
            std::thread::Builder::new().spawn(work).ok()
        };
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = (0..cores.saturating_sub(BUSY_CORES).min(MAX_THREADS)).filter_map(spawn);
        Self { threads: threads.collect(), queue }
    }
}

/// NVRTC must not be at work when the process unloads it.
impl Drop for Precompiler {
    fn drop(&mut self) {
        if let Ok(mut queue) = self.queue.lock() {
            queue.clear();
        }
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}
