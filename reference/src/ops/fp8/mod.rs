//! Block-scaled FP8: quantizing, and matrix products.

pub mod fused;
pub mod gemm;
pub(crate) mod probes;
pub mod product;
pub mod quantize;

use crate::Result;
use crate::params::within;

fn checked_block(shape: [usize; 2]) -> Result<[usize; 2]> {
    shape.iter().try_for_each(|size| within("block_shape", *size, 1..=1 << 24).map(drop))?;
    Ok(shape)
}
