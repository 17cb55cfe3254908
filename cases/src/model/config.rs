//! Reads a Hugging Face `config.json`, as people save them.

use std::path::Path;

use anyhow::{Context, Result, bail};
use kernproof_reference::{Params, typed};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::json;
use crate::text::read_text;

const MAX_COUNT: f64 = (1 << 24) as f64;

/// The keys of the text model. A null counts as absent.
pub struct Config {
    pub root: Params,
    keys: Value,
    /// Where the keys are in the file, for errors.
    prefix: &'static str,
    pub model_type: String,
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        let root = json::parse(&read_text(path)?)?;
        let object = root.as_object().context("expected a JSON object")?;
        let nested = ["text_config.", "llm_config.", "language_config."].into_iter();
        let mut nested = nested.map(|prefix| (&root[prefix.trim_end_matches('.')], prefix));
        let (keys, prefix) = nested.find(|(keys, _)| keys.is_object()).unwrap_or((&root, ""));
        let model_type =
            keys["model_type"].as_str().or(root["model_type"].as_str()).unwrap_or("unknown");
        Ok(Self {
            root: object.clone(),
            keys: keys.clone(),
            prefix,
            model_type: model_type.trim_end_matches("_text").to_owned(),
        })
    }

    /// A dot reaches into an object.
    fn value(&self, key: &str) -> &Value {
        key.split('.').fold(&self.keys, |object, part| &object[part])
    }

    pub fn has(&self, key: &str) -> bool {
        !self.value(key).is_null()
    }

    /// The first of these keys that is present, converted.
    fn get<T>(
        &self,
        keys: &[&str],
        wanted: &str,
        convert: impl Fn(&Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(key) = keys.iter().find(|key| self.has(key)) else { return Ok(None) };
        let found: String = self.value(key).to_string().chars().take(40).collect();
        convert(self.value(key))
            .map(Some)
            .with_context(|| format!("`{}{key}` is {found}; expected {wanted}", self.prefix))
    }

    /// Zero counts as absent too: configs write it for "not used".
    pub fn size(&self, keys: &[&str]) -> Result<Option<usize>> {
        Ok(self.get(keys, "a whole number from 0 to 2^24", count)?.filter(|size| *size > 0))
    }

    pub fn required(&self, keys: &[&str]) -> Result<usize> {
        match self.size(keys)? {
            Some(size) => Ok(size),
            None => bail!("`{}{}` is missing or 0", self.prefix, keys[0]),
        }
    }

    pub fn number(&self, key: &str) -> Result<Option<f64>> {
        self.get(&[key], "a number that is not negative", |value| {
            value.as_f64().filter(|x| *x >= 0.0)
        })
    }

    /// What YaRN multiplies Q and K by, in DeepSeek's models.
    pub fn yarn_gain(&self) -> f64 {
        let rope = if self.has("rope_scaling") {
            &self.keys["rope_scaling"]
        } else {
            &self.keys["rope_parameters"]
        };
        let [factor, weight] =
            ["factor", "mscale_all_dim"].map(|key| rope[key].as_f64().unwrap_or(0.0));
        1.0 + 0.1 * weight * libm::log(factor.max(1.0))
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.get(&[key], "true or false", Value::as_bool)
    }

    pub fn typed<T: DeserializeOwned>(&self, keys: &[&str]) -> Result<Option<T>> {
        let Some(key) = keys.iter().find(|key| self.has(key)) else { return Ok(None) };
        typed::decode(self.value(key)).with_context(|| format!("`{}{key}`", self.prefix))
    }

    pub fn counts(&self, key: &str) -> Result<Option<Vec<usize>>> {
        self.get(&[key], "a list of whole numbers", |value| {
            value.as_array()?.iter().map(count).collect()
        })
    }

    pub fn words(&self, keys: &[&str]) -> Result<Option<Vec<String>>> {
        let word = |value: &Value| value.as_str().map(str::to_owned);
        self.get(keys, "a list of strings", |value| value.as_array()?.iter().map(word).collect())
    }
}

fn count(value: &Value) -> Option<usize> {
    value.as_f64().filter(|x| x.fract() == 0.0 && (0.0..=MAX_COUNT).contains(x)).map(|x| x as usize)
}
