//! Picks cases from the catalog, and derives them again with other keys.

use std::collections::{BTreeSet, HashSet};

use anyhow::{Context, Result, bail};
use kernproof_reference::typed;
use rayon::prelude::*;

use crate::catalog::THEN;
use crate::filter::Filter;
use crate::segment::hides;
use crate::{Case, Catalog, Override, Space, Tier, ops, pattern};

/// Swept ids are looked up as this suite's are, so they never see a user's segments.
const COMMON_SUITE: &str = "common.toml";
const SWEEP_PURPOSE: &str = "A fault that needs a feature, a size and a value at once.";

impl Catalog {
    /// The cases of a tier that match any filter. A filter that matches none is an error.
    /// A whole id selects its case whatever the tier, and even if no suite lists it.
    /// Keys that no step reads are named in a warning on stderr.
    /// The sweep is not among them, since its cases depend on the kernel.
    pub fn select(&self, filters: &[String], tier: Tier) -> Result<Vec<Case>> {
        self.select_beside(filters, tier, |_| Ok(false))
    }

    /// The same, for a caller that adds the sweep: a filter may then match no listed case.
    pub fn select_beside_sweep(&self, filters: &[String], tier: Tier) -> Result<Vec<Case>> {
        self.select_beside(filters, tier, |text| self.sweep_matches(text))
    }

    /// Whether a filter that is no whole id matches a case of the sweep.
    pub fn sweep_matches(&self, text: &str) -> Result<bool> {
        let filter = [Filter::new(text)?];
        let matches = |space: &Space| !space.sweep_within(&filter).is_empty();
        Ok(self.spaces(&[text.to_owned()])?.par_iter().any(matches))
    }

    /// The spaces whose sweep these filters may match. A model's cases have no sweep, and a whole id
    /// stands for itself alone.
    pub fn spaces(&self, filters: &[String]) -> Result<Vec<Space>> {
        let partial = Vec::from_iter(filters.iter().filter(|text| self.unlisted(text).is_err()));
        if self.model_file.is_some() || (partial.is_empty() && !filters.is_empty()) {
            return Ok(Vec::new());
        }
        let may_match = |op: &str| partial.iter().any(|text| Filter::may_start_with(text, op));
        let mut spaces = Space::all()?;
        spaces.retain(|space| filters.is_empty() || may_match(space.op));
        Ok(spaces)
    }

    /// The case of an id that a space has made.
    pub fn swept(&self, id: &str) -> Result<Case> {
        let case = self.case(COMMON_SUITE, id)?;
        Ok(Case { tier: Tier::Full, purpose: SWEEP_PURPOSE.to_owned(), is_swept: true, ..case })
    }

    /// Every `step`th case of the sweep, as a kernel that serves everything gets it.
    pub fn sample_of_sweep(&self, filters: &[String], step: usize) -> Result<Vec<Case>> {
        let parsed = filters.iter().map(|text| Filter::new(text)).collect::<Result<Vec<_>>>()?;
        let listed = HashSet::<_>::from_iter(self.ids());
        let is_wanted = |id: &String| {
            !listed.contains(&**id) && (parsed.is_empty() || parsed.iter().any(|f| f.matches(id)))
        };
        let sample = |space: &Space| {
            Vec::from_iter(space.sweep().into_iter().filter(is_wanted).step_by(step))
        };
        let mut ids: Vec<String> = self.spaces(filters)?.par_iter().flat_map_iter(sample).collect();
        let mut seen = HashSet::new();
        ids.retain(|id| seen.insert(id.clone()));
        ids.par_iter().map(|id| self.swept(id).with_context(|| format!("case {id}"))).collect()
    }

    fn select_beside(
        &self,
        filters: &[String],
        tier: Tier,
        is_in_sweep: impl Fn(&str) -> Result<bool>,
    ) -> Result<Vec<Case>> {
        let mut chosen: Vec<bool> =
            self.listings.iter().map(|case| filters.is_empty() && case.tier <= tier).collect();
        let mut unlisted: Vec<Case> = Vec::new();
        for text in filters {
            let filter = Filter::new(text)?;
            let matching =
                self.listings.iter().zip(&mut chosen).filter(|(case, _)| filter.matches(&case.id));
            let (inside, outside): (Vec<_>, Vec<_>) =
                matching.partition(|(case, _)| case.tier <= tier || case.id == *text);
            if inside.is_empty() && unlisted.iter().all(|case| case.id != *text) {
                let is_swept = is_in_sweep(text)?;
                let higher = outside.iter().map(|(case, _)| case.tier);
                match higher.chain(is_swept.then_some(Tier::Full)).min() {
                    Some(higher) if higher <= tier => {}
                    Some(higher) => {
                        bail!("`{text}` matches no case in {tier}; try --tier {higher}")
                    }
                    None => unlisted
                        .push(self.unlisted(text).map_err(|cause| self.no_match(text, cause))?),
                }
            }
            inside.into_iter().for_each(|(_, chosen)| *chosen = true);
        }
        let listed = self.listings.iter().zip(chosen).filter(|(_, chosen)| *chosen);
        let listed = Vec::from_iter(listed.map(|(listing, _)| listing));
        let listed = listed.into_par_iter().map(|listing| self.listed(listing));
        let cases = [listed.collect::<Result<Vec<_>>>()?, unlisted].concat();
        self.warn_of_unread_keys(&cases);
        Ok(cases)
    }

    /// The ids of the cases in every tier.
    pub fn ids(&self) -> impl Iterator<Item = &str> {
        self.listings.iter().map(|case| case.id.as_str())
    }

    /// The workloads that match any filter; all of them if there is none.
    /// The cases with these keys replaced, under ids that say so. Cases that become equal count once.
    /// An override that has no effect on any of them is named in a warning on stderr.
    pub fn derive(&self, cases: Vec<Case>, overrides: &[Override]) -> Result<Vec<Case>> {
        if overrides.is_empty() {
            return Ok(cases);
        }
        let mut derived = Vec::new();
        let mut seen = HashSet::new();
        for case in cases {
            let case = self.with_overrides(case, overrides)?;
            if seen.insert(case.id.clone()) {
                derived.push(case);
            }
        }
        self.warn_of_idle_overrides(&derived, overrides);
        Ok(derived)
    }

    /// One case with these keys replaced, under an id that says so.
    pub fn with_overrides(&self, case: Case, overrides: &[Override]) -> Result<Case> {
        let id =
            overrides.iter().try_fold(case.id.clone(), |id, set| self.id_with(&case, id, set))?;
        if id == case.id {
            return Ok(case);
        }
        let made = self.case(&case.file, &id).with_context(|| format!("case {id}"))?;
        let Case { tier, purpose, line, is_swept, .. } = case;
        Ok(Case { tier, purpose, line, is_swept, ..made })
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
            self.listings.iter().map(|case| match case.id.match_indices('/').nth(depth - 1) {
                Some((end, _)) => &case.id[..end],
                None => &case.id,
            });
        let inner = Filter::new(&format!("*/{trimmed}/*"))
            .is_ok_and(|inner| self.listings.iter().any(|case| inner.matches(&case.id)));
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
