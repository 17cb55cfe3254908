//! Mixtures of experts: routing, sorting tokens by expert, the fused layer and its tile sizes.

pub mod align;
pub(crate) mod config;
pub mod fused;
pub mod groups;
mod requantize;
pub mod route;
pub mod tiles;
pub mod tuned;
