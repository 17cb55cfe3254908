//! Gathers kernels layer by layer. Equal kernels become one entry, and equal cases are made once.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::list::{FORMAT_VERSION, Kernel, KernelList};
use crate::description::Description;
use crate::model::config::Config;
use crate::model::latent::indexer_layers;
use crate::model::quantization::Quantization;

/// No real model comes near this. A config whose layers all differ would otherwise take minutes.
const MAX_GEOMETRIES: usize = 1024;

pub struct Lister<'a> {
    /// The config as the current layer sees it.
    pub config: Config,
    /// The current layer, or none for what lies outside the layers.
    pub layer: Option<usize>,
    pub ranks: usize,
    pub quantization: Quantization,
    /// The type of activations and of unquantized weights.
    pub dtype: &'static str,
    /// The layers that run an indexer, if the others reuse their selection.
    pub indexer_layers: Option<Vec<usize>>,
    model: &'a str,
    kernels: Vec<Kernel>,
    /// The place in `kernels` of each kernel without its layers.
    places: HashMap<Kernel, usize>,
    derived: Vec<Derived>,
}

/// A kernel, before it is known whether it has cases.
#[derive(Clone)]
pub struct Entry(Kernel);

#[derive(PartialEq)]
pub struct Cases {
    pub op: &'static str,
    /// The keys of the geometry.
    pub keys: Value,
    /// The rest of the ids in `smoke`, and of those that `full` adds.
    pub ids: [String; 2],
}

/// A geometry of the model's suite.
pub struct Derived {
    pub name: String,
    pub cases: Cases,
    label: String,
}

impl Entry {
    pub fn new(name: &str) -> Self {
        Self(Kernel { name: name.to_owned(), ..Kernel::default() })
    }

    pub fn of(self, modules: &[impl AsRef<str>]) -> Self {
        let modules = modules.iter().map(|module| module.as_ref().to_owned()).collect();
        Self(Kernel { modules, ..self.0 })
    }

    pub fn sized(self, geometry: String) -> Self {
        Self(Kernel { geometry, ..self.0 })
    }
}

impl Cases {
    pub fn new(op: &'static str, keys: Value, smoke: &str, full: &str) -> Self {
        Self { op, keys, ids: [smoke, full].map(str::to_owned) }
    }

    /// Fails if the sizes are past the limits of a case.
    fn check(&self) -> Result<()> {
        let mut table = self.keys.as_object().cloned().unwrap_or_default();
        table.insert("batch".into(), json!([{"q": 2, "k": 2}]));
        Description::new(self.op, table).map(drop)
    }
}

impl<'a> Lister<'a> {
    pub fn new(config: &Config, model: &'a str, ranks: usize) -> Self {
        let is_half = |key: &&str| {
            config.is(key, "float16")
                || !config.has(key) && config.root.get(*key) == Some(&json!("float16"))
        };
        Self {
            config: config.clone(),
            layer: None,
            ranks,
            quantization: Quantization::read(config),
            dtype: if ["dtype", "torch_dtype"].iter().any(is_half) { "f16" } else { "bf16" },
            // If these cannot be read, every sparse layer is listed with an indexer.
            indexer_layers: indexer_layers(config).unwrap_or_default(),
            model,
            kernels: Vec::new(),
            places: HashMap::new(),
            derived: Vec::new(),
        }
    }

    pub fn enter(&mut self, config: Config, layer: Option<usize>) {
        (self.config, self.layer) = (config, layer);
    }

    /// Lists some kernels. If the config does not describe them, they are named as not covered.
    pub fn part(&mut self, name: &str, list: impl FnOnce(&mut Self) -> Result<()>) {
        if let Err(why) = list(self) {
            self.not_covered(Entry::new(name), &format!("{why:#}"));
        }
    }

    pub fn not_covered(&mut self, Entry(kernel): Entry, why: &str) {
        self.add(Kernel { not_covered: Some(why.to_owned()), ..kernel });
    }

    /// Adds a kernel with cases of its own, or with the reason why it has none.
    pub fn judged(&mut self, entry: Entry, cases: Result<Cases>) {
        match cases.and_then(|cases| Ok((cases.op, self.geometry(&entry.0.name, cases)?))) {
            Ok((op, geometry)) => self.judged_on(entry, op, &geometry),
            Err(why) => self.not_covered(entry, &format!("{why:#}")),
        }
    }

    /// Adds a kernel whose cases are those of a geometry that exists.
    pub fn judged_on(&mut self, Entry(kernel): Entry, op: &str, geometry: &str) {
        let cases = Some(format!("{op}/{geometry}"));
        self.add(Kernel { operation: Some(op.to_owned()), cases, ..kernel });
    }

    pub fn hidden(&self) -> Result<usize> {
        self.config.required(&["hidden_size"])
    }

    /// One rank's part of a size.
    pub fn share(&self, size: usize, what: &str) -> Result<usize> {
        let ranks = self.ranks;
        ensure!(size.is_multiple_of(ranks), "--tp {ranks} does not divide the {size} {what}");
        Ok(size / ranks)
    }

    pub fn finish(mut self, model_type: String) -> (KernelList, Vec<Derived>) {
        self.kernels.sort_by_key(|kernel| kernel.not_covered.is_some());
        let Self { ranks: tp, kernels, derived, .. } = self;
        (KernelList { version: FORMAT_VERSION, model_type, tp, kernels }, derived)
    }

    fn add(&mut self, kernel: Kernel) {
        let at = *self.places.entry(kernel.clone()).or_insert(self.kernels.len());
        if at == self.kernels.len() {
            self.kernels.push(kernel);
        }
        let layers = &mut self.kernels[at].layers;
        layers.extend(self.layer.filter(|layer| layers.last() != Some(layer)));
    }

    /// The name of the geometry of these cases. It is that of the first kernel that has them.
    fn geometry(&mut self, kernel: &str, cases: Cases) -> Result<String> {
        if let Some(known) = self.derived.iter().find(|known| known.cases == cases) {
            return Ok(known.name.clone());
        }
        ensure!(
            self.derived.len() < MAX_GEOMETRIES,
            "past the limit of {MAX_GEOMETRIES} geometries"
        );
        cases.check()?;
        let words = kernel.split(|c: char| !c.is_ascii_alphanumeric());
        let words = words.filter(|word| !["", "and", "of", "the", "with"].contains(word));
        let label = Vec::from_iter(words).join("-").to_lowercase();
        let name = match self.derived.iter().filter(|known| known.label == label).count() {
            0 => format!("{}-{label}", self.model),
            alike => format!("{}-{label}-{}", self.model, alike + 1),
        };
        self.derived.push(Derived { name: name.clone(), cases, label });
        Ok(name)
    }
}
