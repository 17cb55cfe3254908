//! Singles out tensors of a finished call, for special values or for a layout of their own. This
//! works on any tensor of any operation, so no recipe has to know of it.

mod nan_request;
mod place;
mod values;

use std::borrow::Cow;
use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use kernproof_reference::call::{Call, Views};
use kernproof_reference::{Memory, Operation, View, typed};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::nan_request::{NanRequest, Request};
pub use self::place::Place;
pub use self::values::Values;
use crate::common::Common;

/// Some tensors, and what is special about them. It is written `k.zeros`, or `q+k.huge`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
#[serde(bound = "Kind: Clone + Serialize + DeserializeOwned")]
pub struct Special<Kind> {
    pub tensors: Vec<String>,
    pub kind: Kind,
}

impl<Kind: DeserializeOwned> TryFrom<String> for Special<Kind> {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let Some((tensors, kind)) = text.split_once('.') else {
            return Err(format!("`{text}` is not of the form TENSOR.KIND"));
        };
        let kind = typed::decode(serde_json::Value::from(kind)).map_err(|why| why.to_string())?;
        Ok(Self { tensors: tensors.split('+').map(str::to_owned).collect(), kind })
    }
}

impl<Kind: Serialize> fmt::Display for Special<Kind> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.", self.tensors.join("+"))?;
        self.kind.serialize(f)
    }
}

impl<Kind: Serialize> From<Special<Kind>> for String {
    fn from(special: Special<Kind>) -> Self {
        special.to_string()
    }
}

impl<Kind> JsonSchema for Special<Kind> {
    fn schema_name() -> Cow<'static, str> {
        String::schema_name()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        String::json_schema(generator)
    }

    fn inline_schema() -> bool {
        true
    }
}

/// Fails unless `values` and `place` name tensors of this operation.
pub fn check(common: &Common, op: &Operation) -> Result<()> {
    let all = [op.input_names(), op.output_names()].concat();
    for (key, tensors, known) in [
        ("values", common.values.as_ref().map(|own| &own.tensors), op.input_names()),
        ("place", common.place.as_ref().map(|own| &own.tensors), &all),
    ] {
        if let Some(name) = tensors.into_iter().flatten().find(|name| !known.contains(&&***name)) {
            bail!("`{key}`: {}", typed::unknown("tensor", name, known.iter().copied()));
        }
    }
    Ok(())
}

/// Applies `values` and `place` to the calls of one variant.
pub fn apply(common: &Common, calls: &mut [Call], memory: &mut Memory) -> Result<()> {
    if common.values.is_none() && common.place.is_none() {
        return Ok(());
    }
    let count = calls.len();
    let [call] = calls else {
        bail!("`values` and `place` need one call, and the case makes {count}")
    };
    if let Some(Special { tensors, kind }) = &common.values {
        for name in tensors {
            let view = &call.inputs[&find(&call.inputs, name).context("`values`")?];
            ensure!(view.dtype.is_float(), "`values`: `{name}` has the type {}", view.dtype);
            kind.rewrite(view, memory)?;
        }
    }
    if let Some(Special { tensors, kind }) = &common.place {
        for name in tensors {
            kind.relocate(call, name, memory).context("`place`")?;
        }
    }
    Ok(())
}

/// The name that a tensor has in this call. `k` also stands for `k_cache`.
fn find(views: &Views, name: &str) -> Result<String> {
    let mut names = [name.to_owned(), format!("{name}_cache")].into_iter();
    names.find(|name| views.contains_key(name)).with_context(|| format!("the call has no `{name}`"))
}

/// The rows of a tensor that exist. A sparse pool lacks most of its pages, and a layer its idle experts.
fn resident_rows(view: &View, memory: &Memory) -> Vec<usize> {
    if view.count() == 0 || view.shape.len() < 2 {
        return Vec::from_iter(0..view.count().min(1));
    }
    let extents = memory.buffers()[view.buffer].extents();
    let exists = |entry: &usize| {
        let byte = view.offset + entry * view.strides[0] * view.dtype.size();
        let after = extents.partition_point(|extent| extent.start <= byte);
        after > 0 && extents[after - 1].contains(&byte)
    };
    let rows = view.rows() / view.shape[0];
    (0..view.shape[0]).filter(exists).flat_map(|entry| entry * rows..(entry + 1) * rows).collect()
}

#[cfg(test)]
mod tests;
