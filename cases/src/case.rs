//! One case, and the cases that can be made from it.

use anyhow::{Context, Result};
use kernproof_reference::{Operation, Params, Scope};
use serde_json::Value;

use crate::batch::Lengths;
use crate::common::{Common, Design};
use crate::description::Description;
use crate::footprint::Demand;
use crate::knobs::{PARAMS, assign};
use crate::step::Step;
use crate::{Instance, Tag, Tier, instance, released};

#[derive(Clone, Debug)]
pub struct Case {
    pub id: String,
    pub op: &'static str,
    pub tier: Tier,
    pub purpose: String,
    /// It comes from the sweep, and no suite lists it.
    pub is_swept: bool,
    /// The suite that lists it.
    pub(crate) file: String,
    /// The line of that suite, or 0 if no suite lists it.
    pub(crate) line: usize,
    pub(crate) description: Description,
    /// It is exactly what a built-in id stands for, so a golden of that id describes it.
    pub(crate) built_in: bool,
}

impl Case {
    /// Generates the inputs. A case that is too large to hold, or for the reference to judge, is
    /// refused before anything is built.
    pub fn build(&self, seed: u64) -> Result<Instance> {
        self.build_within(seed, Demand::check_all)
    }

    /// Generates the inputs for a caller that will not ask the reference, whose limits do not apply.
    pub fn build_unjudged(&self, seed: u64) -> Result<Instance> {
        self.build_within(seed, Demand::check_memory)
    }

    fn build_within(&self, seed: u64, check: fn(&Demand) -> Result<()>) -> Result<Instance> {
        let build = || {
            // `with_params` may have made the description illegal.
            let description = Description::new(self.op, self.description.table().clone())?;
            check(&Demand::of(self.op, &description)?)?;
            instance::build(&self.id, self.op, &description, seed)
        };
        build().with_context(|| format!("{}case {}", self.place(), self.id))
    }

    /// `file:line: ` if a suite lists the case.
    pub(crate) fn place(&self) -> String {
        if self.line == 0 { String::new() } else { format!("{}:{}: ", self.file, self.line) }
    }

    /// A hash that changes with the id and with any key.
    pub fn hash(&self) -> Result<u64> {
        released::hash(&self.id, self.op, &self.description)
    }

    /// How many tokens are judged, if not all.
    pub fn judged_tokens(&self) -> Option<usize> {
        self.description.common().judged_tokens
    }

    /// What the reference is asked for on this case, before a kernel's precision is added.
    pub fn scope(&self) -> Scope {
        let mut scope = Scope::default();
        scope.max_tokens = self.judged_tokens();
        scope.is_tight = self.is_tight();
        scope
    }

    /// Only a single call is tight: a later one works on what the kernel returned, or on other lengths.
    fn is_tight(&self) -> bool {
        let Common { design, values, then, decode_steps, replays, .. } = self.description.common();
        let is_one_call = then.is_empty() && decode_steps + replays == 0;
        if *design != Design::Tight || values.is_some() || !is_one_call {
            return false;
        }
        let [step] = &self.real_steps()[..] else { return false };
        let allows_it = (step.recipe.can_be_tight)(step).unwrap_or(false);
        allows_it && step.own_params.is_empty() && !self.has_tag(Tag::Lossy)
    }

    pub fn is_built_in(&self) -> bool {
        self.built_in
    }

    /// The operation of each step.
    pub fn steps(&self) -> Vec<&str> {
        self.description.recipes(self.op).into_iter().map(|recipe| recipe.name()).collect()
    }

    /// The variants that `then` puts into one process, each as a case of its own.
    pub fn variants(&self) -> Vec<Self> {
        match self.description.variants() {
            Ok(variants) if variants.len() > 1 => {
                variants.iter().map(|variant| self.with_table(variant.table().clone())).collect()
            }
            _ => vec![self.clone()],
        }
    }

    /// The same case with only its first request, if it has several. The tokens of a lone prefill
    /// count as requests, since that is the shape of the operations that take token by token.
    pub fn first_request_alone(&self) -> Option<Self> {
        let common = self.description.common();
        let first = match common.lengths()[..] {
            [Lengths { q, k }] if q == k && q > 1 => Lengths { q: 1, k: 1 },
            [first, _, ..] => first,
            _ => return None,
        };
        let batch = serde_json::to_value([first]).ok()?;
        Some(self.with_table(self.description.table_with(&[("batch", batch)])))
    }

    /// The same case with these parameters replaced, in every step and variant.
    pub fn with_params(&self, params: &Params) -> Self {
        let recipes = self.description.recipes(self.op);
        let mut table = self.description.table().clone();
        for (name, value) in params {
            let knob = recipes.iter().find_map(|recipe| recipe.knob_for(name));
            match knob {
                // Null leaves a size to the case.
                Some(_) if value.is_null() => {}
                Some(knob) => assign(&mut table, knob, Some(value.clone())),
                None => assign(&mut table, &format!("{PARAMS}{name}"), Some(value.clone())),
            }
        }
        for list in ["steps", "then"] {
            let entries = table.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten();
            for own in entries.filter_map(|entry| entry.get_mut("params")?.as_object_mut()) {
                own.retain(|name, _| !params.contains_key(name));
            }
        }
        self.with_table(table)
    }

    /// The same id with other keys. If they are illegal, `build` says why.
    pub(crate) fn with_table(&self, table: Params) -> Self {
        if table == *self.description.table() {
            return self.clone();
        }
        let checked = Description::new(self.op, table.clone());
        let description = checked.or_else(|_| Description::parse(table));
        self.with_description(description.expect("the common keys stay legal"))
    }

    pub(crate) fn with_description(&self, description: Description) -> Self {
        let built_in = self.built_in && description == self.description;
        Self { built_in, description, ..self.clone() }
    }

    /// For each step, its operation and all that an adapter's `supports` may name, as that step really
    /// gets it. A pipeline may call one operation twice, with other parameters.
    pub fn step_facts(&self) -> Vec<(&'static str, Params)> {
        self.real_steps().iter().map(|step| (step.recipe.name(), self.facts_of(step))).collect()
    }

    /// The keys and parameters as the first step of `op` meets them, with defaults resolved. What
    /// `steps` sets for that step alone is left out.
    pub fn facts(&self, op: &Operation) -> Params {
        let first = self.real_steps().into_iter().find(|step| step.recipe.name() == op.name());
        let description = first.map_or_else(|| self.description.clone(), |step| step.description);
        Step::new(op.name(), &description).map(|step| self.facts_of(&step)).unwrap_or_default()
    }

    /// A pipeline that cannot be made still names its steps. Building it reports the fault.
    fn real_steps(&self) -> Vec<Step> {
        self.description.steps(self.op).unwrap_or_else(|_| self.description.steps_unjoined(self.op))
    }

    fn facts_of(&self, step: &Step) -> Params {
        let mut facts = step.facts();
        facts.insert("lossy".into(), self.has_tag(Tag::Lossy).into());
        facts
    }
}
