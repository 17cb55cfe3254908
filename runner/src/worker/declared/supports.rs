//! Which values of a case's settings and parameters a kernel serves.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use kernproof_reference::{Params, typed};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// For each setting or parameter, the values and conditions of which a case must meet one.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Supports(BTreeMap<String, Vec<Value>>);

/// A value must meet every part that is set.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Condition {
    multiple_of: Option<u64>,
    at_least: Option<f64>,
    at_most: Option<f64>,
    /// The name of another setting or parameter.
    same_as: Option<String>,
}

const CONDITION_KEYS: [&str; 4] = ["multiple_of", "at_least", "at_most", "same_as"];

enum Served<'a> {
    Value(&'a Value),
    Condition(Condition),
}

impl Supports {
    /// Why a case with these settings and parameters is not served.
    pub fn refusal(&self, facts: &Params) -> Result<Option<String>> {
        let mut reason = None;
        // Every key is read, so that a mistake in one does not hide behind the refusal of another.
        for (key, entries) in &self.0 {
            let fact = look_up(facts, key)?;
            let served = entries.iter().map(|entry| Served::read(entry, fact, facts));
            let served: Vec<_> = served.collect::<Result<_>>().with_context(|| key.clone())?;
            if reason.is_none() && !served.iter().any(|one| one.admits(fact, facts)) {
                reason = Some(describe(key, &served));
            }
        }
        Ok(reason)
    }

    pub fn names(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    /// For each key, the whole numbers that are listed, and one that meets each condition.
    pub fn sizes(&self) -> impl Iterator<Item = (&str, Vec<u64>)> {
        let size = |entry: &Value| match typed::decode(entry) {
            Ok(condition) if entry.is_object() => {
                Served::Condition(condition).example()?.parse().ok()
            }
            _ => entry.as_u64(),
        };
        let sizes = self.0.iter().map(move |(key, entries)| {
            (key.as_str(), Vec::from_iter(entries.iter().filter_map(size).filter(|size| *size > 0)))
        });
        sizes.filter(|(_, sizes)| !sizes.is_empty())
    }
}

impl<'a> Served<'a> {
    fn read(entry: &'a Value, fact: &Value, facts: &Params) -> Result<Self> {
        let Value::Object(parts) = entry else { return Ok(Self::Value(entry)) };
        // A few parameters, such as `tiles`, are objects themselves.
        let names_a_part = CONDITION_KEYS.iter().any(|key| parts.contains_key(*key));
        if !names_a_part && (fact.is_object() || fact.is_null()) {
            return Ok(Self::Value(entry));
        }
        let condition: Condition = typed::decode(entry)?;
        ensure!(parts.values().any(|part| !part.is_null()), "a condition is empty");
        ensure!(condition.multiple_of != Some(0), "`multiple_of` is 0");
        if let Some(other) = &condition.same_as {
            look_up(facts, other)?;
        }
        Ok(Self::Condition(condition))
    }

    fn admits(&self, fact: &Value, facts: &Params) -> bool {
        let condition = match self {
            Self::Value(value) => return is_same(value, fact),
            Self::Condition(condition) => condition,
        };
        let number = fact.as_f64();
        condition.multiple_of.is_none_or(|step| number.is_some_and(|x| x % step as f64 == 0.0))
            && condition.at_least.is_none_or(|least| number.is_some_and(|x| x >= least))
            && condition.at_most.is_none_or(|most| number.is_some_and(|x| x <= most))
            && condition.same_as.as_ref().is_none_or(|other| is_same(&facts[other], fact))
    }

    fn words(&self) -> String {
        match self {
            Self::Value(Value::Null) => "unset".to_owned(),
            Self::Value(Value::String(text)) => text.clone(),
            Self::Value(value) => value.to_string(),
            Self::Condition(Condition { multiple_of, at_least, at_most, same_as }) => {
                let parts = [
                    multiple_of.map(|step| format!("a multiple of {step}")),
                    at_least.map(|least| format!("at least {least}")),
                    at_most.map(|most| format!("at most {most}")),
                    same_as.as_ref().map(|other| format!("the same as `{other}`")),
                ];
                Vec::from_iter(parts.into_iter().flatten()).join(" and ")
            }
        }
    }

    /// A served value that `--set` could name.
    fn example(&self) -> Option<String> {
        match self {
            Self::Value(Value::Null) => None,
            Self::Value(_) => Some(self.words()),
            Self::Condition(Condition { multiple_of, at_least, at_most, same_as: None }) => {
                let step = multiple_of.unwrap_or(1) as f64;
                let least = (at_least.unwrap_or(1.0) / step).ceil() * step;
                // The least multiple of 1 or 8 is a size that no model has.
                let usual = (USUAL_SIZE / step).ceil() * step;
                let fits = |size: &f64| *size >= least && at_most.is_none_or(|most| *size <= most);
                [usual, least].into_iter().find(fits).map(|size| size.to_string())
            }
            Self::Condition(_) => None,
        }
    }
}

/// Both pages and heads often have this size.
const USUAL_SIZE: f64 = 64.0;

/// The case's own value is left out, so that a summary can count equal refusals together.
fn describe(key: &str, served: &[Served]) -> String {
    let is_off = |value: &Value| value.is_null() || *value == false || *value == "none";
    let sentence = match served {
        [] => format!("`supports` lists no value for `{key}`"),
        [Served::Value(value)] if is_off(value) => format!("the kernel does not support `{key}`"),
        [Served::Value(Value::Bool(true))] => {
            format!("the kernel supports only cases with `{key}`")
        }
        [only] => format!("the kernel needs `{key}` to be {}", only.words()),
        [Served::Value(_), last] => {
            format!("the kernel needs `{key}` to be {} or {}", served[0].words(), last.words())
        }
        [others @ .., last] => {
            let others = Vec::from_iter(others.iter().map(Served::words)).join(", ");
            format!("the kernel needs `{key}` to be {others}, or {}", last.words())
        }
    };
    let is_derivable = key.ends_with("_size") || key == "dtype";
    match served.iter().find_map(Served::example).filter(|_| is_derivable) {
        Some(example) => format!("{sentence}; --set {key}={example} makes cases that fit"),
        None => sentence,
    }
}

fn look_up<'a>(facts: &'a Params, key: &str) -> Result<&'a Value> {
    let unknown = || typed::unknown("key", key, facts.keys().map(String::as_str));
    Ok(facts.get(key).ok_or_else(unknown)?)
}

/// 1 and 1.0 are the same.
pub fn is_same(a: &Value, b: &Value) -> bool {
    a == b || a.as_f64().is_some_and(|x| Some(x) == b.as_f64())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn refusal(supports: Value) -> Result<Option<String>> {
        let facts = json!({
            "head_size": 96, "page_size": null, "q_dtype": "bf16", "kv_dtype": "e4m3",
            "dtype": "bf16", "alibi": true, "causal": false, "tiles": {"BLOCK_SIZE_M": 16},
        });
        serde_json::from_value::<Supports>(supports)?.refusal(&serde_json::from_value(facts)?)
    }

    #[test]
    fn a_case_that_meets_one_entry_of_each_key_is_served() {
        for supports in [
            json!({"head_size": [{"multiple_of": 32, "at_least": 96, "at_most": 96}]}),
            json!({"head_size": [{"multiple_of": 64}, 96.0]}),
            json!({"page_size": [null, {"multiple_of": 16}]}),
            json!({"q_dtype": [{"same_as": "dtype"}], "tiles": [{"BLOCK_SIZE_M": 16}]}),
        ] {
            assert_eq!(refusal(supports.clone()).unwrap(), None, "{supports}");
        }
    }

    #[test]
    fn a_refusal_says_what_the_kernel_needs() {
        for (supports, reason) in [
            (
                json!({"head_size": [{"multiple_of": 64, "at_most": 256}, 512]}),
                "the kernel needs `head_size` to be a multiple of 64 and at most 256, or 512; \
                 --set head_size=64 makes cases that fit",
            ),
            (
                json!({"head_size": [{"at_least": 97, "multiple_of": 8}]}),
                "the kernel needs `head_size` to be a multiple of 8 and at least 97; \
                 --set head_size=104 makes cases that fit",
            ),
            (
                json!({"page_size": [{"at_most": 32}]}),
                "the kernel needs `page_size` to be at most 32; --set page_size=1 makes cases that fit",
            ),
            (
                json!({"q_dtype": [{"same_as": "kv_dtype"}]}),
                "the kernel needs `q_dtype` to be the same as `kv_dtype`",
            ),
            (json!({"alibi": [false]}), "the kernel does not support `alibi`"),
            (json!({"causal": [true]}), "the kernel supports only cases with `causal`"),
        ] {
            assert_eq!(refusal(supports).unwrap().as_deref(), Some(reason));
        }
    }

    #[test]
    fn a_mistaken_condition_is_an_error() {
        for (supports, phrase) in [
            (json!({"alibi": [false], "head_size": [{"multiple": 64}]}), "multiple_of"),
            (json!({"head_size": [{"multiple_of": 0}]}), "is 0"),
            (json!({"head_size": [{"at_most": "256"}]}), "at_most"),
            (json!({"head_size": [{}]}), "empty"),
            (json!({"q_dtype": [{"same_as": "k_dtype"}]}), "did you mean"),
        ] {
            let error = format!("{:#}", refusal(supports).unwrap_err());
            assert!(error.contains(phrase), "{error}");
        }
    }
}
