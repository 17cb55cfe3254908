//! Reads a Hugging Face `config.json`, as people save them.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use kernproof_reference::{Params, typed};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::json;
use super::types::{KnownType, family, is_among};
use crate::text::read_text;

const MAX_COUNT: f64 = (1 << 24) as f64;
const MAX_LIST: usize = 8192;
/// The lists of quantized layers bring real configs to 3 MB.
const MAX_FILE_MIB: u64 = 32;
/// transformers leaves these out only in a nested config. Elsewhere a missing one is a mistake.
const MAIN_SIZES: &str = "num_hidden_layers num_layers n_layer n_layers hidden_size d_model n_embd \
    num_attention_heads attention_heads num_heads n_head n_heads intermediate_size vocab_size \
    max_position_embeddings";

/// The keys of the text model. A null counts as absent, and a missing key has its type's default.
#[derive(Clone)]
pub struct Config {
    pub root: Rc<Params>,
    keys: Rc<Value>,
    /// What one layer has in place of `keys`.
    of_layer: Value,
    /// The keys that were asked for.
    asked: Rc<RefCell<BTreeSet<String>>>,
    /// The keys that the file lacks, and that have their type's default.
    defaulted: Rc<BTreeSet<String>>,
    /// Where the keys are in the file, for errors.
    prefix: &'static str,
    pub model_type: String,
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        Self::new(read_json(path)?)
    }

    pub fn new(root: Value) -> Result<Self> {
        let Value::Object(root) = root else { bail!("expected a JSON object") };
        let nested = ["text_config.", "llm_config.", "language_config."].into_iter();
        let mut nested = nested.filter_map(|prefix| {
            Some((root.get(prefix.trim_end_matches('.'))?.as_object()?, prefix))
        });
        let (keys, prefix) = nested.next().unwrap_or((&root, ""));
        let model_type =
            [keys, &root].into_iter().find_map(|keys| keys.get("model_type")?.as_str());
        let model_type = family(model_type.unwrap_or("unknown")).to_owned();
        let (mut keys, mut defaulted) = (keys.clone(), BTreeSet::new());
        for (key, value) in KnownType::named(&model_type).iter().flat_map(|known| &known.defaults) {
            if !keys.contains_key(key) && (!prefix.is_empty() || !is_among(key, MAIN_SIZES)) {
                keys.insert(key.clone(), value.clone());
                defaulted.insert(key.clone());
            }
        }
        Ok(Self {
            root: root.into(),
            keys: Value::Object(keys).into(),
            of_layer: Value::Null,
            asked: Rc::default(),
            defaulted: defaulted.into(),
            prefix,
            model_type,
        })
    }

    /// An object within a config, which has no type and no defaults. `prefix` says where it is.
    pub fn part(keys: Value, prefix: &'static str) -> Result<Self> {
        ensure!(keys.is_object(), "`{}` is no JSON object", prefix.trim_end_matches('.'));
        Ok(Self {
            root: Rc::default(),
            keys: keys.into(),
            of_layer: Value::Null,
            asked: Rc::default(),
            defaulted: Rc::default(),
            prefix,
            model_type: String::new(),
        })
    }

    /// Whether the model has one of these types, which spaces divide.
    pub fn is_of(&self, types: &str) -> bool {
        is_among(&self.model_type, types)
    }

    /// Of several names for one setting, the one in the file. A default of another must not hide it.
    pub fn first_given<'a>(&self, keys: &[&'a str]) -> &'a str {
        let present = || keys.iter().filter(|key| self.has(key));
        let given = present().find(|key| !self.defaulted.contains(**key));
        given.or(present().next()).unwrap_or(&keys[0])
    }

    /// The config as one layer sees it.
    pub fn of_layer(&self, layer: usize) -> Self {
        // Its keys are the layers' numbers, which may have leading zeros.
        let all = self.value("per_layer_config");
        let own = (1..=4).find_map(|digits| all.get(format!("{layer:0digits$}")));
        Self { of_layer: own.cloned().unwrap_or_default(), ..self.clone() }
    }

    /// The keys with a value that nothing has asked for.
    pub fn unread(&self) -> Vec<String> {
        let asked = self.asked.borrow();
        let keys = self.keys.as_object().into_iter().flatten();
        let unread = keys.filter(|(key, value)| !value.is_null() && !asked.contains(*key));
        unread.map(|(key, _)| key.clone()).collect()
    }

    /// A dot reaches into an object or a list.
    fn value(&self, key: &str) -> &Value {
        let (first, rest) = key.split_once('.').unwrap_or((key, ""));
        self.asked.borrow_mut().insert(first.to_owned());
        let value = self.of_layer.get(first).unwrap_or(&self.keys[first]);
        rest.split_terminator('.').fold(value, |value, part| match part.parse::<usize>() {
            Ok(at) => &value[at],
            Err(_) => &value[part],
        })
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
        let rope =
            self.value(if self.has("rope_scaling") { "rope_scaling" } else { "rope_parameters" });
        let [factor, weight] =
            ["factor", "mscale_all_dim"].map(|key| rope[key].as_f64().unwrap_or(0.0));
        1.0 + 0.1 * weight * libm::log(factor.max(1.0))
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.get(&[key], "true or false", Value::as_bool)
    }

    /// Whether a key has just this value.
    pub fn is(&self, key: &str, value: impl Into<Value>) -> bool {
        *self.value(key) == value.into()
    }

    pub fn typed<T: DeserializeOwned>(&self, keys: &[&str]) -> Result<Option<T>> {
        let Some(key) = keys.iter().find(|key| self.has(key)) else { return Ok(None) };
        typed::decode(self.value(key)).with_context(|| format!("`{}{key}`", self.prefix))
    }

    /// A key's text in lower case, or `usual` if it is absent.
    pub fn word(&self, key: &str, usual: &str) -> Result<String> {
        let word = self.get(&[key], "a string", |value| value.as_str().map(str::to_lowercase))?;
        Ok(word.unwrap_or(usual.to_owned()))
    }

    /// Which of these words a key has. If it is absent, that is the first.
    pub fn one_of(&self, key: &str, words: &[&'static str]) -> Result<&'static str> {
        let word = self.word(key, words[0])?;
        let found = words.iter().copied().find(|known| *known == word);
        found.with_context(|| format!("the `{key}` {word:?} is not understood"))
    }

    pub fn counts(&self, key: &str) -> Result<Option<Vec<usize>>> {
        self.get(&[key], "a list of up to 8,192 whole numbers", |value| {
            short_list(value)?.iter().map(count).collect()
        })
    }

    pub fn words(&self, keys: &[&str]) -> Result<Option<Vec<String>>> {
        let word = |value: &Value| value.as_str().map(str::to_owned);
        self.get(keys, "a list of up to 8,192 strings", |value| {
            short_list(value)?.iter().map(word).collect()
        })
    }
}

pub fn read_json(path: &Path) -> Result<Value> {
    json::parse(&read_text(path, MAX_FILE_MIB)?)
}

/// A list is read again for each layer, so its length is limited.
fn short_list(value: &Value) -> Option<&Vec<Value>> {
    value.as_array().filter(|list| list.len() <= MAX_LIST)
}

fn count(value: &Value) -> Option<usize> {
    value.as_f64().filter(|x| x.fract() == 0.0 && (0.0..=MAX_COUNT).contains(x)).map(|x| x as usize)
}
