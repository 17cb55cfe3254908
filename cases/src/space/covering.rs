//! Makes rows until every three levels have met in one: a covering array of strength 3.
//!
//! A row starts from three levels that have not met. Each other factor then takes the level that
//! brings the most new triples.

use super::exclusions::Exclusions;
use super::{Level, Row, Space};
use crate::random::Random;

pub struct Covering {
    factors: Vec<Vec<Level>>,
    is_feature: Vec<bool>,
    /// The factors that have a choice, and others if there are fewer than three of those.
    varied: Vec<usize>,
    /// Each level's factor.
    factor_of: Vec<usize>,
    /// Whether three levels have met, at `Self::place`.
    met: Vec<bool>,
    /// Every triple that has not been looked at, in random order.
    open: Vec<[u32; 3]>,
    random: Random,
    tries: usize,
}

impl Covering {
    pub fn new(space: &Space) -> Self {
        let factors = space.factors.clone();
        let count = space.texts.len();
        let mut factor_of = vec![0; count];
        for (at, factor) in factors.iter().enumerate() {
            factor.iter().for_each(|level| factor_of[*level] = at);
        }
        let (mut varied, constant): (Vec<_>, Vec<_>) =
            (0..factors.len()).partition(|at| factors[*at].len() > 1);
        varied.extend(constant.into_iter().take(3_usize.saturating_sub(varied.len())));

        let levels = Vec::from_iter(varied.iter().flat_map(|at| &factors[*at]).copied());
        let later = |level: Level| {
            let factor_of = &factor_of;
            levels.iter().copied().filter(move |other| factor_of[*other] > factor_of[level])
        };
        let mut open = Vec::new();
        for &first in &levels {
            for second in later(first) {
                open.extend(later(second).map(|third| [first, second, third].map(|at| at as u32)));
            }
        }
        space.random.named("order").shuffle(&mut open);
        Self {
            is_feature: factors.iter().map(|factor| space.is_feature(factor)).collect(),
            factors,
            varied,
            factor_of,
            met: vec![false; count.pow(3)],
            open,
            random: space.random,
            tries: 0,
        }
    }

    /// A row with a triple that has not met, unless none is left. Only `add` makes it count.
    pub fn next_row(&mut self, excluded: &Exclusions) -> Option<Row> {
        loop {
            let triple @ [a, b, c] = self.open.last()?.map(|level| level as Level);
            if !self.met[self.place(a, b) + c] && !excluded.forbid(&triple) {
                self.tries += 1;
                if let Some(row) = self.complete(triple, excluded) {
                    return Some(row);
                }
            }
            self.open.pop();
        }
    }

    pub fn add(&mut self, row: &[Level]) {
        let levels = Vec::from_iter(self.varied.iter().map(|factor| row[*factor]));
        for (a, b) in pairs(&levels) {
            let place = self.place(a, b);
            levels.iter().for_each(|c| self.met[place + c] = true);
        }
    }

    /// `None` if the exclusions leave some factor without a level.
    fn complete(&self, triple: [Level; 3], excluded: &Exclusions) -> Option<Row> {
        let random = self.random.at(self.tries);
        let is_open = |factor: &usize| triple.iter().all(|level| self.factor_of[*level] != *factor);
        let mut order = Vec::from_iter((0..self.factors.len()).filter(is_open));
        random.named("factors").shuffle(&mut order);
        let mut chosen = triple.to_vec();
        for factor in order {
            let allowed = excluded.allowed(&self.factors[factor], &chosen);
            let best = self.most_new(allowed, &chosen);
            // A kernel takes its fast paths only without features, so most ties leave a feature off.
            let is_left_off = self.is_feature[factor] && random.named("off").below(factor, 3) > 0;
            let place = if is_left_off { 0 } else { random.below(factor, best.len()) };
            chosen.push(*best.get(place)?);
        }
        chosen.sort_by_key(|level| self.factor_of[*level]);
        Some(chosen)
    }

    /// Those of the candidates that make the most new triples with the chosen levels.
    fn most_new(&self, mut candidates: Vec<Level>, chosen: &[Level]) -> Vec<Level> {
        if candidates.len() < 2 {
            return candidates;
        }
        let is_varied = |level: &Level| self.varied.contains(&self.factor_of[*level]);
        let chosen = Vec::from_iter(chosen.iter().copied().filter(is_varied));
        let places = Vec::from_iter(pairs(&chosen).map(|(a, b)| self.place(a, b)));
        let gain = |level: &Level| places.iter().filter(|place| !self.met[**place + level]).count();
        let most = candidates.iter().map(gain).max();
        candidates.retain(|level| Some(gain(level)) == most);
        candidates
    }

    /// Where the flags start that say which levels have met these two.
    fn place(&self, a: Level, b: Level) -> usize {
        let count = self.factor_of.len();
        (a.min(b) * count + a.max(b)) * count
    }
}

fn pairs(levels: &[Level]) -> impl Iterator<Item = (Level, Level)> {
    (0..levels.len()).flat_map(move |at| levels[..at].iter().map(move |other| (*other, levels[at])))
}
