//! Typed access to the text model's keys of a Hugging Face config.

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::require;
use crate::{Error, Params, Result};

const MAX_LAYERS: usize = 4096;
const MAX_SIZE: usize = 1 << 30;

pub(super) struct Keys<'a> {
    keys: &'a Params,
    /// Where they are in the config, for errors.
    prefix: &'static str,
}

impl<'a> Keys<'a> {
    /// A composite config has them under `text_config`. The two levels are never mixed.
    pub fn of(config: &'a Params) -> Self {
        match config.get("text_config").and_then(Value::as_object) {
            Some(keys) => Self { keys, prefix: "text_config." },
            None => Self { keys: config, prefix: "" },
        }
    }

    pub fn name(&self, key: &str) -> String {
        format!("`{}{key}`", self.prefix)
    }

    /// A null counts as absent.
    pub fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.keys.get(key).unwrap_or(&Value::Null);
        serde::Deserialize::deserialize(value)
            .map_err(|cause| Error::new(format!("{}: {cause}", self.name(key))))
    }

    pub fn required<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.optional(key)?.ok_or_else(|| Error::new(format!("{} is missing", self.name(key))))
    }

    pub fn positive(&self, key: &str) -> Result<usize> {
        self.up_to(key, MAX_SIZE)
    }

    pub fn layers(&self) -> Result<usize> {
        self.up_to("num_hidden_layers", MAX_LAYERS)
    }

    fn up_to(&self, key: &str, most: usize) -> Result<usize> {
        let size: i64 = self.required(key)?;
        require!(
            (1..=most as i64).contains(&size),
            "{} is {size}; the limits are 1 and {most}",
            self.name(key)
        );
        Ok(size as usize)
    }

    /// A list with an entry for each layer, without those of draft layers.
    pub fn per_layer<T: DeserializeOwned>(&self, key: &str) -> Result<Option<Vec<T>>> {
        let Some(mut list) = self.optional::<Vec<T>>(key)? else { return Ok(None) };
        let listed = list.len();
        let layers = self.layers()?;
        require!(listed >= layers, "{} has {listed} entries for {layers} layers", self.name(key));
        list.truncate(layers);
        Ok(Some(list))
    }
}
