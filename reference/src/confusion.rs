//! Known misreadings of an operation. A wrong result that matches one is diagnosed by its name.

use serde_json::Value;

use crate::{Inputs, Params};

#[derive(Debug)]
pub struct Confusion {
    pub name: &'static str,
    /// Completes "the kernel ...".
    pub explanation: &'static str,
    /// Turns the call into the one that such a kernel computes. `None` if it does not apply.
    pub(crate) misread: fn(&mut Misread) -> Option<()>,
}

/// A call with every parameter filled in.
pub(crate) struct Misread<'a> {
    pub params: Params,
    pub inputs: Inputs<'a>,
}

impl Confusion {
    pub(crate) const fn new(
        name: &'static str,
        explanation: &'static str,
        misread: fn(&mut Misread) -> Option<()>,
    ) -> Self {
        Self { name, explanation, misread }
    }
}

impl Misread<'_> {
    /// `None` if the parameter has this value already.
    pub fn set(&mut self, name: &str, value: impl Into<Value>) -> Option<()> {
        let value = value.into();
        (self.params.insert(name.to_owned(), value.clone())? != value).then_some(())
    }

    /// `None` if the call has no such input.
    pub fn ignore(&mut self, input: &str) -> Option<()> {
        self.inputs.remove(input).map(drop)
    }

    /// Sets each scale to 1. `None` if all were.
    pub fn ignore_scales(&mut self, names: &[&str]) -> Option<()> {
        (names.iter().filter_map(|name| self.set(name, 1.0)).count() > 0).then_some(())
    }
}

pub(crate) const LSE_BASE_2: Confusion = Confusion {
    name: "lse-base-2",
    explanation: "keeps the LSE in base 2, not e (if it always does, declare fixed lse_base \"2\")",
    misread: |call| call.set("lse_base", "2"),
};

pub(crate) const LSE_BASE_E: Confusion = Confusion {
    name: "lse-base-e",
    explanation: "keeps the LSE in base e, not 2 (if it always does, declare fixed lse_base \"e\")",
    misread: |call| call.set("lse_base", "e"),
};
