//! Selects case ids by prefix or by glob.

use anyhow::{Context, Result};
use globset::{Glob, GlobMatcher};

pub struct Filter {
    prefix: String,
    glob: GlobMatcher,
}

impl Filter {
    pub fn new(text: &str) -> Result<Self> {
        let glob = Glob::new(text).with_context(|| format!("bad filter `{text}`"))?;
        Ok(Self { prefix: text.trim_end_matches('/').to_owned(), glob: glob.compile_matcher() })
    }

    /// The id starts with the filter's whole segments, or matches it as a glob (`*` crosses `/`).
    pub fn matches(&self, id: &str) -> bool {
        let rest = id.strip_prefix(&self.prefix);
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/')) || self.glob.is_match(id)
    }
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
    #[case("", false)]
    fn whole_segments_or_a_glob(#[case] filter: &str, #[case] matches: bool) {
        assert_eq!(
            Filter::new(filter).unwrap().matches("attention/gpt-oss/decode-5/bf16"),
            matches
        );
    }
}
