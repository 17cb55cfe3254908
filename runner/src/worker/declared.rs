//! What a worker declares of its kernels, and which cases follow from that.

mod supports;

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use kernproof_cases::Case;
use kernproof_reference::call::Call;
use kernproof_reference::{Operation, Params, Precision, typed};
use serde::{Deserialize, Serialize};

use self::supports::{Supports, is_same};

/// By operation. Without any, the worker takes every call and refuses one by one.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Declarations {
    operations: Option<BTreeMap<String, Declared>>,
    /// The kernels are of this very release, so they know every input.
    #[serde(skip)]
    pub is_built_in: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Declared {
    /// For replies that declare none.
    pub precision: Precision,
    /// Parameters that the kernel cannot vary.
    pub fixed: Params,
    pub supports: Supports,
    /// The file and the name of a Python adapter's function.
    pub source: Option<(String, String)>,
}

impl Declarations {
    pub fn is_absent(&self) -> bool {
        self.operations.is_none()
    }

    pub fn of(&self, op: &str) -> Option<&Declared> {
        self.operations.as_ref()?.get(op)
    }

    pub fn validate(&self) -> Result<()> {
        for (op, declared) in self.operations.iter().flatten() {
            let known = Operation::named(op)?.defaults();
            declared.precision.validate().with_context(|| op.clone())?;
            if let Some(key) = declared.fixed.keys().find(|key| !known.contains_key(*key)) {
                bail!(
                    "{op}: `fixed`: {}",
                    typed::unknown("parameter", key, known.keys().map(String::as_str))
                );
            }
        }
        Ok(())
    }

    /// The parameters that the steps of a case have fixed.
    pub fn fixed(&self, case: &Case) -> Params {
        case.steps()
            .into_iter()
            .filter_map(|op| self.of(op))
            .flat_map(|declared| declared.fixed.clone())
            .collect()
    }

    /// A step of a layer may need another value of a fixed parameter.
    pub fn conflict(&self, call: &Call) -> Option<String> {
        let mut fixed = self.of(&call.op)?.fixed.iter();
        let (key, value) =
            fixed.find(|(key, value)| !value.is_null() && !is_same(&call.params[*key], value))?;
        Some(format!(
            "`{key}` is fixed at {value}, and this {} needs {}",
            call.op, call.params[key]
        ))
    }

    /// Why the worker does not serve a case. No input is built for this.
    pub fn refusal(&self, case: &Case) -> Result<Option<String>> {
        case.variants().iter().find_map(|run| self.refusal_of_run(run).transpose()).transpose()
    }

    fn refusal_of_run(&self, case: &Case) -> Result<Option<String>> {
        if self.is_absent() {
            return Ok(None);
        }
        for op in case.steps() {
            let Some(declared) = self.of(op) else {
                return Ok(Some(format!("there is no kernel for {op}")));
            };
            let facts = case.facts(Operation::named(op)?);
            let refusal = declared.supports.refusal(&facts);
            if let Some(reason) = refusal.with_context(|| format!("{op}: `supports`"))? {
                return Ok(Some(reason));
            }
        }
        Ok(None)
    }
}
