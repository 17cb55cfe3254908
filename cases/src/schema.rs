//! The JSON Schema of a suite file.

use std::borrow::Cow;

use schemars::generate::SchemaSettings;
use schemars::transform::{RecursiveTransform, Transform};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Map, Value, json};

use crate::description::{all_knob_sets, common_knobs};
use crate::knobs::KnobSet;
use crate::ops;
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

/// Stands for a segment in the schema. It may hold any key of any operation.
pub struct SegmentSchema;

impl JsonSchema for SegmentSchema {
    fn schema_name() -> Cow<'static, str> {
        "Segment".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let mut keys = Map::new();
        for (key, knob) in all_knob_sets().flat_map(KnobSet::own) {
            let mut meaning = knob.schema.clone();
            // What a knob means, and its default, depend on the operation.
            if let Some(meaning) =
                meaning.as_object_mut().filter(|_| common_knobs().get(key).is_none())
            {
                meaning.retain(|keyword, _| keyword != "description" && keyword != "default");
            }
            add_meaning(&mut keys, key, meaning);
        }
        keys["params"] = all_params();
        keys["then"] = json!({"type": "array", "items": generator.subschema_for::<Self>()});
        json_schema!({"type": "object", "properties": keys, "additionalProperties": false})
    }
}

fn all_params() -> Value {
    let mut generator = SchemaSettings::draft2020_12()
        .with(|settings| settings.inline_subschemas = true)
        .into_generator();
    let mut params = Map::new();
    for recipe in ops::recipes() {
        let schema = recipe.operation.params_schema(&mut generator).to_value();
        for name in recipe.settable_params() {
            add_meaning(&mut params, name, schema["properties"][name].clone());
        }
    }
    json!({"type": "object", "properties": params, "additionalProperties": false})
}

/// One name may mean different things to different operations.
fn add_meaning(properties: &mut Map<String, Value>, name: &str, meaning: Value) {
    let property = properties.entry(name).or_insert(json!({"anyOf": []}));
    if let Some(meanings) = property["anyOf"].as_array_mut().filter(|all| !all.contains(&meaning)) {
        meanings.push(meaning);
    }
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
