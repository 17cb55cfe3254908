//! Sets of levels that no row may hold together.

use std::collections::HashMap;

use super::Level;

/// Each set is kept under each of its levels.
#[derive(Clone, Default)]
pub struct Exclusions(HashMap<Level, Vec<Vec<Level>>>);

impl Exclusions {
    pub fn add(&mut self, set: &[Level]) {
        for level in set {
            self.0.entry(*level).or_default().push(set.to_vec());
        }
    }

    /// Whether these levels include an excluded set.
    pub fn forbid(&self, levels: &[Level]) -> bool {
        levels.iter().any(|level| self.forbid_beside(*level, levels))
    }

    /// The levels of a factor that may join those that are chosen.
    pub fn allowed(&self, factor: &[Level], chosen: &[Level]) -> Vec<Level> {
        factor.iter().copied().filter(|level| !self.forbid_beside(*level, chosen)).collect()
    }

    fn forbid_beside(&self, level: Level, chosen: &[Level]) -> bool {
        let is_present = |member: &Level| *member == level || chosen.contains(member);
        self.0.get(&level).into_iter().flatten().any(|set| set.iter().all(is_present))
    }
}
