//! Simpler relatives of a case, for finding the smallest one that still fails.

use anyhow::Result;
use kernproof_reference::Params;
use serde_json::{Value, json};

use crate::Case;
use crate::batch::Lengths;
use crate::description::Description;
use crate::knobs::{keys_of, lookup};

/// New values for some keys of a case. Null puts a key back to its default.
pub type Change = Vec<(&'static str, Value)>;

/// Sets one key if the condition holds, and else changes nothing.
pub fn set_if(condition: bool, key: &'static str, value: impl Into<Value>) -> Change {
    Vec::from_iter(condition.then(|| (key, value.into())))
}

/// Sizes below `size`, from `least` upward in halving steps.
pub fn below(size: usize, least: usize) -> impl Iterator<Item = usize> {
    let cuts = std::iter::successors(Some(size.saturating_sub(least)), |cut| Some(cut / 2));
    cuts.take_while(|cut| *cut > 0).map(move |cut| size - cut)
}

/// Makes one size smaller, if it is set. A parameter's key has the form `params.NAME`.
pub fn fewer(key: &'static str, size: impl Into<Option<usize>>, least: usize) -> Vec<Change> {
    below(size.into().unwrap_or(0), least).map(|size| vec![(key, size.into())]).collect()
}

/// Makes a number of channels a smaller power of two, from 16 on, as kernels mostly need.
pub fn narrower(key: &'static str, size: usize) -> Vec<Change> {
    let sizes = (4..usize::BITS).map(|bits| 1 << bits).take_while(|less: &usize| *less < size);
    sizes.map(|less| vec![(key, less.into())]).collect()
}

/// Makes the side of a matrix smaller. Powers of two come first, for kernels that refuse other sizes.
pub fn any_or_aligned(key: &'static str, size: usize) -> Vec<Change> {
    [narrower(key, size), fewer(key, size, 1)].concat()
}

impl Case {
    /// The same keys under the id that [`Self::to_suite`] gives them. The id seeds the values.
    pub fn renamed_for_shrinking(&self) -> Self {
        let id = format!("{}/shrunk/shrunk/shrunk", self.op);
        Self { id, line: 0, built_in: false, ..self.clone() }
    }

    /// Cases that are smaller or simpler in one respect, the largest steps first.
    pub fn simpler(&self) -> Vec<Self> {
        let description = &self.description;
        let changed = |change: Change| description.table_with(&change);
        let mut tables = self.fewer_variants();
        tables.push(self.without_unread_keys());
        tables.extend(shorter_batches(&description.common().lengths()).into_iter().map(changed));
        tables.extend(self.one_key_at_its_default());
        tables.extend(smaller_sizes(self.op, description).into_iter().map(changed));

        let mut found: Vec<Description> = Vec::new();
        for candidate in tables.into_iter().flat_map(|table| Description::new(self.op, table)) {
            if candidate != *description && !found.contains(&candidate) {
                found.push(candidate);
            }
        }
        found.into_iter().map(|description| self.with_description(description)).collect()
    }

    /// The case with only its first variants, and then each later variant alone.
    fn fewer_variants(&self) -> Vec<Params> {
        let then = &self.description.common().then;
        let first = |count: usize| self.description.table_with(&[("then", json!(then[..count]))]);
        let later = self.description.variants().unwrap_or_default().into_iter().skip(1);
        (0..then.len()).map(first).chain(later.map(|variant| variant.table().clone())).collect()
    }

    fn without_unread_keys(&self) -> Params {
        let read = self.description.read_keys(self.op);
        let keys = keys_of(self.description.table());
        let unread = keys.iter().filter(|key| !read.contains(*key));
        self.description.table_with(&Vec::from_iter(unread.map(|key| (key.as_str(), Value::Null))))
    }

    /// Each key back at its default. A size that could be shrunk again from there is left as it is, or
    /// shrinking would undo its own work and never end.
    fn one_key_at_its_default(&self) -> Vec<Params> {
        let reset = |key: String| {
            let without = self.description.with(&[(&key, Value::Null)]).ok()?;
            let mut sizes = smaller_sizes(self.op, &without).into_iter().flatten();
            let is_size = sizes.any(|(size, value)| size == key && !value.is_null());
            (!is_size).then(|| without.table().clone())
        };
        let keys = keys_of(self.description.table()).into_iter();
        keys.filter(|key| key != "batch").filter_map(reset).collect()
    }

    /// The keys that differ from their defaults, as a TOML table.
    pub fn settings_table(&self) -> Result<toml::Table> {
        let table = self.description.table();
        let keys = keys_of(table);
        // TOML has no null, and leaving such a key out means the same.
        let nulls = keys.iter().filter(|key| lookup(table, key) == Some(&Value::Null));
        let nulls = Vec::from_iter(nulls.map(|key| (key.as_str(), Value::Null)));
        Ok(toml::Table::try_from(self.description.table_with(&nulls))?)
    }

    /// A suite file that holds this case under its id, on which its values depend. `None` if
    /// that id is made of the user's segments.
    pub fn to_suite(&self) -> Result<Option<String>> {
        let listed = format!("[[cases]]\nids = [\"{}\"]\n", self.id);
        if self.id != self.renamed_for_shrinking().id {
            return Ok(self.built_in.then(|| format!("version = 1\n\n{listed}")));
        }
        let lines: String = self
            .settings_table()?
            .iter()
            .map(|(key, value)| format!("{key} = {value}\n"))
            .collect();
        Ok(Some(format!(
            "version = 1\n\n[geometry.shrunk]\n{lines}\n[shape.shrunk]\n[input.shrunk]\n\n{listed}"
        )))
    }
}

fn smaller_sizes(op: &str, description: &Description) -> Vec<Change> {
    let steps = description.steps_unjoined(op);
    steps.iter().flat_map(|step| (step.recipe.smaller)(step).unwrap_or_default()).collect()
}

/// Batches with fewer sequences, or with one shorter sequence.
fn shorter_batches(all: &[Lengths]) -> Vec<Change> {
    let mut batches: Vec<Vec<Lengths>> = Vec::new();
    if all.len() > 1 {
        let (front, back) = all.split_at(all.len() / 2);
        batches.extend([front.to_vec(), back.to_vec()]);
        batches.extend((0..all.len().min(16)).map(|at| [&all[..at], &all[at + 1..]].concat()));
    }
    for (at, &Lengths { q, k }) in all.iter().enumerate().take(4) {
        let both = below(q, 1)
            .filter(|less| q - less <= k)
            .map(|less| Lengths { q: less, k: k - (q - less) });
        let fewer_queries = below(q, 1).map(|q| Lengths { q, k });
        let fewer_keys = below(k, q.min(k)).map(|k| Lengths { q, k });
        let replaced = |one: Lengths| [&all[..at], &[one], &all[at + 1..]].concat();
        batches.extend(both.chain(fewer_queries).chain(fewer_keys).map(replaced));
    }
    batches.retain(|batch| batch.iter().any(|lengths| lengths.q > 0));
    batches.into_iter().map(|batch| vec![("batch", json!(batch))]).collect()
}

#[cfg(test)]
mod tests {
    use kernproof_reference::GUARD_BYTES;

    use crate::step::Step;
    use crate::{Case, Catalog, Tier, ops};

    /// Shrinks as if the kernel failed on every legal case.
    fn smallest(mut case: Case) -> Case {
        for _ in 0..200 {
            match case.simpler().into_iter().find(|simpler| simpler.build(0).is_ok()) {
                Some(simpler) => case = simpler,
                None => return case,
            }
        }
        panic!("shrinking {} does not end: {:?}", case.id, case.description.table());
    }

    #[test]
    fn every_operation_shrinks_to_a_few_small_tensors() {
        let catalog = Catalog::load(&[]).unwrap();
        for recipe in ops::recipes().iter().filter(|recipe| recipe.has_tensors()) {
            let mut cases = catalog.select(&[recipe.name().into()], Tier::Smoke).unwrap();
            cases.retain(|case| case.steps().len() == 1);
            cases.sort_by_key(Case::cost);
            for case in [&cases[0], &cases[cases.len() / 2]] {
                let step = Step::of(recipe, &case.description);
                for (key, _) in (recipe.smaller)(&step).unwrap().into_iter().flatten() {
                    assert!(recipe.default_of(key).is_some(), "{} has no `{key}`", recipe.name());
                }
                let shrunk = smallest(case.renamed_for_shrinking());
                let memory = shrunk.build(0).unwrap().memory;
                let bytes = memory.resident_bytes() - 2 * GUARD_BYTES * memory.buffers().len();
                // `cast` has no sizes: its input is every code of a format.
                let has_sizes = !case.description.common().batch.is_empty();
                let keys = shrunk.description.table();
                assert!(bytes <= 8192 || !has_sizes, "{}: {bytes} bytes with {keys:?}", case.id);
            }
        }
    }
}
