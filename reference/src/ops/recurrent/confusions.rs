//! Known misreadings of the recurrences and of the convolution.

use ndarray::{Array1, Array2, ArrayView1, Axis, s};

use super::budget::Readings;
use super::conv::{self, CausalConv1d, ConvActivation};
use super::delta::GatedDeltaRule;
use super::head::Head;
use super::recurrence::{Kind, Problem, Wanted};
use super::scan::SelectiveScan;
use super::states::{Sequence, States};
use crate::confusion::{Misread, Substitute};
use crate::ops::activation::{sigmoid, softplus};
use crate::{Confusion, Expected, Op, Scope};

type Confused = Option<Vec<Expected>>;

pub(super) const OF_THE_DELTA_RULE: &[Confusion] = &[
    Confusion::new(
        "other-state-layout",
        "keeps its states transposed (see `state_layout`)",
        |call| {
            let other = if call.params["state_layout"] == "KV" { "VK" } else { "KV" };
            call.set("state_layout", other)
        },
    ),
    Confusion::computed(
        "gate-as-decay",
        "takes `g` for the decay, not for its logarithm",
        |call, scope| {
            (call.params["gate"] == "log").then_some(())?;
            in_order(call, scope, |state, token| {
                *state *= &column(token.gamma);
                token.write(state, &token.k.dot(state))
            })
        },
    ),
    Confusion::computed("key-heads-interleaved", "gives head h the key head h mod Hk", interleaved),
    Confusion::computed(
        "prediction-before-decay",
        "predicts from the state before its decay",
        |call, scope| {
            in_order(call, scope, |state, token| {
                let predicted = token.k.dot(state);
                *state *= &column(token.alpha);
                token.write(state, &predicted)
            })
        },
    ),
    Confusion::computed(
        "decay-after-update",
        "decays the state after it writes to it",
        |call, scope| {
            in_order(call, scope, |state, token| {
                token.write(state, &token.k.dot(state));
                *state *= &column(token.alpha);
                token.q.dot(state)
            })
        },
    ),
    Confusion::computed(
        "output-before-update",
        "reads the state before it writes to it",
        |call, scope| {
            in_order(call, scope, |state, token| {
                *state *= &column(token.alpha);
                let out = token.q.dot(state);
                token.write(state, &token.k.dot(state));
                out
            })
        },
    ),
    Confusion::computed(
        "gate-along-values",
        "decays the value channels, not the key channels",
        |call, scope| {
            let problem = recurrence(call)?;
            let is_by_channel = matches!(problem.kind, Kind::Delta(gates) if gates.is_by_channel);
            (is_by_channel && problem.key_size == problem.value_size).then_some(())?;
            in_order(call, scope, |state, token| {
                *state *= &token.alpha;
                token.write(state, &token.k.dot(state))
            })
        },
    ),
    Confusion::computed(
        "gate-one-token-late",
        "takes the gate of the token before",
        |call, scope| {
            with_heads(call, scope, |head| {
                let earlier =
                    Vec::from_iter((0..head.tokens()).map(|token| token.saturating_sub(1)));
                head.gamma = head.gamma.select(Axis(0), &earlier);
            })
        },
    ),
    Confusion::computed(
        "gate-one-token-early",
        "takes the gate of the next token",
        |call, scope| {
            with_heads(call, scope, |head| {
                let later =
                    Vec::from_iter((1..=head.tokens()).map(|next| next.min(head.tokens() - 1)));
                head.gamma = head.gamma.select(Axis(0), &later);
            })
        },
    ),
    Confusion::new(
        "other-gate-formula",
        "takes one of the gates softplus and bounded for the other",
        |call| {
            let other = if call.params["gate"] == "bounded" { "softplus" } else { "bounded" };
            call.set("gate", other)
        },
    ),
    Confusion::computed(
        "beta-sigmoid-twice",
        "takes the sigmoid of a β that has had it",
        |call, scope| {
            let scale = call.params["beta_scale"].as_f64().filter(|scale| *scale != 0.0)?;
            with_heads(call, scope, |head| {
                head.beta.mapv_inplace(|beta| scale * sigmoid(beta / scale))
            })
        },
    ),
    Confusion::computed("beta-sigmoid-ignored", "takes the logit of β for β", |call, scope| {
        let scale =
            call.params["beta_scale"].as_f64().filter(|_| call.params["beta_sigmoid"] == true)?;
        with_heads(call, scope, |head| {
            head.beta.mapv_inplace(|beta| scale * (beta / (scale - beta)).ln())
        })
    }),
    Confusion::new("beta-scale-ignored", "does not multiply by `beta_scale`", |call| {
        call.ignore_scales(&["beta_scale"])
    }),
    Confusion::new("scale-ignored", "does not multiply by `scale`", |call| call.set("scale", 1.0)),
    Confusion::new("eps-outside-the-root", "divides q and k by max(norm, eps)", |call| {
        // The two differ only for norms near eps.
        let eps = call.params["eps"].as_f64().filter(|_| call.params["qk_l2norm"] == true)?;
        call.set("eps", eps * eps)
    }),
    INITIAL_STATE_IGNORED,
    ACCEPTED_ONE_TOO_MANY,
    ACCEPTED_IGNORED,
];

pub(super) const OF_THE_SCAN: &[Confusion] = &[
    Confusion::computed("groups-interleaved", "gives head h the group h mod G", interleaved),
    Confusion::computed(
        "a-as-logarithm",
        "takes `a` for A_log, and decays by -exp(a)",
        |call, scope| {
            let mut problem = recurrence(call)?;
            let Kind::Scan(gates) = &mut problem.kind else { return None };
            let a = Substitute::new(gates.a, |a| -a.exp());
            gates.a = a.tensor();
            problem.expect(scope).ok()
        },
    ),
    Confusion::computed(
        "bias-after-softplus",
        "adds `dt_bias` after the softplus",
        |call, scope| {
            let bias = call.inputs.get("dt_bias").filter(|_| call.params["dt_softplus"] == true)?;
            let problem = recurrence(call)?;
            let Kind::Scan(gates) = problem.kind else { return None };
            let read = |sequence: &Sequence, number: usize| {
                let mut head = Head::read(&problem, sequence, number)?;
                let dt = |token: usize| gates.dt.get(token * problem.heads + number);
                let step = |token| gates.settings.clamped(softplus(dt(token)) + bias.get(number));
                head.beta = sequence.tokens.clone().map(step).collect();
                head.gamma = column((&head.beta * gates.a.get(number)).view());
                Ok(head)
            };
            problem.expect_with(scope, &read, None).ok()
        },
    ),
    Confusion::computed("skip-times-step", "multiplies the term `d x` by Δ too", |call, scope| {
        let mut problem = recurrence(call)?;
        let Kind::Scan(gates) = &mut problem.kind else { return None };
        gates.is_skip_stepped = gates.d.map(|_| true)?;
        problem.expect(scope).ok()
    }),
    Confusion::new("b-and-c-swapped", "writes with `c` and reads with `b`", |call| {
        call.inputs.swap("b", "c")
    }),
    Confusion::new("step-limits-ignored", "does not clamp Δ to `dt_min` and `dt_max`", |call| {
        call.set("dt_min", 0.0).into_iter().chain(call.set("dt_max", ())).next()
    }),
    Confusion::new("dt-bias-ignored", "ignores `dt_bias`", |call| call.ignore("dt_bias")),
    Confusion::new("skip-ignored", "leaves out the term `d x`", |call| call.ignore("d")),
    INITIAL_STATE_IGNORED,
    ACCEPTED_ONE_TOO_MANY,
    ACCEPTED_IGNORED,
];

pub(super) const OF_THE_CONVOLUTION: &[Confusion] = &[
    Confusion::computed(
        "taps-reversed",
        "takes the first tap for the newest token",
        |call, scope| with_taps(call, scope, <[f64]>::reverse),
    ),
    Confusion::computed(
        "input-added",
        "adds x to the sum, as Inkling's convolution does",
        |call, scope| with_taps(call, scope, |taps| taps[taps.len() - 1] += 1.0),
    ),
    Confusion::computed(
        "other-conv-layout",
        "keeps its states transposed (see `conv_layout`)",
        |call, scope| {
            with_history(call, scope, |problem, sequence| {
                let held = problem.held(sequence.source);
                let shape = held.dim();
                let other = match problem.settings.conv_layout {
                    conv::ConvLayout::Lc => Array1::from_iter(held)
                        .into_shape_with_order((shape.1, shape.0))
                        .ok()?
                        .reversed_axes(),
                    conv::ConvLayout::Cl => {
                        Array1::from_iter(held.reversed_axes()).into_shape_with_order(shape).ok()?
                    }
                };
                Some(other.slice_move(s![sequence.accepted - 1.., ..]))
            })
        },
    ),
    Confusion::computed(
        "end-of-state-read",
        "reads the last inputs of a longer state, not the first",
        |call, scope| {
            with_history(call, scope, |problem, sequence| {
                let first = Some(problem.length + 1 - problem.taps).filter(|first| *first > 0)?;
                Some(problem.held(sequence.source).slice_move(s![first.., ..]))
            })
        },
    ),
    Confusion::computed(
        "history-of-another-sequence",
        "reads on into the sequence before",
        |call, scope| {
            with_history(call, scope, |problem, sequence| {
                let mut history = problem.history(sequence).ok()?;
                for (row, token) in
                    history.rows_mut().into_iter().rev().zip((0..sequence.tokens.start).rev())
                {
                    Array1::from(problem.x.row(token)).assign_to(row);
                }
                Some(history)
            })
        },
    ),
    Confusion::computed(
        "outputs-stored",
        "stores its outputs as the state, not its inputs",
        outputs_stored,
    ),
    Confusion::computed("bias-after-activation", "adds the bias after the SiLU", |call, scope| {
        let mut problem = call.problem::<CausalConv1d>()?;
        let bias =
            problem.bias.take().filter(|_| problem.settings.activation == ConvActivation::Silu)?;
        let mut expected = CausalConv1d::expect(&problem, scope).ok()?;
        let roundoff = problem.x.dtype().roundoff();
        for (element, bias) in expected[0].flat_mut().iter_mut().zip(bias.to_vec().iter().cycle()) {
            element.value += bias;
            let rounding = (roundoff * element.value.abs()) as f32;
            (element.bound, element.sigma) = (element.bound + rounding, element.sigma + rounding);
        }
        Some(expected)
    }),
    Confusion::new("activation-ignored", "leaves out the SiLU", |call| {
        call.set("activation", "none")
    }),
    INITIAL_STATE_IGNORED,
    ACCEPTED_IGNORED,
];

const INITIAL_STATE_IGNORED: Confusion =
    Confusion::computed("initial-state-ignored", "starts every sequence from 0", |call, scope| {
        with_states(call, scope, |sequence, _| sequence.source.take().map(drop))
    });

const ACCEPTED_ONE_TOO_MANY: Confusion = Confusion::computed(
    "accepted-one-too-many",
    "starts from the column `num_accepted`, not from the one before",
    |call, scope| {
        with_states(call, scope, |sequence, slots| {
            sequence.source = Some(*slots?.get(sequence.accepted)? as usize);
            Some(())
        })
    },
);

const ACCEPTED_IGNORED: Confusion = Confusion::computed(
    "accepted-ignored",
    "starts as if one token had been accepted, whatever `num_accepted` says",
    |call, scope| {
        with_states(call, scope, |sequence, slots| {
            sequence.source = slots.map(|slots| slots[0] as usize).or(sequence.source);
            (std::mem::replace(&mut sequence.accepted, 1) != 1).then_some(())
        })
    },
);

/// Of either operation: they have no input in common that is required.
fn recurrence<'a>(call: &Misread<'a>) -> Option<Problem<'a>> {
    call.problem::<GatedDeltaRule>().or_else(|| call.problem::<SelectiveScan>())
}

/// `change` gets each live sequence, and its row of a `state_indices` with columns. It must change one.
fn with_states(
    call: &Misread,
    scope: &Scope,
    change: impl Fn(&mut Sequence, Option<&[f64]>) -> Option<()>,
) -> Confused {
    let table = call.inputs.get("state_indices").filter(|table| table.shape().len() == 2);
    let apply = |states: &mut States| {
        let live = states.sequences.iter_mut().enumerate().filter(|(_, one)| one.source.is_some());
        let changed =
            live.filter_map(|(b, one)| change(one, table.map(|table| table.row(b)).as_deref()));
        (changed.count() > 0).then_some(())
    };
    if let Some(mut problem) = recurrence(call) {
        apply(&mut problem.states)?;
        return problem.expect(scope).ok();
    }
    let mut problem = call.problem::<CausalConv1d>()?;
    apply(&mut problem.states)?;
    CausalConv1d::expect(&problem, scope).ok()
}

fn with_heads(call: &Misread, scope: &Scope, change: impl Fn(&mut Head) + Sync) -> Confused {
    let problem = recurrence(call)?;
    let read = |sequence: &Sequence, number: usize| {
        let mut head = Head::read(&problem, sequence, number)?;
        change(&mut head);
        Ok(head)
    };
    problem.expect_with(scope, &read, None).ok()
}

fn interleaved(call: &Misread, scope: &Scope) -> Confused {
    let problem = recurrence(call).filter(|own| (2..own.heads).contains(&own.key_heads))?;
    let read = |sequence: &Sequence, head: usize| {
        Head::read_with_keys_of(&problem, sequence, head, head % problem.key_heads)
    };
    problem.expect_with(scope, &read, None).ok()
}

/// One token of one head.
struct Token<'a> {
    q: ArrayView1<'a, f64>,
    k: ArrayView1<'a, f64>,
    v: ArrayView1<'a, f64>,
    gamma: ArrayView1<'a, f64>,
    alpha: ArrayView1<'a, f64>,
    beta: f64,
}

impl Token<'_> {
    /// Writes what the value has beyond the prediction, and returns what the query then reads.
    fn write(&self, state: &mut Array2<f64>, predicted: &Array1<f64>) -> Array1<f64> {
        let w = (&self.v - predicted) * self.beta;
        state.rows_mut().into_iter().zip(self.k).for_each(|(mut row, k)| row.scaled_add(*k, &w));
        self.q.dot(state)
    }
}

fn column(values: ArrayView1<f64>) -> Array2<f64> {
    values.insert_axis(Axis(1)).to_owned()
}

/// `step` takes the state through one token, and returns that token's output.
fn in_order(
    call: &Misread,
    scope: &Scope,
    step: impl Fn(&mut Array2<f64>, &Token) -> Array1<f64> + Sync,
) -> Confused {
    let problem = recurrence(call)?;
    let rerun = |head: &Head, wanted: &Wanted| {
        let (alpha, mut state) = (head.alpha(), head.initial.clone());
        let mut out = Array2::zeros(head.v.dim());
        let mut states = Vec::from_iter(wanted.states.contains(&0).then(|| state.clone()));
        for t in 0..head.tokens() {
            let [q, k, v, gamma, alpha] =
                [&head.q, &head.k, &head.v, &head.gamma, &alpha].map(|x| x.row(t));
            let token = Token { q, k, v, gamma, alpha, beta: head.beta[t] };
            out.row_mut(t).assign(&step(&mut state, &token));
            states.extend(wanted.states.contains(&(t + 1)).then(|| state.clone()));
        }
        Readings { out: out.select(Axis(0), &wanted.tokens), states }
    };
    let read = |sequence: &Sequence, head: usize| Head::read(&problem, sequence, head);
    problem.expect_with(scope, &read, Some(&rerun)).ok()
}

fn with_taps(call: &Misread, scope: &Scope, change: fn(&mut [f64])) -> Confused {
    let mut problem = call.problem::<CausalConv1d>()?;
    let mut taps = problem.weight.to_vec();
    taps.chunks_mut(problem.taps).for_each(change);
    let weight = Substitute::of_values(crate::DType::F64, problem.weight.shape(), &taps);
    problem.weight = weight.tensor();
    CausalConv1d::expect(&problem, scope).ok()
}

/// `read` gives the inputs that a sequence's outputs see before its tokens, and maybe more after them.
/// What such a kernel stores is not held against it.
fn with_history(
    call: &Misread,
    scope: &Scope,
    read: fn(&conv::Problem, &Sequence) -> Option<Array2<f64>>,
) -> Confused {
    let problem = call.problem::<CausalConv1d>()?;
    let history = |sequence: &Sequence| {
        let inputs = read(&problem, sequence).filter(|inputs| {
            inputs.iter().take((problem.taps - 1) * problem.channels).all(|x| x.is_finite())
        });
        let inputs = inputs.ok_or_else(|| crate::Error::new("it explains nothing"))?;
        Ok(inputs.slice_move(s![..problem.taps - 1, ..]))
    };
    let mut expected = problem.expect(scope, &history).ok()?;
    expected.truncate(1);
    Some(expected)
}

fn outputs_stored(call: &Misread, scope: &Scope) -> Confused {
    let problem = call.problem::<CausalConv1d>()?;
    let mut expected = CausalConv1d::expect(&problem, scope).ok()?;
    let all = CausalConv1d::expect(&problem, &Scope::default()).ok()?.swap_remove(0);
    let mut outputs = vec![0.0; problem.x.view.count()];
    for (start, row) in all.starts.iter().zip(all.elements.rows()) {
        outputs[*start..].iter_mut().zip(row).for_each(|(y, element)| *y = element.value);
    }
    let outputs = Substitute::of_values(crate::DType::F64, problem.x.shape(), &outputs);
    let confused = conv::Problem { x: outputs.tensor(), ..problem.clone() };
    let mut states = CausalConv1d::expect(&confused, scope).ok()?.swap_remove(1);
    // The kernel's own outputs are a few roundings from the exact ones.
    let error = all.elements.iter().fold(0.0, |most, element| element.bound.max(most));
    states.rule = crate::Rule::independent(1);
    states
        .flat_mut()
        .iter_mut()
        .for_each(|element| (element.bound, element.sigma) = (error, error));
    expected[1] = states;
    Some(expected)
}
