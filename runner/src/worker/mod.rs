//! Kernels run in a long-lived worker process, so that a crash or a hang costs one case.

mod additions;
mod backend;
mod call;
mod choice;
mod client;
mod declared;
mod family;
mod fingerprint;
mod patience;
mod pipe;
mod process;
mod protocol;
mod server;
mod tail;

pub use backend::{BackendName, Builtin};
pub use call::{Done, Outcome};
pub use choice::all_of_device;
pub use client::{Blame, Worker, after_reply};
pub use declared::Declarations;
pub use family::Watchdog;
pub use fingerprint::Fingerprint;
pub use process::{end_with_parent, interrupted};
pub use protocol::Adapter;
pub use protocol::receive;
pub use server::{raw_stdout, serve};
