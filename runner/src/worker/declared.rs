//! What a worker declares of its kernels, and which cases follow from that.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use kernproof_cases::Case;
use kernproof_reference::call::Call;
use kernproof_reference::{Operation, Params, Precision, typed};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// By operation. `None` means that the worker takes every call and refuses one by one.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Declarations(Option<BTreeMap<String, Declared>>);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Declared {
    /// For replies that declare none.
    pub precision: Precision,
    /// Parameters that the kernel cannot vary.
    pub fixed: Params,
    /// The values that it serves, by setting or parameter.
    pub supports: BTreeMap<String, Vec<Value>>,
    /// The file and the name of a Python adapter's function.
    pub source: Option<(String, String)>,
}

impl Declarations {
    pub fn is_absent(&self) -> bool {
        self.0.is_none()
    }

    pub fn of(&self, op: &str) -> Option<&Declared> {
        self.0.as_ref()?.get(op)
    }

    pub fn validate(&self) -> Result<()> {
        for (op, declared) in self.0.iter().flatten() {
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
        for op in case.steps().into_iter().filter(|_| !self.is_absent()) {
            let Some(declared) = self.of(op) else {
                return Ok(Some(format!("there is no kernel for {op}")));
            };
            let facts = case.facts(Operation::named(op)?);
            for (key, served) in &declared.supports {
                let unknown = || typed::unknown("key", key, facts.keys().map(String::as_str));
                let fact = facts
                    .get(key)
                    .ok_or_else(unknown)
                    .with_context(|| format!("{op}: `supports`"))?;
                if !served.iter().any(|value| is_same(value, fact)) {
                    let words: Vec<String> =
                        served.iter().map(|value| value.to_string().replace('"', "")).collect();
                    let is_derivable = key.ends_with("_size") || key == "dtype";
                    let hint = words
                        .first()
                        .filter(|_| is_derivable)
                        .map(|first| format!("; --set {key}={first} derives cases for it"));
                    return Ok(Some(format!(
                        "`supports` has only {key} {}{}",
                        words.join(", "),
                        hint.unwrap_or_default()
                    )));
                }
            }
        }
        Ok(None)
    }
}

/// 1 and 1.0 are the same.
fn is_same(a: &Value, b: &Value) -> bool {
    a == b || a.as_f64().is_some_and(|x| Some(x) == b.as_f64())
}
