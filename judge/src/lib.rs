//! Judges one call of a kernel against kernproof's reference, and says what is wrong with it.
//! It needs no GPU, and no tolerance: each element has a budget that follows from the inputs.
//!
//! ```
//! use kernproof_judge::{Array, Check};
//!
//! // A query of zeros weighs both keys alike, so the output is the mean of V.
//! let call = Check::new("attention")?
//!     .input("q", Array::from_slice(&[1, 1, 1], &[0.0_f32])?)
//!     .input("k", Array::from_slice(&[2, 1, 1], &[1.0_f32, 2.0])?)
//!     .input("v", Array::from_slice(&[2, 1, 1], &[1.0_f32, 3.0])?);
//! call.clone().output("out", Array::from_slice(&[1, 1, 1], &[2.0_f32])?).assert_conforms();
//!
//! let verdict = call.output("out", Array::from_slice(&[1, 1, 1], &[2.02_f32])?).judge()?;
//! assert!(verdict.to_string().contains("is 2.02, expected 2 ± "));
//! # Ok::<(), kernproof_judge::Error>(())
//! ```
//!
//! An `ndarray` view may have any strides, and a [`Layout`] gives the tensors a batch axis.
//!
//! ```
//! use kernproof_judge::{Check, Layout};
//! use ndarray::Array4;
//!
//! let q = Array4::<f32>::zeros((2, 4, 3, 8));
//! let v = Array4::from_shape_fn((2, 4, 3, 8), |(_, _, token, _)| token as f32);
//! // Under a causal mask, each token has the mean of the values up to its own.
//! let out = &v / 2.0;
//! Check::new("attention")?
//!     .layout(Layout::Bhsd)
//!     .param("causal", true)
//!     .input("q", q.view().into())
//!     .input("k", q.view().into())
//!     .input("v", v.view().into())
//!     .output("out", out.view().into())
//!     .assert_conforms();
//! # Ok::<(), kernproof_judge::Error>(())
//! ```
//!
//! The crate `kernproof-suite` runs a closure over kernproof's own cases.
//!
//! Items hidden from this documentation serve kernproof's other crates and may change.

#![warn(missing_docs)]

#[allow(missing_docs, reason = "its items are hidden")]
mod arithmetic;
mod array;
mod check;
#[allow(missing_docs, reason = "its items are hidden")]
mod diagnosis;
#[allow(missing_docs, reason = "its items are hidden")]
mod evidence;
mod invariant;
mod layout;
#[allow(missing_docs, reason = "its items are hidden")]
mod measure;
mod memory;
mod padding;
mod rule;
mod sensitivity;
mod verdict;

pub use array::{Array, Scalar};
pub use check::Check;
pub use kernproof_reference::{DType, Error, Params, Precision, Result};
pub use layout::Layout;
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
