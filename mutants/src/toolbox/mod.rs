//! What the replacements in `catalog/` may call.

mod faults;
mod recurrent;
mod rounding;
mod unseen;
mod weights;

pub use faults::*;
pub use kernproof_reference::DType::{BF16, E4M3, F16};
pub use kernproof_reference::Format::{E2M1, E4M3Fn};
pub use kernproof_reference::weights::{Packing, WeightFormat};
pub use recurrent::*;
pub use rounding::Direction::*;
pub use rounding::*;
pub use unseen::*;
pub use weights::*;
