//! CPU references of LLM inference kernels. Every output element comes with a budget: how far an
//! honest kernel of a declared [`Precision`] may be from it.
//!
//! ```
//! use kernproof_reference::{DType, Inputs, Memory, Operation, Params, Scope};
//!
//! let mut memory = Memory::default();
//! let q = memory.add_values(DType::BF16, &[1, 1, 1], &[0.0])?;
//! let k = memory.add_values(DType::BF16, &[2, 1, 1], &[1.0, 2.0])?;
//! let v = memory.add_values(DType::BF16, &[2, 1, 1], &[1.0, 3.0])?;
//! let inputs = Inputs::new(&memory, [("q", &q), ("k", &k), ("v", &v)])?;
//!
//! let expected = Operation::named("attention")?.expect(&Params::new(), &inputs, &Scope::default())?;
//! let out = expected[0].elements[[0, 0]];
//! assert_eq!(out.value, 2.0);
//! assert!(out.bound < 0.05);
//! # Ok::<(), kernproof_reference::Error>(())
//! ```
//!
//! Items hidden from this documentation serve kernproof's other crates and may change.

#![warn(missing_docs)]

mod bind;
mod confusion;
mod directed;
mod dtype;
mod error;
mod expected;
mod format;
mod memory;
mod op;
mod operation;
mod output;
mod params;
mod precision;
mod ranking;
mod scope;
mod selection;
mod simd;
mod tensor;
mod tight;

#[doc(hidden)]
pub mod approx;
#[doc(hidden)]
pub mod call;
#[doc(hidden)]
pub mod mla;
#[doc(hidden)]
pub mod nvfp4;
#[doc(hidden)]
pub mod ops;
#[doc(hidden)]
pub mod planners;
#[doc(hidden)]
pub mod probe;
#[doc(hidden)]
pub mod tuned_files;
#[doc(hidden)]
pub mod turboquant;
#[doc(hidden)]
pub mod typed;
#[doc(hidden)]
pub mod weights;

pub use bind::Inputs;
pub use dtype::DType;
pub use error::{Error, Result};
pub use expected::{Element, Expected, Rule};
pub use format::Format;
pub use memory::Memory;
pub use operation::Operation;
pub use output::Output;
pub use params::Params;
pub use precision::Precision;
pub use scope::Scope;
pub use tensor::View;

#[doc(hidden)]
pub use {
    confusion::{Confusion, WrongRow},
    expected::{Fault, MAX_EXPECTED, Returned},
    format::{Layout, Specials},
    memory::{Buffer, GUARD_BYTES, MAX_RESIDENT_BYTES, POISON},
    op::{Addition, Approximation, Op, Work},
    planners::FollowUp,
    scope::require_affordable,
    selection::Selection,
    tensor::{Tensor, element_count},
};
