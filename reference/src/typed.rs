//! Turns what users typed into typed values, with errors that name the key and suggest the nearest.

mod suggesting;

use serde::de::{DeserializeOwned, Deserializer};
use suggesting::Suggesting;

use crate::{Error, Result};

/// Deserializes `T`, naming the path to a bad value.
pub fn decode<'de, T: DeserializeOwned>(source: impl Deserializer<'de>) -> Result<T> {
    serde_path_to_error::deserialize(Suggesting(source)).map_err(|error| {
        let path = error.path().to_string();
        let cause = error.inner().to_string().trim_end().to_owned();
        let cause_names_path = path == "." || cause.starts_with(&format!("unknown key `{path}`"));
        Error::new(if cause_names_path { cause } else { format!("`{path}`: {cause}") })
    })
}

/// Like [`decode`], but returns the format's own error, which may know its line and column.
pub fn deserialize<'de, T: DeserializeOwned, D: Deserializer<'de>>(
    source: D,
) -> std::result::Result<T, D::Error> {
    T::deserialize(Suggesting(source)).map_err(|error| error.0)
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

#[cfg(test)]
mod tests {
    use rstest::rstest;
    use serde::Deserialize;

    use super::*;
    use crate::Precision;

    /// serde buffers the content of a tagged enum, and replays it.
    #[derive(Debug, Deserialize)]
    #[serde(tag = "kind", rename_all = "lowercase")]
    enum Message {
        Declare(Precision),
    }

    #[rstest]
    #[case(r#"[{"scors": "f32"}]"#, "`[0].scors`: unknown key `scors`; did you mean `scores`?")]
    #[case(r#"[{"p": "bf61"}]"#, "`[0].p`: unknown value `bf61`; did you mean `bf16`?")]
    #[case(r#"[{"p": "a`b"}]"#, "`[0].p`: unknown value `a`b`; expected one of: f64, f32,")]
    #[case(r#"[{"prescaled_q": null}]"#, "`[0].prescaled_q`: invalid type: null, expected a")]
    fn an_error_names_the_place_and_the_nearest_name(#[case] json: &str, #[case] start: &str) {
        let value: serde_json::Value = serde_json::from_str(json).unwrap();
        let message = decode::<Vec<Precision>>(value).unwrap_err().to_string();
        assert!(message.starts_with(start), "{message}");
    }

    #[test]
    fn the_format_keeps_its_own_error() {
        let read = |text| deserialize::<Message, _>(&mut serde_json::Deserializer::from_str(text));
        let Message::Declare(precision) = read(r#"{"kind": "declare", "exp_error": 0}"#).unwrap();
        assert_eq!(precision.exp_error, Some(0.0));
        let error = read(r#"{"kind": "declare", "scors": "f32"}"#).unwrap_err();
        assert!(error.to_string().contains("did you mean `scores`?"), "{error}");
        assert_eq!(read("{\n\"kind\": \"declar\"}").unwrap_err().line(), 2);
    }
}
