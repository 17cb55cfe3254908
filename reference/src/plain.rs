//! Operations without tensors: parameters in, a JSON object out.

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::bind::Binder;
use crate::error::refuse;
use crate::operation::{Describe, parse_params, to_params};
use crate::{Operation, Params, Result, typed};

/// The parameters of such an operation.
pub(crate) trait Question: Default + Serialize + DeserializeOwned + JsonSchema {
    type Answer: Serialize + JsonSchema;

    fn answer(&self) -> Result<Self::Answer>;

    /// What is wrong with someone else's answer, a sentence each. Unless the operation has several
    /// right answers, that is every difference from ours.
    fn faults(&self, theirs: &Params) -> Vec<String> {
        differences(self.answer().map(|ours| to_params(&ours)), theirs)
    }

    /// For an operation with several right answers. Any that `audit` accepts is right, even where we
    /// have none, as long as the question is valid.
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

    /// Further questions, whose answers follow from one that was right.
    fn follow_ups(&self, _theirs: &Params) -> Vec<FollowUp> {
        Vec::new()
    }
}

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

#[derive(Debug)]
pub(crate) struct Plain {
    answer: fn(&Params) -> Result<Params>,
    faults: fn(&Params, &Params) -> Result<Vec<String>>,
    follow_ups: fn(&Params, &Params) -> Result<Vec<FollowUp>>,
    schema: Describe,
}

impl Operation {
    pub(crate) const fn plain<T: Question>(name: &'static str) -> Self {
        Self {
            name,
            signature: |params, inputs| {
                Binder::new(inputs, &[])?;
                // A refusal is a result, so the values are left as they are.
                let mut filled = to_params(&T::default());
                filled.extend(params.clone());
                Ok((filled, Vec::new()))
            },
            plain: Some(Plain {
                answer: |params| Ok(to_params(&parse_params::<T>(params)?.answer()?)),
                faults: |params, theirs| Ok(parse_params::<T>(params)?.faults(theirs)),
                follow_ups: |params, theirs| Ok(parse_params::<T>(params)?.follow_ups(theirs)),
                schema: T::Answer::json_schema,
            }),
            ..Self::with_settings::<T>()
        }
    }

    /// Whether it takes and gives no tensors. [`Self::answer`] then computes it.
    pub fn is_plain(&self) -> bool {
        self.plain.is_some()
    }

    /// The result of an operation without tensors.
    pub fn answer(&self, params: &Params) -> Result<Params> {
        let Some(plain) = &self.plain else {
            refuse!("{} takes tensors; give it a .safetensors file", self.name)
        };
        (plain.answer)(params)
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
        let judged = self.plain.as_ref().and_then(|plain| (plain.faults)(params, theirs).ok());
        judged.unwrap_or_else(|| differences(self.answer(params), theirs))
    }

    #[doc(hidden)]
    pub fn follow_ups(&self, params: &Params, theirs: &Params) -> Vec<FollowUp> {
        self.plain
            .as_ref()
            .and_then(|plain| (plain.follow_ups)(params, theirs).ok())
            .unwrap_or_default()
    }

    #[doc(hidden)]
    pub fn answer_schema(&self, generator: &mut SchemaGenerator) -> Option<Schema> {
        self.plain.as_ref().map(|plain| (plain.schema)(generator))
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
