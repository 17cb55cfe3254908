//! Known misreadings of `rms_norm`.

use super::{RmsNorm, maths};
use crate::approx::{Approx, sum_error};
use crate::confusion::Misread;
use crate::{Confusion, Element, Expected, Op, Scope};

pub(super) const ALL: &[Confusion] = &[
    Confusion::new(
        "weight-offset-ignored",
        "multiplies by the weight, not by 1 + weight",
        |call| set_with(call, "weight", "weight_offset", 0.0),
    ),
    Confusion::new("weight-offset-added", "multiplies by 1 + weight, not by the weight", |call| {
        set_with(call, "weight", "weight_offset", 1.0)
    }),
    Confusion::new("weight-ignored", "ignores the weight", |call| call.ignore("weight")),
    Confusion::new("gate-ignored", "ignores the gate", |call| call.ignore("gate")),
    Confusion::new("gate-before-norm", "applies the gate before it normalises", |call| {
        set_with(call, "gate", "gate_order", "before")
    }),
    Confusion::new("gate-after-norm", "applies the gate after it normalises", |call| {
        set_with(call, "gate", "gate_order", "after")
    }),
    Confusion::new("gate-silu", "applies SiLU to the gate", |call| {
        set_with(call, "gate", "gate_activation", "silu")
    }),
    Confusion::new("gate-sigmoid", "applies the sigmoid to the gate", |call| {
        set_with(call, "gate", "gate_activation", "sigmoid")
    }),
    Confusion::new("mean-not-subtracted", "does not subtract the row's mean", |call| {
        call.set("center", false)
    }),
    Confusion::new("mean-subtracted", "subtracts the row's mean, as a layer norm does", |call| {
        call.set("center", true)
    }),
    Confusion::new("eps-1e-5", "takes 1e-5 for `eps`", |call| call.set("eps", 1e-5)),
    Confusion::new("eps-1e-6", "takes 1e-6 for `eps`", |call| call.set("eps", 1e-6)),
    Confusion::computed(
        "eps-outside-root",
        "adds `eps` to the root, not under it",
        eps_outside_root,
    ),
    Confusion::computed("one-mean-for-all-heads", "takes the mean over all heads", one_mean),
    Confusion::computed(
        "residual-not-stored",
        "returns the residual as it came, without `x`",
        residual_not_stored,
    ),
];

/// Sets a parameter that matters only beside an input.
fn set_with(
    call: &mut Misread,
    input: &str,
    param: &str,
    value: impl Into<serde_json::Value>,
) -> Option<()> {
    call.inputs.get(input).and(call.set(param, value))
}

fn eps_outside_root(call: &Misread, scope: &Scope) -> Option<Vec<Expected>> {
    let problem = call.problem::<RmsNorm>()?;
    let outputs = maths::expect(&problem, scope, |norm, row| {
        let mean_square = norm.mean_square(row)?;
        let divisor = mean_square.value.sqrt() + problem.settings.eps;
        let squared = Approx::new(divisor * divisor, mean_square.error());
        Ok(squared.rsqrt(sum_error::root_of_squares(problem.width)))
    });
    outputs.ok()
}

fn one_mean(call: &Misread, scope: &Scope) -> Option<Vec<Expected>> {
    let problem = call.problem::<RmsNorm>().filter(|problem| problem.heads > 1)?;
    let heads = problem.heads;
    let outputs = maths::expect(&problem, scope, |norm, row| {
        let first = row - row % heads;
        let means = (first..first + heads).map(|row| norm.mean_square(row));
        let sum = Approx::sum(means.collect::<Result<Vec<_>, _>>()?);
        Ok(norm.with_eps(sum * (heads as f64).recip()))
    });
    outputs.ok()
}

fn residual_not_stored(call: &Misread, scope: &Scope) -> Option<Vec<Expected>> {
    let given = call.inputs.get("residual")?;
    let mut outputs = RmsNorm::expect(&call.problem::<RmsNorm>()?, scope).ok()?;
    let stored = outputs.last_mut()?;
    for (start, mut row) in stored.starts.iter().zip(stored.elements.rows_mut()) {
        (*start..).zip(&mut row).for_each(|(at, x)| *x = Element::exact(given.get(at)));
    }
    Some(outputs)
}
