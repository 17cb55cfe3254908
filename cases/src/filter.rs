//! Selects case ids by prefix or by glob.

use anyhow::{Context, Result};
use globset::{Glob, GlobMatcher};

pub struct Filter {
    prefix: String,
    glob: GlobMatcher,
    /// Matches `operation/geometry`, if the text settles where those end.
    head: Option<GlobMatcher>,
}

impl Filter {
    pub fn new(text: &str) -> Result<Self> {
        let glob = Glob::new(text).with_context(|| format!("bad filter `{text}`"))?;
        let prefix = text.trim_end_matches('/');
        let head = Some(head_of(prefix))
            .filter(|head| head.contains('/') && !head.contains(['*', '?', '{', '!', '^']));
        let head = head.and_then(|head| Glob::new(head).ok()).map(|head| head.compile_matcher());
        Ok(Self { prefix: prefix.to_owned(), glob: glob.compile_matcher(), head })
    }

    /// Whether it may match an id that starts with this `operation/geometry`.
    pub(crate) fn may_match_under(&self, head: &str) -> bool {
        self.head.as_ref().is_none_or(|own| own.is_match(head))
    }

    /// Whether a filter with this text may match an id of this operation.
    pub(crate) fn may_start_with(text: &str, op: &str) -> bool {
        let literal = text.split(['*', '?', '[', '{', '\\']).next().unwrap_or_default();
        match literal.split_once('/') {
            Some((first, _)) => first == op,
            None if literal == text => literal == op,
            None => op.starts_with(literal),
        }
    }

    /// The id starts with the filter's whole segments, or matches it as a glob (`*` crosses `/`).
    pub fn matches(&self, id: &str) -> bool {
        let rest = id.strip_prefix(&self.prefix);
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/')) || self.glob.is_match(id)
    }
}

/// The first two segments.
pub(crate) fn head_of(id: &str) -> &str {
    id.match_indices('/').nth(1).map_or(id, |(end, _)| &id[..end])
}

#[cfg(test)]
mod tests {
    use super::*;
    use rstest::rstest;

    #[rstest]
    #[case("attention", true)]
    #[case("attention/", true)]
    #[case("attention/gpt-oss/decode-5/bf16", true)]
    #[case("*/decode-?/*", true)]
    #[case("attention/{llama,gpt-oss}/*", true)]
    #[case("atten", false)]
    #[case("attention/gpt", false)]
    #[case("gpt-oss", false)]
    #[case("attention/[fg]pt-oss/*", true)]
    #[case("", false)]
    fn whole_segments_or_a_glob(#[case] filter: &str, #[case] matches: bool) {
        let filter = Filter::new(filter).unwrap();
        assert_eq!(filter.matches("attention/gpt-oss/decode-5/bf16"), matches);
        assert!(filter.may_match_under("attention/gpt-oss") || !matches);
    }

    #[test]
    fn another_geometry_is_ruled_out() {
        assert!(!Filter::new("attention/llama/*").unwrap().may_match_under("attention/gpt-oss"));
    }
}
