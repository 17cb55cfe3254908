//! The operations without tensors: parameters in, a JSON object out.
//!
//! They are the decisions that an engine makes before it launches anything. No planner reads a file.

pub mod kv_cache;
pub mod moe;
pub(crate) mod select_kernel;
pub mod sparse;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::refuse;
use crate::operation::Describe;
use crate::params::{parse_params, to_params};
use crate::{Operation, Params, Result, typed};

/// An operation without tensors. The implementing type holds its parameters.
pub(crate) trait Planner: Default + Serialize + DeserializeOwned + JsonSchema {
    /// The name in case ids, files and adapters.
    const NAME: &str;

    type Answer: Serialize + JsonSchema;

    fn answer(&self) -> Result<Self::Answer>;

    /// What is wrong with someone else's answer, a sentence each. Unless the operation has several
    /// right answers, that is every difference from ours.
    fn faults(&self, theirs: &Params) -> Vec<String> {
        differences(self.answer().map(|ours| to_params(&ours)), theirs)
    }

    /// For an operation with several right answers. Any that `audit` accepts is right, even where we
    /// have none, as long as the call is valid.
    fn faults_by_rules(
        &self,
        is_valid: bool,
        theirs: &Params,
        audit: impl Fn(&Self::Answer) -> Result<()>,
    ) -> Vec<String>
    where
        Self::Answer: DeserializeOwned,
    {
        if !is_valid || theirs.contains_key("error") {
            return differences(self.answer().map(|ours| to_params(&ours)), theirs);
        }
        Vec::from_iter(
            typed::decode(theirs)
                .and_then(|answer| audit(&answer))
                .err()
                .map(|fault| fault.to_string()),
        )
    }

    /// Further calls, whose answers follow from an answer that was right.
    fn follow_ups(&self, _theirs: &Params) -> Vec<FollowUp> {
        Vec::new()
    }
}

/// A further call, with the answer that a rule demands for it.
#[derive(Debug)]
pub struct FollowUp {
    pub(crate) rule: &'static str,
    pub params: Params,
    pub(crate) answer: Params,
    pub(crate) may_refuse: bool,
}

impl FollowUp {
    pub fn faults(&self, theirs: &Params) -> Vec<String> {
        let is_excused = self.may_refuse && theirs.contains_key("error");
        let first =
            differences(Ok(self.answer.clone()), theirs).into_iter().next().filter(|_| !is_excused);
        Vec::from_iter(first.map(|fault| format!("it breaks the rule that {}: {fault}", self.rule)))
    }
}

/// The methods of a [`Planner`], on JSON.
#[derive(Debug)]
pub(crate) struct ErasedPlanner {
    answer: fn(&Params) -> Result<Params>,
    faults: fn(&Params, &Params) -> Result<Vec<String>>,
    follow_ups: fn(&Params, &Params) -> Result<Vec<FollowUp>>,
    schema: Describe,
}

impl ErasedPlanner {
    pub const fn of<P: Planner>() -> Self {
        Self {
            answer: |params| Ok(to_params(&parse_params::<P>(params)?.answer()?)),
            faults: |params, theirs| Ok(parse_params::<P>(params)?.faults(theirs)),
            follow_ups: |params, theirs| Ok(parse_params::<P>(params)?.follow_ups(theirs)),
            schema: P::Answer::json_schema,
        }
    }
}

impl Operation {
    /// The result of an operation without tensors.
    ///
    /// It depends on `params` alone, with one exception: `moe_config` reads the tuned file that its
    /// parameter `config_dir` leads to.
    ///
    /// ```
    /// use kernproof_reference::{Operation, Params};
    ///
    /// let params: Params = serde_json::from_str(r#"{"format": "v32_fp8", "page_size": 64}"#)?;
    /// let answer = Operation::named("mla_page_bytes")?.answer(&params)?;
    /// assert_eq!(answer["bytes"], 64 * 656);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn answer(&self, params: &Params) -> Result<Params> {
        let Some(planner) = &self.planner else {
            refuse!("{} takes tensors; give it a .safetensors file", self.name())
        };
        (planner.answer)(params)
    }

    /// A refusal is the object `{"error": "why"}`.
    #[doc(hidden)]
    pub fn answer_or_refusal(&self, params: &Params) -> Params {
        self.answer(params)
            .unwrap_or_else(|cause| Params::from_iter([("error".into(), cause.to_string().into())]))
    }

    /// What is wrong with someone's result, in which the key `error` marks a refusal.
    #[doc(hidden)]
    pub fn faults_of_answer(&self, params: &Params, theirs: &Params) -> Vec<String> {
        let judged =
            self.planner.as_ref().and_then(|planner| (planner.faults)(params, theirs).ok());
        judged.unwrap_or_else(|| differences(self.answer(params), theirs))
    }

    #[doc(hidden)]
    pub fn follow_ups(&self, params: &Params, theirs: &Params) -> Vec<FollowUp> {
        self.planner
            .as_ref()
            .and_then(|planner| (planner.follow_ups)(params, theirs).ok())
            .unwrap_or_default()
    }

    #[doc(hidden)]
    pub fn answer_schema(&self, generator: &mut SchemaGenerator) -> Option<Schema> {
        self.planner.as_ref().map(|planner| (planner.schema)(generator))
    }
}

/// Keys that only `theirs` has are no fault.
pub(crate) fn differences(ours: Result<Params>, theirs: &Params) -> Vec<String> {
    match (ours, theirs.get("error")) {
        (Err(_), Some(_)) => Vec::new(),
        (Err(cause), None) => vec![format!("it accepts what must be refused: {cause}")],
        (Ok(_), Some(why)) => vec![format!("it refuses a valid call: {why}")],
        (Ok(ours), None) => {
            let of_key = |(key, ours): (&String, &Value)| match theirs.get(key) {
                Some(theirs) => difference(&format!("`{key}`"), ours, theirs),
                None => (!ours.is_null()).then(|| format!("`{key}` is missing")),
            };
            ours.iter().filter_map(of_key).collect()
        }
    }
}

fn difference(place: &str, ours: &Value, theirs: &Value) -> Option<String> {
    match (ours, theirs) {
        (Value::Array(ours), Value::Array(theirs)) if ours.len() != theirs.len() => {
            Some(format!("{place} has {} entries; expected {}", theirs.len(), ours.len()))
        }
        (Value::Array(ours), Value::Array(theirs)) => (0..ours.len())
            .find_map(|at| difference(&format!("{place}[{at}]"), &ours[at], &theirs[at])),
        _ if ours == theirs || (theirs.is_f64() && ours.as_f64() == theirs.as_f64()) => None,
        _ => Some(format!("{place} is {theirs}; expected {ours}")),
    }
}
