//! `key=value`: one knob or parameter, after `--set` or as a variant in an id.

use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use kernproof_reference::{Params, typed};
use serde_json::Value;

use crate::description::{Description, all_knob_sets, common_knobs, known_names};
use crate::knobs::{PARAMS, assign};
use crate::recipe::AnyRecipe;
use crate::segment::is_name_character;
use crate::{ops, released};

/// The text of `key=value`. What it means depends on the operation that it is applied to.
#[derive(Clone, Debug, PartialEq)]
pub struct Override {
    name: String,
    text: String,
}

/// An override, as the cases of one operation take it.
pub(crate) struct Assignment {
    /// A knob, or a parameter in the form `params.NAME`.
    pub key: String,
    pub value: Value,
}

impl Override {
    /// Splits `key=value`, and checks only that some operation has the key.
    pub(crate) fn split(text: &str) -> Result<Self> {
        let (name, value) =
            text.split_once('=').context("expected KEY=VALUE, such as page_size=64")?;
        let name = name.trim();
        let value = value.trim();
        let names = known_names();
        let knobs = names.knobs.iter().filter(|knob| is_scalar_knob(knob));
        let known = knobs.chain(&names.params).copied();
        if !names.params.contains(name) && !is_scalar_knob(name) {
            bail!(typed::unknown("key", name, known));
        }
        ensure!(
            value.chars().all(|c| is_name_character(c) || c == '+'),
            "`{value}` is not a plain word or number"
        );
        Ok(Self { name: name.to_owned(), text: value.to_owned() })
    }

    /// The operation's own meaning of the name comes first, so no other operation can change it.
    pub(crate) fn for_recipe(&self, recipe: &AnyRecipe) -> Assignment {
        let knob = self.name.clone();
        let param = format!("{PARAMS}{knob}");
        let is_param = if common_knobs().get(&knob).is_some() || recipe.knobs.get(&knob).is_some() {
            false
        } else if recipe.default_of(&param).is_some() {
            true
        } else {
            released::default_of(&knob).is_none() && known_names().params.contains(knob.as_str())
        };
        let key = if is_param { param } else { knob };

        // A word may look like a number, as in `lse_base=2`.
        let of_any_recipe = || ops::recipes().iter().find_map(|other| other.default_of(&key));
        let default = recipe.default_of(&key).or_else(of_any_recipe);
        let value = match serde_json::from_str(&self.text) {
            Ok(parsed) if !default.is_some_and(Value::is_string) => parsed,
            _ => Value::from(self.text.as_str()),
        };
        Assignment { key, value }
    }
}

impl Assignment {
    pub fn table(&self) -> Params {
        let mut table = Params::new();
        assign(&mut table, &self.key, Some(self.value.clone()));
        // V follows a new head size, unless it is given its own again.
        if self.key == "head_size" {
            table.insert("v_head_size".into(), Value::Null);
        }
        table
    }

    /// Whether `--set` changes the cases that have a step of this recipe.
    pub fn applies_to(&self, recipe: &AnyRecipe) -> bool {
        if let Some(name) = self.key.strip_prefix(PARAMS)
            && released::is_released_operation(recipe.name())
        {
            return recipe.param_defaults.contains_key(name);
        }
        if let ("values" | "place", Some((tensors, _))) =
            (&*self.key, self.value.as_str().and_then(|text| text.split_once('.')))
        {
            let names = [recipe.operation.input_names(), recipe.operation.output_names()].concat();
            return tensors.split('+').all(|name| names.contains(&name));
        }
        released::set_applies(recipe, &self.key, &self.value).unwrap_or_else(|| {
            let is_common = common_knobs().get(&self.key).is_some();
            recipe.default_of(&self.key).is_some() || (is_common && recipe.has_tensors())
        })
    }
}

fn is_scalar_knob(name: &str) -> bool {
    let mut knobs = all_knob_sets().filter_map(|set| set.get(name));
    !name.starts_with(PARAMS)
        && knobs.any(|knob| !knob.default.is_array() && !knob.default.is_object())
}

impl FromStr for Override {
    type Err = anyhow::Error;

    /// Refuses a value that no operation accepts.
    fn from_str(text: &str) -> Result<Self> {
        let set = Self::split(text)?;
        let check = |recipe| Description::check_segment(&set.for_recipe(recipe).table());
        if !ops::recipes().iter().any(|recipe| check(recipe).is_ok()) {
            check(&ops::recipes()[0])?;
        }
        Ok(set)
    }
}

impl std::fmt::Display for Override {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}={}", self.name, self.text)
    }
}

impl std::fmt::Display for Assignment {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let name = self.key.trim_start_matches(PARAMS);
        match self.value.as_str() {
            Some(word) => write!(f, "{name}={word}"),
            None => write!(f, "{name}={}", self.value),
        }
    }
}
