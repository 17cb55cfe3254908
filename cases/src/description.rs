//! The table of keys that the segments of an id add up to.

use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result, bail, ensure};
use kernproof_reference::{Params, typed};
use serde_json::Value;

use crate::common::Common;
use crate::knobs::{KnobSet, PARAMS, assign};
use crate::recipe::{AnyPipeline, AnyRecipe};
use crate::segment::merge_tables;
use crate::step::Step;
use crate::{ops, released, special};

/// All that a case is, apart from its id. Only the common keys are typed here: each step's recipe
/// reads its own knobs from the table, so two operations may give one key different meanings.
#[derive(Clone, Debug)]
pub struct Description {
    table: Arc<Params>,
    common: Arc<Common>,
}

impl PartialEq for Description {
    fn eq(&self, other: &Self) -> bool {
        self.table == other.table
    }
}

impl Description {
    /// Checks the keys of a case of `op`. Those at their defaults are dropped, so that two tables that
    /// mean the same compare equal.
    pub fn new(op: &str, table: Params) -> Result<Self> {
        let parsed = Self::parse(table)?;
        let mut readers = vec![common_knobs()];
        for variant in parsed.variants()? {
            variant.check(op)?;
            readers.extend(variant.pipeline().map(|pipeline| &pipeline.knobs));
            readers.extend(variant.recipes(op).into_iter().map(|recipe| &recipe.knobs));
        }
        Ok(Self { table: without_defaults(&parsed.table, &readers)?.into(), ..parsed })
    }

    /// Reads the common keys, and checks nothing else.
    pub fn parse(table: Params) -> Result<Self> {
        let common: Common = common_knobs().read(&table)?;
        common.check()?;
        Ok(Self { table: table.into(), common: common.into() })
    }

    /// Checks what can be checked of one segment, without knowing the operation.
    pub fn check_segment(table: &Params) -> Result<()> {
        Self::parse(table.clone())?.check_names()?;
        let mut knobs = table.iter().filter(|(key, _)| common_knobs().get(key).is_none());
        knobs.try_for_each(|(key, value)| read_by_any_owner(key, value).map(drop))
    }

    pub fn table(&self) -> &Params {
        &self.table
    }

    pub fn common(&self) -> &Common {
        &self.common
    }

    /// The table with these keys replaced. Null puts a key back to its default.
    pub fn table_with(&self, changes: &[(&str, Value)]) -> Params {
        let mut table = self.table().clone();
        for (key, value) in changes {
            assign(&mut table, key, (!value.is_null()).then(|| value.clone()));
        }
        table
    }

    /// What a step of a pipeline gets: this description with some keys replaced.
    pub fn with(&self, changes: &[(&str, Value)]) -> Result<Self> {
        Self::parse(self.table_with(changes))
    }

    /// The case as it runs first, and then as each entry of `then` changes it.
    pub fn variants(&self) -> Result<Vec<Self>> {
        if self.common.then.is_empty() {
            return Ok(vec![self.clone()]);
        }
        let mut table = self.table_with(&[("then", Value::Null)]);
        let mut variants = vec![Self::parse(table.clone())?];
        for change in &self.common.then {
            ensure!(!change.contains_key("then"), "`then` cannot be nested");
            merge_tables(&mut table, change.clone());
            variants.push(Self::parse(table.clone()).context("`then`")?);
        }
        Ok(variants)
    }

    /// The pipeline that makes the steps, if one is turned on.
    pub fn pipeline(&self) -> Option<&'static AnyPipeline> {
        self.pipelines().next()
    }

    /// The recipes of the steps. A pipeline names each once.
    pub fn recipes(&self, op: &str) -> Vec<&'static AnyRecipe> {
        let names = match self.pipeline() {
            Some(pipeline) => (pipeline.operations)(&self.common),
            None if self.common.steps.is_empty() => vec![op],
            None => self.common.steps.iter().map(|step| step.op.as_str()).collect(),
        };
        names.into_iter().flat_map(ops::recipe).collect()
    }

    /// The steps, each with the keys that it really gets.
    pub fn steps(&self, op: &str) -> Result<Vec<Step>> {
        if let Some(pipeline) = self.pipeline() {
            return (pipeline.steps)(&pipeline.knobs, self);
        }
        let mut steps = self.steps_unjoined(op);
        for (step, listed) in steps.iter_mut().zip(&self.common.steps) {
            step.own_params = listed.params.clone();
        }
        Ok(steps)
    }

    /// A step for each recipe, as if it were alone in the case.
    pub fn steps_unjoined(&self, op: &str) -> Vec<Step> {
        self.recipes(op).into_iter().map(|recipe| Step::of(recipe, self)).collect()
    }

    /// The knobs and parameters that the steps read, the latter in the form `params.NAME`.
    pub fn own_keys(&self, op: &str) -> BTreeSet<String> {
        let mut keys = BTreeSet::new();
        let mut recipes = self.recipes(op);
        for recipe in &recipes {
            keys.extend(recipe.knobs.keys().map(str::to_owned));
        }
        if let Some(pipeline) = self.pipeline() {
            keys.extend(pipeline.knobs.keys().map(str::to_owned));
            recipes.extend(pipeline.reads_params_of.iter().copied().flat_map(ops::recipe));
        }
        let params = recipes.into_iter().flat_map(AnyRecipe::settable_params);
        keys.extend(params.map(|name| format!("{PARAMS}{name}")));
        keys
    }

    /// Every key that has an effect on the case or on a variant of it.
    pub fn read_keys(&self, op: &str) -> BTreeSet<String> {
        let mut keys = BTreeSet::from(["then".to_owned()]);
        if ops::recipe(op).is_ok_and(AnyRecipe::has_tensors) {
            keys.extend(common_knobs().keys().map(str::to_owned));
        }
        for variant in self.variants().unwrap_or_default() {
            keys.extend(variant.own_keys(op));
        }
        keys
    }

    fn pipelines(&self) -> impl Iterator<Item = &'static AnyPipeline> {
        let is_on = |pipeline: &&AnyPipeline| self.table.get(pipeline.switch) == Some(&true.into());
        ops::pipelines().iter().filter(is_on)
    }

    /// Checks a description that has no `then`.
    fn check(&self, op: &str) -> Result<()> {
        self.check_names()?;
        ensure!(
            self.common.decode_steps == 0 || self.common.replays == 0,
            "`decode_steps` and `replays` cannot be used together"
        );
        let mut ways = Vec::from_iter(self.pipelines().map(|pipeline| pipeline.switch));
        ways.extend((!self.common.steps.is_empty()).then_some("steps"));
        ensure!(ways.len() <= 1, "`{}` cannot be used together", ways.join("` and `"));
        let steps = self.steps_unjoined(op);
        ensure!(steps.iter().any(|step| step.recipe.name() == op), "`steps` does not include {op}");
        special::check(&self.common, ops::recipe(op)?.operation)?;
        steps.iter().try_for_each(|step| (step.recipe.check)(step))
    }

    fn check_names(&self) -> Result<()> {
        let Names { knobs, params } = known_names();
        if let Some(key) = self.table.keys().find(|key| !knobs.contains(key.as_str())) {
            bail!(typed::unknown("key", key, knobs.iter().copied()));
        }
        if let Some(name) = self.common.params.keys().find(|name| !params.contains(name.as_str())) {
            bail!(typed::unknown("parameter", name, params.iter().copied()));
        }
        Ok(())
    }
}

/// The names that some operation reads. Any case may set them.
pub struct Names {
    pub knobs: BTreeSet<&'static str>,
    pub params: BTreeSet<&'static str>,
}

pub fn known_names() -> &'static Names {
    static NAMES: LazyLock<Names> = LazyLock::new(|| {
        let mut names = Names {
            knobs: BTreeSet::new(),
            params: ops::recipes().iter().flat_map(AnyRecipe::settable_params).collect(),
        };
        for key in all_knob_sets().flat_map(KnobSet::keys) {
            match key.strip_prefix(PARAMS) {
                Some(name) => names.params.insert(name),
                None => names.knobs.insert(key),
            };
        }
        names
    });
    &NAMES
}

pub fn common_knobs() -> &'static KnobSet {
    static COMMON: LazyLock<KnobSet> = LazyLock::new(KnobSet::of::<Common>);
    &COMMON
}

pub fn all_knob_sets() -> impl Iterator<Item = &'static KnobSet> {
    let of_recipes = ops::recipes().iter().map(|recipe| &recipe.knobs);
    let of_pipelines = ops::pipelines().iter().map(|pipeline| &pipeline.knobs);
    std::iter::once(common_knobs()).chain(of_recipes).chain(of_pipelines)
}

/// Keeps a key if it differs from the default of any of its readers.
fn without_defaults(table: &Params, readers: &[&KnobSet]) -> Result<Params> {
    let mut kept = Params::new();
    for reader in readers {
        let mut values = reader.values(table)?;
        values.retain(|key, value| reader.get(key).is_some_and(|knob| knob.default != *value));
        kept.extend(values);
    }
    let is_read = |key: &str| readers.iter().any(|reader| reader.get(key).is_some());
    for (key, value) in table.iter().filter(|(key, _)| !is_read(key)) {
        let value = read_by_any_owner(key, value)?;
        if value != *released::default_of(key).unwrap_or(&Value::Null) {
            kept.insert(key.clone(), value);
        }
    }
    Ok(kept)
}

/// Checks a knob whose reader is not known. It is legal if any operation that has it accepts it.
fn read_by_any_owner(key: &str, value: &Value) -> Result<Value> {
    let table = Params::from_iter([(key.to_owned(), value.clone())]);
    let mut first_fault = None;
    for owner in all_knob_sets().filter(|set| set.get(key).is_some()) {
        match owner.values(&table) {
            Ok(mut values) => return Ok(values.remove(key).unwrap_or_default()),
            Err(fault) => first_fault = first_fault.or(Some(fault)),
        }
    }
    let known = known_names().knobs.iter().copied();
    Err(first_fault.unwrap_or_else(|| typed::unknown("key", key, known).into()))
}

#[cfg(test)]
mod tests {
    use schemars::JsonSchema;
    use serde::{Deserialize, Serialize};
    use serde_json::json;

    use super::*;

    /// The knobs of an operation that gives two of attention's keys another default and another type.
    #[derive(Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
    #[serde(default)]
    struct Other {
        head_size: usize,
        alibi: f64,
    }

    #[test]
    fn each_operation_reads_a_key_in_its_own_way() {
        let table = |value: Value| value.as_object().unwrap().clone();
        let other = KnobSet::of::<Other>();
        let attention = &ops::recipe("attention").unwrap().knobs;

        let sized = table(json!({"head_size": 128}));
        assert_eq!(without_defaults(&sized, &[attention]).unwrap(), Params::new());
        assert_eq!(without_defaults(&sized, &[attention, &other]).unwrap(), sized);

        let sloped = table(json!({"alibi": 0.5}));
        assert_eq!(other.read::<Other>(&sloped).unwrap(), Other { head_size: 0, alibi: 0.5 });
        assert!(without_defaults(&sloped, &[&other]).is_ok());
        assert!(without_defaults(&sloped, &[attention]).is_err());
    }
}
