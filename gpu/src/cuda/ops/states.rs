//! The states of a recurrent layer, as `states.cuh` takes them.

use anyhow::Result;
use kernproof_reference::ops::recurrent::states;

use super::{Planner, int};
use crate::cuda::args::{CType, Tensor, c_struct};

c_struct!(States {
    /// The states that are read, and those that are written.
    from: Tensor,
    to: Tensor,
    offsets: Tensor,
    /// Absent in the plain form.
    slots: Tensor,
    continues: Tensor,
    accepted: Tensor,
    null_slot: i64,
    sequences: i32,
    tokens: i32,
    /// The columns of `slots` if each draft has a slot of its own, and else 0.
    columns: i32,
    padding: i32,
});

impl CType for States {
    const NAME: &str = "States";
}

impl Planner<'_> {
    /// With `is_transposed`, the last two axes of the states trade places.
    pub(super) fn states(
        &self,
        states: &states::States,
        tokens: usize,
        is_transposed: bool,
    ) -> Result<States> {
        let [mut from, mut to] =
            [self.input(states.input_name()), self.output(states.output_name())?];
        if is_transposed {
            let last = states.shape.len();
            from.byte_strides.swap(last - 1, last);
            to.byte_strides.swap(last - 1, last);
        }
        let columns = self.call.inputs.get("state_indices").and_then(|slots| slots.shape.get(1));
        Ok(States {
            from,
            to,
            offsets: self.input("cu_seqlens_q"),
            slots: self.input("state_indices"),
            continues: self.input("has_initial_state"),
            accepted: self.input("num_accepted"),
            null_slot: self
                .call
                .params
                .get("null_slot")
                .and_then(|slot| slot.as_i64())
                .unwrap_or(-1),
            sequences: int(states.sequences.len())?,
            tokens: int(tokens)?,
            columns: int(columns.copied().unwrap_or(0))?,
            padding: 0,
        })
    }
}
