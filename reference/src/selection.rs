//! Picks the first kernel whose needs are met, and keeps why each other one was refused.

use crate::{Error, Result};

/// Kernels in order of preference, each with the first of its needs that is not met.
#[derive(Clone, Debug, Default)]
pub struct Selection(Vec<(String, Option<String>)>);

impl Selection {
    /// A need is whether it is met, and the words that complete "it needs ...".
    pub fn consider(mut self, name: &str, needs: &[(bool, &str)]) -> Self {
        let unmet = needs.iter().find(|need| !need.0).map(|need| need.1.to_owned());
        self.0.push((name.to_owned(), unmet));
        self
    }

    /// All that accept, best first.
    pub fn candidates(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter(|(_, unmet)| unmet.is_none()).map(|(name, _)| name.as_str())
    }

    /// Why each of the others does not accept.
    pub fn refusals(&self) -> impl Iterator<Item = String> {
        self.0.iter().filter_map(|(name, unmet)| Some(format!("{name} needs {}", unmet.as_ref()?)))
    }

    /// The best kernel that accepts, or an error with every refusal.
    pub fn selected(&self) -> Result<&str> {
        let reasons = || Vec::from_iter(self.refusals()).join("; ");
        self.candidates()
            .next()
            .ok_or_else(|| Error::new(format!("no kernel accepts: {}", reasons())))
    }
}
