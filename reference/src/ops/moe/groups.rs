//! Routing by groups: only the experts of a token's best groups may be chosen.

use super::route::Params;
use crate::error::require;
use crate::params::within;
use crate::precision::U32;
use crate::ranking::Ranking;
use crate::{Element, Fault, Result};

pub const MAX_GROUPS: usize = 256;

#[derive(Clone, Copy, Debug)]
pub struct Groups {
    /// The experts in a group.
    pub size: usize,
    pub kept: usize,
    /// How many of a group's best keys add up to its merit: two with a bias, else one.
    pub counted: usize,
}

impl Groups {
    pub(super) fn new(
        settings: &Params,
        experts: usize,
        top_k: usize,
        has_bias: bool,
    ) -> Result<Self> {
        let groups = within("num_groups", settings.num_groups, 1..=MAX_GROUPS)?;
        require!(
            experts.is_multiple_of(groups),
            "`num_groups` is {groups}, which does not divide {experts} experts"
        );
        let size = experts / groups;
        let kept = within("topk_groups", settings.topk_groups.unwrap_or(groups), 1..=groups)?;
        require!(
            top_k <= kept * size,
            "`top_k` is {top_k}, but {kept} groups have only {} experts",
            kept * size
        );
        Ok(Self { size, kept, counted: size.min(1 + usize::from(has_bias)) })
    }

    pub(super) fn best(&self, keys: &Ranking, top_k: usize) -> Vec<usize> {
        let kept = Ranking(self.merits(keys, 0.0).into_iter().map(Element::exact).collect())
            .best(self.kept);
        self.within(keys, |group| kept.contains(&group)).best(top_k)
    }

    /// A choice is right if it is the best of some set of groups that may itself be the best.
    pub(super) fn fault(&self, keys: &Ranking, chosen: &[f64]) -> Option<Fault> {
        if self.kept * self.size == keys.0.len() {
            return keys.fault(chosen, "expert");
        }
        let mut is_used = vec![false; keys.0.len() / self.size];
        let experts = || {
            chosen.iter().filter(|entry| keys.score(**entry).is_some()).map(|entry| *entry as usize)
        };
        experts().for_each(|expert| is_used[expert / self.size] = true);
        if let Some(fault) = self.within(keys, |group| is_used[group]).fault(chosen, "expert") {
            return Some(fault);
        }

        let weakest =
            experts().map(|expert| end(&keys.0[expert], 1.0)).fold(f64::INFINITY, f64::min);
        let beats_a_choice = |group: &[Element]| group.iter().any(|key| end(key, -1.0) > weakest);
        let rivals = Vec::from_iter(keys.0.chunks(self.size).map(beats_a_choice));
        let least = self.merits(keys, -1.0);
        let most = self.merits(keys, 1.0);
        // `cut` is the merit of the worst group that is kept.
        let is_possible = |&cut: &f64| {
            let must = |group: &usize| is_used[*group] || least[*group] > cut;
            let may = |group: &usize| most[*group] >= cut && (is_used[*group] || !rivals[*group]);
            let groups = || 0..most.len();
            groups().filter(must).all(|group| may(&group))
                && (groups().filter(must).count()..=groups().filter(may).count())
                    .contains(&self.kept)
        };
        if most.iter().any(is_possible) {
            return None;
        }
        let used = Vec::from_iter((0..most.len()).filter(|group| is_used[*group]));
        let what = format!(
            "takes its experts from the groups {used:?}; the best {} groups give the experts {:?}",
            self.kept,
            self.best(keys, chosen.len())
        );
        Some(Fault { column: 0, what })
    }

    /// With each key at the low end of its error (-1), at its value (0), or at the high end (1).
    fn merits(&self, keys: &Ranking, side: f64) -> Vec<f64> {
        let merit = |group: &[Element]| {
            let mut ends = Vec::from_iter(group.iter().map(|key| end(key, side)));
            ends.sort_by(|a, b| b.total_cmp(a));
            let sum: f64 = ends[..self.counted].iter().sum();
            sum + side * U32 * sum.abs()
        };
        keys.0.chunks(self.size).map(merit).collect()
    }

    fn within(&self, keys: &Ranking, is_kept: impl Fn(usize) -> bool) -> Ranking {
        let key = |(expert, key): (usize, &Element)| {
            if is_kept(expert / self.size) { *key } else { Element::exact(f64::NEG_INFINITY) }
        };
        Ranking(keys.0.iter().enumerate().map(key).collect())
    }
}

fn end(key: &Element, side: f64) -> f64 {
    key.value + side * f64::from(key.bound)
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;

    /// Two experts from two of four groups. The last three groups tie for the second place.
    #[rstest]
    #[case::first_tied_group([0.0, 2.0], true)]
    #[case::second_tied_group([4.0, 0.0], true)]
    #[case::a_tied_group_has_a_better_expert([0.0, 1.0], false)]
    #[case::without_the_best_group([2.0, 4.0], false)]
    #[case::not_the_best_of_its_group([0.0, 3.0], false)]
    #[case::twice([0.0, 0.0], false)]
    #[case::no_expert([0.0, 8.0], false)]
    fn any_of_tied_groups_may_be_kept(#[case] chosen: [f64; 2], #[case] is_right: bool) {
        let keys = Ranking([9.0, 4.0, 5.0, 1.0, 5.0, 2.0, 5.0, 3.0].map(Element::exact).into());
        assert_eq!(
            Groups { size: 2, kept: 2, counted: 1 }.fault(&keys, &chosen).is_none(),
            is_right
        );
    }

    #[test]
    fn with_a_bias_a_group_counts_its_best_two() {
        let keys = Ranking([9.0, 0.0, 6.0, 5.0].map(Element::exact).into());
        let best = |counted| Groups { size: 2, kept: 1, counted }.best(&keys, 2);
        assert_eq!([best(1), best(2)], [[0, 1], [2, 3]]);
    }
}
