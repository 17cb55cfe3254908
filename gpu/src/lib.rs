//! The kernels that kernproof ships. They share the reference's types and formats, never its maths.
//!
//! Internal to the `kernproof` binary: this API may change in any release.

pub mod cpu;
pub mod cuda;
pub mod python;
pub mod wgpu;

use std::fmt;

use anyhow::Result;
use kernproof_reference::call::Call;
use kernproof_reference::{DType, Memory, Precision};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub trait Backend {
    /// What the kernels run on.
    fn device(&self) -> String;

    /// The GPU, for reports and known failures.
    fn hardware(&self) -> Option<Hardware> {
        None
    }

    /// The compute capability that kernels are chosen for, as 10 * major + minor.
    fn capability(&self) -> Option<u32> {
        None
    }

    /// Writes the call's outputs. A refusal is an [`Unsupported`] error.
    fn run(&mut self, call: &Call, memory: &mut Memory) -> Result<()>;

    /// What the kernel for this call declares.
    fn precision(&self, call: &Call) -> Precision;

    /// Like [`Self::run`], and returns the median time of the call in milliseconds.
    fn time(&mut self, _call: &Call, _memory: &mut Memory) -> Result<f64> {
        unsupported!("this back end does not time its kernels");
    }
}

/// The GPU, for reports and known failures. What a worker does not know is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Hardware {
    /// `nvidia`, `amd`, `intel`, `apple`, `mesa`, or the PCI id in hexadecimal.
    pub vendor: String,
    pub name: String,
    /// The driver's own version, such as `580.95.05`.
    pub driver: String,
    /// What turns the kernels' source into code, with its version.
    pub compiler: String,
    /// A CPU stands in for the GPU.
    pub software: bool,
}

/// Why a back end does not serve a call.
#[derive(Debug)]
pub struct Unsupported(pub String);

impl fmt::Display for Unsupported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Unsupported {}

macro_rules! unsupported {
    ($($reason:tt)*) => { return Err($crate::Unsupported(format!($($reason)*)).into()) };
}
use unsupported;

/// What a kernel declares if it keeps every step in f32, and has accurate functions. That is stricter
/// than the defaults. A kernel that narrows a step says so beside its own code.
fn strict_precision(call: &Call) -> Precision {
    let mut precision = Precision::default();
    // Beside an FP8 query, P still has 16 bits.
    precision.p = call.inputs.get("q").filter(|q| q.dtype.is_fp8()).map(|_| DType::BF16);
    precision.partials = Some(DType::F32);
    precision.dequantized = Some(DType::F32);
    precision.intermediates = Some(DType::F32);
    precision.exp_error = Some(2_f64.powi(-21));
    precision.tanh_error = Some(2_f64.powi(-21));
    precision
}

/// A 16-bit second product rounds an activation that the definition leaves in f32.
fn experts_precision(call: &Call) -> Precision {
    let mut precision = strict_precision(call);
    let stays_in_f32 = call.params.get("round_activation").is_some_and(|rounds| rounds == false);
    if stays_in_f32 && call.params.get("quant").is_none_or(|quant| quant != "fp8_w8a8") {
        precision.intermediates = None;
    }
    precision
}

/// What a recurrence declares if it takes one token at a time, and keeps its state in f32 until it ends.
fn token_by_token(call: &Call) -> Precision {
    let mut precision = strict_precision(call);
    precision.state = Some(DType::F32);
    precision.chunk = Some(1);
    precision
}
