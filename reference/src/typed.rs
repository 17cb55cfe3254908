//! Turns what users typed into typed values, with errors that name the key and suggest the nearest.

use serde::de::{DeserializeOwned, Deserializer};

use crate::{Error, Result};

/// Deserializes `T`, naming the path to a bad value.
pub fn decode<'de, T: DeserializeOwned>(source: impl Deserializer<'de>) -> Result<T> {
    serde_path_to_error::deserialize(source).map_err(|error| {
        let path = error.path().to_string();
        let cause = with_suggestion(error.inner().to_string().trim_end());
        let cause_names_path = path == "." || cause.starts_with(&format!("unknown key `{path}`"));
        Error::new(if cause_names_path { cause } else { format!("`{path}`: {cause}") })
    })
}

/// The message for a name that is not among `known`.
pub fn unknown<'a>(what: &str, name: &str, known: impl IntoIterator<Item = &'a str>) -> Error {
    let known: Vec<&str> = known.into_iter().collect();
    let hint = match nearest(name, known.iter().copied()) {
        Some(near) => format!("did you mean `{near}`?"),
        None => format!("expected one of: {}", known.join(", ")),
    };
    Error::new(format!("unknown {what} `{name}`; {hint}"))
}

/// The candidate most like `name`, unless none is close.
pub fn nearest<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let name = name.to_lowercase();
    let likeness = |candidate: &str| {
        let candidate = candidate.to_lowercase();
        let extends = name.len() > 2 && (candidate.contains(&name) || name.contains(&candidate));
        let likeness = strsim::normalized_damerau_levenshtein(&name, &candidate);
        if extends && candidate.len() > 2 { 0.5 + likeness / 2.0 } else { likeness }
    };
    let scored = known.into_iter().map(|candidate| (likeness(candidate), candidate));
    scored.filter(|(score, _)| *score >= 0.5).min_by(|a, b| b.0.total_cmp(&a.0)).map(|best| best.1)
}

/// Rewrites serde's "unknown field `a`, expected one of `b`, `c`"; other messages pass through.
pub fn with_suggestion(message: &str) -> String {
    let what = [("unknown field `", "key"), ("unknown variant `", "value")]
        .into_iter()
        .find_map(|(prefix, what)| message.starts_with(prefix).then_some(what));
    let mut names = message.lines().next().unwrap_or_default().split('`').skip(1).step_by(2);
    match (what, names.next()) {
        (Some(what), Some(name)) => unknown(what, name, names).to_string(),
        _ => message.to_owned(),
    }
}
