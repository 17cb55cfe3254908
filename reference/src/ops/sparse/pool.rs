//! `softmax_pool`: compresses each group of m tokens into one row.
//!
//! ```text
//! p   = softmax over the group's tokens of (gates + bias), in each channel
//! y   = Σ_t p[t] · values[t]
//! out = rotate(rms_norm(y))                 each step only if its inputs are given
//! ```
//!
//! `pooling` has these steps with their budgets.

use std::ops::Range;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::pooling::Pooler;
use crate::bind::{Binder, FLOAT_OR_E4M3, MAX_WIDTH};
use crate::confusion::Misread;
use crate::error::require;
use crate::params::{require_finite, required, within};
use crate::probe::Probe;
use crate::{
    Approximation, Confusion, DType, Element, Expected, Op, Output, Result, Rule, Scope, Tensor,
    Work,
};

pub struct SoftmaxPool;

impl Op for SoftmaxPool {
    const NAME: &str = "softmax_pool";
    const INPUTS: &[&str] = &[
        "values",
        "gates",
        "bias",
        "norm_weight",
        "rope_cos",
        "rope_sin",
        "state_values",
        "state_gates",
    ];
    const OUTPUTS: &[&str] = &["out", "state_values", "state_gates"];
    const CONFUSIONS: &[Confusion] = CONFUSIONS;
    const APPROXIMATIONS: &[Approximation] = &[];
    const PROBE: Option<Probe> = None;
    const IS_EXACT_WHEN_TIGHT: bool = false;

    type Params = Params;
    type Problem<'a> = Problem<'a>;

    fn expect(problem: &Problem, scope: &Scope) -> Result<Vec<Expected>> {
        let outputs = Self::outputs(problem);
        let rows = scope.tokens(problem.groups().len());
        let pooler = Pooler::new(problem, scope)?;
        let dtype = problem.out_type();
        let rule = Rule::independent(rows.len() * problem.width);
        let mut out = Expected::by_rows(&outputs[0], rule, &rows, |span, elements| {
            for (element, y) in elements.iter_mut().zip(pooler.row(rows[span])?) {
                *element = if outputs[0].exact { y.finish_rounded(dtype) } else { y.finish(dtype) };
            }
            Ok(())
        })?;
        if outputs[0].exact {
            out.widened = out.elements.iter().filter(|element| element.bound > 0.0).count();
        }

        let states = problem.states().zip(&outputs[1..]).map(|((stream, state), output)| {
            let rows = Vec::from_iter(problem.kept().map(|position| position % state.shape()[0]));
            Expected::by_rows(output, Rule::Values, &rows, |span, elements| {
                let (_, new, row) = problem.locate(stream, problem.kept().start + span);
                elements
                    .iter_mut()
                    .zip(new.row(row))
                    .for_each(|(x, value)| *x = Element::exact(value));
                Ok(())
            })
        });
        std::iter::once(Ok(out)).chain(states).collect()
    }

    fn outputs(problem: &Problem) -> Vec<Output> {
        let out =
            Output::float("out", problem.out_type(), &[problem.groups().len(), problem.width]);
        let out = Output {
            exact: problem.settings.rounding != Rounding::None,
            ..out.along(&["group", "channel"])
        };
        let states = problem.states().map(|(stream, state)| Output {
            in_place: true,
            ..Output::exact(stream.state_name, state.dtype(), state.shape())
                .along(&["row", "channel"])
        });
        std::iter::once(out).chain(states).collect()
    }

    fn work(_: &Problem) -> Work {
        Work::MEMORY_ONLY
    }

    fn bind<'a>(settings: Params, binder: &mut Binder<'a, '_>) -> Result<Problem<'a>> {
        let mut problem = Problem::bind_streams(settings, "values", binder)?;
        let has_gate_state = binder.get("state_gates").is_some();
        require!(
            problem.gates.is_some() || !has_gate_state,
            "`state_gates` is given without `gates`"
        );
        binder.define("D", problem.width, "`values`");
        binder.define("G", problem.groups().len(), "the groups that the tokens finish");
        problem.norm_weight = binder.optional("norm_weight", FLOAT_OR_E4M3, &["D"])?;
        if binder.get("rope_cos").or(binder.get("rope_sin")).is_some() {
            let mut angles = |name| binder.required(name, &[DType::F32], &["G", "n"]);
            problem.rope = Some([angles("rope_cos")?, angles("rope_sin")?]);
            let pairs = binder.size("n");
            let width = problem.width;
            require!(
                2 * pairs <= width,
                "`rope_cos` has {pairs} pairs, but there are {width} channels"
            );
        }
        Ok(problem)
    }

    fn params(problem: &Problem) -> Params {
        problem.settings.clone()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    /// Required. m, the tokens in a group.
    pub ratio: Option<usize>,
    /// A group also pools the one before it, and the inputs have C = 2D channels.
    pub overlap: bool,
    /// Added to the mean square in the RMS norm.
    pub norm_eps: f64,
    /// Which steps round to bf16 by definition.
    pub rounding: Rounding,
    /// The position of the first token. Above 0 it needs the state.
    pub start_pos: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Rounding {
    None,
    Bf16Pooled,
    Bf16Terms,
}

impl Default for Params {
    fn default() -> Self {
        Self { ratio: None, overlap: false, norm_eps: 1e-6, rounding: Rounding::None, start_pos: 0 }
    }
}

impl Params {
    pub fn ratio(&self) -> Result<usize> {
        within("ratio", required("ratio", self.ratio)?, 1..=MAX_WIDTH)
    }

    /// The groups that each result draws on. The state holds as many.
    pub fn span(&self) -> usize {
        1 + usize::from(self.overlap)
    }
}

/// The values or the gates: those of the call, and the ring of the last ones before it.
#[derive(Clone, Copy)]
pub struct Stream<'a> {
    pub name: &'static str,
    pub state_name: &'static str,
    pub new: Tensor<'a>,
    pub state: Option<Tensor<'a>>,
}

pub struct Problem<'a> {
    pub settings: Params,
    pub ratio: usize,
    pub values: Stream<'a>,
    pub gates: Option<Stream<'a>>,
    pub bias: Option<Tensor<'a>>,
    pub norm_weight: Option<Tensor<'a>>,
    /// Cosines and sines.
    pub rope: Option<[Tensor<'a>; 2]>,
    /// The channels of a pooled row, D.
    pub width: usize,
    /// The first of the D channels that a result takes from its own group, and from the one before.
    pub(super) first_own_channel: usize,
    pub(super) first_earlier_channel: usize,
}

impl<'a> Problem<'a> {
    /// Binds the values under this name, `gates` and `bias`.
    pub(super) fn bind_streams(
        settings: Params,
        name: &'static str,
        binder: &mut Binder<'a, '_>,
    ) -> Result<Self> {
        let ratio = settings.ratio()?;
        require_finite("norm_eps", settings.norm_eps)?;
        require!(
            settings.norm_eps >= 0.0,
            "`norm_eps` is {}; it cannot be negative",
            settings.norm_eps
        );
        within("start_pos", settings.start_pos, 0..=1 << 30)?;
        binder.define("m", ratio, "the size of a group");
        binder.define("L", ratio * settings.span(), "`ratio` and `overlap`");

        let new = binder.required(name, FLOAT_OR_E4M3, &["T", "C"])?;
        let state = binder.optional("state_values", &[new.dtype()], &["L", "C"])?;
        require!(
            state.is_some() || settings.start_pos == 0,
            "`start_pos` is above 0, and `state_values` is missing"
        );
        let gates =
            binder.optional("gates", FLOAT_OR_E4M3, &["T", "C"])?.map(|new| -> Result<Stream> {
                let state =
                    state.map(|_| binder.required("state_gates", &[new.dtype()], &["L", "C"]));
                Ok(Stream {
                    name: "gates",
                    state_name: "state_gates",
                    new,
                    state: state.transpose()?,
                })
            });
        let channels = binder.width("C")?;
        let halves = channels.is_multiple_of(settings.span());
        require!(halves, "`{name}` has {channels} channels; `overlap` needs an even number");
        let width = channels / settings.span();
        Ok(Self {
            width,
            first_own_channel: channels - width,
            first_earlier_channel: 0,
            settings,
            ratio,
            values: Stream { name, state_name: "state_values", new, state },
            gates: gates.transpose()?,
            bias: binder.optional("bias", FLOAT_OR_E4M3, &["m", "C"])?,
            norm_weight: None,
            rope: None,
        })
    }

    /// The positions of the call's tokens.
    pub fn tokens(&self) -> Range<usize> {
        self.settings.start_pos..self.settings.start_pos + self.values.new.shape()[0]
    }

    /// The groups that they finish.
    pub fn groups(&self) -> Range<usize> {
        self.tokens().start / self.ratio..self.tokens().end / self.ratio
    }

    /// The positions that the call stores in the state.
    pub fn kept(&self) -> Range<usize> {
        let Range { start, end } = self.tokens();
        start.max(end.saturating_sub(self.ratio * self.settings.span()))..end
    }

    /// The streams that have a state, with it.
    pub fn states(&self) -> impl Iterator<Item = (Stream<'a>, Tensor<'a>)> {
        let streams = [Some(self.values), self.gates].into_iter().flatten();
        streams.filter_map(|stream| Some((stream, stream.state?)))
    }

    /// The tensor and the row that hold a position.
    pub fn locate(&self, stream: Stream<'a>, position: usize) -> (&'static str, Tensor<'a>, usize) {
        match stream.state.filter(|_| position < self.settings.start_pos) {
            Some(state) => (stream.state_name, state, position % state.shape()[0]),
            None => (stream.name, stream.new, position - self.settings.start_pos),
        }
    }

    pub fn out_type(&self) -> DType {
        let stored = self.values.new.dtype();
        if self.settings.rounding != Rounding::None || stored.is_fp8() {
            DType::BF16
        } else {
            stored
        }
    }
}

const CONFUSIONS: &[Confusion] = &[
    Confusion::new("bias-ignored", "ignores the bias", |call| call.ignore("bias")),
    Confusion::new("norm-ignored", "applies no norm", |call| call.ignore("norm_weight")),
    Confusion::new("rope-ignored", "applies no rotation", |call| {
        call.ignore("rope_cos").and(call.ignore("rope_sin"))
    }),
    Confusion::computed(
        "overlap-halves-swapped",
        "takes the second half of the channels from the previous group",
        overlap_halves_swapped,
    ),
    Confusion::new("terms-not-rounded", "rounds only the pooled sum", |call| {
        call.set("rounding", "bf16_pooled")
    }),
    Confusion::new("terms-rounded", "rounds each weight and product", |call| {
        call.set("rounding", "bf16_terms")
    }),
];

fn overlap_halves_swapped(call: &Misread, scope: &Scope) -> Option<Vec<Expected>> {
    let mut problem = call.problem::<SoftmaxPool>().filter(|problem| problem.settings.overlap)?;
    std::mem::swap(&mut problem.first_own_channel, &mut problem.first_earlier_channel);
    SoftmaxPool::expect(&problem, scope).ok()
}
