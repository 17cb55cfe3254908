//! Kernels run in a long-lived worker process, so that a crash or a hang costs one case.

mod backend;
mod client;
mod declared;
mod process;
mod protocol;
mod server;
mod tail;

pub use backend::{BackendName, Builtin};
pub use client::{Done, Outcome, Worker};
pub use process::interrupted;
pub use server::serve;
