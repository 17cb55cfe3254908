//! The tile sizes of a fused MoE kernel, and the files in which vLLM keeps tuned ones.

pub(crate) mod config;
pub mod tiles;
pub mod tuned;
