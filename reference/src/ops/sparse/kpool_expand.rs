//! `kpool_expand`: from chosen pools to their tokens, and the unfinished pool after them.
//!
//! With m tokens in a pool, pool i stands for the tokens i·m to i·m + m - 1.

use std::ops::Range;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::MAX_LIST;
use super::slots::{self, Mapping};
use crate::bind::{Binder, INT, MAX_WIDTH};
use crate::error::require;
use crate::params::{required, within};
use crate::probe::Probe;
use crate::{
    Approximation, Confusion, Element, Expected, Op, Output, Result, Rule, Scope, Tensor, Work,
};

pub(super) const TAIL_FIXED: Confusion =
    Confusion::new("tail-fixed", "puts the tail after the room for all pools", |call| {
        call.set("tail", "fixed")
    });
pub(super) const TAIL_COMPACT: Confusion =
    Confusion::new("tail-compact", "puts the tail right after the finished pools", |call| {
        call.set("tail", "compact")
    });
pub(super) const TAIL_DROPPED: Confusion =
    Confusion::new("tail-dropped", "leaves out the tokens of the unfinished pool", |call| {
        call.set("tail", "none")
    });

pub struct KpoolExpand;

impl Op for KpoolExpand {
    const NAME: &str = "kpool_expand";
    const INPUTS: &[&str] = &["seq_lens", "pool_ids", "page_table", "row_request"];
    const OUTPUTS: &[&str] = &["indices", "counts"];
    const CONFUSIONS: &[Confusion] =
        &[TAIL_FIXED, TAIL_COMPACT, TAIL_DROPPED, slots::STRIDE_IGNORED, slots::BASE_IGNORED];
    const APPROXIMATIONS: &[Approximation] = &[];
    const PROBE: Option<Probe> = None;

    type Params = Params;
    type Problem<'a> = Problem<'a>;

    fn expect(problem: &Problem, _: &Scope) -> Result<Vec<Expected>> {
        let lengths =
            (0..problem.layout.rows).map(|row| length(problem.seq_lens, row, i32::MAX as usize));
        let lengths = lengths.collect::<Result<Vec<_>>>()?;
        let indices =
            Expected::all_rows(&problem.layout.outputs()[0], Rule::Exact, |row, entries| {
                for (entry, position) in entries
                    .iter_mut()
                    .zip(problem.layout.expand(lengths[row], &problem.pool_ids.row(row)))
                {
                    *entry = Element::exact(
                        problem
                            .mapping
                            .map_or(Ok(position), |mapping| mapping.slot(row, position))?,
                    );
                }
                Ok(())
            })?;
        Ok(vec![indices, problem.layout.counts(&lengths)?])
    }

    fn outputs(problem: &Problem) -> Vec<Output> {
        problem.layout.outputs().into()
    }

    fn work(_: &Problem) -> Work {
        Work::MEMORY_ONLY
    }

    fn bind<'a>(settings: Params, binder: &mut Binder<'a, '_>) -> Result<Problem<'a>> {
        let Params { pool, tail, width, page_size, page_stride, base, num_pages } = settings;
        let seq_lens = binder.required("seq_lens", INT, &["R"])?;
        let pool_ids = binder.required("pool_ids", INT, &["R", "K"])?;
        let layout =
            Layout::new(binder.size("R"), pool_size(pool)?, binder.size("K"), tail, width)?;
        let paging = slots::Params { page_size, page_stride, base, num_pages };
        let is_paged = binder.get("page_table").or(binder.get("row_request")).is_some();
        let mapping = is_paged.then(|| Mapping::bind(&paging, binder)).transpose()?;
        Ok(Problem { settings, layout, seq_lens, pool_ids, mapping })
    }

    fn params(problem: &Problem) -> Params {
        Params {
            width: Some(problem.layout.width),
            page_stride: problem.mapping.map(|mapping| mapping.page_stride),
            ..problem.settings
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    /// Required. m, the tokens in a pool.
    pub pool: Option<usize>,
    /// Where the tokens of the unfinished pool go.
    pub tail: Tail,
    /// Columns of `indices`. Null is the least for K pools of m: K·m + m - 1, or K·m without a tail.
    pub width: Option<usize>,
    /// Required with `page_table`. Positions in a page.
    pub page_size: Option<usize>,
    /// Slots from one page to the next. Null is `page_size`.
    pub page_stride: Option<usize>,
    /// The slot at which page 0 starts.
    pub base: usize,
    /// Pages from this one on give -1. Null is no limit.
    pub num_pages: Option<usize>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Tail {
    #[default]
    Fixed,
    Compact,
    None,
}

/// The shape of the lists that both k-pool operations write.
#[derive(Clone, Copy)]
pub struct Layout {
    pub rows: usize,
    pub pool: usize,
    /// The number of chosen pools, K.
    pub pools: usize,
    pub tail: Tail,
    pub width: usize,
}

pub struct Problem<'a> {
    pub settings: Params,
    pub layout: Layout,
    pub seq_lens: Tensor<'a>,
    pub pool_ids: Tensor<'a>,
    pub mapping: Option<Mapping<'a>>,
}

pub(super) fn pool_size(pool: Option<usize>) -> Result<usize> {
    within("pool", required("pool", pool)?, 1..=MAX_WIDTH)
}

/// The length of a row's sequence, which may be at most `most`.
pub(super) fn length(seq_lens: Tensor, row: usize, most: usize) -> Result<usize> {
    let length = seq_lens.get(row);
    let allowed = (0.0..=most as f64).contains(&length);
    require!(allowed, "`seq_lens`[{row}] is {length}; the limits are 0 and {most}");
    Ok(length as usize)
}

impl Layout {
    pub(super) fn new(
        rows: usize,
        pool: usize,
        pools: usize,
        tail: Tail,
        width: Option<usize>,
    ) -> Result<Self> {
        let least = pools * pool + if tail == Tail::None { 0 } else { pool - 1 };
        Ok(Self {
            rows,
            pool,
            pools,
            tail,
            width: within("width", width.unwrap_or(least), least..=MAX_LIST)?,
        })
    }

    pub(super) fn outputs(&self) -> [Output; 2] {
        [
            Output::indices("indices", &[self.rows, self.width]),
            Output::indices("counts", &[self.rows]).optional(),
        ]
    }

    /// How many places for pools come before the tail, in a sequence of this length.
    pub(super) fn places(&self, length: usize) -> usize {
        if self.tail == Tail::Compact { self.pools.min(length / self.pool) } else { self.pools }
    }

    pub(super) fn tail(&self, length: usize) -> Range<usize> {
        if self.tail == Tail::None { 0..0 } else { length - length % self.pool..length }
    }

    /// A row of positions.
    pub(super) fn expand(&self, length: usize, pool_ids: &[f64]) -> Vec<f64> {
        let mut row = vec![-1.0; self.width];
        let finished = (length / self.pool) as f64;
        let (pools, rest) = row.split_at_mut(self.places(length) * self.pool);
        let chosen = pools
            .chunks_mut(self.pool)
            .zip(pool_ids)
            .filter(|(_, id)| (0.0..finished).contains(id));
        for (tokens, id) in chosen {
            tokens
                .iter_mut()
                .zip(*id as usize * self.pool..)
                .for_each(|(x, token)| *x = token as f64);
        }
        rest.iter_mut().zip(self.tail(length)).for_each(|(x, token)| *x = token as f64);
        row
    }

    pub(super) fn counts(&self, lengths: &[usize]) -> Result<Expected> {
        let count = |length: &usize| {
            self.pools.min(length / self.pool) * self.pool + self.tail(*length).len()
        };
        Expected::whole(
            &self.outputs()[1],
            Rule::Exact,
            lengths.iter().map(|length| count(length) as f64),
        )
    }
}
