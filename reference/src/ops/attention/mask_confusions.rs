//! What `attention` gives if a mask or the spans are misread. `confusions` has their names.

use super::mask::Columns;
use super::{Attention, Mask, Problem};
use crate::confusion::{Misread, Substitute};
use crate::{DType, Expected, Op, Scope};

type Outputs = Option<Vec<Expected>>;

pub(super) fn inverted(call: &Misread, scope: &Scope) -> Outputs {
    let mask = call.inputs.get("mask").filter(|mask| !mask.dtype().is_float())?;
    with_entries(call, scope, &Substitute::if_small(mask, |entry| f64::from(entry == 0.0))?)
}

pub(super) fn added(call: &Misread, scope: &Scope) -> Outputs {
    let mask = call.inputs.get("mask").filter(|mask| !mask.dtype().is_float())?;
    with_entries(call, scope, &Substitute::if_small(mask, |entry| entry)?.converted(DType::F16))
}

pub(super) fn scaled(call: &Misread, scope: &Scope) -> Outputs {
    let mask = call.inputs.get("mask").filter(|mask| mask.dtype().is_float())?;
    let (scale, lowest) = (call.params["scale"].as_f64()?, -mask.dtype().largest());
    let change = |entry: f64| if entry <= lowest { entry } else { entry * scale };
    with_entries(call, scope, &Substitute::if_small(mask, change)?)
}

pub(super) fn capped(call: &Misread, scope: &Scope) -> Outputs {
    call.params["softcap"].as_f64().filter(|cap| *cap > 0.0)?;
    with_mask(call, scope, |mask| Some(Mask { is_capped: true, ..mask }))
}

pub(super) fn of_head_0(call: &Misread, scope: &Scope) -> Outputs {
    with_mask(call, scope, |mask| {
        (mask.tensor.shape()[1] > 1).then_some(Mask { readers: usize::MAX, ..mask })
    })
}

pub(super) fn of_sequence_0(call: &Misread, scope: &Scope) -> Outputs {
    with_mask(call, scope, |mask| {
        (mask.tensor.shape()[0] > 1).then_some(Mask { sharers: usize::MAX, ..mask })
    })
}

pub(super) fn from_key_0(call: &Misread, scope: &Scope) -> Outputs {
    with_mask(call, scope, |mask| {
        (mask.keys == Columns::Newest).then_some(Mask { keys: Columns::Oldest, ..mask })
    })
}

pub(super) fn spans_merged(call: &Misread, scope: &Scope) -> Outputs {
    with_spans(call, scope, |problem| {
        for spans in problem.sequences.iter_mut().map(|sequence| &mut sequence.spans) {
            spans.sort_by_key(|span| span.start);
            spans.dedup_by(|later, earlier| {
                let touches = later.start <= earlier.end;
                earlier.end = if touches { earlier.end.max(later.end) } else { earlier.end };
                touches
            });
        }
    })
}

pub(super) fn spans_longer(call: &Misread, scope: &Scope) -> Outputs {
    with_spans(call, scope, |problem| {
        let spans = problem.sequences.iter_mut().flat_map(|sequence| &mut sequence.spans);
        spans.for_each(|span| span.end = span.end.saturating_add(1));
    })
}

pub(super) fn spans_lift_window(call: &Misread, scope: &Scope) -> Outputs {
    with_spans(call, scope, |problem| problem.spans_lift_window = true)
}

fn with_entries(call: &Misread, scope: &Scope, entries: &Substitute) -> Outputs {
    with_mask(call, scope, |mask| Some(Mask { tensor: entries.tensor(), ..mask }))
}

fn with_mask<'a>(
    call: &Misread<'a>,
    scope: &Scope,
    change: impl FnOnce(Mask<'a>) -> Option<Mask<'a>>,
) -> Outputs {
    call.inputs.get("mask")?;
    let mut problem = call.problem::<Attention>()?;
    problem.mask = Some(change(problem.mask?)?);
    Attention::expect(&problem, scope).ok()
}

fn with_spans(call: &Misread, scope: &Scope, change: fn(&mut Problem)) -> Outputs {
    call.inputs.get("spans")?;
    let mut problem = call.problem::<Attention>()?;
    change(&mut problem);
    Attention::expect(&problem, scope).ok()
}
