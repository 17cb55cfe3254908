//! Draws the cases of one job. Every space gets the same share of the time, and starts with small cases.

use anyhow::Result;
use kernproof_cases::{Case, Space};

use crate::fitting::Fitter;
use crate::worker::Worker;

/// In the units of `Case::work`, about microseconds. A space's first cases may cost this, and later
/// ones a share of all that the space has had so far.
const FIRST_CEILING: u64 = 3000;
const CEILING_SHARE: u64 = 20;
/// What any case costs, however small its tensors are.
const LEAST_COST: u64 = 1500;

pub struct Draws<'a> {
    fitter: &'a Fitter<'a>,
    sources: Vec<Source>,
    /// The source of the latest draw.
    latest: usize,
    /// The workers that died or hung when they were asked what they serve.
    lost_workers: usize,
}

struct Source {
    space: Space,
    spent: u64,
    follows_declarations: bool,
    follows_answers: bool,
}

pub enum Draw {
    Case(Box<Case>),
    /// It is illegal, or ruled out, for this reason.
    LeftOut(String),
    /// It would take too long so early in the run.
    TooLarge,
}

impl<'a> Draws<'a> {
    pub fn new(fitter: &'a Fitter<'a>, spaces: &[Space]) -> Self {
        let source = |space: &Space| Source {
            space: space.clone(),
            spent: 0,
            follows_declarations: false,
            follows_answers: false,
        };
        Self { fitter, sources: spaces.iter().map(source).collect(), latest: 0, lost_workers: 0 }
    }

    pub fn next(&mut self, seed: u64) -> Result<Draw> {
        let poorest = (0..self.sources.len()).min_by_key(|at| self.sources[*at].spent);
        self.latest = poorest.unwrap_or_default();
        let source = &mut self.sources[self.latest];
        if !std::mem::replace(&mut source.follows_declarations, true) {
            self.fitter.add_declared_sizes(&mut source.space);
            self.fitter.fit_to_declarations(&mut source.space)?;
        }
        let id = source.space.draw(seed);
        let ceiling = FIRST_CEILING + source.spent / CEILING_SHARE;
        let (cost, draw) = match self.fitter.case(&id)?.map(|case| (case.work(), case)) {
            Err(reason) => (LEAST_COST, Draw::LeftOut(format!("{id}: {reason}"))),
            // The space is charged all the same, so that its ceiling rises until a case fits.
            Ok((work, _)) if work > ceiling => (ceiling / 2, Draw::TooLarge),
            Ok((work, case)) => (LEAST_COST + work, Draw::Case(Box::new(case))),
        };
        source.spent += cost;
        Ok(draw)
    }

    /// The kernel refused the latest draw, so it is asked once what else of that space it refuses.
    pub fn note_refusal(&mut self, worker: &mut Worker) -> Result<()> {
        let source = &mut self.sources[self.latest];
        if std::mem::replace(&mut source.follows_answers, true) {
            return Ok(());
        }
        self.fitter.fit_to_answers(&mut source.space, worker, &mut self.lost_workers)
    }
}
