//! Reads a struct of knobs from a case's table of keys.
//!
//! The struct is the one description of its knobs: the doc comments are their documentation,
//! `Default` gives their defaults, and `#[schemars(range(...))]` their limits. A field that is renamed
//! to `params.NAME` reads that parameter, which may belong to another operation.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use kernproof_reference::{Params, typed};
use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::batch::MAX_TOKENS;

/// The limit of a number of heads or channels.
pub const MAX_WIDTH: usize = 1 << 16;
/// A key with this prefix is a parameter.
pub const PARAMS: &str = "params.";

/// A struct of knobs. It needs `#[serde(default)]`, and may flatten other such structs.
pub trait Knobs: Default + Serialize + DeserializeOwned + JsonSchema {}

impl<T: Default + Serialize + DeserializeOwned + JsonSchema> Knobs for T {}

/// What is known of a struct of knobs without its type.
pub struct KnobSet {
    knobs: BTreeMap<String, Knob>,
    /// Decodes the struct and encodes it again.
    round_trip: fn(&Params) -> Result<Params>,
}

pub struct Knob {
    pub default: Value,
    pub schema: Value,
    /// The least and the greatest value of a whole number.
    pub limits: Option<(u64, u64)>,
}

impl KnobSet {
    pub fn of<K: Knobs>() -> Self {
        let settings = SchemaSettings::draft2020_12().with(|it| it.inline_subschemas = true);
        let schema = K::json_schema(&mut settings.into_generator()).to_value();
        Self::new(to_table(&K::default()), &schema, |picked| Ok(to_table(&decode::<K>(picked)?)))
    }

    fn new(defaults: Params, schema: &Value, round_trip: fn(&Params) -> Result<Params>) -> Self {
        let knob = |(key, default): (String, Value)| {
            let schema = schema["properties"][&key].clone();
            let least = schema["minimum"].as_u64().unwrap_or(0);
            let limits = schema["maximum"].as_u64().map(|most| (least, most));
            (key, Knob { default, schema, limits })
        };
        Self { knobs: defaults.into_iter().map(knob).collect(), round_trip }
    }

    pub fn get(&self, key: &str) -> Option<&Knob> {
        self.knobs.get(key)
    }

    /// Every key, those of the form `params.NAME` included.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.knobs.keys().map(String::as_str)
    }

    /// The knobs that are not parameters.
    pub fn own(&self) -> impl Iterator<Item = (&str, &Knob)> {
        let all = self.knobs.iter().map(|(key, knob)| (key.as_str(), knob));
        all.filter(|(key, _)| !key.starts_with(PARAMS))
    }

    /// The struct, as `table` sets it.
    pub fn read<K: Knobs>(&self, table: &Params) -> Result<K> {
        decode(&self.pick(table, true)?)
    }

    /// The struct without the parameters, whose faults are reported when the case is built.
    pub fn read_own<K: Knobs>(&self, table: &Params) -> Result<K> {
        decode(&self.pick(table, false)?)
    }

    /// The value of each knob under `table`, in the one spelling that its type has for it.
    pub fn values(&self, table: &Params) -> Result<Params> {
        let mut values = (self.round_trip)(&self.pick(table, false)?)?;
        values.retain(|key, _| !key.starts_with(PARAMS));
        Ok(values)
    }

    /// The entries of `table` that are knobs, if they are within their limits.
    fn pick(&self, table: &Params, with_params: bool) -> Result<Params> {
        let mut picked = Params::new();
        for (key, knob) in &self.knobs {
            let Some(value) = lookup(table, key) else { continue };
            if key.starts_with(PARAMS) && (!with_params || value.is_null()) {
                continue;
            }
            if let Some((size, (least, most))) = value.as_u64().zip(knob.limits) {
                let fits = (least..=most).contains(&size);
                ensure!(fits, "`{key}` is {size}; the limits are {least} and {most}");
            }
            picked.insert(key.clone(), value.clone());
        }
        Ok(picked)
    }
}

/// The value of a key, which may have the form `params.NAME`.
pub fn lookup<'a>(table: &'a Params, key: &str) -> Option<&'a Value> {
    match key.strip_prefix(PARAMS) {
        Some(name) => table.get("params")?.get(name),
        None => table.get(key),
    }
}

/// Sets a key, which may have the form `params.NAME`. `None` removes it.
pub fn assign(table: &mut Params, key: &str, value: Option<Value>) {
    match (key.strip_prefix(PARAMS), value) {
        (None, Some(value)) => drop(table.insert(key.to_owned(), value)),
        (None, None) => drop(table.remove(key)),
        (Some(name), value) => {
            let params = table.entry("params").or_insert(Params::new().into());
            if let Value::Object(params) = params {
                assign(params, name, value);
            }
        }
    }
}

/// The keys that a table sets, with its parameters in the form `params.NAME`.
pub fn keys_of(table: &Params) -> Vec<String> {
    let params = table.get("params").and_then(Value::as_object).into_iter().flatten();
    let params = params.map(|(name, _)| format!("{PARAMS}{name}"));
    table.keys().filter(|key| *key != "params").cloned().chain(params).collect()
}

/// Checks a parameter that counts something, if it is set.
pub fn count(name: &str, value: Option<usize>) -> Result<Option<usize>> {
    match value {
        None | Some(1..=MAX_TOKENS) => Ok(value),
        Some(count) => bail!("`{name}` is {count}; the limits are 1 and {MAX_TOKENS}"),
    }
}

/// Checks a parameter that counts something, and must be set.
pub fn required(name: &str, value: Option<usize>) -> Result<usize> {
    count(name, value)?.with_context(|| format!("parameter `{name}` is missing"))
}

fn decode<K: Knobs>(picked: &Params) -> Result<K> {
    typed::decode(picked)
        .map_err(|cause| blame_key(picked, cause, |one_key| typed::decode::<K>(one_key).err()))
}

/// An error within a flattened struct does not name its key, so each key is then decoded alone.
fn blame_key(
    picked: &Params,
    cause: kernproof_reference::Error,
    fault: fn(&Params) -> Option<kernproof_reference::Error>,
) -> anyhow::Error {
    for (key, value) in picked {
        match fault(&Params::from_iter([(key.clone(), value.clone())])) {
            Some(cause) if cause.to_string().starts_with(&format!("`{key}")) => {
                return cause.into();
            }
            Some(cause) => return anyhow!("`{}`: {cause}", key.trim_start_matches(PARAMS)),
            None => {}
        }
    }
    cause.into()
}

fn to_table(knobs: &impl Serialize) -> Params {
    match serde_json::to_value(knobs) {
        Ok(Value::Object(table)) => table,
        _ => unreachable!("knobs are structs of JSON values"),
    }
}
