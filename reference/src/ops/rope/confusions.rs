//! Known misreadings of `rope`.

use super::{Rope, Style};
use crate::confusion::Misread;
use crate::{Confusion, Expected, Op, Scope};

pub(super) const ALL: &[Confusion] = &[
    Confusion::new("style-neox", "pairs each channel with the one R/2 further on", |call| {
        call.set("style", "neox")
    }),
    Confusion::new("style-interleaved", "pairs neighbouring channels", |call| {
        call.set("style", "interleaved")
    }),
    Confusion::new(
        "angle-exact",
        "does not round the angle to f32 (if it never does, declare fixed angle \"exact\")",
        |call| call.inputs.get("inv_freq").and(call.set("angle", "exact")),
    ),
    Confusion::new(
        "angle-f32",
        "rounds the angle to f32 (if it always does, declare fixed angle \"f32\")",
        |call| call.inputs.get("inv_freq").and(call.set("angle", "f32")),
    ),
    Confusion::new("sections-interleaved", "takes the three rows of positions in turn", |call| {
        set_section_order(call, true)
    }),
    Confusion::new("sections-in-blocks", "takes the three rows of positions in blocks", |call| {
        set_section_order(call, false)
    }),
    Confusion::new("rotary-offset-ignored", "starts the rotation at channel 0", |call| {
        call.set("rotary_offset", 0)
    }),
    Confusion::new("attention-factor-ignored", "ignores `attention_factor`", |call| {
        call.ignore_scales(&["attention_factor"])
    }),
    Confusion::new("sin-negated", "rotates in the opposite direction", |call| {
        call.set("inverse", !call.params["inverse"].as_bool()?)
    }),
    Confusion::computed(
        "pairs-written-as-halves",
        "reads neighbouring channels as a pair, but writes the pairs as two halves",
        pairs_written_as_halves,
    ),
];

fn set_section_order(call: &mut Misread, is_interleaved: bool) -> Option<()> {
    call.params["mrope_section"].as_array()?;
    call.set("mrope_interleaved", is_interleaved)
}

fn pairs_written_as_halves(call: &Misread, scope: &Scope) -> Option<Vec<Expected>> {
    let mut problem = call.problem::<Rope>().filter(|it| it.written_style == Style::Interleaved)?;
    problem.written_style = Style::Neox;
    Rope::expect(&problem, scope).ok()
}
