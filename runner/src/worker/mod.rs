//! Kernels run in a long-lived worker process, so that a crash or a hang costs one case.

mod backend;
mod choice;
mod client;
mod declared;
mod process;
mod protocol;
mod server;
mod tail;

pub use backend::{BackendName, Builtin};
pub use choice::all_of_device;
pub use client::{Done, Outcome, Worker};
pub use process::{end_with_parent, interrupted};
pub use protocol::Adapter;
pub use server::serve;
