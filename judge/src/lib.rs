//! Judges one call of a kernel against kernproof's reference, and says what is wrong with it.
//! The tensors are borrowed, and may have any strides.
//!
//! ```
//! use kernproof_judge::{Array, Check, DType};
//!
//! fn array<'a>(shape: &[usize], values: &'a [f32]) -> Array<'a> {
//!     Array::new(DType::F32, shape, bytemuck::cast_slice(values)).unwrap()
//! }
//!
//! // A query of zeros weighs both keys alike, so the output is the mean of V.
//! let call = Check::new("attention")?
//!     .input("q", array(&[1, 1, 1], &[0.0]))
//!     .input("k", array(&[2, 1, 1], &[1.0, 2.0]))
//!     .input("v", array(&[2, 1, 1], &[1.0, 3.0]));
//! assert!(call.clone().output("out", array(&[1, 1, 1], &[2.0])).judge()?.is_ok());
//!
//! let verdict = call.output("out", array(&[1, 1, 1], &[2.02])).judge()?;
//! assert!(verdict.to_string().contains("expected 2.000000e0"));
//! # Ok::<(), kernproof_judge::Error>(())
//! ```
//!
//! Items hidden from this documentation serve kernproof's other crates and may change.

#![warn(missing_docs)]

#[allow(missing_docs, reason = "its items are hidden")]
mod arithmetic;
mod check;
#[allow(missing_docs, reason = "its items are hidden")]
mod diagnosis;
#[allow(missing_docs, reason = "its items are hidden")]
mod evidence;
mod invariant;
#[allow(missing_docs, reason = "its items are hidden")]
mod measure;
mod memory;
mod rule;
mod sensitivity;
mod verdict;

pub use check::{Array, Check};
pub use kernproof_reference::{DType, Error, Params, Precision, Result};
pub use verdict::Verdict;

#[doc(hidden)]
pub use {
    arithmetic::{ARITHMETIC_CAUSES, ArithmeticCause, Probed, describe_finding},
    diagnosis::{Cause, Diagnosis, GENERAL_CAUSES, General, HeatMap},
    evidence::Evidence,
    measure::Measure,
    memory::KernelResult,
    rule::{accepted_types, forbids_nan, rms_threshold},
    sensitivity::{LOOSE_ABOVE, describe_sensitivity, percent},
};
