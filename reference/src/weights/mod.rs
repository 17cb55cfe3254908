//! The formats in which weights are served, and quantized activations arrive.
//!
//! Each format is described here once. Products, experts and dequantizing all read a [`Matrix`].

pub(crate) mod confusions;
mod format;
pub mod ggml;
mod matrix;
mod packing;
mod product;
pub mod quantizer;
#[cfg(test)]
mod tests;

pub use format::{ActivationFormat, WeightFormat};
pub(crate) use matrix::Description;
pub use matrix::{Matrix, TensorNames};
pub use packing::{Fields, Packed, Packing};
pub(crate) use product::Dequantized;

/// The columns that share a scale in an integer format, unless a call says otherwise.
pub const DEFAULT_GROUP_SIZE: i64 = 128;
