//! All known cases: those of the built-in suites, and the user's.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, bail, ensure};
use include_dir::{Dir, include_dir};
use kernproof_reference::{Params, typed};

use crate::description::Description;
use crate::recipe::AnyRecipe;
use crate::segment::{Segment, merge_tables};
use crate::suite::{Group, Source, Suite};
use crate::workload::Workloads;
use crate::{Case, KernelList, Model, Override, Tier, ops, pattern, released};

static SUITES: Dir = include_dir!("$CARGO_MANIFEST_DIR/suites");

/// In an id, the segments after this word make one more variant of the case.
pub(crate) const THEN: &str = "then";

#[derive(Default)]
pub struct Catalog {
    pub(crate) segments: Vec<Segment>,
    pub(crate) listings: Vec<Listing>,
    pub(crate) workloads: Vec<Workloads>,
    /// The name of the suite that was derived from a model's config.
    pub(crate) model_file: Option<String>,
    /// The kernels of that model.
    pub kernels: Option<KernelList>,
    /// What has been warned of, so that each warning is given once.
    pub(crate) warned: Mutex<HashSet<String>>,
}

/// An id in a suite. Its case is made only when it is chosen, since most commands need few.
pub(crate) struct Listing {
    pub id: String,
    pub tier: Tier,
    purpose: String,
    pub file: String,
    line: usize,
}

/// One segment of an id, looked up.
pub(crate) struct Resolved {
    /// Its place among the catalog's segments. `key=value` has none.
    pub segment: Option<usize>,
    pub table: Params,
}

impl Catalog {
    /// The built-in suites, plus the given files and the `.toml` files of the given folders.
    pub fn load(extra: &[PathBuf]) -> Result<Self> {
        Self::load_with(extra, None)
    }

    /// With a model, its cases take the place of the built-in ones.
    pub fn load_with(extra: &[PathBuf], model: Option<&Model>) -> Result<Self> {
        let built_in = parse_all(built_in_sources())?;
        let mut sources = Vec::from_iter(model.map(Model::suite).transpose()?);
        let model_file = sources.first().map(|source| source.name.clone());
        for path in extra {
            for file in suite_files(path)? {
                sources.push(Source::read(&file)?);
            }
        }
        let added = parse_all(sources)?;
        check_added(&added)?;

        let kernels = model.map(|model| model.kernels.clone());
        let mut catalog = Self { model_file, kernels, ..Self::default() };
        for (source, suite) in built_in.iter().chain(&added) {
            catalog.add_segments(source, suite)?;
        }
        if model.is_none() {
            catalog.add_cases(&built_in)?;
            let positions = released::positions();
            let position = |one: &Listing| positions.get(one.id.as_str()).copied();
            catalog.listings.sort_by_cached_key(|one| position(one).unwrap_or(usize::MAX));
        }
        catalog.add_cases(&added)?;
        Ok(catalog)
    }

    fn add_segments(&mut self, source: &Source, suite: &Suite) -> Result<()> {
        let Suite { geometry, shape, variant, input, .. } = suite;
        let kinds =
            [("geometry", geometry), ("shape", shape), ("variant", variant), ("input", input)];
        for (kind, segments) in kinds {
            for (name, table) in segments {
                let place = || format!("{}: [{kind}.{name}]", source.place(name.span().start));
                let segment = Segment::new(kind, name.get_ref(), &source.name, table);
                self.segments.push(segment.with_context(place)?);
            }
        }
        Ok(())
    }

    fn add_cases(&mut self, suites: &[(Source, Suite)]) -> Result<()> {
        let mut positions: HashMap<String, usize> =
            self.ids().map(str::to_owned).zip(0..).collect();
        for (source, suite) in suites {
            for listing in listings(source, suite)? {
                let at = *positions.entry(listing.id.clone()).or_insert(self.listings.len());
                let differs = !is_built_in(&listing.file) && self.check_listing(&listing, at)?;
                match self.listings.get_mut(at) {
                    None => self.listings.push(listing),
                    Some(known) if listing.tier < known.tier || differs => *known = listing,
                    Some(_) => {}
                }
            }
            for bench in &suite.bench {
                let workloads = Workloads::new(bench, |id| self.case(&source.name, id));
                let place = || source.place(bench.case.span().start);
                self.workloads.push(workloads.with_context(place)?);
            }
        }
        Ok(())
    }

    /// Checks a case of the user's, and returns whether it differs from the one that is listed `at`.
    fn check_listing(&self, listing: &Listing, at: usize) -> Result<bool> {
        let case = self.listed(listing)?;
        let Some(known) = self.listings.get(at) else { return Ok(false) };
        let differs = case.description != self.listed(known)?.description;
        if differs && is_built_in(&known.file) {
            let Case { file, id, .. } = &case;
            let text = format!(
                "{file}: its case {id} differs from the built-in case with that id, and \
                 takes its place; give its segments names of their own to run both"
            );
            self.warn_once(id, &text);
        }
        Ok(differs)
    }

    pub(crate) fn listed(&self, listing: &Listing) -> Result<Case> {
        let Listing { id, tier, purpose, file, line } = listing;
        let case = self.case(file, id).with_context(|| format!("{file}:{line}: case {id}"))?;
        Ok(Case { tier: *tier, purpose: purpose.clone(), line: *line, ..case })
    }

    /// The case that an id stands for when `file` names it.
    pub(crate) fn case(&self, file: &str, id: &str) -> Result<Case> {
        let (recipe, variants) = self.resolve(file, id)?;
        let mut segments = variants.iter().flatten().filter_map(|resolved| resolved.segment);
        let built_in = segments.all(|at| is_built_in(&self.segments[at].file));
        let merged = |segments: Vec<Resolved>| {
            let mut table = Params::new();
            segments.into_iter().for_each(|resolved| merge_tables(&mut table, resolved.table));
            table
        };
        let mut tables = Vec::from_iter(variants.into_iter().map(merged));
        let mut table = tables.remove(0);
        if !tables.is_empty() {
            table.insert(THEN.to_owned(), tables.into());
        }
        Ok(Case {
            id: id.to_owned(),
            op: recipe.name(),
            tier: Tier::Stress,
            purpose: String::new(),
            is_swept: false,
            file: file.to_owned(),
            line: 0,
            description: Description::new(recipe.name(), table)?,
            built_in,
        })
    }

    /// An id's recipe, and the segments of its first variant and of each one that `then` adds.
    pub(crate) fn resolve(
        &self,
        file: &str,
        id: &str,
    ) -> Result<(&'static AnyRecipe, Vec<Vec<Resolved>>)> {
        let names: Vec<&str> = id.split('/').collect();
        let [op, geometry, shape, middle @ .., input] = &names[..] else {
            bail!("an id has the form operation/geometry/shape/variant.../input");
        };
        let recipe = ops::recipe(op)?;
        let mut variants = Vec::new();
        for names in middle.split(|name| *name == THEN) {
            let mut named = Vec::from_iter(names.iter().map(|name| ("variant", name)));
            if variants.is_empty() {
                named.splice(..0, [("geometry", geometry), ("shape", shape)]);
                named.push(("input", input));
            }
            let segments =
                named.into_iter().map(|(kind, name)| self.segment(recipe, file, kind, name));
            variants.push(segments.collect::<Result<_>>()?);
        }
        Ok((recipe, variants))
    }

    /// Looks a segment up. An id's own file is searched first, then the user's other files, so that a
    /// suite keeps its meaning when a release takes one of its names. Built-in ids never see the
    /// user's segments.
    pub(crate) fn segment(
        &self,
        recipe: &AnyRecipe,
        file: &str,
        kind: &str,
        name: &str,
    ) -> Result<Resolved> {
        if kind == "variant" && name.contains('=') {
            let table = Override::split(name)?.for_recipe(recipe).table();
            return Ok(Resolved { segment: None, table });
        }
        let of_kind =
            || self.segments.iter().enumerate().filter(|(_, segment)| segment.kind == kind);
        let is_users = !is_built_in(file);
        let rank = |segment: &Segment| match is_built_in(&segment.file) {
            _ if segment.file == file => 0,
            false if is_users => 1,
            _ => 2,
        };
        let matching = of_kind().filter_map(|(at, segment)| Some((at, segment.named(name)?)));
        match matching.min_by_key(|(at, _)| rank(&self.segments[*at])) {
            Some((at, table)) => Ok(Resolved { segment: Some(at), table }),
            None => bail!(typed::unknown(kind, name, of_kind().map(|(_, it)| it.name.as_str()))),
        }
    }
}

/// The ids of one suite. One that it lists again is left out, unless its tier is then lower.
fn listings(source: &Source, suite: &Suite) -> Result<Vec<Listing>> {
    let mut listings = Vec::new();
    let mut tiers: HashMap<String, Tier> = HashMap::new();
    for Group { tier, purpose, ids } in &suite.cases {
        for ids in ids {
            let line = source.line(ids.span().start);
            let place = || format!("{}:{line}", source.name);
            for id in pattern::expand(ids.get_ref()).with_context(place)? {
                if tiers.get(&id).is_some_and(|earlier| earlier <= tier) {
                    continue;
                }
                tiers.insert(id.clone(), *tier);
                let (purpose, file) = (purpose.clone(), source.name.clone());
                listings.push(Listing { id, tier: *tier, purpose, file, line });
            }
        }
    }
    Ok(listings)
}

pub(crate) fn is_built_in(file: &str) -> bool {
    SUITES.get_file(file).is_some()
}

/// One suite for each family, and then the generated ones in the subfolders.
pub(crate) fn built_in_sources() -> Vec<Source> {
    let sources_in = |folder: &Dir| {
        let source = |file: &include_dir::File| Source {
            name: file.path().display().to_string(),
            text: String::from_utf8_lossy(file.contents()).into_owned(),
        };
        let mut sources = Vec::from_iter(folder.files().map(source));
        sources.sort_by(|a, b| a.name.cmp(&b.name));
        sources
    };
    std::iter::once(&SUITES).chain(SUITES.dirs()).flat_map(sources_in).collect()
}

fn parse_all(sources: Vec<Source>) -> Result<Vec<(Source, Suite)>> {
    sources.into_iter().map(|source| source.parse().map(|suite| (source, suite))).collect()
}

/// Checks the user's suites as a whole, before any id is looked up.
fn check_added(suites: &[(Source, Suite)]) -> Result<()> {
    let limit = pattern::MAX_CASES;
    let mut distinct = HashSet::new();
    for (source, suite) in suites {
        ensure!(suite.space.is_empty(), "{}: only a built-in suite has a `space`", source.name);
        for ids in suite.cases.iter().flat_map(|group| &group.ids) {
            let place = || source.place(ids.span().start);
            distinct.extend(pattern::expand(ids.get_ref()).with_context(place)?);
            ensure!(distinct.len() <= limit, "{}: past the limit of {limit} cases", place());
        }
    }
    Ok(())
}

fn suite_files(path: &Path) -> Result<Vec<PathBuf>> {
    let mut files = vec![path.to_owned()];
    if path.is_dir() {
        let entries = path.read_dir().and_then(|dir| dir.map(|entry| Ok(entry?.path())).collect());
        files = entries.with_context(|| path.display().to_string())?;
        files.retain(|file| file.extension().is_some_and(|end| end.eq_ignore_ascii_case("toml")));
        ensure!(!files.is_empty(), "{}: the folder has no .toml file", path.display());
        files.sort();
    }
    // The `./` keeps a user's `attention.toml` apart from the built-in one.
    for file in files.iter_mut().filter(|file| SUITES.contains(file)) {
        *file = Path::new(".").join(&file);
    }
    Ok(files)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A new family must not take a name that a released id already uses for something else.
    #[test]
    fn no_two_built_in_segments_go_by_one_name() {
        let segments = Catalog::load(&[]).unwrap().segments;
        for segment in &segments {
            for name in [1, 2, 4, 16].map(|number| pattern::example(&segment.name, number)) {
                let same_kind = segments.iter().filter(|other| other.kind == segment.kind);
                let matching = same_kind.filter(|other| other.named(&name).is_some());
                let files = Vec::from_iter(matching.map(|other| &other.file));
                assert_eq!(files.len(), 1, "the {} `{name}` is in {files:?}", segment.kind);
            }
        }
    }
}
