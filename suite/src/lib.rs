//! Runs a closure over kernproof's cases, from `cargo test`. It builds without wgpu or CUDA.
//!
//! ```
//! use kernproof_suite::Suite;
//!
//! let report = Suite::new(["rms_norm"]).run(|call| {
//!     call.support_only(&["x", "weight"], &["eps"])?;
//!     let (mut y, eps) = (call.input("x")?, call.params()["eps"].as_f64().unwrap());
//!     for mut row in y.rows_mut() {
//!         row /= (row.dot(&row) / row.len() as f64 + eps).sqrt();
//!     }
//!     if call.has_input("weight") {
//!         y *= &call.input("weight")?;
//!     }
//!     call.set_output("y", &y)
//! })?;
//! report.assert_passed();
//! # Ok::<(), anyhow::Error>(())
//! ```
//!
//! To judge tensors of your own, use `kernproof-judge`.

#![warn(missing_docs)]

mod call;
mod report;

use anyhow::{Context, Result};
pub use call::{Call, Unsupported};
use kernproof_cases::{Case, Catalog, Instance, Tag, Tier};
use kernproof_judge::Evidence;
pub use kernproof_judge::{DType, Params, Precision, Verdict};
pub use report::{Outcome, Report};

/// A choice of cases.
#[derive(Clone, Debug)]
#[must_use]
pub struct Suite {
    filters: Vec<String>,
    tier: Tier,
    precision: Precision,
}

impl Suite {
    /// The `smoke` cases whose ids match a filter, as in `kernproof run`.
    pub fn new(filters: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let filters = filters.into_iter().map(Into::into).collect();
        Self { filters, tier: Tier::Smoke, precision: Precision::default() }
    }

    /// Takes the listed cases of the tier `full` too.
    pub fn full(self) -> Self {
        Self { tier: Tier::Full, ..self }
    }

    /// Declares the kernel's arithmetic.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Calls the kernel for each step of each case. It refuses one by returning [`Unsupported`],
    /// and any other error fails that case. An error of `run` itself means a bad filter or precision.
    pub fn run(&self, mut kernel: impl FnMut(&mut Call) -> Result<()>) -> Result<Report> {
        self.precision.validate()?;
        let cases = Catalog::load(&[])?.select(&self.filters, self.tier)?;
        let outcomes = cases.iter().map(|case| {
            let outcome = self.run_case(case, &mut kernel).with_context(|| case.id.clone())?;
            Ok((case.id.clone(), outcome))
        });
        Ok(Report { outcomes: outcomes.collect::<Result<_>>()? })
    }

    /// A later step is judged on what the kernel itself left.
    fn run_case(
        &self,
        case: &Case,
        kernel: &mut dyn FnMut(&mut Call) -> Result<()>,
    ) -> Result<Outcome> {
        if let Some(tag) = [Tag::HugeOffsets, Tag::NanRequest].iter().find(|t| case.has_tag(**t)) {
            return Ok(Outcome::Unsupported(format!("`{tag}` needs `kernproof run`")));
        }
        let Instance { mut memory, calls } = case.build(0)?;
        let mut scope = case.scope();
        scope.precision = self.precision.clone();
        for step in &calls {
            if !step.operation()?.has_tensors() {
                return Ok(Outcome::Unsupported("the operation has no tensors".into()));
            }
            let mut call = Call::new(step, &memory);
            if let Err(cause) = kernel(&mut call) {
                return Ok(match cause.downcast() {
                    Ok(Unsupported(reason)) => Outcome::Unsupported(reason),
                    Err(cause) => Outcome::Failed(format!("{cause:#}")),
                });
            }
            let after = call.into_result();
            let evidence = Evidence::in_memory(step, &memory, &after)?;
            let verdict = evidence.judge_and_diagnose(evidence.expect(&scope)?, &scope)?;
            if !verdict.is_ok() {
                return Ok(Outcome::Wrong(Box::new(verdict)));
            }
            after.apply_to(step, &mut memory)?;
        }
        Ok(Outcome::Pass)
    }
}
