//! All known cases: the embedded suites, and the user's.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use include_dir::{Dir, include_dir};
use kernproof_reference::{Operation, typed};
use serde_json::Value;

use crate::filter::Filter;
use crate::settings::Settings;
use crate::suite::{Source, Suite, to_json};
use crate::{Instance, Tier, build, pattern};

static SUITES: Dir = include_dir!("$CARGO_MANIFEST_DIR/suites");

pub struct Catalog {
    segments: Vec<Segment>,
    cases: Vec<Case>,
    workloads: Vec<Workload>,
}

#[derive(Clone, Debug)]
pub struct Case {
    pub id: String,
    pub op: &'static str,
    pub tier: Tier,
    pub purpose: String,
    /// `file:line`
    origin: String,
    settings: Settings,
}

/// A case that `bench` times beside a peer.
pub struct Workload {
    pub id: String,
    pub peer: String,
    pub case: Case,
}

/// A named set of settings. An id's segments, merged in order, are its case.
struct Segment {
    kind: &'static str,
    name: String,
    file: String,
    settings: Value,
}

impl Catalog {
    /// The embedded suites, plus the given files and the `.toml` files of the given folders.
    pub fn load(extra: &[PathBuf]) -> Result<Self> {
        let embedded = SUITES.files().map(|file| Source {
            name: file.path().display().to_string(),
            text: String::from_utf8_lossy(file.contents()).into_owned(),
        });
        let mut sources: Vec<Source> = embedded.collect();
        sources.sort_by(|a, b| a.name.cmp(&b.name));
        for path in extra {
            for file in suite_files(path)? {
                sources.push(Source::read(&file)?);
            }
        }
        let suites = sources.iter().map(Source::parse).collect::<Result<Vec<_>>>()?;

        let mut catalog = Self { segments: Vec::new(), cases: Vec::new(), workloads: Vec::new() };
        for (source, suite) in sources.iter().zip(&suites) {
            catalog.add_segments(source, suite)?;
        }
        let mut positions = HashMap::new();
        for (source, suite) in sources.iter().zip(&suites) {
            catalog.add_cases(source, suite, &mut positions)?;
        }
        Ok(catalog)
    }

    /// The cases of a tier that match any filter. A filter that matches none is an error.
    /// A whole id selects its case whatever the tier, since cases may change tiers.
    pub fn select(&self, filters: &[String], tier: Tier) -> Result<Vec<&Case>> {
        let in_tier = self.cases.iter().filter(|case| case.tier <= tier);
        if filters.is_empty() {
            return Ok(in_tier.collect());
        }
        let mut chosen = vec![false; self.cases.len()];
        for text in filters {
            let filter = Filter::new(text)?;
            let matching =
                self.cases.iter().zip(&mut chosen).filter(|(c, _)| filter.matches(&c.id));
            let (inside, outside): (Vec<_>, Vec<_>) =
                matching.partition(|(case, _)| case.tier <= tier || case.id == *text);
            if inside.is_empty() {
                match outside.iter().map(|(case, _)| case.tier).min() {
                    Some(higher) => {
                        bail!("`{text}` matches no case in {tier}; try --tier {higher}")
                    }
                    None => bail!("`{text}` matches no case{}", self.hint(text)),
                }
            }
            inside.into_iter().for_each(|(_, chosen)| *chosen = true);
        }
        Ok(self
            .cases
            .iter()
            .zip(chosen)
            .filter_map(|(case, chosen)| chosen.then_some(case))
            .collect())
    }

    /// The workloads that match any filter; all of them if there is none.
    pub fn workloads(&self, filters: &[String]) -> Result<Vec<&Workload>> {
        let mut chosen = vec![filters.is_empty(); self.workloads.len()];
        let ids = || self.workloads.iter().map(|workload| workload.id.as_str());
        for text in filters {
            let filter = Filter::new(text)?;
            if !ids().any(|id| filter.matches(id)) {
                bail!(typed::unknown("workload", text, ids()));
            }
            ids().zip(&mut chosen).for_each(|(id, chosen)| *chosen |= filter.matches(id));
        }
        Ok(self
            .workloads
            .iter()
            .zip(chosen)
            .filter_map(|(w, chosen)| chosen.then_some(w))
            .collect())
    }

    fn hint(&self, filter: &str) -> String {
        let filter = filter.trim_end_matches('/');
        let depth = filter.split('/').count();
        let prefixes =
            self.cases.iter().map(|case| match case.id.match_indices('/').nth(depth - 1) {
                Some((end, _)) => &case.id[..end],
                None => &case.id,
            });
        let inner = Filter::new(&format!("*/{filter}/*"))
            .is_ok_and(|inner| self.cases.iter().any(|case| inner.matches(&case.id)));
        match typed::nearest(filter, prefixes.collect::<BTreeSet<_>>()) {
            _ if inner => format!("; did you mean '*/{filter}/*'?"),
            Some(near) => format!("; did you mean `{near}`?"),
            None => "; `kernproof list` shows the ids".to_owned(),
        }
    }

    fn add_segments(&mut self, source: &Source, suite: &Suite) -> Result<()> {
        let Suite { geometry, shape, variant, input, .. } = suite;
        let kinds =
            [("geometry", geometry), ("shape", shape), ("variant", variant), ("input", input)];
        for (kind, segments) in kinds {
            for (name, table) in segments {
                let (origin, name) = (source.place(name.span().start), name.get_ref());
                let segment = Segment::new(kind, name, &source.name, table);
                self.segments.push(segment.with_context(|| format!("{origin}: [{kind}.{name}]"))?);
            }
        }
        Ok(())
    }

    fn add_cases(
        &mut self,
        source: &Source,
        suite: &Suite,
        positions: &mut HashMap<String, usize>,
    ) -> Result<()> {
        for (group, ids) in suite.cases.iter().flat_map(|g| g.ids.iter().map(move |ids| (g, ids))) {
            let origin = source.place(ids.span().start);
            for id in pattern::expand(ids.get_ref()).with_context(|| origin.clone())? {
                let case = self.case(source, &id, &origin)?;
                let case = Case { tier: group.tier, purpose: group.purpose.clone(), ..case };
                let at = *positions.entry(id).or_insert(self.cases.len());
                match self.cases.get_mut(at) {
                    None => self.cases.push(case),
                    Some(known) if case.tier < known.tier || case.settings != known.settings => {
                        *known = case;
                    }
                    Some(_) => {}
                }
            }
            let limit = pattern::MAX_CASES;
            ensure!(self.cases.len() <= limit, "{origin}: past the limit of {limit} cases");
        }
        for bench in &suite.bench {
            let case =
                self.case(source, bench.case.get_ref(), &source.place(bench.case.span().start))?;
            self.workloads.push(Workload { id: bench.id.clone(), peer: bench.peer.clone(), case });
        }
        Ok(())
    }

    fn case(&self, source: &Source, id: &str, origin: &str) -> Result<Case> {
        let resolve = || {
            let names: Vec<&str> = id.split('/').collect();
            let [op, geometry, shape, variants @ .., input] = &names[..] else {
                bail!("an id has the form operation/geometry/shape/variant.../input");
            };
            let op = Operation::named(op)?.name();
            let middle = variants.iter().map(|name| ("variant", name));
            let named = [("geometry", geometry), ("shape", shape)].into_iter().chain(middle);
            let mut merged = Value::Object(Default::default());
            for (kind, name) in named.chain([("input", input)]) {
                merge(&mut merged, self.segment(source, kind, name)?);
            }
            let settings = Settings::parse(merged)?;
            settings.validate(op)?;
            let (id, origin) = (id.to_owned(), origin.to_owned());
            Ok(Case { id, op, tier: Tier::Stress, purpose: String::new(), origin, settings })
        };
        resolve().with_context(|| format!("{origin}: case {id}"))
    }

    /// An id's own file is searched first, then the user's other files, so that a suite keeps its
    /// meaning when a release takes one of its names. Embedded ids see only embedded segments.
    fn segment(&self, source: &Source, kind: &str, name: &str) -> Result<Value> {
        let of_kind = || self.segments.iter().filter(|segment| segment.kind == kind);
        let own = of_kind().filter(|segment| segment.file == source.name);
        let users = of_kind().rev().filter(|_| !SUITES.contains(&source.name));
        let found = own.chain(users).chain(of_kind()).find_map(|segment| segment.named(name));
        let known = of_kind().map(|segment| segment.name.as_str());
        Ok(found.ok_or_else(|| typed::unknown(kind, name, known))?)
    }
}

impl Segment {
    fn new(kind: &'static str, name: &str, file: &str, table: &toml::Table) -> Result<Self> {
        let example = pattern::example(name, 1);
        let plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        let allowed = !name.is_empty() && example.chars().all(plain);
        ensure!(allowed, "a name has only letters, digits, `-`, `_`, `.` and `<placeholders>`");
        let settings = to_json(name, &toml::Value::Table(table.clone()))?;
        let segment = Self { kind, name: name.to_owned(), file: file.to_owned(), settings };
        Settings::parse(
            segment.named(&example).context("a digit or placeholder follows a placeholder")?,
        )?;
        Ok(segment)
    }

    /// The settings, if this segment goes by `name`.
    fn named(&self, name: &str) -> Option<Value> {
        let captures = pattern::captures(&self.name, name)?;
        let mut settings = self.settings.clone();
        pattern::substitute(&mut settings, &captures);
        Some(settings)
    }
}

impl Case {
    /// Generates the inputs.
    pub fn build(&self, seed: u64) -> Result<Instance> {
        build::instance(&self.id, self.op, &self.settings, seed)
            .with_context(|| format!("{}: case {}", self.origin, self.id))
    }

    /// How many tokens are judged, if not all.
    pub fn judged_tokens(&self) -> Option<usize> {
        self.settings.judged_tokens
    }

    pub fn is_embedded(&self) -> bool {
        self.origin.rsplit_once(':').is_some_and(|(file, _)| SUITES.contains(file))
    }
}

fn merge(into: &mut Value, from: Value) {
    match (into, from) {
        (Value::Object(into), Value::Object(from)) => {
            from.into_iter()
                .for_each(|(key, value)| merge(into.entry(key).or_insert(Value::Null), value));
        }
        (into, from) => *into = from,
    }
}

fn suite_files(path: &Path) -> Result<Vec<PathBuf>> {
    // The `./` keeps a user's `attention.toml` apart from the embedded one.
    if !path.is_dir() {
        return Ok(vec![if SUITES.contains(path) {
            Path::new(".").join(path)
        } else {
            path.into()
        }]);
    }
    let entries = path.read_dir().and_then(|dir| dir.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<PathBuf> = entries.with_context(|| path.display().to_string())?;
    files.retain(|file| file.extension().is_some_and(|end| end.eq_ignore_ascii_case("toml")));
    ensure!(!files.is_empty(), "{}: the folder has no .toml file", path.display());
    files.sort();
    Ok(files)
}
