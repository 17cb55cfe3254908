//! Finds the keys of a case that no step reads. They are legal, but often a mistake.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;
use std::io::Write;

use kernproof_reference::typed;
use serde_json::Value;

use crate::catalog::{Resolved, is_built_in};
use crate::knobs::{PARAMS, keys_of, lookup};
use crate::{Case, Catalog, Override, ops};

/// A key that has no effect on some cases of one operation.
#[derive(Debug, PartialEq)]
pub struct UnreadKey {
    pub key: String,
    /// The key that was probably meant.
    pub suggestion: Option<String>,
    /// The first such case: its place in a suite, if it has one, and its id.
    first: String,
    cases: usize,
}

/// The listed cases that use a segment.
#[derive(Default)]
struct Users {
    /// The operations that use it in a built-in suite.
    built_in_ops: BTreeSet<&'static str>,
    /// The keys that any of the user's cases with this segment reads.
    read_keys: BTreeSet<String>,
}

impl Catalog {
    /// The keys that these cases set to no effect.
    ///
    /// A segment may rightly serve several operations, so not every unread key is reported. A key of
    /// the user's segment is not, if any listed case with that segment reads it. A built-in segment is
    /// not reported for an operation that a built-in suite uses it with, and a built-in geometry is
    /// reported only if none of its keys is read.
    pub fn unread_keys(&self, cases: &[Case]) -> Vec<UnreadKey> {
        let mut users = None;
        let mut found: BTreeMap<(&str, String), UnreadKey> = BTreeMap::new();
        for case in cases.iter().filter(|case| !self.is_own_file(&case.file)) {
            let read = case.description.read_keys(case.op);
            let mut keys = BTreeSet::new();
            for Resolved { segment, table } in self.segments_of(case) {
                let mut unread = keys_of(&table);
                let all = unread.len();
                unread
                    .retain(|key| !read.contains(key) && lookup(&table, key) != Some(&Value::Null));
                if let Some(at) = segment.filter(|_| !unread.is_empty()) {
                    let users = users.get_or_insert_with(|| self.users_by_segment());
                    let users: &Users = users.entry(at).or_default();
                    let segment = &self.segments[at];
                    let is_partly_read = segment.kind == "geometry" && unread.len() < all;
                    if !self.is_own_file(&segment.file) {
                        unread.retain(|key| !users.read_keys.contains(key));
                    } else if is_partly_read || users.built_in_ops.contains(case.op) {
                        continue;
                    }
                }
                keys.extend(unread);
            }
            for key in keys {
                let new = || UnreadKey {
                    key: key.trim_start_matches(PARAMS).to_owned(),
                    suggestion: suggestion(&key, case),
                    first: format!("{}case {}", case.place(), case.id),
                    cases: 0,
                };
                found.entry((case.op, key.clone())).or_insert_with(new).cases += 1;
            }
        }
        found.into_values().collect()
    }

    pub(crate) fn warn_of_unread_keys(&self, cases: &[Case]) {
        for unread in self.unread_keys(cases) {
            let text = unread.to_string();
            self.warn_once(&text, &text);
        }
    }

    /// Warns of each `--set` that no step of any of the cases takes and reads.
    pub(crate) fn warn_of_idle_overrides(&self, cases: &[Case], overrides: &[Override]) {
        let Some(first) = cases.first() else { return };
        for set in overrides {
            let has_effect = |case: &Case| {
                ops::recipe(case.op).is_ok_and(|recipe| {
                    let set = set.for_recipe(recipe);
                    case.description.recipes(case.op).iter().any(|recipe| set.applies_to(recipe))
                        && case.description.read_keys(case.op).contains(&set.key)
                })
            };
            if let Ok(recipe) = ops::recipe(first.op)
                && !cases.iter().any(has_effect)
            {
                let is_one_op = cases.iter().all(|case| case.op == first.op);
                let chosen = if is_one_op { first.op } else { "the chosen cases" };
                let hint = hint(suggestion(&set.for_recipe(recipe).key, first).as_deref());
                self.warn_once(
                    &set.to_string(),
                    &format!("--set {set} has no effect on {chosen}{hint}"),
                );
            }
        }
    }

    pub(crate) fn warn_once(&self, subject: &str, text: &str) {
        if self.warned.lock().is_ok_and(|mut warned| warned.insert(subject.to_owned())) {
            // A file's name may hold control characters. A closed stderr is no reason to stop.
            let text = text.replace(char::is_control, "?");
            let _ = writeln!(std::io::stderr(), "warning: {text}");
        }
    }

    /// Whether kernproof itself wrote this suite.
    fn is_own_file(&self, file: &str) -> bool {
        is_built_in(file) || self.model_file.as_deref() == Some(file)
    }

    fn segments_of(&self, case: &Case) -> impl Iterator<Item = Resolved> {
        self.resolve(&case.file, &case.id).into_iter().flat_map(|(_, variants)| variants).flatten()
    }

    fn users_by_segment(&self) -> HashMap<usize, Users> {
        let mut users: HashMap<usize, Users> = HashMap::new();
        for listing in &self.listings {
            let Ok((recipe, variants)) = self.resolve(&listing.file, &listing.id) else { continue };
            let is_own = self.is_own_file(&listing.file);
            let case = if is_own { None } else { self.listed(listing).ok() };
            let read_keys = case.map(|case| case.description.read_keys(case.op));
            for at in variants.into_iter().flatten().filter_map(|resolved| resolved.segment) {
                let users = users.entry(at).or_default();
                if is_own {
                    users.built_in_ops.insert(recipe.name());
                } else if !self.is_own_file(&self.segments[at].file) {
                    users.read_keys.extend(read_keys.iter().flatten().cloned());
                }
            }
        }
        users
    }
}

/// The knob or parameter of the case's steps that is most like `key`.
fn suggestion(key: &str, case: &Case) -> Option<String> {
    let name = key.trim_start_matches(PARAMS);
    let own = case.description.own_keys(case.op);
    let names = own.iter().map(|key| key.trim_start_matches(PARAMS));
    typed::nearest(name, names).filter(|near| *near != name).map(str::to_owned)
}

fn hint(suggestion: Option<&str>) -> String {
    suggestion.map(|near| format!("; did you mean `{near}`?")).unwrap_or_default()
}

impl fmt::Display for UnreadKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.first)?;
        if self.cases > 1 {
            write!(f, " and {} more", self.cases - 1)?;
        }
        write!(f, ": no step reads `{}`{}", self.key, hint(self.suggestion.as_deref()))
    }
}
