//! `topk` and `indexer_topk`: the k best columns of each row.
//!
//! Any order and any tie-break is right, so a row is judged by the scores of its columns.

use std::sync::Arc;

use rayon::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::MAX_LIST;
use super::indexer::{self, Indexer, Window};
use super::indexer_confusions;
use crate::bind::{Binder, FLOAT_OR_E4M3};
use crate::error::require;
use crate::expected::{first_error, require_room};
use crate::params::{required, within};
use crate::probe::Probe;
use crate::ranking::Ranking;
use crate::{
    Approximation, Confusion, DType, Element, Expected, Fault, Op, Output, Result, Rule, Scope,
    Tensor, Work,
};

pub struct Topk;

impl Op for Topk {
    const NAME: &str = "topk";
    const INPUTS: &[&str] = &["logits", "k_start", "k_end"];
    const OUTPUTS: &[&str] = &["indices", "values"];
    const CONFUSIONS: &[Confusion] = TOPK_CONFUSIONS;
    const APPROXIMATIONS: &[Approximation] = &[];
    const PROBE: Option<Probe> = None;

    type Params = Params;
    type Problem<'a> = TopkProblem<'a>;

    fn expect(problem: &TopkProblem, scope: &Scope) -> Result<Vec<Expected>> {
        problem.choice.expect(scope, |row, scores| problem.score(row, scores))
    }

    fn outputs(problem: &TopkProblem) -> Vec<Output> {
        let [indices, values] = problem.choice.outputs();
        vec![indices, Output { exact: true, ..values }]
    }

    fn work(_: &TopkProblem) -> Work {
        Work::MEMORY_ONLY
    }

    fn bind<'a>(settings: Params, binder: &mut Binder<'a, '_>) -> Result<TopkProblem<'a>> {
        let logits = binder.required("logits", FLOAT_OR_E4M3, &["R", "N"])?;
        let window = Window::bind(binder)?;
        let choice =
            TopkShape::new(binder.size("R"), window.columns, settings.k, settings.live_first)?;
        Ok(TopkProblem { settings, logits, window, choice })
    }

    fn params(problem: &TopkProblem) -> Params {
        problem.settings.clone()
    }
}

pub struct IndexerTopk;

impl Op for IndexerTopk {
    const NAME: &str = "indexer_topk";
    const INPUTS: &[&str] = indexer::INPUTS;
    const OUTPUTS: &[&str] = &["indices", "values"];
    const CONFUSIONS: &[Confusion] = &indexer_confusions::of::<Self>();
    const APPROXIMATIONS: &[Approximation] = &[];
    const PROBE: Option<Probe> = Some(super::probes::indexer::probe_topk);

    type Params = IndexerParams;
    type Problem<'a> = IndexerTopkProblem<'a>;

    fn expect(problem: &IndexerTopkProblem, scope: &Scope) -> Result<Vec<Expected>> {
        let IndexerTopkProblem { indexer, choice, .. } = problem;
        indexer.queries.require_affordable(scope.tokens(choice.rows).len(), choice.columns)?;
        choice.expect(scope, |row, scores| indexer.score(row, scope, scores))
    }

    fn outputs(problem: &IndexerTopkProblem) -> Vec<Output> {
        problem.choice.outputs().into()
    }

    fn work(problem: &IndexerTopkProblem) -> Work {
        problem.indexer.work()
    }

    fn bind<'a>(
        settings: IndexerParams,
        binder: &mut Binder<'a, '_>,
    ) -> Result<IndexerTopkProblem<'a>> {
        let indexer = Indexer::contiguous(settings.scale, binder)?;
        let rows = indexer.queries.rows;
        let columns = indexer.window.columns;
        Ok(IndexerTopkProblem {
            choice: TopkShape::new(rows, columns, settings.k, settings.live_first)?,
            settings,
            indexer,
        })
    }

    fn params(problem: &IndexerTopkProblem) -> IndexerParams {
        problem.settings.clone()
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    /// Required. How many columns are kept.
    pub k: Option<usize>,
    /// The chosen columns stand before the padding, as a consumer that takes lengths needs.
    pub live_first: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct IndexerParams {
    /// Required. How many columns are kept.
    pub k: Option<usize>,
    /// Multiplies every logit. It is positive.
    pub scale: f64,
    /// The chosen columns stand before the padding, as a consumer that takes lengths needs.
    pub live_first: bool,
}

impl Default for IndexerParams {
    fn default() -> Self {
        Self { k: None, scale: 1.0, live_first: false }
    }
}

/// `k` of `columns`, in each of `rows`.
#[derive(Clone, Copy)]
pub struct TopkShape {
    pub rows: usize,
    pub columns: usize,
    pub k: usize,
    live_first: bool,
}

pub struct TopkProblem<'a> {
    pub settings: Params,
    pub logits: Tensor<'a>,
    pub window: Window<'a>,
    pub choice: TopkShape,
}

pub struct IndexerTopkProblem<'a> {
    pub settings: IndexerParams,
    pub indexer: Indexer<'a>,
    pub choice: TopkShape,
}

impl<'a> TopkProblem<'a> {
    fn score(&self, row: usize, scores: &mut [Element]) -> Result<()> {
        let logits = self.logits.row(row);
        for column in self.window.of(row) {
            let logit = logits[column];
            require!(
                logit < f64::INFINITY,
                "`logits`[{row}, {column}] is {logit}, which cannot be ranked"
            );
            scores[column] = Element::exact(logit);
        }
        Ok(())
    }
}

/// The rankings of the listed rows. `score` writes the candidates of one.
pub(super) fn rank(
    rows: &[usize],
    columns: usize,
    score: impl Fn(usize, &mut [Element]) -> Result<()> + Sync,
) -> Result<Arc<[Ranking]>> {
    require_room("logits", rows.len(), columns)?;
    let rankings = rows.par_iter().map(|row| {
        let mut scores = vec![Element::exact(f64::NEG_INFINITY); columns];
        score(*row, &mut scores)?;
        let usable = scores.iter().all(|score| score.bound.is_finite());
        require!(usable, "the inputs are so large that the logits overflow f32");
        Ok(Ranking(scores))
    });
    Ok(first_error(rankings)?.into())
}

impl TopkShape {
    fn new(rows: usize, columns: usize, k: Option<usize>, live_first: bool) -> Result<Self> {
        Ok(Self { rows, columns, k: within("k", required("k", k)?, 1..=MAX_LIST)?, live_first })
    }

    fn outputs(&self) -> [Output; 2] {
        let shape = [self.rows, self.k];
        let values = Output::float("values", DType::F32, &shape).along(&["row", "column"]);
        [Output::indices("indices", &shape), values.optional()]
    }

    fn expect(
        self,
        scope: &Scope,
        score: impl Fn(usize, &mut [Element]) -> Result<()> + Sync,
    ) -> Result<Vec<Expected>> {
        let rows = scope.tokens(self.rows);
        let [indices, values] = self.outputs();
        let rankings = rank(&rows, self.columns, score)?;
        let indices = Expected::by_rows(&indices, Rule::Invariant, &rows, |span, entries| {
            entries.fill(Element::exact(-1.0));
            let best = rankings[span].best(self.k);
            entries.iter_mut().zip(best).for_each(|(entry, column)| entry.value = column as f64);
            Ok(())
        })?;
        let values = Expected::by_rows(&values, Rule::Invariant, &rows, |span, values| {
            for (value, entry) in values.iter_mut().zip(indices.elements.row(span)) {
                *value = value_of(&rankings[span], entry.value);
            }
            Ok(())
        })?;

        let ranked = rankings.clone();
        let indices = indices.judged_by(move |span, got, _| {
            ranked[span].fault(got, "key").or_else(|| {
                let column = got
                    .windows(2)
                    .position(|pair| self.live_first && pair[0] < 0.0 && pair[1] >= 0.0)?;
                Some(Fault {
                    column,
                    what: "has -1 before a chosen key, although `live_first` is set".into(),
                })
            })
        });
        let values = values.judged_by(move |span, got, returned| {
            let entries = returned.get("indices")?.row(rows[span]);
            entries.into_iter().zip(got).enumerate().find_map(|(column, (entry, got))| {
                let Element { value, bound, .. } = value_of(&rankings[span], entry);
                // An entry that names no candidate is a fault of `indices`.
                let is_moot = entry != -1.0 && value == f64::NEG_INFINITY;
                let agrees = is_moot || *got == value || (got - value).abs() <= bound.into();
                let what = || format!("gives index {entry} the value {got:?}; its logit is {value:?} ± {bound:.2e}");
                (!agrees).then(|| Fault { column, what: what() })
            })
        });
        Ok(vec![indices, values])
    }
}

fn value_of(ranking: &Ranking, entry: f64) -> Element {
    ranking.score(entry).copied().unwrap_or(Element::exact(f64::NEG_INFINITY))
}

const TOPK_CONFUSIONS: &[Confusion] = &[
    Confusion::new("k-start-ignored", "ignores k_start", |call| call.ignore("k_start")),
    Confusion::new("k-end-ignored", "ignores k_end", |call| call.ignore("k_end")),
];
