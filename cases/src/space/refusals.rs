//! Finds out which levels a kernel does not serve, alone or together, by asking it about ids.

use std::collections::{HashSet, VecDeque};

use anyhow::Result;

use super::covering::Covering;
use super::{Level, Row, Space};

/// A kernel that refuses by some rule that levels cannot express would be asked for ever.
const MAX_QUESTIONS: usize = 5000;
/// A level that is refused in the simplest row is tried in this number of others.
const OTHER_ROWS: usize = 12;

/// Takes an id, and gives the reason if the kernel refuses it.
pub type Ask<'a> = dyn FnMut(&str) -> Result<Option<String>> + 'a;

struct Inquiry<'a, 'b> {
    space: &'a mut Space,
    ask: &'a mut Ask<'b>,
    questions: usize,
    served: Vec<Row>,
    has_searched: bool,
    has_surveyed: bool,
}

impl Space {
    /// Excludes what `ask` refuses. It asks about rows until `patience` of them in a row have taught
    /// nothing, so a rare refusal may be left.
    pub fn exclude_refused(&mut self, patience: usize, ask: &mut Ask) -> Result<()> {
        let mut covering = Covering::new(self);
        let mut inquiry = Inquiry {
            space: self,
            ask,
            questions: 0,
            served: Vec::new(),
            has_searched: false,
            has_surveyed: false,
        };
        let mut quiet = 0;
        while quiet < patience
            && inquiry.questions < MAX_QUESTIONS
            && let Some(row) = covering.next_row(&inquiry.space.excluded)
        {
            if inquiry.refusal(&row)?.is_some() && inquiry.exclude_cause(&row)? {
                quiet = 0;
            } else {
                covering.add(&row);
                quiet += 1;
            }
        }
        Ok(())
    }
}

impl Inquiry<'_, '_> {
    fn refusal(&mut self, row: &[Level]) -> Result<Option<String>> {
        self.questions += 1;
        let refusal = (self.ask)(&self.space.id(row))?;
        self.served.extend(refusal.is_none().then(|| row.to_vec()));
        Ok(refusal)
    }

    fn is_served(&mut self, row: &[Level]) -> Result<bool> {
        Ok(!self.space.excluded.forbid(row) && self.refusal(row)?.is_none())
    }

    /// Excludes the levels of a refused row that set it apart from every served one. That takes a
    /// served row, and the result says whether there is one.
    fn exclude_cause(&mut self, refused: &[Level]) -> Result<bool> {
        if !std::mem::replace(&mut self.has_searched, true) {
            self.find_simple_row()?;
        }
        let Some(simple) = self.served.last().cloned() else { return Ok(false) };
        if !std::mem::replace(&mut self.has_surveyed, true) {
            self.try_each_level(&simple)?;
        }
        let mut row = refused.to_vec();
        let mut cause: Vec<Level> = Vec::new();
        while let Some(served) = self.nearest_served(&row, &cause) {
            for factor in differing(&row, &served) {
                let closer = with_level(&row, factor, served[factor]);
                let is_new = closer != served && !self.space.excluded.forbid(&closer);
                if is_new && self.refusal(&closer)?.is_some() {
                    row = closer;
                }
            }
            if row == served {
                // The kernel has given two answers for one row.
                cause = refused.to_vec();
                break;
            }
            cause.extend(differing(&row, &served).into_iter().map(|factor| row[factor]));
        }
        self.space.excluded.add(&cause);
        Ok(true)
    }

    /// Of the served rows that hold all these levels, the one that is most like `row`.
    fn nearest_served(&self, row: &[Level], levels: &[Level]) -> Option<Row> {
        let holding = self.served.iter().filter(|one| levels.iter().all(|at| one.contains(at)));
        holding.min_by_key(|served| differing(row, served).len()).cloned()
    }

    /// Changes the simplest row one level at a time. A kernel names one objection at a time, so a
    /// change that brings a new reason may have met the earlier one.
    fn find_simple_row(&mut self) -> Result<()> {
        let simplest = self.space.simplest_row();
        let mut reasons = HashSet::new();
        let mut queue = VecDeque::from([simplest]);
        while let Some(row) = queue.pop_front().filter(|_| self.questions < MAX_QUESTIONS / 2) {
            let Some(reason) = self.refusal(&row)? else { return Ok(()) };
            if reasons.insert(reason.replace(|c: char| c.is_ascii_digit(), "")) {
                let neighbours = self.neighbours(&row).into_iter().map(|(_, row)| row);
                queue.extend(neighbours.filter(|row| !self.space.excluded.forbid(row)));
            }
        }
        Ok(())
    }

    /// Looks for a served row for each level, so that one which needs another is not excluded alone.
    fn try_each_level(&mut self, simple: &[Level]) -> Result<()> {
        let mut served = Vec::from_iter(simple.iter().map(|level| vec![*level]));
        let mut doubtful = Vec::new();
        for (factor, row) in self.neighbours(simple) {
            match self.is_served(&row)? {
                true => served[factor].push(row[factor]),
                false => doubtful.push((factor, row[factor])),
            }
        }
        for (factor, level) in doubtful {
            for attempt in 0..OTHER_ROWS {
                let random = self.space.random.named("other rows").at(level).at(attempt);
                let pick =
                    |(at, levels): (usize, &Vec<Level>)| levels[random.below(at, levels.len())];
                let other = Vec::from_iter(served.iter().enumerate().map(pick));
                if self.is_served(&with_level(&other, factor, level))? {
                    break;
                }
            }
        }
        Ok(())
    }

    /// Each row that differs in one factor, with that factor.
    fn neighbours(&self, row: &[Level]) -> Vec<(usize, Row)> {
        let mut rows = Vec::new();
        for (factor, levels) in self.space.factors.iter().enumerate() {
            let others = levels.iter().filter(|level| **level != row[factor]);
            rows.extend(others.map(|level| (factor, with_level(row, factor, *level))));
        }
        rows
    }
}

fn differing(a: &[Level], b: &[Level]) -> Vec<usize> {
    (0..a.len()).filter(|factor| a[*factor] != b[*factor]).collect()
}

fn with_level(row: &[Level], factor: usize, level: Level) -> Row {
    let mut row = row.to_vec();
    row[factor] = level;
    row
}
