//! The known misreadings of `fused_moe`.

use super::experts::{self, Steps};
use super::fused::{ExpertWeights, FusedMoe};
use crate::confusion::{Misread, Substitute};
use crate::weights::Matrix;
use crate::weights::confusions::{TakesWeights, with_weight_confusions};
use crate::{Confusion, Expected, Op, Scope};

pub(super) const ALL: &[Confusion] = with_weight_confusions![
    FusedMoe;
    Confusion::computed("gate-and-up-swapped", "takes each up projection for the gate", |call, scope| {
        (call.params["activation"] != "relu2").then_some(())?;
        with_steps(call, scope, |steps| steps.gated = |gating, gate, up| gating.apply(up, gate))
    }),
    Confusion::new("bias-ignored", "adds no bias", |call| {
        call.ignore("w1_bias").or(call.ignore("w2_bias"))
    }),
    Confusion::computed(
        "routing-weights-ignored",
        "does not multiply by `topk_weights`",
        routing_weights_ignored,
    ),
    Confusion::new("layout-halves", "takes the first half of `w1` for the gates", |call| {
        call.set("layout", "halves")
    }),
    Confusion::new("layout-interleaved", "takes the even rows of `w1` for the gates", |call| {
        call.set("layout", "interleaved")
    }),
    Confusion::new("activation-silu", "applies SiLU", |call| call.set("activation", "silu")),
    Confusion::new("activation-gelu", "applies the exact GELU", |call| call.set("activation", "gelu")),
    Confusion::new("activation-gelu-tanh", "applies the GELU that is approximated with tanh", |call| {
        call.set("activation", "gelu_tanh")
    }),
    Confusion::new("limit-ignored", "ignores `limit`", |call| call.set("limit", ())),
    Confusion::new("alpha-ignored", "ignores `alpha`", |call| call.ignore_scales(&["alpha"])),
    Confusion::new("up-offset-ignored", "ignores `up_offset`", |call| call.set("up_offset", 0.0)),
    Confusion::computed("gate-clamped-below", "clamps the gate from below too", |call, scope| {
        call.params["limit"].as_f64()?;
        with_steps(call, scope, |steps| {
            steps.gated = |gating, gate, up| gating.apply(gating.within_limit(gate), up);
        })
    }),
    Confusion::computed(
        "gate-clamped-late",
        "clamps the gate after its activation, not before",
        |call, scope| {
            call.params["limit"].as_f64()?;
            with_steps(call, scope, |steps| {
                steps.gated =
                    |gating, gate, up| gating.times_up(gating.below_limit(gating.function(gate)), up);
            })
        },
    ),
    Confusion::computed("relu-not-squared", "does not square the ReLU", |call, scope| {
        (call.params["activation"] == "relu2").then_some(())?;
        with_steps(call, scope, |steps| {
            steps.gated = |gating, gate, _| gating.finish(gating.function(gate));
        })
    }),
    Confusion::computed("bias-not-weighted", "adds `w2_bias` after the routing weight", |call, scope| {
        call.inputs.get("w2_bias")?;
        with_steps(call, scope, |steps| steps.bias_factor = |_| 1.0)
    }),
    Confusion::computed(
        "h-not-quantized",
        "quantizes `x`, but not the input of the second product",
        |call, scope| {
            call.problem::<FusedMoe>()?.settings.quantizes_activations().then_some(())?;
            with_steps(call, scope, |steps| steps.requantizers[1] = None)
        },
    ),
    Confusion::computed(
        "activations-not-quantized",
        "quantizes no activations (judge a weight-only fallback with `a_format` float, or as fp8_w8a16)",
        |call, scope| {
            call.problem::<FusedMoe>()?.settings.quantizes_activations().then_some(())?;
            with_steps(call, scope, |steps| steps.requantizers = [None; 2])
        },
    ),
];

impl TakesWeights for FusedMoe {
    fn matrices<'a, 'b>(problem: &'b mut Self::Problem<'a>) -> Vec<&'b mut Matrix<'a>> {
        let matrix = |weights: &'b mut ExpertWeights<'a>| match weights {
            ExpertWeights::Formatted(matrix) => Some(matrix),
            ExpertWeights::Floats(_) => None,
        };
        [&mut problem.w1, &mut problem.w2].into_iter().filter_map(matrix).collect()
    }
}

fn with_steps(call: &Misread, scope: &Scope, change: fn(&mut Steps)) -> Option<Vec<Expected>> {
    let problem = call.problem::<FusedMoe>()?;
    let mut steps = Steps::of(&problem);
    change(&mut steps);
    Some(vec![experts::expect(&problem, scope, &steps).ok()?])
}

fn routing_weights_ignored(call: &Misread, scope: &Scope) -> Option<Vec<Expected>> {
    let ones = Substitute::new(call.inputs.get("topk_weights")?, |_| 1.0);
    let mut problem = call.problem::<FusedMoe>()?;
    problem.topk_weights = ones.tensor();
    FusedMoe::expect(&problem, scope).ok()
}
