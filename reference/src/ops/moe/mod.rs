//! Mixtures of experts: routing, sorting tokens by expert, and the fused layer.

pub mod align;
mod confusions;
mod experts;
pub mod fused;
mod gating;
pub mod groups;
mod params;
mod probes;
mod requantize;
pub mod route;
mod route_probe;
mod scores;
