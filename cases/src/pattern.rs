//! The two shorthands of suite files: `{a,b}` in ids, and `<n>` in the names of segments.

use anyhow::{Result, bail, ensure};
use serde_json::Value;

pub const MAX_CASES: usize = 100_000;
const MAX_ID_BYTES: usize = 2000;

/// Splits a pattern into a list of choices. Text outside braces is a choice of one.
pub fn choices(pattern: &str) -> Result<Vec<Vec<&str>>> {
    ensure!(pattern.len() <= MAX_ID_BYTES, "an id is past the limit of {MAX_ID_BYTES} bytes");
    let mut choices = Vec::new();
    let mut rest = pattern;
    while !rest.is_empty() {
        let (text, alternatives, after) = match rest.split_once('{') {
            None => (rest, "", ""),
            Some((text, group)) => match group.split_once('}') {
                Some((inside, after)) if !inside.contains('{') => (text, inside, after),
                _ => bail!("`{pattern}` has a `{{` that is nested or not closed"),
            },
        };
        ensure!(!text.contains('}'), "`{pattern}` has a `}}` that was not opened");
        choices.extend([vec![text], alternatives.split(',').map(str::trim).collect()]);
        rest = after;
    }
    Ok(choices)
}

/// Every combination of the alternatives, leftmost slowest.
pub fn expand(pattern: &str) -> Result<Vec<String>> {
    choices(pattern)?.iter().try_fold(vec![String::new()], |ids, alternatives| {
        let count = ids.len() * alternatives.len();
        ensure!(count <= MAX_CASES, "`{pattern}` is past the limit of {MAX_CASES} cases");
        let longer = |id| alternatives.iter().map(move |choice| format!("{id}{choice}"));
        Ok(ids.iter().flat_map(longer).collect())
    })
}

/// The numbers that `name` has in place of the template's `<placeholders>`.
pub fn captures<'a>(mut template: &'a str, mut name: &str) -> Option<Vec<(&'a str, u64)>> {
    // Nearly every template is ruled out by its first character, and an id meets hundreds.
    if !template.starts_with('<') && template.as_bytes().first() != name.as_bytes().first() {
        return None;
    }
    let mut found = Vec::new();
    while let Some(open) = template.find('<') {
        let close = open + template[open..].find('>')? + 1;
        name = name.strip_prefix(&template[..open])?;
        let (digits, after) = name.split_at(name.bytes().take_while(u8::is_ascii_digit).count());
        // Each number has one spelling, so that a case has one id.
        let number = digits.parse().ok().filter(|number: &u64| number.to_string() == digits)?;
        found.push((&template[open..close], number));
        template = &template[close..];
        name = after;
    }
    (template == name).then_some(found)
}

/// The template with `number` for each placeholder.
pub fn example(template: &str, number: u64) -> String {
    let mut pieces = template.split('<');
    let first = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(first, |name, piece| match piece.split_once('>') {
        Some((_, after)) => format!("{name}{number}{after}"),
        None => format!("{name}<{piece}"),
    })
}

/// Replaces each string that is a placeholder by its number.
pub fn substitute(value: &mut Value, captures: &[(&str, u64)]) {
    match value {
        Value::String(text) => {
            if let Some((_, number)) = captures.iter().find(|(name, _)| name == text) {
                *value = Value::from(*number);
            }
        }
        Value::Array(items) => items.iter_mut().for_each(|item| substitute(item, captures)),
        Value::Object(table) => table.values_mut().for_each(|item| substitute(item, captures)),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn braces_multiply() {
        assert_eq!(expand("{a, b}/c{,/d}").unwrap(), ["a/c", "a/c/d", "b/c", "b/c/d"]);
    }

    #[test]
    fn bad_braces_and_huge_products_are_refused() {
        for pattern in ["a{b", "a}b", "{a,{b}}", &"{0,1,2,3,4,5,6,7,8,9}".repeat(6)] {
            assert!(expand(pattern).is_err(), "{pattern}");
        }
    }

    #[test]
    fn placeholders_take_numbers_in_one_spelling() {
        assert_eq!(captures("chunk-<q>of<k>", "chunk-5of70"), Some(vec![("<q>", 5), ("<k>", 70)]));
        assert_eq!(example("chunk-<q>of<k>", 8), "chunk-8of8");
        for name in ["paged016", "paged", "paged16x", "paged-1"] {
            assert_eq!(captures("paged<n>", name), None, "{name}");
        }
    }
}
