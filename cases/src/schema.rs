//! The JSON Schema of a suite file.

use kernproof_reference::Operation;
use schemars::generate::SchemaSettings;
use schemars::transform::{RecursiveTransform, Transform};
use schemars::{Schema, SchemaGenerator};
use serde_json::{Value, json};

use crate::suite::Suite;

pub fn suite_schema() -> Schema {
    let mut schema =
        SchemaSettings::draft2020_12().into_generator().into_root_schema_for::<Suite>();
    if let Some(definitions) = schema.get_mut("$defs").and_then(Value::as_object_mut) {
        let schemas =
            definitions.values_mut().filter_map(|value| <&mut Schema>::try_from(value).ok());
        schemas.for_each(|schema| RecursiveTransform(allow_placeholder).transform(schema));
    }
    schema
}

/// Every parameter of every operation. One name may mean different things to different operations.
pub(crate) fn params(_: &mut SchemaGenerator) -> Schema {
    let mut generator = SchemaSettings::draft2020_12()
        .with(|settings| settings.inline_subschemas = true)
        .into_generator();
    let mut properties = json!({});
    for op in Operation::all() {
        let schema = op.params_schema(&mut generator);
        for (name, meaning) in
            schema.get("properties").and_then(Value::as_object).into_iter().flatten()
        {
            let mut meanings = properties[name]["anyOf"].as_array().cloned().unwrap_or_default();
            meanings.extend((!meanings.contains(meaning)).then(|| meaning.clone()));
            properties[name] = json!({"anyOf": meanings});
        }
    }
    schemars::json_schema!({"type": "object", "properties": properties, "additionalProperties": false})
}

/// `"<n>"` may stand for a number.
fn allow_placeholder(schema: &mut Schema) {
    let mut types = match schema.get("type") {
        Some(Value::Array(types)) => types.clone(),
        other => Vec::from_iter(other.cloned()),
    };
    if types.iter().any(|name| name == "integer" || name == "number") {
        types.push("string".into());
        schema.insert("type".into(), types.into());
        schema.insert("pattern".into(), "^<.+>$".into());
    }
}
