//! Mixtures of experts: routing, sorting tokens by expert, and the fused layer.

pub mod align;
mod experts;
pub mod fused;
pub mod groups;
mod probes;
mod requantize;
pub mod route;
