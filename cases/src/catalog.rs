//! All known cases: the embedded suites, and the user's.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use include_dir::{Dir, include_dir};
use kernproof_reference::{Operation, typed};
use serde_json::Value;

use crate::segment::{Override, Segment, merge};
use crate::settings::Settings;
use crate::suite::{Source, Suite};
use crate::{Case, Model, Tier, pattern};

static SUITES: Dir = include_dir!("$CARGO_MANIFEST_DIR/suites");

/// In an id, the variants after this word change the case for one more run.
pub(crate) const THEN: &str = "then";

#[derive(Default)]
pub struct Catalog {
    pub(crate) segments: Vec<Segment>,
    pub(crate) cases: Vec<Case>,
    pub(crate) workloads: Vec<Workload>,
}

/// A case that `bench` times beside a peer.
pub struct Workload {
    pub id: String,
    pub peer: String,
    pub case: Case,
    pub target: Option<f64>,
    pub times_reference: bool,
}

impl Catalog {
    /// The embedded suites, plus the given files and the `.toml` files of the given folders.
    pub fn load(extra: &[PathBuf]) -> Result<Self> {
        Self::load_with(extra, None)
    }

    /// With a model, its cases take the place of the embedded ones.
    pub fn load_with(extra: &[PathBuf], model: Option<&Model>) -> Result<Self> {
        let embedded = SUITES.files().map(|file| Source {
            name: file.path().display().to_string(),
            text: String::from_utf8_lossy(file.contents()).into_owned(),
        });
        let mut sources: Vec<Source> = embedded.collect();
        sources.sort_by(|a, b| a.name.cmp(&b.name));
        let first_listed = if model.is_some() { sources.len() } else { 0 };
        sources.extend(model.map(Model::suite).transpose()?);
        for path in extra {
            for file in suite_files(path)? {
                sources.push(Source::read(&file)?);
            }
        }
        let suites = sources.iter().map(Source::parse).collect::<Result<Vec<_>>>()?;

        let (mut catalog, mut positions) = (Self::default(), HashMap::new());
        for (source, suite) in sources.iter().zip(&suites) {
            catalog.add_segments(source, suite)?;
        }
        for (source, suite) in sources.iter().zip(&suites).skip(first_listed) {
            catalog.add_cases(source, suite, &mut positions)?;
        }
        Ok(catalog)
    }

    fn add_segments(&mut self, source: &Source, suite: &Suite) -> Result<()> {
        let Suite { geometry, shape, variant, input, .. } = suite;
        let kinds =
            [("geometry", geometry), ("shape", shape), ("variant", variant), ("input", input)];
        for (kind, segments) in kinds {
            for (name, table) in segments {
                let (place, name) = (source.place(name.span().start), name.get_ref());
                let segment = Segment::new(kind, name, &source.name, table);
                self.segments.push(segment.with_context(|| format!("{place}: [{kind}.{name}]"))?);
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
            let (place, line) = (source.place(ids.span().start), source.line(ids.span().start));
            for id in pattern::expand(ids.get_ref()).with_context(|| place.clone())? {
                let case =
                    self.case(&source.name, &id).with_context(|| format!("{place}: case {id}"))?;
                let case = Case { tier: group.tier, purpose: group.purpose.clone(), line, ..case };
                let at = *positions.entry(id).or_insert(self.cases.len());
                match self.cases.get_mut(at) {
                    None => self.cases.push(case),
                    Some(known) if case.tier < known.tier || case.settings != known.settings => {
                        *known = case
                    }
                    Some(_) => {}
                }
            }
            let limit = pattern::MAX_CASES;
            ensure!(self.cases.len() <= limit, "{place}: past the limit of {limit} cases");
        }
        for bench in &suite.bench {
            let case = self.case(&source.name, bench.case.get_ref());
            let case = case.with_context(|| source.place(bench.case.span().start))?;
            self.workloads.push(Workload {
                id: bench.id.clone(),
                peer: bench.peer.clone(),
                case,
                target: bench.target,
                times_reference: bench.times_reference,
            });
        }
        Ok(())
    }

    /// The case that an id stands for when `file` names it.
    pub(crate) fn case(&self, file: &str, id: &str) -> Result<Case> {
        let names: Vec<&str> = id.split('/').collect();
        let [op, geometry, shape, variants @ .., input] = &names[..] else {
            bail!("an id has the form operation/geometry/shape/variant.../input");
        };
        let op = Operation::named(op)?.name();
        let (mut runs, mut built_in) = (Vec::new(), true);
        for (run, variants) in variants.split(|name| *name == THEN).enumerate() {
            let mut named = Vec::from_iter(variants.iter().map(|name| ("variant", name)));
            if run == 0 {
                named.splice(..0, [("geometry", geometry), ("shape", shape)]);
                named.push(("input", input));
            }
            let mut merged = Value::Object(Default::default());
            for (kind, name) in named {
                let (settings, embedded) = self.segment(file, kind, name)?;
                merge(&mut merged, settings);
                built_in &= embedded;
            }
            runs.push(merged);
        }
        let mut merged = runs.remove(0);
        if !runs.is_empty() {
            merged[THEN] = runs.into();
        }
        let settings = Settings::parse(merged)?;
        settings.validate(op)?;
        let (id, file) = (id.to_owned(), file.to_owned());
        Ok(Case {
            id,
            op,
            tier: Tier::Stress,
            purpose: String::new(),
            file,
            line: 0,
            settings,
            built_in,
        })
    }

    /// A segment's settings, and whether it is built in. An id's own file is searched first, then
    /// the user's other files, so that a suite keeps its meaning when a release takes one of its
    /// names. Embedded ids never see the user's segments.
    pub(crate) fn segment(&self, file: &str, kind: &str, name: &str) -> Result<(Value, bool)> {
        if kind == "variant" && name.contains('=') {
            return Ok((name.parse::<Override>()?.settings(), true));
        }
        let of_kind = || self.segments.iter().filter(|segment| segment.kind == kind);
        let own = of_kind().filter(|segment| segment.file == file);
        let is_users = !SUITES.contains(file);
        let users = of_kind().filter(|segment| is_users && !SUITES.contains(&segment.file));
        let mut candidates = own.chain(users).chain(of_kind());
        let found = candidates
            .find_map(|segment| Some((segment.named(name)?, SUITES.contains(&segment.file))));
        let known = of_kind().map(|segment| segment.name.as_str());
        Ok(found.ok_or_else(|| typed::unknown(kind, name, known))?)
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
