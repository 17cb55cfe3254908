//! Known failures: a TOML file that says which cases fail where, and why.

use std::cmp::Ordering;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use kernproof_cases::{Catalog, Filter, Source};
use serde::{Deserialize, Serialize};
use toml::Spanned;

use super::{Record, Status};
use crate::python::ReadyAdapter;
use crate::worker::BackendName;

const FORMAT_VERSION: i64 = 1;
/// An entry with fewer matches is narrow, even if the run has no other cases.
const FEW_CASES: usize = 10;

#[derive(Default)]
pub struct KnownFailures(Vec<Known>);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct KnownFile {
    #[serde(rename = "version")]
    _version: Option<i64>,
    #[serde(default)]
    failure: Vec<Spanned<Entry>>,
}

/// A key that is left out matches anything.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    case: Filters,
    backend: Option<String>,
    vendor: Option<String>,
    device: Option<String>,
    driver: Option<String>,
    status: Option<Status>,
    reason: String,
    // These came later. Leaving them out keeps the hash of an older file.
    #[serde(skip_serializing_if = "Option::is_none")]
    library: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cause: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    may_pass: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a filter, or a list of filters")]
enum Filters {
    One(String),
    Several(Vec<String>),
}

struct Known {
    /// The file and the line.
    place: String,
    entry: Entry,
    cases: Vec<Filter>,
    backend: Option<String>,
    driver: Vec<Comparison>,
    /// A library's name, and the range of its versions.
    library: Option<(String, Vec<Comparison>)>,
}

/// One part of a range, such as `>=570.86`.
struct Comparison {
    allowed: &'static [Ordering],
    version: Vec<u64>,
}

impl KnownFailures {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&Source::read(path)?)
    }

    /// Adds the file that ships with a ready adapter, if the back end is one.
    pub fn add_shipped(&mut self, backend: &BackendName) -> Result<()> {
        let BackendName::Python(name) = backend else { return Ok(()) };
        let Some(source) = ReadyAdapter::named(name).and_then(ReadyAdapter::known_failures) else {
            return Ok(());
        };
        let own = |known| Known { backend: Some(backend.to_string()), ..known };
        self.0.extend(Self::parse(&source)?.0.into_iter().map(own));
        Ok(())
    }

    fn parse(source: &Source) -> Result<Self> {
        let file: KnownFile = source.parse_versioned(FORMAT_VERSION)?;
        let known = file.failure.into_iter().map(|entry| {
            let place = source.place(entry.span().start);
            Known::new(place.clone(), entry.into_inner()).context(place)
        });
        known.collect::<Result<_>>().map(Self)
    }

    /// A hash of the entries, which comments and layout do not change.
    pub fn hash(&self) -> Result<Option<String>> {
        let entries = serde_json::to_vec(&Vec::from_iter(self.0.iter().map(|known| &known.entry)))?;
        Ok((!self.0.is_empty()).then(|| format!("{:016x}", xxhash_rust::xxh3::xxh3_64(&entries))))
    }

    /// A warning for each entry that matches none of the ids, or so many that it would hide new faults.
    pub fn warnings(&self, catalog: &Catalog, chosen: &[&str]) -> Vec<String> {
        let listed = &Vec::from_iter(catalog.ids());
        let is_generated = |text: &str| {
            catalog.swept(text).is_ok() || catalog.sweep_matches(text).unwrap_or(false)
        };
        let warning = |known: &Known, filter: &Filter, text: &str| {
            let matching = |ids: &[&str]| ids.iter().filter(|id| filter.matches(id)).count();
            let too_many = |ids: &[&str], whose: &str| {
                let count = matching(ids);
                (count >= FEW_CASES && 2 * count > ids.len()).then(|| {
                    format!(
                        "{count} of {whose} {} cases, and hides any new fault in them",
                        ids.len()
                    )
                })
            };
            let what = match matching(listed) + matching(chosen) {
                0 if is_generated(text) => return None,
                0 => "no case".to_owned(),
                // Such an entry hides only the failures with that cause.
                _ if known.entry.cause.is_some() => return None,
                _ => too_many(listed, "all").or_else(|| too_many(chosen, "this run's"))?,
            };
            Some(format!("{}: `{text}` matches {what}", known.place))
        };
        let mut warnings = Vec::new();
        for known in &self.0 {
            let filters = known.cases.iter().zip(known.entry.case.texts());
            warnings.extend(filters.filter_map(|(filter, text)| warning(known, filter, text)));
        }
        warnings
    }

    /// Turns a listed failure into `known-failure`, and a listed pass into `unexpected-pass`. A pass in
    /// the sweep is never unexpected, since an entry cannot foresee which cases a kernel is given.
    pub fn apply(&self, record: &mut Record) {
        let Some(is_right) = record.status.is_right() else { return };
        let fits = |known: &&Known| match is_right {
            true => !record.sweep && !known.entry.may_pass && known.entry.cause.is_none(),
            false => known.entry.describes_failure(record),
        };
        let Some(known) = self.0.iter().filter(fits).find(|known| known.matches(record)) else {
            return;
        };
        record.known = Some(known.entry.reason.clone());
        record.status = if is_right { Status::UnexpectedPass } else { Status::KnownFailure };
        if is_right {
            record.reason =
                Some(format!("it passes; narrow or remove the known failure at {}", known.place));
        }
    }
}

impl Entry {
    fn describes_failure(&self, record: &Record) -> bool {
        let is_diagnosed =
            |name: &String| record.diagnosis.causes.iter().any(|one| one.name == *name);
        self.status.is_none_or(|status| status == record.status)
            && self.cause.as_ref().is_none_or(is_diagnosed)
    }
}

impl Filters {
    fn texts(&self) -> &[String] {
        match self {
            Self::One(text) => std::slice::from_ref(text),
            Self::Several(texts) => texts,
        }
    }
}

impl Known {
    fn new(place: String, entry: Entry) -> Result<Self> {
        let Entry { case, backend, vendor, device, driver, status, reason, library, cause, .. } =
            &entry;
        let texts = case.texts();
        let has_gap = texts.is_empty() || texts.iter().any(|text| text.trim().is_empty());
        ensure!(!has_gap, "`case` is empty");
        for (key, text) in [
            ("cause", cause.as_ref()),
            ("library", library.as_ref()),
            ("vendor", vendor.as_ref()),
            ("device", device.as_ref()),
            ("reason", Some(reason)),
        ] {
            ensure!(text.is_none_or(|text| !text.trim().is_empty()), "`{key}` is empty");
        }
        if let Some(status) = status {
            let can_fail = matches!(status, Status::Wrong | Status::Crash | Status::Timeout);
            ensure!(can_fail, "`status` is {status}; expected wrong, crash or timeout");
        }
        let backend = backend.as_deref().map(str::parse::<BackendName>).transpose();
        let backend = backend.context("`backend`")?.map(|name| name.to_string());
        let range = driver.iter().flat_map(|range| range.split(',')).map(Comparison::parse);
        let driver = range.collect::<Result<_>>().context("`driver`")?;
        let library = library.as_deref().map(parse_library).transpose().context("`library`")?;
        let cases = texts.iter().map(|text| Filter::new(text));
        let cases = cases.collect::<Result<_>>().context("`case`")?;
        Ok(Self { place, cases, backend, driver, library, entry })
    }

    fn matches(&self, record: &Record) -> bool {
        let hardware = record.hardware.clone().unwrap_or_default();
        let name = record.hardware.as_ref().map(|own| &own.name).or(record.device.as_ref());
        let Entry { vendor, device, .. } = &self.entry;
        let driver = version_in(&hardware.driver);
        self.cases.iter().any(|filter| filter.matches(&record.id))
            && self.library.as_ref().is_none_or(|(name, range)| has_library(record, name, range))
            && self.backend.as_ref().is_none_or(|backend| backend == record.backend_name())
            && vendor.as_ref().is_none_or(|own| own.trim().eq_ignore_ascii_case(&hardware.vendor))
            && device.as_ref().is_none_or(|part| name.is_some_and(|name| contains(name, part)))
            && self.driver.iter().all(|part| driver.as_ref().is_some_and(|own| part.allows(own)))
    }
}

impl Comparison {
    fn parse(text: &str) -> Result<Self> {
        use Ordering::{Equal, Greater, Less};
        let text = text.trim();
        let digits = text.trim_start_matches(['<', '>', '=']);
        let allowed: &[Ordering] = match &text[..text.len() - digits.len()] {
            "" | "=" | "==" => &[Equal],
            "<" => &[Less],
            "<=" => &[Less, Equal],
            ">" => &[Greater],
            ">=" => &[Greater, Equal],
            other => bail!("`{other}` is not a comparison; expected <, <=, =, >= or >"),
        };
        let version = numbers(digits.trim()).with_context(|| {
            format!("`{text}` is not a version; a range looks like \">=570, <580.95\"")
        })?;
        Ok(Self { allowed, version })
    }

    /// Only the parts that the range names are compared, so `<=580` takes in 580.95.
    fn allows(&self, driver: &[u64]) -> bool {
        let parts = driver.iter().chain(std::iter::repeat(&0)).take(self.version.len());
        self.allowed.contains(&parts.cmp(&self.version))
    }
}

/// Reads a text such as `vllm >=0.36, <0.37`. A name alone stands for every version.
fn parse_library(text: &str) -> Result<(String, Vec<Comparison>)> {
    let text = text.trim();
    let (name, range) = text.split_at(text.find([' ', '<', '>', '=']).unwrap_or(text.len()));
    let is_name = name.starts_with(|first: char| first.is_ascii_alphabetic());
    ensure!(is_name, "`{text}` names no library; it looks like \"vllm >=0.36, <0.37\"");
    let range = range.split_terminator(',').map(Comparison::parse);
    Ok((name.to_owned(), range.collect::<Result<_>>()?))
}

fn has_library(record: &Record, name: &str, range: &[Comparison]) -> bool {
    let Some(version) = record.libraries.get(name).map(|text| version_in(text)) else {
        return false;
    };
    range.iter().all(|part| version.as_ref().is_some_and(|own| part.allows(own)))
}

fn numbers(version: &str) -> Option<Vec<u64>> {
    version.split('.').map(|part| part.parse().ok()).collect()
}

/// The first version in a text such as `Mesa 22.3.6 (LLVM 15.0.6)`.
fn version_in(text: &str) -> Option<Vec<u64>> {
    let mut words = text.split(|c: char| c != '.' && !c.is_ascii_digit());
    words.find_map(|word| numbers(word.trim_matches('.')))
}

/// Whether the pattern occurs in the name. Case does not matter, and `*` stands for any text.
fn contains(name: &str, pattern: &str) -> bool {
    let name = name.to_lowercase();
    let pattern = pattern.trim().to_lowercase();
    pattern
        .split('*')
        .try_fold(name.as_str(), |rest, part| Some(rest.split_once(part)?.1))
        .is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn driver_ranges_compare_numbers_as_far_as_they_name_them() {
        for (range, driver, expected) in [
            (">=580.95.05", "580.105.08", true),
            ("<580.95", "580.105.08", false),
            ("<=580", "580.95.05", true),
            (">580", "580.95.05", false),
            ("580.95.5", "580.95.05", true),
            ("= 22.3", "Mesa 22.3.6 (LLVM 15.0.6)", true),
            ("<25.0.1", "25.0-devel", true),
            (">=32.0.101.6000", "32.0.101.6129", true),
        ] {
            let allowed = Comparison::parse(range).unwrap().allows(&version_in(driver).unwrap());
            assert_eq!(allowed, expected, "{driver} {range}");
        }
    }
}
