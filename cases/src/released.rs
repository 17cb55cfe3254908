//! What version 0.1.0 promised, kept in one place so that recipes need not know of it.
//!
//! In that version every case had the same keys. Reports hold hashes of them, adapters name them in
//! `supports`, and `--set` made ids from them. Nothing here changes when an operation is added.

use std::collections::HashMap;
use std::sync::LazyLock;

use anyhow::Result;
use kernproof_reference::Params;
use kernproof_reference::planners::kv_cache::layer::State;
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use crate::description::Description;
use crate::recipe::AnyRecipe;
use crate::step::Step;

/// The output of `kernproof list --tier stress`.
const IDS: &str = include_str!("../released-ids.txt");

/// Every key with its default, in the order in which they are hashed.
static KEYS: LazyLock<Vec<(&str, Value)>> = LazyLock::new(|| {
    vec![
        ("steps", json!([])),
        ("decode_steps", json!(0)),
        ("replays", json!(0)),
        ("then", json!([])),
        ("draw", json!(0)),
        ("whole_layer", json!(false)),
        ("hybrid", json!(false)),
        ("params", json!({})),
        ("refused", json!(false)),
        ("q_heads", json!(1)),
        ("kv_heads", json!(1)),
        ("head_size", json!(128)),
        ("v_head_size", Value::Null),
        ("rel_extent", json!(0)),
        ("rel_rank", json!(16)),
        ("conv_width", json!(4)),
        ("sinks", json!("none")),
        ("alibi", json!(false)),
        ("v_in_k", json!(false)),
        ("index_heads", json!(64)),
        ("index_head_size", json!(128)),
        ("pool_bias", json!(false)),
        ("pool_norm", json!(false)),
        ("rope_pairs", json!(0)),
        ("states", json!([])),
        ("in_features", json!(128)),
        ("out_features", json!(128)),
        ("bias", json!(false)),
        ("static_scale", json!(false)),
        ("routing", json!("random")),
        ("expert_map", json!(false)),
        ("batch", json!([])),
        ("parts", json!(2)),
        ("stream", Value::Null),
        ("judged_tokens", Value::Null),
        ("dtype", json!("bf16")),
        ("q_dtype", Value::Null),
        ("kv_dtype", Value::Null),
        ("indexer_dtype", json!("e4m3")),
        ("index_dtype", json!("i32")),
        ("strides", json!("packed")),
        ("page_size", Value::Null),
        ("page_padding", json!(0)),
        ("shared_prefix", json!(0)),
        ("page_zero", json!(false)),
        ("pool_elements_log2", Value::Null),
        ("unused", json!("stale")),
        ("evicted", json!(false)),
        ("fenced", json!(false)),
        ("holes", json!(false)),
        ("lists", json!("packed")),
        ("design", json!("normal")),
        ("spread", json!(1.0)),
        ("depth", json!(24.0)),
        ("magnitude", json!(1.0)),
        ("falloff", json!(1.0)),
    ]
});

/// Whether version 0.1.0 had this operation.
pub fn is_released_operation(op: &str) -> bool {
    static OPERATIONS: LazyLock<Vec<&str>> = LazyLock::new(|| {
        let mut names = Vec::from_iter(IDS.lines().filter_map(|id| id.split('/').next()));
        names.sort_unstable();
        names.dedup();
        names
    });
    OPERATIONS.contains(&op)
}

/// The place of each released id. Shards share out cases of equal cost by their order, so it must
/// stay for a stored shard to be resumed or merged.
pub fn positions() -> HashMap<&'static str, usize> {
    IDS.lines().zip(0..).collect()
}

pub fn default_of(key: &str) -> Option<&'static Value> {
    KEYS.iter().find(|(name, _)| *name == key).map(|(_, default)| default)
}

/// Hashes a case. One that version 0.1.0 could describe has the hash that it had then.
pub fn hash(id: &str, op: &str, description: &Description) -> Result<u64> {
    let mut rest = description.table().clone();
    let mut fields = Vec::new();
    for (key, default) in KEYS.iter().filter(|_| is_released_operation(op)) {
        let value = rest.remove(*key).unwrap_or_else(|| default.clone());
        // The fields of these two were written in the order of their structs.
        let text = match *key {
            "batch" => serde_json::to_string(&description.common().batch)?,
            "states" => serde_json::to_string(&serde_json::from_value::<Vec<State>>(value)?)?,
            _ => value.to_string(),
        };
        fields.push(format!("\"{key}\":{text}"));
    }
    fields.extend(rest.iter().map(|(key, value)| format!("\"{key}\":{value}")));
    Ok(xxh3_64(format!("[{},{{{}}}]", Value::from(id), fields.join(",")).as_bytes()))
}

/// Adds the released keys that a step does not read, since `supports` may name any of them.
pub fn complete_facts(facts: &mut Params, table: &Params) {
    for (key, default) in KEYS.iter() {
        facts.entry(*key).or_insert_with(|| table.get(*key).unwrap_or(default).clone());
    }
    for (key, fallback) in
        [("v_head_size", "head_size"), ("q_dtype", "dtype"), ("kv_dtype", "dtype")]
    {
        if facts[key].is_null() {
            facts[key] = facts[fallback].clone();
        }
    }
}

/// Whether `--set` put this knob into the ids of an operation, which it often did although the
/// operation did not read it. `None` if the operation or the knob came later.
pub fn set_applies(recipe: &AnyRecipe, key: &str, value: &Value) -> Option<bool> {
    default_of(key).filter(|_| is_released_operation(recipe.name()))?;
    let has_kv_cache = matches!(recipe.name(), "attention" | "kv_cache_write");
    Some(match (key, recipe.name()) {
        _ if !recipe.has_tensors() => false,
        ("page_size", _) => has_kv_cache || recipe.knob_for("page_size").is_some(),
        ("kv_dtype" | "shared_prefix" | "pool_elements_log2", _) => has_kv_cache,
        // A packed format fixes the width of its rows.
        ("head_size" | "v_head_size", "sparse_attention") => false,
        ("head_size", op) if op.starts_with("turboquant_") => {
            value.as_u64().is_some_and(|size| size >= 8 && size.is_power_of_two())
        }
        (_, op) => op != "cast",
    })
}

/// The elements that version 0.1.0 counted for an operation that touches only the new tokens. It took
/// them from attention's head counts. The operations of that time keep it, so that shards stay the same.
pub fn elements_of_new_tokens(step: &Step) -> f64 {
    let size = |key: &str| {
        let value = step.description.table().get(key).or(default_of(key));
        value.and_then(Value::as_f64).unwrap_or(0.0)
    };
    2.0 * step.common().queries() as f64 * (size("q_heads") + size("kv_heads")) * size("head_size")
}

#[cfg(test)]
mod tests {
    use kernproof_reference::Operation;

    use super::*;
    use crate::{Catalog, Tier};

    /// The digest was taken when the binary of version 0.1.0 gave the same suite hash and shards.
    #[test]
    fn released_cases_keep_their_order_hash_and_cost() {
        let cases = Catalog::load(&[]).unwrap().select(&[], Tier::Stress).unwrap();
        let mut digest = String::new();
        for (id, case) in IDS.lines().zip(&cases) {
            assert_eq!(id, case.id);
            digest += &format!("{} {}\n", case.hash().unwrap(), case.cost());
        }
        assert_eq!(format!("{:016x}", xxh3_64(digest.as_bytes())), "cb821214e6ec72d0");
    }

    #[test]
    fn supports_may_name_every_released_key_for_every_operation() {
        let catalog = Catalog::load(&[]).unwrap();
        for op in Operation::all() {
            let facts = catalog.select(&[op.name().into()], Tier::Smoke).unwrap()[0].facts(op);
            let scalars =
                KEYS.iter().filter(|(_, default)| !default.is_array() && !default.is_object());
            for key in scalars.map(|(key, _)| *key).chain(["lossy"]) {
                assert!(facts.contains_key(key), "{} lacks `{key}`", op.name());
            }
            assert!(!facts["v_head_size"].is_null() && !facts["kv_dtype"].is_null());
        }
    }
}
