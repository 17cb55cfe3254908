//! One operation in a case, with the keys that it gets.

use anyhow::{Context, Result};
use kernproof_reference::{Params, typed};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::common::Common;
use crate::description::{Description, common_knobs};
use crate::knobs::Knobs;
use crate::recipe::{AnyRecipe, Link};
use crate::{ops, released};

#[derive(Clone)]
pub struct Step {
    pub recipe: &'static AnyRecipe,
    pub description: Description,
    /// Parameters for the call alone. The inputs are built as if they were not there.
    pub own_params: Params,
}

impl Step {
    pub fn new(op: &str, description: &Description) -> Result<Self> {
        Ok(Self::of(ops::recipe(op)?, description))
    }

    pub fn of(recipe: &'static AnyRecipe, description: &Description) -> Self {
        Self { recipe, description: description.clone(), own_params: Params::new() }
    }

    pub fn common(&self) -> &Common {
        self.description.common()
    }

    /// The knobs of the step's recipe.
    pub fn knobs<K: Knobs>(&self) -> Result<K> {
        self.recipe.knobs.read(self.description.table())
    }

    /// The operation's parameters as the case sets them, in the operation's own type.
    pub fn params<T: DeserializeOwned>(&self) -> Result<T> {
        typed::decode(self.case_params()).context("parameters")
    }

    /// The parameters that the call gets, without the defaults.
    pub fn call_params(&self) -> Params {
        let mut params = self.case_params();
        params.extend(self.own_params.clone());
        params
    }

    /// Every key and parameter that an adapter's `supports` may name, with its value in this step.
    pub fn facts(&self) -> Params {
        let table = self.description.table();
        let mut facts = common_knobs().values(table).unwrap_or_default();
        facts.extend(self.recipe.knobs.values(table).unwrap_or_default());
        released::complete_facts(&mut facts, table);
        // A kernel that declares packed tensors or small pools is not to be sent a moved tensor either.
        if let Some(place) = &self.common().place {
            facts["strides"] = "mixed".into();
            if place.kind.is_far() {
                facts["pool_elements_log2"] = 31.into();
            }
        }
        facts.retain(|_, value| !value.is_array() && !value.is_object());
        facts.extend(self.recipe.param_defaults.clone());
        facts.extend(self.call_params());
        facts
    }

    fn case_params(&self) -> Params {
        let mut params = self.common().params.clone();
        params.retain(|name, _| self.recipe.param_defaults.contains_key(name));
        for link in self.recipe.links {
            let (param, knob) = match *link {
                Link::Default { param, .. } if params.contains_key(param) => continue,
                Link::Size { param, knob } | Link::Default { param, knob } => (param, knob),
            };
            if let Some(value) = self.value_of(knob).filter(|value| !value.is_null()) {
                params.insert(param.to_owned(), value.clone());
            }
        }
        params
    }

    fn value_of(&self, knob: &str) -> Option<&Value> {
        let default = || self.recipe.knobs.get(knob).or_else(|| common_knobs().get(knob));
        self.description.table().get(knob).or_else(|| Some(&default()?.default))
    }
}
