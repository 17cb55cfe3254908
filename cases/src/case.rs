//! One case, and the cases that can be made from it.

use anyhow::{Context, Result};
use kernproof_reference::{Operation, Params};

use crate::settings::Settings;
use crate::{Instance, Tag, Tier, build};

#[derive(Clone, Debug)]
pub struct Case {
    pub id: String,
    pub op: &'static str,
    pub tier: Tier,
    pub purpose: String,
    /// The suite that names it, and the line there.
    pub(crate) file: String,
    pub(crate) line: usize,
    pub(crate) settings: Settings,
    /// It is exactly what a built-in id stands for, so a golden of that id describes it.
    pub(crate) built_in: bool,
}

impl Case {
    /// Generates the inputs.
    pub fn build(&self, seed: u64) -> Result<Instance> {
        let place =
            if self.line == 0 { String::new() } else { format!("{}:{}: ", self.file, self.line) };
        build::instance(&self.id, self.op, &self.settings, seed)
            .with_context(|| format!("{place}case {}", self.id))
    }

    /// Changes with the id and with any setting.
    pub fn hash(&self) -> Result<u64> {
        Ok(xxhash_rust::xxh3::xxh3_64(&serde_json::to_vec(&(&self.id, &self.settings))?))
    }

    /// How many tokens are judged, if not all.
    pub fn judged_tokens(&self) -> Option<usize> {
        self.settings.judged_tokens
    }

    pub fn is_built_in(&self) -> bool {
        self.built_in
    }

    /// The operation of each step.
    pub fn steps(&self) -> Vec<&str> {
        self.settings.step_names(self.op)
    }

    /// The runs that `then` puts into one process, each as a case of its own.
    pub fn variants(&self) -> Vec<Self> {
        let runs = self.settings.runs().unwrap_or_else(|_| vec![self.settings.clone()]);
        runs.into_iter().map(|settings| self.changed(settings)).collect()
    }

    pub fn tags(&self) -> Vec<Tag> {
        let runs = self.variants();
        Tag::ALL
            .into_iter()
            .filter(|tag| runs.iter().any(|run| tag.lifted(run).settings != run.settings))
            .collect()
    }

    /// The same case with these parameters replaced.
    pub fn with_params(&self, params: &Params) -> Self {
        let mut settings = self.settings.clone();
        params.iter().for_each(|(name, value)| settings.set(name, value));
        settings
            .steps
            .iter_mut()
            .for_each(|step| step.params.retain(|key, _| !params.contains_key(key)));
        let later =
            settings.then.iter_mut().filter_map(|change| change.get_mut("params")?.as_object_mut());
        later.for_each(|changed| changed.retain(|key, _| !params.contains_key(key)));
        self.changed(settings)
    }

    pub(crate) fn changed(&self, settings: Settings) -> Self {
        Self { built_in: self.built_in && settings == self.settings, settings, ..self.clone() }
    }

    /// The settings and parameters as a step of `op` meets them, with defaults resolved.
    pub fn facts(&self, op: &Operation) -> Params {
        let mut facts = self.settings.facts();
        facts.insert("lossy".into(), self.tags().contains(&Tag::Lossy).into());
        facts.extend(op.defaults());
        facts.extend(self.settings.params_of(op));
        facts
    }
}
