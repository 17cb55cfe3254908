//! The cases that `full` has beside the listed ones: every three levels of each space, as far as
//! the kernel serves them.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use indicatif::ProgressIterator;
use kernproof_cases::{Case, Catalog, Filter, Space, Tier};
use rayon::prelude::*;

use super::{Changes, Selection};
use crate::fitting::Fitter;
use crate::report::progress_bar;
use crate::worker::Worker;

#[derive(clap::Args)]
pub struct SweepArgs {
    /// Leave out the sweep, the thousands of small generated cases in `full`
    #[arg(long)]
    no_sweep: bool,
}

/// The part of the sweep that a selection may match.
pub struct Sweep<'a> {
    selection: &'a Selection,
    catalog: &'a Catalog,
    filters: Vec<Filter>,
    spaces: Vec<Space>,
}

impl SweepArgs {
    pub fn is_wanted(&self) -> bool {
        !self.no_sweep
    }
}

impl<'a> Sweep<'a> {
    pub fn new(selection: &'a Selection, catalog: &'a Catalog, is_wanted: bool) -> Result<Self> {
        let is_run = is_wanted && selection.tier >= Tier::Full;
        let spaces = if is_run { catalog.spaces(&selection.filters)? } else { Vec::new() };
        let filters =
            selection.filters.iter().map(|text| Filter::new(text)).collect::<Result<_>>()?;
        Ok(Self { selection, catalog, filters, spaces })
    }

    pub fn is_empty(&self) -> bool {
        self.spaces.is_empty()
    }

    /// Keeps only the operations that are wanted.
    pub fn retain(&mut self, is_wanted: impl Fn(&str) -> bool) {
        self.spaces.retain(|space| is_wanted(space.op));
    }

    /// The chosen cases for this back end, or for one that serves everything.
    pub fn cases(&self, worker: Option<&mut Worker>) -> Result<Vec<Case>> {
        let fitter = self.selection.changes.fitter(self.catalog, worker.as_deref());
        let mut spaces = self.served_spaces(&fitter);
        spaces.retain(|space| self.has_chosen_cases(space));
        self.fitted(&fitter, spaces, &self.filters, worker)
    }

    /// The chosen cases, and how many their operations' sweeps have in all. A skipped tag here leaves
    /// cases out without others taking their place, so that what is missing shows.
    pub fn cases_of_whole(&self, worker: &mut Worker) -> Result<(Vec<Case>, Counts)> {
        let unchanged = Changes::default();
        let fitter = unchanged.fitter(self.catalog, Some(worker));
        let mut spaces = self.served_spaces(&fitter);
        let chosen = spaces.iter().filter(|space| self.has_chosen_cases(space));
        let chosen = HashSet::<&str>::from_iter(chosen.map(|space| space.op));
        spaces.retain(|space| chosen.contains(space.op));
        let mut cases = self.fitted(&fitter, spaces, &[], Some(worker))?;
        let mut counts = Counts::new();
        cases.iter().for_each(|case| *counts.entry(case.op).or_default() += 1);
        let skipped = &self.selection.changes.skipped_tags;
        cases.retain(|case| {
            matches(&self.filters, &case.id) && !skipped.iter().any(|tag| case.has_tag(*tag))
        });
        Ok((cases, counts))
    }

    fn served_spaces(&self, fitter: &Fitter) -> Vec<Space> {
        let mut spaces = self.spaces.clone();
        spaces.retain(|space| fitter.serves(space.op));
        spaces.iter_mut().for_each(|space| fitter.add_declared_sizes(space));
        spaces
    }

    fn has_chosen_cases(&self, space: &Space) -> bool {
        self.filters.is_empty() || !space.sweep_within(&self.filters).is_empty()
    }

    /// A filter is matched with the id that the space makes, before `--set` changes it.
    fn fitted(
        &self,
        fitter: &Fitter,
        mut spaces: Vec<Space>,
        filters: &[Filter],
        worker: Option<&mut Worker>,
    ) -> Result<Vec<Case>> {
        spaces.par_iter_mut().try_for_each(|space| fitter.fit_to_declarations(space))?;
        if let Some(worker) = worker.filter(|_| !spaces.is_empty()) {
            let bar = progress_bar(spaces.len()).with_message("asking the kernel what it serves");
            let mut lost_workers = Counts::new();
            for space in spaces.iter_mut().progress_with(bar.clone()) {
                fitter.fit_to_answers(space, worker, lost_workers.entry(space.op).or_default())?;
            }
            bar.finish_and_clear();
            // Whatever those calls left in the process must not decide a verdict.
            worker.restart();
        }
        let ids: Vec<String> =
            spaces.par_iter().flat_map_iter(|space| space.sweep_within(filters)).collect();
        let cases = ids.par_iter().map(|id| fitter.case(id)).collect::<Result<Vec<_>>>()?;
        // A whole id among the filters has already been chosen by itself.
        let taken = self.catalog.ids().map(str::to_owned).chain(self.selection.filters.clone());
        let mut taken = HashSet::<String>::from_iter(taken);
        Ok(cases.into_iter().flatten().filter(|case| taken.insert(case.id.clone())).collect())
    }
}

fn matches(filters: &[Filter], id: &str) -> bool {
    filters.is_empty() || filters.iter().any(|filter| filter.matches(id))
}

/// A number of cases for each operation.
pub type Counts = HashMap<&'static str, usize>;
