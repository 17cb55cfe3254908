//! `kpool_select`: pools the keys, keeps the best pools, and expands them to tokens.
//!
//! It is `softmax_pool`, `indexer_topk` and `kpool_expand` in one call.

use ndarray::{Array2, s};
use rayon::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::indexer::Queries;
use super::kpool_expand::{
    Layout, TAIL_COMPACT, TAIL_DROPPED, TAIL_FIXED, Tail, length, pool_size,
};
use super::logits::{Keys, Scorer};
use super::pooling::Pooler;
use super::topk::rank;
use super::{MAX_LIST, pool};
use crate::bind::{Binder, INT};
use crate::error::require;
use crate::expected::first_error;
use crate::params::{required, within};
use crate::probe::Probe;
use crate::ranking::Ranking;
use crate::{
    Approximation, Confusion, Element, Expected, Fault, Op, Output, Result, Rule, Scope, Tensor,
    Work,
};

pub struct KpoolSelect;

impl Op for KpoolSelect {
    const NAME: &str = "kpool_select";
    const INPUTS: &[&str] = &["seq_lens", "q", "weights", "k", "gates", "bias"];
    const OUTPUTS: &[&str] = &["indices", "counts"];
    const CONFUSIONS: &[Confusion] = CONFUSIONS;
    const APPROXIMATIONS: &[Approximation] = &[];
    const PROBE: Option<Probe> = None;

    type Params = Params;
    type Problem<'a> = Problem<'a>;

    fn expect(problem: &Problem, scope: &Scope) -> Result<Vec<Expected>> {
        let layout = problem.layout;
        let rows = scope.tokens(problem.layout.rows);
        let lengths = (0..layout.rows)
            .map(|row| length(problem.seq_lens, row, problem.pooling.tokens().len()));
        let lengths = lengths.collect::<Result<Vec<_>>>()?;
        let pools = rows.iter().map(|row| lengths[*row] / layout.pool).max().unwrap_or(0);
        problem.queries.require_affordable(rows.len(), pools)?;

        let (values, errors) = problem.pooled_keys(pools, scope)?;
        let rankings = rank(&rows, pools, |row, scores| {
            let finished = lengths[row] / layout.pool;
            let key_type = problem.pooling.out_type();
            let part = s![..finished, ..];
            let keys = Keys { values: values.slice(part), errors: Some(errors.slice(part)) };
            let logits = Scorer::new(&problem.queries, row, key_type, scope)?
                .logits(&keys, &vec![1.0; finished]);
            scores[..finished].copy_from_slice(&logits);
            Ok(())
        })?;
        let indices =
            Expected::by_rows(&layout.outputs()[0], Rule::Invariant, &rows, |span, entries| {
                let best = Vec::from_iter(
                    rankings[span].best(layout.pools).into_iter().map(|id| id as f64),
                );
                let tokens = layout.expand(lengths[rows[span]], &best);
                entries
                    .iter_mut()
                    .zip(tokens)
                    .for_each(|(entry, token)| *entry = Element::exact(token));
                Ok(())
            })?;
        let counts = layout.counts(&lengths)?;
        Ok(vec![
            indices.judged_by(move |span, got, _| {
                fault(&layout, lengths[rows[span]], &rankings[span], got)
            }),
            counts,
        ])
    }

    fn outputs(problem: &Problem) -> Vec<Output> {
        problem.layout.outputs().into()
    }

    fn work(problem: &Problem) -> Work {
        let Queries { rows, heads, width, .. } = problem.queries;
        let finished_pools =
            |row| (problem.seq_lens.get(row) as usize / problem.layout.pool) as f64;
        let pairs: f64 = (0..rows).map(finished_pools).sum();
        // The pooled keys are never FP8.
        Work::products(pairs * (heads * width) as f64, false)
    }

    fn bind<'a>(settings: Params, binder: &mut Binder<'a, '_>) -> Result<Problem<'a>> {
        let pool = pool_size(settings.pool)?;
        let topk = within("topk", required("topk", settings.topk)?, 1..=MAX_LIST)?;
        require!(topk.is_multiple_of(pool), "`topk` is {topk}, not a multiple of `pool` {pool}");
        let queries = Queries::bind(settings.scale, binder)?;
        binder.define("C", queries.width, "`q`");
        let pooling = pool::Params { ratio: Some(pool), ..pool::Params::default() };
        Ok(Problem {
            layout: Layout::new(queries.rows, pool, topk / pool, settings.tail, settings.width)?,
            seq_lens: binder.required("seq_lens", INT, &["R"])?,
            pooling: pool::Problem::bind_streams(pooling, "k", binder)?,
            settings,
            queries,
        })
    }

    fn params(problem: &Problem) -> Params {
        Params { width: Some(problem.layout.width), ..problem.settings }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    /// Required. m, the tokens in a pool.
    pub pool: Option<usize>,
    /// Required. The budget in tokens, a multiple of m. K is `topk` / m.
    pub topk: Option<usize>,
    /// Where the tokens of the unfinished pool go.
    pub tail: Tail,
    /// Columns of `indices`. Null is the least: K·m + m - 1, or K·m without a tail.
    pub width: Option<usize>,
    /// Multiplies every logit. It is positive.
    pub scale: f64,
}

impl Default for Params {
    fn default() -> Self {
        Self { pool: None, topk: None, tail: Tail::Fixed, width: None, scale: 1.0 }
    }
}

pub struct Problem<'a> {
    pub settings: Params,
    pub layout: Layout,
    pub seq_lens: Tensor<'a>,
    pub queries: Queries<'a>,
    pub pooling: pool::Problem<'a>,
}

impl<'a> Problem<'a> {
    /// The first pools, and the squares of their errors once a kernel has stored them.
    fn pooled_keys(&self, pools: usize, scope: &Scope) -> Result<(Array2<f64>, Array2<f32>)> {
        let pooler = Pooler::new(&self.pooling, scope)?;
        let keys = first_error((0..pools).into_par_iter().map(|pool| pooler.row(pool)))?;
        let stored = scope.precision.intermediates.unwrap_or(self.pooling.out_type());
        let shape = (pools, self.queries.width);
        let error = |(pool, channel): (usize, usize)| {
            // Three times the variance is the squared bound of a uniform error.
            3.0 * keys[pool][channel].finish(stored).sigma.powi(2)
        };
        Ok((
            Array2::from_shape_fn(shape, |(pool, channel)| keys[pool][channel].value),
            Array2::from_shape_fn(shape, error),
        ))
    }
}

/// The pools are judged by value, with their tokens in any order. The tail is exact.
fn fault(layout: &Layout, length: usize, ranking: &Ranking, got: &[f64]) -> Option<Fault> {
    let room = layout.places(length) * layout.pool;
    let rest = layout.expand(length, &[]);
    if let Some(column) = (room..layout.width).find(|column| got[*column] != rest[*column]) {
        let what = format!(
            "holds {} in column {column}; with this tail it should hold {}",
            got[column], rest[column]
        );
        return Some(Fault { column, what });
    }
    let mut tokens = Vec::from_iter(got[..room].iter().copied().filter(|token| *token != -1.0));
    tokens.sort_by(f64::total_cmp);
    let pool = layout.pool as f64;
    let mut pools = vec![-1.0; layout.places(length)];
    let column_of = |token: f64| got.iter().position(|entry| *entry == token).unwrap_or(0);
    for (members, id) in tokens.chunks(layout.pool).zip(&mut pools) {
        *id = (members[0] / pool).floor();
        if !members.iter().copied().eq((0..layout.pool).map(|at| *id * pool + at as f64)) {
            let what = format!("does not hold each token of pool {id} exactly once");
            return Some(Fault { column: column_of(members[0]), what });
        }
    }
    let fault = ranking.fault(&pools, "pool")?;
    Some(Fault { column: column_of((pools[fault.column] * pool).max(-1.0)), ..fault })
}

const CONFUSIONS: &[Confusion] = &[
    TAIL_FIXED,
    TAIL_COMPACT,
    TAIL_DROPPED,
    Confusion::new("bias-ignored", "ignores the bias", |call| call.ignore("bias")),
];
