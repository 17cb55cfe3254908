//! `causal_conv1d`: the short convolution in front of a recurrence. Each channel has its own taps.
//!
//! ```text
//! X         = the W - 1 inputs that the state holds, and then the sequence's tokens
//! out[i, c] = activation(bias[c] + Σ_u weight[c, u] · X[i + u, c])
//! ```
//!
//! The state then holds the end of X.

use ndarray::{Array2, Axis, concatenate, s};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::confusions;
use super::states::{Drafts, Sequence, States};
use crate::approx::{Approx, Budget};
use crate::bind::{Binder, FLOAT, finite_values, gather};
use crate::error::{refuse, require};
use crate::ops::activation::Activations;
use crate::precision::U32;
use crate::probe::Probe;
use crate::{
    Approximation, Confusion, DType, Element, Expected, Op, Output, Result, Rule, Scope, Tensor,
    Work,
};

pub struct CausalConv1d;

impl Op for CausalConv1d {
    const NAME: &str = "causal_conv1d";
    const INPUTS: &[&str] = &[
        "x",
        "weight",
        "bias",
        "cu_seqlens_q",
        "initial_state",
        "state",
        "state_indices",
        "has_initial_state",
        "num_accepted",
    ];
    const OUTPUTS: &[&str] = &["out", "final_state", "state"];
    const CONFUSIONS: &[Confusion] = confusions::OF_THE_CONVOLUTION;
    const APPROXIMATIONS: &[Approximation] = &[];
    const PROBE: Option<Probe> = None;

    type Params = Params;
    type Problem<'a> = Problem<'a>;

    fn expect(problem: &Problem, scope: &Scope) -> Result<Vec<Expected>> {
        problem.expect(scope, &|sequence| problem.history(sequence))
    }

    fn outputs(problem: &Problem) -> Vec<Output> {
        problem.outputs()
    }

    fn work(problem: &Problem) -> Work {
        let (written, all) = problem.states.share_written();
        Work::MEMORY_ONLY.using(&["state"], written, all)
    }

    fn bind<'a>(settings: Params, binder: &mut Binder<'a, '_>) -> Result<Problem<'a>> {
        let x = binder.required("x", FLOAT, &["T", "C"])?;
        let weight = binder.required("weight", FLOAT, &["C", "W"])?;
        let bias = binder.optional("bias", FLOAT, &["C"])?;
        let (channels, taps) = (binder.width("C")?, binder.width("W")?);
        require!(taps >= 2, "`weight` has {taps} tap; the least is 2");
        if binder.get("state").is_none() {
            binder.define("L", taps - 1, "`weight`");
        }
        let axes = if settings.conv_layout == ConvLayout::Lc { ["L", "C"] } else { ["C", "L"] };
        let states = States::bind(binder, &axes, settings.null_slot, Drafts::InOneSlot)?;
        let (name, length) = (states.input_name(), binder.width("L")?);
        require!(
            [x.dtype(), DType::F32].contains(&states.dtype()),
            "`{name}` is {}, which cannot hold the {} of `x`",
            states.dtype(),
            x.dtype()
        );
        require!(
            length + 1 >= taps,
            "`{name}` holds {length} inputs; {taps} taps need {}",
            taps - 1
        );
        let drafts = states.sequences.iter().enumerate().filter(|_| states.is_speculative);
        for (b, sequence) in drafts.filter(|(_, sequence)| sequence.source.is_some()) {
            let (accepted, tokens) = (sequence.accepted, sequence.tokens.len());
            let needed = accepted.max(tokens).saturating_add(taps - 2);
            require!(
                length >= needed,
                "`state` holds {length} inputs; sequence {b} needs {needed}, for a `num_accepted` of \
                 {accepted} and {tokens} tokens"
            );
        }
        Ok(Problem {
            settings,
            x,
            weight,
            bias,
            states,
            tokens: binder.size("T"),
            channels,
            taps,
            length,
        })
    }

    fn params(problem: &Problem) -> Params {
        problem.settings
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    /// The activation that is applied after the convolution and its bias.
    pub activation: ConvActivation,
    /// The axes of a state: inputs and channels, or channels and inputs.
    pub conv_layout: ConvLayout,
    /// A slot that stands for padding, as negative ones do. vLLM's is 0.
    pub null_slot: Option<i64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ConvActivation {
    #[default]
    None,
    Silu,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
pub enum ConvLayout {
    #[default]
    Lc,
    Cl,
}

#[derive(Clone)]
pub struct Problem<'a> {
    pub settings: Params,
    pub x: Tensor<'a>,
    pub weight: Tensor<'a>,
    pub bias: Option<Tensor<'a>>,
    pub states: States<'a>,
    pub tokens: usize,
    pub channels: usize,
    pub taps: usize,
    /// L, the inputs that a state has room for.
    pub length: usize,
}

/// Gives the W - 1 inputs before a sequence's tokens.
type History<'a> = &'a dyn Fn(&Sequence) -> Result<Array2<f64>>;

impl Problem<'_> {
    /// The number of inputs at the end of X that go to the front of the state. With drafts, the next call
    /// may start after any of them.
    pub fn kept(&self, sequence: &Sequence) -> usize {
        self.taps - 2 + if self.states.is_speculative { sequence.tokens.len() } else { 1 }
    }

    pub(super) fn outputs(&self) -> Vec<Output> {
        let axes: &[&str] = match self.settings.conv_layout {
            ConvLayout::Lc => &["slot", "offset", "channel"],
            ConvLayout::Cl => &["slot", "channel", "offset"],
        };
        let mut outputs = self.states.outputs(self.x, axes);
        outputs[0].axes = &["token", "channel"];
        outputs[1].exact = true;
        outputs
    }

    /// What an entry of the states holds before the call, as [L, C].
    pub(super) fn held(&self, entry: Option<usize>) -> Array2<f64> {
        let shape = (self.states.shape[0], self.states.shape[1]);
        let mut stored = Array2::zeros(shape);
        if let Some((tensor, entry)) = self.states.tensor.zip(entry) {
            for (row, into) in (entry * shape.0..).zip(stored.rows_mut()) {
                tensor.read(row * shape.1, into.into_slice().expect("rows are contiguous"));
            }
        }
        if self.settings.conv_layout == ConvLayout::Cl { stored.reversed_axes() } else { stored }
    }

    pub(super) fn history(&self, sequence: &Sequence) -> Result<Array2<f64>> {
        let first = sequence.accepted - 1;
        let history = self.held(sequence.source).slice_move(s![first..first + self.taps - 1, ..]);
        if let Some(x) = history.iter().find(|x| !x.is_finite()) {
            let (name, entry) = (self.states.input_name(), sequence.source.unwrap_or_default());
            refuse!("`{name}`[{entry}] holds {x}, and the call uses it");
        }
        Ok(history)
    }

    pub(super) fn expect(&self, scope: &Scope, history: History) -> Result<Vec<Expected>> {
        let [out, states] = &self.outputs()[..] else { unreachable!("there are two") };
        let mut tokens = scope.tokens(self.tokens);
        tokens.retain(|token| self.states.owner(*token).is_some_and(|owner| !owner.is_padding));
        let weight = gather("weight", self.weight, 0..self.channels)?;
        let bias =
            self.bias.map_or(Ok(vec![0.0; self.channels]), |bias| finite_values("bias", bias))?;
        let mut histories = std::collections::HashMap::new();
        for sequence in self.states.live().filter(|sequence| !sequence.tokens.is_empty()) {
            histories.insert(sequence.tokens.start, history(sequence)?);
        }
        let functions = Activations::new(self.x.dtype(), &scope.precision);

        let rule = Rule::independent(tokens.len() * self.channels);
        let out = Expected::by_rows(out, rule, &tokens, |place, row| {
            let token = tokens[place];
            let start = self.states.owner(token).map_or(0, |owner| owner.tokens.start);
            let window = self.inputs_before(&histories[&start], start..token + 1, self.taps)?;
            for (channel, element) in row.iter_mut().enumerate() {
                let taps = weight.row(channel).into_iter().zip(window.column(channel));
                let y = sum_of_taps(taps.map(|(w, x)| w * x), bias[channel], functions.kept);
                let is_silu = self.settings.activation == ConvActivation::Silu;
                *element = if is_silu { functions.silu(y, 1.0) } else { y }.finish(self.x.dtype());
            }
            Ok(())
        })?;
        Ok(vec![out, self.new_states(states, history)?])
    }

    /// The last `count` inputs of a history that is followed by these tokens.
    fn inputs_before(
        &self,
        history: &Array2<f64>,
        tokens: std::ops::Range<usize>,
        count: usize,
    ) -> Result<Array2<f64>> {
        let new = gather("x", self.x, tokens.end - count.min(tokens.len())..tokens.end)?;
        let old = history.slice(s![history.nrows() + new.nrows() - count.., ..]);
        Ok(concatenate(Axis(0), &[old, new.view()]).expect("both have all channels"))
    }

    /// Each state that is written, whole.
    fn new_states(&self, output: &Output, history: History) -> Result<Expected> {
        let stores =
            self.states.live().flat_map(|one| one.stores.iter().map(move |to| (one, to.entry)));
        let stores = Vec::from_iter(stores);
        let (rows, width) = (self.states.shape[0], self.states.shape[1]);
        let start = |row: usize| (stores[row / rows].1 * rows + row % rows) * width;
        let mut expected =
            Expected::new(output.name, Rule::Values, (stores.len() * rows, width), start)?;
        for ((sequence, entry), into) in
            stores.iter().zip(expected.flat_mut().chunks_mut(rows * width))
        {
            let kept = self.inputs_before(
                &history(sequence)?,
                sequence.tokens.clone(),
                self.kept(sequence),
            )?;
            let mut state = self.held(Some(*entry));
            state.slice_mut(s![..kept.nrows(), ..]).assign(&kept);
            let stored =
                if self.settings.conv_layout == ConvLayout::Cl { state.t() } else { state.view() };
            into.iter_mut().zip(stored).for_each(|(element, x)| *element = Element::exact(*x));
        }
        Ok(expected)
    }
}

/// A kernel may round each product, the bias and the sum to `kept`.
fn sum_of_taps(products: impl Iterator<Item = f64>, bias: f64, kept: DType) -> Approx {
    let rounding = |size: f64| Budget::kept_in(kept, size) + Budget::rounding(4.0 * U32, size);
    let sum = Approx::sum(products.chain([bias]).map(|term| Approx::new(term, rounding(term))));
    sum.with_error(rounding(sum.value))
}
