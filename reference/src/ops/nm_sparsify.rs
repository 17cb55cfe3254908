//! `nm_sparsify`: keeps n of every m entries along the last axis.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::bind::{Binder, FLOAT};
use crate::confusion::Confusion;
use crate::error::{refuse, require};
use crate::operation::{parse_params, to_params};
use crate::{Expected, Inputs, Operation, Output, Params, Result, Rule, Tensor};

const MAX_GROUP: usize = 256;

pub(crate) const OPERATION: Operation = Operation {
    name: "nm_sparsify",
    inputs: &["x"],
    outputs: &["y"],
    signature: |params, inputs| {
        let problem = Problem::bind(params, inputs)?;
        Ok((to_params(&problem.settings), vec![problem.output()]))
    },
    expect: |params, inputs, _| Ok(vec![Problem::bind(params, inputs)?.expect()?]),
    confusions: &[Confusion {
        name: "ties-all-kept",
        explanation: "keeps every tied entry, not those of lowest index",
        misread: |call| call.set("ties", "keep_all"),
    }],
    ..Operation::with_settings::<Settings>()
};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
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

impl Default for Settings {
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
    pub settings: Settings,
    pub x: Tensor<'a>,
}

impl<'a> Problem<'a> {
    pub fn bind(params: &Params, inputs: &Inputs<'a>) -> Result<Self> {
        let settings @ Settings { n, m, .. } = parse_params(params)?;
        require!((1..=MAX_GROUP).contains(&m), "`m` is {m}; the limits are 1 and {MAX_GROUP}");
        require!((1..=m).contains(&n), "`n` is {n}; the limits are 1 and `m`, which is {m}");
        let x = Binder::new(inputs, &["x"])?.any_shape("x", FLOAT)?;
        require!(!x.shape().is_empty(), "`x` has no axis");
        if let Some(at) = x.to_vec().iter().position(|x| x.is_nan()) {
            refuse!("`x`{:?} is NaN, which cannot be ranked", x.view.index_of(at));
        }
        Ok(Self { settings, x })
    }

    fn output(&self) -> Output {
        Output::exact("y", self.x.dtype(), self.x.shape())
    }

    fn expect(&self) -> Result<Expected> {
        let Settings { n, m, mode, ties } = self.settings;
        let (rank, dropped): (fn(f64) -> f64, f64) = match mode {
            Mode::Score => (|x| x, f64::NEG_INFINITY),
            Mode::Magnitude => (f64::abs, 0.0),
        };
        let x = self.x.to_vec();
        let y =
            x.chunks(self.x.view.width().max(1)).flat_map(|row| row.chunks(m)).flat_map(|group| {
                let ranked = || group.iter().map(|x| rank(*x)).enumerate();
                let is_kept =
                    move |own| ranked().filter(|other| ties.beats(*other, own)).count() < n;
                ranked().map(move |own| if is_kept(own) { group[own.0] } else { dropped })
            });
        Expected::whole(&self.output(), Rule::Values, y)
    }
}
