//! Wrong and honest kernels, and what the suite makes of them. `docs/detection.md` has the method.

mod catalog;
mod catalog_file;
mod chart;
pub mod cuda;
pub mod honest;
pub mod matrix;
mod misread;
pub mod offers;
pub mod page;
mod peers;
mod planners;
pub mod record;
pub mod sensitivity;
mod step;
mod switch;
mod toolbox;

use std::path::Path;

pub use catalog::{Kind, Mutant, mutants, proofs};
use indicatif::{ProgressBar, ProgressStyle};
// The woven kernels find these names where the shipped ones do.
use kernproof_gpu::Backend;
use kernproof_reference::Precision;
use kernproof_reference::call::Call;

macro_rules! unsupported {
    ($($reason:tt)*) => { anyhow::bail!($($reason)*) };
}
use unsupported;

/// Mutants and honest variants declare nothing, so they get the widest budgets.
fn strict_precision(_: &Call) -> Precision {
    Precision::default()
}
use {strict_precision as experts_precision, strict_precision as token_by_token};

include!(concat!(env!("OUT_DIR"), "/woven.rs"));

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("this crate lies in the workspace")
}

fn progress(what: impl ToString, steps: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {bar:30} {pos}/{len} {elapsed}")
        .expect("a valid template");
    ProgressBar::new(steps as u64).with_style(style).with_message(what.to_string())
}
