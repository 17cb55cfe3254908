//! Picks cases from the catalog, and derives them again with other keys.

use std::collections::{BTreeSet, HashSet};

use anyhow::{Context, Result, bail};
use kernproof_reference::typed;

use crate::catalog::THEN;
use crate::filter::Filter;
use crate::segment::hides;
use crate::{Case, Catalog, Override, Tier, Workload, ops, pattern};

impl Catalog {
    /// The cases of a tier that match any filter. A filter that matches none is an error.
    /// A whole id selects its case whatever the tier, and even if no suite lists it.
    /// Keys that no step reads are named in a warning on stderr.
    pub fn select(&self, filters: &[String], tier: Tier) -> Result<Vec<Case>> {
        let mut chosen: Vec<bool> =
            self.cases.iter().map(|case| filters.is_empty() && case.tier <= tier).collect();
        let mut unlisted: Vec<Case> = Vec::new();
        for text in filters {
            let filter = Filter::new(text)?;
            let matching =
                self.cases.iter().zip(&mut chosen).filter(|(case, _)| filter.matches(&case.id));
            let (inside, outside): (Vec<_>, Vec<_>) =
                matching.partition(|(case, _)| case.tier <= tier || case.id == *text);
            if inside.is_empty() && unlisted.iter().all(|case| case.id != *text) {
                if let Some(higher) = outside.iter().map(|(case, _)| case.tier).min() {
                    bail!("`{text}` matches no case in {tier}; try --tier {higher}");
                }
                unlisted.push(self.unlisted(text).map_err(|cause| self.no_match(text, cause))?);
            }
            inside.into_iter().for_each(|(_, chosen)| *chosen = true);
        }
        let listed = self.cases.iter().zip(chosen).filter(|(_, chosen)| *chosen);
        let cases = Vec::from_iter(listed.map(|(case, _)| case.clone()).chain(unlisted));
        self.warn_of_unread_keys(&cases);
        Ok(cases)
    }

    /// The ids of the cases in every tier.
    pub fn ids(&self) -> impl Iterator<Item = &str> {
        self.cases.iter().map(|case| case.id.as_str())
    }

    /// The workloads that match any filter; all of them if there is none.
    pub fn workloads(&self, filters: &[String]) -> Result<Vec<&Workload>> {
        let ids = || self.workloads.iter().map(|workload| workload.id.as_str());
        let mut parsed = Vec::new();
        for text in filters {
            let filter = Filter::new(text)?;
            if !ids().any(|id| filter.matches(id)) {
                bail!(typed::unknown("workload", text, ids()));
            }
            parsed.push(filter);
        }
        let wanted = |workload: &&Workload| {
            parsed.is_empty() || parsed.iter().any(|f| f.matches(&workload.id))
        };
        Ok(self.workloads.iter().filter(wanted).collect())
    }

    /// The cases with these keys replaced, under ids that say so. Cases that become equal count once.
    /// An override that has no effect on any of them is named in a warning on stderr.
    pub fn derive(&self, cases: Vec<Case>, overrides: &[Override]) -> Result<Vec<Case>> {
        if overrides.is_empty() {
            return Ok(cases);
        }
        let mut derived = Vec::new();
        let mut seen = HashSet::new();
        for case in cases {
            let id = overrides
                .iter()
                .try_fold(case.id.clone(), |id, set| self.id_with(&case, id, set))?;
            if seen.insert(id.clone()) {
                let made = self.case(&case.file, &id).with_context(|| format!("case {id}"))?;
                derived.push(Case {
                    tier: case.tier,
                    purpose: case.purpose,
                    line: case.line,
                    ..made
                });
            }
        }
        self.warn_of_idle_overrides(&derived, overrides);
        Ok(derived)
    }

    /// Each variant in the id, and the case that is left without it, where that is one.
    pub fn without_each_variant(&self, case: &Case) -> Vec<(String, Case)> {
        let names = Vec::from_iter(case.id.split('/'));
        let without = |at: usize| {
            let id = [&names[..at], &names[at + 1..]].concat().join("/");
            Some((names[at].to_owned(), self.case(&case.file, &id).ok()?))
        };
        (3..names.len() - 1).filter(|at| names[*at] != THEN).filter_map(without).collect()
    }

    /// The case of an id, whether or not a suite lists it.
    pub fn unlisted(&self, id: &str) -> Result<Case> {
        self.case("the command line", id)
    }

    /// The id that has this override among its variants.
    fn id_with(&self, case: &Case, id: String, set: &Override) -> Result<String> {
        let recipe = ops::recipe(case.op)?;
        let set = set.for_recipe(recipe);
        if !case.description.recipes(case.op).iter().any(|recipe| set.applies_to(recipe)) {
            return Ok(id);
        }
        // A variant that means just this is preferred to `key=value`.
        let table = set.table();
        let variant = |name: &str| {
            self.segment(recipe, &case.file, "variant", name).map(|found| found.table).ok()
        };
        let variants = self.segments.iter().filter(|segment| segment.kind == "variant");
        let mut names = variants
            .map(|segment| pattern::example(&segment.name, set.value.as_u64().unwrap_or(1)));
        let name =
            names.find(|name| variant(name).as_ref() == Some(&table)).unwrap_or(set.to_string());

        // The new variant takes the place of the last one that it makes void.
        let mut names: Vec<&str> = id.split('/').collect();
        let before_input = names.iter().position(|name| *name == THEN).unwrap_or(names.len() - 1);
        let is_void = |name: &str| variant(name).is_some_and(|earlier| hides(&table, &earlier));
        let voided: Vec<usize> = (3..before_input).filter(|at| is_void(names[*at])).collect();
        let without_void = |at: &usize| !voided.contains(at);

        let join = |names: &[&str]| {
            (0..names.len()).filter(without_void).map(|at| names[at]).collect::<Vec<_>>().join("/")
        };
        names.insert(before_input, &name);
        let appended = join(&names);
        // A case may be illegal until a later override is applied, so only the last one is checked.
        let describe = |id: &str| Some(self.case(&case.file, id).ok()?.description);
        let meaning = describe(&appended);
        let means_the_same = |id: &str| meaning.is_some() && describe(id) == meaning;
        let Some(&place) = voided.last() else {
            return Ok(if means_the_same(&id) { id } else { appended });
        };
        let moved = names.remove(before_input);
        names.insert(place + 1, moved);
        let in_place = join(&names);
        Ok(if means_the_same(&in_place) { in_place } else { appended })
    }

    fn no_match(&self, filter: &str, as_an_id: anyhow::Error) -> anyhow::Error {
        let trimmed = filter.trim_end_matches('/');
        let depth = trimmed.split('/').count();
        let prefixes =
            self.cases.iter().map(|case| match case.id.match_indices('/').nth(depth - 1) {
                Some((end, _)) => &case.id[..end],
                None => &case.id,
            });
        let inner = Filter::new(&format!("*/{trimmed}/*"))
            .is_ok_and(|inner| self.cases.iter().any(|case| inner.matches(&case.id)));
        let hint = match typed::nearest(trimmed, prefixes.collect::<BTreeSet<_>>()) {
            _ if inner => format!("did you mean '*/{trimmed}/*'?"),
            _ if depth >= 4 && !filter.contains(['*', '?', '{', '[']) => {
                format!("as an id: {as_an_id:#}")
            }
            Some(near) => format!("did you mean `{near}`?"),
            None => "`kernproof list` shows the ids".to_owned(),
        };
        anyhow::anyhow!("`{filter}` matches no case; {hint}")
    }
}
