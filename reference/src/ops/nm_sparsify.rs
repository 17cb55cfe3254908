//! `nm_sparsify`: keeps n of every m entries along the last axis.
//!
//! An entry stays if fewer than n others of its group beat it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::bind::{Binder, FLOAT};
use crate::error::{refuse, require};
use crate::probe::Probe;
use crate::{Approximation, Confusion, Expected, Op, Output, Result, Rule, Scope, Tensor, Work};

const MAX_GROUP: usize = 256;

pub struct NmSparsify;

impl Op for NmSparsify {
    const NAME: &str = "nm_sparsify";
    const INPUTS: &[&str] = &["x"];
    const OUTPUTS: &[&str] = &["y"];
    const CONFUSIONS: &[Confusion] = CONFUSIONS;
    const APPROXIMATIONS: &[Approximation] = &[];
    const PROBE: Option<Probe> = None;

    type Params = Params;
    type Problem<'a> = Problem<'a>;

    fn expect(problem: &Problem, _: &Scope) -> Result<Vec<Expected>> {
        let Params { n, m, mode, ties } = problem.settings;
        let (rank, dropped): (fn(f64) -> f64, f64) = match mode {
            Mode::Score => (|x| x, f64::NEG_INFINITY),
            Mode::Magnitude => (f64::abs, 0.0),
        };
        let x = problem.x.to_vec();
        let y = x.chunks(problem.x.view.width().max(1)).flat_map(|row| row.chunks(m)).flat_map(
            |group| {
                let ranked = || group.iter().map(|x| rank(*x)).enumerate();
                let is_kept =
                    move |own| ranked().filter(|other| ties.beats(*other, own)).count() < n;
                ranked().map(move |own| if is_kept(own) { group[own.0] } else { dropped })
            },
        );
        Ok(vec![Expected::whole(&problem.output(), Rule::Values, y)?])
    }

    fn outputs(problem: &Problem) -> Vec<Output> {
        vec![problem.output()]
    }

    fn work(_: &Problem) -> Work {
        Work::MEMORY_ONLY
    }

    fn bind<'a>(settings: Params, binder: &mut Binder<'a, '_>) -> Result<Problem<'a>> {
        let Params { n, m, .. } = settings;
        require!((1..=MAX_GROUP).contains(&m), "`m` is {m}; the limits are 1 and {MAX_GROUP}");
        require!((1..=m).contains(&n), "`n` is {n}; the limits are 1 and `m`, which is {m}");
        let x = binder.any_shape("x", FLOAT)?;
        require!(!x.shape().is_empty(), "`x` has no axis");
        if let Some(at) = x.to_vec().iter().position(|x| x.is_nan()) {
            refuse!("`x`{:?} is NaN, which cannot be ranked", x.view.index_of(at));
        }
        Ok(Problem { settings, x })
    }

    fn params(problem: &Problem) -> Params {
        problem.settings.clone()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    /// Entries kept in each group.
    pub n: usize,
    /// Entries in a group.
    pub m: usize,
    /// `score` ranks by value and drops to -inf; `magnitude` ranks by size and drops to 0.
    pub mode: Mode,
    /// Which of several equal entries stay.
    pub ties: Ties,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    Score,
    Magnitude,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Ties {
    LowestIndex,
    KeepAll,
}

impl Default for Params {
    fn default() -> Self {
        Self { n: 2, m: 4, mode: Mode::Score, ties: Ties::LowestIndex }
    }
}

impl Ties {
    /// Whether one entry of a group beats another. Each is an index and a ranking value.
    pub(crate) fn beats(self, one: (usize, f64), other: (usize, f64)) -> bool {
        one.1 > other.1 || (self == Self::LowestIndex && one.1 == other.1 && one.0 < other.0)
    }
}

pub struct Problem<'a> {
    pub settings: Params,
    pub x: Tensor<'a>,
}

impl<'a> Problem<'a> {
    fn output(&self) -> Output {
        Output::exact("y", self.x.dtype(), self.x.shape())
    }
}

const CONFUSIONS: &[Confusion] = &[Confusion::new(
    "ties-all-kept",
    "keeps every tied entry, not those of lowest index",
    |call| call.set("ties", "keep_all"),
)];
